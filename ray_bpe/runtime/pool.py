"""A job's workers: they are started, watched, and replaced when they are lost."""

import time
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Generic

from ray_bpe.errors import ClusterError, StorageError
from ray_bpe.logs import log, plural, size_text
from ray_bpe.runtime.base import Actor, Engine, Placement, R, W, W_co, WorkerLostError
from ray_bpe.runtime.failures import MAX_FAILURES, Failure, Failures, Watchdog
from ray_bpe.runtime.host import Vitals
from ray_bpe.settings.running import RunOptions

REST_SECONDS = 5.0  # for a worker whose storage failed, times the failures of that work
_PAUSE_SECONDS = 15.0  # between starts that keep failing, while other workers carry the run
_POLL_SECONDS = 0.5
_NOBODYS = Failure()


class Starter(Generic[W]):
    """It keeps the wanted number of workers starting, and tries again when some fail to."""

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
        """See that `count` are starting."""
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
        for actor in self.starting.values():
            actor.kill()
        self.starting.clear()

    def _note_failure(self, error: WorkerLostError, has_others: bool) -> None:
        if self._failures == 0:
            self._older_than_failures = set(self.starting)
        if not self.placement.spread:
            log.warning("A worker failed to start (%s); trying again, on other nodes too.", error)
            self.placement = self.placement._replace(spread=True)
        self._failures += 1
        if self.keeps_failing and not has_others:
            raise ClusterError(
                f"workers keep failing to start ({error}): check that every node has this version "
                "of ray-bpe, or use `ray-bpe submit`"
            ) from None
        if self._failures >= MAX_FAILURES:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS


