"""This module makes Python lists of ids, which is the part of encoding that must hold the GIL.

All lists share one `int` object for each id, which is quicker than making new ones and takes less
memory. NumPy's `take` of objects would count each reference three times, all under the GIL. So a
kernel gathers the objects' addresses, NumPy sees those as objects that it does not own, and only
`tolist` counts references. The objects are alive for as long as that view is.
"""

from itertools import pairwise

import numpy as np

from ray_bpe.kernels.intrinsics import prefetch_address, unsigned
from ray_bpe.kernels.jit import Int32s, Int64s, MutInt64s, kernel

_FEW_IDS = 128  # up to here, new objects cost less than the view


class IdLists:
    """All ids must be below `vocab_size`."""

    def __init__(self, vocab_size: int) -> None:
        self._numbers = tuple(range(vocab_size))
        self._addresses = np.fromiter(map(id, self._numbers), np.int64, vocab_size)

    def of(self, ids: Int32s) -> list[int]:
        listed: list[int] = (ids if len(ids) <= _FEW_IDS else self._objects(ids)).tolist()
        return listed

    def of_each(self, ids: Int32s, offsets: Int64s) -> list[list[int]]:
        objects = self._objects(ids)
        return [objects[start:end].tolist() for start, end in pairwise(offsets.tolist())]

    def _objects(self, ids: Int32s) -> np.ndarray:
        chosen = np.empty(len(ids), np.int64)
        _gather(self._addresses, ids, chosen)
        return np.ndarray(len(ids), object, chosen)


@kernel
def _gather(addresses: Int64s, ids: Int32s, chosen: MutInt64s) -> None:
    last = unsigned(len(addresses) - 1)  # not even a wrong id may give a wrong address
    for i in range(len(ids)):
        chosen[i] = addresses[min(unsigned(ids[i]), last)]
    for i in range(len(ids)):
        prefetch_address(chosen[i])  # for its reference count
