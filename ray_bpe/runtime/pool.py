"""A job's workers: they are started, watched, and replaced when they are lost."""

import math
import operator
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Generic, NamedTuple

from ray_bpe.errors import ClusterError, ClusterSetupError, StorageError
from ray_bpe.logs import log, plural, size_text
from ray_bpe.runtime.base import (
    Actor,
    DepartedError,
    Departures,
    Engine,
    R,
    UnreachableError,
    W_co,
    WorkerLostError,
)
from ray_bpe.runtime.failures import MAX_FAILURES, Failure, Failures, Watchdog
from ray_bpe.runtime.starter import Starter
from ray_bpe.settings.running import RunOptions

REST_SECONDS = 5.0  # for a worker whose storage failed, times the failures of that work
# A machine takes minutes to come up, so an autoscaler is asked for a worker only for so much work.
BYTES_A_NEW_WORKER = 2_000_000_000
MOST_DEPARTURES = 20
_AVOIDED_SECONDS = 600.0
_RECORDS_SECONDS = 1.0  # the wait for the records of workers that are about to end
_POLL_SECONDS = 0.5
_NOBODYS = Failure()


class Demand(NamedTuple):
    """What a job has for its workers."""

    tasks: int
    stored_bytes: int = 0

    @staticmethod
    def of(tasks: Collection[Any]) -> "Demand":
        return Demand(len(tasks), sum(task.stored_bytes for task in tasks))


