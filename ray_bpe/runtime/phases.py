"""What each phase of a run cost, and what held the run up.

A worker's call belongs to the phase in which its middle falls.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ray_bpe.logs import plural, seconds_text, size_text
from ray_bpe.runtime.trace import Record

_AMOUNTS = ("requests", "read_bytes", "written_bytes", "spilled_bytes")
_LARGE_PART = 1 / 3  # of the workers' time, which is enough to be named


class WorkerCosts(msgspec.Struct):
    worker: str
    seconds: float  # in its own calls
    read_bytes: int


class PhaseCosts(msgspec.Struct):
    """Of the driver and all actors together."""

    seconds: float
    cpu_seconds: float
    storage_wait_seconds: float
    requests: int
    read_bytes: int
    written_bytes: int
    spilled_bytes: int
    peak_memory_bytes: int  # of the largest process
    workers: int  # those that made a call
    busy_seconds: float  # of those workers
    slowest_worker: WorkerCosts | None


def phase_costs(
    driver: Sequence[Record],
    workers: Mapping[str, Sequence[Record]],
    others: Sequence[Record],
    are_threads: bool,
) -> dict[str, PhaseCosts]:
    """`driver` has a record for each phase, in order. Its CPU time includes that of threads."""
    starts = [record.began for record in driver]
    by_phase: defaultdict[str, defaultdict[str | None, list[Record]]]
    by_phase = defaultdict(lambda: defaultdict(list))
    for worker, records in [*workers.items(), (None, others)]:
        for record in records:
            index = bisect.bisect(starts, record.began + record.seconds / 2, 1) - 1
            by_phase[driver[index].name][worker].append(record)
    return {
        name: _costs([r for r in driver if r.name == name], by_phase[name], are_threads)
        for name in dict.fromkeys(record.name for record in driver)
    }


def _costs(
    own: list[Record], by_worker: Mapping[str | None, list[Record]], are_threads: bool
) -> PhaseCosts:
    everyones = [*own, *(record for records in by_worker.values() for record in records)]
    total, workers = _sum(everyones), [_of_worker(w, by_worker[w]) for w in by_worker if w]
    # Where all draw on one queue, each is as busy as the next, and the slowest reads least.
    reads_splits = all(worker.read_bytes for worker in workers) and own[0].name != "merging"
    return PhaseCosts(
        seconds=round(sum(record.seconds for record in own), 3),
        cpu_seconds=round((_sum(own) if are_threads else total)["cpu_seconds"], 3),
        storage_wait_seconds=round(total["storage_wait_seconds"], 3),
        **{name: total[name] for name in _AMOUNTS},
        peak_memory_bytes=max(record.peak_memory for record in everyones),
        workers=len(workers),
        busy_seconds=round(sum(worker.seconds for worker in workers), 3),
        slowest_worker=max(
            workers, key=lambda w: w.seconds / (w.read_bytes if reads_splits else 1), default=None
        ),
    )


def _of_worker(name: str, records: Sequence[Record]) -> WorkerCosts:
    """To sum the replies of others is mostly to wait for them."""
    own = _sum([record for record in records if not record.name.startswith("sum of ")])
    seconds = own["cpu_seconds"] + own["waiting_seconds"]
    return WorkerCosts(name, round(seconds, 3), own["read_bytes"])


def _sum(records: Sequence[Record]) -> Any:
    total: Any = Counter()
    for record in records:
        total.update(record.costs)
    return total


def bottleneck(phases: Mapping[str, PhaseCosts]) -> str:
    """Name the longest phase, and what most of its time went to."""
    name, phase = max(phases.items(), key=lambda item: item[1].seconds)
    whole = seconds_text(sum(each.seconds for each in phases.values()))
    return f"{name}, {seconds_text(phase.seconds)} of {whole}: {_cause(name, phase)}"


def _cause(name: str, phase: PhaseCosts) -> str:
    if name in ("starting", "finishing"):
        return "Ray's start or end, or the compiling of kernels"
    available = max(phase.seconds * max(phase.workers, 1), 1e-3)
    if (waited := phase.storage_wait_seconds / available) > _LARGE_PART:
        requests = plural(phase.requests, "request")
        return f"waiting for storage, {min(waited, 1):.0%} of the time, over {requests}"
    if not (slowest := phase.slowest_worker):
        return "the driver's own work, which more workers would not shorten"
    if (idle := 1 - phase.busy_seconds / available) > _LARGE_PART:
        if slowest.seconds > 2 / 3 * phase.seconds:
            return f"one worker ({slowest.worker}), while the others had little to do"
        awaited = "the coordinator and each other" if name == "merging" else "a start or a task"
        return f"workers waited for {awaited}, {idle:.0%} of the time"
    if phase.cpu_seconds < (1 - _LARGE_PART) * phase.busy_seconds:
        if phase.spilled_bytes:
            return f"the scratch disk, with {size_text(phase.spilled_bytes)} spilled to it"
        return "workers waited for a CPU, or for kernels to be compiled"
    return f"the CPU of {plural(phase.workers, 'worker')}"