class Pool(Generic[W_co]):
    """All waiting goes through `wait`, which meanwhile admits workers and watches for stalls."""

    def __init__(
        self, engine: Engine, make: Callable[[], W_co], options: RunOptions, most_useful: int
    ) -> None:
        self.engine = engine
        self.ready: list[Actor[W_co]] = []
        self.wanted = 0
        self.lost = 0
        self.on_loss: list[Callable[[Actor[W_co]], object]] = []
        self.options, self._most_useful = options, most_useful
        self._starter = Starter(engine, make, options.worker_memory)
        self._watchdog, self._failures = Watchdog(options.stall_timeout), Failures()
        self._coordinators: set[Actor[Any]] = set()
        self._resting_until: dict[Actor[W_co], float] = {}
        self._last_sized = -_POLL_SECONDS
        self._is_settled = False
        self._refill()

    def wait(self, futures: Collection[Future[R]]) -> list[Future[R]]:
        """Return those that are done, after a short while at most."""
        awaited: list[Future[Any]] = [*futures, *self._starter.starting]
        seconds = min(_POLL_SECONDS, self._watchdog.interval)
        wait(awaited, seconds, FIRST_COMPLETED) if awaited else time.sleep(seconds / 10)
        for actor, loss in self._watchdog.check().items():
            self.lose(actor, loss)
        self._admit()
        return [future for future in futures if future.done()]

    def free(self, busy: Collection[Actor[W_co]] = ()) -> list[Actor[W_co]]:
        """The workers that may be given work now. It waits until at least one is ready."""
        self._await_a_worker()
        now = time.monotonic()
        return [w for w in self.ready if w not in busy and self._resting_until.get(w, 0) <= now]

    def suits(self, work: Hashable, worker: Actor[W_co]) -> bool:
        return self._failures.suits(work, worker, self.ready)

    def quiet_seconds(self, worker: Actor[W_co]) -> float:
        """How long a worker has shown no progress."""
        return self._watchdog.quiet_seconds(worker)

    def start_coordinator(self, make: Callable[[], R]) -> Actor[R]:
        """It is watched like a worker, but its owner replaces it."""
        coordinator = self.engine.start_coordinator(make)
        self._coordinators.add(coordinator)
        self._watchdog.add(coordinator)
        return coordinator

    def note_setback(self, actor: Actor[Any], error: Exception, work: Hashable, name: str) -> None:
        """Deal with a lost actor or failing storage, and raise if that work failed too often."""
        failure = Failure(actor, actor.place.node, actor.last_heard, time.monotonic())
        if isinstance(error, WorkerLostError):
            self.lose(actor, error)
        times = self.charge(work, name, actor.loss or error, failure)
        if not isinstance(error, WorkerLostError):
            log.warning("Storage failed for %s, which will be tried again: %s.", name, error)
            self._resting_until[actor] = failure.noticed + REST_SECONDS * times
        if actor not in self._coordinators and (node := self._failures.suspect_node(work)):
            self._avoid(node, name)

    def charge(
        self, work: Hashable, name: str, error: Exception, failure: Failure = _NOBODYS
    ) -> int:
        """Return how often the work has failed, or raise if that is too often."""
        if (times := self._failures.charge(work, failure)) < MAX_FAILURES:
            return times
        if isinstance(error, StorageError):
            raise type(error)(f"storage failed {times} times for {name}: {error}") from None
        raise ClusterError(
            f"workers were lost {times} times on {name} ({error}): if memory is short, set "
            "--worker-memory or add workers; then run again to resume"
        ) from None

    def lose(self, actor: Actor[Any], error: WorkerLostError) -> None:
        """Give an actor up, unless that has happened already."""
        where = actor.place.description
        if actor in self._coordinators:
            log.warning("The coordinator was lost (%s: %s); replacing it.", where, error)
            self._coordinators.remove(actor)
            self._discard(actor, error)
        elif actor in self.ready:
            workers = self._workers_on(actor.place.node)
            if len(workers) > 1 and not self.engine.has_node(actor.place.node):
                log.warning("A node was lost with %d workers, such as %s.", len(workers), where)
                self._replace(workers, error)
            else:
                log.warning("A worker was lost (%s: %s); replacing it.", where, error)
                self._replace([actor], error)

    def settle(self, patience: float) -> None:
        """Wait a little for workers that have a place, and give up on the others."""
        if self._is_settled:
            return
        self._await_a_worker()
        deadline = time.monotonic() + patience
        expected = min(self.wanted, self.engine.slots(self._starter.placement))
        while len(self.ready) < expected and time.monotonic() < deadline:
            if self._starter.keeps_failing:
                break
            self.wait(())
        self._await_a_worker()
        self._starter.withdraw()
        self._is_settled = True
        if len(self.ready) < self.wanted:
            log.info("Going on with %d of %d workers.", len(self.ready), self.wanted)

    def _await_a_worker(self) -> None:
        self._admit()
        options, deadline = self.options, time.monotonic() + self.options.worker_timeout
        while not self.ready:
            if time.monotonic() >= deadline:
                memory = f" and {size_text(options.worker_memory)}" if options.worker_memory else ""
                raise ClusterError(
                    f"wanted {plural(self.wanted, 'worker')} with 1 CPU{memory} each, but 0 became "
                    f"available in {options.worker_timeout:g} s (the cluster's nodes hold "
                    f"{self.engine.slots(self._starter.placement)}): add or free nodes, or raise "
                    "--worker-timeout"
                )
            self.wait(())

    def _workers_on(self, node: str) -> list[Actor[W_co]]:
        return [worker for worker in self.ready if worker.place.node == node]

    def _avoid(self, node: str, work_name: str) -> None:
        """Do without a node, if there is another."""
        workers, placement = self._workers_on(node), self._starter.placement
        if len(workers) < len(self.ready) and node not in placement.avoided_nodes:
            log.warning("Going on without a node, since %s fails on one node alone.", work_name)
            avoided = placement.avoided_nodes | {node}
            self._starter.placement = placement._replace(avoided_nodes=avoided)
            self._starter.withdraw()
            self._replace(workers, WorkerLostError("its node keeps failing"))

    def _replace(self, workers: list[Actor[W_co]], error: WorkerLostError) -> None:
        for worker in workers:
            self.ready.remove(worker)
            self._discard(worker, error)
            for listener in self.on_loss:
                listener(worker)
        self._is_settled = False
        self._starter.hurry()
        self._refill()

    def _discard(self, actor: Actor[Any], error: WorkerLostError) -> None:
        actor.kill(error)
        self._watchdog.remove(actor)
        self.lost += 1

    def _admit(self) -> None:
        for worker in self._starter.started(has_others=bool(self.ready)):
            self.ready.append(worker)
            self._watchdog.add(worker)
        self._refill()

    def _refill(self) -> None:
        """Even an empty cluster is asked for one worker: that is what makes it scale up."""
        if self._is_settled:
            return
        if time.monotonic() - self._last_sized >= _POLL_SECONDS:
            self._last_sized, placement = time.monotonic(), self._starter.placement
            size = self.options.workers or min(self.engine.slots(placement), self._most_useful)
            self.wanted = max(self.wanted, size, 1)
        self._starter.request(self.wanted - len(self.ready))
