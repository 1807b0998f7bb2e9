"""Grows a vocabulary from the merges that rounds supply: ids, characters and byte fallback.

A character takes a slot but changes no count, so characters need no part in a round. Merges come
in falling order of count, and each character is slipped in before the first that it equals or beats.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ray_bpe.errors import ConfigError
from ray_bpe.model import Merge, Model
from ray_bpe.strings import Counts, Strings
from ray_bpe.training.history import NO_LENGTH_CAP, History, Request, Rules
from ray_bpe.training.window import learn_merges
from ray_bpe.words import Alphabet, Merges

NextMerges = Callable[[Request], Merges]
_NO_ID = -1


class Learner:
    """Adds tokens to `base`, whose merges apply to the words first.

    `characters` has the count of each code point beyond ASCII, and is empty for byte units.
    """

    def __init__(
        self,
        base: Model,
        next_merges: NextMerges,
        rules: Rules,
        characters: Mapping[int, int],
        max_token_length: int | None = None,
    ) -> None:
        self._base, self._next_merges, self._rules = base, next_merges, rules
        self.tokens, self.merges = list(base.tokens), list(base.merges)
        self._last_count = 0
        self._unused: deque[list[int]] = deque()  # learned, but not in the vocabulary yet
        self._exhausted = False

        known = base.characters()
        symbols = {code: i for i, code in enumerate(sorted({*known, *characters}))}
        self._spellings = [*(chr(code).encode() for code in symbols), *base.tokens]
        self._ids = [*(known.get(code, _NO_ID) for code in symbols), *range(len(base.tokens))]
        self._history = _first_history(base, symbols, self._spellings, max_token_length)

        tie = 1 if rules.tie_break == "largest_content" else -1
        # (count, symbol), the best last.
        self._waiting = sorted(
            (
                (count, symbols[code])
                for code, count in characters.items()
                if code not in known and len(chr(code).encode()) <= self._history.max_token_length
            ),
            key=lambda character: (character[0], tie * character[1]),
        )

    def model(self) -> Model:
        return replace(self._base, tokens=tuple(self.tokens), merges=tuple(self.merges))

    def grow(self, size: int, cutoff: int = 1, lookahead: int = 0) -> None:
        """Add tokens up to `size`, or until none is left or a pair below `cutoff` wins.

        A round is asked for at least `lookahead` merges, which makes many small calls cheap.
        """
        tokens, ids, unused, waiting = self.tokens, self._ids, self._unused, self._waiting
        while len(tokens) < size:
            if not unused and not self._exhausted:
                self._learn(max(size - len(tokens), lookahead))
            pair_count = unused[0][3] if unused else 0
            if waiting and waiting[-1][0] >= pair_count:
                self._last_count, symbol = waiting.pop()
            elif pair_count >= cutoff:
                left, right, symbol, self._last_count = unused.popleft()
                self.merges.append(Merge(ids[left], ids[right], len(tokens), pair_count))
            else:
                return
            ids[symbol] = len(tokens)
            tokens.append(self._spellings[symbol])

    def primary_size(self, size: int, ratio: float) -> int:
        """The size at which byte fallback takes over."""
        return len(self._base.tokens) + math.floor((size - len(self._base.tokens)) * ratio)

    def finish_with_fallback(self, size: int, cutoff: int = 1) -> int:
        """Bar the characters that have no token, and spend up to `size` on their bytes or on more
        merges, whichever count more. Return the number of byte tokens, which take the last ids.
        """
        barred = Counts(
            Strings.of(self._spellings[symbol] for _, symbol in self._waiting),
            np.array([count for count, _ in self._waiting], np.int64),
        )
        fallback = self._learner_over(barred)
        fallback.grow(
            len(self._base.tokens) + size - len(self.tokens), max(self._last_count, cutoff)
        )
        byte_merges = fallback.merges
        self._bar_waiting_characters()
        self.grow(size - len(byte_merges), cutoff)

        first_new, shift = len(self._base.tokens), len(self.tokens) - len(self._base.tokens)
        moved = [
            Merge(*(i + shift * (i >= first_new) for i in merge[:3]), merge.count)  # type: ignore[call-arg]
            for merge in byte_merges
        ]
        self.tokens += fallback.tokens[first_new:]
        old = len(self._base.merges)
        self.merges[old:] = heapq.merge(self.merges[old:], moved, key=lambda merge: -merge.count)
        return len(byte_merges)

    def _learn(self, wanted: int) -> None:
        merges = self._next_merges(Request(self._history, self._rules, self._spellings, wanted))
        self._exhausted = len(merges) == 0
        rows, spellings = merges.tolist(), self._spellings
        for left, right, _, _ in rows:
            spellings.append(spellings[left] + spellings[right])
        lengths = np.fromiter(map(len, spellings[len(self._ids) :]), np.int64)
        self._history = self._history.extended(merges, lengths)
        self._ids += [_NO_ID] * len(rows)
        self._unused += rows

    def _bar_waiting_characters(self) -> None:
        """Merges learned ahead may use those characters, so they are forgotten."""
        kept = len(self._ids) - len(self._unused)
        barred = [symbol for _, symbol in self._waiting]
        self._history = self._history.without_last(len(self._unused)).barring(barred)
        del self._ids[kept:], self._spellings[kept:]
        self._unused.clear()
        self._waiting.clear()

    def _learner_over(self, inventory: Counts) -> "Learner":
        base = replace(self._base, merges=(), unit="byte")
        cap = self._history.max_token_length
        return Learner(base, in_one_window(inventory), self._rules, {}, cap)


def in_one_window(inventory: Counts) -> NextMerges:
    """Merges from a single uncut window, with no shards. Only so do words keep their order."""

    def next_merges(request: Request) -> Merges:
        if len(request.history.merges):
            return request.history.merges[:0]
        words = request.history.alphabet.spell(inventory.strings)
        return learn_merges(words, inventory.counts, request, 1, np.empty(0, np.int64))

    return next_merges


def _first_history(
    base: Model, characters: dict[int, int], spellings: list[bytes], max_token_length: int | None
) -> History:
    symbol_of_id = np.arange(len(base.tokens)) + len(characters)
    for code, i in base.characters().items():
        symbol_of_id[i] = characters[code]
    merges = np.array(base.merges, np.int64).reshape(-1, 4)
    merges[:, :3] = symbol_of_id[merges[:, :3]]
    if base.unit == "unicode" and any(_is_loose(base.tokens[m.left]) for m in base.merges):
        raise ConfigError(
            "a model with byte fallback cannot be extended, since new characters would repeat its "
            "byte tokens: train the larger size from the same counts"
        )
    tokens = {token: i + len(characters) for token, i in base.ordinary_tokens().items()}
    return History(
        Alphabet.of(tokens, characters),
        merges,
        np.fromiter(map(len, spellings), np.int64),
        min(max_token_length or NO_LENGTH_CAP, NO_LENGTH_CAP),
    )


def _is_loose(token: bytes) -> bool:
    return len(token) == 1 and not token.isascii()
