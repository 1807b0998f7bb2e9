"""What differs between stores: how to list, look up, download and write a file.

fsspec hides most of that, but not the cases in which a failure would pass for an empty folder or
a changed file for the listed one. To treat another store specially, add a `Driver` and a row.
"""

import functools
import time
from typing import Any

from fsspec.asyn import sync

from ray_bpe.storage.drivers.base import Driver, ObjectStore
from ray_bpe.storage.drivers.gcs import Gcs
from ray_bpe.storage.drivers.http import Http
from ray_bpe.storage.drivers.hub import Hub
from ray_bpe.storage.drivers.s3 import S3


class Azure(ObjectStore):
    def move(self, fs: Any, source: str, path: str) -> None:
        """A copy goes on after its request, and fails if its source is deleted meanwhile."""
        fs.cp_file(source, path)
        blob = fs.service_client.get_blob_client(*fs.split_path(path)[:2])
        while (status := sync(fs.loop, blob.get_blob_properties).copy.status) == "pending":
            time.sleep(0.2)
        if status != "success":
            raise ConnectionError(f"its copy ended as {status}")
        fs.rm_file(source)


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
