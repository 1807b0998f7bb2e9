"""The recipes of real models, steps that do not compile, and stored patterns."""

import logging
import pickle

import pytest
import regex

from ray_bpe.errors import ConfigError
from ray_bpe.pretokenize import stages as backtracking
from ray_bpe.pretokenize.compiler.scanner import CompiledSteps, stages_of
from ray_bpe.pretokenize.cuts import TextCuts
from ray_bpe.pretokenize.patterns import PRESETS, VERSION_1_PRESETS, steps_of
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe

from texts import (
    BLOOM,
    DIGITS_FROM_THE_RIGHT,
    TINY_AYA_DIGITS,
    expected_pretokens,
    hard_text,
    pretokens,
    regex_of,
)

KIMI = regex_of("kimi")
COMPILED = {
    **{name: preset.steps for name, preset in PRESETS.items() if not preset.dialect},
    # The group hides a preset from the mask scanner.
    **{f"({name})": (f"({regex_of(name)})",) for name in ("cl100k", "o200k")},
    "bloom": (BLOOM,),
    "from the right": (DIGITS_FROM_THE_RIGHT, regex_of("llama3")),
    "tiny aya": (TINY_AYA_DIGITS, regex_of("o200k")),
}
each_recipe = pytest.mark.parametrize("steps", COMPILED.values(), ids=COMPILED)


def under(steps, text):
    return pretokens(Pretokenizer(Recipe(steps), []), text)


@each_recipe
def test_real_recipes_are_one_table_that_equals_regex(steps, rng, real_documents):
    pretokenizer = pickle.loads(pickle.dumps(Pretokenizer(Recipe(steps), ["<é1>"])))
    assert [type(stage) for stage in pretokenizer.stages] == [CompiledSteps]
    every = "".join(f"a{chr(code)}A {chr(code)}1" for code in range(0xE000, 0x30000, 97))
    for text in [real_documents[1], every, *(hard_text(rng, extra="のカ") for _ in range(400))]:
        expected = expected_pretokens(text, steps)
        assert pretokens(pretokenizer, text, "", f"<é1>{text}") == [*expected, "<é1>", *expected]


@each_recipe
def test_real_recipes_have_cuts_in_any_script(steps, rng):
    pretokenizer = Pretokenizer(Recipe(steps), [])
    cuts = TextCuts(pretokenizer)
    for text in ("one two three", "中文，中文。中文", "हिन्दी भाषा हिन्दी", "12, 345, 6"):
        assert len(cuts.find(text.encode())) >= 2
        assert not len(TextCuts(pretokenizer, at_specials_only=True).find(text.encode()))
    for _ in range(100):
        data = hard_text(rng, 40).encode()
        whole = pretokens(pretokenizer, data.decode())
        for at in cuts.find(data):
            assert pretokens(pretokenizer, data[:at].decode(), data[at:].decode()) == whole


@pytest.mark.parametrize("form", ["nfc", "nfkc"])
@pytest.mark.parametrize("steps", [steps_of("deepseek3"), (r"[\s\S]",), (r"\p{Ll}+|\d",)])
def test_derived_cuts_hold_under_a_normaliser(steps, form, rng):
    pretokenizer = Pretokenizer(Recipe(steps, form), ["<a>"])
    cuts = TextCuts(pretokenizer)
    for _ in range(80):
        data = hard_text(
            rng, 30, rng.sample(["<a>", *"e\u0323\u0338=ﬁ½\u1100\u1161가Å"], 3)
        ).encode()
        whole = pretokens(pretokenizer, data.decode())
        for at in cuts.find(data):
            assert pretokens(pretokenizer, data[:at].decode(), data[at:].decode()) == whole


def test_no_cut_touches_a_broken_character_or_follows_a_byte_order_mark():
    cuts = TextCuts(Pretokenizer(Recipe((r"[\s\S]",)), []))
    assert cuts.find(b"\xef\xbb\xbfab\xffcd\xe4\xb8").tolist() == [4, 7]
    assert not len(cuts.find(b""))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ((KIMI,), ["say", " Hello", " world"]),
        (steps_of("deepseek3"), ["a", "  ", "123", "4", " .", "foo"]),
        (steps_of("smollm2"), ["x", "  ", "1", "2"]),
        ((TINY_AYA_DIGITS,), ["1", "234", " 1234px"]),
        ((r"[[\](){}]+",), ["a", "[(]", "b"]),
        ((BLOOM,), ["a", ",", " b", "|(", "c[]"]),
    ],
)
def test_known_cases(steps, expected):
    assert under(steps, "".join(expected)) == expected


