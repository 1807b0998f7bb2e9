"""This module sorts CPUs into a few levels, so that code made on one machine serves on others."""

import functools
import os
import platform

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
