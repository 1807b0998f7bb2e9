"""Parity-aware rounds, in which each worker holds one shard of each text.

Each language has its own threshold, and a boundary is hot in every text if its pair is hot in any
language. Whichever language picks a pair had the original pair at that boundary hot, so no merge
within the thresholds leaves the fragments of any text.

A round ends when the language whose turn it is has no pair left above its threshold. Fragments that
are too many for the window narrow the shards, with the thresholds of all languages as the floor.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from ray_bpe.bpe.coordinator_server import Shards
from ray_bpe.bpe.core import coordinator
from ray_bpe.bpe.core.chunk import Packing
from ray_bpe.bpe.core.coordinator import Coordinator, Round, RoundStats, sum_arrays
from ray_bpe.bpe.core.fragment_sum import FragmentSum
from ray_bpe.bpe.core.history import History, Request
from ray_bpe.bpe.core.hot import Hot, HotPairFinder
from ray_bpe.bpe.core.ranking import Threshold
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.bpe.parity_window import NOBODY, Balance, Turns, learn_in_turns
from ray_bpe.errors import ConfigError
from ray_bpe.jit import Int64s
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.runtime.base import Group, R
from ray_bpe.runtime.host import Call
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.words import NO_MERGES

_FIRST_WINDOW_SIZE = 64
_WINDOW_GROWTH = 4
_PAIRS_PER_WANTED_MERGE = 3
_SPARE_SHARE = 2  # a language's K allows for so many times its share of the steps so far
_NO_FRAGMENTS = Counts(Strings.of([]), np.empty(0, np.int64))


@dataclass(frozen=True)
class Thresholds:
    """A count for each language. It answers the questions that a shard asks of a `Threshold`."""

    counts: tuple[int, ...]

    @property
    def strictness(self) -> "Thresholds":
        return self

    def __ge__(self, other: "Thresholds") -> bool:
        return all(own >= others for own, others in zip(self.counts, other.counts, strict=True))

    def admits_all(self, merges: Int64s, order: object = None) -> bool:
        """The merges are those of a history `with_languages`."""
        return bool((merges[:, 3] >= np.array(self.counts)[merges[:, 4]]).all())


def with_languages(history: History, log: Int64s) -> History:
    """Give each merge a fifth column: the language that picked it, or 0 for an ordinary one.

    To a shard this continues no ordinary history, so it drops the levels of the ordinary rounds.
    """
    languages = log[log >= 0]
    languages = np.pad(languages, (len(history.merges) - len(languages), 0))
    return replace(history, merges=np.column_stack([history.merges, languages]))


class TextShard(Shard):
    def weighted_length(self, history: History) -> int:
        """Return the number of tokens that the text takes. This merges every word anew."""
        table, length = MergeTable(history.merges), 0
        for strings, counts in self.words():
            length += int(np.diff(table.apply(history.alphabet.spell(strings)).offsets) @ counts)
        return length


class Text(Group[Shard]):
    """All shards of one text. Whatever floor a caller names, they get those of all languages."""

    def __init__(self, shards: Group[Shard]) -> None:
        self.floors = Thresholds(())
        self._shards = shards

    def total_of(self, total: Callable[[Iterable[R]], R], call: Call) -> R:
        history, _, *rest = call.args
        return self._shards.total_of(total, call._replace(args=(history, self.floors, *rest)))

    def length(self, history: History) -> int:
        shards = cast(Group[TextShard], self._shards)
        return shards.reduce(sum, TextShard.weighted_length, history)


class _Narrowing(NamedTuple):
    floors: Thresholds
    size: int  # the K whose fragments were too many


class _Window(NamedTuple):
    fragments: list[Counts]  # by text
    thresholds: Thresholds
    is_whole: bool = True  # if not, it holds bare pairs, which can pick one merge and no more


class InTurns:
    """The rounds in which languages take turns. It keeps hints only: a request says all."""

    def __init__(self, texts: Sequence[Group[Shard]], balance: Balance) -> None:
        self._texts, self._balance = list(map(Text, texts)), balance
        self._finders = [HotPairFinder(text) for text in self._texts[: balance.languages]]
        self._narrowings: list[_Narrowing] = []
        self._lengths: dict[int, Int64s] = {}  # of each text, after so many merges

    def round(self, request: Request) -> Round:
        stats, merges, history, log = RoundStats(), NO_MERGES, request.history, request.turns
        first_lengths = self._lengths_after(history.without_last(len(history.merges)))
        lengths = self._lengths_after(history).copy()
        while len(merges) == 0 and len(set(log[log < 0])) < self._balance.languages:
            asked = replace(request, history=with_languages(history, log))
            fragments, thresholds, is_whole = self._gather(asked, log, stats)
            asked = request if is_whole else replace(request, wanted=1)
            room = asked.wanted * self._balance.languages + self._balance.window
            turns = Turns.after(log, room, self._balance, first_lengths)
            started = time.perf_counter()
            learned, starved = learn_in_turns(fragments, asked, thresholds.counts, turns, lengths)
            stats.coordinator_seconds += time.perf_counter() - started
            merges, log = learned.merges, turns.log[: turns.size[0]]
            for finder in self._finders:
                finder.passed_over = np.union1d(finder.passed_over, learned.passed_over)
            if starved != NOBODY:
                count = thresholds.counts[starved]
                self._narrowings = [n for n in self._narrowings if n.floors.counts[starved] < count]
            if is_whole:
                self._lengths = {0: first_lengths, len(history.merges) + len(merges): lengths}
        stats.merges = len(merges)
        for finder in self._finders:
            stats.received_bytes += finder.received_bytes
            finder.received_bytes = 0
        return Round(merges, stats, log)

    def _lengths_after(self, history: History) -> Int64s:
        if len(history.merges) not in self._lengths:
            self._lengths[len(history.merges)] = np.array([t.length(history) for t in self._texts])
        return self._lengths[len(history.merges)]

    def _gather(self, request: Request, log: Int64s, stats: RoundStats) -> _Window:
        """Narrow until the fragments fit."""
        steps = np.bincount(log[log >= 0], minlength=self._balance.languages)
        shares = np.maximum(steps / max(steps.sum(), 1), 1 / len(steps))
        budget = request.rules.bounds.window_symbols
        while True:
            floors, size = self._floors_and_size(request)
            for text in self._texts:
                text.floors = floors
            sizes = np.ceil(size * np.minimum(_SPARE_SHARE * shares, 1)).astype(int).tolist()
            hot = [
                finder.find(request, Threshold(floor), own_size, exactly=False)
                for finder, floor, own_size in zip(self._finders, floors.counts, sizes, strict=True)
            ]
            stats.window_size, stats.depth = size, len(self._narrowings)
            if window := self._fragments(request, hot, budget, stats):
                return window
            if size == 1:
                budget *= coordinator.BUDGETS_FOR_A_WHOLE_TIE
                window = self._fragments(request, hot, budget, stats)
                return window or self._bare_pairs(request, hot)
            self._narrowings.append(_Narrowing(_thresholds_of(hot), size))

    def _floors_and_size(self, request: Request) -> tuple[Thresholds, int]:
        if self._narrowings:
            floors, size = self._narrowings[-1]
            return floors, max(1, size // _WINDOW_GROWTH)
        rules, grown = request.rules, _WINDOW_GROWTH * len(request.history.merges)
        size = max(_FIRST_WINDOW_SIZE, min(grown, _PAIRS_PER_WANTED_MERGE * request.wanted))
        size = min(rules.window_size or size, max(1, rules.bounds.reported_pairs // 2))
        return Thresholds((rules.floor,) * self._balance.languages), size

    def _fragments(
        self, request: Request, hot: Sequence[Hot], budget: int, stats: RoundStats
    ) -> _Window | None:
        """Every text is asked, even once they are too many, so that all can narrow."""
        keys, thresholds = np.unique(np.concatenate([h.keys for h in hot])), _thresholds_of(hot)
        found, symbols, packing = [], 0, Packing.of(request.history)
        for text in self._texts:
            left = max(budget - symbols, 0)
            arguments = request.history, text.floors, keys, thresholds, left
            total = FragmentSum(left * packing.width)
            if (fragments := text.total_of(total, Call(Shard.fragments, arguments, {}))) is None:
                symbols = budget + 1
            else:
                words = packing.unpack(fragments.strings)
                found.append(Counts(words.as_strings(), fragments.counts))
                symbols += len(words.symbols)
                stats.received_bytes += sum(a.nbytes for a in (*fragments[0], fragments.counts))
        stats.extractions += 1
        stats.threshold, stats.hot_pairs = min(thresholds.counts), len(keys)
        stats.window_words, stats.window_symbols = sum(len(f.counts) for f in found), symbols
        return _Window(found, thresholds) if symbols <= budget else None

    def _bare_pairs(self, request: Request, hot: Sequence[Hot]) -> _Window:
        """Even the best pairs have too many fragments. Their exact counts still pick one merge."""
        longest = max(hot, key=lambda tie: len(tie.keys))
        if min(len(longest.keys), request.wanted * 64) > coordinator.LONGEST_TIE_BY_SINGLE_MERGES:
            raise ConfigError(
                f"one language has {len(longest.keys):,} pairs with the count "
                f"{longest.threshold.count}, too many to order in this memory: pass "
                f"--min-frequency {longest.threshold.count + 1}, or more --worker-memory"
            )
        fragments = [_NO_FRAGMENTS] * len(self._texts)
        for language, (keys, _, _) in enumerate(hot):
            text = self._texts[language]
            call = Call(Shard.pair_counts, (request.history, text.floors, keys), {})
            counts = text.total_of(sum_arrays, call)
            # A key is the bytes of its two symbols.
            pairs = Strings(keys.view(np.uint8), keys.itemsize * np.arange(len(keys) + 1))
            fragments[language] = Counts(pairs, counts)
        return _Window(fragments, _thresholds_of(hot), is_whole=False)


class ParityCoordinator(Coordinator):
    """Any ordinary rounds come first, on the sum of the languages."""

    def __init__(self, balance: Balance, shards: Shards) -> None:
        super().__init__(Shards(shards.workers, range(balance.languages)))
        texts = [Shards(shards.workers, [text]) for text in range(balance.texts)]
        self._after, self._in_turns = balance.after, InTurns(texts, balance)

    def round(self, request: Request) -> Round:
        if (ordinary := self._after - len(request.history.merges)) > 0:
            return super().round(replace(request, wanted=min(request.wanted, ordinary)))
        return self._in_turns.round(request)


def merges_by_language(turns: Int64s, merges: int, balance: Balance) -> list[int]:
    """Count the picks of each language among the first `merges` of all."""
    picks = turns[turns >= 0][: max(merges - balance.after, 0)]
    return cast(list[int], np.bincount(picks, minlength=balance.languages).tolist())


def _thresholds_of(hot: Sequence[Hot]) -> Thresholds:
    return Thresholds(tuple(found.threshold.count for found in hot))
