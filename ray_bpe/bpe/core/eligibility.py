"""Tests for pairs that may not merge, which need no spelling and so suit a kernel.

A merge may not repeat a token. The hash of two strings end to end follows from their own, so the
window's kernel keeps one for each symbol. Where a token has the same hash, Python compares bytes.

A superword has only so many words (runs of bytes other than the space), and never holds ": ". A
string that breaks either rule breaks it within any longer string too. So no merge will ever cross
the boundary of such a pair, and it need never be hot. A symbol's shape is one integer: the number
of its words, above three flags. That of two symbols end to end follows from their own.
SentencePiece's rules are of the same kind, and have their own shapes in `pretokenize/shapes.py`.

Any other rule is a `Veto`, which Python applies to each pair that is about to win. A longer text
may pass where a shorter one failed, so a vetoed pair stays hot and is passed over, as a duplicate.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Bytes, Int64s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.kernels.pair_table import PairTable, value_of
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize import shapes as of_pieces
from ray_bpe.tokenizer.words import Merges

Veto = Callable[[bytes], object]  # true for a token that may not be learned; it is pickled

_BASE = 0x100000001B3
_STARTS_IN_A_WORD, _ENDS_IN_A_WORD, _ENDS_IN_A_COLON, _ONE_WORD = 1, 2, 4, 8
_BARRED = _ONE_WORD << 32  # for holding ": ", which counts as more words than any limit
ANY_SHAPE = 1 << 62


class SpellingHashes(NamedTuple):
    """Bytes are read as the digits of a number in `_BASE`, modulo 2 to the 64."""

    values: MutInt64s  # by symbol
    shifts: MutInt64s  # by symbol: `_BASE` to the power of its length
    existing: MutInt64s  # the slots of a `PairTable` whose keys are the existing tokens' values


def spelling_hashes(spellings: Strings, more: int, existing: Collection[bytes]) -> SpellingHashes:
    """Leave room for `more` symbols."""
    keys = np.unique(_hashes(Strings.of(existing), 0)[0])
    table = PairTable.of(keys, np.ones(len(keys), np.int64))
    return SpellingHashes(*_hashes(spellings, more), table.slots)


def _hashes(strings: Strings, more: int) -> tuple[MutInt64s, MutInt64s]:
    values, shifts = np.zeros((2, strings.size + more), np.int64)
    _hash_all(*strings, values, shifts)
    return values, shifts


@kernel
def _hash_all(data: Bytes, offsets: Int64s, values: MutInt64s, shifts: MutInt64s) -> None:
    for i in range(len(offsets) - 1):
        value, shift = unsigned(0), unsigned(1)
        for position in range(offsets[i], offsets[i + 1]):
            value, shift = value * unsigned(_BASE) + data[position], shift * unsigned(_BASE)
        values[i], shifts[i] = signed(value), signed(shift)


@inline
def hash_and_suspect(hashes: SpellingHashes, left: int, right: int, symbol: int) -> bool:
    """Give `symbol` the hash of a pair, and return whether an existing token has the same."""
    shift = unsigned(hashes.shifts[right])
    value = signed(unsigned(hashes.values[left]) * shift + unsigned(hashes.values[right]))
    hashes.values[symbol] = value
    hashes.shifts[symbol] = signed(unsigned(hashes.shifts[left]) * shift)
    return value_of(hashes.existing, value) != 0


class WordLimit(NamedTuple):
    shapes: Int64s  # by symbol
    largest_shape: int
    earlier_merges: int  # those that were learned before the limit applied

    @staticmethod
    def of(spellings: Sequence[bytes], max_words: int, earlier_merges: int) -> "WordLimit":
        shapes = np.fromiter(map(_shape_of, spellings), np.int64)
        return WordLimit(shapes, (max_words + 1) * _ONE_WORD - 1, earlier_merges)

    def allows(self, lefts: Int64s, rights: Int64s) -> NDArray[np.bool_]:
        return np.asarray(_joined(self.shapes[lefts], self.shapes[rights]) <= self.largest_shape)

    def extended(self, merges: Merges) -> "WordLimit":
        shapes = self.shapes.tolist()
        for left, right in merges[:, :2].tolist():
            shapes.append(_joined(shapes[left], shapes[right]))
        return self._replace(shapes=np.array(shapes, np.int64))


class PieceLimit(NamedTuple):
    shapes: Int64s  # by symbol
    largest_shape: int

    def allows(self, lefts: Int64s, rights: Int64s) -> NDArray[np.bool_]:
        shapes = of_pieces.joined(self.shapes[lefts], self.shapes[rights])
        return np.asarray(shapes <= self.largest_shape)

    def extended(self, merges: Merges) -> "PieceLimit":
        """Each pass takes the merges whose parts are known, and no piece is long."""
        shapes = np.pad(self.shapes, (0, len(merges)))
        while len(merges):
            lefts, rights = shapes[merges[:, :2].T]
            is_ready = (lefts != 0) & (rights != 0)
            shapes[merges[is_ready, 2]] = of_pieces.joined(lefts[is_ready], rights[is_ready])
            merges = merges[~is_ready]
        return self._replace(shapes=shapes)


def _shape_of(token: bytes) -> int:
    return (
        sum(map(bool, token.split(b" "))) * _ONE_WORD
        + (b": " in token) * _BARRED
        + (not token.startswith(b" ")) * _STARTS_IN_A_WORD
        + (not token.endswith(b" ")) * _ENDS_IN_A_WORD
        + token.endswith(b":") * _ENDS_IN_A_COLON
    )


def _joined(left: Any, right: Any) -> Any:
    """This serves integers, arrays and kernels alike, so it has no branch."""
    starts_in_a_word = (right & _STARTS_IN_A_WORD) != 0
    share_a_word = ((left & _ENDS_IN_A_WORD) != 0) & starts_in_a_word
    makes_colon_space = ((left & _ENDS_IN_A_COLON) != 0) > starts_in_a_word
    outer = (left & ~(_ENDS_IN_A_WORD | _ENDS_IN_A_COLON)) + (right & ~_STARTS_IN_A_WORD)
    return outer - share_a_word * _ONE_WORD + makes_colon_space * _BARRED


joined_shape, joined_piece = inline(_joined), inline(of_pieces.joined)
