"""Only what changed is counted again, an error saves the finished work, and runs may race."""

import gzip
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.counts.worker import CountWorker
from ray_bpe.jobs import stages
from ray_bpe.jobs.count import Count
from ray_bpe.storage import lease

import naive
from helpers import CLI, run_cli, run_record, stored_counts, tokenizer_files
from texts import PATTERNS


@pytest.fixture
def folder(real_documents, tmp_path):
    """Each of its 25 files is one split."""
    (tmp_path / "in").mkdir()
    for number, text in enumerate(real_documents):
        (tmp_path / f"in/{number:02}.txt").write_text((text * 9)[:9000], "utf-8")
    return tmp_path / "in"


@pytest.fixture
def train(folder, tmp_path):
    """It checks the result against a run with no checkpoint, and returns the splits counted."""

    def train(**more):
        settings = {"vocab_size": 400, "split_size": "10kB", "overwrite": True, "workers": 2} | more
        ray_bpe.train(folder, output=tmp_path / "out", **settings)
        ray_bpe.train(folder, output=tmp_path / "clean", no_checkpoint=True, **settings)
        assert tokenizer_files(tmp_path / "out") == tokenizer_files(tmp_path / "clean")
        facts, clean = run_record(tmp_path / "out"), run_record(tmp_path / "clean")
        assert facts["sources"] == clean["sources"]
        return facts["splits_counted"]

    return train


@pytest.mark.parametrize("name", ["00-first.txt", "12-middle.txt", "zz-last.txt"])
def test_a_new_file_alone_is_counted(name, train, folder):
    assert train() == 25
    (folder / name).write_text("brand new words " * 500)
    assert train(split_size="1MB") == 1


def test_a_changed_or_removed_file_costs_only_its_part(train, folder):
    train(checkpoint_interval=0)
    (folder / "03.txt").write_text("other words " * 700)
    assert train() == 1
    (folder / "04.txt").unlink()
    assert train() == 0


def test_the_other_files_of_a_spoilt_part_are_counted_again(train, folder):
    train(workers=1)
    (folder / "04.txt").unlink()
    assert train() == 24


@pytest.mark.parametrize("remedy", ["repair", "skip", "skip and add"])
def test_a_bad_byte_in_the_last_file_does_not_cost_the_others(remedy, train, folder):
    (folder / "24.txt").write_bytes(b"fine so far " * 700 + b"\xff")
    with pytest.raises(RayBpeError, match=r"24\.txt is not valid"):
        train(workers=1)
    if remedy == "repair":
        (folder / "24.txt").write_text("fine")
    if "add" in remedy:
        (folder / "10b.txt").write_text("more " * 1800)
    assert train(on_invalid="skip" if "skip" in remedy else "error") == 1 + ("add" in remedy)


def test_parts_that_met_bad_text_serve_only_the_same_treatment(train, folder):
    (folder / "24.txt").write_bytes(b"bad \xff bytes " * 700)
    train(on_invalid="skip", checkpoint_interval=0)
    assert train(on_invalid="replace") == 1
    with pytest.raises(RayBpeError, match="not valid"):
        train()


def test_a_split_that_fails_halfway_leaves_no_trace(train, folder):
    """The archive has several blocks of text, but is too small to be given out first."""
    data = gzip.compress(b"brand new words " * 200_000)
    (folder / "zz.txt.gz").write_bytes(data[:-20])
    with pytest.raises(RayBpeError, match="truncated"):
        train(workers=1)
    (folder / "zz.txt.gz").unlink()
    assert train() == 0


def test_files_rewritten_during_counting_are_named_and_never_mixed(train, folder, monkeypatch):
    count = CountWorker.count

    def rewrite_all_at_the_tenth(self, target, number, *more):
        for path in folder.iterdir() if number == 10 else ():
            path.write_text(path.read_text("utf-8").replace("e", "z"), "utf-8")
            os.utime(path, (1, 1))
        return count(self, target, number, *more)

    with monkeypatch.context() as patch, pytest.raises(RayBpeError, match=r"10\.txt"):
        patch.setattr(CountWorker, "count", rewrite_all_at_the_tenth)
        train(workers=1, checkpoint_interval=0)
    assert train() == 25


def expected_counts(folder):
    return naive.count([path.read_text("utf-8") for path in folder.iterdir()], PATTERNS["gpt2"])


