"""This module lists the count files that shards load: those of this run, and stored ones."""

from collections.abc import Iterator, Mapping, Sequence

from ray_bpe.counts.count_cache import CountRef
from ray_bpe.counts.counting import Counting
from ray_bpe.counts.files import CountFile
from ray_bpe.counts.scheduler import Worker
from ray_bpe.counts.store import Stored
from ray_bpe.counts.worker import CountWorker, Target, Unbucketed
from ray_bpe.runtime.base import WorkerLostError
from ray_bpe.runtime.pool import Pool


class LoadedCounts:
    """Files without buckets are first copied onto the workers' caches, with buckets."""

    def __init__(
        self, counting: Counting, stored: Sequence[Stored], pool: Pool[CountWorker]
    ) -> None:
        self.counting = counting
        self.multipliers: Mapping[str, int] = {}  # by source, once the counts are known
        self._stored, self._pool = stored, pool
        self._copies: dict[Unbucketed, tuple[Worker, list[CountFile]]] = {}

    @property
    def is_complete(self) -> bool:
        return self.counting.is_complete and not self._uncopied()

    def sources(self) -> list[Stored]:
        return [*(corpus.stored() for corpus in self.counting.corpora), *self._stored]

    def complete(self) -> None:
        """Make whatever is missing. A worker may be lost meanwhile, so look again afterwards."""
        self.counting.recount()
        target = Target(0, None, "error", self._pool.wanted)
        self._pool.run(
            self._uncopied(),
            lambda worker, old: worker.call(CountWorker.put_in_buckets, [old], target),
            lambda worker, old, files: self._copies.update({old: (worker, files)}),
            lambda old: str(old.folder / old.file.name),
        )

    def files(self, source: str | None = None) -> list[CountRef]:
        """Return those of one source, or of all. To leave one out would give a wrong model."""
        if not self.is_complete:
            raise WorkerLostError("it held counts that are stored nowhere else")
        named = (*self._counted(), *self._given())
        return [found for name, found in named if found.file.rows and source in (None, name)]

    def _counted(self) -> Iterator[tuple[str, CountRef]]:
        are_few = len(self._pool.ready) <= self._pool.engine.most_peers
        for corpus in self.counting.corpora:
            multiplier = self.multipliers[corpus.record.name]
            for name, part in corpus.parts.items():
                holder = self.counting.holder_of(name) if are_few or not corpus.folder else None
                for file in part.files:
                    yield (
                        corpus.record.name,
                        CountRef(
                            file, corpus.folder, holder.peer() if holder else None, multiplier
                        ),
                    )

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

    def _uncopied(self) -> list[Unbucketed]:
        wanted = dict.fromkeys(old for source in self._stored for old in _unbucketed(source))
        return [old for old in wanted if old not in self._copies or self._copies[old][0].loss]


def _unbucketed(source: Stored) -> list[Unbucketed]:
    counted, folder, table = source
    return [Unbucketed(folder, f, table) for f in counted.files if folder and not f.buckets]
