"""The count phase: it resumes what is stored, and counts the rest."""

import math
import random
from collections.abc import Sequence

import msgspec

from ray_bpe.corpus.splits import make_splits
from ray_bpe.corpus.totals import check_totals
from ray_bpe.counts import older
from ray_bpe.counts.corpus import Corpus
from ray_bpe.counts.parts import Coverage
from ray_bpe.counts.scheduler import Scheduler
from ray_bpe.counts.store import Sample, Store
from ray_bpe.counts.worker import CountWorker, StoredFile
from ray_bpe.logs import log, size_text
from ray_bpe.runtime.pool import Pool
from ray_bpe.runtime.progress import Progress
from ray_bpe.runtime.tasks import run_tasks


class Counting:
    def __init__(
        self,
        corpora: Sequence[Corpus],
        store: Store | None,
        pool: Pool[CountWorker],
        interval: float,
    ) -> None:
        """`interval` is the seconds between a worker's saves."""
        self.corpora, self._store, self._pool = corpora, store, pool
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
        store, record = self._store, corpus.record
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
