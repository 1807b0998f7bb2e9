"""`train(texts=...)` and `count(texts=...)`.

The texts are first counted into a folder like that of `ray-bpe count`, as the source "texts".
Training then takes that folder as stored counts, and so knows nothing of iterables.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray_bpe.corpus.objects import check_texts
from ray_bpe.corpus.totals import check_totals
from ray_bpe.counts import store
from ray_bpe.counts.sources import stored_settings
from ray_bpe.counts.store import CountedSource, CountFolder, SourceRecord, Store
from ray_bpe.counts.texts import NAME, Counted, TextCounting, is_ray_dataset, map_blocks
from ray_bpe.errors import ConfigError, StorageError
from ray_bpe.jobs.estimate import Estimate
from ray_bpe.jobs.goal import pretokenizer_of
from ray_bpe.jobs.lifecycle import BaseJob
from ray_bpe.jobs.status import checkpoint_of
from ray_bpe.jobs.train import Train
from ray_bpe.limits import usable_cpus
from ray_bpe.runtime.engines import allowance_of
from ray_bpe.settings.inputs import Source
from ray_bpe.settings.specs import CountSpec, TrainSpec
from ray_bpe.storage import versioned
from ray_bpe.storage.commit import Output, check_writable
from ray_bpe.storage.lease import Leased
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import waiting_out_outages

_OF_TEXTS = re.compile(rf"{store.INDEX_FILE}|counts/{NAME}-[0-9a-f]{{16}}/")
_NO_DRY_RUN = "a dry run cannot know the size of texts: save them as files"
_MOST_THREADS = 8  # one thread iterates, and it cannot feed more


class CountTexts(BaseJob[CountSpec, CountedSource, None]):
    def __init__(self, spec: CountSpec, texts: Any) -> None:
        super().__init__(spec)
        self._texts = texts

    def status_folder(self) -> Location:
        return self.to_write(self.spec.output)

    def plan(self) -> Sequence[Output]:
        if any(source.paths for source in self.spec.all_sources()):
            raise ConfigError("both texts and files are given: count each into its own output")
        self._source = _source_of(self._texts, self.spec)
        self._output = CountFolder(self.status_folder(), self.spec.overwrite, ())
        return [self._output]

    def estimate(self) -> Estimate:
        raise ConfigError(_NO_DRY_RUN)

    def work(self) -> CountedSource:
        self._folder = self.until_the_end.enter_context(self._output.held())
        return _count(self._texts, self._source, self.spec, self._folder)

    def commit(self, made: CountedSource) -> None:
        self._output.publish(self._folder, [made])


class TrainOnTexts(Train):
    """Texts are known only by their counts, so those are made while the job plans."""

    def __init__(self, spec: TrainSpec, texts: Any) -> None:
        super().__init__(spec)
        self._texts = texts
        if spec.superwords_after:
            raise ConfigError("superwords_after reads the corpus twice: save the texts as files")
        if spec.dry_run:
            raise ConfigError(_NO_DRY_RUN)

    def stored_counts(self) -> list[Location]:
        source = _source_of(self._texts, self.spec)
        root = checkpoint_of(self.spec) or self._scratch()
        if others := {stored.name for stored in store.read_index(root) or ()} - {NAME}:
            raise ConfigError(
                f"{root} holds the counts of {min(others)!r}: choose another checkpoint for texts"
            )
        check_writable(root)
        self.progress.store()
        with (output := CountFolder(root, True, ())).held() as folder:
            counted = _count(self._texts, source, self.spec, folder)
            of_files = (path for path in output.present() if not _OF_TEXTS.match(path))
            output.publish(folder, [counted], of_files)
        return [*super().stored_counts(), root]

    def _scratch(self) -> Location:
        if scratch := self.spec.scratch:
            Path(scratch).mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="ray_bpe-", dir=scratch)
        return Location.of(self.until_the_end.enter_context(folder))


def _source_of(texts: Any, spec: CountSpec) -> Source:
    if not is_ray_dataset(texts):
        check_texts(texts)
    source = next((source for source in spec.sources if source.name == NAME), Source(name=NAME))
    if source.paths or source.max_bytes:
        raise ConfigError(f"the source {NAME!r} stands for texts: give it no paths or max_bytes")
    return source


def _count(texts: Any, source: Source, spec: CountSpec, root: Leased) -> CountedSource:
    """No count file serves a later run, so each run has a folder of its own."""
    pretokenizer, path = pretokenizer_of(spec), f"counts/{NAME}-{os.urandom(8).hex()}"
    settings, workers = stored_settings(source, spec, pretokenizer), spec.workers or usable_cpus()
    folder = Store(root).begin(SourceRecord(NAME, settings, []), root / path)
    reading = spec.for_source(source)
    counting = TextCounting(pretokenizer, reading, allowance_of(spec), folder, workers)
    try:
        if is_ray_dataset(texts):
            counted = sum(map_blocks(texts, counting.count_block), Counted())
        else:
            counted = counting.count_here(texts, min(workers, usable_cpus(), _MOST_THREADS))
        check_totals(NAME, totals := counted.totals)
    except BaseException:
        with contextlib.suppress(StorageError), waiting_out_outages(False):
            for file in folder.children():
                file.delete()
        raise
    fingerprint = versioned.fingerprint(settings, counted.digest, totals.bytes, totals.documents)
    return CountedSource(NAME, fingerprint, [], settings, totals, path, counted.files)
