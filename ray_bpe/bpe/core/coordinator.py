"""One round: find the hot pairs, gather their fragments, and train on those.

A merge creates no pair more frequent than the pair that stood at that boundary before. So no merge
of count T or more crosses a boundary whose pair counts less than T, and down to T, training on the
fragments between such boundaries is training on the whole corpus.

Fragments that are too many for the window stay on the shards, in place of their words. Smaller
rounds run on those, with T as their floor. That is narrowing, and it may nest.
"""

import functools
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from ray_bpe.bpe.core.chunk import Packing
from ray_bpe.bpe.core.fragment_sum import FragmentSum
from ray_bpe.bpe.core.history import NO_TURNS, Request
from ray_bpe.bpe.core.hot import Hot, HotPairFinder
from ray_bpe.bpe.core.ranking import Threshold
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.bpe.core.window import learn_in_window
from ray_bpe.errors import ConfigError
from ray_bpe.jit import Int64s
from ray_bpe.kernels.pair_table import split_keys
from ray_bpe.runtime.base import Group
from ray_bpe.tokenizer.words import NO_MERGES, Merges, Words

# A round learns about 0.6 K merges and costs every shard a pass over its words, so K grows fast.
_FIRST_WINDOW_SIZE = 96
_WINDOW_GROWTH = 4
# For each merge that is still wanted: the K that mostly suffices, and the K that surely does.
_USUAL_PAIRS, _AMPLE_PAIRS = 1.5, 2.5
# A tie that no threshold can divide may take this many budgets. Past that it goes a merge a round,
# which is hopeless for a long one.
BUDGETS_FOR_A_WHOLE_TIE = 8
LONGEST_TIE_BY_SINGLE_MERGES = 1 << 16


class RoundStats(msgspec.Struct):
    merges: int = 0
    window_size: int = 0  # K, after any narrowing
    threshold: int = 0
    hot_pairs: int = 0
    depth: int = 0  # the narrowings that it ran within; at 0 it read all words
    # The times that shards took fragments. All but the last gave too many.
    extractions: int = msgspec.field(default=0, name="cuts")
    window_words: int = 0
    window_symbols: int = 0
    received_bytes: int = 0
    coordinator_seconds: float = 0.0  # in the sequential trainer, while the shards wait


class Round(NamedTuple):
    merges: Merges  # none only when no eligible pair reaches the floor
    stats: RoundStats
    turns: Int64s = NO_TURNS  # those of the request, and this round's


class _Narrowing(NamedTuple):
    floor: Threshold
    size: int  # the K whose fragments were too many
    is_tied: bool  # whether a tie made them so many


class _Window(NamedTuple):
    words: Words
    counts: Int64s
    request: Request
    threshold: Threshold


