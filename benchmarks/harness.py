"""What the benchmarks share: timing a process, a Ray on loopback, and tables."""

import compileall
import contextlib
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import loopback
from helpers import CLI, ROOT, run_record, running_cluster, tokenizer_files  # noqa: F401

loopback.apply()

RELEASE = "34f13bd"  # the latest


class Measured(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory


def measure(command, timeout=None, **options):
    """None if the process is not done in time."""
    limit = ["timeout", str(timeout)] if timeout else []
    with tempfile.NamedTemporaryFile("r") as peak:
        # GNU time forks from a small process. A child of ours would start with our own peak.
        wrapped = ["time", "-f", "%M", "-o", peak.name, *limit, *map(str, command)]
        started = time.perf_counter()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        result = subprocess.run(wrapped, text=True, **options)
        seconds = time.perf_counter() - started
        if timeout and result.returncode == 124:
            return None
        if result.returncode:
            sys.exit(f"{command} failed:\n{result.stderr}")
        return Measured(seconds, int(peak.read()) * 1024 / 1e6)


def into_page_cache(paths):
    """A virtual machine may drop what has not been read for a minute."""
    for path in paths:
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            with file.open("rb", buffering=0) as stream:
                while stream.read(1 << 20):
                    pass


def median(runs):
    return Measured(*map(statistics.median, zip(*runs, strict=True)))


def train(corpus, output, *flags, size=50_000, program=CLI, **options):
    """A whole `ray-bpe train` from nothing, with its checkpoint."""
    for folder in (output, f"{output}.checkpoint"):
        shutil.rmtree(folder, ignore_errors=True)
    into_page_cache([Path(corpus)])
    return measure(
        [*program, "train", corpus, "--vocab-size", size, "-o", output, *flags], **options
    )


def compile_kernels():
    """Compile all that the checkout has, with its bytecode, so that no timed run compiles."""
    from ray_bpe.jit import ahead

    compileall.compile_dir(ROOT / "ray_bpe", quiet=1)
    ahead.every_kernel()
    ahead.compile_imported()
    ahead.finish_compiling()


def unpack_release(commit, folder):
    """Put a commit's package in a new folder, with bytecode as pip leaves it."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "ray_bpe"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=1)
    return folder


@contextlib.contextmanager
def using(code):
    """Processes that start meanwhile, Ray's too, import ray_bpe from the folder `code`."""
    with mock.patch.dict(os.environ, PYTHONPATH=str(code)), contextlib.chdir(code):
        yield


@contextlib.contextmanager
def ray_address(cpus):
    with running_cluster(num_cpus=cpus, object_store_memory=2 << 30) as cluster:
        # A Ray that has just started is still loading its agents: wait until it is idle.
        for _ in range(30):
            if psutil.cpu_percent(interval=1) < 15:
                break
        yield cluster.address


def print_table(header, rows):
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def print_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    print(f"{model}, {len(os.sched_getaffinity(0))} cores, Python {sys.version.split()[0]}")
