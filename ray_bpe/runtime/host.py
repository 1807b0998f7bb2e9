"""The worker's side of an actor: it runs calls, and tells whether they advance."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ray_bpe import heartbeat
from ray_bpe.errors import RayBpeError

# A thread that only polls uses far less of a CPU than this, and one that works uses far more.
_WORKING_CPU_FRACTION = 0.01
_of_thread = threading.local()
BEAT_SECONDS = 0.1


class CallCancelledError(RayBpeError):
    """The driver no longer wants the result of a call."""


class Call(NamedTuple):
    method: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def on(self, worker: object) -> Any:
        return self.method(worker, *self.args, **self.kwargs)


class Place(NamedTuple):
    node: str  # the engine's id for it
    description: str  # for people: where to look for the worker


class Vitals(NamedTuple):
    """A reading of a worker's signs of life."""

    place: Place
    is_busy: bool
    events: int  # the calls begun and the beats of its heartbeat
    cpu_seconds: float  # of the thread that runs its calls
    clock_seconds: float

    def advanced_since(self, earlier: "Vitals") -> bool:
        worked = self.cpu_seconds - earlier.cpu_seconds
        return (
            not self.is_busy
            or self.events != earlier.events
            or worked > _WORKING_CPU_FRACTION * (self.clock_seconds - earlier.clock_seconds)
        )


class Host:
    """One thread runs the worker's calls in turn. Others may use the other methods meanwhile."""

    def __init__(self, make: Callable[[], object], place: Place) -> None:
        self._worker, self._place = make(), place
        self._heartbeat, self._cpu_clock = heartbeat.Heartbeat(), time.CLOCK_PROCESS_CPUTIME_ID
        self._running: float | None = None  # the number of the call
        self._cancelled_through = 0.0

    def run(self, number: float, call: Call) -> Any:
        _of_thread.host = self
        heartbeat.CURRENT.set(self._heartbeat)
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        heartbeat.beat()
        self._running = number
        try:
            stop_if_cancelled()
            return self.peek(call)
        finally:
            self._running = None

    def peek(self, call: Call) -> Any:
        return call.on(self._worker)

    def cancel(self, through: float) -> None:
        """Stop the calls with numbers up to this one, even if they have not arrived yet."""
        self._cancelled_through = max(self._cancelled_through, through)

    def vitals(self) -> Vitals:
        is_busy = self._running is not None
        cpu_seconds = time.clock_gettime(self._cpu_clock) if is_busy else 0.0
        return Vitals(self._place, is_busy, self._heartbeat.beats, cpu_seconds, time.monotonic())

    def is_cancelled(self) -> bool:
        return self._running is not None and self._running <= self._cancelled_through


def stop_if_cancelled() -> None:
    """A call cannot be stopped from outside, so a long one asks now and then."""
    if (host := getattr(_of_thread, "host", None)) and host.is_cancelled():
        raise CallCancelledError("the call was cancelled")


def wait_on_others() -> None:
    """An actor that waits for others has not stalled: the driver watches those itself."""
    heartbeat.beat()
    stop_if_cancelled()
