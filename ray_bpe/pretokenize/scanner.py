"""This module is the mask scanner: it uses `masks` where they apply, and `scalar` elsewhere."""

import numpy as np

from ray_bpe.jit import Bytes, Int64s, MutInt64s, inline, kernel
from ray_bpe.kernels.intrinsics import (
    STRIDE,
    Mask,
    count_ones,
    leading_zeros,
    put_eight,
    signed,
    unsigned,
)
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.masks import stride_starts
from ray_bpe.pretokenize.patterns import Dialect
from ray_bpe.pretokenize.pieces import TEXT, Pieces
from ray_bpe.pretokenize.scalar import Piece, pretoken_end

SPARE_OFFSETS = 8  # how many `append_starts` may write past the true ones
NO_SPACE = np.empty(0, np.int64)
# Eight places for each byte, of which the first name its set bits.
_SET_BITS = np.array(
    [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint8
).ravel()


def room_for_offsets(strings: Strings, space: MutInt64s) -> MutInt64s:
    """Return `space` if a scanner's offsets are sure to fit it, and else a new array."""
    needed = strings.total_bytes + 1 + SPARE_OFFSETS
    return space if needed <= len(space) else np.empty(needed, np.int64)


def scan(pieces: Pieces, classes: Bytes, dialect: Dialect, space: MutInt64s) -> Strings:
    """Return the pretokens of valid UTF-8. A special token is one pretoken."""
    data, bounds = pieces.strings
    offsets = room_for_offsets(pieces.strings, space)
    count = scan_into(data, bounds, pieces.kinds, classes, dialect, offsets)
    return Strings(data, offsets[:count])


@inline
def append_starts(offsets: MutInt64s, count: int, origin: int, starts: Mask) -> int:
    """Append a stride's starts. Writing a few too many takes no branch."""
    for first in range(0, STRIDE, 8):
        byte = signed(starts >> unsigned(first)) & 0xFF
        put_eight(offsets, count, _SET_BITS, 8 * byte, origin + first)
        count += count_ones(unsigned(byte))
    return count


@inline
def _scan_piece(piece: Piece, start: int, dialect: Dialect, offsets: MutInt64s, count: int) -> int:
    while start < piece.end:
        scalar_through = start
        if start + STRIDE <= len(piece.data):
            origin = start
            starts, first_hard = stride_starts(piece, origin, dialect)
            if starts:
                count = append_starts(offsets, count, origin, starts)
                start = origin + STRIDE - 1 - leading_zeros(starts)
            if first_hard < STRIDE:
                scalar_through = min(origin + first_hard, piece.end - 1)
        while start <= scalar_through:
            start = pretoken_end(piece, start, dialect)
            offsets[unsigned(count)] = start
            count += 1
    return count


@kernel
def scan_into(
    data: Bytes, bounds: Int64s, kinds: Int64s, classes: Bytes, dialect: Dialect, offsets: MutInt64s
) -> int:
    """Return the number of offsets. There must be room as `room_for_offsets` makes it."""
    offsets[0] = bounds[0]
    count = 1
    for i in range(len(kinds)):
        if kinds[i] == TEXT:
            piece = Piece(data, bounds[i + 1], classes)
            count = _scan_piece(piece, bounds[i], dialect, offsets, count)
        else:
            offsets[count] = bounds[i + 1]
            count += 1
    return count
