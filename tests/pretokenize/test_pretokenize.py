"""The mask scanner against `regex`, with cuts, special tokens and counting."""

from collections import Counter

import numpy as np
import pytest
import regex

from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.pretokenize.counter import PretokenCounter
from ray_bpe.pretokenize.cuts import TextCuts
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe

import naive
from texts import PATTERNS, hard_text, pretokens

each_preset = pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)


def as_dict(counts):
    return dict(zip(counts.strings.to_list(), counts.counts.tolist(), strict=True))


@each_preset
def test_scanner_equals_regex_on_hard_text(pattern, rng):
    pretokenizer = Pretokenizer(Recipe.of_pattern(pattern), [])
    for _ in range(1500):
        documents = [hard_text(rng) for _ in range(rng.randint(1, 3))]
        expected = [word for text in documents for word in regex.findall(pattern, text)]
        assert pretokens(pretokenizer, *documents) == expected


@each_preset
def test_scanner_equals_regex_on_every_character(pattern):
    codes = [*range(0x3400), *range(0x3400, 0xD800, 7), *range(0xE000, 0x20000, 3)]
    text = "".join(f"a{chr(code)}A {chr(code)}1'{chr(code)}" for code in codes)
    assert pretokens(Pretokenizer(Recipe.of_pattern(pattern), []), text) == regex.findall(
        pattern, text
    )


@each_preset
def test_scanner_equals_regex_on_real_text(pattern, real_documents):
    text = "".join(real_documents[:8])
    assert pretokens(Pretokenizer(Recipe.of_pattern(pattern), []), text) == regex.findall(
        pattern, text
    )


@each_preset
def test_scanner_equals_regex_on_both_sides_of_every_position(pattern, rng):
    pretokenizer = Pretokenizer(Recipe.of_pattern(pattern), [])
    for _ in range(25):
        text = hard_text(rng, 150)
        for at in range(len(text) + 1):
            expected = regex.findall(pattern, text[:at]) + regex.findall(pattern, text[at:])
            assert pretokens(pretokenizer, text[:at], text[at:]) == expected


@pytest.mark.parametrize("pattern", [*PATTERNS.values(), r"\p{L}+|\s"], ids=[*PATTERNS, "custom"])
def test_every_cut_leaves_the_pretokens_alone(pattern, rng):
    specials = ["<a>", "<a>b", "ab", "b.", "a>1"]
    pretokenizer = Pretokenizer(Recipe.of_pattern(pattern), specials)
    cuts, tried = TextCuts(pretokenizer), 0
    for _ in range(150):
        text = hard_text(rng, 60, [*specials, "<", ">"])
        data, whole = text.encode(), pretokens(pretokenizer, text)
        for at in cuts.find(data):
            assert pretokens(pretokenizer, data[:at].decode(), data[at:].decode()) == whole
            tried += 1
    assert tried > 500


def test_specials_match_leftmost_then_longest(rng):
    pattern = PATTERNS["gpt2"]
    for _ in range(500):
        specials = list({"".join(rng.choices("ab<é", k=rng.randint(1, 10))) for _ in range(3)})
        text = "".join(rng.choices([*"ab< é", *specials], k=rng.randint(0, 150)))
        words = pretokens(Pretokenizer(Recipe.of_pattern(pattern), specials), text)
        assert "".join(words) == text
        assert [w for w in words if w not in specials] == naive.pretokens(text, pattern, specials)


@pytest.mark.parametrize("specials", [["<a>", "<a>b"], ["<a>b", "<a>"]])
def test_the_longer_special_wins_in_either_order(specials):
    assert pretokens(Pretokenizer(Recipe.of_pattern(PATTERNS["gpt2"]), specials), "<a>b<a>c") == [
        "<a>b",
        "<a>",
        "c",
    ]


def test_text_that_a_custom_pattern_skips_is_kept():
    assert pretokens(Pretokenizer(Recipe.of_pattern(r"\p{L}+"), []), "a, é!") == [
        "a",
        ", ",
        "é",
        "!",
    ]


def test_tally_equals_counter_at_every_key_length(rng):
    words = [bytes(rng.choices(b"\0a\xff", k=rng.randint(0, 40))) for _ in range(20_000)]
    words += [b"x" * 50 + bytes([i]) + b"x" * 50 for i in range(256)]
    words, weights = rng.choices(words, k=60_000), [rng.randint(1, 2**40) for _ in range(60_000)]
    tally, expected = Tally(), Counter()
    for start in range(0, len(words), 7000):
        tally.add(Strings.of(words[start : start + 7000]), np.array(weights[start : start + 7000]))
    for word, weight in zip(words, weights, strict=True):
        expected[word] += weight
    assert list(as_dict(tally.counts()).items()) == list(expected.items())


def test_counter_equals_counter_across_refills(rng):
    vocabulary = [
        "".join(rng.choices("\0ab\xff\U0010ffff", k=rng.randint(1, 10))).encode()
        for _ in range(30_000)
    ]
    frequencies = [1 / rank for rank in range(1, len(vocabulary) + 1)]
    counter, expected = PretokenCounter([vocabulary[0]]), Counter()
    for _ in range(20):
        words = rng.choices(vocabulary, frequencies, k=50_000)
        counter.add(Strings.of(words))
        expected.update(word for word in words if word != vocabulary[0])
    assert list(as_dict(counter.counts()).items()) == list(expected.items())
