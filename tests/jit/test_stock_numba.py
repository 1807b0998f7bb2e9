"""With RAY_BPE_JIT=numba, kernels give the same results, and nothing of our compiler runs."""

import os

import kernel_tests
from helpers import run_cli, run_record, running_cluster, tokenizer_files

# Compiling takes most of the time, so each long test of training keeps to one rule for ties.
SKIPPED = ["every_cut", "derived_cuts", "tiny_bounds and largest", "naive_trainer and smallest"]
OURS_STAYED_IDLE = """
import sys
from ray_bpe.jit import loader
assert not {"ray_bpe.jit.compiler", "ray_bpe.jit.entry"} & set(sys.modules)
assert loader._engine.cache_info().misses == loader._hints.cache_info().misses == 0
"""


def test_every_kernel_passes():
    kernel_tests.run_with({"RAY_BPE_JIT": "numba"}, OURS_STAYED_IDLE, SKIPPED)


def test_a_run_on_ray_gives_the_same_files(corpus, clean_files, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_BPE_JIT", "numba")
    monkeypatch.setenv("RAY_BPE_CACHE", str(tmp_path / "cache"))
    with running_cluster(num_cpus=1) as cluster:
        flags = ["--vocab-size", 500, "--address", cluster.address, "--workers", 1]
        run_cli("train", corpus, "-o", tmp_path / "out", *flags)
    assert tokenizer_files(tmp_path / "out") == clean_files
    assert run_record(tmp_path / "out")["engine"] == "ray"
    assert [entry.name.partition("-")[0] for entry in tmp_path.glob("cache/*.bin")] == ["classes"]


def test_an_unknown_back_end_is_refused(corpus, tmp_path):
    command = ["train", corpus, "--vocab-size", 500, "-o", tmp_path / "out"]
    result = run_cli(*command, code=2, env=os.environ | {"RAY_BPE_JIT": "nmuba"})
    assert "set it to numba" in result.stderr and "Traceback" not in result.stderr
