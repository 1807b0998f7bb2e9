"""A second thread for a worker, where its task is too large to share and others stand idle."""

import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from ray_bpe import heartbeat
from ray_bpe.storage.requests import in_background

T = TypeVar("T")
_ITEMS_AHEAD = 4


def made_ahead(items: Iterable[T], copy: Callable[[T], T | None]) -> Generator[T, None, None]:
    """Iterate on another thread. Once this is closed, that thread makes no further item.

    An item lasts only until the next is made. If `copy` finds it too large, the next must wait.
    """
    ready, is_closed = queue.Queue[T | None](_ITEMS_AHEAD), threading.Event()
    current = heartbeat.CURRENT.get()
    caller = current.thread

    def make() -> None:
        current.thread = threading.get_ident()  # the call stands still if this waits for storage
        try:
            for item in items:
                ready.put(item if (copied := copy(item)) is None else copied)
                if copied is None:
                    ready.join()
                if is_closed.is_set():
                    break
        finally:
            current.thread = caller
            heartbeat.beat(other_thread_seconds=time.thread_time())
            ready.put(None)

    making, has_ended = in_background(make), False
    try:
        while (item := ready.get()) is not None:
            try:
                yield item
            except GeneratorExit:
                is_closed.set()
                raise
            finally:
                ready.task_done()
        has_ended = True
        making.result()
    finally:
        while not has_ended and ready.get() is not None:
            ready.task_done()
