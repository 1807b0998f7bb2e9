"""The worker's side of an actor: it runs calls, and tells whether they advance."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ray_bpe import heartbeat
from ray_bpe.errors import RayBpeError
from ray_bpe.runtime.trace import Record, Recorder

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

    @property
    def name(self) -> str:
        """A call that passes another on has that one's name."""
        if self.args and isinstance(self.args[-1], Call):
            return self.args[-1].name
        return str(getattr(self.method, "func", self.method).__qualname__)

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
    time: float  # since the epoch, by its node's clock
    records: list[Record]  # of the calls that have ended since the last reading

    def advanced_since(self, earlier: "Vitals") -> bool:
        worked = self.cpu_seconds - earlier.cpu_seconds
        return (
            not self.is_busy
            or self.events != earlier.events
            or worked > _WORKING_CPU_FRACTION * (self.clock_seconds - earlier.clock_seconds)
        )


class Host:
    """One thread runs the worker's calls in turn. Others may use the other methods meanwhile."""

    def __init__(
        self, make: Callable[[], object], place: Place, cpu_clock: Callable[[], float]
    ) -> None:
        """`cpu_clock` gives the CPU time that its records count."""
        self._worker, self._place = make(), place
        self.recorder = Recorder(cpu_clock)
        self._heartbeat, self._cpu_clock = self.recorder.heartbeat, time.CLOCK_PROCESS_CPUTIME_ID
        self._running: float | None = None  # the number of the call
        self._cancelled_through = 0.0

    def run(self, number: float, call: Call, name: str = "") -> Any:
        _of_thread.host = self
        heartbeat.CURRENT.set(self._heartbeat)
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        heartbeat.beat()
        self._running = number
        try:
            stop_if_cancelled()
            with self.recorder.recording(name or call.name):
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
        events, records = self._heartbeat.beats, self.recorder.take()
        clocks = time.monotonic(), time.time()
        return Vitals(self._place, is_busy, events, cpu_seconds, *clocks, records)

    def is_cancelled(self) -> bool:
        return self._running is not None and self._running <= self._cancelled_through


def stop_if_cancelled() -> None:
    """A call cannot be stopped from outside, so a long one asks now and then."""
    if (host := getattr(_of_thread, "host", None)) and host.is_cancelled():
        raise CallCancelledError("the call was cancelled")


def recording(name: str) -> contextlib.AbstractContextManager[None]:
    """Give a part of the current call a record of its own."""
    host: Host | None = getattr(_of_thread, "host", None)
    return host.recorder.recording(name) if host else contextlib.nullcontext()


def wait_on_others() -> None:
    """An actor that waits for others has not stalled: the driver watches those itself."""
    heartbeat.beat()
    stop_if_cancelled()
