import subprocess
import sys

import pytest
from click.testing import CliRunner

import ray_bpe
from ray_bpe.cli.tools import convert as command
from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats.table import WRITABLE
from ray_bpe.jobs.convert import convert
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import END_OF_TEXT

from format_cases import SPECIALS, TEXTS, learner_over, our_ids, read, save, trained

SIMPLE = PRESETS["simple"].steps[0]


@pytest.fixture(scope="module")
def model():
    """One that every format can hold."""
    learner = learner_over(TEXTS, SIMPLE)
    learner.grow(400)
    return learner.model().with_specials([END_OF_TEXT])


@pytest.fixture
def source(model, tmp_path):
    save(model, tmp_path / "source")
    return tmp_path / "source"


def run(*arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("format", [name for name in WRITABLE if name != "sentencepiece"])
def test_round_trip(format, model, source, tmp_path):
    run(source, tmp_path / "there", "--format", format)
    given = ["--pattern", "simple", "--special", END_OF_TEXT]
    run(tmp_path / "there", tmp_path / "back", "--format", "ray-bpe", *given)
    back = read(tmp_path / "back")
    assert (back.tokens, back.specials, back.pattern) == (model.tokens, model.specials, SIMPLE)
    assert [merge[:3] for merge in back.merges] == [merge[:3] for merge in model.merges]
    assert (back == model) == (format in ("ray-bpe", "ffbpe-gpt2", "unitoken"))


def test_unicode_unit_through_unitoken(tmp_path):
    model = trained(unit="unicode")
    save(model, tmp_path / "source")
    run(tmp_path / "source", tmp_path / "there", "--format", "unitoken")
    merges = tmp_path / "there" / "merges.tokenizer[unicode].txt"
    assert read(merges, pattern=model.pattern, specials=SPECIALS) == model
    with pytest.raises(ConfigError, match="stores no pattern"):
        read(merges, specials=SPECIALS)


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("ray-bpe", "a.json"),
        ("huggingface", "a.json"),
        ("tiktoken", "a.tiktoken"),
        ("gob", "a.gob"),
    ],
)
def test_dest_may_be_one_file(format, name, model, source, tmp_path):
    assert name in run(source, tmp_path / name, "--format", format)
    assert (tmp_path / name).is_file()
    assert our_ids(read(tmp_path / name, pattern=SIMPLE, specials=[END_OF_TEXT])) == our_ids(model)


def test_any_url(model, source, request):
    dest = Location.of(f"memory://{request.node.name}")
    files = convert(Location.of(source), dest, "gpt2")
    assert [file.name for file in files] == ["vocab.json", "merges.txt"]
    assert our_ids(read(dest, pattern=SIMPLE)) == our_ids(model)
    dest.delete()


def test_nothing_is_replaced_unasked(source, tmp_path):
    (tmp_path / "merges.txt").write_text("mine")
    with pytest.raises(ConfigError, match="--overwrite"):
        run(source, tmp_path, "--format", "gpt2")
    assert (tmp_path / "merges.txt").read_text() == "mine"
    assert not (tmp_path / "vocab.json").exists()
    run(source, tmp_path, "--format", "gpt2", "--overwrite")
    assert (tmp_path / "merges.txt").read_bytes() == (source / "merges.txt").read_bytes()


def test_losses_are_reported(source, tmp_path, caplog):
    run(source, tmp_path, "--format", "huggingface")
    assert caplog.text == ""
    run(source, tmp_path, "--format", "tiktoken")
    assert "no pattern: give its readers simple" in caplog.text
    assert f"'{END_OF_TEXT}': 400" in caplog.text


def test_refusals_write_nothing(tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"
    save(trained(unit="unicode"), source)
    for format in ("gpt2", "tiktoken", "ffbpe-gpt2", "gob"):
        with pytest.raises(FormatError, match=f"cannot convert .* to {format}: "):
            run(source, dest, "--format", format)
    with pytest.raises(ConfigError, match="name a folder"):
        run(source, dest / "vocab.json", "--format", "unitoken")
    with pytest.raises(ConfigError, match="keep one"):
        run(source, dest, "--format", "gpt2", "--pattern", "gpt2", "--regex", ".")
    with pytest.raises(ConfigError, match="use one of ray-bpe"):
        convert(Location.of(source), Location.of(dest), "onnx")
    assert not dest.exists()


def test_the_command_loads_nothing_heavy():
    script = "import sys, ray_bpe.cli.tools; print({'numpy', 'fsspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_function_writes_what_the_command_does(corpus, tmp_path):
    trained = ray_bpe.train(corpus, vocab_size=300, output=tmp_path / "t")
    ranks = tmp_path / "t/tokenizer.tiktoken"
    files = ray_bpe.convert(ranks, tmp_path / "hf", "huggingface", pattern="gpt2")
    assert files[0] == str(tmp_path / "hf/tokenizer.json")
    assert ray_bpe.load(tmp_path / "hf").encode("import os") == trained.encode("import os")
    with pytest.raises(ray_bpe.RayBpeError, match="unknown key 'vocab_size'"):
        ray_bpe.convert(ranks, tmp_path / "other", "huggingface", vocab_size=3)
