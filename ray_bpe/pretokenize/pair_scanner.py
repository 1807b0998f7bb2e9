"""Divides text between the two bytes, or characters, that stand side by side in no token.

No merge can cross such a place, so the parts merge alone as they would together. That gives words
to a method that has none of its own, and words repeat.
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int64s, MutBytes, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import ONE, STRIDE, Mask, bits_below, trailing_zeros, unsigned
from ray_bpe.kernels.intrinsics import load_uint16, range_mask, sealed
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import code_point_at, previous_start
from ray_bpe.pretokenize import shapes
from ray_bpe.pretokenize.piece_rules import class_shapes, piece_classes
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.stages import append_starts, room_for_offsets
from ray_bpe.settings.sentencepiece import SentencePiece

_JOINED, _DIVIDED, _BY_CLASS = range(3)
_VERDICTS, _EIGHT = 16 * STRIDE, np.uint64(8)
_NOTHING = np.empty(0, np.uint8)
_CONTINUATIONS = slice(0x80, 0xC0)


class PairScanner(NamedTuple):
    of_bytes: Bytes  # at a + 256 * b, as they lie in memory: what holds between a and b
    classes: Bytes = _NOTHING  # by code point
    of_classes: Bytes = _NOTHING  # at 256 * a + b, for the classes of two characters

    @staticmethod
    def of_joins(joins: bytes) -> "PairScanner":
        """Take `Recipe.joins`. A character stays whole, even if it is in no token."""
        table = _DIVIDED - np.frombuffer(joins, np.uint8).reshape(256, 256)
        table[:, _CONTINUATIONS] = _JOINED
        return PairScanner(table.T.ravel())

    @staticmethod
    def for_training(options: SentencePiece) -> "PairScanner":
        classes, each = piece_classes(), class_shapes(options)
        of_classes = (shapes.joined(each[:, None], each) >= shapes.BARRED).astype(np.uint8)
        table = np.full((256, 256), _BY_CLASS, np.uint8)
        table[:0x80, :0x80] = of_classes[np.ix_(classes[:0x80], classes[:0x80])]
        table[:, _CONTINUATIONS] = _JOINED
        return PairScanner(table.T.ravel(), classes, of_classes.ravel())

    def scan(self, strings: Strings, kinds: Int64s, space: MutInt64s) -> Strings:
        edges = room_for_offsets(strings, space)
        verdicts = np.empty(_VERDICTS, np.uint8)
        return Strings(strings.data, edges[: _divide(*strings, kinds, self, verdicts, edges)])


@kernel
def _divide(
    data: Bytes,
    offsets: Int64s,
    kinds: Int64s,
    scanner: PairScanner,
    verdicts: MutBytes,
    edges: MutInt64s,
) -> int:
    """Write the words' edges, and return their number."""
    edges[0], count = offsets[0], 1
    for piece in range(len(kinds)):
        start, end = offsets[piece], offsets[piece + 1]
        for origin in range(start + 1, end if kinds[piece] == TEXT else 0, len(verdicts)):
            size = min(end - origin, len(verdicts))
            _look_up(data, origin, size, scanner.of_bytes, verdicts)
            for first in range(0, size, STRIDE):
                within = bits_below(size - first)
                divided = range_mask(verdicts, first, _DIVIDED, _DIVIDED) & within
                unsure = range_mask(verdicts, first, _BY_CLASS, _BY_CLASS) & within
                divided = sealed(divided) | _by_class(data, origin + first, sealed(unsure), scanner)
                count = append_starts(edges, count, origin + first, divided)
        edges[count] = end
        count += 1
    return count


@inline
def _look_up(data: Bytes, origin: int, size: int, of_bytes: Bytes, verdicts: MutBytes) -> None:
    """Write what holds before each of `size` bytes."""
    for i in range(size):
        verdicts[unsigned(i)] = of_bytes[load_uint16(data, origin + i - 1)]


@inline
def _by_class(data: Bytes, origin: int, places: Mask, scanner: PairScanner) -> Mask:
    """Return those of the places where the characters on the two sides may not join."""
    divided = unsigned(0)
    while places:
        bit, places = trailing_zeros(places), places & (places - ONE)
        left = scanner.classes[unsigned(code_point_at(data, previous_start(data, origin + bit))[0])]
        right = scanner.classes[unsigned(code_point_at(data, origin + bit)[0])]
        verdict = scanner.of_classes[unsigned(left) << _EIGHT | unsigned(right)]
        divided |= unsigned(verdict) << unsigned(bit)
    return np.uint64(divided)
