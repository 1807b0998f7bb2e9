"""Allocates large tables straight from the system, in huge pages where it has them.

Random reads of a table then miss the TLB less often. And the memory goes back as soon as
the table is dropped, where the C allocator would keep it for the thread that freed it.
"""

import contextlib
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_CACHE_LINE_BYTES, _HUGE_PAGE_BYTES = 64, 2 << 20
_SMALLEST_BYTES = 1 << 20


def zeroed(length: int, kind: DTypeLike) -> NDArray[Any]:
    """Like `np.zeros`, but aligned to a cache line. Pages cost nothing until they are touched."""
    size = length * np.dtype(kind).itemsize
    if size < _SMALLEST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return _aligned(np.zeros(size + _CACHE_LINE_BYTES, np.uint8), _CACHE_LINE_BYTES, size, kind)
    try:
        pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes ({error.strerror})") from None
    with contextlib.suppress(OSError):  # a kernel that was built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(pages, np.uint8), _HUGE_PAGE_BYTES, size, kind)


def _aligned(memory: NDArray[np.uint8], alignment: int, size: int, kind: DTypeLike) -> NDArray[Any]:
    return memory[-memory.ctypes.data % alignment :][:size].view(kind)
