"""One version of a stored file, as a seekable stream.

Reads are retried, and can be made ahead of need. A stream that was given a stamp raises
`ChangedFileError` if the file is another version or is gone, at the latest as its `with` block
ends. So nothing that was read may be kept before then.
"""

import contextlib
import functools
import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from ray_bpe import heartbeat
from ray_bpe.errors import ChangedFileError, MissingFileError, StorageError
from ray_bpe.storage.drivers import Memory
from ray_bpe.storage.drivers.base import Driver, stamp_of
from ray_bpe.storage.drivers.download import Target
from ray_bpe.storage.drivers.gcs import is_stored_gzipped
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import in_background

# One connection to an object store is several times slower than a worker counts.
REQUESTS_AHEAD = 4
REQUEST_BYTES = 8 << 20
_LONG_BYTES = 128 << 20

_Reply = Callable[[], memoryview]  # waits for the bytes of a request


class Stream(io.BufferedReader):
    """Reads a file of known size, up to `end`. `content` is all of it, if that was read already."""

    def __init__(
        self,
        location: Location,
        size: int,
        end: int | None = None,
        stamp: str | None = None,
        content: bytes | None = None,
    ) -> None:
        self._version = _Version(location, size, stamp if content is None else None)
        self._reader = _Reader(self._version, end or size, content)
        super().__init__(self._reader)

    def expect(self, ranges: Iterable[range]) -> None:
        """Say which bytes will be read next, in ascending order. A wrong hint only costs time."""
        self._reader.expect(ranges)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close()
        # A file that seems damaged may have been rewritten, and then that is the cause to report.
        is_about_content = isinstance(error, Exception) and not isinstance(error, StorageError)
        if self._version.was_read and (error is None or is_about_content):
            self._version.confirm()


def requests_for(span: range, is_part: bool) -> Iterator[range]:
    """A long part of a file is a split of a huge corpus, whose many workers would pass a store's
    limit on requests. So its requests soon double twice.
    """
    size, most = REQUEST_BYTES, REQUEST_BYTES * (4 if is_part and len(span) > _LONG_BYTES else 1)
    while span:
        yield span[:size]
        span, size = span[size:], min(2 * size, most)


def read_whole(location: Location, stamp: str | None = None) -> bytes:
    """Return a file's content, which must be the version of `stamp` if that is given."""
    info = location.info()
    if info is None and stamp is not None:
        raise location.changed()
    if info is None or info.get("size") is None:
        return location.read()
    version = _Version(location, info["size"], stamp_of(info) if stamp is None else stamp)
    # `Location.read` unpacks a gzipped object, but shows no heartbeat on the way.
    data = location.read() if is_stored_gzipped(info) else version.fetch(range(info["size"]))
    version.confirm()
    return bytes(data)


def read_listed(location: Location, size: int, stamp: str) -> bytes:
    """Return the content of a small file, in the version that was listed."""
    is_plain = type(location) is Location and location.is_local  # and no copy on another node
    if is_plain and (data := _read_if_unchanged(location.path, size, stamp)):
        heartbeat.beat(requests=1, read_bytes=size)
        return data
    version = _Version(location, size, stamp)
    data = bytes(version.fetch(range(size)))
    version.confirm()
    return data


