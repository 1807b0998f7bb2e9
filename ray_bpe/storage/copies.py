"""A local input on a cluster, where each node may have a copy of its own.

A time says nothing of a copy. So the driver takes a digest of a sample of each file, and a worker
that finds another file at that path compares its own. The stamp stays the driver's time.
"""

import contextlib
import functools
import hashlib
import os
import socket
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from ray_bpe.errors import ChangedFileError
from ray_bpe.storage.drivers.base import stamp_of
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import side_by_side

SAMPLE_BYTES = 256 << 20  # of all the files of a job, in proportion to their sizes
_END_BYTES = 4096  # at least, from each end of each file
_PIECE_BYTES = 64 << 10
_MOST_PIECES = 64
_THREADS = 16

_Identity = tuple[int, int]  # an inode, and the time of its last change in nanoseconds


@dataclass
class _Sample:
    size: int
    stamp: str
    length: int = 0  # of all its pieces, once it is taken
    identity: _Identity = (0, 0)
    digest: bytes = b""


@dataclass(frozen=True)
class _Original(Location):
    """The driver's file. On any node, a look-up gives its stamp to an equal file and no other."""

    sample: _Sample = field(compare=False)

    def at(self, path: str) -> Any:
        return Location(self.fs, path)

    def info(self) -> dict[str, Any] | None:
        info = super().info()
        if info is None or not self.sample.length:
            return info
        is_equal = info["size"] == self.sample.size and self.retrying("read", self._is_equal)
        return info | {"mtime": self.sample.stamp if is_equal else "another"}

    def changed(self) -> ChangedFileError:
        return ChangedFileError(
            f"{self} on {socket.gethostname()} is not the file that the driver listed: give every "
            "node the same copy, or let it finish changing, then run again"
        )

    def _is_equal(self) -> bool:
        sample, identity = self.sample, _identity(self.path)
        # A disk that all nodes share needs no reading. Whole seconds could be alike by chance.
        if identity == sample.identity and identity[1] % 10**9:
            return True
        return _known_digest(self.path, sample.size, sample.length, identity) == sample.digest


class Originals:
    """The local files that a job has listed, and still refers to."""

    def __init__(self) -> None:
        self.files: WeakValueDictionary[tuple[str, int, str], _Original] = WeakValueDictionary()

    def sample(self) -> None:
        """Call this before any of them is sent to a worker."""
        total = max(sum(size for _, size, _ in self.files), SAMPLE_BYTES)

        def take(file: _Original) -> None:
            sample, path = file.sample, file.path
            length = max(sample.size * SAMPLE_BYTES // total, 2 * _END_BYTES)
            sample.identity, sample.digest = file.retrying(
                "read", lambda: (_identity(path), _digest(path, sample.size, length))
            )
            sample.length = length

        _on_threads(take, list(self.files.values()))

    def check(self) -> None:
        """Raise if one was rewritten here, since a worker may have taken it for an equal copy."""

        def check(file: _Original) -> None:
            info = (plain := file.at(file.path)).info()
            if info and info["size"] == file.sample.size and stamp_of(info) != file.sample.stamp:
                raise plain.changed()

        _on_threads(check, [f for f in self.files.values() if f.sample.length < f.sample.size])


_CURRENT: ContextVar[Originals | None] = ContextVar("originals", default=None)


@contextlib.contextmanager
def gathering_originals(has_other_nodes: bool) -> Iterator[Originals]:
    originals = Originals()
    token = _CURRENT.set(originals if has_other_nodes else None)
    try:
        yield originals
    finally:
        _CURRENT.reset(token)


def as_original(file: Location, size: int, stamp: str) -> Location:
    """Return the location at which workers must read a listed file."""
    if (originals := _CURRENT.get()) is None or not file.is_local:
        return file
    original = _Original(file.fs, file.path, _Sample(size, stamp))
    return originals.files.setdefault((file.path, size, stamp), original)


def _on_threads(work: Callable[[_Original], None], files: list[_Original]) -> None:
    """A shared disk answers slowly, but a thread for each file would cost more than it saves."""
    shares = (files[first::_THREADS] for first in range(min(len(files), _THREADS)))
    list(side_by_side(lambda share: list(map(work, share)), shares))


def _identity(path: str) -> _Identity:
    status = os.stat(path)  # noqa: PTH116
    return status.st_ino, status.st_ctime_ns


def _digest(path: str, size: int, length: int) -> bytes:
    """The pieces are evenly spread, from the file's first byte to its last."""
    pieces = min(max(length // _PIECE_BYTES, 2), _MOST_PIECES)
    digest, piece = hashlib.sha256(), min(size, -(-length // pieces))
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        for number in range(pieces):
            digest.update(os.pread(file.fileno(), piece, (size - piece) * number // (pieces - 1)))
    return digest.digest()[:16]


@functools.lru_cache(1024)
def _known_digest(path: str, size: int, length: int, identity: _Identity) -> bytes:
    return _digest(path, size, length)
