"""Divides text between the two bytes, or characters, that stand side by side in no token.

No merge can cross such a place, so the parts merge alone as they would together. That gives words
to a method that has none of its own, and words repeat.
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int64s, MutInt64s, kernel
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import code_point_at, previous_start
from ray_bpe.pretokenize import shapes
from ray_bpe.pretokenize.piece_rules import class_shapes, piece_classes
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.stages import room_for_offsets
from ray_bpe.settings.sentencepiece import SentencePiece

_JOINED, _DIVIDED, _BY_CLASS = range(3)
_NOTHING = np.empty(0, np.uint8)
_CONTINUATIONS = slice(0x80, 0xC0)


class PairScanner(NamedTuple):
    of_bytes: Bytes  # at 256 * a + b: what holds between the bytes a and b
    classes: Bytes = _NOTHING  # by code point
    of_classes: Bytes = _NOTHING  # as `of_bytes`, for the classes of two characters

    @staticmethod
    def of_joins(joins: bytes) -> "PairScanner":
        """Take `Recipe.joins`. A character stays whole, even if it is in no token."""
        table = _DIVIDED - np.frombuffer(joins, np.uint8).reshape(256, 256)
        table[:, _CONTINUATIONS] = _JOINED
        return PairScanner(table.ravel())

    @staticmethod
    def for_training(options: SentencePiece) -> "PairScanner":
        classes, each = piece_classes(), class_shapes(options)
        of_classes = (shapes.joined(each[:, None], each) >= shapes.BARRED).astype(np.uint8)
        table = np.full((256, 256), _BY_CLASS, np.uint8)
        table[:0x80, :0x80] = of_classes[np.ix_(classes[:0x80], classes[:0x80])]
        table[:, _CONTINUATIONS] = _JOINED
        return PairScanner(table.ravel(), classes, of_classes.ravel())

    def scan(self, strings: Strings, kinds: Int64s, space: MutInt64s) -> Strings:
        edges = room_for_offsets(strings, space)
        return Strings(strings.data, edges[: _divide(*strings, kinds, self, edges)])


@kernel
def _divide(
    data: Bytes, offsets: Int64s, kinds: Int64s, scanner: PairScanner, edges: MutInt64s
) -> int:
    """Write the words' edges, and return their number."""
    of_bytes, classes, of_classes = scanner
    edges[0], count = offsets[0], 1
    for piece in range(len(kinds)):
        start, end = offsets[piece], offsets[piece + 1]
        before = signed(data[start])
        for position in range(start + 1, end if kinds[piece] == TEXT else 0):
            byte = signed(data[unsigned(position)])
            verdict, before = signed(of_bytes[unsigned(before << 8 | byte)]), byte
            if verdict == _BY_CLASS:
                left = classes[code_point_at(data, previous_start(data, position))[0]]
                right = classes[code_point_at(data, position)[0]]
                verdict = signed(of_classes[signed(left) << 8 | signed(right)])
            edges[unsigned(count)] = position
            count += verdict
        edges[count] = end
        count += 1
    return count
