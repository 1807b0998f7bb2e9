"""Keeping every range of hashes loaded on a worker, and a coordinator over them."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, NamedTuple

import numpy as np

from ray_bpe.bpe.coordinator_server import CoordinatorServer, Shards
from ray_bpe.bpe.core.coordinator import Coordinator
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.bpe.shard_server import Inventory, ShardServer
from ray_bpe.counts.count_cache import CountRef
from ray_bpe.counts.files import DamagedPartError
from ray_bpe.counts.loaded_counts import LoadedCounts
from ray_bpe.errors import FormatError, MissingFileError, PassingStorageError
from ray_bpe.kernels.hash_range import ALL_HASHES, HashRange
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.runtime.base import Actor, P, R, WorkerLostError
from ray_bpe.runtime.host import CallCancelledError
from ray_bpe.runtime.pool import Pool

Worker = Actor[ShardServer]

SETTLE_SECONDS = 20.0  # the wait for workers that have a place but have not started yet


class Layout(NamedTuple):
    """What the actors hold. By default each worker has one shard, which sums all sources."""

    shard: type[Shard] = Shard
    coordinator: Callable[[Shards], Coordinator] = Coordinator
    apart: Sequence[str] = ()  # if any, a worker has one shard for each of these sources instead

    def files(self, counts: LoadedCounts) -> list[list[CountRef]]:
        return [counts.files(name) for name in self.apart] or [counts.files()]


def assign(workers: Sequence[R], earlier: dict[R, HashRange], ranges: int) -> dict[R, HashRange]:
    """Give each worker a range. If there are as many as `earlier` had `ranges`, none moves."""
    even = ALL_HASHES.divide(len(workers))
    kept = {w: earlier[w] for w in workers if w in earlier} if ranges == len(workers) else {}
    vacant = iter(sorted(set(even).difference(kept.values())))
    return {worker: kept.get(worker) or next(vacant) for worker in workers}


class ShardSupervisor:
    """A call to the coordinator outlives the loss of any actor."""

    def __init__(
        self, pool: Pool[ShardServer], counts: LoadedCounts, ignored: list[bytes], layout: Layout
    ) -> None:
        self._pool, self._counts, self._layout = pool, counts, layout
        self._ignored = Counts(Strings.of(ignored), np.ones(len(ignored), np.int64))
        self._coordinator = pool.start_coordinator(CoordinatorServer)
        self._assigned: dict[Worker, HashRange] = {}
        self._ranges = 0
        self._loaded: dict[Worker, HashRange] = {}
        self._is_attached = False
        self._calls = 0
        pool.on_loss.append(self._interrupt)

    def call(
        self,
        method: Callable[Concatenate[CoordinatorServer, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        self._calls += 1
        while True:
            try:
                while not self._is_attached:
                    self._prepare()
                return self._result(self._coordinator.call(method, *args, **kwargs))
            except (WorkerLostError, CallCancelledError) as error:
                self._find_the_lost(error)
            except DamagedPartError as error:
                if not self._counts.counting.forget(error.args[1], error):
                    raise FormatError(f"{error}: run `ray-bpe count` again to mend it") from None
            except MissingFileError as error:
                if not self._counts.counting.forget(getattr(error.location, "name", ""), error):
                    raise

    def _prepare(self) -> None:
        """Take one step towards an attached coordinator. Any step may lose a worker."""
        self._charge_lost_shards()
        if not self._counts.is_complete:
            # A worker has memory for its shard or for counting, not for both.
            self._finish([worker.call(ShardServer.unload) for worker in self._pool.ready])
            self._loaded.clear()
            self._counts.complete()
            return
        self._pool.settle(SETTLE_SECONDS)
        if self._counts.is_complete and self._load():
            for worker in self._assigned:
                worker.call(ShardServer.release_stored_files)
            make, shards = self._layout.coordinator, self._pool.engine.group([*self._assigned])
            self._result(self._coordinator.call(CoordinatorServer.attach, make, Shards(shards)))
            self._is_attached = True

    def _load(self) -> bool:
        """Return whether every range is loaded."""
        self._assigned = assign(self._pool.ready, self._assigned, self._ranges)
        self._ranges = len(self._assigned)
        files = self._layout.files(self._counts)
        inventory = self._pool.engine.share(Inventory(files, self._ignored, self._layout.shard))
        unloaded = [w for w, hashes in self._assigned.items() if self._loaded.get(w) != hashes]
        loads = {}
        for worker in set(unloaded).intersection(self._pool.free()):
            self._loaded.pop(worker, None)
            loads[worker.call(ShardServer.load, inventory, self._assigned[worker])] = worker
        if unloaded and not loads:
            self._pool.wait(())  # they rest, after their storage failed
        self._finish(loads)
        self._loaded |= {w: self._assigned[w] for load, w in loads.items() if not load.exception()}
        for load, worker in loads.items():
            try:
                load.result()
            except PassingStorageError as error:
                self._pool.note_setback(worker, error, *self._work_of(worker))
        return all(self._loaded.get(w) == hashes for w, hashes in self._assigned.items())

    def _interrupt(self, worker: Actor[Any]) -> None:
        """Those who wait for a lost worker might otherwise wait as long as its process lingers."""
        self._loaded.pop(worker, None)
        if worker in self._assigned:
            self._is_attached = False
            self._coordinator.cancel()
            for other in self._assigned.keys() - self._loaded.keys():
                other.cancel()

    def _find_the_lost(self, error: Exception) -> None:
        """A call fails alike whoever was lost, so ask everyone."""
        self._is_attached = False
        actors: list[Actor[Any]] = [self._coordinator, *self._pool.ready]
        probes = {actor.vitals(): actor for actor in actors}
        self._finish(probes)
        for probe, actor in probes.items():
            if isinstance(loss := probe.exception(), WorkerLostError):
                self._pool.lose(actor, loss)
        has_lost_shards = self._charge_lost_shards()
        coordinator, work = self._coordinator, ("round", self._calls)
        if coordinator.loss:
            self._pool.note_setback(coordinator, coordinator.loss, work, "the coordinator's round")
            self._coordinator = self._pool.start_coordinator(CoordinatorServer)
        elif isinstance(error, WorkerLostError) and not has_lost_shards:
            self._pool.charge(work, "one round", error)

    def _charge_lost_shards(self) -> bool:
        """Each loss is charged to its own shard, so many unrelated ones do not end the run."""
        lost = [(worker, worker.loss) for worker in self._assigned if worker.loss]
        for worker, loss in lost:
            self._pool.note_setback(worker, loss, *self._work_of(worker))
            del self._assigned[worker]
        return bool(lost)

    def _work_of(self, worker: Worker) -> tuple[tuple[HashRange, int], str]:
        hashes = self._assigned[worker]
        number = ALL_HASHES.divide(self._ranges).index(hashes) + 1
        return (hashes, self._calls), f"shard {number} of {self._ranges}"

    def _finish(self, futures: Collection[Future[R]]) -> None:
        waiting = set(futures)
        while waiting:
            waiting.difference_update(self._pool.wait(waiting))

    def _result(self, future: Future[R]) -> R:
        self._finish([future])
        return future.result()
