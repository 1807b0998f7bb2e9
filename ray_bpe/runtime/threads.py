"""Workers as threads. Kernels release the GIL, so they run side by side."""

import contextlib
import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Generic

from ray_bpe import heartbeat
from ray_bpe.limits import usable_cpus
from ray_bpe.runtime.base import (
    Actor,
    Departures,
    Group,
    PeerLostError,
    Placement,
    R,
    W,
    WorkerLostError,
)
from ray_bpe.runtime.host import BEAT_SECONDS, Call, Host, Place, Vitals, recording, wait_on_others


class ThreadActor(Actor[W]):
    """A thread cannot be ended from outside. A killed one is cancelled, and left to itself."""

    is_near = True

    def __init__(self, make: Callable[[], W], name: str) -> None:
        super().__init__()
        self._host: Host | None = Host(make, Place("", name), time.thread_time)
        self._queue: queue.SimpleQueue[tuple[Future[Any], int, Call] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=[self._host], name="ray_bpe", daemon=True).start()

    def peer(self) -> "ThreadActor[W]":
        return self

    def peek(self, call: Call) -> Any:
        if (host := self._host) is None:
            raise PeerLostError("it was stopped")
        heartbeat.beat(peer_requests=1)
        return host.peek(call)

    def _run(self, number: int, call: Call) -> Future[Any]:
        future: Future[Any] = Future()
        self._queue.put((future, number, call))
        return future

    def _vitals(self) -> Future[Vitals]:
        future: Future[Vitals] = Future()
        if host := self._host:
            future.set_result(host.vitals())
        return future

    def _cancel(self, through: float) -> None:
        if host := self._host:
            host.cancel(through)

    def _end(self) -> None:
        self._cancel(math.inf)
        self._host = None  # so that the worker's memory goes with its thread
        self._queue.put(None)

    def _serve(self, host: Host) -> None:
        while item := self._queue.get():
            _answer(host, *item)
            del item  # or it would keep the call's arguments and result while the thread idles


def _answer(host: Host, future: Future[Any], number: int, call: Call) -> None:
    try:
        future.set_result(host.run(number, call))
    except MemoryError:
        future.set_exception(WorkerLostError("it ran out of memory"))
    except BaseException as error:
        future.set_exception(error)


class _ThreadGroup(Group[W]):
    def __init__(self, workers: Sequence[Actor[W]]) -> None:
        self._workers = workers

    def total_of(self, total: Callable[[Iterable[R]], R], call: Call) -> R:
        calls = (worker.send(call) for worker in self._workers)
        # More threads at work than CPUs would only evict each other's tables from the caches.
        with recording(f"sum of {call.name}"):
            reply = total(_as_they_arrive(calls, at_once=usable_cpus()))
        deque(calls, maxlen=0)  # a total may stop early, and every worker is asked all the same
        return reply


def _as_they_arrive(calls: Iterator[Future[R]], at_once: int) -> Iterator[R]:
    waiting = set(itertools.islice(calls, at_once))
    while waiting:
        arrived, waiting = wait(waiting, BEAT_SECONDS, FIRST_COMPLETED)
        waiting.update(itertools.islice(calls, len(arrived)))
        wait_on_others()
        while arrived:
            yield arrived.pop().result()


class LocalGroup(Group[W]):
    """Objects that are in memory already. Several get a thread each, while a call lasts."""

    def __init__(self, workers: Sequence[W]) -> None:
        self.workers = workers

    def total_of(self, total: Callable[[Iterable[R]], R], call: Call) -> R:
        if len(self.workers) == 1:
            return total([call.on(self.workers[0])])
        with contextlib.closing(ThreadEngine()) as engine:
            actors = [engine.start_coordinator(_InMemory(worker).get) for worker in self.workers]
            wait(replies := [actor.send(call) for actor in actors])
        return total(reply.result() for reply in replies)


@dataclass(frozen=True)
class _InMemory(Generic[R]):
    value: R

    def get(self) -> R:
        return self.value


class ThreadEngine:
    name = "threads"

    def __init__(self) -> None:
        self._actors: list[Actor[Any]] = []
        self.most_at_once: float = usable_cpus()

    def slots(self, placement: Placement) -> int:
        return usable_cpus()

    def has_node(self, node: str) -> bool:
        return True

    def departures(self) -> Departures:
        return Departures()

    def start_worker(self, make: Callable[[], W], placement: Placement) -> Actor[W]:
        return self.start_coordinator(make)

    def start_coordinator(self, make: Callable[[], W]) -> Actor[W]:
        self._actors.append(ThreadActor(make, f"thread {len(self._actors) + 1}"))
        return self._actors[-1]

    def group(self, workers: Sequence[Actor[W]]) -> _ThreadGroup[W]:
        return _ThreadGroup(list(workers))

    def share(self, value: R) -> _InMemory[R]:
        return _InMemory(value)

    def export(self, metrics: Mapping[str, float]) -> None:
        """Without Ray there is no metrics service; `ray-bpe status` has the same figures."""

    def close(self) -> None:
        for actor in self._actors:
            actor.kill()
