"""Compiled steps agree with `regex`, on generated patterns and texts.

Set RAY_BPE_FUZZ to a factor for a longer run, and RAY_BPE_SEED for other cases.
"""

import contextlib
import os

import pytest
import tokenizers
from tokenizers import pre_tokenizers

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats import dialects
from ray_bpe.pretokenize.compiler import scanner
from ray_bpe.pretokenize.compiler.scanner import CompiledSteps, build_stages
from ray_bpe.pretokenize.cuts import TextCuts
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.pretokenize.syntax import compile_pattern

import generated_patterns as generated
from texts import expected_pretokens, pretokens

FACTOR = int(os.environ.get("RAY_BPE_FUZZ", "1"))


@pytest.fixture(autouse=True)
def _keep_generated_tables_off_the_disk(monkeypatch):
    monkeypatch.setattr(scanner, "stages_of", build_stages)


def is_compiled(pretokenizer):
    return all(isinstance(stage, CompiledSteps) for stage in pretokenizer.stages)


def check(steps, texts):
    """Compare with `regex`, and say whether the steps compiled."""
    pretokenizer = Pretokenizer(Recipe(steps), [])
    if is_compiled(pretokenizer):
        for text in texts:
            assert pretokens(pretokenizer, text) == expected_pretokens(text, steps), (steps, text)
    return is_compiled(pretokenizer)


def generated_steps(rng, count):
    return tuple(
        generated.pattern(rng, rng.randint(0, 2 if count == 1 else 1)) for _ in range(count)
    )


@pytest.mark.parametrize(("count", "cases"), [(1, 120), (2, 40), (3, 20)])
def test_generated_steps_equal_regex(count, cases, rng):
    compiled = [
        check(generated_steps(rng, count), [generated.text(rng) for _ in range(25)])
        for _ in range(cases * FACTOR)
    ]
    assert sum(compiled) > 0.9 * len(compiled)


@pytest.mark.parametrize("count", [1, 2])
def test_derived_cuts_leave_the_pretokens_alone(count, rng):
    tried = 0
    for _ in range(40 * FACTOR):
        steps = generated_steps(rng, count)
        cuts = TextCuts(Pretokenizer(Recipe(steps), []))
        for text in (generated.text(rng, 12) for _ in range(12)):
            data, whole = text.encode(), expected_pretokens(text, steps)
            for at in cuts.find(data):
                left, right = (
                    expected_pretokens(p.decode(), steps) for p in (data[:at], data[at:])
                )
                assert left + right == whole, (steps, text, at)
                tried += 1
    assert tried > 200


def test_a_damaged_pattern_is_refused_or_read_as_regex_reads_it(rng):
    compiled = 0
    for _ in range(300 * FACTOR):
        pattern = generated.damaged_pattern(rng)
        for translate in (dialects.to_huggingface, dialects.from_huggingface):
            with contextlib.suppress(FormatError):
                translate(pattern)
        try:
            compile_pattern(pattern)
        except ConfigError:
            continue
        letters = generated.LETTERS + pattern
        compiled += check((pattern,), [generated.text(rng, 12, letters) for _ in range(15)])
    assert compiled > 50


@pytest.mark.parametrize("step", [r"..", r"(?:.{3})++\Z", r"a[^!]*+!|\w+|\s", r"\w+|\W"])
def test_lanes_correct_a_wrong_guess_however_long_it_lasts(step, rng):
    lengths = [7999, 8000, 8001, 17_123]
    texts = ["".join(rng.choices(rng.choice(["ab ", "abé中 "]), k=n)) for n in lengths]
    assert check((step,), [*texts, texts[-1] + "!", "a" * 8000, "a" * 8001])


@pytest.mark.parametrize(
    "step", [r"(?i)s+|k|i\w|.", r"a(?i)b|c(?-i:d)", r"(?i:[^k-s]ß)", r"(?P<x>a)(?<y>b)|{x}|\0", ""]
)
def test_flags_and_rare_spellings(step, rng):
    assert check((step,), [generated.text(rng, 9, "aAbBcCdDsSſkKKiIİıßẞ{x}\0") for _ in range(500)])


def test_steps_too_large_for_one_table_run_in_turn(rng):
    steps = (r"\w{40}", "(?=[ab]{6}a)")
    assert len(build_stages(steps)) == 2
    assert check(steps, ["".join(rng.choices("ab 1", [50, 50, 1, 1], k=900)) for _ in range(20)])


def repeating_step(rng):
    """Most have a reference that compiles. Any other must be seen not to."""
    body, between = (
        rng.choice([".", r"\S", "[aé中]", "a|中", "a+"]),
        rng.choice([*[""] * 9, "b?", r"\b"]),
    )
    group, again = rng.choice([(f"(?<g>{body})", r"\g<g>"), (f"({body})", r"\1")])
    times = rng.choice(["", "{2}", "{1,3}", "*", "+?", "++", "{7}"])
    repeats = rng.choice(["{}", "{}", "(?!{})", "(?={})", "(?:{}|b)", "(?:{}b)+"]).format(
        again + times
    )
    core = rng.choice(["{}", "{}", "(?:{})+", "a?{}", "(?={})."]).format(group + between + repeats)
    return "|".join([core, *(generated.pattern(rng, 0) for _ in range(rng.randint(0, 1)))])


def test_a_repeated_character_equals_regex_wherever_the_text_is_cut(rng):
    compiled = cut = 0
    for _ in range(60 * FACTOR):
        steps = rng.sample([repeating_step(rng), r"\w+| "], rng.randint(1, 2))
        texts = [generated.text(rng, 20, "aab é中😀丮") for _ in range(15)]
        compiled += check(steps := tuple(steps), texts)
        cuts = TextCuts(Pretokenizer(Recipe(steps), []))
        for data in map(str.encode, texts[:4]):
            for at in cuts.find(data):
                left, right = (
                    expected_pretokens(p.decode(), steps) for p in (data[:at], data[at:])
                )
                assert left + right == expected_pretokens(data.decode(), steps), (steps, data, at)
                cut += 1
    assert compiled > 35 and cut > 100


def test_hugging_faces_spellings_compile_and_give_its_pieces(rng):
    steps = (r"(?<g>[^\s\p{N}])\k<g>{7}", r"[\x{0F40}-\x{0F6C}]+\x{0F0B}?|\\x{2}|\w+")
    splits = [pre_tokenizers.Split(tokenizers.Regex(step), "isolated") for step in steps]
    theirs, ours = pre_tokenizers.Sequence(splits), Pretokenizer(Recipe(steps), [])
    assert is_compiled(ours)
    for _ in range(100):
        text = "".join(
            c * rng.choice([1, 1, 2, 7, 8, 17]) for c in rng.choices("=a1 ཀཁ་😀\\x", k=12)
        )
        assert pretokens(ours, text) == [piece for piece, _ in theirs.pre_tokenize_str(text)]
