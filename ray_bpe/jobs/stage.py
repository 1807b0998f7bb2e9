"""This module defines a stage: one count of the corpus, and the rounds that run on it.

An ordinary run has one stage. Each method overrides the steps in which it differs.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ray_bpe.bpe.core.bounds import CoordinatorBounds
from ray_bpe.bpe.rounds import Rounds, StoredRounds
from ray_bpe.bpe.shard_server import CountingShard
from ray_bpe.bpe.supervisor import Layout, ShardSupervisor
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts import mix
from ray_bpe.counts.counting import Counting
from ray_bpe.counts.loaded_counts import LoadedCounts
from ray_bpe.counts.sources import find_sources
from ray_bpe.counts.store import Store
from ray_bpe.jobs import kernel_plans, mixing, run_record
from ray_bpe.jobs.goal import Goal
from ray_bpe.jobs.session import allowance_of, inputs_of, running, useful_workers
from ray_bpe.runtime.memory import Allowance
from ray_bpe.runtime.pool import Pool
from ray_bpe.runtime.progress import Progress
from ray_bpe.settings.inputs import InputOptions
from ray_bpe.storage import versioned
from ray_bpe.tokenizer.model import Model


class _Work(NamedTuple):
    pool: Pool[CountingShard]
    counting: Counting
    rounds: Rounds


class Stage:
    """The constructor lists and checks the inputs. No worker starts until `running`."""

    layout = Layout()
    make_rounds: Callable[..., Rounds] = Rounds

    def __init__(self, goal: Goal, store: Store | None, own_files: str) -> None:
        self.goal, self.store, config = goal, store, goal.config
        self.corpora, self.stored = find_sources(inputs_of(config), goal.pretokenizer, own_files)
        inputs = [(corpus.record.name, corpus.record.fingerprint) for corpus in self.corpora]
        inputs += [(source.counted.name, source.counted.fingerprint) for source in self.stored]
        self.names = [name for name, _ in inputs]
        mix.check_shares(config.sources, self.names)
        weighting = mixing.weighting(config.options(InputOptions))
        self.fingerprint = versioned.fingerprint(goal.fingerprint, sorted(inputs), weighting)
        self._facts: dict[str, Any] = {}

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[Rounds]:
        """Start workers and count. They hold the shards until the context ends."""
        config, allowance = self.goal.config, self._allowance()
        make = partial(CountingShard, self.goal.pretokenizer, allowance)
        kernel_plans.prepare_to_scan(self.goal.pretokenizer.recipe)
        kernel_plans.prepare_to_read(file for corpus in self.corpora for file in corpus.files)
        with running(config, progress, make, useful_workers(self.corpora, self.stored)) as pool:
            counting = Counting(self.corpora, self.store, pool, config.checkpoint_interval)
            counts = LoadedCounts(counting, self.stored, pool)
            supervisor = ShardSupervisor(pool, counts, self.goal.whole_words, self.layout)
            counting.run(progress)
            counts.multipliers = self._mix(run_record.totals_by_name(counts.sources()))
            bounds = CoordinatorBounds.within(allowance.coordinator_bytes())
            stored = StoredRounds(self.store.root if self.store else None, self.fingerprint)
            rounds = self.make_rounds(supervisor, bounds, stored, progress)
            self._work = _Work(pool, counting, rounds)
            try:
                yield rounds
            finally:
                del self._work  # so that the workers' memory is free for a later stage

    def facts(self, model: Model) -> dict[str, Any]:
        """Return what `run.json` says about the making of a model, while the stage is running."""
        pool, counting, rounds = self._work
        return {
            "engine": pool.engine.name,
            "workers": len(pool.ready),
            "workers_lost": pool.lost,
            "splits_counted": counting.splits_counted,
            **self._facts,
            "rounds": len(rounds.stats),
            "round_details": rounds.stats,
        }

    def _allowance(self) -> Allowance:
        return allowance_of(self.goal.config)

    def _mix(self, totals: Mapping[str, Totals]) -> dict[str, int]:
        multipliers = mixing.multipliers(self.goal.config.options(InputOptions), totals)
        self._facts = run_record.corpus_facts(totals, multipliers)
        return multipliers
