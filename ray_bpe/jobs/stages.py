"""A stage of training: one count of the corpus, and the rounds that run on it.

An ordinary run has one. Parity and superwords override the steps in which they differ, and import
their kernels only when they are used.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ray_bpe.bpe.rounds import Rounds
from ray_bpe.bpe.supervisor import Layout
from ray_bpe.counts import mix
from ray_bpe.counts.sources import find_sources
from ray_bpe.counts.store import Store
from ray_bpe.errors import ConfigError
from ray_bpe.jobs.goal import Goal
from ray_bpe.limits import usable_cpus
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.inputs import Source
from ray_bpe.settings.specs import CountSpec
from ray_bpe.storage.location import Location
from ray_bpe.storage.versioned import fingerprint
from ray_bpe.tokenizer.model import Model

Record = dict[str, Any]  # for `run.json`

# Sentences would fill any memory, and streaming them from disk costs little. So by default the
# workers together get only this fraction of the corpus's size, which is mostly for their tables.
_MEMORY_A_CORPUS_BYTE = 0.35
_LEAST_DEFAULT_MEMORY = 320 << 20
_SUMMED_KEYS = ("workers_lost", "splits_counted", "rounds", "round_details")


class Stage:
    """The constructor lists and checks the inputs."""

    layout = Layout()

    def __init__(
        self, goal: Goal, counts: Sequence[Location], store: Store | None, own_urls: str
    ) -> None:
        self.goal, self.store, spec = goal, store, goal.spec
        self.corpora, self.stored = find_sources(spec, counts, goal.pretokenizer, store, own_urls)
        inputs = [(corpus.record.name, corpus.record.fingerprint) for corpus in self.corpora]
        inputs += [(source.counted.name, source.counted.fingerprint) for source in self.stored]
        self.names = [name for name, _ in inputs]  # of the sources in the mix
        mix.check_shares(spec.sources, self.names, spec.temperature)
        weighting = mix.weighting(spec.sources, spec.temperature)
        self.fingerprint = fingerprint(goal.fingerprint, sorted(inputs), weighting)

    def limited(self, allowance: Allowance) -> Allowance:
        return allowance

    def completed(self, record: Record, model: Model, rounds: Rounds) -> Record:
        return record


class ParityStage(Stage):
    """Each source is a language.

    A parallel text is counted like one more source. So it may have any format and location, and it
    is checkpointed and sharded with the rest.
    """

    def __init__(
        self, goal: Goal, counts: Sequence[Location], store: Store | None, own_urls: str
    ) -> None:
        from ray_bpe.bpe.parity import ParityCoordinator, TextShard
        from ray_bpe.bpe.parity_window import Balance

        if not (spec := goal.spec).sources:
            raise ConfigError(
                "with parity each source is a language: list sources in a config file"
            )
        super().__init__(goal, counts, store, own_urls)
        languages = [source for source in spec.sources if source.weight != 0]
        if strangers := set(self.names).difference(source.name for source in languages):
            raise ConfigError(
                f"with parity each source is a language, and the stored counts of "
                f"{min(strangers)!r} are none: list that source, with weight 0 to leave it out"
            )
        self.names = [source.name for source in languages]
        ratios = tuple(source.parity_ratio for source in languages if source.parity_ratio)
        self._balance = Balance(len(languages), ratios, spec.parity_after, spec.window_steps)
        # No source's own name holds a "+". These are seldom stored like the corpus.
        texts = tuple(
            Source(name=f"{s.name}+parity", paths=(s.parity_text,))
            for s in languages
            if s.parity_text
        )
        counting = spec.as_group(CountSpec)
        plain = replace(counting, sources=texts, format=None, text_field="text", where=())
        parallel = find_sources(plain, (), goal.pretokenizer, store, own_urls)[0] if texts else []
        self.corpora += parallel
        versions = [corpus.record.fingerprint for corpus in parallel]
        self.fingerprint = fingerprint(self.fingerprint, self.names, self._balance, versions)
        apart = [*self.names, *(source.name for source in texts)]
        self.layout = Layout(TextShard, partial(ParityCoordinator, self._balance), apart)

    def completed(self, record: Record, model: Model, rounds: Rounds) -> Record:
        from ray_bpe.bpe.parity import merges_by_language

        picks = merges_by_language(rounds.turns(), len(model.merges), self._balance)
        return record | {"parity_merges": dict(zip(self.names, picks, strict=True))}


class SuperwordStage(Stage):
    """The second stage of superwords, which counts and merges sentences."""

    def __init__(self, first: Stage, own_urls: str) -> None:
        from ray_bpe.bpe.superwords import SentenceShard

        _check_rereadable(first)
        sources = tuple(source for source in first.goal.spec.sources if source.weight != 0)
        goal = first.goal.for_superwords(first.goal.base)
        goal = replace(goal, spec=replace(goal.spec, sources=sources))
        # They lie apart, since they are counts of the same sources under another recipe.
        super().__init__(goal, (), first.store and Store(first.store.root / "superwords"), own_urls)
        settings = first.goal.ordinary_size, goal.max_words
        self.fingerprint = fingerprint(first.fingerprint, self.fingerprint, settings)
        self.layout = Layout(SentenceShard)

    def follow(self, model: Model, record: Record) -> None:
        """Start from the first stage's model. There is no record if that had nothing to learn."""
        self.goal, self._earlier = self.goal.for_superwords(model), record

    def limited(self, allowance: Allowance) -> Allowance:
        stored_bytes = sum(file.size for corpus in self.corpora for file in corpus.files)
        workers = self._earlier.get("workers") or self.goal.spec.workers or usable_cpus()
        memory = self._earlier.get("bytes", stored_bytes) * _MEMORY_A_CORPUS_BYTE / workers
        return allowance._replace(ceiling=max(int(memory), _LEAST_DEFAULT_MEMORY))

    def completed(self, record: Record, model: Model, rounds: Rounds) -> Record:
        summed = {key: self._earlier[key] + record[key] for key in _SUMMED_KEYS if self._earlier}
        merges = len(model.merges) - len(self.goal.base.merges)
        return record | summed | {"superword_merges": merges}

    def delete_sentences(self) -> None:
        """Their counts hold most of the corpus verbatim."""
        if self.store:
            self.store.delete_counts()


def _check_rereadable(first: Stage) -> None:
    """Stored counts serve the first stage only beside the paths of the files that they count."""
    readable = {source.name for source in first.goal.spec.all_sources() if source.paths}
    readable -= {corpus.record.name for corpus in first.corpora}
    for counted, _, _ in first.stored:
        if counted.name not in readable:
            raise ConfigError(
                f"superwords_after reads the corpus again, and {counted.name!r} has only stored "
                "counts: give the paths that were counted too, or drop --counts"
            )
        readable.remove(counted.name)
