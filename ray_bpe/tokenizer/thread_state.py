"""This module holds what a thread needs to itself while it encodes: a cache, arrays and `int`s.

For a sentence, making the kernels' arrays would take several times as long as running them. So a
desk makes them once, and a text of moderate length is copied in. The kernels are the same for all.

This module makes Python lists of ids, which is the part of encoding that must hold the GIL.

All lists share one `int` object for each id, which is quicker than making new ones and takes less
memory. NumPy's `take` of objects would count each reference three times, all under the GIL. So a
kernel gathers the objects' addresses, NumPy sees those as objects that it does not own, and only
`tolist` counts references. The objects are alive for as long as that view is.
"""

import functools
import threading
from itertools import pairwise

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt64s, kernel
from ray_bpe.kernels.intrinsics import SPARE_INT32S, STRIDE, prefetch_address, unsigned
from ray_bpe.pretokenize.patterns import Dialect
from ray_bpe.pretokenize.pieces import NO_TOKEN, TEXT
from ray_bpe.pretokenize.scanner import SPARE_OFFSETS, scan_into
from ray_bpe.tokenizer.cache import Cache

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


DESK_CHARACTERS = 1 << 16
_MOST_BYTES = 4 * DESK_CHARACTERS
_KINDS, _TOKENS, _NO_IDS = np.array([TEXT]), np.array([NO_TOKEN]), np.empty(0, np.int32)


class ThreadState:
    """A desk serves the thread that holds its lock."""

    def __init__(self, cache: Cache, vocab_size: int) -> None:
        self.lock, self.cache, self._vocab_size = threading.Lock(), cache, vocab_size
        self._data = np.zeros(_MOST_BYTES + STRIDE, np.uint8)
        self._offsets = np.empty(_MOST_BYTES + 1 + SPARE_OFFSETS, np.int64)
        self._ids = np.empty(_MOST_BYTES + SPARE_INT32S, np.int32)
        self._bounds, self._starts = np.zeros((2, 2), np.int64)
        # Python writes through these in a fraction of NumPy's time.
        self._data_view, self._bounds_view = self._data.data, self._bounds.data

    @functools.cached_property
    def lists(self) -> IdLists:
        """If threads shared these `int`s, their reference counts would bounce between cores."""
        return IdLists(self._vocab_size)

    def encode(self, text: bytes, classes: Bytes, dialect: Dialect) -> list[int]:
        """Return the ids of one piece of text, from one to DESK_CHARACTERS characters long."""
        data, bounds, offsets, ids = self._data, self._bounds, self._offsets, self._ids
        self._bounds_view[1] = size = len(text)
        self._data_view[:size] = text
        total = scan_into(data, bounds, _KINDS, classes, dialect, offsets) - 1
        count = self.cache.encode_into(
            data, offsets, total, bounds, _TOKENS, _NO_IDS, ids, self._starts
        )
        return self.lists.of(ids[:count])
