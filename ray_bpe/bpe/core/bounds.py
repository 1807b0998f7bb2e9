"""How a memory limit is divided among the structures of the merge phase.

No bound changes a result. Past one, a shard streams or makes more passes, and rounds get smaller.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

Arrays = Sequence[NDArray[Any]]

STORE_FRACTION = 3 / 8  # of a worker's memory, for the arrays that its store holds there
_NO_BOUND = 1 << 62


class StoredArrays(Protocol):
    def load(self) -> Arrays: ...


class ArrayStore(Protocol):
    """Holds arrays until they are needed again, in memory or elsewhere."""

    def keep(self, arrays: Arrays, *, cold: bool = False) -> StoredArrays:
        """`cold` arrays are seldom needed."""


class _InMemory(NamedTuple):
    arrays: Arrays = ()

    def keep(self, arrays: Arrays, *, cold: bool = False) -> "_InMemory":
        return _InMemory(arrays)

    def load(self) -> Arrays:
        return self.arrays


class ShardBounds(NamedTuple):
    store: ArrayStore = _InMemory()
    pair_table_bytes: int = _NO_BOUND
    fragment_table_bytes: int = _NO_BOUND

    @staticmethod
    def within(memory: int, store: ArrayStore) -> "ShardBounds":
        """The tables get less than the store leaves, since each is copied as it grows."""
        return ShardBounds(store, max(memory // 4, 1 << 16), max(memory // 5, 1 << 18))


class CoordinatorBounds(NamedTuple):
    window_symbols: int = 1 << 23
    reported_pairs: int = 1 << 21

    @staticmethod
    def within(memory: int) -> "CoordinatorBounds":
        """A symbol of a window takes about 90 bytes, and a pair of summed reports about 120."""
        most = CoordinatorBounds()
        return CoordinatorBounds(
            min(max(memory // 96, 1 << 12), most.window_symbols),
            min(max(memory // 128, 1 << 12), most.reported_pairs),
        )
