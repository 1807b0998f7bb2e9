"""This module lets a worker show that it is alive while it waits for something that advances.

A worker that computes shows that by the CPU time of its thread. One that waits for a download or
for another's compiler uses none, so the code that waits calls `beat` whenever there is progress.
"""

import threading

_of_thread = threading.local()


class Heartbeat:
    def __init__(self) -> None:
        self.beats = 0

    def beat(self) -> None:
        self.beats += 1


def current() -> Heartbeat:
    """The heartbeat of this thread. Hand it to any thread that works on this one's behalf."""
    if not hasattr(_of_thread, "heartbeat"):
        _of_thread.heartbeat = Heartbeat()
    heartbeat: Heartbeat = _of_thread.heartbeat
    return heartbeat


def adopt(heartbeat: Heartbeat) -> None:
    """Let all beats of this thread count for the one whose heartbeat this is."""
    _of_thread.heartbeat = heartbeat


def beat() -> None:
    current().beat()
