import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
CLI = [sys.executable, "-m", "ray_bpe"]
END = "<|endoftext|>"
SMALL_NODE = {"object_store_memory": 200 << 20}


def run_cli(*args, code=0, timeout=300, **options):
    """Run `ray-bpe` as a process, and check its exit code."""
    result = subprocess.run(
        [*CLI, *map(str, args)], capture_output=True, encoding="utf-8", timeout=timeout, **options
    )
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    return result


def invoke(*args, input=None):
    """Run a command in this process, and return its output as a terminal would get it."""
    from click.testing import CliRunner

    from ray_bpe.cli import cli

    result = CliRunner().invoke(
        cli, list(map(str, args)), input, catch_exceptions=False, color=True
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def unavailable(reason):
    import pytest

    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def tokenizer_files(folder):
    """The files that must be the same in every run."""
    files = {p.name: p.read_bytes() for p in Path(folder).iterdir() if p.name != "run.json"}
    assert "model.json" in files
    return files


def run_record(folder):
    return json.loads((Path(folder) / "run.json").read_text())


def spelled(tokenizer):
    """Merges as the naive trainer gives them."""
    tokens = {i: token for token, i in tokenizer.vocab.items()}
    return [(tokens[left], tokens[right], count) for left, right, _, count in tokenizer.merges]


@contextlib.contextmanager
def running_cluster(**head):
    """Only the processes that this starts are ended."""
    from ray.cluster_utils import Cluster

    folders = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(folders)):
        cluster = Cluster(True, head_node_args={"include_dashboard": False, **SMALL_NODE, **head})
        try:
            yield cluster
        finally:
            cluster.shutdown()


def stored_counts(folder):
    """As DuckDB sums a folder from `ray-bpe count`."""
    import duckdb

    query = "select pretoken, sum(count) from read_parquet(?) group by pretoken"
    rows = duckdb.execute(query, [f"{folder}/**/*.parquet"]).fetchall()
    return {word.encode(): n for word, n in rows}


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
