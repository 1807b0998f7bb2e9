"""Reading ranges of one version of a file, with signs of progress as the bytes arrive."""

import errno
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ray_bpe import heartbeat
from ray_bpe.errors import ChangedFileError

# A connection that is silent for this long counts as broken.
SILENCE_SECONDS = 60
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
    store has lately sent in a second. Its subclasses beat the heartbeat as the bytes arrive.
    """

    def __init__(self, driver: Any, target: Target) -> None:
        self.driver, self.target = driver, target
        self._file: Any = None

    def read_into(self, position: int, buffer: memoryview) -> int:
        """Fill the start of the buffer, and return the number of bytes."""
        # A file that fails is dropped, so that the next try connects anew.
        file, self._file = self._opened(), None
        buffer, began = buffer[: self.driver.request_bytes], time.monotonic()
        try:
            file.seek(position)
            count = int(file.readinto(buffer))
        except ValueError as error:  # how fsspec says that a server offers no ranges
            raise OSError(errno.EINVAL, str(error)) from None
        self._file = file
        self.driver.note_request(count, time.monotonic() - began)
        return count

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _opened(self) -> Any:
        if self._file is None:
            self._file = self.target.fs.open(self.target.path, "rb", cache_type="none")
            if getattr(self._file, "size", self.target.size) != self.target.size:
                raise ChangedFileError
        return self._file


def silence_timeout() -> Any:
    """Return a timeout for aiohttp, whose default would end a slow download after five minutes."""
    from aiohttp import ClientTimeout

    return ClientTimeout(total=None, sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)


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

    def copy_to(self, buffer: memoryview) -> int:
        """Call this on the buffer's own thread, which may free it while a request goes on."""
        if not self._chunks:
            raise ConnectionError("the reply was empty")
        done = 0
        for chunk in self._chunks:
            buffer[done : done + len(chunk)] = chunk
            done += len(chunk)
        return done