class Coordinator:
    """Keeps hints only: a request says all that its answer depends on."""

    def __init__(self, shards: Group[Shard]) -> None:
        self._shards, self._finder = shards, HotPairFinder(shards)
        self._narrowings: list[_Narrowing] = []
        self._fitting_size = 1  # a guess at the largest K whose fragments fit
        self._merges_seen = 0

    def character_counts(self) -> tuple[Int64s, ...]:
        return self._shards.reduce(_sum_characters, Shard.character_counts)

    def round(self, request: Request) -> Round:
        if len(request.history.merges) < self._merges_seen:
            self._narrowings.clear()
        self._merges_seen, self._finder.received_bytes = len(request.history.merges), 0
        stats, merges = RoundStats(), NO_MERGES
        while len(merges) == 0:
            window = self._gather(request, stats)
            merges = self._learn(window, stats) if window else NO_MERGES
            floor = self._floor(request)
            if not window or (window.threshold == floor and len(merges) < window.request.wanted):
                self._narrowings = [n for n in self._narrowings if n.floor != floor]
                if floor == Threshold(request.rules.floor):
                    break
        stats.merges = len(merges)
        stats.received_bytes += self._finder.received_bytes
        return Round(merges, stats)

    def _learn(self, window: _Window, stats: RoundStats) -> Merges:
        started = time.perf_counter()
        merges, passed_over = learn_in_window(*window)
        self._finder.passed_over = np.union1d(self._finder.passed_over, passed_over)
        stats.coordinator_seconds += time.perf_counter() - started
        return merges

    def _gather(self, request: Request, stats: RoundStats) -> _Window | None:
        """Narrow until the fragments fit. Return None if nothing reaches the floor."""
        budget = request.rules.bounds.window_symbols
        while True:
            floor, size = self._floor(request), self._window_size(request)
            is_tied = floor.divides_a_tie or any(n.is_tied for n in self._narrowings[-1:])
            hot = self._finder.find(request, floor, size, exactly=is_tied)
            stats.window_size, stats.threshold = size, hot.threshold.count
            stats.hot_pairs, stats.depth = len(hot.keys), len(self._narrowings)
            if len(hot.keys) == 0:
                return None
            if window := self._fragments(request, hot, budget, stats):
                self._fitting_size = max(size + 1, size * budget // max(stats.window_symbols, 1))
                self._loosen_narrowing(size)
                return window
            is_tied = request.divides_ties and (is_tied or len(hot.keys) > 2 * size)
            if size == 1 and (hot.is_exact or not is_tied):
                return self._last_resort(request, hot, stats)
            size = min(size, len(hot.keys))
            self._fitting_size = min(self._fitting_size, size // 2)
            self._narrowings.append(_Narrowing(hot.threshold, size, is_tied))

    def _loosen_narrowing(self, size: int) -> None:
        """Let K double after a window with much room to spare.

        A narrowing lasts to the end of the run if all pairs were hot, as the first 16 of DNA are.
        """
        if self._narrowings and self._fitting_size >= _WINDOW_GROWTH * size:
            last = self._narrowings[-1]
            self._narrowings[-1] = last._replace(size=max(last.size, _WINDOW_GROWTH * size))

    def _floor(self, request: Request) -> Threshold:
        return self._narrowings[-1].floor if self._narrowings else Threshold(request.rules.floor)

    def _window_size(self, request: Request) -> int:
        """Outside a narrowing, K ignores the budget. So all words are read only a few times."""
        if self._narrowings:
            outer = self._narrowings[-1].size
            return max(1, min(max(outer // _WINDOW_GROWTH, self._fitting_size), outer // 2))
        grown = _FIRST_WINDOW_SIZE + _WINDOW_GROWTH * len(request.history.merges)
        if 2 * grown >= _USUAL_PAIRS * request.wanted:  # a larger window spares a whole round
            grown = max(grown, int(_USUAL_PAIRS * request.wanted))
        useful = max(_FIRST_WINDOW_SIZE, int(_AMPLE_PAIRS * request.wanted))
        # Each round judges the vetoed pairs anew, so K keeps up with them and rounds stay few.
        size = request.rules.window_size or max(min(grown, useful), len(self._finder.passed_over))
        return min(size, max(1, request.rules.bounds.reported_pairs // 2))

    def _fragments(
        self, request: Request, hot: Hot, budget: int, stats: RoundStats
    ) -> _Window | None:
        stats.extractions += 1
        packing = Packing.of(request.history)
        total = FragmentSum(budget * packing.width)
        arguments = request.history, self._floor(request), hot.keys, hot.threshold, budget
        fragments = self._shards.reduce(total, Shard.fragments, *arguments)
        if fragments is None:
            return None
        words = packing.unpack(fragments.strings)
        stats.window_words, stats.window_symbols = len(fragments.counts), len(words.symbols)
        stats.received_bytes += sum(a.nbytes for a in (*fragments.strings, fragments.counts))
        return _Window(words, fragments.counts, request, hot.threshold)

    def _last_resort(self, request: Request, hot: Hot, stats: RoundStats) -> _Window:
        """Even the best pair has too many fragments. Its exact count still picks one merge."""
        if not request.divides_ties and len(hot.keys) > 2:
            budget = BUDGETS_FOR_A_WHOLE_TIE * request.rules.bounds.window_symbols
            if window := self._fragments(request, hot, budget, stats):
                return window
            if min(len(hot.keys), request.wanted * 64) > LONGEST_TIE_BY_SINGLE_MERGES:
                raise ConfigError(
                    f"{len(hot.keys):,} pairs tie at the count {hot.threshold.count}, too many to "
                    f"order by {request.rules.tie_break} in this memory: pass --tie-break "
                    f"smallest_pair_id, --min-frequency {hot.threshold.count + 1}, or more "
                    "--worker-memory"
                )
        arguments = request.history, self._floor(request), hot.keys
        counts = self._shards.reduce(sum_arrays, Shard.pair_counts, *arguments)
        stats.received_bytes += counts.nbytes
        symbols = np.column_stack(split_keys(hot.keys)).astype(np.int32).ravel()
        words = Words(symbols, np.arange(0, len(symbols) + 1, 2))
        return _Window(words, counts, replace(request, wanted=1), hot.threshold)


def _sum_characters(replies: Iterable[tuple[Int64s, ...]]) -> tuple[Int64s, ...]:
    code_points, counts = map(np.concatenate, zip(*replies, strict=True))
    totals = np.zeros(code_points.max(initial=0) + 1, np.int64)
    np.add.at(totals, code_points, counts)
    return np.flatnonzero(totals), totals[totals > 0]


def sum_arrays(replies: Iterable[Int64s]) -> Int64s:
    return functools.reduce(np.add, replies)
