"""One run at a time changes a folder, and no write of an earlier run can land in it.

A run announces itself with a file of its own, and holds the lease if it then sees no other's. That
needs no conditional write. A rival whose heartbeat stands still has died, and is removed.

Checking a lease before a write is not enough, since the write may arrive at any later time. So each
is made in two steps, with the check between them:

    store the content out of sight ──▶ check the lease ──▶ put it in its place

A new holder first revokes all that is out of sight. So whatever passed its check earlier is either
in its place already, where the holder sees it, or can never get there.
"""

import contextlib
import os
import random
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import IO

from ray_bpe import heartbeat
from ray_bpe.errors import ChangedFileError, MissingFileError, PassingStorageError, StorageError
from ray_bpe.logs import log
from ray_bpe.storage.drivers.base import Chunks
from ray_bpe.storage.drivers.hub import Hub
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import tidy_up

EXPIRY_SECONDS = 15.0
_BEATS_BEFORE_EXPIRY = 5
_POLL_SECONDS = 0.1
CHUNK_BYTES = 8 << 20  # S3 takes no part under 5 MiB but the last
_LEASE = re.compile(r"\.lease(-\w+)?")
_LEFTOVER = re.compile(r"\.(shard-\w+|(.+\.)?[0-9a-f]{12,16})\.partial|\.lease-\w+\.beat")


@dataclass(frozen=True)
class Leased(Location):
    """A location whose changes take effect only while a run holds its lease."""

    lease: Location = field(compare=False)
    may_upload: bool = True  # whether the store's own uploads can be revoked

    def check(self) -> None:
        if self.lease.read_if_present() is None:
            message = f"another run has taken over {self.lease.parent}: let it finish"
            raise ChangedFileError(message).at(self.lease) from None

    def aside(self) -> str:
        return (self.lease.parent / f".{os.urandom(8).hex()}.partial").path

    def write(self, data: bytes | memoryview) -> None:
        view, starts = memoryview(data), range(0, len(data) or 1, CHUNK_BYTES)
        self.put(lambda: (view[i : i + CHUNK_BYTES] for i in starts), len(data))

    def upload(self, file: IO[bytes]) -> None:
        """Write the content of an open file, a few chunks at a time."""
        size, lock = file.seek(0, os.SEEK_END), threading.Lock()

        def chunk_at(start: int) -> bytes:
            with lock:  # a try that was given up may still read
                file.seek(start)
                return file.read(CHUNK_BYTES)

        self.put(lambda: map(chunk_at, range(0, size or 1, CHUNK_BYTES)), size)

    def put(self, chunks: Chunks, size: int) -> None:
        """All chunks but the last have CHUNK_BYTES."""
        put = self.driver.upload if self.may_upload else self.driver.write_aside
        self._write_in_steps(put, chunks)
        heartbeat.beat(written_bytes=size)

    def replace_with(self, aside: str) -> None:
        """Take the second step, for a file that the caller has written."""
        self.check()
        try:
            size = self.retrying("write", lambda: self.fs.size(aside))
            self.retrying("write", lambda: self.driver.move(self.fs, aside, self.path))
            heartbeat.beat(written_bytes=size)
        except MissingFileError:
            self.check()
            raise

    def delete(self) -> None:
        with contextlib.suppress(MissingFileError):
            self.retrying("delete", lambda: self.driver.delete(self.fs, self.path, self.check))

    def revoke(self, names: str) -> bool:
        """Revoke the unfinished writes to the files that match. Return `may_upload`."""

        def is_ours(path: str) -> bool:
            if is_named_so := re.fullmatch(f"{re.escape((self / '').path)}(?:{names})", path):
                self.check()
            return bool(is_named_so)

        for file in self.children():
            if _LEFTOVER.fullmatch(file.name) and not file.name.startswith(self.lease.name):
                file.delete()
        try:
            self.retrying("list", lambda: self.driver.cancel_uploads(self.fs, self.path, is_ours))
        except PassingStorageError:
            raise
        except StorageError:  # this user may not
            return False
        return True


@dataclass(frozen=True)
class _InRepository(Leased):
    """Changes are gathered for one commit."""

    changes: dict[str, bytes | None] = field(default_factory=dict, compare=False)

    def write(self, data: bytes | memoryview) -> None:
        self.changes[self.path] = bytes(data)

    def delete(self) -> None:
        self.changes[self.path] = None

    def revoke(self, names: str) -> bool:
        return True


@contextlib.contextmanager
def leased(folder: Location, names: str) -> Iterator[Leased]:
    """Wait for any other run. `names` is a regular expression for the files that runs write."""
    if isinstance(hub := folder.driver, Hub) and hub.is_repository(folder.path):
        parent = folder.retrying("write", lambda: hub.head(folder.fs, folder.path))
        yield (pending := _InRepository(folder.fs, folder.path, folder))
        folder.retrying("write", lambda: hub.commit(folder.fs, pending.changes, parent))
        heartbeat.beat(written_bytes=sum(map(len, filter(None, pending.changes.values()))))
        return
    held, released = Leased(folder.fs, folder.path, _acquire(folder)), threading.Event()
    beating = threading.Thread(target=_beat, args=[held.lease, released], daemon=True)
    beating.start()

    def release() -> None:  # or else the lease expires by itself
        beating.join()
        _remove(held.lease)

    try:
        yield replace(held, may_upload=held.revoke(names))
    finally:
        released.set()
        tidy_up(release)


def _acquire(folder: Location) -> Location:
    while True:
        lease = folder / f".lease-{os.urandom(8).hex()}"
        lease.write(b"")
        rivals = [f for f in folder.children() if _LEASE.fullmatch(f.name) and f.name != lease.name]
        if not rivals:
            return lease
        lease.delete()
        log.info("Waiting for another run that writes to %s.", folder)
        for rival in rivals:
            _outlast(rival)
        time.sleep(random.uniform(0, _POLL_SECONDS))  # so that two who met do not meet again


def _outlast(lease: Location) -> None:
    seen, seen_at = None, time.monotonic()
    while lease.read_if_present() is not None:
        if (beat := _heartbeat_of(lease).read_if_present()) != seen:
            seen, seen_at = beat, time.monotonic()
        elif time.monotonic() - seen_at >= EXPIRY_SECONDS:
            _remove(lease)
        time.sleep(_POLL_SECONDS)


def _beat(lease: Location, released: threading.Event) -> None:
    while not released.wait(EXPIRY_SECONDS / _BEATS_BEFORE_EXPIRY):
        with contextlib.suppress(StorageError):  # `check` reports what follows from it
            _heartbeat_of(lease).write(b"%d" % time.monotonic_ns())


def _heartbeat_of(lease: Location) -> Location:
    """It is a file of its own, so that a late beat cannot bring a lost lease back."""
    return lease.at(f"{lease.path}.beat")


def _remove(lease: Location) -> None:
    _heartbeat_of(lease).delete()
    lease.delete()
