"""Resuming, changed inputs, damage, and stored formats."""

import json
import os
import re
import shutil

import pytest

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.bpe import coordinator_server
from ray_bpe.bpe.rounds import read_merges
from ray_bpe.bpe.shard_server import ShardServer
from ray_bpe.counts.worker import CountWorker
from ray_bpe.jobs.status import read_status
from ray_bpe.storage import requests
from ray_bpe.storage.location import Location

import fixed
import flaky
import naive
from helpers import ROOT, run_record, spelled, tokenizer_files

FIXTURE = ROOT / "tests/fixtures/checkpoint-v1"


@pytest.fixture
def run(corpus, tmp_path):
    """Trains again and again into one place, with a part for each split."""

    def run(inputs=corpus, **changes):
        settings = {
            "vocab_size": 500,
            "split_size": "100kB",
            "checkpoint_interval": 0,
            "workers": 2,
        }
        ray_bpe.train(inputs, output=tmp_path / "out", overwrite=True, **settings | changes)
        return tokenizer_files(tmp_path / "out"), run_record(tmp_path / "out")

    return run


def part_files(tmp_path):
    return sorted(tmp_path.glob("out.checkpoint/counts/*/part-*.parquet"))


def test_an_interrupted_run_resumes_with_any_workers(run, clean_files, tmp_path, monkeypatch):
    count = CountWorker.count

    def fail_late(self, target, index, *more):
        if index == 5:
            raise ZeroDivisionError
        return count(self, target, index, *more)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CountWorker, "count", fail_late)
        run(workers=1)
    assert read_status(str(tmp_path / "out"), {}).phase == "failed"
    assert len(part_files(tmp_path)) == 5
    files, facts = run(workers=3, split_size="1MB")
    assert (files, facts["splits_counted"]) == (clean_files, 1)
    assert read_status(str(tmp_path / "out"), {}).phase == "done"


def test_stored_merges_serve_the_same_and_a_larger_size(run, clean_files):
    run(vocab_size=400)
    files, facts = run()
    assert (files, facts["splits_counted"]) == (clean_files, 0)
    assert sum(round["merges"] for round in facts["round_details"]) == 100
    assert run()[1]["rounds"] == 0


def test_a_late_part_from_a_worker_given_up_for_dead_is_not_counted_twice(
    run, clean_files, tmp_path
):
    run()
    both = sorted(tmp_path.glob("out.checkpoint/counts/*/*part-*"))
    late = {path: path.read_bytes() for path in both[4:]}
    for path in both:
        path.unlink()
    run(checkpoint_interval=1000)
    for path, data in late.items():
        path.write_bytes(data)
    shutil.rmtree(tmp_path / "out.checkpoint/merges")
    assert run()[0] == clean_files


@pytest.mark.parametrize("damage", ["truncated", "flipped", "footer", "record", "empty"])
def test_a_damaged_part_is_counted_again(damage, run, clean_files, tmp_path, caplog):
    run()
    victim = part_files(tmp_path)[0]
    if damage == "record":
        victim = next(victim.parent.glob("_part-*"))
    data = victim.read_bytes()
    victim.write_bytes(
        {
            "truncated": data[:-50],
            "flipped": data[:500] + bytes([data[500] ^ 1]) + data[501:],
            "footer": re.sub(rb'("bucket_starts": \[\s*)0', rb"\g<1>1", data),
            "record": data.replace(b'"documents": ', b'"documents": 1'),
            "empty": b"",
        }[damage]
    )
    shutil.rmtree(tmp_path / "out.checkpoint/merges")
    files, facts = run()
    assert (files, facts["splits_counted"]) == (clean_files, 1)
    assert "counted again" in caplog.text


def test_damaged_merges_are_learned_again(run, clean_files, tmp_path):
    run()
    (path,) = tmp_path.glob("out.checkpoint/merges/*")
    path.write_text(re.sub(r'"rows": ?".', '"rows": "B', path.read_text()))
    files, facts = run()
    assert files == clean_files
    assert facts["rounds"] > 0


def test_changes_are_named_and_never_mixed_in(run, tmp_path, caplog):
    (path := tmp_path / "in.txt").write_text("ab ab cd")
    run(path)
    path.write_text("cd cd ab")
    os.utime(path, (1, 1))
    run(path)
    assert f"{path} changed" in caplog.text
    assert ray_bpe.load(tmp_path / "out").merges[0][:2] == (99, 100)
    assert run(path, pattern="o200k")[1]["splits_counted"] == 1
    assert "pattern was 'gpt2' and is 'o200k'" in caplog.text
    assert run(path)[1]["splits_counted"] == 0


