"""ffbpe's two files: what loads back, and what is refused."""

from dataclasses import replace

import pytest

from ray_bpe import BpeModel, BpeTrainer
from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats import ffbpe
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.model import Merge, Model

TEXT = "a\u00a0b\u2028\x85 => {x41}␣\r\n\0中丁"
SPECIALS = ["<s> {\n", "é"]
SMALL = Model.untrained(Recipe())
SMALL = replace(
    SMALL,
    tokens=(*SMALL.tokens, b"ab", b"abc"),
    merges=(Merge(97, 98, 256, 3), Merge(256, 99, 257, 2)),
)


def trained(unit):
    trainer = BpeTrainer(SPECIALS, unit=unit)
    trainer.add_words({TEXT[:-2]: 3, "中": 2, "丁": 2})
    if unit == "unicode":
        trainer.train_with_bbpe_fallback(280, primary_vocab_ratio=0.3)
    else:
        trainer.train(300)
    return trainer.validate_model().encoder(pat_str="(?s).+")


def parse(vocab, merges, format="unitoken", specials=None):
    return ffbpe.parse(vocab, merges, format, unit="byte", recipe=Recipe(), specials=specials)


@pytest.mark.parametrize(
    ("unit", "format"), [("byte", None), ("byte", "unitoken"), ("unicode", None)]
)
def test_saved_files_load_back_from_any_url(unit, format, tmp_path):
    model = trained(unit)
    options = {"unit": unit, "format": format, "pat_str": model.pattern}
    for folder in (tmp_path, f"memory://test_library_files/{tmp_path.name}"):
        model.save("x", outdir=folder, format=format)
        model.save_files(f"{folder}/v", f"{folder}/m", format=format)
        for loaded in (
            BpeModel.load("x", input_dir=folder, **options),
            BpeModel.load_files(f"{folder}/v", f"{folder}/m", special_tokens=SPECIALS, **options),
        ):
            assert loaded._model == model._model
            assert loaded.encode(TEXT + "é") == model.encode(TEXT + "é")
    assert (tmp_path / f"merges.x[{unit}].txt").read_bytes() == (tmp_path / "m").read_bytes()


def test_a_refused_save_writes_nothing(tmp_path):
    model = trained("unicode")
    with pytest.raises(OSError, match="no folder"):
        model.save("x", outdir=tmp_path / "missing")
    with pytest.raises(OSError, match="no folder"):
        model.save_files(tmp_path / "v", tmp_path / "missing" / "m")
    with pytest.raises(ConfigError, match="two files"):
        model.save_files(tmp_path / "v", tmp_path / "v")
    for format in ("gpt2", "json"):
        with pytest.raises(ValueError, match="unitoken"):
            model.save("x", outdir=tmp_path, format=format)
    assert not list(tmp_path.iterdir())


def test_special_tokens_that_come_last_are_found():
    model = SMALL.with_specials(["<|endoftext|>"])
    assert parse(*ffbpe.render(model, "unitoken")) == model


def test_a_special_token_that_looks_like_a_lost_merge_must_be_named():
    model = SMALL.with_specials(["\n\n"])
    files = ffbpe.render(model, "unitoken")
    assert parse(*files, specials=["\n\n"]) == model
    with pytest.raises(FormatError, match="name it as a special token"):
        parse(*files)


def test_a_merges_file_cut_anywhere_is_refused():
    vocab, merges = ffbpe.render(SMALL, "unitoken")
    for length in range(len(merges)):
        with pytest.raises(FormatError):
            parse(vocab, merges[:length])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"257\n}", b"257", "not a JSON object"),
        (b'"abc"', b'"\xff"', "not a JSON object"),
        (b": 257", b": 256", "repeats an id"),
        (b": 257", b": 99999999999", "out of range"),
        (b'"abc"', b'"{ud800}"', "no escape"),
        (b'  "z": 122,\n', b"", "lacks the byte"),
        (b"a b => 3", b"a b", "line 1"),
        (b"ab c => 2", b"ab d => 2", "line 2.*abd"),
    ],
)
def test_damage_is_named(old, new, cause):
    with pytest.raises(FormatError, match=cause):
        parse(*(file.replace(old, new) for file in ffbpe.render(SMALL, "unitoken")))


@pytest.mark.parametrize(("written", "read"), [("gpt2", "unitoken"), ("unitoken", "gpt2")])
def test_the_other_format_is_not_misread(written, read):
    with pytest.raises(FormatError):
        parse(*ffbpe.render(SMALL, written), read)


@pytest.mark.parametrize("model", [SMALL.with_specials(["ab"]), replace(SMALL, whole_words=True)])
def test_a_model_that_the_files_cannot_hold_is_refused(model):
    with pytest.raises(FormatError, match="another format"):
        ffbpe.render(model, "gpt2")
