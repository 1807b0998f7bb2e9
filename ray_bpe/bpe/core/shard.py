"""The words of one worker, and its answers to the coordinator's questions about them."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from ray_bpe.bpe.core.bounds import ShardBounds
from ray_bpe.bpe.core.chunk import CHUNK_SYMBOLS, Chunk, runs_of
from ray_bpe.bpe.core.history import History
from ray_bpe.bpe.core.level import Level, counts_in, store_counts
from ray_bpe.bpe.core.ranking import Report, Threshold
from ray_bpe.jit import Bytes, Int64s, MutInt64s, kernel
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts
from ray_bpe.kernels.utf8 import code_point_at
from ray_bpe.pretokenize.classes import CODE_POINTS
from ray_bpe.tokenizer.merge_table import MergeTable

_UNBOUNDED = ShardBounds()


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

    def character_counts(self) -> tuple[Int64s, Int64s]:
        """Return the code points beyond ASCII, and their counts."""
        totals = np.zeros(CODE_POINTS, np.int64)
        for strings, counts in map(counts_in, self._inventory):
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
        return self._level(history, floor, may_narrow=False).fragments(hot, threshold, budget)

    def _level(self, history: History, floor: Threshold, may_narrow: bool = True) -> Level:
        """Return the smallest level that serves, up to date."""
        levels, self._levels = self._levels, []  # a call that fails leaves no half-merged level
        if levels and not history.continues(levels[-1].history):
            levels.clear()
        while len(levels) > 1 and not levels[-1].stands_for_all_words(history, floor):
            levels.pop()
        if not levels:
            levels.append(self._all_words(history))
        elif may_narrow and (narrowed := levels[-1].narrowed(history, floor)):
            levels.append(narrowed)
        levels[-1].catch_up(history)
        self._levels = levels
        return levels[-1]

    def _all_words(self, history: History) -> Level:
        chunks = (Chunk.of(counts_in(stored), history) for stored in self._inventory)
        if len(history.merges):
            table = MergeTable(history.merges)
            chunks = (chunk.merged(table, chunk.packing) for chunk in chunks)
        return Level(chunks, history, self._bounds, Threshold(0))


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
            if code_point >= 0x80:
                totals[code_point] += counts[word]
