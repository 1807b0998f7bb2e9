"""This module has kernels compiled before they are called, and carries them to other nodes."""

import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ray_bpe.jit import cache
from ray_bpe.jit.compile_pool import COMPILE_POOL, Order
from ray_bpe.jit.kernel_code import KERNELS, Kernel, announce, this_level

_PACKAGE = Path(__file__).parents[1]
_DECORATES = re.compile(r"@kernel\n|\bkernel\(")


def kernels_in(*places: str) -> list[Kernel]:
    """Return the imported kernels of these packages or modules, such as `kernels.tally`."""
    return [k for place in places for k in KERNELS if k.name.startswith(f"ray_bpe.{place}.")]


def every_kernel() -> list[Kernel]:
    for path in sorted(_PACKAGE.rglob("*.py")):
        if _DECORATES.search(path.read_text("utf-8")):
            importlib.import_module(
                ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts)
            )
    return [kernel for kernel in KERNELS if kernel.name.startswith("ray_bpe.")]


def start_compiling(kernels: Sequence[Kernel], levels: Sequence[str] = ()) -> None:
    """Have those that the cache lacks compiled in the background, by default for this CPU."""
    wanted = tuple(levels) or (this_level(),)
    if missing := [k for k in kernels if not all(cache.has(k.entry_name(at)) for at in wanted)]:
        announce()
        COMPILE_POOL.order(Order(kernel.name, wanted) for kernel in missing)


def kernel_bundle() -> Callable[[], None]:
    """Return a function that gives another node's cache the kernels that this one has compiled."""
    COMPILE_POOL.finish()
    names = (kernel.entry_name(this_level()) for kernel in KERNELS)
    return functools.partial(_unpack, {name: code for name in names if (code := cache.read(name))})


def _unpack(entries: Mapping[str, bytes]) -> None:
    for name, code in entries.items():
        if not cache.has(name):
            cache.write(name, code)
