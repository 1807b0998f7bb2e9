"""How a worker shows that it is alive while it waits, and what it has waited for.

A worker that computes shows that by the CPU time of its thread. One that waits for a download or
for another's compiler uses none, so the code that waits calls `beat` whenever there is progress.
Threads and coroutines that work on its behalf inherit its heartbeat with its context.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any


class Heartbeat:
    def __init__(self) -> None:
        self.beats = 0
        self.totals: Any = Counter()
        self.thread: int | None = None  # the one that makes the calls, unless it waits for storage


_UNWATCHED = Heartbeat()
CURRENT = ContextVar("heartbeat", default=_UNWATCHED)


def beat(**amounts: float) -> None:
    """The amounts, such as `requests=1`, go to the record of the current call."""
    heartbeat = CURRENT.get()
    heartbeat.beats += 1
    if amounts:
        heartbeat.totals.update(amounts)


@contextlib.contextmanager
def waiting_for_storage() -> Iterator[None]:
    """Only time in which the call itself stands still counts, and so no read that is made ahead."""
    heartbeat = CURRENT.get()
    if (thread := heartbeat.thread) != threading.get_ident():
        yield
        return
    heartbeat.thread, idle = None, time.monotonic() - time.thread_time()
    try:
        yield
    finally:
        heartbeat.thread, waited = thread, time.monotonic() - time.thread_time() - idle
        heartbeat.totals.update(storage_wait_seconds=max(waited, 0))
