"""Reading ranges of one version of a file, with signs of progress as the bytes arrive."""

import errno
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ray_bpe import heartbeat
from ray_bpe.errors import ChangedFileError

_CHANGED = (412, 416)  # the condition failed, or the range now lies past the end


class Target(NamedTuple):
    """The version of a file that is to be downloaded."""

    fs: Any
    path: str
    size: int
    stamp: str | None  # None if any version of that size will do


class Download:
    """Reads ranges of one file, for one thread. It raises `ChangedFileError` if it sees a change.

    This class learns of progress only when a request ends, so it asks for as many bytes as the
    store has lately sent in a second. Its subclasses make HTTP requests of their own.
    """

    def __init__(self, driver: Any, target: Target) -> None:
        self.driver, self.target = driver, target
        self._file: Any = None

    def read(self, position: int, size: int) -> list[bytes]:
        """Return some bytes from the position on, in chunks."""
        chunks: list[bytes] = []

        def read_chunk(file: Any, most: int) -> int:
            chunks.append(file.read(min(size, most)))
            return len(chunks[0])

        self._read_at(position, read_chunk)
        return chunks

    def read_into(self, position: int, buffer: memoryview) -> int:
        """Spare a copy. Call this on the buffer's own thread, which may free it."""
        return self._read_at(position, lambda file, most: int(file.readinto(buffer[:most])))

    def _read_at(self, position: int, read: Callable[[Any, int], int]) -> int:
        # A file that fails is dropped, so that the next try connects anew.
        file, self._file = self._opened(), None
        began = time.monotonic()
        file.seek(position)
        count = read(file, self.driver.request_bytes)
        self._file = file
        self.driver.note_request(count, time.monotonic() - began)
        return count

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _opened(self) -> Any:
        if (file := self._file) is None:
            self._file = file = self.target.fs.open(self.target.path, "rb", cache_type="none")
            if getattr(file, "size", self.target.size) != self.target.size:
                raise ChangedFileError
        return file


def check_status(status: int) -> None:
    if status in _CHANGED:
        raise ChangedFileError
    if status == 404:
        raise FileNotFoundError


class Body:
    """Gathers the reply to a request for a range, and beats the heartbeat for each chunk."""

    def __init__(self, target: Target, position: int, size: int) -> None:
        self.range, self.missing = f"bytes={position}-{position + size - 1}", size
        self._target, self._position = target, position
        self._chunks: list[bytes] = []

    def check(self, headers: Mapping[str, str]) -> None:
        """Raise unless it begins at the position, and comes from a file of the listed size."""
        if span := headers.get("content-range"):
            start, size = span.removeprefix("bytes ").partition("-")[0], span.rpartition("/")[2]
        else:
            start, size = "0", headers.get("content-length", "")
        if size.isdecimal() and int(size) != self._target.size:
            raise ChangedFileError
        if start != str(self._position):
            raise OSError(errno.EINVAL, "the server does not support range requests")

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk[: self.missing])
        self.missing -= len(self._chunks[-1])
        heartbeat.beat()

    async def receive(self, headers: Mapping[str, str], stream: Any) -> None:
        self.check(headers)
        while self.missing and (chunk := await stream.read(self.missing)):
            self.add(chunk)

    def chunks(self) -> list[bytes]:
        if not self._chunks:
            raise ConnectionError("the reply was empty")
        return self._chunks
