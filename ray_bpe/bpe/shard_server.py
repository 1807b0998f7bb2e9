"""What a worker's actor runs: it counts, and then loads and holds a shard.

A shard's words are the pretokens in its range of hashes, summed over every count file.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ray_bpe.bpe.core.bounds import STORE_FRACTION, ShardBounds
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.counts.buckets import into_buckets, within
from ray_bpe.counts.count_cache import CountCache, CountRef, rows_in
from ray_bpe.counts.worker import CountWorker
from ray_bpe.errors import InputError
from ray_bpe.jit import Int64s
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts, Strings, offsets_of
from ray_bpe.kernels.tally import Tally
from ray_bpe.logs import size_text
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.base import Shared
from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.runtime.memory import Allowance
from ray_bpe.storage.requests import side_by_side
from ray_bpe.storage.spill_store import InMemory, OnDisk, SpillStore

# For a row that may be distinct: its slot in a table that is at least 3/8 full, and its copies.
_BYTES_A_ROW = 160
_COPIES_OF_TEXT = 3
_ROWS_A_PASS = 1 << 17  # so that the table stays in the cache
_MOST_PASSES_FOR_SPEED = 64  # each pass reads from every run
_MOST_PASSES = 1 << 16
_FILES_READ_IN_EVERY_PASS = 4  # more are read once, into local runs
_LARGEST_RUN_BYTES = 512 << 20
_READS_AHEAD = 8
_LARGEST_READ_AHEAD_BYTES = 16 << 20  # a larger read keeps a connection busy by itself
_BYTES_A_SYMBOL_OF_ONE_WORD = 100
_ALWAYS_ALLOWED_BYTES = 1 << 20


def summed_words(
    cache: CountCache, files: Sequence[CountRef], hashes: HashRange, ignored: Counts, memory: int
) -> Iterator[Counts]:
    """Yield each pretoken in the range once, with its total, unless it is among the `ignored`.

    The range is summed in passes, so that the table fits in `memory`.
    """
    rows = sum(ref.file.rows for ref in files) * hashes.fraction
    text_bytes = sum(ref.file.bytes for ref in files) * hashes.fraction
    wanted = max(
        _table_bytes(rows, text_bytes) / memory, min(rows / _ROWS_A_PASS, _MOST_PASSES_FOR_SPEED), 1
    )
    # A power of two keeps the passes within whole buckets.
    passes = 1 << (math.ceil(min(wanted, _MOST_PASSES)) - 1).bit_length()
    if passes > 1 and len(files) > _FILES_READ_IN_EVERY_PASS:
        read = _read_all(cache, files, hashes)
        runs = list(_runs(read, cache.spill_store, hashes, passes, memory))
        inputs: Iterable[Iterable[Counts]] = (
            (rows_in(kept, range(at[i], at[i + 1])) for kept, at in runs) for i in range(passes)
        )
    else:
        inputs = (_read_all(cache, files, some) for some in hashes.divide(passes))
    ignored, edges = into_buckets(within(ignored, hashes), passes, hashes)
    for number, batches in enumerate(inputs):
        unwanted = ignored.between(edges[number], edges[number + 1]).strings.to_list()
        if len(files) == 1 and not unwanted:
            yield from batches
            continue
        tally = Tally(unwanted)
        tally.reserve(int(rows / passes), int(text_bytes / passes))
        for counts in batches:
            stop_if_cancelled()
            tally.add(*counts)
        yield tally.counts()


def _table_bytes(rows: float, text_bytes: float) -> float:
    return rows * _BYTES_A_ROW + text_bytes * _COPIES_OF_TEXT


def _runs(
    batches: Iterable[Counts], spill_store: SpillStore, hashes: HashRange, passes: int, memory: int
) -> Iterator[tuple[InMemory | OnDisk, Int64s]]:
    """Copy many files' rows into a few local runs, each with the row at which each pass starts."""
    gathered: list[Counts] = []
    size = 0.0
    for counts in chain(batches, [None]):
        stop_if_cancelled()
        if counts is not None:
            gathered.append(counts)
            size += _table_bytes(counts.strings.size, counts.strings.total_bytes)
        if gathered and (counts is None or size > min(memory, _LARGEST_RUN_BYTES)):
            (strings, numbers), starts = into_buckets(_joined(gathered), passes, hashes)
            yield spill_store.keep((*strings, numbers), cold=True), starts
            gathered, size = [], 0.0


def _joined(batches: Sequence[Counts]) -> Counts:
    data = np.concatenate([counts.strings.joined() for counts in batches])
    offsets = offsets_of(np.concatenate([counts.strings.lengths() for counts in batches]))
    return Counts(Strings(data, offsets), np.concatenate([counts.counts for counts in batches]))


def refusing_long_words(batches: Iterable[Counts], memory: int) -> Iterator[Counts]:
    """A word is merged whole, so it cannot be streamed."""
    longest = max(memory // _BYTES_A_SYMBOL_OF_ONE_WORD, _ALWAYS_ALLOWED_BYTES)
    for counts in batches:
        if (length := int(counts.strings.lengths().max(initial=0))) > longest:
            raise InputError(
                f"the corpus has a pretoken of {size_text(length)}, and --worker-memory "
                f"{size_text(memory)} allows {size_text(longest)}: break it into lines, or allow "
                f"{size_text(length * _BYTES_A_SYMBOL_OF_ONE_WORD)}; a checkpoint keeps the counts"
            )
        yield counts


def _read_all(cache: CountCache, files: Sequence[CountRef], hashes: HashRange) -> Iterator[Counts]:
    reads = (partial(cache.read, ref, hashes) for ref in files)
    largest = max((_table_bytes(f.file.rows, f.file.bytes) for f in files), default=0)
    is_local = all(ref.folder is None or ref.folder.is_local for ref in files)
    if is_local or largest * hashes.fraction > _LARGEST_READ_AHEAD_BYTES:
        return (counts for read in reads for counts in read())
    # Remote reads are small and many, so their round trips must overlap.
    return chain.from_iterable(side_by_side(lambda read: list(read()), reads, _READS_AHEAD))


class Inventory(NamedTuple):
    """What all shards load from."""

    files: list[list[CountRef]]  # a worker holds one shard of each list
    ignored: Counts  # pretokens that no merge could change
    shard: type[Shard]


class ShardServer(CountWorker):
    """One actor counts and then merges, so that a small run does not read its counts back."""

    def __init__(self, pretokenizer: Pretokenizer, allowance: Allowance) -> None:
        self._limit, self._memory = allowance.memory, allowance.bytes_here()
        super().__init__(pretokenizer, allowance, STORE_FRACTION)
        self.shards: list[Shard] = []

    def load(self, inventory: Shared[Inventory], hashes: HashRange) -> None:
        """Shards divide the memory for tables in proportion to their counts."""
        self.unload()
        lists, ignored, kind = inventory.get()
        sizes = [1 + sum(ref.file.bytes for ref in files) for files in lists]
        for_summing = max(self._memory // 2, 1 << 16)
        for files, size in zip(lists, sizes, strict=True):
            words = summed_words(self.cache, files, hashes, ignored, for_summing)
            if self._limit:
                words = refusing_long_words(words, self._limit)
            bounds = ShardBounds.within(self._memory * size // sum(sizes), self.cache.spill_store)
            self.shards.append(kind(words, bounds))

    def unload(self) -> None:
        self.shards = []

    def release_stored_files(self) -> None:
        """Call this once no other shard is still loading from this worker's cache."""
        self.cache.release_stored()
