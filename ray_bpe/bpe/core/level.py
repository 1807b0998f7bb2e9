"""One level of a shard: some words as chunks, and the counts of their pairs.

A shard's first level is all of its words. Each further level is the fragments of the one before,
which stand for it for as long as merges stay within the threshold that they were taken at.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from ray_bpe.bpe.core.bounds import ArrayStore, ShardBounds, StoredArrays
from ray_bpe.bpe.core.chunk import (
    CHUNK_SYMBOLS,
    NARROW,
    WIDE,
    Chunk,
    HotFilter,
    Packing,
    Replacements,
    Sites,
    runs_of,
)
from ray_bpe.bpe.core.history import History
from ray_bpe.bpe.core.pairs import PairCounts
from ray_bpe.bpe.core.ranking import Report, Threshold
from ray_bpe.jit import Int64s
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.words import Merges

T = TypeVar("T")

# Fragments that are larger than this part of their level are not worth a level of their own.
_WORTH_NARROWING = 0.75
_FRAGMENT_RUN = CHUNK_SYMBOLS * NARROW.width


class _Extract(NamedTuple):
    """The fragments that were last taken from a level."""

    history: History
    threshold: Threshold
    tables: list[StoredArrays]  # `Counts`; a fragment is in several if they outgrew one table
    sites: list[StoredArrays]  # by chunk, if there is one table
    symbols: int


class Level:
    def __init__(
        self, chunks: Iterable[Chunk], history: History, bounds: ShardBounds, threshold: Threshold
    ) -> None:
        """`history` has been applied to the chunks."""
        self.history, self.threshold = history, threshold
        self._bounds, self._origin = bounds, history
        self._extract: _Extract | None = None
        self._last_fragments = self._symbols = 0
        self._pairs = PairCounts(bounds.pair_table_bytes)
        self._keep_and_count(chunks, history)

    def stands_for_all_words(self, history: History, floor: Threshold) -> bool:
        """Whether a level of fragments has the true count of every pair that `floor` admits."""
        return floor.strictness >= self.threshold.strictness and _stays_within(
            history, self._origin, self.threshold
        )

    def narrowed(self, history: History, floor: Threshold) -> "Level | None":
        """Return the fragments that were just taken as a level, if only they matter for now."""
        extract = self._extract
        if not (
            extract
            and len(history.merges) == len(extract.history.merges)
            and history.has_eligibility_of(extract.history)
            and floor.strictness >= extract.threshold.strictness
            and 0 < extract.symbols <= _WORTH_NARROWING * self._symbols
        ):
            return None
        self._extract = extract if extract.sites else None
        self._pairs.release()
        runs = (
            run for stored in extract.tables for run in runs_of(counts_in(stored), _FRAGMENT_RUN)
        )
        packing = Packing.of(history)
        chunks = (Chunk.of_words(packing.unpack(run.strings), run.counts, packing) for run in runs)
        return Level(chunks, history, self._bounds, extract.threshold)

    def catch_up(self, history: History) -> None:
        """Apply the merges that `history` has gained, and count the pairs again."""
        merges = history.merges[len(self.history.merges) :]
        if len(merges):
            self._keep_and_count(self._after(merges, history), history)
        elif not history.has_eligibility_of(self.history):
            self._pairs.forget_leading()
        self.history = history

    def leading_pairs(self, size: int) -> Report:
        return self._pairs.leading(self._loaded, self.history, size)

    def exact_pairs(self, hashes: HashRange, most: int) -> Report | None:
        return self._pairs.exact(self._loaded, self.history, hashes, most)

    def pair_counts(self, keys: Int64s) -> Int64s:
        return self._pairs.of(self._loaded, keys)

    def fragments(self, hot: Int64s, threshold: Threshold, budget: int) -> Counts | None:
        """Return the distinct runs of hot boundaries, unless they are too many to send."""
        self._extract = None
        store, limit = self._bounds.store, self._bounds.fragment_table_bytes
        packing = Packing.of(self.history)
        hot_filter, table = HotFilter(hot, packing, limit // 4), Tally(limit=limit)
        # Each round has more fragments than the last, so growing to that size by steps is waste.
        table.reserve(self._last_fragments, 0)
        full_tables: list[StoredArrays] = []
        sites: list[StoredArrays] = []
        symbols = in_full_tables = 0
        for chunk in self._loaded():
            if table.is_full:
                full_tables.append(store_counts(store, table.counts()))
                table, sites, in_full_tables = Tally(limit=limit), [], symbols
            found = chunk.extract(hot_filter, table)
            if not full_tables:
                sites.append(store.keep(found))
            symbols = in_full_tables + table.strings().total_bytes // packing.width
            if (full_tables or symbols > budget) and symbols > _WORTH_NARROWING * self._symbols:
                return None
        last = table.counts()
        self._last_fragments = 0 if full_tables else len(table)
        tables = [*full_tables, store_counts(store, last)]
        self._extract = _Extract(self.history, threshold, tables, sites, symbols)
        if full_tables or symbols > budget:
            return None
        self._pairs.release()  # on one machine, the window needs that memory next
        return last

    def _after(self, merges: Merges, history: History) -> Iterator[Chunk]:
        """Merging each distinct fragment once is several times faster than merging every word."""
        extract, self._extract = self._extract, None
        chunks: Iterator[Chunk] = (Chunk(*stored.load()) for stored in _drain(self._chunks))
        table, old, new = MergeTable(merges), Packing.of(self.history), Packing.of(history)
        if not (
            extract and extract.sites and _stays_within(history, extract.history, extract.threshold)
        ):
            return (chunk.merged(table, new) for chunk in chunks)
        before = counts_in(extract.tables[0]).strings
        words, sites = (
            old.unpack(before),
            (Sites(*stored.load()) for stored in _drain(extract.sites)),
        )
        if new != old:
            before, chunks = WIDE.pack(words), map(Chunk.widened, chunks)
            sites = (Sites(starts * (new.width // old.width), found) for starts, found in sites)
        replacements = Replacements.of(before, new.pack(table.apply(words)))
        return (chunk.rewritten(at, replacements) for chunk, at in zip(chunks, sites, strict=True))

    def _keep_and_count(self, chunks: Iterable[Chunk], history: History) -> None:
        """A round changes about half of all pairs, so counting afresh beats updating."""
        earlier_symbols, self._symbols = self._symbols, 0
        self._chunks: list[StoredArrays] = []
        self._pairs.count(map(self._keep, chunks), history, earlier_symbols)

    def _keep(self, chunk: Chunk) -> Chunk:
        self._chunks.append(self._bounds.store.keep(chunk))
        self._symbols += chunk.symbol_count
        return chunk

    def _loaded(self) -> Iterator[Chunk]:
        return (Chunk(*stored.load()) for stored in self._chunks)


def store_counts(store: ArrayStore, counts: Counts, *, cold: bool = False) -> StoredArrays:
    """They are copied, since they are mostly views of a larger table."""
    strings = counts.strings
    arrays = strings.joined().copy(), strings.offsets - strings.offsets[0], counts.counts.copy()
    return store.keep(arrays, cold=cold)


def counts_in(stored: StoredArrays) -> Counts:
    data, offsets, counts = stored.load()
    return Counts(Strings(data, offsets), counts)


def _stays_within(history: History, earlier: History, threshold: Threshold) -> bool:
    """Whether all merges since `earlier` fall inside the fragments that were taken then."""
    since = history.merges[len(earlier.merges) :]
    return history.has_eligibility_of(earlier) and threshold.admits_all(since)


def _drain(items: list[T]) -> Iterator[T]:
    """Yield the items and let go of each, so that old and new are never both held whole."""
    items.reverse()
    while items:
        yield items.pop()
