"""Writes that a run can do without, such as its status, and so never waits for."""

import threading

from ray_bpe.errors import StorageError
from ray_bpe.logs import log
from ray_bpe.storage.location import Location

_LAST_SECONDS = 15.0  # the wait for what is unwritten when the run ends


class BackgroundWriter:
    """One thread writes in turn. Of the contents that wait for one file, only the last is kept."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[Location, bytes, str]] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def write(self, file: Location, data: bytes, consequence: str) -> None:
        """`consequence` is what the user is told if it fails. With none, nothing is said."""
        with self._lock:
            self._waiting[str(file)] = file, data, consequence
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="ray_bpe", daemon=True)
                self._thread.start()

    def flush(self, seconds: float = _LAST_SECONDS) -> None:
        if thread := self._thread:
            thread.join(seconds)
        with self._lock:
            self._waiting.clear()

    def _work(self) -> None:
        while item := self._next():
            file, data, consequence = item
            try:
                file.write(data)
            except StorageError as error:
                if consequence:
                    log.warning("%s: %s.", consequence, error)

    def _next(self) -> tuple[Location, bytes, str] | None:
        with self._lock:
            if self._waiting:
                return self._waiting.pop(next(iter(self._waiting)))
            self._thread = None
            return None