@pytest.mark.parametrize(
    "step", [DIGITS_FROM_THE_RIGHT, TINY_AYA_DIGITS, r"\d+x|\d\d\d(?=(\d{3})*$)"]
)
def test_a_million_digits_need_no_rescans(step):
    """A backtracking engine would take hours."""
    assert under((step,), "7" * 1_000_000) == ["7"] + ["777"] * 333_333


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (r"(\w\w)\1", r"'\\1'"),
        (r"(?<=ab)\w", "the long lookbehind '(?<=ab)'"),
        (r"(?:a*)+b", "repeats what may be empty"),
        (r"(?x) a | b ", "'(?x)'"),
        (r"(?:ab){e<=1}", "'{e<'"),
        (r"[ab]{20}a", "too many states"),
    ],
)
def test_other_steps_run_through_regex_and_say_why_once(step, reason, rng, caplog):
    steps = (r"\S+\s?", step, r"a+é?")
    with caplog.at_level(logging.WARNING, "ray_bpe"):
        pretokenizer = Pretokenizer(Recipe(steps), ["<aa>"])
        Pretokenizer(Recipe(steps), [])
    (message,) = caplog.messages
    assert repr(step) in message and reason in message and "slower" in message
    for _ in range(50):
        text = "".join(rng.choices("abé ", [20, 20, 1, 1], k=80))
        expected = expected_pretokens(text, steps)
        assert pretokens(pretokenizer, f"{text}<aa>", text) == [*expected, "<aa>", *expected]
    assert pretokens(pretokenizer, "") == []


def test_a_step_that_backtracks_without_end_finishes_or_is_named(monkeypatch):
    monkeypatch.setattr(backtracking, "TIMEOUT_SECONDS", 0.2)
    prose = "It was the best of times it was the worst of times it was the age of wisdom " * 2
    assert under((r"(?:\w{1,3}\s?){2,40}[!]|\s+|.",), prose) == list(prose)
    step = r"(\w{1,3}\s?){2,40}\1[!]|."
    with pytest.raises(ConfigError, match=regex.escape(f"{step!r} backtracks too much")):
        under((step,), prose)


def test_a_sound_step_goes_on_after_the_timeout_of_regex(monkeypatch, real_documents):
    monkeypatch.setattr(backtracking, "TIMEOUT_SECONDS", 0.002)
    steps, text = (r"^.|(?<=\w\w)\w|\b\s*|(.)\1",), "".join(real_documents)[:100_000]
    assert under(steps, text) == expected_pretokens(text, steps)


@pytest.mark.parametrize("pattern", ["(", "[a", "a{2,1}", r"\p{Nope}", r"a\Kb", "(?V0)(?V1)a"])
def test_what_is_no_pattern_is_refused(pattern):
    with pytest.raises(ConfigError, match="pattern"):
        stages_of((r"\d", pattern))


@pytest.mark.parametrize(
    "pattern", [KIMI, "[a&&b]+", "[+--]+|[a~~b]", r"[[\](){}]+", r"\[\w+]", "(?V1)[[a]b]+"]
)
def test_a_pattern_of_version_1_divides_and_is_stored_as_it_was(pattern, rng):
    recipe = Recipe.from_version_1(pattern)
    assert recipe.fits_version_1 and recipe.version_1_pattern == pattern
    pretokenizer = Pretokenizer(recipe, [])
    assert pretokenizer.stored_settings()["pattern"] == pattern
    assert "steps" not in pretokenizer.stored_settings()
    for text in ("say Hello world", *(hard_text(rng, 30, "[]&~+-)") for _ in range(200))):
        marked = regex.sub(pattern, "\1\\g<0>\1", text)
        assert pretokens(pretokenizer, text) == [piece for piece in marked.split("\1") if piece]


@pytest.mark.parametrize(
    ("pattern", "pieces", "is_refused"),
    [
        ("[a||b]+", ["ab|", "~,-1"], False),
        ("[a~~b]+", ["ab", "|", "~", ",-1"], False),
        ("[+--]+", ["ab|~", ",-", "1"], False),
        (r"[\w--]+", ["ab", "|~,", "-1"], False),
        (r"[\w--\d]+", ["ab", "|~,", "-1"], True),
        (r"[\w--[\d]]+", ["ab", "|~,-1"], False),
        (r"[\w&&\D]+", ["ab", "|~,-1"], False),
    ],
)
def test_only_nested_sets_and_intersections_switch_the_syntax(pattern, pieces, is_refused):
    assert under((pattern,), "ab|~,-1") == pieces
    if is_refused:
        with pytest.raises(ConfigError, match=r"two plain dashes.*begin with \(\?V0\)"):
            steps_of(pattern)
    assert under(steps_of("(?V0)" * is_refused + pattern), "ab|~,-1") == pieces


def test_stored_settings_tell_all_recipes_apart():
    recipes = [Recipe(preset.steps) for preset in PRESETS.values()]
    recipes += [Recipe(), Recipe.from_version_1(KIMI), Recipe(("a", "b")), Recipe(("b", "a"))]
    stored = [Pretokenizer(recipe, []).stored_settings()["pattern"] for recipe in recipes]
    assert len(set(map(str, stored))) == len(recipes)
    assert stored[:7] == list(VERSION_1_PRESETS)
    assert regex_of("tekken") in stored


def test_only_one_compiled_step_of_version_1_is_cut_in_a_new_way():
    for steps in [(), steps_of("gpt2"), steps_of("smollm2"), (KIMI,), (r"(ab)\1",)]:
        assert Pretokenizer(Recipe(steps), []).cuts_as_version_1
    for steps in [(r"\w+",), steps_of("tekken")]:
        assert not Pretokenizer(Recipe(steps), []).cuts_as_version_1


def test_recipes_name_themselves():
    assert Recipe(steps_of("qwen2"), "nfc").description == "qwen2 after NFC"
    assert Recipe(("[0-9]", regex_of("gpt2"))).description == "'[0-9]' then gpt2"
    assert [Recipe(steps_of(name)).preset for name in PRESETS] == list(PRESETS)
