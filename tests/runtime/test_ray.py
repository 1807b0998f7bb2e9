"""Runs on real Ray: engines, resources, and stopping."""

import contextlib
import gzip
import ipaddress
import signal
import subprocess
import sys

import psutil
import pytest

import ray_bpe

from helpers import (
    CLI,
    SMALL_NODE,
    run_cli,
    run_record,
    running_cluster,
    tokenizer_files,
    wait_until,
)


def train_args(corpus, output, *more):
    return ["train", corpus, "--vocab-size", 500, "--output", output, "--split-size", "99kB", *more]


@contextlib.contextmanager
def started(*args):
    process = subprocess.Popen([*CLI, *map(str, args)], stderr=subprocess.PIPE, text=True)
    try:
        yield process
    finally:
        process.terminate()
        process.communicate(timeout=60)


@pytest.fixture
def endless(tmp_path):
    """A small archive that takes minutes to count."""
    path = tmp_path / "endless.txt.gz"
    path.write_bytes(gzip.compress(b"ab cd " * 2_000_000) * 2000)
    return path


def is_counting(output):
    status = output.with_suffix(".checkpoint") / "_status.json"
    return status.exists() and "counting" in status.read_text()


def test_a_cluster_with_too_few_cpus_uses_those_it_has(cluster, corpus, clean_files, tmp_path):
    flags = "--address", cluster.address, "--workers", 5, "--merge-workers", 5
    result = run_cli(*train_args(corpus, tmp_path / "o", *flags))
    assert result.stderr.startswith("Engine: Ray actors")
    assert "Going on with 3 of 5 workers" in result.stderr
    assert tokenizer_files(tmp_path / "o") == clean_files


def test_sentencepiece_gives_the_same_files_as_on_threads(cluster, corpus, tmp_path):
    options = ["default", "split_by_whitespace=false"]  # with a map and a veto, which must travel
    flags = "--sentencepiece", options[0], "--sentencepiece", options[1], "--workers", 2
    run_cli(*train_args(corpus, tmp_path / "o", *flags, "--address", cluster.address))
    ray_bpe.train(corpus, sentencepiece=options, vocab_size=500, output=tmp_path / "threads")
    assert tokenizer_files(tmp_path / "o") == tokenizer_files(tmp_path / "threads")


def test_a_connected_program_uses_its_ray(cluster, tmp_path):
    (path := tmp_path / "text.txt").write_text(
        "中文 é 文字 ab 七 中文 字 丁 " * 40 + "上 下", "utf-8"
    )
    settings = {"vocab_size": 275, "unit": "unicode", "primary_vocab_ratio": 0.4, "split_size": 99}
    settings["merge_workers"] = 3
    program = f"""
import ray, ray_bpe
ray.init({cluster.address!r})
ray_bpe.train({str(path)!r}, output={str(tmp_path / "ray")!r}, **{settings!r})
assert ray.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
    ray_bpe.train(path, output=tmp_path / "threads", **settings)
    assert tokenizer_files(tmp_path / "ray") == tokenizer_files(tmp_path / "threads")
    assert (run_record(tmp_path / "ray")["engine"], run_record(tmp_path / "ray")["workers"]) == (
        "ray",
        3,
    )


def test_ten_shards_sum_in_a_tree_and_a_grid(corpus, tmp_path):
    """The grid has three columns and a shard to spare. Some windows pass the bound, and narrow."""
    settings = {"vocab_size": 3000, "worker_memory": "1MB"}
    with running_cluster(num_cpus=10) as cluster:
        flags = "--address", cluster.address, "--workers", 10, "--merge-workers", 10
        flags += "--vocab-size", 3000, "--worker-memory", "1MB"
        run_cli("train", corpus, "-o", tmp_path / "ray", *flags)
    ray_bpe.train(corpus, output=tmp_path / "threads", **settings)
    assert tokenizer_files(tmp_path / "ray") == tokenizer_files(tmp_path / "threads")
    record = run_record(tmp_path / "ray")
    assert record["shards"] == 10 and record["calls"]["sum of _piece"]["peer_bytes"]
    assert any(round["depth"] for round in record["round_details"])


def test_bad_data_on_a_worker_is_one_line(cluster, tmp_path):
    (tmp_path / "bad.txt").write_bytes(b"ab\xff")
    args = train_args(tmp_path / "bad.txt", tmp_path / "o", "--address", cluster.address)
    assert "not valid UTF-8 at byte 2" in run_cli(*args, code=1).stderr.splitlines()[-1]


def test_an_input_that_only_the_driver_has(cluster, tmp_path):
    (tmp_path / "text.txt").write_text("abab")
    # Each process sees its own working folder here, as each node sees its own disk.
    args = train_args("/proc/self/cwd/text.txt", tmp_path / "o", "--address", cluster.address)
    assert "only on the driver's disk" in run_cli(*args, code=1, cwd=tmp_path).stderr


def test_a_cluster_that_starts_empty(corpus, clean_files, tmp_path):
    with running_cluster(num_cpus=0) as cluster:
        args = train_args(corpus, tmp_path / "o", "--address", cluster.address)
        message = run_cli(*args, "--workers", 4, "--worker-timeout", 1, code=75).stderr
        assert "wanted 4 workers with 1 CPU each, but 0 became available" in message
        with started(*args) as process:
            wait_until(lambda: is_counting(tmp_path / "o"))
            cluster.add_node(num_cpus=2, wait=False, **SMALL_NODE)
            assert process.wait(timeout=180) == 0
    assert tokenizer_files(tmp_path / "o") == clean_files


def test_a_local_ray_is_on_loopback_and_ends_with_sigterm(endless, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    with started(*train_args(endless, tmp_path / "o", "--address", "local")) as process:

        def family():
            return psutil.Process(process.pid).children(recursive=True)

        def shard_is_up():
            with contextlib.suppress(psutil.Error):
                return any("ShardActor" in " ".join(child.cmdline()) for child in family())

        wait_until(shard_is_up)
        children = family()
        ids = {process.pid, *(child.pid for child in children)}
        sockets = [s for s in psutil.net_connections() if s.pid in ids and s.status == "LISTEN"]
        addresses = [ipaddress.ip_address(s.laddr.ip.removeprefix("::ffff:")) for s in sockets]
        assert addresses
        assert all(address.is_loopback for address in addresses)
        process.terminate()
        assert process.wait(timeout=60) == 128 + signal.SIGTERM
    left = psutil.wait_procs(children, timeout=30)[1]
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []


def test_ctrl_c_stops_threads(endless, tmp_path):
    with started(*train_args(endless, tmp_path / "o")) as process:
        wait_until(lambda: is_counting(tmp_path / "o"))
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 128 + signal.SIGINT
        assert "Traceback" not in process.stderr.read()
    assert run_cli("status", tmp_path / "o").stdout.startswith("stopped")
