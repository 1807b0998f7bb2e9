"""A stored file as a seekable stream, whose reads are retried and can be made ahead of need."""

import io
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Any

from ray_bpe.errors import StorageError

if TYPE_CHECKING:
    from ray_bpe.storage import Location

# One connection to an object store is several times slower than a worker counts.
REQUESTS_AHEAD = 4
REQUEST_BYTES = 8 << 20


class Stream(io.BufferedReader):
    """Over a file of known size, up to `end`."""

    def __init__(self, location: "Location", size: int, end: int) -> None:
        self._reader = _RangeReader(location, size, end)
        super().__init__(self._reader)

    def expect(self, ranges: Iterable[range]) -> None:
        """Say, once, which bytes will be read next, in ascending order. It is only a hint."""
        if not self._reader.location.is_local:
            possible = [expected for expected in ranges if expected.start >= 0]
            self._reader.ahead = _ReadAhead(possible, self._reader.fetch)


class _ReadAhead:
    def __init__(self, ranges: Iterable[range], fetch: Callable[[range], bytes]) -> None:
        pool = self._pool = ThreadPoolExecutor(REQUESTS_AHEAD, "ray_bpe-read")
        pieces = (
            whole[i : i + REQUEST_BYTES]
            for whole in ranges
            for i in range(0, len(whole), REQUEST_BYTES)
        )
        self._unsent = ((piece, pool.submit(fetch, piece)) for piece in pieces)
        self._sent = deque(islice(self._unsent, REQUESTS_AHEAD))

    def bytes_at(self, position: int) -> memoryview:
        """Empty if that position was not expected. All that lies before it is let go."""
        while self._sent and self._sent[0][0].stop <= position:
            self._sent.popleft()[1].cancel()
            self._sent.extend(islice(self._unsent, 1))
        if not self._sent or position not in self._sent[0][0]:
            return memoryview(b"")
        piece, reply = self._sent[0]
        return memoryview(reply.result())[position - piece.start :]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class _RangeReader(io.RawIOBase):
    def __init__(self, location: "Location", size: int, end: int) -> None:
        self.location = location
        self.ahead: _ReadAhead | None = None
        self._size, self._end, self._position = size, end, 0
        self._file: Any = None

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
        if self.ahead and (fetched := self.ahead.bytes_at(self._position)):
            count = min(len(wanted), len(fetched))
            wanted[:count] = fetched[:count]
        else:
            count = self.location.retrying("read", lambda: self._read(wanted))
            if count == 0 or getattr(self._file, "size", self._size) != self._size:
                raise StorageError(
                    f"{self.location} is not the size that it was listed with: let it finish "
                    "changing, then run again"
                )
        self._position += count
        return count

    def fetch(self, piece: range) -> bytes:
        """On a connection of its own, so any thread may call it."""
        with _RangeReader(self.location, self._size, self._end) as reader:
            reader.seek(piece.start)
            return reader.read(len(piece)) or b""

    def close(self) -> None:
        if self.ahead:
            self.ahead.close()
        if self._file is not None:
            self._file.close()
        self.ahead = None
        super().close()

    def _read(self, buffer: memoryview) -> int:
        # A file that fails is dropped, so that the next try connects anew.
        file, self._file = self._file, None
        if file is None:
            file = self.location.fs.open(self.location.path, "rb", cache_type="none")
        file.seek(self._position)
        count = int(file.readinto(buffer))
        self._file = file
        return count