@pytest.mark.parametrize(
    "file", ["counts/*/_source.json", "merges/*", "counts/*/part-*", "counts/*/_part-*"]
)
def test_a_newer_format_is_refused_and_left_alone(file, run, tmp_path):
    run()
    path = next(tmp_path.glob(f"out.checkpoint/{file}"))
    path.write_bytes(newer := re.sub(rb'"version": ?\d', b'"version": 9', path.read_bytes()))
    with pytest.raises(RayBpeError, match=r"format version 9.*upgrade"):
        run(vocab_size=600)
    assert path.read_bytes() == newer


def test_a_stored_version_1_checkpoint_opens_whole():
    inventory = {b"low": 1, b" lower": 1, b" lowest": 1, " été".encode(): 2}
    assert spelled(ray_bpe.train(counts=FIXTURE, vocab_size=265)) == naive.train(inventory, 8)
    assert read_merges(Location.of(next(FIXTURE.glob("merges/*")))).merges[0].tolist() == [
        195,
        169,
        256,
        4,
    ]
    assert read_status(str(FIXTURE), {}).phase == "done"


@pytest.mark.parametrize("name", ["whole", "sampled", "custom"])
def test_an_unfinished_version_1_checkpoint_resumes(name, tmp_path, caplog):
    """Release 0.1.0 made these with `fixed.SETTINGS`, and was stopped before their last splits."""
    shutil.copytree(ROOT / f"tests/fixtures/unfinished-v1/{name}", tmp_path / "out.checkpoint")
    settings = fixed.SETTINGS[name] | {"overwrite": True}
    ray_bpe.train(output=tmp_path / "clean", **settings)
    caplog.set_level("INFO", "ray_bpe")
    ray_bpe.train(output=tmp_path / "out", **settings)
    resumed, clean = run_record(tmp_path / "out"), run_record(tmp_path / "clean")
    assert "Resuming: " in caplog.text
    # A new run takes another sample than that release began with.
    if name != "sampled":
        assert tokenizer_files(tmp_path / "out") == tokenizer_files(tmp_path / "clean")
        assert resumed["sources"] == clean["sources"]
        assert resumed["splits_counted"] == clean["splits_counted"] - fixed.SPLITS_BEFORE_THE_STOP
    released = json.loads((ROOT / "tests/fixtures/unfinished-v1/digests.json").read_text())
    assert resumed["files"]["tokenizer.json"] == released[name]["tokenizer.json"]


def test_a_stored_version_2_checkpoint_opens_whole(tmp_path):
    """It also holds the hash of the buckets in place: five shards each read their own range."""
    fixture, settings = ROOT / "tests/fixtures/counts-v2", fixed.SETTINGS["whole"]
    clean = ray_bpe.train(**settings)
    assert ray_bpe.train(counts=fixture, vocab_size=300, workers=5).merges == clean.merges
    shutil.copytree(fixture, tmp_path / "out.checkpoint")
    assert ray_bpe.train(output=tmp_path / "out", **settings).merges == clean.merges
    assert run_record(tmp_path / "out")["splits_counted"] == 0


def test_where_checkpoints_go(run, tmp_path):
    run(no_checkpoint=True)
    run(checkpoint=tmp_path / "elsewhere")
    assert {path.name for path in tmp_path.iterdir()} == {"out", "elsewhere"}
    with pytest.raises(RayBpeError, match="must not be inside"):
        run(checkpoint=tmp_path / "out/inner")


def test_storage_that_keeps_failing_ends_with_the_cause(corpus, monkeypatch):
    monkeypatch.setattr(requests, "BACKOFF_SECONDS", (0, 0))
    options = {"odds": 1, "password": "hunter2"}
    with pytest.raises(RayBpeError, match="injected") as error:
        ray_bpe.train(flaky.url(corpus), vocab_size=300, input_storage_options=options)
    assert "hunter2" not in str(error.value)


def test_bad_data_is_not_retried(tmp_path, monkeypatch):
    (tmp_path / "bad.txt").write_bytes(b"\xff")
    calls, count = [], CountWorker.count
    monkeypatch.setattr(CountWorker, "count", lambda *args: calls.append(1) or count(*args))
    with pytest.raises(RayBpeError, match="not valid UTF-8"):
        ray_bpe.train(tmp_path / "bad.txt", vocab_size=300)
    assert len(calls) == 1


@pytest.mark.parametrize("method", ["count", "flush", "load", "ask"])
def test_repeated_loss_ends_with_the_cause(method, run, monkeypatch):
    def run_out(*args):
        raise MemoryError

    owner = {"load": ShardServer, "ask": coordinator_server}.get(method, CountWorker)
    monkeypatch.setattr(owner, method, run_out)
    with pytest.raises(
        RayBpeError, match=r"lost 6 times on (.*corpus.txt|one round|the shard).*out of memory"
    ):
        run(checkpoint_interval=1000)
