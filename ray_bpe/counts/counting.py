"""This module picks the sample of a source that has `max_bytes`.

This module runs the count phase: it resumes what is stored, and counts the rest.
"""

import contextlib
import logging
import math
import random
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import msgspec

from ray_bpe.corpus.splits import Split, make_splits
from ray_bpe.corpus.totals import check_totals
from ray_bpe.counts.corpus import Corpus
from ray_bpe.counts.files import CountFile, DamagedPartError
from ray_bpe.counts.older import OldPart, old_parts
from ray_bpe.counts.parts import Coverage, Part, version_of
from ray_bpe.counts.scheduler import Scheduler, Worker
from ray_bpe.counts.store import Sample, SourceRecord, Store
from ray_bpe.counts.worker import CountWorker, Target, Unbucketed
from ray_bpe.errors import MissingFileError
from ray_bpe.logs import size_text
from ray_bpe.runtime.failures import Failure
from ray_bpe.runtime.pool import Pool, patiently
from ray_bpe.runtime.progress import Progress
from ray_bpe.storage.location import Location

log = logging.getLogger(__name__)


class Counting:
    def __init__(
        self,
        corpora: Sequence[Corpus],
        store: Store | None,
        pool: Pool[CountWorker],
        interval: float,
    ) -> None:
        """`interval` is the seconds between a worker's saves."""
        self.corpora = corpora
        self._store, self._pool = store, pool
        self._scheduler = Scheduler(corpora, pool, interval if store else math.inf)

    @property
    def splits_counted(self) -> int:
        return self._scheduler.splits_counted

    @property
    def is_complete(self) -> bool:
        return self._scheduler.ledger.is_complete

    def holder_of(self, part: str) -> Worker | None:
        return self._scheduler.ledger.holder_of(part)

    def run(self, progress: Progress) -> None:
        """Resume, count what is missing, and report on each source."""
        missing = 0
        for source, corpus in enumerate(self.corpora):
            splits = corpus.splits_of(self._resume(corpus, progress).gaps())
            self._scheduler.add(source, splits)
            missing += sum(split.stored_bytes for split in splits)
        done = sum(part.stored_bytes for corpus in self.corpora for part in corpus.parts.values())
        if done:
            log.info("Resuming: %s of %s counted already.", *map(size_text, (done, done + missing)))
        progress.begin("counting", done + missing, done)
        self._scheduler.run(progress, done)
        for corpus in self.corpora:
            totals, cap = corpus.stored().counted.totals, corpus.source.max_bytes
            if cap and totals.bytes == 0:
                totals.first_problem = totals.first_problem or f"none fits in max_bytes {cap}"
            check_totals(corpus.source.name, totals)

    def recount(self) -> None:
        """Count again what has been lost or forgotten, in the midst of a later phase."""
        self._scheduler.run()

    def verify_resumed(self) -> None:
        """Read back the files of earlier runs, which no merge phase is about to read."""
        folders = {
            file: corpus.folder
            for corpus in self.corpora
            if corpus.folder
            for name, part in corpus.parts.items()
            if not self.holder_of(name)
            for file in part.files
        }
        self._pool.run(
            folders,
            lambda worker, file: worker.call(CountWorker.find_damage, folders[file], file),
            lambda _, file, damage: damage and self.forget(file.name, damage),
            lambda file: file.name,
        )
        self.recount()

    def forget(self, file_name: str, cause: Exception) -> bool:
        """Drop the part that has a file. Return False if this run cannot make that file again."""
        for source, corpus in enumerate(self.corpora):
            for name, part in corpus.parts.items():
                if corpus.folder and any(file.name == file_name for file in part.files):
                    log.warning("%s. Its splits are counted again.", cause)
                    failure = Failure(None, "", time.monotonic(), time.monotonic())
                    self._pool.charge(
                        part.segments[0], f"a part in {corpus.folder}", failure, cause
                    )
                    (corpus.folder / name).delete()
                    self._scheduler.add(source, corpus.forget(part))
                    return True
        return False

    def _resume(self, corpus: Corpus, progress: Progress) -> Coverage:
        store, record = self._store, corpus.record
        earlier = patiently(lambda: store.earlier_records(record)) if store else {}
        # A sample must stay the same sample, and old parts must still tile with new ones.
        has_old_cuts = any(
            (old.split_size or old.cut_at_specials)
            and old.folder_settings == record.folder_settings
            for old in earlier.values()
        )
        if corpus.has_new_cuts and (corpus.source.max_bytes or has_old_cuts):
            record = corpus.record = msgspec.structs.replace(record, cut_at_specials=True)
        if cap := corpus.source.max_bytes:
            known = (
                old.sample for old in earlier.values() if old.fingerprint == record.fingerprint
            )
            sample = next(known, None) or take_sample(corpus, cap, self._pool, progress)
            corpus.record = msgspec.structs.replace(record, sample=sample)
        coverage = Coverage(corpus.wanted())
        if store:
            corpus.folder = store.folder_of(record)
            patiently(lambda: store.begin(corpus.record))
            for part in patiently(lambda: store.parts(record)):
                if part.serves(corpus.reading.on_invalid) and coverage.claim(part.segments):
                    corpus.parts[part.name] = part
            self._carry_over(corpus, corpus.folder, earlier, coverage)
        return coverage

    def _carry_over(
        self,
        corpus: Corpus,
        folder: Location,
        earlier: Mapping[Location, SourceRecord],
        coverage: Coverage,
    ) -> None:
        """Copy the parts of version 1 that fill gaps into `folder`, with buckets."""
        version_1 = {
            old_folder: old
            for old_folder, old in earlier.items()
            if old.split_size and old.folder_settings == corpus.record.folder_settings
        }
        if not (version_1 and coverage.gaps()):
            return
        files, reading = {version_of(file): file for file in corpus.files}, corpus.reading
        found = [p for at, old in version_1.items() for p in old_parts(at, old, files, reading)]
        found = [old for old in found if old.part.serves(reading.on_invalid)]
        found.sort(key=lambda old: -old.part.stored_bytes)
        target = Target(0, folder, reading.on_invalid, self._pool.wanted)

        def copy(worker: Worker, number: int) -> Future[list[CountFile] | None]:
            return worker.call(_copy_if_sound, found[number], target)

        def record(_: Worker, number: int, copies: list[CountFile] | None) -> None:
            old = found[number].part
            if copies is not None and coverage.claim(old.segments):
                part = Part(old.segments, old.totals, old.on_invalid, tuple(copies))
                part.write(folder)
                corpus.parts[part.name] = part

        useful = [i for i, old in enumerate(found) if coverage.has_room_for(old.part.segments)]
        self._pool.run(useful, copy, record, lambda number: found[number].part.files[-1].name)


