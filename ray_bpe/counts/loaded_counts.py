"""The count files that shards load: those of this run, and stored ones."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.count_cache import CountRef
from ray_bpe.counts.counting import Counting, Worker
from ray_bpe.counts.files import CountFile
from ray_bpe.counts.store import Stored
from ray_bpe.counts.worker import CountWorker, StoredFile, Target
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.runtime.base import PeerLostError
from ray_bpe.runtime.exchange import CellTask, Exchange, make_cells, plan
from ray_bpe.runtime.pool import Pool
from ray_bpe.runtime.tasks import run_tasks
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import side_by_side, tidy_up

_SUM_OR_DRAFT = re.compile(r"part-[0-9a-f]{16}\.parquet|\.[0-9a-f]{16}\.tmp")


class LoadedCounts:
    """Files without buckets are first copied onto the workers' caches, with buckets."""

    def __init__(
        self, counting: Counting, stored: Sequence[Stored], pool: Pool[CountWorker]
    ) -> None:
        self.counting = counting
        self.multipliers: Mapping[str, int] = {}  # by source, once the counts are known
        # All files of a source, or of all, summed by the shards. They are only a shortcut.
        self.sums: dict[str | None, list[CountRef]] = {}
        self.sums_folder = counting.store and counting.store.root / "sums"
        self._stored, self._pool = stored, pool
        self._copies: dict[StoredFile, tuple[Worker, list[CountFile]]] = {}

    @property
    def is_complete(self) -> bool:
        return self.counting.scheduler.is_complete and not self._uncopied()

    def totals(self) -> dict[str, Totals]:
        """Return those of each source. Stored counts from several places may share a name."""
        totals: dict[str, Totals] = {}
        of_this_run = (corpus.stored() for corpus in self.counting.corpora)
        for counted, _, _ in (*of_this_run, *self._stored):
            totals[counted.name] = totals.get(counted.name, Totals()) + counted.totals
        return totals

    def complete(self) -> None:
        """Make whatever is missing. A worker may be lost meanwhile, so look again afterwards."""
        self.counting.scheduler.run()
        target = Target(0, None, "error", self._pool.wanted)
        copy = partial(_copy, target=target)
        for worker, old, files, _ in run_tasks(self._pool, copy, self._uncopied()):
            self._copies[old] = worker, files

    def sole_holders(self) -> set[Worker]:
        """Return the workers that hold counts which are stored nowhere else."""
        holders, corpora = self.counting.scheduler.holders, self.counting.corpora
        unstored = (name for corpus in corpora if not corpus.folder for name in corpus.parts)
        return {*map(holders.__getitem__, unstored), *(w for w, _ in self._copies.values())}

    def files(self, source: str | None = None) -> list[CountRef]:
        """Return those of one source, or of all. To leave one out would give a wrong model."""
        if not self.is_complete:
            raise PeerLostError("it held counts that are stored nowhere else")
        named = (*self._counted(), *self._given())
        return [found for name, found in named if found.file.rows and source in (None, name)]

    def exchange(self, source: str | None, wanted: Sequence[HashRange]) -> Exchange[CountRef]:
        """Have the workers sum the files as far as that helps the readers of these ranges."""
        if source in self.sums:
            return Exchange(self.sums[source], [], {})
        pool, files = self._pool, self.files(source)
        size, workers = sum(ref.file.size for ref in files), max(pool.at_once, len(wanted))
        levels = plan(len(files), size, wanted, workers)
        return make_cells(pool, files, levels, _sum, lambda file, by: CountRef(file, None, by))

    def close(self) -> None:
        """Delete the sums, and any that a killed run has left. Other files there are a user's."""

        def delete_sums(folder: Location) -> None:
            ours = (file for file in folder.children() if _SUM_OR_DRAFT.fullmatch(file.name))
            list(side_by_side(Location.delete, ours))

        if self.sums_folder:
            tidy_up(partial(delete_sums, self.sums_folder))

    def _counted(self) -> Iterator[tuple[str, CountRef]]:
        holders = self.counting.scheduler.holders
        for corpus in self.counting.corpora:
            multiplier = self.multipliers[corpus.record.name]
            for name, part in corpus.parts.items():
                holder = holders.get(name)
                peer = holder.peer() if holder and not holder.loss else None
                for file in part.files:
                    yield corpus.record.name, CountRef(file, corpus.folder, peer, multiplier)

    def _given(self) -> Iterator[tuple[str, CountRef]]:
        for source in self._stored:
            name = source.counted.name
            multiplier = self.multipliers[name]
            for file in source.counted.files:
                if file.buckets:
                    yield name, CountRef(file, source.folder, None, multiplier)
            for old in _unbucketed(source):
                holder, copies = self._copies[old]
                for file in copies:
                    yield name, CountRef(file, None, holder.peer(), multiplier)

    def _uncopied(self) -> list[StoredFile]:
        wanted = dict.fromkeys(old for source in self._stored for old in _unbucketed(source))
        return [old for old in wanted if old not in self._copies or self._copies[old][0].loss]


def _sum(worker: CountWorker, task: CellTask) -> CountFile:
    return worker.sum_cell(task.exchange, task.cell)


def _copy(worker: CountWorker, old: StoredFile, target: Target) -> list[CountFile]:
    return worker.put_in_buckets([old], target)


def _unbucketed(source: Stored) -> list[StoredFile]:
    counted, folder, table = source
    return [StoredFile(folder, f, table) for f in counted.files if folder and not f.buckets]
