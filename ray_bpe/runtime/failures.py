"""Noticing actors that have died or stalled, and charging that to some work, a node or nothing."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray_bpe.runtime.base import Actor, WorkerLostError
from ray_bpe.runtime.host import Vitals

_PROBES_IN_A_TIMEOUT = 5
_LONGEST_INTERVAL_SECONDS = 3.0
_STARTING_SECONDS = 60.0  # on top of the timeout, until an actor first answers
MAX_FAILURES = 6  # of the same work
_FAILURES_OF_A_BAD_NODE = 3


@dataclass
class _Watched:
    probe: Future[Vitals]
    vitals: Vitals | None = None
    quiet_seconds: float = 0.0


class Watchdog:
    def __init__(self, stall_timeout: float) -> None:
        self.interval = min(stall_timeout / _PROBES_IN_A_TIMEOUT, _LONGEST_INTERVAL_SECONDS)
        self._timeout = stall_timeout
        self._watched: dict[Actor[Any], _Watched] = {}
        self._checked = time.monotonic()

    def add(self, actor: Actor[Any]) -> None:
        self._watched[actor] = _Watched(actor.vitals())

    def remove(self, actor: Actor[Any]) -> None:
        del self._watched[actor]

    def quiet_seconds(self, actor: Actor[Any]) -> float:
        return self._watched[actor].quiet_seconds

    def check(self) -> dict[Actor[Any], WorkerLostError]:
        """Return the actors that are lost. Call it often: it probes them once an interval."""
        elapsed = time.monotonic() - self._checked
        if elapsed < self.interval:
            return {}
        self._checked += elapsed
        # A driver that was itself held up has not been listening, so that time proves nothing.
        elapsed = min(elapsed, 2 * self.interval)
        losses = {actor: self._examine(actor, elapsed) for actor in self._watched}
        return {actor: loss for actor, loss in losses.items() if loss}

    def _examine(self, actor: Actor[Any], elapsed: float) -> WorkerLostError | None:
        watched = self._watched[actor]
        watched.quiet_seconds += elapsed
        if watched.probe.done():
            try:
                vitals = watched.probe.result()
            except WorkerLostError as loss:
                return loss
            if watched.vitals is None or vitals.advanced_since(watched.vitals):
                watched.quiet_seconds = 0.0
            actor.place, watched.vitals, watched.probe = vitals.place, vitals, actor.vitals()
        if watched.quiet_seconds < self._timeout + (0 if actor.last_heard else _STARTING_SECONDS):
            return None
        return WorkerLostError(f"it stalled, with no progress for {self._timeout:g} s")


class Failure(NamedTuple):
    worker: Hashable = None
    node: str = ""
    last_alive: float = math.inf  # when the worker was last heard from
    noticed: float = 0.0


class Failures:
    def __init__(self) -> None:
        self._failures: defaultdict[Hashable, list[Failure]] = defaultdict(list)

    def charge(self, work: Hashable, failure: Failure) -> int:
        """Return how often the work has failed.

        A worker that has not been heard from since the work's last failure may have died in that
        same event, before it was given the work. So a lost node counts once.
        """
        failures = self._failures[work]
        if not failures or failure.last_alive > failures[-1].noticed:
            failures.append(failure)
        return len(failures)

    def suspect_node(self, work: Hashable) -> str | None:
        """The node on which the work keeps failing, if it has failed on no other."""
        failures = self._failures[work]
        is_bad = len(failures) >= _FAILURES_OF_A_BAD_NODE and len({f.node for f in failures}) == 1
        return failures[0].node if is_bad else None

    def suits(self, work: Hashable, worker: Actor[Any], others: Iterable[Actor[Any]]) -> bool:
        """Work that failed waits for another node, or else another worker, if there is one."""
        if not (failures := self._failures.get(work)):
            return True

        def record(actor: Actor[Any]) -> tuple[int, int]:
            on_its_node = sum(failure.node == actor.place.node for failure in failures)
            return on_its_node, sum(failure.worker == actor for failure in failures)

        return record(worker) <= min(map(record, others), default=record(worker))
