"""The second pass to even shards: one range of tokens, cut out of a series of documents.

A document belongs to the shard in which it begins, unless the layout lets it run over the end.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_bpe.kernels.arrow import number_array
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import offsets_of
from ray_bpe.runtime.base import Shared
from ray_bpe.runtime.exchange import Exchange
from ray_bpe.storage.location import Location
from ray_bpe.token_shards import parts
from ray_bpe.token_shards.content import joined_tables
from ray_bpe.token_shards.documents import Run
from ray_bpe.token_shards.folder import Part
from ray_bpe.token_shards.layouts import Packing
from ray_bpe.token_shards.parts import LENGTH, PartCache, PartRef

# Runs end at places that no memory limit moves, since Parquet's row groups may end with them.
_RUN_TOKENS, _RUN_DOCUMENTS = 1 << 20, 1 << 12

Placed = tuple[int, Any]  # a table, after the token of the series at which it begins


class InOrder(NamedTuple):
    parts: list[tuple[int, Part]]  # each after the token at which it begins


class Shuffled(NamedTuple):
    hashes: HashRange
    start: int  # the token at which those begin
    exchange: Shared[Exchange[PartRef]] | None = None  # once that is made


@dataclass(frozen=True, eq=False)
class Cut:
    """The task of making one even shard."""

    name: str  # of its receipt
    shard: str
    source: str | None
    split: str | None
    fingerprint: str
    tokens: range  # within its series
    documents: InOrder | Shuffled  # that have those tokens, among others
    schema: bytes  # of a table that can hold any document of the run
    stored_bytes: int

    @property
    def description(self) -> str:
        return self.shard


class Cutter:
    """Iterate over it for the runs of one shard. Each document or piece of one is ended."""

    def __init__(
        self, cut: Cut, packing: Packing, id_type: str, cache: PartCache, folder: Location
    ) -> None:
        self.documents = 0  # that begin in the shard
        self.padding = -len(cut.tokens) % (packing.row_tokens or 1)
        self._cut, self._packing, self._id_type = cut, packing, id_type
        self._cache, self._folder = cache, folder
        self._no_rows = pa.Table.from_batches([], parts.schema_of(cut.schema))

    def __iter__(self) -> Iterator[Run]:
        found = self._cut.documents
        tables = self._in_order(found) if isinstance(found, InOrder) else self._shuffled(found)
        kept = None
        for _, group in groupby(self._own(tables), itemgetter(0)):
            _, starts, some = zip(*group, strict=True)
            yield (run := self._run(starts[0], joined_tables([self._no_rows, *some])))
            kept = run.kept
        if self.padding:
            nulls = kept and kept.take(pa.nulls(1, pa.int64()))
            ids = np.full(self.padding, self._packing.padding_id, np.int32)
            yield Run(ids, np.array([self.padding]), nulls)

    def _in_order(self, found: InOrder) -> Iterator[Placed]:
        wanted = self._cut.tokens
        for start, part in found.parts:
            blocks = parts.stored_blocks(self._folder, part)
            skipped, tables = blocks.around(wanted.start - start, wanted.stop - start)
            yield from _placed(start + skipped, tables)

    def _shuffled(self, found: Shuffled) -> Iterator[Placed]:
        """The range is sorted in passes that fit the memory."""
        assert found.exchange
        exchange, cache = found.exchange.get(), self._cache
        passes = found.hashes.divide(math.ceil(self._cut.stored_bytes / cache.part_bytes) or 1)
        tables = (self._sorted(cache.read(exchange.reads(hashes))) for hashes in passes)
        return _placed(found.start, tables)

    def _sorted(self, tables: Iterable[Any]) -> Any:
        return parts.sorted_table(table for some in ([self._no_rows], tables) for table in some)

    def _own(self, tables: Iterable[Placed]) -> Iterator[tuple[int, int, Any]]:
        """Yield slices with the shard's documents, each after its run's number and its start."""
        wanted, count = self._cut.tokens, 0
        for start, table in tables:
            offsets = start + offsets_of(parts.numbers(table, LENGTH))
            first, end = offsets[:-1].searchsorted([wanted.start, wanted.stop]).tolist()
            self.documents += end - first
            if self._packing.cuts_documents:
                first = int(offsets[1:].searchsorted(wanted.start, "right"))
            counts = np.arange(count, count := count + max(end - first, 0))
            runs = offsets[first:end] // _RUN_TOKENS + counts // _RUN_DOCUMENTS
            for a, b in pairwise(np.flatnonzero(np.diff(runs, prepend=-1, append=-1)).tolist()):
                yield runs[a], offsets[first + a], table.slice(first + a, b - a)

    def _run(self, start: int, table: Any) -> Run:
        ids, kept = parts.ids_and_kept(table, self._id_type)
        offsets, wanted = start + offsets_of(parts.numbers(table, LENGTH)), self._cut.tokens
        if not self._packing.cuts_documents:
            return Run(ids, offsets[1:] - start, kept)
        bounds = offsets.clip(wanted.start, wanted.stop)
        if step := self._packing.row_tokens:
            bounds = np.union1d(bounds, np.arange(-(-bounds[0] // step) * step, bounds[-1], step))
        owners = offsets.searchsorted(bounds[:-1], "right") - 1
        own = ids[bounds[0] - start : bounds[-1] - start]
        return Run(own, bounds[1:] - bounds[0], kept and kept.take(number_array(owners)))


def _placed(start: int, tables: Iterable[Any]) -> Iterator[Placed]:
    for table in tables:
        yield start, table
        start += int(parts.numbers(table, LENGTH).sum())
