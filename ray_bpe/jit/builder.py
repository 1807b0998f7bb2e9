"""The program that `compile_pool.py` starts, which compiles kernels into the cache.

Each line of its input names a kernel and levels of CPU, and is answered with an empty line. It ends
with its input, so it outlives a parent that is killed by one kernel at most.
"""

import gc
import importlib
import sys

from numba.core import entrypoints

from ray_bpe.jit.kernel_code import KERNELS


def main() -> None:
    # A compiler makes many objects, and few of them are garbage.
    gc.set_threshold(200_000)
    # Numba would spend 0.5 s on importing SciPy and other packages' plug-ins, if there are any.
    sys.modules["scipy"] = None  # type: ignore[assignment]
    entrypoints._already_initialized = True
    for line in sys.stdin:
        name, *levels = line.split()
        importlib.import_module(name.rpartition(".")[0])
        for kernel in KERNELS:
            if kernel.name == name:
                for level in levels:
                    kernel.code(level)
        print(flush=True)


if __name__ == "__main__":
    main()
