"""What differs between stores: how to list, look up, download and write a file.

fsspec hides most of that, but not the cases in which a failure would pass for an empty folder or
a changed file for the listed one. To treat another store specially, add a `Driver` and a row.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

from fsspec.asyn import sync

from ray_bpe.storage.attempts import UNSEEN_SECONDS
from ray_bpe.storage.drivers.base import Driver, ObjectStore
from ray_bpe.storage.drivers.gcs import Gcs
from ray_bpe.storage.drivers.http import Http
from ray_bpe.storage.drivers.hub import Hub
from ray_bpe.storage.drivers.s3 import S3
from ray_bpe.storage.requests import status_of


class Azure(ObjectStore):
    def move(self, fs: Any, source: str, path: str) -> None:
        """A copy goes on after its request, and fails if its source is deleted meanwhile."""
        fs.cp_file(source, path)
        blob, progress, end = self._blob(fs, path), "", 0.0
        while (copy := sync(fs.loop, blob.get_blob_properties).copy).status == "pending":
            if progress != (progress := copy.progress):
                end = time.monotonic() + UNSEEN_SECONDS
            elif time.monotonic() > end:
                break
            time.sleep(0.2)
        if copy.status != "success":
            raise ConnectionError(f"its copy ended as {copy.status}")
        fs.rm_file(source)

    def delete(self, fs: Any, path: str, check: Callable[[], None]) -> None:
        etag = fs.info(path)["etag"]
        check()
        try:
            sync(fs.loop, self._blob(fs, path).delete_blob, headers={"If-Match": etag})
        except Exception as error:
            if status_of(error) in (404, 412):
                raise ConnectionError("it was replaced or removed meanwhile") from None
            raise

    def _blob(self, fs: Any, path: str) -> Any:
        return fs.service_client.get_blob_client(*fs.split_path(path)[:2])


class Memory(Driver):
    make_folder, move = ObjectStore.make_folder, ObjectStore.move  # `mv` takes names for globs


# These are keyed by class name, so that no store's library is imported before it is used.
_DRIVERS: dict[str, type[Driver]] = {
    "AzureBlobFileSystem": Azure,
    "GCSFileSystem": Gcs,
    "HTTPFileSystem": Http,
    "HfFileSystem": Hub,
    "MemoryFileSystem": Memory,
    "S3FileSystem": S3,
}


@functools.cache
def driver_of(kind: type) -> Driver:
    """Return this process's driver for a class of fsspec file system."""
    known = (_DRIVERS[base.__name__] for base in kind.__mro__ if base.__name__ in _DRIVERS)
    return next(known, Driver)(kind)