def _copy_if_sound(worker: CountWorker, old: OldPart, target: Target) -> list[CountFile] | None:
    with contextlib.suppress(DamagedPartError, MissingFileError):
        return worker.put_in_buckets([Unbucketed(old.folder, f) for f in old.part.files], target)
    return None


def take_sample(corpus: Corpus, cap: int, pool: Pool[CountWorker], progress: Progress) -> Sample:
    """Take segments in their seeded order until the cap.

    Only reading tells how much text a segment holds, so the sample is read twice.
    """
    progress.begin("sampling", cap)
    splits = make_splits(corpus.sampling_order(), corpus.reading, corpus.split_size)
    whole = taken = 0
    while splits:
        wave, splits = splits[: 2 * pool.wanted], splits[2 * pool.wanted :]
        for size in _measure(wave, pool):
            if taken + size > cap:
                spare = size - (cap - taken)
                start = int(random.Random(corpus.record.settings["seed"]).random() * spare)
                return Sample(whole, (start, start + cap - taken))
            whole, taken = whole + 1, taken + size
        progress.update(taken)
    return Sample(whole, None)


def _measure(splits: list[Split], pool: Pool[CountWorker]) -> list[int]:
    sizes: dict[Split, list[int]] = {}
    pool.run(
        splits,
        lambda worker, split: worker.call(CountWorker.measure, split),
        lambda _, split, result: sizes.update({split: result}),
        lambda split: split.description,
    )
    return [size for split in splits for size in sizes[split]]
