"""`ray-bpe train`: from the bytes of a corpus to the merges of a tokenizer.

files ─▶ splits ─▶ pretokens ─▶ count files ─▶ shards ─▶ rounds ─▶ merges ─▶ tokenizer
└─── plan ────┘    └──────── count ───────┘    └─────── learn ──────────┘    └ commit ┘

`BaseJob.run` calls `plan`, `work` and `commit` in turn. `_run_stage` is the heart of it.
"""

import gc
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from ray_bpe.bpe.core.bounds import CoordinatorBounds
from ray_bpe.bpe.core.learner import Learner
from ray_bpe.bpe.piece_learner import PieceLearner
from ray_bpe.bpe.rounds import Rounds
from ray_bpe.bpe.shard_server import ShardServer
from ray_bpe.bpe.supervisor import ShardSupervisor
from ray_bpe.counts.counting import Counting
from ray_bpe.counts.loaded_counts import LoadedCounts
from ray_bpe.counts.mix import Mix
from ray_bpe.counts.sources import demand_of
from ray_bpe.counts.store import Store
from ray_bpe.formats.export import warn_of_left_out
from ray_bpe.formats.folder import TokenizerFolder
from ray_bpe.formats.reading import locate, read_model
from ray_bpe.jobs.estimate import Estimate
from ray_bpe.jobs.estimate_words import estimate_words
from ray_bpe.jobs.goal import Goal
from ray_bpe.jobs.lifecycle import BaseJob
from ray_bpe.jobs.stages import ParityStage, Stage, SuperwordStage
from ray_bpe.jobs.status import checkpoint_of
from ray_bpe.logs import log, plural
from ray_bpe.settings.specs import TrainSpec
from ray_bpe.storage import own_files
from ray_bpe.storage.commit import Output, check_writable
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model


class Learned(NamedTuple):
    model: Model  # its bytes and merges, without the tokens that follow them
    goal: Goal
    record: dict[str, Any]  # for `run.json`


