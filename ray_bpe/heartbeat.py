"""How a worker shows that it is alive while it waits for something that advances.

A worker that computes shows that by the CPU time of its thread. One that waits for a download or
for another's compiler uses none, so the code that waits calls `beat` whenever there is progress.
Threads and coroutines that work on its behalf inherit its heartbeat with its context.
"""

from contextvars import ContextVar


class Heartbeat:
    beats = 0


_UNWATCHED = Heartbeat()
CURRENT = ContextVar("heartbeat", default=_UNWATCHED)


def beat() -> None:
    CURRENT.get().beats += 1
