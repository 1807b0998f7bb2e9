"""What a round starts from: the merges so far, and the rules.

Training works on symbols, not ids. Symbols are numbered in tie order: characters beyond ASCII by
code point, then the starting vocabulary by id, then merges as they are learned. So the smallest
pair of symbols is the `smallest_pair_id`, whatever ids the tokens end up with.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from ray_bpe.bpe.core.bounds import CoordinatorBounds
from ray_bpe.bpe.core.eligibility import PieceLimit, Veto, WordLimit
from ray_bpe.jit import Int64s
from ray_bpe.kernels.pair_table import split_keys
from ray_bpe.kernels.strings import Strings
from ray_bpe.settings.vocabulary import TieBreak
from ray_bpe.tokenizer.words import Alphabet, Merges

NO_LENGTH_CAP = 1 << 40
NO_TURNS = np.empty(0, np.int64)
_BARRED = NO_LENGTH_CAP + 1


@dataclass(frozen=True, eq=False)
class History:
    """With its counts, all that a shard's state depends on. Every call to a shard carries it."""

    alphabet: Alphabet
    merges: Merges
    lengths: Int64s  # by symbol, in bytes; a barred symbol is longer than any cap
    max_token_length: int = NO_LENGTH_CAP
    word_limit: WordLimit | None = None  # while superwords are learned
    piece_limit: PieceLimit | None = None  # while SentencePiece's pieces are learned
    first_ranks: Int64s | None = None  # of the starting model's merges, if some are equal

    def eligible(self, keys: Int64s) -> Int64s:
        """The indices of the pairs that may be merged."""
        lefts, rights = split_keys(keys)
        # END lies past the table, and so is barred.
        lengths = np.append(self.lengths, _BARRED)
        total = lengths.take(lefts, mode="clip") + lengths.take(rights, mode="clip")
        short = np.flatnonzero(total <= self.max_token_length)
        if self.word_limit:
            return short[self.word_limit.allows(lefts[short], rights[short])]
        if self.piece_limit:
            return short[self.piece_limit.allows(lefts[short], rights[short])]
        return short

    def extended(self, merges: Merges, lengths: Int64s) -> "History":
        return replace(
            self,
            merges=np.concatenate([self.merges, merges]),
            lengths=np.concatenate([self.lengths, lengths]),
            word_limit=self.word_limit and self.word_limit.extended(merges),
            piece_limit=self.piece_limit and self.piece_limit.extended(merges),
        )

    def without_last(self, count: int) -> "History":
        return replace(
            self,
            merges=self.merges[: len(self.merges) - count],
            lengths=self.lengths[: len(self.lengths) - count],
        )

    def barring(self, symbols: list[int]) -> "History":
        lengths = self.lengths.copy()
        lengths[symbols] = _BARRED
        return replace(self, lengths=lengths)

    def continues(self, earlier: "History") -> bool:
        return all(map(np.array_equal, self.alphabet, earlier.alphabet)) and np.array_equal(
            self.merges[: len(earlier.merges)], earlier.merges
        )

    def has_eligibility_of(self, earlier: "History") -> bool:
        return self.max_token_length == earlier.max_token_length and np.array_equal(
            self.lengths[: len(earlier.lengths)], earlier.lengths
        )


@dataclass(frozen=True)
class Rules:
    """How the coordinator picks merges. The window size and the bounds never change a result."""

    tie_break: TieBreak | Literal["first_seen", "shortest_text"] = "smallest_pair_id"
    floor: int = 1  # pairs that count less are never merged
    existing_tokens: frozenset[bytes] = frozenset()  # no merge may spell one of these
    window_size: int | None = None  # K, the number of leading pairs; by default it grows
    bounds: CoordinatorBounds = field(default_factory=CoordinatorBounds)
    byte_ranks: bytes = bytes(range(256))  # by byte: its place in the order of `largest_content`
    vetoes: tuple[Veto, ...] = ()  # with any, the window's kernel returns to Python for each merge


@dataclass(frozen=True, eq=False)
class Request:
    """Asks the coordinator for the next merges."""

    history: History
    rules: Rules
    spellings: Strings  # by symbol
    wanted: int  # the most merges to learn
    turns: Int64s = field(default_factory=NO_TURNS.copy)  # with parity: whose each step was

    @property
    def divides_ties(self) -> bool:
        """Whether a threshold may fall within a tie."""
        return self.rules.tie_break == "smallest_pair_id"
