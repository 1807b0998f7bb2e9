"""Compiles kernels before they are called, and carries them to other nodes.

What is imported gets compiled, so import a module of optional kernels only where it is used.
"""

import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ray_bpe.errors import ConfigError, StorageError
from ray_bpe.jit import cache
from ray_bpe.jit.compile_pool import COMPILE_POOL
from ray_bpe.jit.kernel_code import KERNELS, Kernel, all_levels, announce, this_level

_PACKAGE = Path(__file__).parents[1]
_DECORATES = re.compile(r"@kernel\n|\bkernel\(")


class WarmCache(NamedTuple):
    folder: Path
    kernels: int
    levels: list[str]  # of CPU


def compile_imported(levels: Sequence[str] = ()) -> None:
    """Start compiling the imported kernels that the cache lacks, and return at once."""
    wanted = levels or [this_level()]
    if missing := [k for k in KERNELS if not all(cache.has(k.entry_name(at)) for at in wanted)]:
        announce()
        COMPILE_POOL.submit((kernel.name, *wanted) for kernel in missing)


def finish_compiling() -> None:
    """Wait for what was started, so that the next run finds every kernel cached."""
    COMPILE_POOL.finish()


def warm() -> WarmCache:
    """Fill the cache with every kernel of the package, for every level of CPU."""
    folder, kernels, levels = cache.named_folder(), every_kernel(), all_levels()
    if cache.writable_folder() != folder:
        raise ConfigError(
            f"{folder} cannot be written: set {cache.FOLDER_VARIABLE} to a folder that can"
        )
    compile_imported(levels)
    finish_compiling()
    for kernel in kernels:
        for level in levels:
            kernel.code(level)  # mends a damaged entry, and raises what a builder failed with
            if not cache.has(kernel.entry_name(level)):
                raise StorageError(f"{folder} did not keep {kernel.name}: check its free space")
    return WarmCache(folder, len(kernels), levels)


def every_kernel() -> list[Kernel]:
    """Import each module that has a kernel."""
    for path in sorted(_PACKAGE.rglob("*.py")):
        if _DECORATES.search(path.read_text("utf-8")):
            parts = path.relative_to(_PACKAGE.parent).with_suffix("").parts
            importlib.import_module(".".join(parts))
    return KERNELS


def kernel_bundle() -> Callable[[], None]:
    """Return a function that gives another node's cache the kernels that this one has compiled."""
    finish_compiling()
    names = (kernel.entry_name(this_level()) for kernel in KERNELS)
    return functools.partial(_unpack, {name: code for name in names if (code := cache.read(name))})


def _unpack(entries: Mapping[str, bytes]) -> None:
    for name, code in entries.items():
        if not cache.has(name):
            cache.write(name, code)
