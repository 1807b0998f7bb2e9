"""Running again: after damage, a failure or a change, and beside another run."""

import contextlib
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import s3fs

from ray_bpe.cli import cli
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.storage.versioned import NewerFormatError
from ray_bpe.token_shards.worker import TokenizingWorker

import stores
from helpers import CLI, ROOT, run_cli, running_cluster
from shard_readers import read_documents, shard_files, tokenize, write_jsonl
from submit_servers import Gate, wait_for


@pytest.fixture
def texts(real_documents, tmp_path):
    """Four files, each a split of its own."""
    (folder := tmp_path / "texts").mkdir()
    whole = "".join(real_documents)
    for i in range(4):
        documents = [whole[40_000 * i + 2000 * j :][:2000] for j in range(20)]
        write_jsonl(folder / f"late-{i}.jsonl", documents)
    return folder


@pytest.fixture
def run(small, texts, tmp_path, monkeypatch):
    """Runs the job, and returns the numbers of the splits that it encoded."""
    encoded, write = [], TokenizingWorker._write
    monkeypatch.setattr(
        TokenizingWorker, "_write", lambda w, task: encoded.append(int(task.name)) or write(w, task)
    )

    def run(output="o", tokenizer=small, **settings):
        encoded.clear()
        tokenize(tokenizer, texts, tmp_path / output, **{"shard_size": "50kB"} | settings)
        return sorted(encoded)

    return run


def test_only_missing_and_damaged_files_are_made_again(run, tmp_path):
    assert run() == [0, 1, 2, 3]
    output = tmp_path / "o"
    clean, manifest = shard_files(output), (output / "manifest.json").read_text()
    assert run() == []
    (output / "shard-00001-00000.idx").unlink()
    (output / "shard-00003-00000.bin").write_bytes(clean["shard-00003-00000.bin"][::-1])
    (output / "_receipts/00002.json").write_text("{")
    (output / "manifest.json").write_text("")
    (output / ".shard-0a.partial").write_text("of a worker that was killed")
    inodes = {path.name: path.stat().st_ino for path in output.glob("shard-*")}
    assert run() == [1, 2, 3]
    assert (shard_files(output), (output / "manifest.json").read_text()) == (clean, manifest)
    written = [name for name in clean if inodes.get(name) != (output / name).stat().st_ino]
    assert written == ["shard-00001-00000.idx", "shard-00003-00000.bin"]
    assert not list(output.glob(".*"))


def test_a_mended_file_costs_only_its_own_split(run, texts, tmp_path):
    last = texts / "late-3.jsonl"
    good = last.read_bytes()
    last.write_bytes(good + b"{\n")
    with pytest.raises(InputError, match="line 21"):
        run(workers=1)
    assert not (tmp_path / "o/manifest.json").exists()
    assert run_cli("status", tmp_path / "o").stdout.startswith("failed")
    last.write_bytes(good)
    assert run(overwrite=True) == [3]
    run("clean")
    assert shard_files(tmp_path / "o") == shard_files(tmp_path / "clean")


@pytest.mark.parametrize("change", ["input", "tokenizer", "layout", "eos"])
def test_a_change_needs_overwrite_and_leaves_no_old_shard(change, run, texts, tmp_path):
    run()
    old = shard_files(tmp_path / "o")
    settings = {
        "input": {},
        "tokenizer": {"tokenizer": ROOT / "tests/fixtures/release-facc091/output"},
        "layout": {"layout": "parquet"},
        "eos": {"no_eos": True},
    }[change]
    if change == "input":
        (texts / "late-1.jsonl").unlink()
    with pytest.raises(ConfigError, match="--overwrite"):
        run(**settings)
    assert shard_files(tmp_path / "o") == old
    run(overwrite=True, **settings)
    run("clean", **settings)
    assert shard_files(tmp_path / "o") == shard_files(tmp_path / "clean") != old


