"""The counts of a shard's pairs, in a table of bounded size.

If they do not all fit, none is kept. Each question then costs passes over the words, one for each
range of the pairs' hashes.

While the symbols are few enough, pairs are counted in a grid, a square array. That takes half the
time of a hash table, in the rounds whose words are longest.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ray_bpe.bpe.core.chunk import NARROW, Chunk, NarrowSymbols, Packing
from ray_bpe.bpe.core.history import History
from ray_bpe.bpe.core.ranking import Report, joined
from ray_bpe.jit import Int64s, MutInt64s, kernel
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.kernels.hash_range import ALL_HASHES, HashRange
from ray_bpe.kernels.pages import zeroed
from ray_bpe.kernels.pair_table import PairTable, pair_keys

Chunks = Callable[[], Iterable[Chunk]]  # each call starts a pass

_MOST_CELLS = 1 << 21  # more would miss the cache as often as a hash table does
_ALWAYS_WORTH_CELLS = 1 << 17
_MOST_TABLE_BYTES_A_CELL = 64
_SLOTS_AT_A_TIME = 1 << 17
_LARGEST_IDLE_BYTES = 8 << 20


class PairCounts:
    def __init__(self, table_bytes: int) -> None:
        self._table_bytes = table_bytes
        self._widest_pass = 1.0  # of all hashes
        self._table: PairTable | None = None
        self._size: int | None = None  # the number of pairs, if they all fit one table
        self._leading: tuple[int, Report] | None = None  # worth keeping if it took passes

    def count(self, chunks: Iterable[Chunk], history: History, expected_symbols: int) -> None:
        """Replace the counts. Those of the round before tell how large these will be."""
        vocabulary, expected = len(history.lengths), 2 * (self._size or 0)
        may_fit = self._size is not None or self._widest_pass >= 0.5
        self._table = self._leading = None
        if Packing.of(history) == NARROW and self._grid_serves(vocabulary, expected_symbols):
            self._table = _counted_in_grid(chunks, vocabulary)
        else:
            self._table = PairTable(expected, self._table_bytes) if may_fit else None
            for chunk in chunks:
                if self._table and not self._table.count_adjacent(*chunk.as_int32s()):
                    self._table, self._widest_pass = None, min(self._widest_pass, 0.5)
        self._size = self._table.size if self._table else None

    def release(self) -> None:
        """Free a large table, which is seldom asked again. A pass can stand in for it."""
        largest = min(self._table_bytes // 8, _LARGEST_IDLE_BYTES)
        if self._table and self._table.slots.nbytes > largest:
            self._table = None

    def forget_leading(self) -> None:
        self._leading = None

    def leading(self, chunks: Chunks, history: History, size: int) -> Report:
        if self._leading is None or self._leading[0] < size:
            # A report that is too short is asked for again, twice as long.
            kept = size if self._table else max(size, min(4 * size, self._table_bytes // 64))
            report = _leading(self._tables(chunks, ALL_HASHES), history, kept)
            if self._table:
                return report
            self._leading = kept, report
        return self._leading[1].leading(size)

    def exact(
        self, chunks: Chunks, history: History, hashes: HashRange, most: int
    ) -> Report | None:
        """Return every eligible pair in a range of hashes, or None if there are over `most`."""
        found: list[Report] = []
        for table in self._tables(chunks, hashes):
            for slots in table.stretches(_SLOTS_AT_A_TIME):
                found.append(_eligible(*table.items(1, slots, hashes), history))
                if (most := most - len(found[-1].keys)) < 0:
                    return None
        return joined(found)

    def of(self, chunks: Chunks, keys: Int64s) -> Int64s:
        counts = np.zeros(len(keys), np.int64)
        for table in self._tables(chunks, ALL_HASHES):
            counts += table.get(keys)
        return counts

    def _grid_serves(self, vocabulary: int, expected_symbols: int) -> bool:
        """Reading the cells must cost less than the words do, and their table must fit."""
        worth = max(expected_symbols // 4, _ALWAYS_WORTH_CELLS)
        fitting = self._table_bytes // _MOST_TABLE_BYTES_A_CELL
        return (vocabulary + 1) ** 2 <= min(worth, fitting, _MOST_CELLS)

    def _tables(self, chunks: Chunks, hashes: HashRange) -> Iterator[PairTable]:
        """Yield tables with no pair in common, that hold at least all pairs in the range."""
        if self._table:
            yield self._table
            return
        pending, table = [hashes], PairTable(self._size or self._table_bytes, self._table_bytes)
        while pending:
            some = pending.pop()
            if some.fraction <= self._widest_pass:
                table.clear()
                if all(table.count_adjacent_within(*c.as_int32s(), some) for c in chunks()):
                    yield table
                    continue
                self._widest_pass = some.fraction / 2
            pending += some.divide(2)


def _counted_in_grid(chunks: Iterable[Chunk], vocabulary: int) -> PairTable:
    """The cell of a pair is `left * side + right`. The last row and column stand for END."""
    side = vocabulary + 1
    cells = zeroed(side**2, np.int64)
    for chunk in chunks:
        _count(chunk.symbols[: chunk.symbol_count + len(chunk.counts)], chunk.counts, side, cells)
    used = np.flatnonzero(cells != 0)
    return PairTable.of(pair_keys(*np.divmod(used, side)), cells[used])


@kernel
def _count(symbols: NarrowSymbols, counts: Int64s, side: int, cells: MutInt64s) -> None:
    word, end = -1, side - 1
    left = end
    for i in range(len(symbols)):
        word += left == end
        right = min(signed(symbols[i]), end)
        cells[unsigned(left * side + right)] += counts[unsigned(word)]
        left = right


def _leading(tables: Iterable[PairTable], history: History, size: int) -> Report:
    """Once enough pairs are found, those that count no more than the dropped are passed over."""
    found, length, left_out = [], 0, 0
    for table in tables:
        for slots in table.stretches(_SLOTS_AT_A_TIME):
            found.append(_eligible(*table.items(left_out + 1, slots), history))
            if (length := length + len(found[-1].keys)) > 2 * size:
                found = [joined(found).leading(size)]
                length, left_out = size, found[0].left_out
    return joined(found).leading(size)


def _eligible(keys: Int64s, counts: Int64s, history: History) -> Report:
    chosen = history.eligible(keys)
    counts = counts[chosen]
    return Report(keys[chosen], counts, counts, 0)
