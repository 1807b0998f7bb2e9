"""The command line and the config behind it."""

import json
import os
import pty
import subprocess
import sys

import pytest

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.cli.jobs import JOBS
from ray_bpe.settings.config import Config, make_config, make_spec
from ray_bpe.settings.fields import settings_of
from ray_bpe.settings.specs import TrainSpec
from ray_bpe.storage.credentials import redact

from helpers import CLI, END, ROOT, run_cli, run_record, tokenizer_files


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    output = tmp_path_factory.mktemp("cli") / "out"
    return output, run_cli("train", corpus, "--vocab-size", 500, "--output", output)


def test_train_says_its_engine_first_and_prints_plain_lines(trained, clean_files):
    output, result = trained
    assert tokenizer_files(output) == clean_files
    assert result.stderr.startswith("Engine: threads")
    assert "Counting: " in result.stderr
    assert (result.stdout, "\x1b" in result.stderr) == ("", False)
    assert json.loads(run_cli("status", output, "--json").stdout)["phase"] == "done"


def test_a_terminal_gets_bars(corpus, tmp_path):
    ours, theirs = pty.openpty()
    args = ["train", corpus, "--vocab-size", "400", "-o", tmp_path / "o"]
    subprocess.run(
        [*CLI, *args],
        stderr=theirs,
        check=True,
        env=os.environ | {"TQDM_NCOLS": "90", "TQDM_NROWS": "9"},
    )
    os.close(theirs)
    shown = b""
    while b"Wrote" not in shown:
        shown += os.read(ours, 65536)
    os.close(ours)
    assert b"B/s 100%|" in shown


def test_encode_and_decode(trained, tmp_path):
    output, text = trained[0], f"import é\n{END}"
    ids = run_cli("encode", output, input=text).stdout
    assert ids == " ".join(map(str, ray_bpe.load(output).encode(text))) + "\n"
    (tmp_path / "ids.txt").write_text(ids)
    assert run_cli("decode", output, tmp_path / "ids.txt").stdout == text
    assert "no id 500" in run_cli("decode", output, input="1 500", code=1).stderr
    assert "'x' is not an id" in run_cli("decode", output, input="1 x", code=1).stderr


def test_the_quickstart(tmp_path):
    run_cli("train", "--config", "configs/quickstart.yaml", "-o", tmp_path / "o", cwd=ROOT)
    assert ray_bpe.load(tmp_path / "o").vocab_size == 2000


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("x --output o", "vocab_size is not set"),
        ("x --vocab-size many --output o", "vocab_size"),
        ("x --vocab-sise 300", "--vocab-size"),
        ("x --vocab-size 300 -o o --pattern gpt", "did you mean 'gpt2'"),
        ("x --vocab-size 300 -o o --regex (", "not a regular expression"),
        (r"x --vocab-size 300 -o o --regex (?=\w\K)", "may never advance"),
        ("x --vocab-size 300 -o o\udce9", "is not UTF-8"),
        (f"zip://*::{ROOT}/LICENSE --vocab-size 300 -o o", "not a zip file"),
        ("x --vocab-size 300 -o o --input-storage-option secret=hunter2", "is a secret"),
        ("no\x1b[2Jfile --vocab-size 300 -o o", r"no\x1b[2Jfile"),
    ],
)
def test_a_mistake_is_one_line(args, cause, tmp_path):
    result = subprocess.run(
        [*CLI, "train", *args.split()], capture_output=True, text=True, cwd=tmp_path
    )
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("Engine:")]
    assert result.returncode != 0
    assert line.startswith("Error: ")
    assert cause in line
    assert "hunter2" not in line
    # A job whose settings are sound has begun, and so has a status.
    left = [file.name for file in tmp_path.rglob("*") if file.is_file()]
    assert left == ["_status.json"] * args.startswith("no")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ray_bpe", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported
    assert imported.isdisjoint({"ray", "numba", "numpy", "pyarrow", "fsspec", "regex"})


def test_every_key_is_a_flag_and_is_documented():
    keys = set(settings_of(Config))
    flags = [flag for job in JOBS for flag in job.local.params]
    assert {flag.name for flag in flags} ^ keys == {
        "config",
        "sources",
        "recipes",
        "log_format",
        "as_json",
        "forms",
    }
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_file(encoding, tmp_path):
    text = "# é\r\ninputs: a.txt\r\nvocab_size: 32_000\r\nregex: x\r\nsplit_size: 2 MiB\r\nseed:"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    config = make_config(tmp_path / "c.yaml", pattern="o200k", vocab_size="300,400")
    assert config == Config(
        inputs=("a.txt",), vocab_size=(300, 400), pattern="o200k", split_size=2 << 20
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"vocab_sise: 300", "did you mean 'vocab_size'"),
        (b"vocab-size: 300", "did you mean 'vocab_size'"),
        (b"special: [x]", "did you mean 'special_tokens'"),
        (b"sources: [{name: a, wieght: 1}]", "did you mean 'weight'"),
        (b"vocab_size: 32,000", "commas separate sizes"),
        (b"vocab_size: 256,000", "commas separate sizes"),
        (b"workers: 1\nworkers: 2", "'workers' is given twice"),
        (b"workers: 0", "workers: "),
        (b"workers: true", "workers: "),
        (b"split_size: big", "not a size"),
        (b"encoding: klingon", "'klingon' is unknown"),
        (b"inputs:\n\t- a", "line 2, column 1"),
        (b"inputs: caf\xe9", "not UTF-8"),
        (b"- a", "key: value"),
    ],
)
def test_a_bad_file_names_its_cause(text, cause, tmp_path):
    (tmp_path / "c.yaml").write_bytes(text)
    with pytest.raises(RayBpeError, match=cause):
        make_spec(TrainSpec, tmp_path / "c.yaml")


def test_python_settings_are_checked_alike(corpus):
    with pytest.raises(ValueError, match="did you mean 'vocab_size'"):
        ray_bpe.train(corpus, vocabsize=300)
    with pytest.raises(ValueError, match="use 257 or more"):
        ray_bpe.train(corpus, vocab_size=256)


def test_secrets_are_not_stored(corpus, tmp_path):
    options = {"secret": "hunter2"}
    ray_bpe.train(corpus, vocab_size=300, output=tmp_path / "o", input_storage_options=options)
    assert run_record(tmp_path / "o")["settings"]["input_storage_options"] == {"secret": "***"}
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*.json"))


@pytest.mark.parametrize("secret", ["u:ab/cd", "u:p@ss", "TOKEN"])
def test_credentials_in_urls_are_hidden(secret):
    assert (
        redact(f"read https://{secret}@host/a?sig=1 failed") == "read https://***@host/a?*** failed"
    )
    for harmless in ("abfs://box@account/a", "http://host:80/a@b"):
        assert redact(harmless) == harmless


def test_storage_flags_add_to_the_files_options(tmp_path):
    (tmp_path / "c.yaml").write_text("output: 2026-13-01\ninput_storage_options: {a: 1, b: 1}")
    config = make_config(tmp_path / "c.yaml", input_storage_options={"b": 2})
    assert (config.output, config.input_storage_options) == ("2026-13-01", {"a": 1, "b": 2})
