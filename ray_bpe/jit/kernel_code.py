"""Finds a kernel's machine code in the cache, or has it compiled.

Code is made for one of a few levels of CPU, so that what one machine compiles serves on others.
"""

import contextlib
import functools
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from ray_bpe.jit import cache, loader
from ray_bpe.jit.compile_pool import COMPILE_POOL
from ray_bpe.jit.fingerprints import fingerprint_of
from ray_bpe.logs import log

# What the x86-64 psABI asks of each level beyond the one before, in LLVM's names.
_X86_LEVELS = {
    "x86-64-v2": "cx16 sahf popcnt sse3 ssse3 sse4.1 sse4.2",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}

# Every kernel of ray_bpe whose module has been imported.
KERNELS: list["Kernel"] = []
_ANNOUNCED = threading.Lock()  # taken once and kept
# Numba compiles one kernel at a time, and a thread that waits for its lock could show no heartbeat.
_COMPILER = threading.Lock()


def all_levels() -> list[str]:
    """Return the levels of this architecture. Each can run the code of those before it."""
    return ["generic", *(_X86_LEVELS if platform.machine().lower() in ("x86_64", "amd64") else ())]


@functools.cache
def this_level() -> str:
    """Return the highest level that this CPU has. `NUMBA_CPU_NAME` can name a lower one."""
    from llvmlite import binding as llvm

    level, *higher = all_levels()
    for candidate in higher:
        features = llvm.get_host_cpu_features()
        has_all = all(map(features.get, _X86_LEVELS[candidate].split()))
        if level == os.environ.get("NUMBA_CPU_NAME") or not has_all:
            break
        level = candidate
    return level


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, f"{function.__module__}.{function.__name__}"
        # This reads the sources now, so that a later edit cannot mislabel the code.
        self._fingerprint = fingerprint_of(function)
        if self.name.startswith("ray_bpe."):
            KERNELS.append(self)

    def entry_name(self, level: str) -> str:
        """Return the name of its entry in the cache, which is its symbol too."""
        return cache.entry_name(self.function.__name__, (self._fingerprint, _platform(), level))

    def code(self, level: str) -> bytes:
        """Return its object code. If that must be compiled, the other workers of this node wait."""
        return cache.fetch(self.entry_name(level), lambda: self._compile(level))

    def load(self) -> Any:
        """Return it as a function, for this CPU."""
        level = this_level()
        if not cache.has(self.entry_name(level)) and self in KERNELS:
            COMPILE_POOL.prioritize((self.name, level))
        parameters = loader.parameters_of(self.function)
        return loader.load(self.code(level), self.entry_name(level), self.name, parameters)

    def _compile(self, level: str) -> bytes:
        announce()
        with cache.locked_if_possible(_COMPILER), _interrupt_deferred():
            from ray_bpe.jit.compiler import object_code

            return object_code(self.function, self.entry_name(level), level)


def announce() -> None:
    if _ANNOUNCED.acquire(blocking=False):
        log.info("Compiling kernels for this machine. Later runs skip this.")


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Numba stays broken if Ctrl-C cuts short its import or the filling of its registries."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)


@functools.cache
def _platform() -> tuple[object, ...]:
    """Return what else shapes the code."""
    # This file holds Numba's version. Importing Numba, or `importlib.metadata`, takes far longer.
    files = (Path(folder, "numba/_version.py") for folder in sys.path)
    numba = next((file.read_bytes() for file in files if os.access(file, os.R_OK)), None)
    python_abi, numpy_abi = EXTENSION_SUFFIXES[0], np.__version__.partition(".")[0]
    is_checked = os.environ.get("NUMBA_BOUNDSCHECK")
    return platform.machine(), python_abi, numpy_abi, numba, llvmlite.__version__, is_checked
