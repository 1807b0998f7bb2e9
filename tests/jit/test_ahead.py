"""Jobs compile the kernels that they need ahead, in other processes, and once for a cluster."""

import json
import os
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from helpers import (
    CLI,
    SMALL_NODE,
    run_cli,
    run_record,
    running_cluster,
    tokenizer_files,
    wait_until,
)
from no_compiler import without_numba

RECORDER = """
import json, sys
from ray_bpe.cli import cli
from ray_bpe.jit.kernel_code import KERNELS, Kernel
from ray_bpe.runtime import engines

ahead, called, load = set(), set(), Kernel.load
engines.compile_imported = lambda: ahead.update(kernel.name for kernel in KERNELS)
Kernel.load = lambda kernel: called.add(kernel.name) or load(kernel)
cli.main(sys.argv[1:], standalone_mode=False)
print(json.dumps([sorted(called - ahead), sorted(ahead - called)]))
"""
TRAIN = "train --vocab-size 400 --output OUT --split-size 300kB"


@pytest.fixture(scope="module")
def places(corpus, real_documents, clean_files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("places")
    (folder / "model.json").write_bytes(clean_files["model.json"])
    lines = (json.dumps({"text": document}) + "\n" for document in real_documents)
    (folder / "corpus.jsonl").write_text("".join(lines))
    return {"TEXT": corpus, "JSONL": folder / "corpus.jsonl", "MODEL": folder / "model.json"}


@pytest.mark.parametrize(
    "command",
    [
        f"{TRAIN} TEXT",
        f"{TRAIN} JSONL --pattern deepseek3 --normalize nfc --superwords-after 350",
        "count TEXT --output OUT",
        "tokenize MODEL JSONL --output OUT --layout megatron",
        "eval MODEL --input TEXT",
    ],
)
def test_a_job_imports_ahead_all_that_it_calls_and_little_else(command, places, tmp_path):
    words = [str((places | {"OUT": tmp_path / "out"}).get(word, word)) for word in command.split()]
    result = subprocess.run(
        [sys.executable, "-c", RECORDER, *words], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    late, unused = json.loads(result.stdout.splitlines()[-1])
    assert late == [], "import their modules on the driver, before the workers start"
    assert len(unused) < 20, f"import some only where they are used: {unused}"


def test_a_first_run_of_an_unguarded_script_compiles_elsewhere(corpus, clean_files, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, psutil, ray_bpe\n"
        f"open({str(tmp_path / 'runs')!r}, 'a').write('once')\n"
        f"ray_bpe.train({str(corpus)!r}, vocab_size=500, output={str(tmp_path / 'out')!r})\n"
        "assert 'numba' not in sys.modules and not psutil.Process().children()\n"
    )
    settings = os.environ | {"RAY_BPE_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, script], env=settings, check=True, timeout=200)
    assert (tmp_path / "runs").read_text() == "once"
    assert tokenizer_files(tmp_path / "out") == clean_files


@pytest.mark.parametrize("end", ["terminate", "kill"])
def test_no_builder_outlives_its_job(corpus, tmp_path, end):
    command = [*CLI, "train", corpus, "--vocab-size", "500", "--output", tmp_path / "out"]
    with psutil.Popen(command, env=os.environ | {"RAY_BPE_CACHE": str(tmp_path / "cache")}) as job:
        wait_until(job.children)
        builders = job.children()
        getattr(job, end)()
    wait_until(lambda: all(map(has_ended, builders)))
    assert len(list(tmp_path.glob("cache/*.bin"))) <= len(builders) + 2


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("interpreter", ["/bin/false", "/no/such/python"])
def test_a_kernel_is_compiled_in_place_if_builders_fail(tmp_path, interpreter):
    program = f"""
import sys, numpy as np
from ray_bpe.jit import ahead
from ray_bpe.kernels import strings
sys.executable = {interpreter!r}
ahead.compile_imported()
assert bytes(strings.Strings.of([b"a", b"bc"]).concatenate(np.int32([1, 0]))) == b"bca"
"""
    settings = os.environ | {"RAY_BPE_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=settings, check=True, timeout=100)


def test_nodes_get_their_kernels_from_the_driver(corpus, clean_files, tmp_path):
    def node(name):
        settings = without_numba(tmp_path) | {"RAY_BPE_CACHE": str(tmp_path / name)}
        return mock.patch.dict(os.environ, settings)

    driver = dict(os.environ)
    with node("head"), running_cluster(num_cpus=0) as cluster:
        for name in ("first", "second"):
            with node(name):
                cluster.add_node(num_cpus=1, **SMALL_NODE)
        flags = ["--address", cluster.address, "--workers", 2, "--split-size", "99kB"]
        run_cli("train", corpus, "--vocab-size", 500, "-o", tmp_path / "out", *flags, env=driver)
    assert tokenizer_files(tmp_path / "out") == clean_files
    assert run_record(tmp_path / "out")["engine"] == "ray"
    assert any(tmp_path.glob("head/*.bin"))
    assert any(tmp_path.glob("first/*.bin")) or any(tmp_path.glob("second/*.bin"))
