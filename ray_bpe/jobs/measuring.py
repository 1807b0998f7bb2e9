"""This module has the workers encode a corpus with some tokenizers, for `eval` and `prune`."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ray_bpe.corpus.files import File
from ray_bpe.corpus.splits import Segment, Split, default_split_size, make_splits, segments_of
from ray_bpe.corpus.totals import check_totals
from ray_bpe.errors import ConfigError
from ray_bpe.evaluation.interface import AnyTokenizer
from ray_bpe.evaluation.usage import Usage
from ray_bpe.evaluation.worker import EvaluationWorker
from ray_bpe.jobs import kernel_plans
from ray_bpe.jobs.session import announce, inputs_of, running
from ray_bpe.logs import plural, size_text
from ray_bpe.runtime.progress import Progress
from ray_bpe.settings.config import Config
from ray_bpe.settings.inputs import ReadOptions, Source
from ray_bpe.storage.credentials import redact

log = logging.getLogger(__name__)


class ListedSource(NamedTuple):
    files: list[File]
    reading: ReadOptions

    def splits(self, size: int | None) -> list[Split]:
        size = size or default_split_size(self.files)
        return make_splits(segments_of(self.files, self.reading, size), self.reading, size)

    def whole(self) -> Split:
        return Split(tuple(Segment(file, 0, file.size) for file in self.files), self.reading)


class _Task(NamedTuple):
    tokenizer: int
    source: str
    split: int


def list_sources(config: Config, own_files: str | None = None) -> dict[str, ListedSource]:
    """List each source's files, but for those whose URLs match the expression `own_files`."""
    kernel_plans.prepare_to_evaluate()
    inputs = inputs_of(config)
    listed = [(source, inputs.files_of(source, own_files)) for source in _sources(config)]
    inputs.check_fields_apply(listed)
    return {source.name: ListedSource(files, inputs.reading_of(source)) for source, files in listed}


class Measurement:
    """In a measurement, every tokenizer encodes every split of every source."""

    def __init__(
        self,
        config: Config,
        sources: Mapping[str, ListedSource],
        tokenizers: Sequence[AnyTokenizer],
    ) -> None:
        self._config, self.sources, self.tokenizers = config, sources, tokenizers
        self.vocabularies = [tokenizer.vocabulary() for tokenizer in tokenizers]
        # All share these, or one would be charged for text that another never sees.
        specials = (special for vocabulary in self.vocabularies for special in vocabulary.specials)
        self.separators = sorted({*specials, *(config.special_tokens or ())})

    def usages(self) -> list[dict[str, Usage]]:
        """For each tokenizer and source, count every token's uses and documents."""
        announce(self._config)
        files = [file for source in self.sources.values() for file in source.files]
        kernel_plans.prepare_to_read(files)
        for model in filter(None, (vocabulary.model for vocabulary in self.vocabularies)):
            kernel_plans.prepare_to_scan(model.recipe)
        log.info(
            "Reading %s, %s, with %s.",
            plural(len(files), "file"),
            size_text(sum(file.size for file in files)),
            plural(len(self.tokenizers), "tokenizer"),
        )
        size = self._config.split_size
        usages = self._measure({name: source.splits(size) for name, source in self.sources.items()})
        for name, usage in usages[0].items():
            check_totals(name, usage.totals)
        return usages

    def _measure(self, splits: Mapping[str, list[Split]]) -> list[dict[str, Usage]]:
        usages = [{name: Usage.empty(len(v.tokens)) for name in splits} for v in self.vocabularies]
        # The tasks go in order of tokenizer, so that a worker seldom starts a new cache.
        tasks = {
            _Task(tokenizer, name, index): split
            for tokenizer in range(len(self.tokenizers))
            for name in splits
            for index, split in enumerate(splits[name])
        }
        # Usages add up only in the corpus's order, so one that arrives early waits.
        due, early = deque(tasks), dict[_Task, Usage]()
        progress, bytes_done = Progress(), 0

        def done(_: object, task: _Task, usage: Usage) -> None:
            nonlocal bytes_done
            bytes_done += tasks[task].stored_bytes
            progress.update(bytes_done)
            early[task] = usage
            while due and due[0] in early:
                task = due.popleft()
                usages[task.tokenizer][task.source] += early.pop(task)

        make = partial(EvaluationWorker, self.tokenizers, self.separators)
        with running(self._config, progress, make, len(tasks)) as pool:
            progress.begin("evaluating", sum(split.stored_bytes for split in tasks.values()))
            pool.run(
                tasks,
                lambda w, task: w.call(EvaluationWorker.measure, task.tokenizer, tasks[task]),
                done,
            )
        return usages


def _sources(config: Config) -> Sequence[Source]:
    """Each plain input is a source, named by its path."""
    sources = config.sources or [Source(name=redact(url), paths=(url,)) for url in config.inputs]
    if not sources:
        raise ConfigError("there is no input: pass --input, or set sources in the config file")
    names = [source.name for source in sources]
    for source in sources:
        if names.count(source.name) > 1:
            raise ConfigError(f"the input {source.name!r} is given twice: remove one")
        if not source.paths:
            raise ConfigError(f"the source {source.name!r} has no paths: add them, or pass --input")
        if source.max_bytes:
            raise ConfigError(
                f"the source {source.name!r} has max_bytes, but this command reads whole "
                "files: remove it, or pass smaller files with --input"
            )
    return sources
