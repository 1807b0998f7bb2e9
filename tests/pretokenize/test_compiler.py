"""Compiled steps agree with `regex`, on generated patterns and texts.

Set RAY_BPE_FUZZ to a factor for a longer run, and RAY_BPE_SEED for other cases.
"""

import contextlib
import os

import pytest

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
