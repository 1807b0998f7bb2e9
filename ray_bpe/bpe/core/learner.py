"""A vocabulary that grows from the rounds' merges: ids, characters and byte fallback.

A character takes a slot but changes no count, so characters need no part in a round. Merges come
in falling order of count, and each character goes in before the first that it equals or beats.

While rounds run, all is kept in arrays. Python's objects are made only when they are asked for.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import le

import numpy as np

from ray_bpe.bpe.core.eligibility import WordLimit
from ray_bpe.bpe.core.history import NO_LENGTH_CAP, History, Request, Rules
from ray_bpe.bpe.core.ranking import Threshold
from ray_bpe.bpe.core.window import learn_in_window
from ray_bpe.errors import ConfigError
from ray_bpe.jit import Int64s, MutBytes, MutInt64s, kernel
from ray_bpe.kernels.intrinsics import copy_bytes
from ray_bpe.kernels.strings import Counts, Strings, with_room
from ray_bpe.runtime.memory import release_unused_memory
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.packed import PackedMerges, as_rows
from ray_bpe.tokenizer.words import NO_MERGES, Alphabet, Merges

NextMerges = Callable[[Request], Merges]
_NO_ID = -1


class Learner:
    """Adds tokens to `base`, whose merges apply to the words first.

    `characters` has the count of each code point, and is empty for byte units.
    With `max_words`, the new tokens keep the rules of superwords.
    """

    def __init__(
        self,
        base: Model,
        next_merges: NextMerges,
        rules: Rules,
        characters: Mapping[int, int],
        max_token_length: int | None = None,
        max_words: int | None = None,
    ) -> None:
        self._base, self._next_merges, self._rules = base, next_merges, rules
        self._size, self._tokens = len(base.tokens), list(base.tokens)
        self._unlisted: list[tuple[int, int]] = []  # the ranges of symbols that follow `_tokens`
        self._rows, self._listed_rows = np.empty(0, np.int64), 0  # the first merges, in ids
        self._byte_merges = NO_MERGES  # of byte fallback, in ids
        self._last_count = 0
        self._unused = NO_MERGES  # learned, but not in the vocabulary yet
        self._exhausted = False

        known = base.characters()
        characters = {code: count for code, count in characters.items() if code >= 0x80}
        symbols = {code: i for i, code in enumerate(sorted({*known, *characters}))}
        spellings = [*(chr(code).encode() for code in symbols), *base.tokens]
        self._spellings = Strings.of(spellings)
        self._ids = np.array([*(known.get(c, _NO_ID) for c in symbols), *range(len(base.tokens))])
        self._history = _first_history(base, symbols, spellings, max_token_length)
        if max_words:
            limit = WordLimit.of(spellings, max_words, len(base.merges))
            self._history = replace(self._history, word_limit=limit)

        self._character_counts = {symbols[code]: count for code, count in characters.items()}
        tie = 1 if rules.tie_break == "largest_content" else -1
        # (count, symbol) of the characters that may yet take a slot, the best last.
        self._waiting = sorted(
            (
                (count, symbol)
                for symbol, count in self._character_counts.items()
                if self._ids[symbol] == _NO_ID
                and len(spellings[symbol]) <= self._history.max_token_length
            ),
            key=lambda character: (character[0], tie * character[1]),
        )

    @property
    def tokens(self) -> list[bytes]:
        for first, end in self._unlisted:
            self._tokens += self._spellings.between(first, end).to_list()
        self._unlisted.clear()
        return self._tokens

    @property
    def merges(self) -> PackedMerges:
        listed, taken = self._listed_rows, len(self._history.merges) - len(self._unused)
        if self._base.unit == "byte":  # symbols are ids
            return PackedMerges(self._history.merges[:taken])
        self._rows, self._listed_rows = with_room(self._rows, 4 * listed, 4 * taken), taken
        rows = self._rows[: 4 * taken].reshape(-1, 4)
        rows[listed:] = self._history.merges[listed:taken]
        for column in rows[listed:, :3].T:
            column[:] = self._ids[column]
        if len(self._byte_merges):
            rows = np.concatenate([rows, self._byte_merges])
            new = rows[len(self._base.merges) :]
            new[:] = new[np.argsort(-new[:, 3], kind="stable")]  # on a tie, bytes come last
        return PackedMerges(rows)

    def model(self) -> Model:
        return replace(self._base, tokens=tuple(self.tokens), merges=self.merges)

    def grow(self, size: int, cutoff: int = 1, lookahead: int = 0) -> None:
        """Add tokens up to `size`, or until none is left or a pair below `cutoff` wins.

        A round is asked for at least `lookahead` merges, which makes many small calls cheap.
        """
        waiting = self._waiting
        while self._size < size:
            if len(self._unused) == 0 and not self._exhausted:
                self._learn(max(size - self._size, lookahead))
            unused = self._unused
            if waiting and waiting[-1][0] >= (unused[0, 3] if len(unused) else 0):
                self._last_count, symbol = waiting.pop()
                self._add_tokens(symbol, symbol + 1)
            elif not self._take_merges(size, max(cutoff, waiting[-1][0] + 1 if waiting else 0)):
                return

    def primary_size(self, size: int, ratio: float) -> int:
        """The size at which byte fallback takes over."""
        return len(self._base.tokens) + math.floor((size - len(self._base.tokens)) * ratio)

    def finish_with_fallback(self, size: int, cutoff: int = 1) -> int:
        """Bar the characters that have no token, and spend up to `size` on their bytes or on more
        merges, whichever count more. Return the number of byte tokens, which take the last ids.
        """
        first_new = len(self._base.tokens)
        fallback = self._learner_over_missing_characters()
        fallback.grow(first_new + size - self._size, max(self._last_count, cutoff))
        self._bar_waiting_characters()
        self.grow(size - len(fallback.merges), cutoff)

        moved = fallback.merges.rows.copy()
        moved[:, :3] += (moved[:, :3] >= first_new) * (self._size - first_new)
        self.tokens.extend(fallback.tokens[first_new:])
        self._size, self._byte_merges = self._size + len(moved), moved
        return len(moved)

    def _learn(self, wanted: int) -> None:
        merges = self._next_merges(Request(self._history, self._rules, self._spellings, wanted))
        self._exhausted = len(merges) == 0
        self._spellings = _with_results(self._spellings, merges)
        lengths = np.diff(self._spellings.offsets[len(self._ids) :])
        self._history = self._history.extended(merges, lengths)
        self._ids = np.append(self._ids, np.full(len(merges), _NO_ID))
        self._unused = self._history.merges[len(self._history.merges) - len(merges) :]
        release_unused_memory(len(self._ids), is_growing=True)

    def _add_tokens(self, first: int, end: int) -> None:
        """Give a range of symbols the next ids."""
        self._ids[first:end] = np.arange(self._size, self._size + end - first)
        self._unlisted.append((first, end))
        self._size += end - first

    def _take_merges(self, size: int, least: int) -> bool:
        """Add the next merges that count at least so much. Return whether there was one."""
        fitting = self._unused[: size - self._size]
        count = len(list(takewhile(partial(le, least), fitting[:, 3].data)))
        added, self._unused = self._unused[:count], self._unused[count:]
        if count:
            self._add_tokens(int(added[0, 2]), int(added[-1, 2]) + 1)
            self._last_count = int(added[-1, 3])
        return count > 0

    def _bar_waiting_characters(self) -> None:
        """Merges learned ahead may use those characters, so they are forgotten."""
        kept = len(self._ids) - len(self._unused)
        barred = [symbol for _, symbol in self._waiting]
        self._history = self._history.without_last(len(self._unused)).barring(barred)
        self._spellings = self._spellings.between(0, kept)
        self._ids, self._unused = self._ids[:kept], NO_MERGES
        self._waiting.clear()

    def _learner_over_missing_characters(self) -> "Learner":
        """They include those that are over the length cap, and so never waited for a slot."""
        missing = {
            self._spellings.between(symbol, symbol + 1).joined().tobytes(): count
            for symbol, count in self._character_counts.items()
            if self._ids[symbol] == _NO_ID
        }
        words = Counts(Strings.of(missing), np.array(list(missing.values()), np.int64))
        base = replace(self._base, merges=(), unit="byte")
        return Learner(base, in_one_window(words), self._rules, {}, self._history.max_token_length)


def in_one_window(inventory: Counts) -> NextMerges:
    """Merges from a single uncut window, with no shards. Only so do words keep their order."""

    def next_merges(request: Request) -> Merges:
        words = request.history.alphabet.spell(inventory.strings)
        if len(request.history.merges):
            words = MergeTable(request.history.merges).apply(words)
        return learn_in_window(words, inventory.counts, request, Threshold(1)).merges

    return next_merges


def _first_history(
    base: Model, characters: dict[int, int], spellings: list[bytes], max_token_length: int | None
) -> History:
    symbol_of_id = np.arange(len(base.tokens)) + len(characters)
    for code, i in base.characters().items():
        symbol_of_id[i] = characters[code]
    merges = as_rows(base.merges).copy()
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


def _with_results(spellings: Strings, merges: Merges) -> Strings:
    """Append what each merge spells. Its parts may be the results of earlier ones."""
    pairs, offsets = merges[:, :2].flatten(), np.pad(spellings.offsets, (0, len(merges)))
    _add_offsets(pairs, spellings.size, offsets)
    data = np.pad(spellings.joined(), (0, offsets[-1] - spellings.total_bytes))
    _join_parts(pairs, spellings.total_bytes, offsets, data)
    return Strings(data, offsets)


@kernel
def _add_offsets(pairs: Int64s, first: int, offsets: MutInt64s) -> None:
    end = offsets[first]
    for i in range(len(pairs)):
        end += offsets[pairs[i] + 1] - offsets[pairs[i]]
        offsets[first + 1 + i // 2] = end


@kernel
def _join_parts(pairs: Int64s, end: int, offsets: Int64s, data: MutBytes) -> None:
    for part in pairs:
        end = copy_bytes(data, end, data, offsets[part], offsets[part + 1] - offsets[part])


def _is_loose(token: bytes) -> bool:
    return len(token) == 1 and not token.isascii()
