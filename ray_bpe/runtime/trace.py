"""Records of each call: its CPU time, waiting, requests and bytes. They tell why a run is slow."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from ray_bpe.heartbeat import Heartbeat

TRACE_MARK = b'{"traceEvents"'


class Record(NamedTuple):
    """Its costs leave out those of the records within it."""

    name: str
    began: float  # since the epoch, by its own node's clock
    seconds: float
    costs: Mapping[str, float]  # cpu_seconds, waiting_seconds, and the amounts of its heartbeat


class Recorder:
    """It serves the one thread that runs an actor's calls."""

    def __init__(self, heartbeat: Heartbeat, cpu_clock: Callable[[], float]) -> None:
        self._heartbeat, self._cpu_clock = heartbeat, cpu_clock
        self._open: list[Any] = []  # the costs of the records that have begun, outermost first
        self._ended: list[Record] = []
        self._cpu_seconds = self._clock_seconds = 0.0

    @contextlib.contextmanager
    def recording(self, name: str) -> Iterator[None]:
        """What was spent between calls, as on unpacking arguments, goes to the next."""
        if self._open:
            self._charge()
        began, self._clock_seconds = time.time(), time.monotonic()
        self._open.append(Counter())
        try:
            yield
        finally:
            self._charge()
            self._ended.append(Record(name, began, time.time() - began, self._open.pop()))

    def take(self) -> list[Record]:
        """Any thread may call this."""
        taken = self._ended[:]
        del self._ended[: len(taken)]
        return taken

    def _charge(self) -> None:
        cpu_seconds, clock_seconds = self._cpu_clock(), time.monotonic()
        amounts, self._heartbeat.totals = self._heartbeat.totals, Counter()
        worked, elapsed = cpu_seconds - self._cpu_seconds, clock_seconds - self._clock_seconds
        self._open[-1].update(amounts, cpu_seconds=worked, waiting_seconds=max(elapsed - worked, 0))
        self._cpu_seconds, self._clock_seconds = cpu_seconds, clock_seconds


def summary(records: Iterable[Record]) -> dict[str, dict[str, float]]:
    """Return the number of calls and their costs, by name."""
    totals: defaultdict[str, Any] = defaultdict(Counter)
    for record in records:
        totals[record.name].update(record.costs, calls=1)
    return {name: {k: round(v, 3) for k, v in sorted(totals[name].items())} for name in totals}


def as_trace_events(records: Mapping[str, Iterable[Record]]) -> bytes:
    """Render them, by actor, in the format that Perfetto and Chrome's tracing page open."""
    events: list[dict[str, Any]] = []
    for pid, (actor, its_own) in enumerate(records.items()):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": actor}})
        for name, began, seconds, costs in its_own:
            times = {"ts": round(began * 1e6), "dur": round(seconds * 1e6)}
            events.append({"ph": "X", "name": name, "pid": pid, "tid": 0, **times, "args": costs})
    return msgspec.json.encode({"traceEvents": events})
