"""This module tells which boundaries of a shard's words may be hot, with one load for each."""

import numpy as np

from ray_bpe.kernels.intrinsics import leading_zeros, load_int64, unsigned
from ray_bpe.kernels.jit import Bytes, Int64s, MutBytes, kernel
from ray_bpe.kernels.pages import zeroed
from ray_bpe.kernels.pair_table import split_keys
from ray_bpe.training.packing import Packing, Symbols

_FILTER_BYTES_A_PAIR = 64
_SMALLEST_FILTER = 1 << 17
_MIX = -0x61C8864680B583EB


class HotFilter:
    """A byte for each hash, which is 1 for the hot pairs. A false hit only lengthens a fragment."""

    def __init__(self, keys: Int64s, packing: Packing, most_bytes: int) -> None:
        size = max(min(len(keys) * _FILTER_BYTES_A_PAIR, most_bytes // 2), _SMALLEST_FILTER)
        self._marks, self._width = zeroed(1 << (size - 1).bit_length(), np.uint8), packing.width
        lefts, rights = split_keys(keys)
        pairs = (lefts | rights << 8 * self._width).view(np.uint64)
        hashes = pairs * np.uint64(_multiplier(self._width) % 2**64)
        self._marks[hashes >> np.uint64(65 - len(self._marks).bit_length())] = 1

    def test(self, symbols: Symbols) -> Bytes:
        """Return whether each symbol begins a pair that may be hot. The last few are left unset."""
        found = np.empty(len(symbols), np.uint8)
        _test(symbols.view(np.uint8), self._width, _multiplier(self._width), self._marks, found)
        return found


def _multiplier(width: int) -> int:
    """Its low bits are 0, so that whatever follows a pair in eight bytes drops out of a product."""
    return _MIX >> 64 - 16 * width << 64 - 16 * width | 1 << 64 - 16 * width


@kernel
def _test(symbols: Bytes, width: int, multiplier: int, marks: Bytes, found: MutBytes) -> None:
    shift = unsigned(leading_zeros(len(marks)) + 1)
    for i in range(len(found) - 4):
        found[i] = marks[unsigned(load_int64(symbols, i * width) * multiplier) >> shift]
