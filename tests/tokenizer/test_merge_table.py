"""Merging in groups gives what merging one pair at a time does."""

from itertools import pairwise

import numpy as np
import pytest

from ray_bpe.kernels.strings import offsets_of
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.words import NO_MERGES, Words


def one_at_a_time(merges, word):
    rank_of = {(left, right): rank for rank, (left, right, _, _) in reversed([*enumerate(merges)])}
    word = list(word)
    while ranked := [(rank_of[p], i) for i, p in enumerate(pairwise(word)) if p in rank_of]:
        rank, i = min(ranked)
        word[i : i + 2] = [merges[rank][2]]
    return word


def applied(merges, words):
    symbols = np.array([symbol for word in words for symbol in word], np.int32)
    ids, offsets = MergeTable(merges).apply(Words(symbols, offsets_of(list(map(len, words)))))
    return [ids[start:end].tolist() for start, end in pairwise(offsets)]


@pytest.mark.parametrize("first_symbol", [0, 253, 254, (1 << 24) - 100])
def test_words_of_any_length_merge_by_rank_and_then_from_the_left(first_symbol, rng):
    """The merges are out of order, and the lengths lie on both sides of each new level."""
    made = range(first_symbol + 3, first_symbol + 40)
    merges = [(*rng.choices(range(first_symbol, new)[:9], k=2), new, 0) for new in made]
    rng.shuffle(merges)
    lengths = [*rng.choices(range(70), k=300), 0, 0, 31, 32, 33, 1023, 1024, 1025, 1100]
    words = [rng.choices(range(first_symbol, made[0]), k=length) for length in lengths]
    rng.shuffle(words)
    assert applied(np.array(merges), words) == [one_at_a_time(merges, word) for word in words]
    assert applied(NO_MERGES, words) == words