class Pool(Generic[W_co]):
    """All waiting goes through `wait`, which meanwhile admits workers and watches for stalls."""

    def __init__(
        self, engine: Engine, make: Callable[[], W_co], options: RunOptions, demand: Demand
    ) -> None:
        self.engine = engine
        self.ready: list[Actor[W_co]] = []
        self.wanted = 0
        self.lost = self.most_ready = self._told_of = 0
        # All that have ever been ready.
        self.workers: list[Actor[Any]] = []
        self.coordinators: list[Actor[Any]] = []
        self.on_loss: list[Callable[[Actor[W_co]], object]] = []
        self.options, self._demand = options, demand
        self._starter = Starter(engine, make, options.worker_memory)
        self._watchdog, self._failures = Watchdog(options.stall_timeout), Failures()
        self._live_coordinators: set[Actor[Any]] = set()
        self._resting_until: dict[Actor[W_co], float] = {}
        self._last_sized = -_POLL_SECONDS
        self._has_shrunk, self._departures = False, Departures()
        self._avoided_until: dict[str, float] = {}
        self._succeeded_at: dict[str, float] = {}  # by node
        self._departed_with: Counter[Hashable] = Counter()  # by work
        self._partitions: Counter[str] = Counter()  # by node
        self._refill()

    @property
    def slots(self) -> int:
        return self.engine.slots(self._starter.placement)

    @property
    def at_once(self) -> int:
        """The ready workers that have a CPU of their own."""
        return int(min(len(self.ready), self.engine.most_at_once))

    def wait(self, futures: Collection[Future[R]]) -> list[Future[R]]:
        """Return those that are done, after a short while at most."""
        awaited: list[Future[Any]] = [*futures, *self._starter.starting]
        seconds = min(_POLL_SECONDS, self._watchdog.interval)
        wait(awaited, seconds, FIRST_COMPLETED) if awaited else time.sleep(seconds / 10)
        self._watch_nodes()
        for actor, loss in self._watchdog.check().items():
            self.lose(actor, loss)
        self._admit()
        return [future for future in futures if future.done()]

    def finish(self, futures: Collection[Future[R]]) -> None:
        waiting = set(futures)
        while waiting:
            waiting.difference_update(self.wait(waiting))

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
        self._live_coordinators.add(coordinator)
        self.coordinators.append(coordinator)
        self._watchdog.add(coordinator)
        return coordinator

    def note_success(self, worker: Actor[W_co]) -> None:
        self._succeeded_at[worker.place.node] = time.monotonic()

    def note_setback(
        self,
        actor: Actor[Any],
        error: Exception,
        work: Hashable,
        name: str,
        began: float = math.inf,
    ) -> None:
        """Deal with a lost actor or failing storage, and raise if that work failed too often."""
        node, is_loss = actor.place.node, isinstance(error, WorkerLostError)
        failure = Failure(actor, node, actor.last_heard, time.monotonic())
        if isinstance(error, WorkerLostError):
            self.lose(actor, error)
        if isinstance(actor.loss, DepartedError):
            return self.note_departure(work, name)
        times = self.charge(work, name, actor.loss or error, failure)
        if not is_loss:
            log.warning("Storage failed for %s, which will be tried again: %s.", name, error)
            self._resting_until[actor] = failure.noticed + REST_SECONDS * times
        if actor not in self._live_coordinators and (suspect := self._failures.suspect_node(work)):
            self._avoid(suspect, f"{name} fails on one node alone")
        elif not is_loss and self._is_cut_off(node, began):
            self._avoid(node, f"storage fails for {actor.place.description} alone")

    def note_departure(self, work: Hashable, name: str) -> None:
        """The work is not to blame if its node left, but it must outlast one in the end."""
        self._departed_with[work] += 1
        if self._departed_with[work] > MOST_DEPARTURES:
            raise ClusterError(
                f"{name} was lost with over {MOST_DEPARTURES} nodes, which leave before it is "
                "stored: run again with a checkpoint and smaller files, or on steadier nodes"
            )

    def note_partition(self, error: UnreachableError) -> None:
        """Of two nodes that cannot reach each other, leave the one that was more often one."""
        _, *nodes = error.args
        self._partitions.update(nodes)
        ours = [node for node in reversed(nodes) if self._workers_on(node)]
        if ours and self._avoid(max(ours, key=self._partitions.__getitem__), str(error)):
            return
        if self._failures.charge("partition", _NOBODYS) >= MAX_FAILURES:
            raise ClusterSetupError(f"{error}: open Ray's ports between all nodes, and run again")

    def call_the_roll(self) -> None:
        """Wait until each actor has answered or is given up."""
        probes = {actor.vitals(): actor for actor in (*self._live_coordinators, *self.ready)}
        self.finish(probes)
        for probe, actor in probes.items():
            if isinstance(loss := probe.exception(), WorkerLostError):
                self.lose(actor, loss)

    def leaving(self) -> list[Actor[W_co]]:
        """Return the workers on nodes that are being drained."""
        draining = self._departures.draining
        return (
            [worker for worker in self.ready if worker.place.node in draining] if draining else []
        )

    def dismiss(self, leaving: list[Actor[W_co]]) -> None:
        if leaving:
            log.info("Leaving a node that is being drained: %s.", leaving[0].place.description)
            self._replace(leaving, DepartedError("its node is being drained"))

    def shrink(self, kept: Collection[Actor[W_co]], wanted: int) -> int:
        """Give the other workers back, and grow no more than to `wanted`. Return how many went."""
        self.wanted, self._has_shrunk = wanted, True
        self.collect_records(surplus := [worker for worker in self.ready if worker not in kept])
        self.ready = [worker for worker in self.ready if worker in kept]
        for worker in surplus:
            worker.kill()
            self._watchdog.remove(worker)
        self._refill()
        return len(surplus)

    def collect_records(self, actors: Collection[Actor[Any]]) -> None:
        wait([actor.vitals() for actor in actors if not actor.loss], _RECORDS_SECONDS)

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
        if actor in self._live_coordinators:
            log.warning("The coordinator was lost (%s: %s); replacing it.", where, error)
            self._live_coordinators.remove(actor)
            self._discard(actor, error)
        elif actor in self.ready:
            workers = self._workers_on(actor.place.node)
            if len(workers) > 1 and not self.engine.has_node(actor.place.node):
                log.warning("A node was lost with %d workers, such as %s.", len(workers), where)
                self._replace(workers, error)
            else:
                log.warning("A worker was lost (%s: %s); replacing it.", where, error)
                self._replace([actor], error)

    def settle(self, count: int, patience: float) -> None:
        """Wait a little for so many workers, as far as they have a place."""
        self._await_a_worker()
        deadline = time.monotonic() + patience
        while len(self.ready) < min(count, self.slots) and time.monotonic() < deadline:
            if self._starter.keeps_failing:
                break
            self.wait(())
        self._await_a_worker()
        if len(self.ready) < count and self._told_of != len(self.ready):
            self._told_of = len(self.ready)
            log.info("Going on with %d of %d workers.", len(self.ready), count)

    def _await_a_worker(self) -> None:
        self._admit()
        options, deadline = self.options, time.monotonic() + self.options.worker_timeout
        while not self.ready:
            if time.monotonic() >= deadline:
                memory = f" and {size_text(options.worker_memory)}" if options.worker_memory else ""
                raise ClusterError(
                    f"wanted {plural(self.wanted, 'worker')} with 1 CPU{memory} each, but 0 became "
                    f"available in {options.worker_timeout:g} s (the cluster's nodes hold "
                    f"{self.slots}): add or free nodes, or raise "
                    "--worker-timeout"
                )
            self.wait(())

    def _workers_on(self, node: str) -> list[Actor[W_co]]:
        return [worker for worker in self.ready if worker.place.node == node]

    def _is_cut_off(self, node: str, since: float) -> bool:
        """Whether other nodes, and they alone, have done work while this one's storage failed."""
        working = {other for other, at in self._succeeded_at.items() if at > since}
        return bool(working) and node not in working

    def _avoid(self, node: str, reason: str) -> bool:
        """Do without a node for a while, if there is another."""
        workers = self._workers_on(node)
        if may := len(workers) < len(self.ready) and node not in self._avoided_until:
            log.warning("Going on without a node, since %s.", reason)
            self._avoided_until[node] = time.monotonic() + _AVOIDED_SECONDS
            self._place_anew()
            self._replace(workers, DepartedError("its node keeps failing"))
        return may

    def _watch_nodes(self) -> None:
        departures, known, now = self.engine.departures(), self._departures, time.monotonic()
        avoided = {node: until for node, until in self._avoided_until.items() if until > now}
        has_news = avoided != self._avoided_until or any(map(operator.sub, departures, known))
        self._departures, self._avoided_until = departures, avoided
        if has_news or any(map(self.engine.has_node, known.silent - departures.silent)):
            self._place_anew()
        for node in departures.silent:
            if workers := self._workers_on(node):
                lost, where = plural(len(workers), "worker"), workers[0].place.description
                log.warning("A node has gone silent with %s, such as %s.", lost, where)
                self._replace(workers, DepartedError("its node went silent"))

    def _place_anew(self) -> None:
        """A start that is under way may be on a node to leave, or bar one that is back."""
        avoided = frozenset(self._avoided_until)
        self._starter.placement = self._starter.placement._replace(avoided_nodes=avoided)
        self._starter.withdraw()

    def _replace(self, workers: list[Actor[W_co]], error: WorkerLostError) -> None:
        for worker in workers:
            self.ready.remove(worker)
            self._discard(worker, error)
            for listener in self.on_loss:
                listener(worker)
        self._starter.hurry()
        self._refill()

    def _discard(self, actor: Actor[Any], error: WorkerLostError) -> None:
        actor.kill(error)
        self._watchdog.remove(actor)
        self.lost += 1

    def _admit(self) -> None:
        for worker in self._starter.started(has_others=bool(self.ready)):
            self.ready.append(worker)
            self.workers.append(worker)
            self._watchdog.add(worker)
        self.most_ready = max(self.most_ready, len(self.ready))
        self._refill()

    def _refill(self) -> None:
        """Workers that wait for a place are what makes an autoscaler add nodes."""
        if not self._has_shrunk and time.monotonic() - self._last_sized >= _POLL_SECONDS:
            self._last_sized, (tasks, stored_bytes) = time.monotonic(), self._demand
            to_grow_to = min(stored_bytes // BYTES_A_NEW_WORKER, self.options.max_workers)
            to_grow_to = int(min(to_grow_to, self.engine.most_at_once))
            size = self.options.workers or min(max(self.slots, to_grow_to), tasks)
            self.wanted = max(self.wanted, size, 1)
        self._starter.request(self.wanted - len(self.ready))
