"""This module grows the vocabularies that a goal asks for, from the merges that rounds supply."""

import logging
from collections.abc import Iterator

from ray_bpe.bpe.core.learner import Learner
from ray_bpe.bpe.rounds import Rounds
from ray_bpe.jobs.goal import Goal
from ray_bpe.runtime.progress import Progress
from ray_bpe.tokenizer.model import Model

log = logging.getLogger(__name__)


def learn(
    goal: Goal, rounds: Rounds, sizes: list[int], progress: Progress
) -> Iterator[tuple[int, Model]]:
    """Yield the bytes and merges for each size, which `finished` makes into a whole model.

    A smaller one is the start of a larger, except with fallback.
    """
    config = goal.config
    cutoff, ratio = max(config.min_frequency, 1), goal.fallback_ratio
    learner = None
    for size in sizes:
        target = size - goal.start.last_ids
        done = len(learner.tokens if learner and ratio is None else goal.base.tokens)
        progress.begin("merging", target, done)
        if learner is None or ratio is not None:
            characters = rounds.characters if goal.base.unit == "unicode" else {}
            limits = config.max_token_length, goal.max_words
            learner = Learner(goal.base, rounds.next_merges, goal.rules, characters, *limits)
        if ratio is None:
            learner.grow(target, cutoff)
        else:
            learner.grow(learner.primary_size(target, ratio), cutoff)
            learner.finish_with_fallback(target, cutoff)
        progress.update(len(learner.tokens))
        yield size, learner.model()


def finished(goal: Goal, learned: Model, size: int) -> Model:
    model = goal.completed(learned)
    if len(model.tokens) < size:
        _explain_shortfall(goal, len(model.tokens), size)
    return goal.padded(model)


def _explain_shortfall(goal: Goal, reached: int, size: int) -> None:
    config = goal.config
    limits = [f"min_frequency {config.min_frequency}"] if config.min_frequency > 1 else []
    limits += [f"max_token_length {config.max_token_length}"] if config.max_token_length else []
    limits += [f"max_words {goal.max_words}"] if goal.max_words else []
    within = f" within {' and '.join(limits)}" if limits else ""
    log.warning(
        "The vocabulary is smaller than asked for, %d tokens and not %d: the corpus has no "
        "pair left to merge%s.",
        *(reached, size, within),
    )
