"""This module runs `ray-bpe train`: it plans, counts, merges and publishes."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from ray_bpe.counts.store import Store
from ray_bpe.errors import ConfigError
from ray_bpe.formats import native
from ray_bpe.formats.reading import read_model
from ray_bpe.jobs import kernel_plans, run_record
from ray_bpe.jobs.goal import Goal
from ray_bpe.jobs.learning import finished, learn
from ray_bpe.jobs.parity import ParityStage
from ray_bpe.jobs.publishing import Result, check_writable, holds_result, own_files, publish
from ray_bpe.jobs.session import announce
from ray_bpe.jobs.stage import Stage
from ray_bpe.jobs.status import default_checkpoint
from ray_bpe.jobs.superwords import SuperwordStage, store_of_sentences
from ray_bpe.logs import plural
from ray_bpe.runtime.pool import patiently
from ray_bpe.runtime.progress import Progress
from ray_bpe.settings.config import Config
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model

log = logging.getLogger(__name__)


def run_training(config: Config) -> Model:
    """Return the model of the largest size."""
    config.require("vocab_size")
    announce(config)
    kernel_plans.prepare_to_train(config)
    output, checkpoint = destinations(config)
    with Progress().reporting_to(checkpoint) as progress:
        return _Run(config, output, checkpoint, progress).finish()


class _Run:
    """The constructor plans, and checks all that can be checked before a worker starts."""

    def __init__(
        self,
        config: Config,
        output: Location | None,
        checkpoint: Location | None,
        progress: Progress,
    ) -> None:
        self._config, self._progress = config, progress
        self._goal = Goal.of(config)
        self._store = Store(checkpoint) if checkpoint else None
        self._sizes = sorted(set(self._goal.sizes))
        self._folders = {
            size: output / str(size) if len(self._sizes) > 1 else output
            for size in self._sizes
            if output
        }
        if output and len(self._sizes) > 1 and (output / native.FILE_NAME).exists():
            log.warning("%s itself holds an earlier tokenizer, which stays as it is.", output)
        own = [own_files(output, self._goal)] if output else []
        if self._store:
            own += [self._store.own_files, store_of_sentences(self._store).own_files]
        no_inputs, kind = "|".join(own), ParityStage if config.parity else Stage
        self._first = kind(self._goal, self._store, no_inputs)
        self._second = SuperwordStage(self._first, no_inputs) if config.superwords_after else None

    def finish(self) -> Model:
        config, largest = self._config, self._sizes[-1]
        sizes = [size for size in self._sizes if config.overwrite or not self._is_done(size)]
        models: dict[int, Model] = {}
        if sizes:
            for folder in self._folders.values():
                check_writable(folder)
            if self._store:
                check_writable(self._store.root)
                self._progress.publish()
            self._goal.announce()
            models = dict(self._train(sizes))
        return models.get(largest) or read_model(self._folders[largest])

    def _is_done(self, size: int) -> bool:
        folder = self._folders.get(size)
        try:
            if folder is None or not holds_result(folder, self._goal, self._fingerprint_of(size)):
                return False
        except ConfigError:
            if self._store:
                for corpus in self._first.corpora:
                    self._store.earlier_records(corpus.record)  # names the inputs that changed
            raise
        log.info("%s already holds the result of these inputs and settings.", folder)
        return True

    def _fingerprint_of(self, size: int) -> str:
        goal = self._goal
        stage = self._second if self._second and size > goal.ordinary_size else self._first
        return versioned.fingerprint(
            stage.fingerprint, size, goal.fallback_ratio, *goal.finish_fingerprint
        )

    def _train(self, sizes: list[int]) -> Iterator[tuple[int, Model]]:
        goal, first, second = self._goal, self._first, self._second
        early = {size for size in sizes if size <= goal.ordinary_size}
        late = [size for size in sizes if size not in early]
        if late and goal.ordinary_size > goal.least_size:
            early.add(goal.ordinary_size)
        learned, first_facts = goal.base, {}
        if early:
            with first.running(self._progress) as rounds:
                for size, learned in learn(goal, rounds, sorted(early), self._progress):
                    if size in sizes:
                        yield size, self._publish(first, learned, size)
                first_facts = first.facts(learned)
            del rounds  # it refers to the workers
        if second and late:
            second.follow(learned, first_facts)
            with second.running(self._progress) as rounds:
                for size, learned in learn(second.goal, rounds, late, self._progress):
                    yield size, self._publish(second, learned, size)

    def _publish(self, stage: Stage, learned: Model, size: int) -> Model:
        model = finished(stage.goal, learned, size)
        self._progress.begin("publishing")
        if folder := self._folders.get(size):
            run_facts = partial(self._facts, stage, learned)
            result = Result(self._goal, model, self._fingerprint_of(size), run_facts)
            patiently(partial(publish, folder, result, self._config.overwrite))
            log.info("Wrote %s to %s.", plural(len(model.tokens), "token"), folder)
        return model

    def _facts(self, stage: Stage, learned: Model) -> dict[str, Any]:
        self._progress.close()
        of_stage = stage.facts(learned)
        details = of_stage.pop("round_details")
        return {
            "run": self._progress.run_id,
            **of_stage,
            "seconds": self._progress.seconds,
            "settings": run_record.public_settings(self._config),
            "versions": run_record.versions(),
            "round_details": details,
        }


def destinations(config: Config) -> tuple[Location | None, Location | None]:
    options = config.output_storage_options
    output = Location.of(config.output, options) if config.output else None
    if config.checkpoint:
        checkpoint = Location.of(config.checkpoint, options)
        if output and f"{checkpoint}/".startswith(f"{str(output).rstrip('/')}/"):
            raise ConfigError(
                "the checkpoint holds strings of the corpus, so it must not be inside the "
                "tokenizer's folder: choose another --checkpoint"
            )
        return output, checkpoint
    if output is None or config.no_checkpoint:
        return output, None
    if not output.is_local and "/" not in output.path.rstrip("/"):
        raise ConfigError(
            f"the checkpoint goes beside the output, and {output} is a whole bucket: write to a "
            "folder in it, or pass --checkpoint"
        )
    return output, default_checkpoint(output)
