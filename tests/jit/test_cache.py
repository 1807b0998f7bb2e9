"""The kernel cache notices every change in a kernel's sources, and rebuilds damaged entries."""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numba
import pytest
from filelock import FileLock

from ray_bpe import heartbeat
from ray_bpe.jit import cache, inline, kernel_code
from ray_bpe.jit.fingerprints import fingerprint_of, source_files

from helpers import ROOT

PROBE = """
import logging
logging.basicConfig(level="INFO")
from ray_bpe.probe import answer
print(answer(1))
"""
MODULES = {
    "probe": "from ray_bpe import middle\nfrom ray_bpe.jit import kernel\n"
    "@kernel\ndef answer(x: int) -> int:\n    return x + middle.TWICE\n",
    "middle": "from ray_bpe.constants import (\n    BASE,\n)\nTWICE = 2 * BASE\n",
    "constants": "BASE = 10\n",
}
DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:100] + bytes(200) + data[300:],
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "named_folder", lambda: tmp_path)
    monkeypatch.setattr(cache, "writable_folder", lambda: tmp_path)
    return tmp_path


def test_a_kernel_is_compiled_again_only_when_it_must_be(tmp_path):
    def run(place, **settings):
        """Return the kernel's answer, and whether it was compiled."""
        env = os.environ | {"RAY_BPE_CACHE": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        result = subprocess.run(
            [sys.executable, "-c", PROBE], cwd=place, env=env | settings, capture_output=True
        )
        assert result.returncode == 0, result.stderr
        return int(result.stdout), b"Compiling" in result.stderr

    first, moved = tmp_path / "first", tmp_path / "moved"
    shutil.copytree(ROOT / "ray_bpe", first / "ray_bpe")
    for name, source in MODULES.items():
        (first / "ray_bpe" / f"{name}.py").write_text(source)
    assert run(first) == (21, True)

    first.rename(moved)
    (moved / "ray_bpe/bpe/core/heap.py").write_text("# An unrelated kernel was edited.\n")
    assert run(moved) == (21, False)

    (entry,) = tmp_path.glob("answer-*.bin")
    entry.write_bytes(DAMAGE["zeroed"](entry.read_bytes()))
    assert run(moved) == (21, True)
    assert run(moved, NUMBA_CPU_NAME="generic") == (21, True)

    (moved / "ray_bpe/constants.py").write_text("BASE = 20\n")
    assert run(moved) == (41, True)


def test_another_version_of_numba_has_other_entries(tmp_path, monkeypatch):
    def entry_name():
        monkeypatch.setattr(kernel_code, "_platform", platform.__wrapped__)
        return kernel_code.Kernel(random_table).entry_name("generic")

    platform = kernel_code._platform
    installed = entry_name()
    source = Path(numba.__file__).with_name("_version.py").read_text()
    (tmp_path / "numba").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "numba/_version.py").write_text(source)
    assert entry_name() == installed
    (tmp_path / "numba/_version.py").write_text(source.replace(numba.__version__, "0.1.0"))
    assert entry_name() != installed


def test_ctrl_c_while_numba_loads_spoils_no_later_compile(tmp_path):
    program = """
import signal, sys, numpy as np, pytest
from ray_bpe.kernels.strings import Strings
once = ["numba.core.types.npytypes"]
def interrupt(event, args):
    if event == "import" and args[0] in once:
        once.clear()
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
with pytest.raises(KeyboardInterrupt):
    Strings.of([b"a", b"bc"]).concatenate(np.int32([1, 0]))
assert bytes(Strings.of([b"a", b"bc"]).concatenate(np.int32([1, 0]))) == b"bca"
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""
    settings = os.environ | {"RAY_BPE_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=settings, check=True, timeout=100)


def test_processes_that_need_one_kernel_at_once_compile_it_once(tmp_path):
    program = (
        "import numpy as np; from ray_bpe.kernels import strings\n"
        "from ray_bpe.jit import kernel_code\n"
        "kernel_code.announce = print  # one newline for each kernel that is compiled\n"
        "strings.Strings.of([b'a']).concatenate(np.zeros(1, np.int32))"
    )
    settings = {"env": os.environ | {"RAY_BPE_CACHE": str(tmp_path)}, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", program], **settings) for _ in range(3)]
    compiled = sum(len(process.communicate(timeout=120)[0]) for process in processes)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert compiled == len(list(tmp_path.glob("*.bin"))) > 0


@pytest.mark.parametrize(("mode", "is_used"), [(0o700, True), (0o777, False)])
def test_the_spare_folder_is_used_only_if_it_is_private(tmp_path, monkeypatch, mode, is_used):
    (spare := tmp_path / f"ray_bpe-kernels-{os.getuid()}").mkdir()
    spare.chmod(mode)
    (tmp_path / "file").touch()
    monkeypatch.setattr(cache, "named_folder", lambda: tmp_path / "file/folder")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert (cache.writable_folder.__wrapped__() == spare) == is_used


def test_every_import_that_python_sees_is_followed():
    for path in (ROOT / "ray_bpe").rglob("*.py"):
        modules = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                modules |= {node.module, *(f"{node.module}.{name.name}" for name in node.names)}
            elif isinstance(node, ast.Import):
                modules |= {name.name for name in node.names}
        files = {ROOT / f"{module.replace('.', '/')}.py" for module in modules}
        assert {file for file in files if file.exists()} <= source_files(path)


def test_functions_from_one_factory_differ_by_what_they_close_over():
    def adding(amount):
        return lambda x: x + amount

    assert fingerprint_of(adding(1)) == fingerprint_of(adding(1)) != fingerprint_of(adding(2))
    assert fingerprint_of(adding(adding(1))) != fingerprint_of(adding(adding(2)))
    assert fingerprint_of(adding(inline(adding(1)))) != fingerprint_of(adding(inline(adding(2))))


def random_table():
    return os.urandom(1000)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(folder, damage):
    first = cache.cached_bytes("table", random_table)
    assert cache.cached_bytes("table", random_table) == first
    (entry,) = folder.glob("*.bin")
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    second = cache.cached_bytes("table", random_table)
    assert len(second) == 1000 and second[:60] != first[:60]
    assert cache.cached_bytes("table", random_table) == second


def test_a_cache_that_was_removed_during_a_run_costs_only_time(folder):
    folder.rmdir()
    assert len(cache.cached_bytes("table", random_table)) == 1000


def test_a_waiter_shows_a_heartbeat_and_outlasts_a_stopped_builder(folder, monkeypatch):
    monkeypatch.setattr(cache, "TIMEOUT_SECONDS", 0.8)
    cache.cached_bytes("table", random_table)
    (entry,) = folder.glob("*.bin")
    entry.unlink()
    seen = []

    def wait():
        seen.extend([len(cache.cached_bytes("table", random_table)), heartbeat.CURRENT.get().beats])

    with FileLock(entry.with_suffix(".lock")):
        (thread := threading.Thread(target=wait)).start()
        thread.join()
    assert seen[0] == 1000 and seen[1] >= 2
