"""This module is the stage of a parity-aware run, in which each source is a language.

A parallel text is counted like one more source. So it may have any format and location, and it is
checkpointed and sharded with the rest.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from ray_bpe.bpe.parity import TextShard
from ray_bpe.bpe.parity_rounds import ParityRounds, ParityServer
from ray_bpe.bpe.parity_window import Balance
from ray_bpe.bpe.supervisor import Layout
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.corpus import Corpus
from ray_bpe.counts.sources import find_sources
from ray_bpe.counts.store import Store
from ray_bpe.errors import ConfigError
from ray_bpe.jobs.goal import Goal
from ray_bpe.jobs.session import inputs_of
from ray_bpe.jobs.stage import Stage
from ray_bpe.settings.inputs import Source
from ray_bpe.settings.vocabulary import MethodOptions
from ray_bpe.storage import versioned
from ray_bpe.tokenizer.model import Model


class ParityStage(Stage):
    def __init__(self, goal: Goal, store: Store | None, own_files: str) -> None:
        config = goal.config
        if not config.sources:
            raise ConfigError(
                "with parity each source is a language: list sources in a config file"
            )
        super().__init__(goal, store, own_files)
        languages = [source for source in config.sources if source.weight != 0]
        self._languages = [source.name for source in languages]
        if strangers := set(self.names).difference(self._languages):
            raise ConfigError(
                f"with parity each source is a language, and the stored counts of "
                f"{min(strangers)!r} are none: list that source, with weight 0 to leave it out"
            )
        ratios = tuple(source.parity_ratio for source in languages if source.parity_ratio)
        window = config.options(MethodOptions).window_steps
        balance = Balance(len(languages), ratios, config.parity_after, window)
        parallel = [] if ratios else _parallel_texts(goal, languages, own_files)
        self.corpora += parallel
        self._parallel = [corpus.record.name for corpus in parallel]
        texts = [corpus.record.fingerprint for corpus in parallel]
        self.fingerprint = versioned.fingerprint(self.fingerprint, self._languages, balance, texts)
        names = [*self._languages, *self._parallel]
        self.layout = Layout(TextShard, partial(ParityServer, balance), names)
        self.make_rounds = partial(ParityRounds, balance)

    def facts(self, model: Model) -> dict[str, Any]:
        rounds = self._work.rounds
        assert isinstance(rounds, ParityRounds)
        picks = zip(self._languages, rounds.merges_by_language(len(model.merges)), strict=True)
        return super().facts(model) | {"parity_merges": dict(picks)}

    def _mix(self, totals: Mapping[str, Totals]) -> dict[str, int]:
        multipliers = super()._mix({name: totals[name] for name in self._languages})
        return multipliers | dict.fromkeys(self._parallel, 1)


def _parallel_texts(goal: Goal, languages: Sequence[Source], own_files: str) -> list[Corpus]:
    """Their file names give their format, since they are seldom stored like the corpus."""
    # No source's own name holds a "+".
    sources = tuple(
        Source(name=f"{language.name}+parity", paths=(language.parity_text,))
        for language in languages
        if language.parity_text
    )
    config = msgspec.structs.replace(
        goal.config.for_counting(), sources=sources, format=None, text_field="text", where=()
    )
    return find_sources(inputs_of(config), goal.pretokenizer, own_files)[0]