def _read_if_unchanged(path: str, size: int, stamp: str) -> bytes | None:
    """It takes a tenth of the time of the usual way, which retries and words every fault."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            data, time = os.read(file, size + 1), os.fstat(file).st_mtime
        finally:
            os.close(file)
    except OSError:
        return None
    return data if len(data) == size and str(time) == stamp else None


def check_unchanged(location: Location, size: int, stamp: str) -> None:
    """Raise if what has been read of a file may have come from another version."""
    _Version(location, size, stamp).confirm()


class _Version:
    """The version of a file that a stream reads. Several threads may fetch from it."""

    def __init__(self, location: Location, size: int, stamp: str | None) -> None:
        self.location, self.was_read = location, False
        self.target = Target(location.fs, location.path, size, stamp)

    def fetch(self, span: range) -> memoryview:
        with contextlib.closing(_Handle(self)) as handle:
            return handle.read(span)

    def confirm(self) -> None:
        """Raise unless all that was read so far came from this version."""
        location, target = self.location, self.target
        if target.stamp is None or location.driver.checks_each_read(target):
            return
        info = location.info()
        if info is None or info["size"] != target.size:
            raise location.changed()
        if stamp_of(info) != target.stamp and not self._is_listed_so():
            raise location.changed()

    def _is_listed_so(self) -> bool:
        """Some file systems spell a time in one way in a listing, and in another in a look-up."""
        if self.location.is_local or type(self.location.driver) not in (Driver, Memory):
            return False
        listing = self.location.parent.listing()
        wanted = (self.location.path, self.target.stamp)
        return any((info["name"], stamp_of(info)) == wanted for info in listing)


class _Handle:
    """An open file, for one thread."""

    def __init__(self, version: _Version) -> None:
        self._location, self._target = version.location, version.target
        driver = self._location.driver
        self._download = driver.download(driver, self._target)

    def read_into(self, position: int, buffer: memoryview) -> int:
        try:
            if count := self._fill(position, buffer):
                heartbeat.beat(read_bytes=count)
                return count
        except ChangedFileError:
            pass
        except MissingFileError:
            if self._target.stamp is None:
                raise
            raise self._location.changed().at(self._location) from None
        raise self._location.changed()

    def read(self, span: range) -> memoryview:
        buffer, done = memoryview(bytearray(len(span))), 0
        while done < len(span):
            done += self.read_into(span.start + done, buffer[done:])
        return buffer

    def close(self) -> None:
        self._download.close()

    def _fill(self, position: int, buffer: memoryview) -> int:
        retrying, download, size = self._location.retrying, self._download, len(buffer)
        if self._location.is_local:
            return retrying("read", lambda: download.read_into(position, buffer))
        done = 0  # a try that was given up may still run, so none sees the buffer
        for chunk in retrying("read", lambda: download.read(position, size)):
            buffer[done : done + len(chunk)] = chunk
            done += len(chunk)
        return done


class _Reader(io.RawIOBase):
    def __init__(self, version: _Version, end: int, content: bytes | None) -> None:
        self._version, self._handle, self._content = version, _Handle(version), content
        self._end, self._position = end, 0
        self._unrequested: Iterable[range] = ()
        self._requested: deque[tuple[range, _Reply]] = deque()

    def expect(self, ranges: Iterable[range]) -> None:
        if not (self._content or self._version.location.is_local):
            # Ranges from a damaged Parquet footer may lie anywhere.
            within = [range(max(r.start, 0), min(r.stop, self._end)) for r in ranges]
            size = self._version.target.size
            self._unrequested = (span for r in within for span in requests_for(r, len(r) < size))
            self._request_more()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._end)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(0, self._end - self._position)]
        if not wanted:
            return 0
        if fetched := self._expected_bytes():
            count = min(len(wanted), len(fetched))
            wanted[:count] = fetched[:count]
        else:
            count = self._handle.read_into(self._position, wanted)
        self._position += count
        self._version.was_read = True
        return count

    def close(self) -> None:
        self._requested.clear()
        self._handle.close()
        super().close()

    def _expected_bytes(self) -> memoryview:
        """Return the fetched bytes from the position on, if any, and drop those before it."""
        if self._content:
            return memoryview(self._content)[self._position :]
        while self._requested and self._requested[0][0].stop <= self._position:
            self._requested.popleft()
            self._request_more()
        if not self._requested or self._position not in self._requested[0][0]:
            return memoryview(b"")
        span, reply = self._requested[0]
        with heartbeat.waiting_for_storage():
            return reply()[self._position - span.start :]

    def _request_more(self) -> None:
        for span in islice(self._unrequested, REQUESTS_AHEAD - len(self._requested)):
            reply: _Reply
            if self._version.location.driver.is_concurrent:
                reply = in_background(functools.partial(self._version.fetch, span)).result
            else:
                reply = functools.cache(functools.partial(self._handle.read, span))
            self._requested.append((span, reply))
