"""What each release's docs showed still works, and what each release stored still opens.

The releases themselves made every file in fixtures/release-*, from `fixed`. Never make them again.
"""

import inspect
import json
import shutil

import pytest

import ray_bpe
from ray_bpe.cli import cli

import fixed
import surface
from helpers import ROOT, run_record, stored_counts, tokenizer_files

FIRST, SECOND = (ROOT / f"tests/fixtures/release-{commit}" for commit in ("facc091", "34f13bd"))
COUNTS = ROOT / "tests/fixtures/checkpoint-v1"
REQUIRED = repr(inspect.Parameter.empty)
# `run.json` lists the settings of its own job. These were never among those of `train`.
OF_OTHER_JOBS = ("tokenizer", "layout", "shard_size", "id_bits", "no_eos", "match_specials", "keep")


@pytest.fixture(params=[FIRST, SECOND], ids=lambda folder: folder.name)
def released(request):
    return json.loads((request.param / "surface.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the second release's folders, as the working folder."""
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "stored"))
    return tmp_path / "stored"


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != "_status.json")
    return {file.relative_to(folder): file.read_bytes() for file in files}


def assert_same_tokenizer(new, old):
    """`model.json` may be of another version, and Hugging Face's settings may have more keys."""
    files = [tokenizer_files(folder) | {"model.json": b""} for folder in (new, old)]
    settings = [json.loads(each.pop("tokenizer_config.json")) for each in files]
    files[0].pop("removed_tokens.tsv", None)  # which is new
    assert files[0] == files[1]
    assert settings[0] | settings[1] == settings[0]
    assert ray_bpe.load(new / "model.json")._model == ray_bpe.load(old / "model.json")._model


def test_python_names_take_the_arguments_that_they_took(released):
    names = surface.python_names()
    for name, then in released["python_names"].items():
        if name.startswith("Config."):  # no doc showed a member, and its keys are checked below
            continue
        then, now = then or [], names[name] or []
        positional = [p for p in then if p["kind"].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert [p for p in then if p not in now] == [], name
        assert [p for p in now if p not in then and p["default"] == REQUIRED] == [], name


def test_every_flag_is_still_accepted(released):
    then, now = released["flags"], surface.flags()
    for flag, old in then.items():
        assert now[flag]["takes_value"] == old["takes_value"], flag
        assert now[flag]["repeats"] >= old["repeats"], flag
        assert now[flag]["required"] <= old["required"], flag
    commands = {flag.split()[0] for flag in then}
    added = [flag for flag in now.keys() - then.keys() if flag.split()[0] in commands]
    assert [flag for flag in added if now[flag]["required"]] == []


def test_every_config_key_keeps_its_default(released):
    now = surface.config_defaults()
    assert {key: now[key] for key in released["config_defaults"]} == released["config_defaults"]


def test_json_documents_keep_their_keys(released):
    for name, now in surface.outputs().items():
        gone = set(released.get(f"{name}_keys", ())) - set(now)
        assert gone <= {f"/settings/{key}" for key in OF_OTHER_JOBS}, name


def test_the_first_releases_output_is_made_again_recognised_and_resumed(tmp_path, caplog):
    shutil.copytree(FIRST / "output.checkpoint", tmp_path / "out.checkpoint")
    ray_bpe.train(counts=COUNTS, vocab_size=265, output=tmp_path / "out")
    assert_same_tokenizer(tmp_path / "out", FIRST / "output")
    assert run_record(tmp_path / "out")["rounds"] == 0
    shutil.copytree(FIRST / "output", tmp_path / "old")
    with caplog.at_level("INFO", "ray_bpe"):
        ray_bpe.train(counts=COUNTS, vocab_size=265, output=tmp_path / "old")
    assert "already holds the result" in caplog.text


@pytest.mark.parametrize("name", fixed.METHODS)
def test_an_output_is_recognised_and_made_again(name, stored):
    ray_bpe.train(output=name, **fixed.METHODS[name])
    assert snapshot(stored / name) == snapshot(SECOND / name)
    ray_bpe.train(output="new", **fixed.METHODS[name])
    assert_same_tokenizer(stored / "new", SECOND / name)


@pytest.mark.parametrize("name", ["plain", "parity", "superwords"])
def test_a_finished_checkpoint_leaves_nothing_to_do(name, stored):
    ray_bpe.train(output="new", checkpoint=f"{name}.checkpoint", **fixed.METHODS[name])
    assert_same_tokenizer(stored / "new", SECOND / name)
    assert [run_record("new")[key] for key in ("splits_counted", "rounds")] == [0, 0]


@pytest.mark.parametrize("name", fixed.SETTINGS)
def test_an_unfinished_checkpoint_resumes(name, stored):
    found = ray_bpe.train(output="new", checkpoint=f"unfinished/{name}", **fixed.SETTINGS[name])
    expected = json.loads((SECOND / "unfinished/merges.json").read_text())[name]
    assert list(map(list, found.merges)) == expected
    old_parts = {*(SECOND / "unfinished" / name).rglob("_part-*")}
    parts = {*(stored / "unfinished" / name).rglob("_part-*")}
    assert len(parts) - run_record("new")["splits_counted"] == len(old_parts) == 2
    assert run_record("new")["splits_counted"] < {"sampled": 5}.get(name, 7)


def test_merges_of_an_old_sample_do_not_serve_a_new_one(stored):
    settings = fixed.SETTINGS["sampled"]
    old = ray_bpe.train(checkpoint="unfinished/sampled", **settings)
    shutil.rmtree("unfinished/sampled/counts")
    new = ray_bpe.train(checkpoint="unfinished/sampled", **settings)
    assert old.merges != new.merges == ray_bpe.train(**settings).merges


def test_a_half_written_output_is_finished(stored):
    ray_bpe.train(output="unfinished/output", **fixed.METHODS["plain"])
    assert_same_tokenizer(stored / "unfinished/output", SECOND / "plain")


@pytest.mark.parametrize("name", ["counts", "text-counts"])
def test_counts_train(name, stored):
    assert ray_bpe.train(counts=name, vocab_size=300).merges == ray_bpe.load("plain").merges


def test_counts_are_kept_by_the_same_command(stored):
    ray_bpe.count("fixed://corpus", output="counts")
    assert {*snapshot(stored / "counts")} == {*snapshot(SECOND / "counts")}
    assert stored_counts("counts") == stored_counts(SECOND / "text-counts")


@pytest.mark.parametrize("name", ["megatron", "datatrove", "parquet", "unfinished/shards"])
def test_shards_are_recognised(name, stored):
    layout = name.replace("unfinished/shards", "megatron")
    ray_bpe.tokenize("plain", output=name, layout=layout, **fixed.SHARDS)
    assert snapshot(stored / name) == snapshot(SECOND / layout)


def test_pruning_gives_the_same_tokenizer_and_map(stored):
    command = "prune plain --input fixed://corpus/0.txt --vocab-size 280 --output new"
    cli.main(command.split(), standalone_mode=False)
    assert_same_tokenizer(stored / "new", SECOND / "pruned")
