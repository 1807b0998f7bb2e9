"""Listing, downloading and writing through the calls that every fsspec file system has."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem

from ray_bpe.errors import PassingStorageError
from ray_bpe.storage.attempts import advance
from ray_bpe.storage.drivers.download import Download, Target
from ray_bpe.storage.requests import tidy_up

Info = Mapping[str, Any]  # what fsspec says of a path: "name", "type", "size" and more
Chunks = Callable[[], Iterable[bytes | memoryview]]  # a file's content, from its start each time

# Checkpoints store stamps, so a new key goes last.
_STAMP_KEYS = (
    *("ETag", "etag", "mtime", "LastModified", "last_modified", "updated", "created"),
    *("Last-Modified", "modify", "sha", "CRC"),
)
_SMALLEST_REQUEST = 64 << 10


def stamp_of(info: Info) -> str:
    """Return an etag or a time that changes when the content does, or "" if there is none."""
    for key in _STAMP_KEYS:
        if value := info.get(key):
            return str(value).strip('"')
    return ""


def _on_disk(fs: Any, folder: str) -> Iterator[Info]:
    """Do as `ls` does, with only the keys that we use, in a third of its time."""
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                if entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    times = {"mtime": status.st_mtime, "created": status.st_ctime}
                    yield {"name": entry.path, "type": "file", "size": status.st_size, **times}
                else:
                    yield fs.info(entry)
            except FileNotFoundError:  # it was removed meanwhile
                pass


class Write(NamedTuple):
    """A write in two steps: the content is stored out of sight, and then takes its place."""

    fs: Any
    path: str
    chunks: Chunks
    aside: Callable[[], str]  # gives a new hidden path
    check: Callable[[], None]  # called between the steps, to raise
    retrying: Callable[[Callable[[], Any]], Any]  # makes one of its requests

    @contextlib.contextmanager
    def unfinished(self, discard: Callable[[], object]) -> Iterator[None]:
        """Surround the requests for which some content lies out of sight."""
        try:
            yield
        except FileNotFoundError:
            raise ConnectionError("its draft is gone") from None  # the next check says why
        except PassingStorageError:
            raise
        except BaseException:
            tidy_up(lambda: self.retrying(discard))
            raise


class Driver:
    """Serves one class of file system. A method is a single try, unless it takes a `Write`."""

    download = Download
    wildcards = "*?["
    is_flat = False  # whether `tree` lists everything below a folder, with no request a folder
    is_rationed = False  # whether the store allows so few requests that one `tree` beats many lists

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self.request_bytes = _SMALLEST_REQUEST
        self.told_until = 0.0  # the end of the last wait that the user was told of
        self._lock = threading.RLock()

    @property
    def is_concurrent(self) -> bool:
        """Whether threads may make requests at once. Files in a tar or on FTP share one handle."""
        return bool(self._kind.async_impl) or issubclass(self._kind, LocalFileSystem)

    def turn(self, fs: Any) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which a request is made."""
        return contextlib.nullcontext() if self.is_concurrent else self._lock

    def info(self, fs: Any, path: str) -> Info:
        return dict(fs.info(path))

    def entries(self, fs: Any, path: str) -> Iterable[Info]:
        """List a folder. fsspec's `walk`, `find` and `glob` would take an error for no files."""
        is_on_disk = type(fs) is LocalFileSystem and fs.isdir(path)
        return list(_on_disk(fs, path) if is_on_disk else fs.ls(path, detail=True))

    def tree(self, fs: Any, path: str) -> Iterable[Info]:
        raise NotImplementedError

    def write_aside(self, write: Write) -> None:
        """Once the draft is deleted, the second step fails, however late it comes."""
        aside = write.retrying(lambda: self._draft(write))
        with write.unfinished(lambda: write.fs.rm_file(aside)):
            write.check()
            write.retrying(lambda: self.move(write.fs, aside, write.path))

    def _draft(self, write: Write) -> str:
        """Each try has a path of its own, since one that was given up may still write."""
        fs, aside = write.fs, write.aside()
        self.make_folder(fs, write.path.rpartition("/")[0])
        try:
            with fs.open(aside, "wb") as file:
                for chunk in write.chunks():
                    file.write(chunk)
                    advance()
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to tell of
                fs.rm_file(aside)
            raise
        return aside

    def upload(self, write: Write) -> None:
        """Write in the store's own two steps, if it has any. `cancel_uploads` revokes those."""
        self.write_aside(write)

    def cancel_uploads(self, fs: Any, folder: str, is_ours: Callable[[str], bool]) -> None:
        """Cancel the unfinished uploads to the paths below a folder that are ours."""

    def make_folder(self, fs: Any, path: str) -> None:
        fs.makedirs(path or "/", exist_ok=True)

    def move(self, fs: Any, source: str, path: str) -> None:
        if isinstance(fs, LocalFileSystem):
            os.replace(source, path)  # noqa: PTH105 (`mv` would move it into a folder of that name)
        else:
            fs.mv(source, path)

    def delete(self, fs: Any, path: str, check: Callable[[], None]) -> None:
        """Where the store can, delete only the version that was there before `check`."""
        check()
        fs.rm_file(path)

    def is_repository(self, path: str) -> bool:
        """Whether each write there would be a commit, in a history that is kept."""
        return False

    def checks_each_read(self, target: Target) -> bool:
        """Say whether downloads compare the stamp, so that no look-up is needed after them."""
        return False

    def note_request(self, count: int, seconds: float) -> None:
        if seconds > 1:
            self.request_bytes = max(int(count / seconds), _SMALLEST_REQUEST // 8)
        else:
            self.request_bytes = max(self.request_bytes, int(count / max(seconds, 1 / 8)))


class ObjectStore(Driver):
    """A put to one is whole or absent. Each has a `find` of its own, which raises as it should."""

    is_flat = True

    def make_folder(self, fs: Any, path: str) -> None:
        """There are none, and the bucket is not ours to look at or to create."""

    def move(self, fs: Any, source: str, path: str) -> None:
        fs.cp_file(source, path)
        fs.rm_file(source)

    def tree(self, fs: Any, path: str) -> Iterable[Info]:
        found = fs.find(path, detail=True)
        if isinstance(found, dict):
            return list(found.values())
        # adlfs looks no further if a blob has the folder's own name.
        entries = [info for info in self.entries(fs, path) if info["name"].startswith(f"{path}/")]
        folders = (info["name"] for info in entries if info["type"] == "directory")
        return [*entries, *(info for folder in folders for info in self.tree(fs, folder))]
