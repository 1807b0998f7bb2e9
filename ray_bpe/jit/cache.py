"""Keeps compiled kernels and built tables on disk, so that a node makes them once.

An entry's name is a digest of all that it was built from, so it serves under any path of the
package and is never stale. It begins with a checksum of the rest, so a damaged one is built again.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ray_bpe import heartbeat
from ray_bpe.jit.fingerprints import fingerprint_of
from ray_bpe.logs import log

FOLDER_VARIABLE = "RAY_BPE_CACHE"
# A builder that takes longer has probably been stopped, so those who wait build for themselves.
TIMEOUT_SECONDS = 120
_CHECKSUM_BYTES = 32


def cached_bytes(name: str, build: Callable[[], bytes]) -> bytes:
    """Return what the function `build` makes, which is kept until its source changes.

    `name` is part of a file name, and must hold the version of any library that shapes the result.
    """
    return fetch(entry_name(name, fingerprint_of(build)), build)


def entry_name(name: str, key: object) -> str:
    return f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"


def fetch(name: str, build: Callable[[], bytes]) -> bytes:
    """Return an entry. If it is absent, one process of this node builds it and the others wait."""
    if (data := read(name)) is None:
        from filelock import FileLock

        with locked_if_possible(FileLock(writable_folder() / f"{name}.lock")):
            if (data := read(name)) is None:
                write(name, data := build())
    return data


def has(name: str) -> bool:
    """Say whether there is such an entry, though it may be damaged."""
    folders = named_folder, writable_folder
    return any(os.access(folder() / f"{name}.bin", os.R_OK) for folder in folders)


def read(name: str) -> bytes | None:
    """Return None for an entry that is absent or damaged."""
    data = _read(named_folder(), name)
    return _read(writable_folder(), name) if data is None else data


def write(name: str, data: bytes) -> None:
    partial = writable_folder() / f"{name}.{os.urandom(8).hex()}"
    try:
        partial.write_bytes(hashlib.sha256(data).digest() + data)
        partial.replace(partial.with_name(f"{name}.bin"))
    except OSError as error:
        partial.unlink(missing_ok=True)
        log.warning("Compiled kernels cannot be kept (%s): set %s.", error, FOLDER_VARIABLE)


@functools.cache
def named_folder() -> Path:
    """Return the folder that the environment names. It may be read-only, as in an image."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        return Path(folder).absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "ray_bpe", "kernels").absolute()


@functools.cache
def writable_folder() -> Path:
    """Return the folder for new entries: the named one, or else this user's temporary one."""
    try:
        named_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=named_folder()).close()
    except OSError:
        return _temporary_folder()
    return named_folder()


@contextlib.contextmanager
def locked_if_possible(lock: Any) -> Iterator[None]:
    """The lock only saves work, so the block runs without it too."""
    is_held, deadline = False, time.monotonic() + TIMEOUT_SECONDS
    with contextlib.suppress(OSError, NotImplementedError):  # a disk that offers no locks
        while not is_held and time.monotonic() < deadline:
            heartbeat.beat()
            with contextlib.suppress(TimeoutError):
                is_held = bool(lock.acquire(timeout=0.5))
    try:
        yield
    finally:
        if is_held:
            lock.release()


def _temporary_folder() -> Path:
    """Entries are code, so a folder that another user could have written is never used."""
    folder = Path(tempfile.gettempdir(), f"ray_bpe-kernels-{os.getuid()}")
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid == os.getuid() and found.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700:
            return folder
    log.warning("Compiled kernels cannot be kept in %s: set %s.", named_folder(), FOLDER_VARIABLE)
    folder = Path(tempfile.mkdtemp(prefix="ray_bpe-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _read(folder: Path, name: str) -> bytes | None:
    try:
        entry = (folder / f"{name}.bin").read_bytes()
    except OSError:
        return None
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if hashlib.sha256(data).digest() == checksum else None
