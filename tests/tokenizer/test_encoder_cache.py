"""The encoder's cache gives what merging each pretoken afresh would."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import ray_bpe
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer import encoder
from ray_bpe.tokenizer.encode_kernels import TILE_BYTES, TILE_PRETOKENS
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.slots import Table
from ray_bpe.tokenizer.words import Alphabet

from helpers import END


@pytest.fixture(scope="module")
def model():
    """Each text is one pretoken. `bb` and its eightfold are tokens that no merge makes."""
    rules = {(97, 97): 256, (256, 256): 257, (257, 257): 258, (0, 0): 259}
    model = ray_bpe.Tokenizer.from_merges(rules, pattern=None)._model
    return replace(model, tokens=(*model.tokens, b"bb", b"bb" * 8))


def each(ids, offsets):
    return [ids[start:end].tolist() for start, end in pairwise(offsets)]


def afresh(model, words):
    spelled = Alphabet.of(model.ordinary_tokens(), {}).spell(Strings.of(words))
    return each(*MergeTable(np.array(model.merges)).apply(spelled))


@pytest.mark.parametrize("whole_words", [False, True])
@pytest.mark.parametrize("cache_bytes", [1, 1 << 24])
def test_any_size_of_cache_gives_the_same_ids(cache_bytes, whole_words, model, rng):
    """The lengths lie on both sides of what a slot holds, and zeros look like its padding."""
    encoder = Encoder(replace(model, whole_words=whole_words), cache_bytes=cache_bytes)
    words = [bytes(rng.choices(b"aaaaaaab\0", k=rng.randint(0, 40))) for _ in range(30_000)]
    words += [b"bb", b"bb" * 8, b"a", b"a\0", b"a\0\0", END.encode()] * 500
    known = dict(zip(words, afresh(model, words), strict=True)) | {END.encode(): [260]}
    if whole_words:
        known |= {b"bb": [261], b"bb" * 8: [262]}
    for size in [1, 5, TILE_PRETOKENS, TILE_PRETOKENS + 1, 20_000] * 3:
        chosen = rng.choices(words, k=size)
        assert each(*encoder.encode_each(Strings.of(chosen))) == [known[w] for w in chosen]


def test_pretokens_may_be_larger_than_a_tile(model, rng):
    sizes = [3, TILE_BYTES - 1, TILE_BYTES, TILE_BYTES + 1, 20, 3 * TILE_BYTES, 9000]
    words = [bytes(rng.choices(b"aaab", k=size)) for size in sizes] * 2
    assert each(*Encoder(model).encode_each(Strings.of(words))) == afresh(model, words)


def test_a_full_cache_starts_again(model):
    encoder = Encoder(model, cache_bytes=2 << 20)
    for length in 6, 60, 600_000:
        words = (b"%0*d" % (length, number) for number in range(3_000_000 // length))
        encoder.encode(Strings.of(words))
        table = encoder._states[0].cache._table
        assert table.slots.nbytes + table.bytes_beside_slots <= 2 << 20


def test_an_interrupt_leaves_no_pretoken_without_ids(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    encoder, words = Encoder(model), [b"aab%d" % number for number in range(30_000)]
    encoder.encode(Strings.of(words[:1]))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Table, "grown", interrupt)
        encoder.encode(Strings.of(words))
    assert each(*encoder.encode_each(Strings.of(words))) == afresh(model, words)


def test_threads_that_start_together_make_no_more_caches_than_allowed(monkeypatch):
    made, make = [], encoder.ThreadState

    def slowly(*args):
        time.sleep(0.02)
        made.append(state := make(*args))
        return state

    monkeypatch.setattr(encoder, "ThreadState", slowly)
    monkeypatch.setattr(encoder, "usable_cpus", lambda: 2)
    shared = encoder.Encoder(Model.untrained(Recipe()))
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(shared.list_one, ["ab"] * 12)) == [[97, 98]] * 12
    assert len(made) <= 2
