"""The words of one worker, and its answers to the coordinator's questions about them.

A level is some words as chunks, and the counts of their pairs. The first has all of the words. Each
further one has the fragments of the one before, which stand for it for as long as merges stay
within the threshold that they were taken at.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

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
from ray_bpe.jit import Bytes, Int64s, MutInt64s, kernel
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.kernels.utf8 import code_point_at
from ray_bpe.pretokenize.classes import CODE_POINTS
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.words import Merges

T = TypeVar("T")

# Fragments that are larger than this part of their level are not worth a level of their own.
_WORTH_NARROWING = 0.75
_FRAGMENT_RUN = CHUNK_SYMBOLS * NARROW.width
_UNBOUNDED = ShardBounds()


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
        runs = (run for table in extract.tables for run in runs_of(counts_in(table), _FRAGMENT_RUN))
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

    def extend(self, chunks: Iterable[Chunk]) -> None:
        """Add words that its history has been applied to."""
        old = (Chunk(*stored.load()) for stored in _drain(self._chunks))
        self._extract = None
        self._keep_and_count(chain(old, chunks), self.history)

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


class Shard:
    """Every call carries a history and a floor, and first catches up with the history.

    So a call may be repeated, a new shard needs no special replay, and a history that has gone
    back, as between two vocabulary sizes, starts again from the counts.

    The floor lets a shard answer from a level of fragments. Summed over all shards, the counts of
    the pairs that the floor admits are then still true, and all others are at most too low.
    """

    def __init__(self, inventory: Iterable[Counts], bounds: ShardBounds = _UNBOUNDED) -> None:
        """The words may be any strings: pretokens, or whole sentences."""
        runs = (run for counts in inventory for run in runs_of(counts, CHUNK_SYMBOLS))
        self._inventory = [store_counts(bounds.store, run, cold=True) for run in runs]
        self._bounds = bounds
        self._levels: list[Level] = []

    def absorb(self, other: "Shard") -> None:
        """Take on another shard's words. Only those must catch up with the merges."""
        self._inventory += other._inventory
        levels, self._levels = self._levels[:1], []
        if levels:
            levels[0].extend(other._chunks(levels[0].history))
        self._levels = levels

    def words(self) -> Iterator[Counts]:
        return map(counts_in, self._inventory)

    def character_counts(self) -> tuple[Int64s, Int64s]:
        """Return the code points that occur, and their counts."""
        totals = np.zeros(CODE_POINTS, np.int64)
        for strings, counts in self.words():
            _count_characters(*strings, counts, totals)
        code_points = np.flatnonzero(totals)
        return code_points, totals[code_points]

    def leading_pairs(self, history: History, floor: Threshold, size: int) -> Report:
        return self._level(history, floor).leading_pairs(size)

    def exact_pairs(
        self, history: History, floor: Threshold, hashes: HashRange, most: int
    ) -> Report | None:
        return self._level(history, floor).exact_pairs(hashes, most)

    def pair_counts(self, history: History, floor: Threshold, keys: Int64s) -> Int64s:
        return self._level(history, floor).pair_counts(keys)

    def fragments(
        self, history: History, floor: Threshold, hot: Int64s, threshold: Threshold, budget: int
    ) -> Counts | None:
        """They come in the history's packing. `budget` is in symbols, and fragments that pass it
        are kept for a higher floor.
        """
        return self._level(history, floor).fragments(hot, threshold, budget)

    def _level(self, history: History, floor: Threshold) -> Level:
        """Return the smallest level that serves, up to date."""
        levels, self._levels = self._levels, []  # a call that fails leaves no half-merged level
        if levels and not history.continues(levels[-1].history):
            levels.clear()
        while len(levels) > 1 and not levels[-1].stands_for_all_words(history, floor):
            levels.pop()
        if not levels:
            levels.append(Level(self._chunks(history), history, self._bounds, Threshold(0)))
        elif narrowed := levels[-1].narrowed(history, floor):
            levels.append(narrowed)
        levels[-1].catch_up(history)
        self._levels = levels
        return levels[-1]

    def _chunks(self, history: History) -> Iterator[Chunk]:
        chunks = (Chunk.of(words, history) for words in self.words())
        if len(history.merges):
            table = MergeTable(history.merges, history.first_ranks)
            chunks = (chunk.merged(table, chunk.packing) for chunk in chunks)
        return chunks


def shards_of(words: Counts, count: int) -> list[Shard]:
    """Divide words that are in memory into shards of equal bytes."""
    offsets = words.strings.offsets
    inner = np.searchsorted(offsets, np.linspace(offsets[0], offsets[-1], count + 1)[1:-1])
    edges = [0, *inner.tolist(), words.strings.size]
    return [Shard([words.between(first, end)]) for first, end in pairwise(edges)]


@kernel
def _count_characters(data: Bytes, offsets: Int64s, counts: Int64s, totals: MutInt64s) -> None:
    for word in range(len(counts)):
        position = offsets[word]
        while position < offsets[word + 1]:
            code_point, position = code_point_at(data, position)
            totals[code_point] += counts[word]
