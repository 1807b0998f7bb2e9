"""What `ray-bpe warm` leaves serves another user, CPU and path, from a read-only folder."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from ray_bpe.jit.kernel_code import all_levels, this_level

from helpers import CLI, ROOT, run_cli, tokenizer_files
from no_compiler import AS_A_USER, without_numba


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A read-only cache, and a copy of the package under another path."""
    root = tmp_path_factory.mktemp("image")
    run_cli("warm", env=os.environ | {"RAY_BPE_CACHE": str(root / "cache")})
    (root / "cache").chmod(0o555)
    shutil.copytree(ROOT / "ray_bpe", root / "shipped/ray_bpe")
    yield root
    (root / "cache").chmod(0o755)


def run_in(image, scratch, command, code=0, **settings):
    (scratch / "tmp").mkdir()
    settings |= without_numba(scratch, image / "shipped")
    settings |= {"RAY_BPE_CACHE": image / "cache", "HOME": "/nowhere", "TMPDIR": scratch / "tmp"}
    command = map(str, [*AS_A_USER, *command])
    result = subprocess.run(
        [*command], env=os.environ | settings, cwd=scratch, capture_output=True, text=True
    )
    assert result.returncode == code, result.stderr
    assert "Compiling" not in result.stderr
    assert list(scratch.glob("tmp/**/*.bin")) == []
    return result


@pytest.mark.parametrize("level", all_levels()[: all_levels().index(this_level()) + 1])
def test_a_first_run_compiles_nothing(image, corpus, clean_files, tmp_path, level):
    command = [*CLI, "train", corpus, "--vocab-size", 500, "-o", "out"]
    run_in(image, tmp_path, command, NUMBA_CPU_NAME=level)
    assert tokenizer_files(tmp_path / "out") == clean_files


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
def test_an_emulated_cpu_without_avx_compiles_nothing(image, corpus, clean_files, tmp_path):
    command = ["qemu-x86_64", "-cpu", "Nehalem", *CLI, "train", corpus, "--vocab-size", 500]
    run_in(image, tmp_path, [*command, "-o", "out"])
    assert tokenizer_files(tmp_path / "out") == clean_files


def test_every_kernel_and_preset_loads(image, tmp_path):
    program = """
import importlib, pkgutil, ray_bpe
from ray_bpe.jit.kernel_code import KERNELS
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.pretokenizer import Pretokenizer, Recipe
for module in pkgutil.walk_packages(ray_bpe.__path__, "ray_bpe."):
    if not module.name.endswith(("__main__", "jit.builder", "jit.compiler", "jit.entry")):
        importlib.import_module(module.name)
for preset in PRESETS.values():
    Pretokenizer(Recipe(preset.steps, "nfkc"), ["<s>"])
print(ray_bpe.__file__, len([kernel.load() for kernel in KERNELS]))
"""
    path, count = run_in(image, tmp_path, [sys.executable, "-c", program]).stdout.split()
    assert path.startswith(str(image)) and int(count) > 20


def test_warm_refuses_a_folder_that_it_cannot_write(image, tmp_path):
    assert "set RAY_BPE_CACHE" in run_in(image, tmp_path, [*CLI, "warm"], code=2).stderr
