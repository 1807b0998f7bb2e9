"""`PreTokenizer` and `WordCounter`."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from ray_bpe import PreTokenizer
from ray_bpe.errors import ConfigError, InputError

import naive
from texts import regex_of


def new_counter():
    return PreTokenizer(["self"]).word_counter()


@pytest.fixture(scope="module")
def texts(real_documents):
    return [*real_documents[:6], "", "中文 é\0"]


@pytest.fixture(scope="module")
def expected(texts):
    return {w.decode(): n for w, n in naive.count(texts, regex_of("gpt2"), ["self"]).items()}


@pytest.mark.parametrize(
    "options", [{}, {"max_records": 3}, {"max_bytes": 1}, {"max_records": 1, "prefetch": 0}]
)
def test_a_source_counts_alike_in_any_batches(options, texts, expected):
    counter = new_counter()
    counter.add_source(iter(texts), **options)
    assert counter.words() == expected
    assert counter.len == len(counter) == len(expected)


def test_counters_from_other_processes_merge(texts, expected):
    first, second = new_counter(), new_counter()
    first.add_batch(texts[:3])
    second.add_batch(texts[3:-1])
    sent = pickle.loads(pickle.dumps(second))
    sent.add_text(texts[-1])
    kept = sent.words()
    first.merge(sent)
    assert (first.words(), sent.words()) == (expected, kept)
    first.clear()
    assert (first.words(), first.len) == ({}, 0)


def test_threads_share_a_counter(texts, expected):
    counter = new_counter()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(counter.add_text, texts * 5))
    assert counter.words() == {word: 5 * n for word, n in expected.items()}


def test_merging_stops_short_of_overflow():
    counter = new_counter()
    counter.add_text("a")
    for _ in range(62):
        counter.merge(counter)
    with pytest.raises(InputError, match="64 bits"):
        counter.merge(counter)
    assert counter.words() == {"a": 2**62}


def test_the_end_token_is_cut_out_too():
    assert PreTokenizer(["<s>"], "<e>").get_words("a<s>b<e>a") == {"a": 2, "b": 1}


def test_a_pattern_is_a_preset_or_an_expression_that_loses_nothing():
    assert PreTokenizer([], pat_str="cl100k").get_words("1234") == {"123": 1, "4": 1}
    assert PreTokenizer([], pat_str=r"\p{L}+").get_words("a, b") == {"a": 1, ", ": 1, "b": 1}


def test_bad_input_is_refused():
    counter = new_counter()
    for add in (counter.add_batch, counter.add_source):
        with pytest.raises(TypeError, match="add_text"):
            add("one text")
        with pytest.raises(TypeError, match="bytes"):
            add([b"text"])
        with pytest.raises(InputError, match="surrogate"):
            add(["\ud800"])
    with pytest.raises(ConfigError, match="max_records"):
        counter.add_source([], max_records=0)
    assert counter.words() == {}
