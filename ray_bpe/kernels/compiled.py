"""This module finds a kernel's machine code in the cache, or has it compiled."""

import functools
import logging
import os
import sysconfig
import threading
from collections.abc import Callable
from typing import Any

import llvmlite
import numpy as np

from ray_bpe.kernels import cache, loader
from ray_bpe.kernels.cpus import this_level
from ray_bpe.kernels.origins import origin_of
from ray_bpe.kernels.signatures import parameters_of

log = logging.getLogger(__name__)

# Every kernel whose module has been imported.
KERNELS: list["Kernel"] = []
_ANNOUNCED = threading.Lock()  # taken once and kept
# Numba compiles one kernel at a time, and a thread that waits for its lock could show no pulse.
_COMPILER = threading.Lock()


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.module = function, function.__module__
        self.name = f"{self.module}.{function.__name__}"
        # This reads the sources now, so that a later edit cannot mislabel the code.
        self._origin = origin_of(function)
        KERNELS.append(self)

    def entry_name(self, level: str) -> str:
        """Return the name of its entry in the cache, which is its symbol too."""
        return cache.entry_name(self.function.__name__, (self._origin, _platform(), level))

    def compile(self, level: str) -> bytes:
        announce()
        with cache.turn(_COMPILER):
            from ray_bpe.kernels.backend import object_code

            return object_code(self.function, self.entry_name(level), level)

    def load(self) -> Any:
        """Return it as a function. If it must be compiled, the other workers of this node wait."""
        name = self.entry_name(this_level())
        code = cache.fetch(name, lambda: self.compile(this_level()))
        return loader.load(code, name, self.function.__name__, parameters_of(self.function))


def announce() -> None:
    if _ANNOUNCED.acquire(blocking=False):
        log.info("Compiling kernels for this machine. Later runs skip this.")


@functools.cache
def _platform() -> tuple[object, ...]:
    """Return what else shapes the code. Each minor version of Numba has its own of llvmlite."""
    numpy_abi = np.__version__.partition(".")[0]
    is_checked = os.environ.get("NUMBA_BOUNDSCHECK")
    return sysconfig.get_config_var("SOABI"), numpy_abi, llvmlite.__version__, is_checked
