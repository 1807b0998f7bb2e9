"""Keeping every range of hashes loaded on a worker, and a coordinator over them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any, Concatenate, NamedTuple

import numpy as np

from ray_bpe.bpe.assignment import fill_gaps, shards_wanted
from ray_bpe.bpe.coordinator_server import CoordinatorServer, Shards
from ray_bpe.bpe.core.coordinator import Coordinator
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.bpe.shard_server import Inventory, ShardServer
from ray_bpe.counts.files import DamagedPartError
from ray_bpe.counts.loaded_counts import LoadedCounts
from ray_bpe.errors import ClusterError, FormatError, MissingFileError
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.logs import log, plural
from ray_bpe.runtime.base import Actor, P, PeerLostError, R, UnreachableError, WorkerLostError
from ray_bpe.runtime.host import CallCancelledError
from ray_bpe.runtime.pool import MOST_DEPARTURES, Pool
from ray_bpe.runtime.tasks import TaskRunner

Worker = Actor[ShardServer]

# The wait for workers that have a place but have not started yet: at first, and after a loss.
SETTLE_SECONDS, REPLACEMENT_SECONDS = 20.0, 5.0
_OVERLOADED = 1.5  # times what a worker would hold if those who have come since took their part


class Layout(NamedTuple):
    """What the actors hold. By default each worker has one shard, which sums all sources."""

    shard: type[Shard] = Shard
    coordinator: Callable[[Shards], Coordinator] = Coordinator
    apart: Sequence[str] = ()  # if any, a worker has one shard for each of these sources instead


class _Chore(NamedTuple):
    description: str
    stored_bytes: int = 0


class _Chores(TaskRunner[ShardServer, _Chore, R]):
    """Each of these workers makes one call on its own ranges, unless it is lost first."""

    def __init__(
        self,
        pool: Pool[ShardServer],
        ranges: Mapping[Worker, Sequence[HashRange]],
        start: Callable[[Worker], Future[R]],
    ) -> None:
        super().__init__(pool, lambda worker, _: start(worker))
        self._left = {worker: _Chore(_name_of(own)) for worker, own in ranges.items()}

    def results(self) -> Iterator[tuple[Worker, R]]:
        for worker, _, result, _ in self:
            del self._left[worker]
            yield worker, result

    def chore_for(self, worker: Worker, is_idle: bool) -> _Chore | None:
        return self._left.get(worker)

    def has_chores(self) -> bool:
        return any(not worker.loss for worker in self._left)


class ShardSupervisor:
    """A call to the coordinator outlives the loss of any actor."""

    def __init__(
        self, pool: Pool[ShardServer], counts: LoadedCounts, ignored: list[bytes], layout: Layout
    ) -> None:
        self.shards = 0  # how many are wanted, once the counts are known
        self._pool, self._counts, self._layout = pool, counts, layout
        self._ignored = Counts(Strings.of(ignored), np.ones(len(ignored), np.int64))
        self._names: Sequence[str | None] = layout.apart or (None,)
        self._coordinator = pool.start_coordinator(CoordinatorServer)
        self._assigned: dict[Worker, list[HashRange]] = {}
        self._loaded: dict[Worker, list[HashRange]] = {}
        self._is_attached, self._may_store_sums = False, True
        self._calls = self._losses = 0
        pool.on_loss.append(self._interrupt)

    def call(
        self,
        method: Callable[Concatenate[CoordinatorServer, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        self._calls, self._losses = self._calls + 1, 0
        self._relieve_the_overloaded()
        while True:
            try:
                self._pool.dismiss(self._pool.leaving())
                while not self._is_attached:
                    self._prepare()
                return self._result(self._coordinator.call(method, *args, **kwargs))
            except (WorkerLostError, PeerLostError, CallCancelledError) as error:
                self._find_the_lost(error)
            except (DamagedPartError, MissingFileError) as error:
                self._do_without(error)

    def _do_without(self, error: DamagedPartError | MissingFileError) -> None:
        counts = self._counts
        if counts.sums:
            counts.sums = {}
        elif isinstance(error, MissingFileError):
            if not counts.counting.forget(getattr(error.location, "name", ""), error):
                raise error
        elif not counts.counting.forget(error.args[1], error):
            raise FormatError(f"{error}: run `ray-bpe count` again to mend it") from None

    def _prepare(self) -> None:
        """Take one step towards an attached coordinator. Any step may lose a worker."""
        self._charge_lost_shards()
        if not self._counts.is_complete:
            # A worker has memory for its shard or for counting, not for both.
            self._pool.finish([worker.call(ShardServer.unload) for worker in self._pool.ready])
            self._loaded.clear()
            self._counts.complete()
            return
        self._assign()
        self._load()
        for step in (self._store_sums, self._attach):
            if self._loaded == self._assigned and self._counts.is_complete:
                step()

    def _assign(self) -> None:
        pool, options = self._pool, self._pool.options
        if not self.shards:
            cpus = int(min(pool.wanted, pool.engine.most_at_once))
            wanted = shards_wanted(self._counts.files(), cpus, options.worker_memory)
            self.shards = min(options.merge_workers or wanted, pool.wanted)
        pool.settle(self.shards, REPLACEMENT_SECONDS if self._loaded else SETTLE_SECONDS)
        self._charge_lost_shards()
        self._assigned = fill_gaps(self._assigned | dict.fromkeys(self._spares(), ()))
        self._assigned = {worker: ranges for worker, ranges in self._assigned.items() if ranges}

    def _spares(self) -> list[Worker]:
        """Return the workers that are to become shards. Whole nodes stay free to be given back."""
        idle = [worker for worker in self._pool.ready if worker not in self._assigned]
        on_node = Counter(worker.place.node for worker in self._pool.ready)
        idle.sort(key=lambda worker: (-on_node[worker.place.node], worker.place.node))
        return idle[: self.shards - len(self._assigned)]

    def _load(self) -> None:
        stale = {w: ranges for w, ranges in self._assigned.items() if self._loaded.get(w) != ranges}
        wanted = sorted(h for w in stale for h in stale[w] if h not in self._loaded.get(w, ()))
        if not stale:
            return
        exchanges = [self._counts.exchange(name, wanted) for name in self._names]
        inventory = self._pool.engine.share(Inventory(exchanges, self._ignored, self._layout.shard))
        loads = _Chores(self._pool, stale, lambda w: w.call(ShardServer.load, inventory, stale[w]))
        for worker, _ in loads.results():
            self._loaded[worker] = stale[worker]

    def _store_sums(self) -> None:
        """A run that has lost a worker will probably lose more, and a calm one pays nothing."""
        counts, folder = self._counts, self._counts.sums_folder
        if folder and self._pool.lost and not counts.sums and self._may_store_sums:
            store = ShardServer.store_sums
            writes = _Chores(self._pool, self._assigned, lambda worker: worker.call(store, folder))
            replies = [files for _, files in writes.results()]
            self._may_store_sums = None not in replies
            if len(stored := [*filter(None, replies)]) == len(self._assigned):
                by_name = zip(self._names, zip(*stored, strict=True), strict=True)
                counts.sums = {name: [*chain.from_iterable(files)] for name, files in by_name}

    def _attach(self) -> None:
        """The workers that merging does not need go back to the cluster."""
        kept: set[Actor[Any]] = {*self._assigned, *self._spares(), *self._counts.sole_holders()}
        for worker in kept:
            worker.call(ShardServer.release_copies)
        if given_back := self._pool.shrink(kept, max(self.shards, len(kept))):
            shards = plural(len(self._assigned), "worker")
            log.info("Merging takes %s, and gives %d back.", shards, given_back)
        make, group = self._layout.coordinator, self._pool.engine.group([*self._assigned])
        self._is_attached = True  # unless a shard is lost meanwhile
        self._result(self._coordinator.call(CoordinatorServer.attach, make, Shards(group)))

    def _relieve_the_overloaded(self) -> None:
        """Workers that took over a lost one's ranges share them with those who have come since."""
        if self._is_attached and (spares := self._spares()):
            most = _OVERLOADED / (len(self._assigned) + len(spares))
            for worker, ranges in list(self._assigned.items()):
                if sum(hashes.fraction for hashes in ranges) >= most:
                    self._assigned[worker], self._is_attached = [], False
                    self._loaded.pop(worker, None)

    def _interrupt(self, worker: Actor[Any]) -> None:
        """The coordinator might otherwise wait for a lost shard as long as its process lingers."""
        self._loaded.pop(worker, None)
        if worker in self._assigned:
            self._is_attached = False
            self._coordinator.cancel()

    def _find_the_lost(self, error: Exception) -> None:
        """A call fails alike whoever was lost, so ask everyone."""
        self._is_attached = False
        self._pool.call_the_roll()
        has_lost_shards = self._charge_lost_shards()
        coordinator, work = self._coordinator, f"round {self._calls}"
        if coordinator.loss:
            self._pool.note_setback(coordinator, coordinator.loss, work, "the coordinator's round")
            self._coordinator = self._pool.start_coordinator(CoordinatorServer)
        elif isinstance(error, UnreachableError) and not has_lost_shards:
            self._pool.note_partition(error)
        elif not isinstance(error, CallCancelledError) and not has_lost_shards:
            self._pool.charge(work, "one round", error)

    def _charge_lost_shards(self) -> bool:
        """Each loss is charged to its own ranges, so many unrelated ones do not end the run."""
        lost = [(worker, worker.loss) for worker in self._assigned if worker.loss]
        for worker, loss in lost:
            if ranges := self._assigned.pop(worker):
                self._pool.note_setback(worker, loss, (*ranges, self._calls), _name_of(ranges))
        self._losses += bool(lost)
        if self._losses >= MOST_DEPARTURES:
            raise ClusterError(
                f"shards were lost {self._losses} times within one round ({lost[0][1]}), faster "
                "than they load: run again to resume, on steadier nodes or more --merge-workers"
            )
        return bool(lost)

    def _result(self, future: Future[R]) -> R:
        self._pool.finish([future])
        return future.result()


def _name_of(ranges: Sequence[HashRange]) -> str:
    return f"the shard of the hashes from {ranges[0].first:#010x}"
