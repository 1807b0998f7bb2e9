"""How a worker shows that it is alive while it waits, and what it has waited for.

A worker that computes shows that by the CPU time of its thread. One that waits for a download or
for another's compiler uses none, so the code that waits calls `beat` whenever there is progress.
Threads and coroutines that work on its behalf inherit its heartbeat with its context.
"""

from collections import Counter
from contextvars import ContextVar


class Heartbeat:
    def __init__(self) -> None:
        self.beats = 0
        self.totals: Counter[str] = Counter()


_UNWATCHED = Heartbeat()
CURRENT = ContextVar("heartbeat", default=_UNWATCHED)


def beat(**amounts: int) -> None:
    """The amounts, such as `requests=1`, go to the record of the current call."""
    heartbeat = CURRENT.get()
    heartbeat.beats += 1
    if amounts:
        heartbeat.totals.update(amounts)