class Train(BaseJob[TrainSpec, dict[int, Learned], Model]):
    def status_folder(self) -> Location | None:
        return checkpoint_of(self.spec)

    def stored_counts(self) -> list[Location]:
        return list(map(self.to_read, self.spec.counts))

    def plan(self) -> Sequence[Output]:
        """Decide what to learn, list each source's files, and find the sizes that are not done."""
        spec, checkpoint = self.spec, checkpoint_of(self.spec)
        self._goal = goal = Goal.of(spec)
        output, sizes = spec.output and self.to_write(spec.output), sorted({*goal.sizes})
        places = {s: output / str(s) if len(sizes) > 1 else output for s in sizes if output}
        own = [own_files.TOKENIZER.below(place) for place in places.values()]
        store = Store(checkpoint) if checkpoint else None
        if checkpoint:
            own.append(own_files.CHECKPOINT.below(checkpoint))
        if output and len(sizes) > 1 and (output / "model.json").exists():
            log.warning("%s itself holds an earlier tokenizer, which stays as it is.", output)

        # A stage is one count of the corpus, and the rounds on it. Only superwords need a second.
        kind, own_urls = ParityStage if spec.parity else Stage, "|".join(own)
        self._first = kind(goal, self.stored_counts(), store, own_urls)
        self._second = SuperwordStage(self._first, own_urls) if spec.superwords_after else None

        template = self.to_read(spec.chat_template) if spec.chat_template else None
        self._folders = {
            size: TokenizerFolder(place, spec.overwrite, self._fingerprint(size), template)
            for size, place in places.items()
        }
        for folder in self._folders.values() if (old := spec.from_tokenizer or spec.like) else ():
            folder.refuse_source(locate(self.to_read(old), None).file)
        done = [size for size, folder in self._folders.items() if folder.is_done()]
        for size in done:
            log.info("%s already holds the result of these inputs and settings.", places[size])
        self._sizes = [size for size in sizes if size not in done]
        if self._sizes and checkpoint:
            check_writable(checkpoint)
        return [folder for size, folder in self._folders.items() if size not in done]

    def estimate(self) -> Estimate:
        stages = [(s.corpora, s.goal.pretokenizer) for s in (self._first, self._second) if s]
        sizes, saves = self._goal.sizes, self._first.store is not None
        estimate = estimate_words(self.spec, stages, self._first.stored, sizes, saves)
        estimate.not_written = self._goal.forecast()
        return estimate

    def work(self) -> dict[int, Learned]:
        """Without superwords, every size is early: one that the first stage reaches."""
        goal, sizes = self._goal, self._sizes
        early = {size for size in sizes if size <= goal.ordinary_size}
        late = [size for size in sizes if size not in early]
        if late and goal.ordinary_size > goal.least_size:
            early.add(goal.ordinary_size)
        if sizes:
            goal.announce()
        learned = dict(self._run_stage(self._first, sorted(early))) if early else {}
        if self._second and late:
            gc.collect()  # the first stage's workers may be threads of this process
            model, _, record = learned.get(goal.ordinary_size, (goal.base, goal, {}))
            self._second.follow(model, record)
            learned |= self._run_stage(self._second, late)
        return learned

    def _run_stage(self, stage: Stage, sizes: list[int]) -> Iterator[tuple[int, Learned]]:
        spec, goal, allowance = self.spec, stage.goal, stage.limited(self.allowance)
        make = partial(ShardServer, goal.pretokenizer, allowance)  # a `CountWorker` that can merge
        with self.workers(make, demand_of(stage.corpora, stage.stored)) as pool:
            counting = Counting(stage.corpora, stage.store, pool, spec.checkpoint_interval)
            counts = LoadedCounts(counting, stage.stored, pool)  # these, and any of `--counts`
            self.until_the_end.callback(counts.close)
            shards = ShardSupervisor(pool, counts, goal.whole_words, stage.layout)  # idle for now

            # Files are divided into splits. A worker (`CountWorker.count`) reads a split's bytes as
            # documents, cuts those into pretokens and tallies them. It saves its tally as count
            # files, whose rows are in buckets by a hash of the pretoken.
            counting.run(self.progress)

            # Now that the sources' sizes are known, each gets the multiplier of its counts.
            totals = counts.totals()
            mix = Mix(spec.sources, {name: totals[name] for name in stage.names}, spec.temperature)
            counts.multipliers = dict.fromkeys(totals, 1) | mix.multipliers

            # When a round is first asked for, each worker (`ShardServer.load`) sums a hash range of
            # all count files: its shard of words. In a round (`Coordinator.round`), shards report
            # their most frequent pairs, and send the fragments of words that hold those. The
            # coordinator merges within them as the textbook does. Each round's merges are stored.
            bounds = CoordinatorBounds.within(allowance.coordinator_bytes())
            checkpoint = stage.store.root if stage.store else None
            rounds = Rounds(shards, bounds, checkpoint, stage.fingerprint, self.progress)
            for size, model in self._learn(goal, rounds, sizes):
                record = {
                    "engine": pool.engine.name,
                    "workers": pool.most_ready,
                    "shards": shards.shards,
                    "workers_lost": pool.lost,
                    "splits_counted": counting.scheduler.splits_counted,
                    **mix.record(),
                    "rounds": len(rounds.stats),
                    "round_details": rounds.stats.copy(),
                }
                yield size, Learned(model, goal, stage.completed(record, model, rounds))

    def _learn(self, goal: Goal, rounds: Rounds, sizes: list[int]) -> Iterator[tuple[int, Model]]:
        """A `Learner` asks for rounds, and gives each merge its token and id, up to each size.

        A smaller vocabulary is the start of a larger one, except with byte fallback.
        """
        cutoff, ratio = max(self.spec.min_frequency, 1), goal.fallback_ratio
        learner: Learner | None = None
        for size in sizes:
            target = size - goal.start.last_ids
            done = len(learner.tokens if learner and ratio is None else goal.base.tokens)
            self.progress.begin("merging", target, done)
            if learner is None or ratio is not None:
                characters = rounds.characters if goal.base.unit == "unicode" else {}
                given = goal.base, rounds.next_merges, goal.rules, characters
                if goal.base.recipe.sentencepiece:
                    learner = PieceLearner(*given, self.spec.max_token_length)
                else:
                    learner = Learner(*given, self.spec.max_token_length, goal.max_words)
            if ratio is None:
                learner.grow(target, cutoff)
            else:
                learner.grow(learner.primary_size(target, ratio), cutoff)
                learner.finish_with_fallback(target, cutoff)
            self.progress.update(len(learner.tokens))
            yield size, learner.model()

    def commit(self, made: dict[int, Learned]) -> Model:
        """Add the special tokens, write each size in every format, and return the largest."""
        models = {}
        for size in self._sizes:
            learned, goal, record = made[size]
            model = models[size] = goal.finished(learned, size)
            if output := self._folders.get(size):
                files, reasons = goal.render(model)
                output.publish(files, self.run_record() | {"not_written": reasons} | record)
                warn_of_left_out(reasons)
                log.info("Wrote %s to %s.", plural(len(model.tokens), "token"), output.folder)
        if self._second and not self.spec.checkpoint:
            self._second.delete_sentences()
        largest = max(self._goal.sizes)
        return models.get(largest) or read_model(self._folders[largest].folder)

    def summary(self, result: Model) -> dict[str, Any]:
        largest = self._folders[max(self._goal.sizes)]
        return super().summary(result) | largest.summary(len(result.tokens))

    def _fingerprint(self, size: int) -> str:
        is_late = size > self._goal.ordinary_size
        stage = self._second if self._second and is_late else self._first
        return self._goal.result_fingerprint(stage.fingerprint, size)
