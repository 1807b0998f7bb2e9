"""Arrays in memory up to a limit, and past it on a local disk.

Scratch files are unlinked as they are made. So the system frees them when their last array goes or
the process ends, even by a kill, and no run ever finds another's.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_bpe import heartbeat
from ray_bpe.errors import StorageError
from ray_bpe.logs import size_text

Arrays = Sequence[NDArray[Any]]

# A file's space is freed all at once, so files stay a small part of the whole, yet few.
_SMALLEST_FILE_BYTES = 16 << 20
_FILES_AT_A_TIME = 32
COLD_FRACTION = 0.25


class SpillStore:
    """Threads may load arrays at the same time. Only one may keep them."""

    def __init__(self, memory: int, folder: str | None = None) -> None:
        self._memory, self._folder = memory, folder or tempfile.gettempdir()
        self._in_memory, self._on_disk = _Meter(), _Meter()
        self._file: weakref.ref[_ScratchFile] | None = None

    @property
    def disk_bytes(self) -> int:
        return self._on_disk.total

    def has_room(self, size: int, *, cold: bool = False) -> bool:
        """`cold` arrays are seldom loaded, so they leave most of the memory to others."""
        return self._in_memory.total + size <= self._memory * (COLD_FRACTION if cold else 1)

    def keep(self, arrays: Arrays, *, cold: bool = False) -> "InMemory | OnDisk":
        """The arrays must own their memory, since a view would keep all of its base alive."""
        size = sum(array.nbytes for array in arrays)
        if self.has_room(size, cold=cold):
            in_memory = InMemory(arrays)
            self._in_memory.count(in_memory, size)
            return in_memory
        try:
            file = self._open_file()
            on_disk = OnDisk(file, arrays)
        except OSError as error:
            raise StorageError(
                f"cannot write to the scratch folder {self._folder} ({error.strerror}), where this "
                f"worker has {size_text(self.disk_bytes)}: free some space, or give another "
                "--scratch or more --worker-memory, and run again; a checkpoint keeps the counts"
            ) from None
        self._on_disk.count(file, size)
        heartbeat.beat(spilled_bytes=size)
        return on_disk

    def _open_file(self) -> "_ScratchFile":
        file = self._file and self._file()
        if not file or file.size >= max(_SMALLEST_FILE_BYTES, self.disk_bytes // _FILES_AT_A_TIME):
            file = _ScratchFile(self._folder)
            self._file = weakref.ref(file)
        return file


class InMemory:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def load(self) -> Arrays:
        return self._arrays

    def slice(self, index: int, first: int, end: int) -> NDArray[Any]:
        return self._arrays[index][first:end]


class OnDisk:
    def __init__(self, file: "_ScratchFile", arrays: Arrays) -> None:
        self._file = file
        self._places = [(file.append(array), len(array), array.dtype) for array in arrays]

    def load(self) -> Arrays:
        return [self._file.read(start, np.empty(size, kind)) for start, size, kind in self._places]

    def slice(self, index: int, first: int, end: int) -> NDArray[Any]:
        start, _, kind = self._places[index]
        return self._file.read(start + int(first) * kind.itemsize, np.empty(end - first, kind))


class _ScratchFile:
    def __init__(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder, prefix="ray_bpe-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._descriptor, self.size = file.fileno(), 0

    def append(self, array: NDArray[Any]) -> int:
        """Return where the array starts."""
        start, data = self.size, array.view(np.uint8)
        while (done := self.size - start) < len(data):
            self.size += os.pwrite(self._descriptor, data[done:].data, self.size)
        return start

    def read(self, start: int, array: NDArray[Any]) -> NDArray[Any]:
        data, done = array.view(np.uint8), 0
        while done < len(data):
            if not (count := os.preadv(self._descriptor, [data[done:].data], start + done)):
                raise StorageError("a scratch file was cut short: check its disk, and run again")
            done += count
        return array


class _Meter:
    """The total size of the owners that are still alive."""

    def __init__(self) -> None:
        self.total = 0
        self._lock = threading.RLock()

    def count(self, owner: object, size: int) -> None:
        self._add(size)
        weakref.finalize(owner, self._add, -size).atexit = False

    def _add(self, size: int) -> None:
        with self._lock:
            self.total += size
