"""The count phase: it resumes what is stored, and counts splits until each is in exactly one part.

    waiting ──▶ being counted ──▶ unsaved ──flush──▶ in a part

Whatever a lost worker alone held waits again. Two workers may count the same split, but only the
first to finish it keeps it.
"""

import contextlib
import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import msgspec

from ray_bpe.corpus.splits import Split, SplitTask, make_splits
from ray_bpe.corpus.totals import check_totals
from ray_bpe.counts import older
from ray_bpe.counts.corpus import Corpus
from ray_bpe.counts.parts import Coverage
from ray_bpe.counts.store import Sample, Store
from ray_bpe.counts.worker import CountWorker, Saved, StoredFile, Target
from ray_bpe.logs import log, size_text
from ray_bpe.runtime.base import Actor
from ray_bpe.runtime.pool import Pool
from ray_bpe.runtime.progress import Progress
from ray_bpe.runtime.tasks import Reply, TaskRunner, run_tasks

Worker = Actor[CountWorker]
Workers = Pool[CountWorker]

_SHORTEST_INTERVAL_SECONDS = 5.0
_SHARES_OF_A_LATE_SPLIT = 1.5  # of a worker's even share


@dataclass(frozen=True, eq=False)
class _Count(SplitTask):
    number: int
    source: int
    is_flush: bool = False  # then it saves this split and those that followed it


class Scheduler(TaskRunner[CountWorker, _Count, list[Saved]]):
    def __init__(self, corpora: Sequence[Corpus], pool: Workers, interval: float) -> None:
        super().__init__(pool, self._call)
        self.splits_counted = self._counted_bytes = self._added_bytes = 0
        self.holders: dict[str, Worker] = {}  # by part: the worker that may have it in its cache
        self._corpora, self._interval, self._numbers = corpora, interval, itertools.count()
        # By worker: the splits that it alone holds, the last that it won, and its first unflushed.
        self._unstored: defaultdict[Worker, dict[int, _Count]] = defaultdict(dict)
        self._accepted: dict[Worker, int] = {}
        self._unflushed: dict[Worker, tuple[_Count, float]] = {}
        pool.on_loss.append(self._forget)

    @property
    def is_complete(self) -> bool:
        return not (self.waiting or self._tries or self._unflushed)

    def add(self, source: int, splits: Sequence[Split]) -> None:
        self.waiting += (_Count(split, next(self._numbers), source) for split in splits)
        self._added_bytes += sum(split.stored_bytes for split in splits)

    def run(self, progress: Progress | None = None, resumed_bytes: int = 0) -> None:
        """Count all that waits. If that fails, what was finished is saved first."""
        try:
            for reply in self:
                self._record(reply)
                if progress:
                    progress.update(resumed_bytes + self._counted_bytes)
        except Exception:
            if any(corpus.folder for corpus in self._corpora):
                with contextlib.suppress(Exception):  # the first error is the one to tell of
                    self.wind_down(list(self._unflushed))
            raise

    def chore_for(self, worker: Worker, is_idle: bool) -> _Count | None:
        if worker not in self._unflushed:
            return None
        first, since = self._unflushed[worker]
        is_due = is_idle or time.monotonic() - since >= self._interval
        return replace(first, is_flush=True) if is_due else None

    def has_chores(self) -> bool:
        return bool(self._unflushed)

    def _call(self, worker: Worker, task: _Count) -> Future[list[Saved]]:
        accepted, source, split = self._accepted.get(worker), task.source, task.split
        if task.is_flush:
            return worker.call(CountWorker.flush, accepted)
        self._unflushed.setdefault(worker, (task, time.monotonic()))
        self.unstored_since.setdefault(worker, time.monotonic())
        folder, workers = self._corpora[source].folder, self._pool.wanted
        ends_last = task.stored_bytes * workers > _SHARES_OF_A_LATE_SPLIT * self._added_bytes
        target = Target(source, folder, split.reading.on_invalid, workers, ends_last)
        return worker.call(CountWorker.count, target, task.number, split, accepted)

    def _record(self, reply: Reply[CountWorker, _Count, list[Saved]]) -> None:
        worker, task, saved, is_first = reply
        unstored = self._unstored[worker]
        for source, numbers, part in saved:
            assert unstored.keys() >= {*numbers}, "a part holds a split that its worker did not win"
            name = part.name
            self._corpora[source].parts[name], self.holders[name] = part, worker
            for number in numbers if self._corpora[source].folder else ():
                del unstored[number]
        if task.is_flush:
            del self._unflushed[worker]
            if not unstored:
                del self.unstored_since[worker]
        elif is_first:
            self._accepted[worker], unstored[task.number] = task.number, task
            self.splits_counted += 1
            self._counted_bytes += task.stored_bytes

    def _forget(self, worker: Worker) -> None:
        """A part that a lost worker stored but never reported is simply not used."""
        if unsaved := self._unflushed.pop(worker, None):
            # Where workers are often lost, they must save long before that.
            age = time.monotonic() - unsaved[1]
            if self._interval < math.inf:
                self._interval = min(self._interval, max(age / 4, _SHORTEST_INTERVAL_SECONDS))
        for task in self._unstored.pop(worker, {}).values():
            self._pool.note_departure(task.description, task.description)
            self.waiting.appendleft(task)
            self._counted_bytes -= task.stored_bytes
        for name in [name for name, holder in self.holders.items() if holder is worker]:
            del self.holders[name]
            for corpus in self._corpora:
                if not corpus.folder:
                    corpus.parts.pop(name, None)


