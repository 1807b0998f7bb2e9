"""A file or folder at any fsspec URL, with atomic writes, retries and errors that name it."""

import contextlib
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

import fsspec

from ray_bpe import errors, heartbeat
from ray_bpe.errors import (
    ChangedFileError,
    ConfigError,
    MissingFileError,
    PassingStorageError,
    StorageError,
)
from ray_bpe.logs import log
from ray_bpe.storage import attempts
from ray_bpe.storage.credentials import expand_variables, redact
from ray_bpe.storage.drivers import driver_of
from ray_bpe.storage.drivers.base import Chunks, Driver, Info, ObjectStore, Write
from ray_bpe.storage.http_hooks import watch_aiohttp
from ray_bpe.storage.requests import may_pass

T = TypeVar("T")
Url = str | os.PathLike[str]

# The extra of this package that installs the library for a protocol.
EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    "hf": "hf",
}
UNDECODED = re.compile("[\udc80-\udcff]")  # in a name, bytes that are not UTF-8


@dataclass(frozen=True)
class Location:
    """A file or a folder. It can be sent to workers, and prints without credentials."""

    fs: Any = field(repr=False)
    path: str

    @staticmethod
    def of(url: "Url | Location", options: Mapping[str, Any] | None = None) -> "Location":
        if isinstance(url, Location):
            return url
        url, options = os.fspath(url), expand_variables(options or {})
        if UNDECODED.search(url):
            raise ConfigError(f"the name {redact(url)!r} is not UTF-8: rename it, or use another")
        extra = EXTRAS.get((last := url.rpartition("::")[2]).partition("://")[0])
        if extra and "://***@" in redact(last):  # its library would quote them as a bucket's name
            raise ConfigError(f"{redact(url)} holds credentials: give them as storage options")
        try:
            found = Location(*fsspec.url_to_fs(url, **{"use_listings_cache": False, **options}))
        except Exception as error:  # each library has errors of its own, such as BadZipFile
            # fsspec has not even heard of some protocols until their library is installed.
            if isinstance(error, ImportError) or "Protocol not known" in str(error):
                remedy = f"install ray-bpe with its [{extra}] extra" if extra else str(error)
                raise ConfigError(f"{redact(url)} needs a storage driver: {remedy}") from None
            raise ConfigError(redact(f"cannot use {url}: {error}", options)) from None
        return found.at(posixpath.normpath(found.path)) if found.is_local else found

    def __str__(self) -> str:
        return self.path if self.is_local else redact(self.fs.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> Self:
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def at(self, path: str) -> Self:
        """Return another path on the same file system."""
        return replace(self, path=path)

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self.at(self.path.rstrip("/").rpartition("/")[0] or self.fs.root_marker)

    @property
    def real_url(self) -> str:
        """Its one name, past any symbolic links."""
        return os.path.realpath(self.path) if self.is_local else str(self).rstrip("/")

    @property
    def is_local(self) -> bool:
        protocol = self.fs.protocol
        return protocol == "file" if isinstance(protocol, str) else "file" in protocol

    @property
    def is_repository(self) -> bool:
        return self.driver.is_repository(self.path)

    @property
    def driver(self) -> Driver:
        kind: type = type(self.fs)
        return driver_of(kind)

    def info(self) -> dict[str, Any] | None:
        try:
            return dict(self._ask("look up", self.driver.info))
        except MissingFileError:
            return None

    def exists(self) -> bool:
        return self.info() is not None

    def is_folder(self) -> bool:
        return (self.info() or {}).get("type") == "directory"

    def children(self) -> list[Self]:
        """Return all that a folder holds, by name, or raise. An absent folder holds nothing."""
        try:
            return [self.at(path) for path in sorted(info["name"] for info in self.listing())]
        except MissingFileError:
            return []

    def listing(self) -> list[Info]:
        """Return what the store says of all that a folder holds. An absent folder raises."""
        return self._below(self._ask("list", self.driver.entries))

    def tree(self) -> list[Info]:
        """Return what a store with a flat driver says of the files at any depth below a folder."""
        return self._below(self._ask("list", self.driver.tree))

    def read(self) -> bytes:
        data = bytes(self.retrying("read", lambda: self.fs.cat_file(self.path)))
        heartbeat.beat(read_bytes=len(data))
        return data

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except MissingFileError:
            return None

    def start_if_present(self, size: int) -> bytes | None:
        """Return the first bytes of a file that may be large."""
        with contextlib.suppress(MissingFileError):
            request = partial(self.fs.cat_file, self.path, start=0, end=size)
            data = bytes(self.retrying("read", request))
            heartbeat.beat(read_bytes=len(data))
            return data
        return None

    def write(self, data: bytes | memoryview) -> None:
        """Replace the file at once: readers see the old content or the new, never a mixture."""
        if isinstance(self.driver, ObjectStore):
            self.retrying("write", lambda: self.fs.pipe_file(self.path, bytes(data)))
        else:
            self._write_in_steps(self.driver.write_aside, lambda: [data])
        heartbeat.beat(written_bytes=len(data))

    def aside(self) -> str:
        """Return a new path for content that is not yet in its place."""
        return (self.parent / f".{os.urandom(8).hex()}.tmp").path

    def check(self) -> None:
        """Raise if a write may no longer take its place."""

    def delete(self) -> None:
        """Remove a file, if it is there. (`rm` would take its name for a glob.)"""
        with contextlib.suppress(MissingFileError):
            self.retrying("delete", lambda: self.fs.rm_file(self.path))

    def changed(self) -> ChangedFileError:
        return ChangedFileError(
            f"{self} was changed or removed after it was listed: let it finish changing, then "
            "run again"
        )

    def retrying(self, verb: str, request: Callable[[], T]) -> T:
        """Make a request, with a deadline and retries. A try that is given up may still run."""

        def once(attempt: attempts.Attempt) -> T:
            if self.is_local and verb != "list":  # a thread would cost more than the request
                heartbeat.beat(requests=1)
                return request()
            watch_aiohttp()
            return attempt.run(request, self.driver.turn(self.fs))

        if attempts.CURRENT.get() is None:
            return self._with_retries(verb, once)
        try:  # as a part of a try, which is repeated whole
            return request()
        except FileNotFoundError as error:
            raise self._failure(verb, error) from None

    def _with_retries(self, verb: str, once: Callable[[attempts.Attempt], T]) -> T:
        def warn(error: BaseException) -> None:
            log.warning("Could not %s %s (%s); trying again.", verb, self, self._cause(error))

        def tell(seconds: float) -> None:
            if (now := time.monotonic()) >= self.driver.told_until:  # once for all threads
                self.driver.told_until = now + seconds
                log.warning("Waiting %.0f s to %s %s, as its store asks.", seconds, verb, self)

        try:
            with heartbeat.waiting_for_storage():
                patience = _users_timeout(self.fs.storage_options)
                return attempts.with_retries(once, warn, tell, patience)
        except errors.RayBpeError:
            raise
        except Exception as error:
            # Libraries report some replies so. Any other of Python's own errors shows a bug.
            from_store = OSError if self.is_local else (OSError, ValueError, RuntimeError)
            if type(error).__module__ == "builtins" and not isinstance(error, from_store):
                raise
            raise self._failure(verb, error) from None
        finally:
            heartbeat.beat()

    def _write_in_steps(self, put: Callable[[Write], None], chunks: Chunks) -> None:
        """Each step is retried by itself. If what was stored is gone, all begins again."""
        step = partial(self.retrying, "write")
        write = Write(self.fs, self.path, chunks, self.aside, self.check, step)
        self._with_retries("write", lambda _: put(write))

    def _ask(self, verb: str, question: Callable[[Any, str], T]) -> T:
        return self.retrying(verb, lambda: question(self.fs, self.path))

    def _failure(self, verb: str, error: Exception) -> StorageError:
        if isinstance(error, FileNotFoundError):
            message = f"cannot {verb} {self}: there is no such file or bucket; check the path"
            return MissingFileError(message).at(self)
        problem = f"cannot {verb} {self}: {self._cause(error)}"
        if "requester pays" in problem.lower():
            return StorageError(
                f"cannot {verb} {self}: the bucket is requester pays; to be charged for it, set "
                "the storage option requester_pays=YOUR_PROJECT"
            )
        if may_pass(error):
            return PassingStorageError(f"{problem}; check that the store answers, then run again")
        return StorageError(f"{problem}; check the path, permissions and storage options")

    def _cause(self, error: BaseException) -> str:
        text = redact(str(error) or type(error).__name__, self.fs.storage_options)
        return " ".join(text.split())

    def _below(self, listing: Iterable[Info]) -> list[Info]:
        return [info for info in listing if info["name"].strip("/") != self.path.strip("/")]


def _users_timeout(options: Mapping[str, Any]) -> float:
    """Return the longest silence that the options of s3fs, adlfs or gcsfs allow, or 0."""
    options = {**options, **(options.get("config_kwargs") or {})}
    given = options.get("read_timeout") or options.get("requests_timeout")
    return given if isinstance(given, int | float) else 0
