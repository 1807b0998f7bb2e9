"""This module is the second stage of a run with superwords, which counts and merges sentences."""

import gc
from dataclasses import replace
from typing import Any

import msgspec

from ray_bpe.bpe.supervisor import Layout
from ray_bpe.bpe.superwords import SentenceShard
from ray_bpe.counts.store import Store, read_source
from ray_bpe.errors import ConfigError
from ray_bpe.jobs.stage import Stage
from ray_bpe.limits import usable_cpus
from ray_bpe.runtime.memory import Allowance
from ray_bpe.storage import versioned
from ray_bpe.tokenizer.model import Model

# Sentences would fill any memory, and streaming them from disk costs little. So by default the
# workers together get only this fraction of the corpus's size, which is mostly for their tables.
_MEMORY_A_CORPUS_BYTE = 0.35
_LEAST_DEFAULT_MEMORY = 320 << 20
_SUMMED_FACTS = ("workers_lost", "splits_counted", "rounds", "round_details")


def store_of_sentences(store: Store) -> Store:
    """They lie apart, since they are counts of the same sources under another recipe."""
    return Store(store.root / "superwords")


class SuperwordStage(Stage):
    layout = Layout(shard=SentenceShard)

    def __init__(self, first: Stage, own_files: str) -> None:
        _check_rereadable(first)
        goal = first.goal.for_superwords(first.goal.base)
        sources = tuple(source for source in goal.config.sources if source.weight != 0)
        goal = replace(
            goal, config=msgspec.structs.replace(goal.config, sources=sources, counts=())
        )
        super().__init__(goal, first.store and store_of_sentences(first.store), own_files)
        _check_unchanged(first, self)
        settings = first.goal.ordinary_size, goal.max_words
        self.fingerprint = versioned.fingerprint(first.fingerprint, self.fingerprint, settings)
        self._earlier: dict[str, Any] = {}

    def follow(self, model: Model, earlier_facts: dict[str, Any]) -> None:
        """Start from the first stage's model. There are no facts if that had nothing to learn."""
        self.goal, self._earlier = self.goal.for_superwords(model), earlier_facts
        gc.collect()  # the first stage's workers may be threads of this process

    def facts(self, model: Model) -> dict[str, Any]:
        own = super().facts(model)
        summed = {key: self._earlier[key] + own[key] for key in _SUMMED_FACTS if self._earlier}
        return own | summed | {"superword_merges": len(model.merges) - len(self.goal.base.merges)}

    def _allowance(self) -> Allowance:
        usual = super()._allowance()
        if usual.memory:
            return usual
        stored_bytes = sum(file.size for corpus in self.corpora for file in corpus.files)
        workers = self._earlier.get("workers") or self.goal.config.workers or usable_cpus()
        memory = self._earlier.get("bytes", stored_bytes) * _MEMORY_A_CORPUS_BYTE / workers
        return _ModestAllowance(usual, max(int(memory), _LEAST_DEFAULT_MEMORY))


class _ModestAllowance(Allowance):
    """A lower default. Unlike a limit that the user has set, it refuses no long record."""

    _most: int

    def __new__(cls, usual: Allowance, most: int) -> "_ModestAllowance":
        modest = super().__new__(cls, *usual)
        modest._most = most
        return modest

    def __getnewargs__(self) -> tuple[Allowance, int]:
        return Allowance(*self), self._most

    def bytes_here(self) -> int:
        return min(super().bytes_here(), self._most)

    def coordinator_bytes(self) -> int:
        return min(super().coordinator_bytes(), self._most)


def _check_rereadable(first: Stage) -> None:
    """Stored counts serve the first stage only beside the paths of the files that they count."""
    readable = {source.name for source in first.goal.config.all_sources() if source.paths}
    readable -= {corpus.record.name for corpus in first.corpora}
    for counted, _, _ in first.stored:
        if counted.name not in readable:
            raise ConfigError(
                f"superwords_after reads the corpus again, and {counted.name!r} has only stored "
                "counts: give the paths that were counted too, or drop --counts"
            )
        readable.remove(counted.name)


def _check_unchanged(first: Stage, second: Stage) -> None:
    """Both stages must learn from the same version of the corpus."""
    now = {corpus.record.name: corpus.record.files for corpus in second.corpora}
    for counted, folder, _ in first.stored:
        if folder and (old := read_source(folder)) and old.files != now.get(counted.name):
            raise ConfigError(
                f"the files of {counted.name!r} have changed since they were counted, and "
                "superwords_after reads them again: count again, or drop --counts"
            )
