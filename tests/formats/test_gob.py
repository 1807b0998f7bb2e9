"""Merge rules as Go's gob. The hexadecimal files were written by Go 1.26's encoding/gob."""

import hashlib
from dataclasses import replace

import pytest

from ray_bpe import Tokenizer, load_merges, save_merges
from ray_bpe.errors import FormatError
from ray_bpe.formats import gob
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.model import END_OF_TEXT, Model, byte_tokens, model_of

RULES = {(105, 115): 256, (256, 32): 257, (105, 110): 258}
MODEL = model_of(RULES, Recipe(steps_of("simple")), END_OF_TEXT)

# RULES, under other type names and ids than ours, and with Dict in another order than Order.
FROM_GO = bytes.fromhex(
    "28ff830301010552756c657301ff8400010201044469637401ff880001054f7264657201ff8a00000022ff870401"
    "01116d61705b6d61696e2e506169725d696e7401ff880001ff86010400000eff85010102ff86000104010400001a"
    "ff890201010b5b5d6d61696e2e5061697201ff8a0001ff8600002eff84010302fe020040fe020202ffd2ffdcfe02"
    "0402ffd2ffe6fe0200010302ffd2ffe602fe02004002ffd2ffdc00"
)
NIL_MAP_FROM_GO = bytes.fromhex(
    "28ff830301010552756c657301ff8400010201044469637401ff880001054f7264657201ff8a00000022ff870401"
    "01116d61705b6d61696e2e506169725d696e7401ff880001ff86010400000eff85010102ff86000104010400001a"
    "ff890201010b5b5d6d61696e2e5061697201ff8a0001ff86000003ff8400"
)
UNSIGNED_IDS_FROM_GO = bytes.fromhex(
    "28ff8b030101054f7468657201ff8c00010201044469637401ff8e0001054f7264657201ff8a00000023ff8d0401"
    "01126d61705b6d61696e2e506169725d75696e7401ff8e0001ff86010600000eff85010102ff8600010401040000"
    "1aff890201010b5b5d6d61696e2e5061697201ff8a0001ff86000010ff8c0101020204fe0100010102020400"
)
ANOTHER_STRUCT_FROM_GO = bytes.fromhex(
    "1c7f030101044e6f746501ff800001010105576f72647301ff8200000016ff81020101085b5d737472696e6701ff"
    "8200010c000007ff800101016100"
)
A_STRING_FROM_GO = bytes.fromhex("050c00026869")


def test_files_from_go_are_read():
    assert list(gob.parse_rules(FROM_GO, "file").items()) == list(RULES.items())
    assert gob.parse_rules(NIL_MAP_FROM_GO, "file") == {}
    assert Tokenizer(gob.parse(FROM_GO, "file", "<e>")).encode("isin<e>") == [256, 258, 259]


def test_our_bytes_are_those_that_the_go_package_wrote_for_its_example():
    data = gob.render_rules({(105, 115): 256, (105, 110): 257, (72, 101): 258})
    assert (len(data), hashlib.sha256(data).hexdigest()[:16]) == (220, "a1e5542000a3e081")
    assert gob.render_rules({}).endswith(bytes.fromhex("05ff80010000"))


def test_rules_keep_their_order_at_any_url(rng, tmp_path):
    def number():
        return rng.choice([rng.randrange(300), rng.randrange(-(2**63), 2**63), -(2**63), 2**63 - 1])

    for url in (tmp_path / "rules.gob", "memory://test_gob/rules.gob"):
        for size in (0, 1, 127, 128, 700):
            rules = {(number(), number()): number() for _ in range(size)}
            save_merges(url, rules)
            assert list(load_merges(url).items()) == list(rules.items())


def test_a_model_makes_the_round_trip():
    assert gob.parse(gob.render_model(MODEL), "file") == MODEL


@pytest.mark.parametrize("data", [FROM_GO, gob.render_model(MODEL), gob.render_rules({})], ids=len)
def test_a_file_cut_anywhere_is_refused(data):
    for length in range(len(data)):
        with pytest.raises(FormatError, match=r"cut\.gob .*ends too soon"):
            gob.parse_rules(data[:length], "cut.gob")


@pytest.mark.parametrize(
    "data",
    [
        UNSIGNED_IDS_FROM_GO,
        ANOTHER_STRUCT_FROM_GO,
        A_STRING_FROM_GO,
        b'{"a": 1}',
        b"#version: 0.2\na b\n" * 9,
        b"\x80\x04\x95",
        b"\xf8" + b"\xff" * 8,
        FROM_GO + b"\0",
        FROM_GO * 2,
        FROM_GO[:-2] + b"\xde\0",  # Order names a pair that Dict lacks
    ],
    ids=len,
)
def test_a_foreign_file_is_refused(data):
    with pytest.raises(FormatError, match="not a whole gob file of merge rules"):
        gob.parse_rules(data, "file")


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        byte = rng.choice([0, 1, 2, 3, 0xF8, 0xFE, 0xFF, rng.randrange(256)])
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = [byte] * rng.choice([0, 1, 1, 1, 8])
    return bytes(data)


def test_damage_gives_a_format_error_or_a_sound_model(rng):
    refused = 0
    for _ in range(3000):
        try:
            model = gob.parse(damaged(FROM_GO, rng), "file")
        except FormatError:
            refused += 1
        else:
            assert gob.parse(gob.render_model(model), "file") == model
    assert 1500 < refused < 3000


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({(97, 98): 300}, "no gap"),
        ({(97, 300): 256}, "no earlier rule"),
        ({(97, 97): 256, (256, 97): 257, (97, 256): 258}, "two ids"),
        ({(97, 97): 256} | {(i, i): i + 1 for i in range(256, 320)}, "MiB"),
    ],
)
def test_rules_that_are_no_tokenizer_are_refused_as_a_model(rules, cause):
    with pytest.raises(FormatError, match=cause):
        gob.parse(gob.render_rules(rules), "file")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (replace(MODEL, recipe=Recipe(steps_of("gpt2"))), "simple"),
        (replace(MODEL, recipe=Recipe()), "simple"),
        (replace(MODEL, unit="unicode"), "byte unit"),
        (replace(MODEL, whole_words=True), "merges alone"),
        (
            Model(byte_tokens("byte_level"), (), {}, MODEL.recipe).with_specials(["<e>"]),
            "raw alphabet",
        ),
        (Model((b"<e>", *byte_tokens("raw")), (), {"<e>": 0}, MODEL.recipe), "tokens last"),
        (Model.untrained(MODEL.recipe), "exactly one"),
        (MODEL.with_specials(["<pad>"]), "exactly one"),
        (model_of({(97, 98): 257}, MODEL.recipe, "<e>"), "no gap"),
    ],
)
def test_a_model_that_go_would_misread_is_refused(model, cause):
    with pytest.raises(FormatError, match=cause):
        gob.render_model(model)


def test_another_end_token_is_not_lost_in_silence(caplog):
    gob.render_model(model_of(RULES, MODEL.recipe, "</s>"))
    assert "</s>" in caplog.text


@pytest.mark.parametrize("rules", [{(1, 2): 2**63}, {(1, 2, 3): 256}, {(1, 2): 256.0}, [(1, 2)]])
def test_malformed_rules_are_not_saved(rules, tmp_path):
    with pytest.raises(FormatError):
        save_merges(tmp_path / "rules.gob", rules)
    assert not list(tmp_path.iterdir())
