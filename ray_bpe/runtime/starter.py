"""Keeping the wanted number of workers starting, and trying again when some fail to."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Generic

from ray_bpe.errors import ClusterSetupError
from ray_bpe.logs import log
from ray_bpe.runtime.base import Actor, Engine, Placement, W, WorkerLostError
from ray_bpe.runtime.failures import MAX_FAILURES
from ray_bpe.runtime.host import Vitals

_PAUSE_SECONDS = 15.0  # between starts that keep failing, while other workers carry the run


class Starter(Generic[W]):
    def __init__(self, engine: Engine, make: Callable[[], W], memory: int | None) -> None:
        self.placement = Placement(memory)
        self.starting: dict[Future[Vitals], Actor[W]] = {}
        self._engine, self._make = engine, make
        self._failures = 0  # since the last start that succeeded
        self._older_than_failures: set[Future[Vitals]] = set()
        self._paused_until = 0.0

    @property
    def keeps_failing(self) -> bool:
        return self._failures >= MAX_FAILURES and not self._older_than_failures & {*self.starting}

    def request(self, count: int) -> None:
        """See that `count` are starting, and withdraw the latest of any more."""
        while len(self.starting) > max(count, 0):
            self.starting.popitem()[1].kill()
        while len(self.starting) < count and time.monotonic() >= self._paused_until:
            actor = self._engine.start_worker(self._make, self.placement)
            self.starting[actor.vitals()] = actor

    def started(self, has_others: bool) -> Iterator[Actor[W]]:
        """Yield the workers that have become ready. Failing is fatal only if none is ready."""
        for future in [future for future in self.starting if future.done()]:
            actor = self.starting.pop(future)
            try:
                actor.place = future.result().place
            except WorkerLostError as error:
                actor.kill()
                self._note_failure(error, has_others)
            else:
                self._failures, has_others = 0, True
                yield actor

    def hurry(self) -> None:
        self._paused_until = 0.0

    def withdraw(self) -> None:
        self.request(0)

    def _note_failure(self, error: WorkerLostError, has_others: bool) -> None:
        if self._failures == 0:
            self._older_than_failures = set(self.starting)
        if not self.placement.spread:
            log.warning("A worker failed to start (%s); trying again, on other nodes too.", error)
            self.placement = self.placement._replace(spread=True)
        self._failures += 1
        if self.keeps_failing and not has_others:
            raise ClusterSetupError(
                f"workers keep failing to start ({error}): check that every node has this version "
                "of ray-bpe, or use `ray-bpe submit`"
            ) from None
        if self._failures >= MAX_FAILURES:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
