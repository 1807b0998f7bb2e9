"""How much memory a worker may use, with a limit from the user or without one."""

import ctypes
import gc
from typing import NamedTuple

from ray_bpe.limits import usable_cpus, usable_memory

# The rest is for the coordinator, the driver, Ray's object store and the page cache.
_FRACTION_FOR_WORKERS = 0.5
_FRACTION_FOR_THE_COORDINATOR = 0.2
_SMALLEST_DEFAULT = 64 << 20
_SMALLEST_RECORD_LIMIT = 4 << 20
LARGE_VOCABULARY = 250_000  # past so many tokens, memory is worth some time
_LARGEST_KEPT_ARRAY = 4 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in <malloc.h>


class Allowance(NamedTuple):
    """What a worker may use. The default is worked out on its own node."""

    memory: int | None
    scratch: str | None = None
    threads: int = 0  # the workers in the driver's process, where there may be more than CPUs
    ceiling: int = 1 << 62  # on the default. Unlike a limit of the user's, it refuses no record

    def bytes_here(self) -> int:
        sharers = max(usable_cpus(), self.threads)
        return self.memory or self._default(_FRACTION_FOR_WORKERS / sharers)

    @property
    def record_limit(self) -> int | None:
        """Parsing and counting a record take several times its size. A default refuses nothing."""
        return self.memory and max(self.memory // 10, _SMALLEST_RECORD_LIMIT)

    def share(self, divisor: int, least: int, most: int) -> int:
        """A limit on something that is held whole: a part of a given bound, and else `most`."""
        return min(max(self.memory // divisor, least), most) if self.memory else most

    def cache_bytes(self) -> int:
        """For an encoder's cache."""
        return self.bytes_here() // 2

    def coordinator_bytes(self) -> int:
        """Half of a worker's bound, since on threads it shares their process."""
        return self.memory // 2 if self.memory else self._default(_FRACTION_FOR_THE_COORDINATOR)

    def _default(self, fraction: float) -> int:
        return min(max(int(usable_memory() * fraction), _SMALLEST_DEFAULT), self.ceiling)


def release_unused_memory(vocab_size: int, is_growing: bool = False) -> None:
    """For a large vocabulary, give what has been freed back to the system.

    glibc keeps freed arrays of up to 32 MiB for reuse, in each thread. While a vocabulary grows,
    each array is a little larger than the last, so then it is told to keep no more of them.
    """
    if vocab_size <= LARGE_VOCABULARY:
        return
    gc.collect()  # workers that have ended may have been threads of this process
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        if is_growing:
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_ARRAY)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_ARRAY)
        libc.malloc_trim(0)
