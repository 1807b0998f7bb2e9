"""Rounds against the naive trainer, and inventories on which other trainers have failed."""

import dataclasses
import functools

import numpy as np
import pytest

from ray_bpe import RayBpeError, limits
from ray_bpe.bpe.core import chunk, pairs, shard
from ray_bpe.bpe.core import shard as shard_module
from ray_bpe.bpe.core.bounds import CoordinatorBounds, ShardBounds
from ray_bpe.bpe.core.coordinator import Coordinator
from ray_bpe.bpe.core.eligibility import spelling_hashes
from ray_bpe.bpe.core.history import Rules
from ray_bpe.bpe.core.learner import Learner
from ray_bpe.bpe.core.shard import Shard, shards_of
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.threads import LocalGroup
from ray_bpe.storage.spill_store import SpillStore
from ray_bpe.tokenizer.model import Model, byte_tokens
from ray_bpe.tokenizer.tokenizer import Tokenizer

import naive
from helpers import spelled

UNBOUNDED = ShardBounds()


def counts_of(inventory):
    return Counts(Strings.of(inventory), np.array(list(inventory.values()), np.int64))


class Shards:
    """Any inventories, which may share words, with their replies summed in a tree."""

    def __init__(self, inventories, fan_in=16, bounds=UNBOUNDED):
        self.shards, self.fan_in = (
            [Shard([counts_of(part)], bounds) for part in inventories],
            fan_in,
        )

    def reduce(self, total, method, *args):
        replies = [method(shard, *args) for shard in self.shards]
        while len(replies) > 1:
            starts = range(0, len(replies), self.fan_in)
            replies = [total(replies[i : i + self.fan_in]) for i in starts]
        return total(replies)


def scatter(rng, inventory, shards):
    parts = [{} for _ in range(shards)]
    for word, count in inventory.items():
        while count:
            part, share = rng.choice(parts), rng.randint(1, count)
            part[word], count = part.get(word, 0) + share, count - share
    return parts


def learn(shards, wanted, rules=None, cap=None, base=None, stats=None):
    coordinator, base = Coordinator(shards), base or Model.untrained(Recipe())

    def next_merges(request):
        result = coordinator.round(request)
        if stats is not None:
            stats.append(result.stats)
        return result.merges

    learner = Learner(base, next_merges, rules or Rules(), {}, cap)
    learner.grow(len(base.tokens) + wanted)
    return Tokenizer(learner.model())


def widen_at_random(rng, monkeypatch):
    """Symbols take four bytes from the start, from some merge on, or never."""
    most = rng.choice([0, 256 + rng.randint(0, 20), chunk.NARROW.end])
    monkeypatch.setattr(chunk, "MOST_NARROW_SYMBOLS", most)


def tie_heavy(rng):
    letters = rng.sample(list(b"ab c\0\xff"), rng.randint(1, 5))
    words = (bytes(rng.choices(letters, k=rng.randint(1, 14))) for _ in range(rng.randint(1, 30)))
    return {word: rng.choice([1, 1, 2, 3, 20]) for word in words}


@pytest.mark.parametrize("tie_break", ["smallest_pair_id", "largest_content"])
@pytest.mark.parametrize("budget", [1, 12, 60, 10**6])
def test_rounds_equal_the_naive_trainer(tie_break, budget, rng, monkeypatch):
    for _ in range(50):
        widen_at_random(rng, monkeypatch)
        inventory, wanted = tie_heavy(rng), rng.randint(1, 40)
        alphabet, cap = rng.choice(["raw", "byte_level"]), rng.choice([None, None, 2, 3, 6])
        floor, size = rng.choice([1, 1, 2, 5]), rng.choice([None, 1, 2, 3, 10, 10**6])
        shards = Shards(scatter(rng, inventory, rng.randint(1, 8)), rng.choice([2, 3, 16]))
        rules = Rules(tie_break, floor, window_size=size, bounds=CoordinatorBounds(budget))
        found = learn(shards, wanted, rules, cap, Model(byte_tokens(alphabet), (), {}, Recipe()))
        order = b"".join(byte_tokens(alphabet))
        assert spelled(found) == naive.train(inventory, wanted, tie_break, order, cap, floor)