def test_count_adds_a_file_to_its_output(folder, tmp_path, caplog):
    settings = {"inputs": folder, "output": tmp_path / "counts", "overwrite": True}
    ray_bpe.count(**settings)
    before = set(tmp_path.rglob("*.parquet"))
    (folder / "new.txt").write_text("brand new words")
    ray_bpe.count(**settings)
    assert before < set(tmp_path.rglob("*.parquet"))
    assert stored_counts(tmp_path / "counts") == expected_counts(folder)


def race(*runs):
    """Return the messages of those that lost."""
    with ThreadPoolExecutor(len(runs)) as threads:
        errors = [future.exception() for future in [threads.submit(run) for run in runs]]
    assert all(error is None or isinstance(error, RayBpeError) for error in errors)
    return [str(error) for error in errors if error]


def test_racing_counts_leave_usable_counts(folder, tmp_path, rng):
    expected, clean = expected_counts(folder), ray_bpe.train(folder, vocab_size=300)
    for output in (tmp_path / str(number) for number in range(6)):
        configs = [
            {
                "inputs": folder,
                "output": output,
                "split_size": rng.choice([3000, 10_000, 10**6]),
                "checkpoint_interval": rng.choice([0, 0.01, 100]),
            }
            for _ in range(3)
        ]
        assert race(*(lambda config=config: ray_bpe.count(**config) for config in configs)) == []
        assert stored_counts(output) == expected
        assert ray_bpe.train(counts=output, vocab_size=300).merges == clean.merges


def test_of_racing_counts_of_other_inputs_one_wins_whole(folder, tmp_path, monkeypatch):
    work = Count.work

    def overtaken(job):
        monkeypatch.setattr(Count, "work", work)
        ray_bpe.count(folder / "03.txt", output=tmp_path / "c")
        return work(job)

    monkeypatch.setattr(Count, "work", overtaken)
    with pytest.raises(RayBpeError, match="from other inputs or settings"):
        ray_bpe.count(inputs=folder, output=tmp_path / "c")
    text = (folder / "03.txt").read_text("utf-8")
    assert stored_counts(tmp_path / "c") == naive.count([text], PATTERNS["gpt2"])


def test_racing_processes_train_one_whole_tokenizer(corpus, clean_files, tmp_path):
    command = [*CLI, "train", corpus, "--vocab-size", "500", "-o", tmp_path / "out"]
    runs = [subprocess.Popen([*command, "--checkpoint-interval", "0.01"]) for _ in range(2)]
    assert [run.wait(timeout=300) for run in runs] == [0, 0]
    assert tokenizer_files(tmp_path / "out") == clean_files


def test_of_racing_runs_with_other_settings_one_wins_whole(folder, tmp_path):
    for output in (tmp_path / str(number) for number in range(5)):
        runs = [
            lambda size=size, output=output: ray_bpe.train(folder, vocab_size=size, output=output)
            for size in (300, 301)
        ]
        (lost,) = race(*runs)
        assert "holds another tokenizer" in lost
        size = ray_bpe.load(output).vocab_size
        ray_bpe.train(folder, vocab_size=size, output=tmp_path / "clean", overwrite=True)
        assert tokenizer_files(output) == tokenizer_files(tmp_path / "clean")


def test_the_lease_of_a_dead_run_is_taken_over(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.lease-0a").write_text("another")
    ray_bpe.train(folder, vocab_size=300, output=tmp_path / "out")
    assert ".lease-0a" not in tokenizer_files(tmp_path / "out")


def test_a_poller_can_tell_which_run_a_status_describes(folder, tmp_path, monkeypatch):
    def status():
        return json.loads((tmp_path / "out.checkpoint/_status.json").read_text())

    ray_bpe.train(folder, vocab_size=300, output=tmp_path / "out")
    old, seen, find_sources = status(), [], stages.find_sources
    assert old["run"] == run_record(tmp_path / "out")["run"]
    monkeypatch.setattr(
        stages, "find_sources", lambda *a: seen.append(status()) or find_sources(*a)
    )
    ray_bpe.train(folder, vocab_size=300, output=tmp_path / "out")
    assert (seen[0]["phase"], status()["phase"]) == ("planning", "done")
    assert seen[0]["run"] == status()["run"] != old["run"]
    assert status()["run"] in run_cli("status", tmp_path / "out").stdout
