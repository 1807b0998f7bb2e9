"""A second thread for a worker, where its task is too large to share and others stand idle."""

import queue
import threading
import time
from collections.abc import Generator, Iterable
from typing import TypeVar

from ray_bpe import heartbeat
from ray_bpe.storage.requests import in_background

T = TypeVar("T")
_ITEMS_AHEAD = 4


def made_ahead(items: Iterable[T]) -> Generator[T, None, None]:
    """Iterate on another thread. Once this is closed, that thread makes no further item."""
    ready, is_closed = queue.Queue[T | None](_ITEMS_AHEAD), threading.Event()
    pulse = heartbeat.CURRENT.get()
    caller = pulse.thread

    def make() -> None:
        pulse.thread = threading.get_ident()  # the call stands still if this waits for storage
        try:
            for item in items:
                ready.put(item)
                if is_closed.is_set():
                    break
        finally:
            pulse.thread = caller
            heartbeat.beat(other_thread_seconds=time.thread_time())
            ready.put(None)

    making, has_ended = in_background(make), False
    try:
        while (item := ready.get()) is not None:
            yield item
        has_ended = True
        making.result()
    finally:
        is_closed.set()
        while not has_ended and ready.get() is not None:
            pass