@pytest.mark.parametrize("tie_break", ["smallest_pair_id", "largest_content"])
def test_tiny_bounds_change_no_merge(tie_break, rng, tmp_path, monkeypatch):
    """Words stream from disk, tables overflow, reports cannot grow, and shards get replaced."""
    monkeypatch.setattr(shard_module, "CHUNK_SYMBOLS", 40)
    monkeypatch.setattr(shard, "_FRAGMENT_RUN", 60)
    depths = set()
    for _ in range(40):
        widen_at_random(rng, monkeypatch)
        letters = bytes(range(65, 65 + rng.choice([2, 4, 12, 30])))
        words = (bytes(rng.choices(letters, k=rng.randint(1, 12))) for _ in range(80))
        inventory = {word: rng.choice([1, 1, 1, 2, 9]) for word in words}
        spill_store = SpillStore(rng.choice([0, 2000, 10**6]), str(tmp_path))
        bounds = ShardBounds(
            spill_store, rng.choice([1, 1024, 10**6]), rng.choice([1, 10**6, 10**6])
        )
        parts = scatter(rng, inventory, rng.randint(1, 4))

        class Forgetful(Shards):
            def reduce(self, total, method, *args, parts=parts, bounds=bounds):
                if rng.random() < 0.03:
                    self.shards[0] = Shard([counts_of(parts[0])], bounds)
                return super().reduce(total, method, *args)

        budgets = CoordinatorBounds(rng.choice([1, 8, 30, 200]), rng.choice([8, 30, 1000]))
        wanted, floor, stats = rng.randint(1, 60), rng.choice([1, 1, 2]), []
        free = [left + right for left, right, _ in naive.train(inventory, 9, tie_break)]
        existing = frozenset(rng.sample(free, min(rng.choice([0, 4]), len(free))))
        rules = Rules(tie_break, floor, existing, rng.choice([None, None, 3]), budgets)
        found = learn(Forgetful(parts, 2, bounds), wanted, rules, stats=stats)
        assert spelled(found) == naive.train(
            inventory, wanted, tie_break, floor=floor, existing=existing
        )
        depths |= {round.depth for round in stats}
    assert depths >= {0, 1, 2}


@pytest.mark.parametrize("size", [1, 4, None])
def test_merges_go_on_past_the_last_two_byte_symbol(size, rng):
    for spare in range(-2, 8):
        inventory, base = tie_heavy(rng), Model.untrained(Recipe())
        holes = [b""] * (chunk.NARROW.end - len(base.tokens) - spare)
        base = dataclasses.replace(base, tokens=(*base.tokens, *holes))
        shards = Shards(scatter(rng, inventory, 2))
        found = learn(shards, 12, Rules(window_size=size), base=base)
        assert spelled(found) == naive.train(inventory, 12)


