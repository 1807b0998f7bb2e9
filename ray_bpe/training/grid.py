"""This module counts pairs in a square array, while the symbols are few enough for one.

That takes half the time of a hash table, in the rounds whose words are longest.
"""

import numpy as np

from ray_bpe.kernels.intrinsics import signed, unsigned
from ray_bpe.kernels.jit import Int64s, MutInt64s, kernel
from ray_bpe.kernels.pages import zeroed
from ray_bpe.kernels.pair_table import PairTable, pair_keys
from ray_bpe.training.chunk import Chunk
from ray_bpe.training.packing import NarrowSymbols

_MOST_CELLS = 1 << 21  # more would miss the cache as often as a hash table does
_ALWAYS_WORTH_CELLS = 1 << 17
_MOST_TABLE_BYTES_A_CELL = 64


class PairGrid:
    """The cell of a pair is `left * side + right`. The last row and column stand for END."""

    def __init__(self, vocabulary: int) -> None:
        self._side = vocabulary + 1
        self._cells = zeroed(self._side**2, np.int64)

    @staticmethod
    def serves(vocabulary: int, expected_symbols: int, table_bytes: int) -> bool:
        """Reading the cells must cost less than the words do, and their table must fit."""
        worth = max(expected_symbols // 4, _ALWAYS_WORTH_CELLS)
        fitting = table_bytes // _MOST_TABLE_BYTES_A_CELL
        return (vocabulary + 1) ** 2 <= min(worth, fitting, _MOST_CELLS)

    def add(self, chunk: Chunk) -> None:
        """The chunk is narrow, as so few symbols always are."""
        _count(
            chunk.symbols[: chunk.symbol_count + len(chunk.counts)],
            chunk.counts,
            self._side,
            self._cells,
        )

    def table(self) -> PairTable:
        cells = np.flatnonzero(self._cells != 0)
        return PairTable.of(pair_keys(*np.divmod(cells, self._side)), self._cells[cells])


@kernel
def _count(symbols: NarrowSymbols, counts: Int64s, side: int, cells: MutInt64s) -> None:
    word, end = -1, side - 1
    left = end
    for i in range(len(symbols)):
        word += left == end
        right = min(signed(symbols[i]), end)
        cells[unsigned(left * side + right)] += counts[unsigned(word)]
        left = right
