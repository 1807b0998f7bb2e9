"""The work of `eval` and `prune`: each tokenizer encodes every split of every source."""

import pickle
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ray_bpe.corpus.sample import take_sample
from ray_bpe.corpus.sources import Listed, list_whole_sources
from ray_bpe.corpus.splits import Split, default_split_size, make_splits, segments_of
from ray_bpe.corpus.totals import Totals, check_totals
from ray_bpe.errors import ConfigError
from ray_bpe.evaluation.lines import LineCounter, Lines
from ray_bpe.evaluation.usage import AnyTokenizer, OwnTokenizer, SparseUsage, Usage
from ray_bpe.evaluation.worker import EvaluationWorker, Task
from ray_bpe.jobs.estimate import Costs, Estimate, encoding_costs, encoding_memory, estimate_of
from ray_bpe.jobs.lifecycle import BaseJob, S
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.base import R
from ray_bpe.runtime.memory import release_unused_memory
from ray_bpe.runtime.pool import Demand
from ray_bpe.runtime.tasks import run_tasks
from ray_bpe.settings.fields import check_distinct
from ray_bpe.settings.inputs import Source
from ray_bpe.storage.credentials import redact
from ray_bpe.storage.spill_store import InMemory, OnDisk, SpillStore

_FRACTION_FOR_USAGES = 1 / 4  # of what the driver would give to a coordinator


class KeptUsages(Mapping[str, Usage]):
    """One tokenizer's, by source. Each is loaded anew, since there may be any number."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.kept = vocab_size, dict[str, InMemory | OnDisk]()
        self.lines: Lines | None = None  # of all the sources
        self._so_far: Usage | None = None
        self._counter: LineCounter | None = None

    def add(self, later: SparseUsage) -> None:
        self._so_far = self._so_far or Usage.empty(self.vocab_size)
        self._so_far += later.dense(self.vocab_size)
        if lines := later.usage.lines:
            if not self._counter:
                self._counter = LineCounter(self.vocab_size, lines.most)
                self._counter.end_line()  # nothing comes before the corpus
            self._counter.add(lines)

    def end_source(self, source: str, store: SpillStore) -> Totals:
        usage, self._so_far = self._so_far or Usage.empty(self.vocab_size), None
        self.kept[source] = _kept(usage.sparse(), store)
        return usage.totals

    def end_corpus(self) -> None:
        if self._counter:
            self._counter.end_line()
            self.lines, self._counter = self._counter.lines(), None

    def __getitem__(self, source: str) -> Usage:
        return _loaded(self.kept[source]).dense(self.vocab_size)

    def __iter__(self) -> Iterator[str]:
        return iter(self.kept)

    def __len__(self) -> int:
        return len(self.kept)


def _kept(usage: SparseUsage, store: SpillStore) -> InMemory | OnDisk:
    return store.keep([np.frombuffer(pickle.dumps(usage), np.uint8)])


def _loaded(kept: InMemory | OnDisk) -> SparseUsage:
    usage: SparseUsage = pickle.loads(kept.load()[0].data)
    return usage


Usages = Sequence[KeptUsages]  # by tokenizer, and then by source


class Measuring(BaseJob[S, Usages, R]):
    min_lines = 0  # each token's distinct lines are counted up to so many

    def plan_sources(self, own_urls: str | None, sources: Sequence[Source] = ()) -> None:
        """By default they are the spec's, and each plain input is one, named by its path."""
        plain = [Source(name=redact(url), paths=(url,)) for url in self.spec.inputs]
        check_distinct("the input", (source.name for source in plain))
        if not (plain or self.spec.sources):
            raise ConfigError("there is no input: pass --input, or set sources in the config file")
        listed = list_whole_sources(self.spec, sources or self.spec.sources or plain, own_urls)
        self.sources: dict[str, Listed] = {each.source.name: each for each in listed}

    def plan_tokenizers(self, tokenizers: Sequence[AnyTokenizer]) -> None:
        self.tokenizers = tokenizers
        self.vocabularies = [tokenizer.vocabulary() for tokenizer in tokenizers]
        # All share these, or one would be charged for text that another never sees.
        specials = (special for vocabulary in self.vocabularies for special in vocabulary.specials)
        given = *(self.spec.special_tokens or ()), *self.spec.ids_of_specials
        self.separators = sorted({*specials, *given})
        for model in filter(None, (vocabulary.model for vocabulary in self.vocabularies)):
            Pretokenizer(model.recipe, ())  # so that its tables and kernels are made once, here

    def estimate(self) -> Estimate:
        """The tokens are those of the first tokenizer."""
        sources, cuts = list(self.sources.values()), Pretokenizer(Recipe(steps_of("gpt2")), ())
        sample = take_sample(sources, cuts, self.allowance.record_limit)

        def costs_of(tokenizer: AnyTokenizer) -> tuple[float, float]:
            model = tokenizer.vocabulary().model  # a `MergeTree` gives more than the tokens
            plain = OwnTokenizer(model) if model else tokenizer
            encode = plain.start(self.allowance.cache_bytes()).encode
            return encoding_costs(sample, lambda texts: len(encode(texts).ids))

        tokens, seconds = zip(*map(costs_of, self.tokenizers), strict=True)

        def costs_with(workers: int) -> Costs:
            return Costs(sum(seconds), sum(seconds) / workers, encoding_memory(sample, workers))

        passes, tasks = len(seconds), len(seconds) * len(self._splits())
        return estimate_of(self.spec, sources, sample, tasks, costs_with, passes, tokens=tokens[0])

    def work(self) -> Usages:
        """Count every token's uses, documents and lines."""
        release_unused_memory(tokens := sum(len(each.tokens) for each in self.vocabularies))
        splits = self._splits()
        # The tasks go in order of tokenizer, so that a worker seldom starts a new cache.
        numbers = range(len(self.tokenizers))
        tasks = [Task(s, i, name, self.min_lines) for i in numbers for name, s in splits]
        usages = [KeptUsages(len(vocabulary.tokens)) for vocabulary in self.vocabularies]
        memory = int(self.allowance.coordinator_bytes() * _FRACTION_FOR_USAGES)
        store = SpillStore(memory, self.allowance.scratch)
        # Usages add up only in the corpus's order, so one that arrives early waits.
        due, early = deque(tasks), dict[Task, InMemory | OnDisk]()
        self.totals: dict[str, Totals] = {}  # by source
        make = partial(EvaluationWorker, self.tokenizers, self.separators, self.allowance)
        with self.workers(make, Demand.of(tasks)) as pool:
            self.progress.begin("evaluating", sum(task.stored_bytes for task in tasks))
            for reply in run_tasks(pool, EvaluationWorker.measure, tasks, self.progress):
                early[reply.task] = _kept(reply.result, store)
                while due and due[0] in early:
                    task = due.popleft()
                    kept = usages[task.tokenizer]
                    kept.add(_loaded(early.pop(task)))
                    is_last = not due or due[0].tokenizer != task.tokenizer
                    if is_last or due[0].source != task.source:
                        self.totals.setdefault(task.source, kept.end_source(task.source, store))
                    if is_last:
                        kept.end_corpus()
        for name, totals in self.totals.items():
            check_totals(name, totals)
        release_unused_memory(tokens)
        return usages

    def _splits(self) -> list[tuple[str, Split]]:
        splits = []
        for name, (_, files, reading) in self.sources.items():
            size = self.spec.split_size or default_split_size(files)
            segments = segments_of(files, reading, size)
            splits += [(name, split) for split in make_splits(segments, reading, size)]
        return splits