def zipf_words(rng, count):
    letters, odds = bytes(range(65, 125)), [1 / rank for rank in range(1, 61)]
    words = (bytes(rng.choices(letters, odds, k=rng.randint(2, 9))) for _ in range(count))
    return {word: 1 + 10_000 // rank for rank, word in enumerate(words, 1)}


def test_all_words_are_read_a_few_times_whatever_the_budget(rng, monkeypatch):
    inventory, reads, catch_up = zipf_words(rng, 20_000), [], shard.Level.catch_up

    def recorded(self, history):
        reads.append(self.threshold.count == 0 and len(history.merges) > len(self.history.merges))
        catch_up(self, history)

    monkeypatch.setattr(shard.Level, "catch_up", recorded)
    merges, rounds, full_reads = [], [], []
    for budget in (10**7, 1000):
        stats, reads[:] = [], []
        rules = Rules(bounds=CoordinatorBounds(budget))
        merges.append(learn(Shards([inventory]), 1000, rules, stats=stats).merges)
        rounds.append(len(stats))
        full_reads.append(sum(reads))
    assert merges[0] == merges[1]
    assert rounds[1] > 4 * rounds[0]
    assert full_reads[1] <= 2 * full_reads[0]


def test_a_long_tie_takes_few_rounds(rng):
    """Nearly all of 30,000 pairs count 1, and neither a report nor a window holds them all."""
    inventory = {rng.randbytes(30): 1 for _ in range(1000)}
    expected, stats = learn(Shards([inventory]), 12_000).merges, []
    rules = Rules(bounds=CoordinatorBounds(4000, 4000))
    assert learn(Shards(scatter(rng, inventory, 3)), 12_000, rules, stats=stats).merges == expected
    assert expected[-5000].count == 1
    assert len(stats) < 60


def test_a_tie_that_cannot_be_divided_or_held_is_refused(rng, monkeypatch):
    monkeypatch.setattr("ray_bpe.bpe.core.coordinator.LONGEST_TIE_BY_SINGLE_MERGES", 100)
    inventory = {bytes([left, right]): 1 for left in range(40) for right in range(40)}
    with pytest.raises(RayBpeError, match=r"1,600 pairs tie.*smallest_pair_id"):
        learn(Shards([inventory]), 500, Rules("largest_content", bounds=CoordinatorBounds(10)))


def test_tokens_that_grow_without_end_are_refused(rng, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VOCAB_BYTES", 100_000)
    with pytest.raises(RayBpeError, match="--max-token-length"):
        learn(Shards([{rng.randbytes(30_000): 1}]), 30_000, Rules("largest_content"))


def test_existing_tokens_cost_no_more_rounds(rng):
    inventory, plain, stats = zipf_words(rng, 3000), [], []
    existing = frozenset(rng.sample(list(learn(Shards([inventory]), 600, stats=plain).vocab), 300))
    found = learn(Shards([inventory]), 600, Rules(existing_tokens=existing), stats=stats)
    assert existing.isdisjoint(list(found.vocab)[256:])
    assert sum(round.extractions for round in stats) <= len(plain) + 2


def test_a_token_that_only_shares_an_existing_ones_hash_is_learned():
    first, second = b"a", b"b"
    for _ in range(11):  # Thue-Morse strings collide in any polynomial hash modulo 2 to the 64
        first, second = first + second, second + first
    hashes = spelling_hashes(Strings.of([first, second]), 0, []).values
    assert hashes[0] == hashes[1]
    rules = Rules(existing_tokens=frozenset([second]))
    assert first in learn(Shards([{first: 1}]), 100, rules).vocab


def test_rounds_equal_the_naive_trainer_when_reports_leave_pairs_out(rng):
    letters, odds = bytes(range(65, 95)), [1 / rank for rank in range(1, 31)]
    words = (bytes(rng.choices(letters, odds, k=rng.randint(2, 9))) for _ in range(500))
    inventory = {word: rng.randint(1, 30) for word in words}
    expected = naive.train(inventory, 120)
    for shards, size in [(2, 1), (5, 4), (24, 8), (3, None)]:
        group = Shards(scatter(rng, inventory, shards), fan_in=4)
        assert spelled(learn(group, 120, Rules(window_size=size))) == expected


def test_the_window_keeps_to_its_budget(rng):
    inventory = {bytes(rng.choices(b"ACGT", k=500)): 1 for _ in range(8)}
    stats = []
    found = learn(
        Shards(scatter(rng, inventory, 2)), 40, Rules(bounds=CoordinatorBounds(600)), stats=stats
    )
    assert spelled(found) == naive.train(inventory, 40)
    assert max(round.extractions for round in stats) > 1
    assert 0 < max(round.window_symbols for round in stats) <= 600


def test_a_shard_that_joins_late_or_goes_back_gives_the_same_answers(rng):
    inventory = tie_heavy(rng) | tie_heavy(rng)
    parts, expected = scatter(rng, inventory, 3), naive.train(inventory, 30)

    class Forgetful(Shards):
        def reduce(self, total, method, *args):
            victim = rng.randrange(3)
            self.shards[victim] = Shard([counts_of(parts[victim])])
            return super().reduce(total, method, *args)

    assert spelled(learn(Forgetful(parts), 30, Rules(window_size=3))) == expected
    reused = Shards(parts)
    learn(reused, 30, Rules("largest_content", window_size=3))
    assert spelled(learn(reused, 30)) == expected


def test_no_merge_duplicates_a_token(rng):
    for _ in range(60):
        inventory = tie_heavy(rng)
        free = [left + right for left, right, _ in naive.train(inventory, 12)]
        existing = frozenset(rng.sample(free, min(3, len(free))))
        rules = Rules(
            existing_tokens=existing,
            window_size=rng.choice([None, 1]),
            bounds=CoordinatorBounds(rng.choice([1, 999])),
        )
        found = learn(Shards(scatter(rng, inventory, 3)), 20, rules)
        assert spelled(found) == naive.train(inventory, 20, existing=existing)


@pytest.mark.parametrize(
    ("inventories", "expected"),
    [
        ([{b"aaaa": 10**9, b"bc": 5}], [(b"a", b"a", 3 * 10**9)]),
        (
            [{b"the": 2**31, b"xy": 9}, {b"the": 2**31 + 1}],
            [(b"h", b"e", 2**32 + 1), (b"t", b"he", 2**32 + 1), (b"x", b"y", 9)],
        ),
        ([{b"abc": 3, b"ab": 2, b"bc": 1}], [(b"a", b"b", 5), (b"ab", b"c", 3), (b"b", b"c", 1)]),
        ([{b"aaaa": 10, b"bc": 5}], [(b"a", b"a", 30), (b"aa", b"aa", 10), (b"b", b"c", 5)]),
        ([{b"abc": 10, b"de": 5}], [(b"a", b"b", 10), (b"ab", b"c", 10), (b"d", b"e", 5)]),
    ],
)
def test_known_inventories(inventories, expected):
    assert spelled(learn(Shards(inventories), len(expected))) == expected


def test_the_round_that_the_design_page_works_through():
    shards, stats = Shards([{b"ring": 6, b"sting": 2}, {b"sing": 4, b"rain": 3}]), []
    found = learn(shards, 4, Rules(window_size=3), stats=stats)
    assert spelled(found) == [
        (b"i", b"n", 15),
        (b"in", b"g", 12),
        (b"r", b"ing", 6),
        (b"s", b"ing", 4),
    ]
    first = stats[0]
    assert (first.threshold, first.hot_pairs, first.window_symbols, first.merges) == (6, 3, 9, 3)


def test_the_length_cap_is_inclusive():
    vocab = learn(Shards([{b"abcd": 3, b"abc": 2}]), 10, cap=3).vocab
    assert b"abc" in vocab
    assert b"abcd" not in vocab


def test_one_ten_megabyte_word_trains():
    word = np.random.default_rng(0).choice(np.frombuffer(b"ACGT", np.uint8), 10**7).tobytes()
    found = learn(LocalGroup(shards_of(counts_of({word: 1}), 1)), 300)
    assert len(found.merges) == 300
    left, right, count = spelled(found)[0]
    letters = np.frombuffer(word, np.uint8)
    assert count == np.count_nonzero((letters[:-1] == left[0]) & (letters[1:] == right[0]))


@pytest.mark.parametrize("tie_break", ["smallest_pair_id", "largest_content"])
def test_a_long_repetition_trains_to_one_token(tie_break):
    inventory = {b"ab" * 40_000: 1}
    found = learn(Shards([inventory]), 100, Rules(tie_break))
    assert spelled(found) == naive.train(inventory, 100, tie_break)
    assert found.encode("ab" * 40_000) == [found.vocab_size - 1]


def test_the_encoder_equals_the_naive_one(rng):
    for _ in range(60):
        inventory = {bytes(rng.choices(b"abc", k=rng.randint(1, 20))): 1 for _ in range(10)}
        tokenizer = learn(Shards([inventory]), 25)
        texts = ["".join(rng.choices("abcz", k=rng.randint(0, 70))) for _ in range(8)]
        encode = functools.partial(naive.encode, merges=spelled(tokenizer))
        vocab = tokenizer.vocab
        expected = [[vocab[token] for token in encode(text.encode())] for text in texts]
        assert [tokenizer.encode(text) for text in texts] == expected
        assert tokenizer.encode_batch(texts) == expected


def test_a_shard_that_has_freed_its_pair_counts_still_answers(rng, monkeypatch):
    monkeypatch.setattr(pairs, "_LARGEST_IDLE_BYTES", 0)
    inventory = zipf_words(rng, 300)
    for budget in (1, 40, 400):
        rules = Rules(bounds=CoordinatorBounds(budget))
        found = learn(Shards(scatter(rng, inventory, 3)), 40, rules)
        assert spelled(found) == naive.train(inventory, 40)


def test_rounds_grow_after_a_start_at_which_every_pair_is_hot(rng):
    inventory = {bytes(rng.choices(b"ACGT", k=1000)): rng.randint(1, 10**6) for _ in range(40)}
    stats, rules = [], Rules(bounds=CoordinatorBounds(16_000))
    narrowed = learn(Shards([inventory]), 1000, rules, stats=stats)
    assert spelled(narrowed) == spelled(learn(Shards([inventory]), 1000))
    assert stats[0].depth > 0
    assert len(stats) < 40
