"""What a thread needs to itself while it encodes: a cache, arrays and `int`s.

For a sentence, making the kernels' arrays would take several times as long as running them. So they
are made once, and a short text is copied in.

Making lists of ids must hold the GIL. All lists share one `int` object for each id, which is
quicker than making new ones and takes less memory. NumPy's `take` of objects would count each
reference three times. So a kernel gathers the objects' addresses, NumPy sees those as objects that
it does not own, and only `tolist` counts references. The objects outlive that view.
"""

import functools
import threading
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from ray_bpe.jit import Int32s, Int64s, MutInt64s, kernel
from ray_bpe.kernels.intrinsics import SPARE_INT32S, STRIDE, prefetch_address, unsigned
from ray_bpe.pretokenize.pieces import NO_TOKEN, TEXT
from ray_bpe.pretokenize.stages import SPARE_OFFSETS
from ray_bpe.tokenizer.cache import Cache
from ray_bpe.tokenizer.encode_kernels import Text

SHORT_CHARACTERS = 1 << 16
_MOST_BYTES = 4 * SHORT_CHARACTERS
_KINDS, _TOKENS, _NO_IDS = np.array([TEXT]), np.array([NO_TOKEN]), np.empty(0, np.int32)
_FEW_IDS = 128  # up to here, new objects cost less than the view


class ThreadState:
    """Serves the thread that holds its lock. All ids must be below `vocab_size`."""

    def __init__(self, cache: Cache, vocab_size: int) -> None:
        self.lock, self.cache, self._vocab_size = threading.Lock(), cache, vocab_size
        data = np.zeros(_MOST_BYTES + STRIDE, np.uint8)
        offsets = np.empty(_MOST_BYTES + 1 + SPARE_OFFSETS, np.int64)
        ids = np.empty(_MOST_BYTES + SPARE_INT32S, np.int32)
        bounds, starts = np.zeros((2, 2), np.int64)
        self._text = Text(data, offsets, bounds, _TOKENS, _NO_IDS, ids, starts)
        # Python writes through these in a fraction of NumPy's time.
        self._data_view, self._bounds_view = data.data, bounds.data

    def encode_short(self, piece: bytes, scan_into: Callable[..., int]) -> list[int]:
        """Return the ids of one piece of text, from one to SHORT_CHARACTERS characters long."""
        text = self._text
        self._bounds_view[1] = size = len(piece)
        self._data_view[:size] = piece
        total = scan_into(text.data, text.bounds, _KINDS, text.offsets) - 1
        return self.list_of(text.ids[: self.cache.encode_into(text, total)])

    def list_of(self, ids: Int32s) -> list[int]:
        listed: list[int] = (ids if len(ids) <= _FEW_IDS else self._objects(ids)).tolist()
        return listed

    def lists_of(self, ids: Int32s, offsets: Int64s) -> list[list[int]]:
        objects = self._objects(ids)
        return [objects[start:end].tolist() for start, end in pairwise(offsets.tolist())]

    def _objects(self, ids: Int32s) -> np.ndarray:
        chosen = np.empty(len(ids), np.int64)
        _gather(self._addresses, ids, chosen)
        return np.ndarray(len(ids), object, chosen)

    @functools.cached_property
    def _addresses(self) -> Int64s:
        """If threads shared these `int`s, their reference counts would bounce between cores."""
        self._kept_alive = tuple(range(self._vocab_size))
        return np.fromiter(map(id, self._kept_alive), np.int64, self._vocab_size)


@kernel
def _gather(addresses: Int64s, ids: Int32s, chosen: MutInt64s) -> None:
    last = unsigned(len(addresses) - 1)  # not even a wrong id may give a wrong address
    for i in range(len(ids)):
        chosen[i] = addresses[min(unsigned(ids[i]), last)]
    for i in range(len(ids)):
        prefetch_address(chosen[i])  # for its reference count