class Counting:
    def __init__(
        self, corpora: Sequence[Corpus], store: Store | None, pool: Workers, interval: float
    ) -> None:
        """`interval` is the seconds between a worker's saves."""
        self.corpora, self.store, self._pool = corpora, store, pool
        self.scheduler = Scheduler(corpora, pool, interval if store else math.inf)

    def run(self, progress: Progress) -> None:
        """Resume, count what is missing, and report on each source."""
        missing = 0
        for source, corpus in enumerate(self.corpora):
            splits = corpus.splits_of(self._resume(corpus, progress).gaps())
            self.scheduler.add(source, splits)
            missing += sum(split.stored_bytes for split in splits)
        done = sum(part.stored_bytes for corpus in self.corpora for part in corpus.parts.values())
        if done:
            log.info("Resuming: %s of %s counted already.", *map(size_text, (done, done + missing)))
        progress.begin("counting", done + missing, done)
        self.scheduler.run(progress, done)
        for corpus in self.corpora:
            totals, cap = corpus.stored().counted.totals, corpus.source.max_bytes
            if cap and totals.bytes == 0:
                totals.first_problem = totals.first_problem or f"none fits in max_bytes {cap}"
            check_totals(corpus.source.name, totals)

    def verify_resumed(self) -> None:
        """Read back the files of earlier runs, which no merge phase is about to read."""
        files = [
            StoredFile(corpus.folder, file)
            for corpus in self.corpora
            for name, part in corpus.parts.items()
            if corpus.folder and name not in self.scheduler.holders
            for file in part.files
        ]
        for _, stored, damage, _ in run_tasks(self._pool, CountWorker.find_damage, files):
            if damage:
                self.forget(stored.file.name, damage)
        self.scheduler.run()

    def forget(self, file_name: str, cause: Exception) -> bool:
        """Drop the part that has a file. Return False if this run cannot make that file again."""
        for source, corpus in enumerate(self.corpora):
            for name, part in corpus.parts.items():
                if corpus.folder and any(file.name == file_name for file in part.files):
                    log.warning("%s. Its splits are counted again.", cause)
                    self._pool.charge(part.segments[0], f"a part in {corpus.folder}", cause)
                    (corpus.folder / name).delete()
                    self.scheduler.add(source, corpus.forget(part))
                    return True
        return False

    def _resume(self, corpus: Corpus, progress: Progress) -> Coverage:
        store, record = self.store, corpus.record
        if cap := corpus.source.max_bytes:
            same = (old for old in corpus.earlier.values() if old.fingerprint == record.fingerprint)
            sample = next((old.sample for old in same), None) or self._sample(corpus, cap, progress)
            corpus.record = msgspec.structs.replace(record, sample=sample)
        coverage = Coverage(corpus.wanted())
        if store:
            corpus.folder = store.begin(corpus.record)
            for part in store.parts(record):
                if part.serves(corpus.reading.on_invalid) and coverage.claim(part.segments):
                    corpus.parts[part.name] = part
            older.carry_over(corpus, corpus.folder, coverage, self._pool)
        return coverage

    def _sample(self, corpus: Corpus, cap: int, progress: Progress) -> Sample:
        """Take segments in their seeded order until the cap.

        Only reading tells how much text a segment holds, so the sample is read twice.
        """
        progress.begin("sampling", cap)
        splits = make_splits(corpus.sampling_order(), corpus.reading, corpus.split_size)
        whole = taken = 0
        while splits:
            wave, splits = splits[: 2 * self._pool.wanted], splits[2 * self._pool.wanted :]
            sizes = {r.task: r.result for r in run_tasks(self._pool, CountWorker.measure, wave)}
            for size in (size for split in wave for size in sizes[split]):
                if taken + size > cap:
                    spare = size - (cap - taken)
                    start = int(random.Random(corpus.record.settings["seed"]).random() * spare)
                    return Sample(whole, (start, start + cap - taken))
                whole, taken = whole + 1, taken + size
            progress.update(taken)
        return Sample(whole, None)
