"""Respelled steps are held to the engines of Hugging Face and tiktoken."""

import pytest
import tiktoken
import tokenizers

from ray_bpe.errors import FormatError
from ray_bpe.formats.dialects import (
    are_alike,
    check_for_tiktoken,
    from_huggingface,
    skipped_character,
    to_huggingface,
)
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.recipe import Recipe

from texts import (
    BLOOM,
    DIGITS_FROM_THE_RIGHT,
    TINY_AYA_DIGITS,
    expected_pretokens,
    hard_text,
    regex_of,
)

PRESET_STEPS = list(dict.fromkeys(step for preset in PRESETS.values() for step in preset.steps))
FROM_THE_RIGHT = regex_of("llama3").replace(r"\p{N}{1,3}", DIGITS_FROM_THE_RIGHT)
# Both dialects have these, though not always with one meaning.
PATTERNS = [
    BLOOM,
    r"(?<g>[^\s\p{L}])\k<g>{2}|\x{306E}+",
    r"(\S)\1+",
    FROM_THE_RIGHT,
    TINY_AYA_DIGITS,
    r"(?=(\d{3})+(?!\d))",
    r"\p{Nd}{1,510}(?=(?>\p{Nd}{3})*(?:\P{Nd}|$))",
    r"\w+|[^\w\s]+",
    r"[\p{P}\$\+<=>\^~\|]+|[0-9][0-9][0-9]",
    r"\s?[!-/:-~！-／：-～‘-‟　-。]+|[一-龥ࠀ-一가-퟿]+|\s+$",
    r"(?:'[sS]|'[lL][lL])|[\p{L}&&[^a]&&\P{Lu}]+|[^[ab]&&\w]",
]


def texts(rng):
    return [hard_text(rng, 40, rng.sample("11111[]()|&~-_\u200c¼の", 3)) for _ in range(300)]


def assert_divided_alike(ours, theirs, rng):
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(theirs), "isolated")
    for text in texts(rng):
        assert [piece for piece, _ in split.pre_tokenize_str(text)] == expected_pretokens(
            text, [ours]
        )


@pytest.mark.parametrize(
    "step", [*PRESET_STEPS, *PATTERNS, r"[[\](){}]+", "(?V0)[a&&b]+", "[a||b~~]+"]
)
def test_an_exported_step_divides_text_as_ours_does(step, rng):
    assert_divided_alike(step, to_huggingface(step), rng)
    assert are_alike(step, from_huggingface(to_huggingface(step)))


@pytest.mark.parametrize("pattern", [*PATTERNS, "[a||b~~]+", regex_of("cl100k")])
def test_an_imported_step_divides_text_as_theirs_does(pattern, rng):
    assert_divided_alike(from_huggingface(pattern), pattern, rng)


def test_presets_come_back_as_themselves():
    assert [from_huggingface(to_huggingface(step)) for step in PRESET_STEPS] == PRESET_STEPS
    as_published = (step.replace(r"\r\n", "\r\n") for step in PRESETS["deepseek3"].steps)
    assert Recipe(tuple(map(from_huggingface, as_published))).preset == "deepseek3"


@pytest.mark.parametrize("step", [*map(regex_of, ("kimi", "tekken", "qwen3.5")), FROM_THE_RIGHT])
def test_tiktoken_takes_a_step_that_skips_nothing(step, rng):
    check_for_tiktoken(step)
    assert skipped_character(f"({step})") is None
    for text in texts(rng)[:12]:
        # Every stretch of the text is a token, so tiktoken gives its pretokens whole.
        stretches = {text[i:j].encode() for j in range(len(text) + 1) for i in range(j)}
        ranks = {token: rank for rank, token in enumerate([b"\xff", *stretches])}
        encoding = tiktoken.Encoding("all", pat_str=step, mergeable_ranks=ranks, special_tokens={})
        theirs = [encoding.decode([token]) for token in encoding.encode(text)]
        assert theirs == expected_pretokens(text, [step])


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [
        (r"\S+", " "),
        (r".+", "\n"),
        (r"\D|" + TINY_AYA_DIGITS, "0"),
        (r"\D|" + DIGITS_FROM_THE_RIGHT, None),
        (r"(?<!a)b|[^b]", "b"),
        (r"[ab]{20}a|\s+|\S", None),
        (r"[ab]{20}a|\S", " "),
    ],
)
def test_a_skipped_character_is_found(pattern, skipped):
    assert skipped_character(pattern) == skipped


@pytest.mark.parametrize(
    "pattern", [r"[\w--a]", r"[\d-z]", r"[a~~[b]]", r"x\b", r"\d*\b.", r"(?<g>a)|(b)\2"]
)
def test_what_engines_read_differently_is_refused(pattern):
    with pytest.raises(FormatError, match="do not agree"):
        to_huggingface(pattern)


def test_tiktoken_is_refused_a_set_that_it_would_read_as_nested():
    with pytest.raises(FormatError, match="another way"):
        check_for_tiktoken(r"(?V0)[a&&b]|[\s\S]")
