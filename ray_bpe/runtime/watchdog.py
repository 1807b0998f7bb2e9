"""Noticing actors that have died or stalled, even those with no call to answer."""

import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ray_bpe.runtime.base import Actor, WorkerLostError
from ray_bpe.runtime.host import Vitals

_PROBES_IN_A_TIMEOUT = 5
_LONGEST_INTERVAL_SECONDS = 3.0
_STARTING_SECONDS = 60.0  # on top of the timeout, until an actor first answers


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
