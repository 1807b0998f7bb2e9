"""Parity-aware rounds equal a naive loop, which equals Hugging Face's trainer."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ray_bpe.bpe import parity
from ray_bpe.bpe.core.bounds import CoordinatorBounds
from ray_bpe.bpe.core.history import Rules
from ray_bpe.bpe.core.learner import Learner
from ray_bpe.bpe.parity import TextShard
from ray_bpe.bpe.parity_window import Balance
from ray_bpe.errors import ConfigError
from ray_bpe.formats.vocabulary import spell, unspell
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.base import Group
from ray_bpe.tokenizer.model import Model

import naive


def inventory_of(text):
    return naive.count([text], PRESETS["gpt2"].steps[0])


def random_case(rng, longest=100):
    """Return the languages' texts, their parallel texts, and their ratios."""
    alphabets = [
        [*rng.sample("abcdeé日\t", rng.randint(2, 4)), " "] for _ in range(rng.randint(1, 5))
    ]
    texts, parallel = (
        ["".join(rng.choices(a, k=rng.randint(1, rng.choice([10, longest])))) for a in alphabets]
        for _ in range(2)
    )
    if rng.random() < 0.5:
        return texts, parallel, ()
    return texts, (), tuple(rng.choice([1, 1, 1.5, 0.3, 4]) for _ in texts)


def test_the_naive_loop_equals_hugging_face(rng):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    if not hasattr(trainers, "ParityBpeTrainer"):
        pytest.skip("this version of tokenizers has no ParityBpeTrainer")
    for _ in range(100):
        texts, parallel, ratios = random_case(rng)
        after, window, floor = rng.choice([0, 5]), rng.choice([0, 3, 10]), rng.choice([1, 1, 2])
        inventories = ([*map(inventory_of, some)] for some in (texts, parallel))
        merges, _, gave_way = naive.parity(
            next(inventories), 60, next(inventories), ratios, after, window, floor, spell
        )
        if gave_way:
            continue  # there Hugging Face never returns
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.ParityBpeTrainer(
            num_merges=60,
            variant="window" if window else "base",
            window_size=window or 100,
            global_merges=after,
            min_frequency=floor,
            show_progress=False,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        )
        dev = [[text] for text in parallel] or None
        trainer.train_from_iterator(tokenizer, [[t] for t in texts], dev, list(ratios) or None)
        theirs = json.loads(tokenizer.to_str())["model"]["merges"]
        assert [merge[:2] for merge in merges] == [tuple(map(unspell, pair)) for pair in theirs]


class Shards(Group):
    def __init__(self, inventory, count):
        parts = [dict(list(inventory.items())[i::count]) for i in range(count)]
        self.shards = [
            TextShard([Counts(Strings.of(part), np.array(list(part.values()), np.int64))])
            for part in parts
        ]

    def total_of(self, total, call):
        return total([call.on(shard) for shard in self.shards])


def learn(rng, inventories, balance, rules, wanted, cap=None):
    """Return the merges, the picks and the rounds. Now and then the coordinator is replaced."""
    texts = [Shards(inventory, rng.randint(1, 3)) for inventory in inventories]
    coordinator, log, stats = None, np.empty(0, np.int64), []

    def next_merges(request):
        nonlocal coordinator, log
        if coordinator is None or rng.random() < 0.1:
            coordinator = parity.InTurns(texts, balance)
        round = coordinator.round(replace(request, turns=log))
        log = round.turns
        stats.append(round.stats)
        return round.merges

    learner = Learner(Model.untrained(Recipe()), next_merges, rules, {}, cap)
    learner.grow(256 + wanted, rules.floor)
    merges = [(learner.tokens[m.left], learner.tokens[m.right], m.count) for m in learner.merges]
    return merges, log[log >= 0].tolist(), stats


@pytest.mark.parametrize("budget", [2, 40, 1 << 20])
def test_rounds_equal_the_naive_loop(budget, rng):
    depths = set()
    for _ in range(15):
        texts, parallel, ratios = random_case(rng, 300)
        texts, parallel = ([*map(inventory_of, some)] for some in (texts, parallel))
        window, floor, cap = rng.choice([0, 3, 10]), rng.choice([1, 1, 2]), rng.choice([4, 999])
        expected = naive.parity(texts, 40, parallel, ratios, 0, window, floor, cap=cap)
        size, bounds = rng.choice([None, 1, 5]), CoordinatorBounds(budget, rng.choice([16, 4096]))
        rules = Rules("largest_content", floor, window_size=size, bounds=bounds)
        balance = Balance(len(texts), ratios, window=window)
        merges, picks, stats = learn(rng, [*texts, *parallel], balance, rules, 40, cap)
        assert (merges, picks) == expected[:2]
        depths |= {round.depth for round in stats}
    assert (max(depths) > 1) == (budget < 100)


def test_no_language_duplicates_a_token(rng):
    texts = [{b"abc": 9, b"xy": 2}, {b"ab": 5, b"cd": 1}]
    rules = Rules("largest_content", existing_tokens=frozenset({b"ab", b"bc"}), window_size=1)
    merges, picks, _ = learn(rng, texts, Balance(2, (1, 1)), rules, 9)
    assert (merges, picks) == ([(b"x", b"y", 2), (b"c", b"d", 1)], [0, 1])


def test_a_tie_that_cannot_be_held_is_refused(rng, monkeypatch):
    monkeypatch.setattr(parity.coordinator, "LONGEST_TIE_BY_SINGLE_MERGES", 50)
    text = {bytes([a, b]): 1 for a in range(10) for b in range(10)}
    rules = Rules("largest_content", bounds=CoordinatorBounds(4))
    with pytest.raises(ConfigError, match=r"100 pairs with the count 1.*--min-frequency 2"):
        learn(rng, [text], Balance(1, (1,)), rules, 90)
