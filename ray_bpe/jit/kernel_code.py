"""This module finds a kernel's machine code in the cache, or has it compiled.

This module sorts CPUs into a few levels, so that code made on one machine serves on others.
"""

import functools
import logging
import os
import platform
import threading
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

import llvmlite
import numpy as np

from ray_bpe.jit import cache, loader
from ray_bpe.jit.compile_pool import COMPILE_POOL, Order
from ray_bpe.jit.loader import parameters_of
from ray_bpe.jit.origins import origin_of

log = logging.getLogger(__name__)

GENERIC = "generic"
# What the x86-64 psABI asks of each level beyond the one before, in LLVM's names.
_X86_LEVELS = {
    "x86-64-v2": "cx16 sahf popcnt sse3 ssse3 sse4.1 sse4.2",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


def all_levels() -> list[str]:
    """Return the levels of this architecture. Each can run the code of those before it."""
    return [GENERIC, *(_X86_LEVELS if platform.machine().lower() in ("x86_64", "amd64") else ())]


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


# Every kernel whose module has been imported.
KERNELS: list["Kernel"] = []
_ANNOUNCED = threading.Lock()  # taken once and kept
# Numba compiles one kernel at a time, and a thread that waits for its lock could show no heartbeat.
_COMPILER = threading.Lock()


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, f"{function.__module__}.{function.__name__}"
        # This reads the sources now, so that a later edit cannot mislabel the code.
        self._origin = origin_of(function)
        KERNELS.append(self)

    def entry_name(self, level: str) -> str:
        """Return the name of its entry in the cache, which is its symbol too."""
        return cache.entry_name(self.function.__name__, (self._origin, _platform(), level))

    def code(self, level: str) -> bytes:
        """Return its object code. If that must be compiled, the other workers of this node wait."""
        return cache.fetch(self.entry_name(level), lambda: self._compile(level))

    def load(self) -> Any:
        """Return it as a function, for this CPU."""
        level = this_level()
        if not cache.has(self.entry_name(level)) and self.name.startswith("ray_bpe."):
            COMPILE_POOL.hurry(Order(self.name, (level,)))
        parameters = parameters_of(self.function)
        return loader.load(self.code(level), self.entry_name(level), self.name, parameters)

    def _compile(self, level: str) -> bytes:
        announce()
        with cache.turn(_COMPILER):
            from ray_bpe.jit.compiler import object_code

            return object_code(self.function, self.entry_name(level), level)


def announce() -> None:
    if _ANNOUNCED.acquire(blocking=False):
        log.info("Compiling kernels for this machine. Later runs skip this.")


@functools.cache
def _platform() -> tuple[object, ...]:
    """Return what else shapes the code. Each minor version of Numba has its own of llvmlite."""
    python_abi, numpy_abi = EXTENSION_SUFFIXES[0], np.__version__.partition(".")[0]
    is_checked = os.environ.get("NUMBA_BOUNDSCHECK")
    return platform.machine(), python_abi, numpy_abi, llvmlite.__version__, is_checked