def test_shards_that_were_copied_with_their_manifest_are_known(run, tmp_path):
    run()
    shutil.rmtree(tmp_path / "o/_receipts")
    run()
    assert len(read_documents(tmp_path / "o")) == 80


def test_a_foreign_or_newer_manifest_is_left_alone(run, tmp_path):
    (tmp_path / "o").mkdir()
    (tmp_path / "o/manifest.json").write_text("{}")
    with pytest.raises(ConfigError, match="--overwrite"):
        run()
    (tmp_path / "o/manifest.json").write_text('{"format": "ray_bpe.manifest", "version": 99}')
    with pytest.raises(NewerFormatError):
        run(overwrite=True)


def test_an_output_among_the_inputs_is_not_read(run):
    run("texts/o")
    assert run("texts/o") == []


def test_of_two_racing_runs_one_has_the_folder(small, texts, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        runs = [
            threads.submit(tokenize, small, texts, tmp_path / "o", shard_size=size)
            for size in ("9kB", "50kB")
        ]
    assert {type(run.exception()) for run in runs} == {type(None), ConfigError}
    assert len(read_documents(tmp_path / "o")) == 80


def test_a_job_on_ray_from_s3_to_s3_outlives_a_worker(small, texts, run, tmp_path):
    run("clean")
    with contextlib.ExitStack() as stack:
        endpoint = "http://{}:{}".format(*stack.enter_context(stores.s3_server()))
        s3 = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
        s3.mkdir("data")
        s3.pipe({f"data/texts/{path.name}": path.read_bytes() for path in texts.iterdir()})
        gate = stack.enter_context(contextlib.closing(Gate(endpoint)))
        cluster = stack.enter_context(running_cluster(num_cpus=2))
        command = [
            *(*CLI, "tokenize", small, "s3://data/texts", "--output", "s3://data/o"),
            *("--layout", "megatron", "--shard-size", "50kB", "--address", cluster.address),
            f"--input-storage-option=endpoint_url={gate.url}",
            f"--output-storage-option=endpoint_url={endpoint}",
        ]
        job = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(job.kill)
        # Then both workers are in the middle of a split.
        wait_for(lambda: len(gate.held) == 2 or job.poll() is not None)
        assert job.poll() is None, job.stderr.read()
        status = json.loads(s3.cat("data/o/_status.json"))
        assert (status["phase"], status["unit"]) == ("tokenizing", "bytes")
        next(
            process
            for process in psutil.Process().children(recursive=True)
            if process.pid != job.pid
            and gate.server_address in (link.raddr for link in process.net_connections())
        ).kill()
        gate.opened.set()
        log = job.communicate(timeout=180)[1]
        assert job.returncode == 0 and "A worker was lost" in log, log
        s3.get("data/o/", str(tmp_path / "o"), recursive=True)
    assert shard_files(tmp_path / "o") == shard_files(tmp_path / "clean")
    assert len(read_documents(tmp_path / "o")) == 80


def test_a_submitted_job_brings_all_that_it_needs(small, texts, run, tmp_path, monkeypatch):
    """The job server is left out: the job's command runs here, in the folder that was packed."""
    server = mock.MagicMock(address="head", **{"find.return_value": ("id", False)})
    server.start = lambda _, command, package, *more: run_cli(
        *command.partition("-m ray_bpe")[2].split(), cwd=package.parent
    )
    monkeypatch.setattr("ray_bpe.jobs.submitted.JobServer", lambda address: server)
    flags = ["--layout=megatron", "--shard-size=50kB", "--address=head", f"-o{tmp_path}/job"]
    cli.main(
        ["submit", "tokenize", *map(str, (small, texts)), *flags, "--no-wait"], "", None, False
    )
    run("clean")
    assert shard_files(tmp_path / "job") == shard_files(tmp_path / "clean")
    with pytest.raises(ConfigError, match="tokenizer: mine is a relative path"):
        cli.main(["submit", "tokenize", "mine", str(texts), *flags], standalone_mode=False)
