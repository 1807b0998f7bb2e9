"""Records of each call: its CPU time, waiting, requests and bytes. They tell why a run is slow."""

import contextlib
import resource
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import psutil

from ray_bpe import heartbeat

TRACE_MARK = b'{"traceEvents"'
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Record(NamedTuple):
    """Its costs leave out those of the records within it."""

    name: str
    began: float  # since the epoch, by its own node's clock
    seconds: float
    costs: Mapping[str, float]  # cpu_seconds, waiting_seconds, and the amounts of its heartbeat
    peak_memory: int  # of its process


class Recorder:
    """It serves the one thread that runs an actor's calls."""

    def __init__(self, cpu_clock: Callable[[], float], cpu_seconds: float = 0.0) -> None:
        """The first record is charged the CPU time beyond `cpu_seconds`."""
        self.heartbeat, self._cpu_clock = heartbeat.Heartbeat(), cpu_clock
        self._open: list[Any] = []  # the costs of the records that have begun, outermost first
        self._ended: list[Record] = []
        self._cpu_seconds, self._clock_seconds = cpu_seconds, 0.0
        self._process = psutil.Process()

    @contextlib.contextmanager
    def recording(self, name: str) -> Iterator[None]:
        """What was spent between calls, as on unpacking arguments, goes to the next.

        The system keeps only a process's highest memory ever. Below that, a record has the memory
        at its end.
        """
        if self._open:
            self._charge()
        began, self._clock_seconds, highest = time.time(), time.monotonic(), _highest_memory()
        self._open.append(Counter())
        self.heartbeat.thread = threading.get_ident()
        try:
            yield
        finally:
            self._charge()
            peak = _highest_memory()
            memory = peak if peak > highest else self._process.memory_info().rss
            self._ended.append(Record(name, began, time.time() - began, self._open.pop(), memory))

    def take(self) -> list[Record]:
        """Any thread may call this."""
        taken = self._ended[:]
        del self._ended[: len(taken)]
        return taken

    def _charge(self) -> None:
        cpu_seconds, clock_seconds = self._cpu_clock(), time.monotonic()
        amounts, self.heartbeat.totals = self.heartbeat.totals, Counter()
        worked, elapsed = cpu_seconds - self._cpu_seconds, clock_seconds - self._clock_seconds
        elsewhere = amounts.pop("other_thread_seconds", 0)
        worked += elsewhere if self._cpu_clock is time.thread_time else 0
        self._open[-1].update(amounts, cpu_seconds=worked, waiting_seconds=max(elapsed - worked, 0))
        self._cpu_seconds, self._clock_seconds = cpu_seconds, clock_seconds


def _highest_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT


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
        for name, began, seconds, costs, _ in its_own:
            times = {"ts": round(began * 1e6), "dur": round(seconds * 1e6)}
            events.append({"ph": "X", "name": name, "pid": pid, "tid": 0, **times, "args": costs})
    return msgspec.json.encode({"traceEvents": events})
