"""This module allocates large tables straight from the system, in huge pages where it has them.

Random reads of a table miss the address cache less often so. And the memory goes back as soon as
the table is dropped, where the C allocator would keep it for the thread that freed it.
"""

import contextlib
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE_BYTES = 2 << 20
_SMALLEST_BYTES = 1 << 20


def zeroed(length: int, kind: DTypeLike) -> NDArray[Any]:
    """Do as `np.zeros` does. Pages cost nothing until they are touched."""
    size = length * np.dtype(kind).itemsize
    if size < _SMALLEST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.zeros(length, kind)
    try:
        pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes ({error.strerror})") from None
    with contextlib.suppress(OSError):  # a kernel that was built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    unaligned = np.frombuffer(pages, np.uint8)
    start = -unaligned.ctypes.data % _HUGE_PAGE_BYTES
    return unaligned[start : start + size].view(kind)
