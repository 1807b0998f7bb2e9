"""Summing a range of hashes over many count files, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from ray_bpe import heartbeat
from ray_bpe.counts.count_cache import CountCache, CountRef, rows_in
from ray_bpe.jit import Int64s
from ray_bpe.kernels.buckets import into_buckets, within
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.runtime.exchange import Read
from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.storage.requests import side_by_side
from ray_bpe.storage.spill_store import InMemory, OnDisk, SpillStore

Reads = Callable[[HashRange], list[Read[CountRef]]]

NO_WORDS = Counts(Strings.of([]), np.empty(0, np.int64))
# For a row that may be distinct: its slot in a table that is at least 3/8 full, and its copies.
_BYTES_A_ROW = 160
_COPIES_OF_TEXT = 3
_ROWS_A_PASS = 1 << 17  # so that the table stays in the cache
_MOST_PASSES_FOR_SPEED = 64  # each pass reads from every run
_MOST_PASSES = 1 << 16
_FILES_READ_IN_EVERY_PASS = 4  # more are read once, into local runs, unless this process has them
_LARGEST_RUN_BYTES = 512 << 20
_MOST_READS_AT_ONCE = 8


def summed_words(
    cache: CountCache, reads_of: Reads, hashes: HashRange, memory: int, ignored: Counts = NO_WORDS
) -> Iterator[Counts]:
    """Yield each pretoken in the range once, with its total, unless it is among the `ignored`.

    The range is summed in passes, so that the table fits in `memory`.
    """
    reads = reads_of(hashes)
    rows = sum(read.source.file.rows * read.fraction for read in reads)
    text_bytes = sum(read.source.file.bytes * read.fraction for read in reads)
    for_speed = min(rows / _ROWS_A_PASS, _MOST_PASSES_FOR_SPEED)
    is_direct = len(reads) <= _FILES_READ_IN_EVERY_PASS
    if not is_direct and all(ref.holder and ref.holder.is_near for ref, *_ in reads):
        buckets = min(read.source.file.buckets for read in reads) * hashes.fraction
        is_direct = _table_bytes(rows, text_bytes) / memory <= buckets
        for_speed = min(for_speed, buckets) if is_direct else for_speed
    wanted = max(_table_bytes(rows, text_bytes) / memory, for_speed, 1)
    # A power of two keeps the passes within whole buckets.
    passes = 1 << (math.ceil(min(wanted, _MOST_PASSES)) - 1).bit_length()
    if passes > 1 and not is_direct:
        runs = list(
            _runs(_read_all(cache, reads, memory), cache.spill_store, hashes, passes, memory)
        )
        inputs: Iterable[Iterable[Counts]] = (
            (rows_in(kept, range(at[i], at[i + 1])) for kept, at in runs) for i in range(passes)
        )
    else:
        inputs = (_read_all(cache, reads_of(some), memory) for some in hashes.divide(passes))
    ignored, edges = into_buckets(within(ignored, hashes), passes, hashes)
    for number, batches in enumerate(inputs):
        unwanted = ignored.between(edges[number], edges[number + 1]).strings.to_list()
        if len(reads) > 1 or unwanted or (reads and reads[0].instead):
            tally = Tally(unwanted)
            tally.reserve(int(rows / passes), int(text_bytes / passes))
            for counts in batches:
                stop_if_cancelled()
                tally.add(*counts)
            batches = [tally.counts()]
        for counts in batches:
            heartbeat.beat(rows_made=counts.strings.size)
            yield counts


def _table_bytes(rows: float, text_bytes: float) -> float:
    return rows * _BYTES_A_ROW + text_bytes * _COPIES_OF_TEXT


def gathered(batches: Iterable[Counts], memory: int) -> Iterator[Counts]:
    """Join batches, as far as their copies fit."""
    some, size = list[Counts](), 0.0
    for counts in batches:
        stop_if_cancelled()
        some.append(counts)
        size += _table_bytes(counts.strings.size, counts.strings.total_bytes)
        if size > min(memory, _LARGEST_RUN_BYTES):
            joined, some, size = Counts.joined(some), [], 0.0
            yield joined
    if some:
        yield Counts.joined(some)


def _runs(
    batches: Iterable[Counts], spill_store: SpillStore, hashes: HashRange, passes: int, memory: int
) -> Iterator[tuple[InMemory | OnDisk, Int64s]]:
    """Copy many files' rows into a few local runs, each with the row at which each pass starts."""
    for counts in gathered(batches, memory):
        (strings, numbers), starts = into_buckets(counts, passes, hashes)
        yield spill_store.keep((*strings, numbers), cold=True), starts


def _is_near(ref: CountRef) -> bool:
    return ref.holder.is_near if ref.holder else bool(ref.folder and ref.folder.is_local)


def reads_at_once(largest: float, memory: int) -> int:
    return int(min(_MOST_READS_AT_ONCE, max(memory / 4 / (largest or 1), 1)))


def _read_all(cache: CountCache, reads: Sequence[Read[CountRef]], memory: int) -> Iterator[Counts]:
    sizes = (ref.file.size * (1 if ref.ranges else fraction) for ref, fraction, _, _ in reads)
    at_once = reads_at_once(max(sizes, default=0), memory)
    if at_once == 1 or all(_is_near(read.source) for read in reads):
        batches = chain.from_iterable(map(cache.read, reads))
    else:  # the round trips must overlap
        batches = chain.from_iterable(side_by_side(lambda r: [*cache.read(r)], reads, at_once))
    for counts in batches:
        heartbeat.beat(rows_read=counts.strings.size)
        yield counts
