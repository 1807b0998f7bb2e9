"""Which pairs may become superwords, as decided from the shapes of their two symbols.

Here a word is a run of bytes other than the space. A superword has only so many, and never holds
": ". A string that breaks either rule breaks it within any longer string too. So no merge will ever
cross the boundary of such a pair, and it need never be hot, however frequent it is.

A shape is one integer: the number of words, above three flags. That of two symbols end to end
follows from their own, so no spelling is needed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Int64s, inline
from ray_bpe.tokenizer.words import Merges

_STARTS_IN_A_WORD, _ENDS_IN_A_WORD, _ENDS_IN_A_COLON, _ONE_WORD = 1, 2, 4, 8
_BARRED = _ONE_WORD << 32  # for holding ": ", which counts as more words than any limit
ANY_SHAPE = 1 << 62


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


joined_shape = inline(_joined)
