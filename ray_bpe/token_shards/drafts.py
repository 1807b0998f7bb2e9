"""Files that are drafted on a local disk, so that memory need not hold them, and then stored."""

import hashlib
import io
import tempfile
from pathlib import Path
from typing import IO

from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.storage.lease import Leased
from ray_bpe.storage.location import Location
from ray_bpe.storage.streams import Stream
from ray_bpe.token_shards.folder import Checksum

_READ_BYTES = 1 << 20


class Draft:
    """A draft for a local folder lies in it, to be renamed. Any other is a nameless file."""

    def __init__(self, folder: Leased, scratch: str | None) -> None:
        self._path: Path | None = None
        self.file: IO[bytes]
        if folder.is_local:
            self._path = Path(folder.aside())
            self.file = self._path.open("w+b")
        else:
            if scratch:
                Path(scratch).mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=scratch, prefix="ray_bpe-")  # noqa: SIM115

    def checksum(self) -> Checksum:
        self.file.seek(0)
        return _checksum(self.file)

    def store(self, location: Leased) -> None:
        self.file.flush()
        if self._path:
            Path(location.path).parent.mkdir(exist_ok=True)
            location.replace_with(str(self._path))
        else:
            location.upload(self.file)

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
        self.file.close()


def is_stored(location: Location, checksum: Checksum) -> bool:
    """Say whether a file has this content. It is read whole, unless its size differs."""
    if (location.info() or {}).get("size") != checksum.bytes:
        return False
    with Stream(location, checksum.bytes) as stream:
        stream.expect([range(checksum.bytes)])
        return _checksum(stream) == checksum


def _checksum(file: IO[bytes] | io.BufferedReader) -> Checksum:
    digest, size = hashlib.sha256(), 0
    while data := file.read(_READ_BYTES):
        stop_if_cancelled()
        digest.update(data)
        size += len(data)
    return Checksum(size, digest.hexdigest())
