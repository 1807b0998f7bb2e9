"""A CPU is given only code whose instructions it has."""

import platform

import pytest
from llvmlite import binding

from ray_bpe.jit.kernel_code import this_level

V2 = {"cx16", "sahf", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"}
V3 = V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
V4 = V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@pytest.mark.parametrize(
    ("machine", "features", "named", "level"),
    [
        ("x86_64", V4, "", "x86-64-v4"),
        ("x86_64", V4 - {"avx512bw"}, "", "x86-64-v3"),
        ("x86_64", V4 - {"bmi2"}, "", "x86-64-v2"),
        ("x86_64", V4 - {"popcnt"}, "", "generic"),
        ("x86_64", V4, "generic", "generic"),
        ("x86_64", V4, "x86-64-v3", "x86-64-v3"),
        ("x86_64", V2, "x86-64-v4", "x86-64-v2"),
        ("aarch64", {"neon"}, "", "generic"),
    ],
)
def test_the_level_is_the_highest_that_is_whole(monkeypatch, machine, features, named, level):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: {f: f in features for f in V4})
    monkeypatch.setenv("NUMBA_CPU_NAME", named)
    assert this_level.__wrapped__() == level
