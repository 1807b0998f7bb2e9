"""A container's limits, from made-up control groups of both versions."""

import os

import pytest

from ray_bpe import limits
from ray_bpe.runtime.memory import Allowance

V1 = "5:memory:/pod/box\n4:cpuacct,cpu:/pod/box\n3:cpuset:/other\n1:name=systemd:/\n"
V2 = "0::/pod/box\n"


def quota(folder, microseconds):
    names = f"cpu/{folder}/cpu.cfs_quota_us", f"cpu/{folder}/cpu.cfs_period_us"
    return dict(zip(names, (microseconds, 100_000), strict=True))


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}".strip() + "\n")
        limits._cpu_quotas.cache_clear()

    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    yield enter
    limits._cpu_quotas.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        (V2, {"pod/box/cpu.max": "max 100000"}, 128),
        (V2, {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "75000 50000"}, 2),
        (V2, {"pod/box/cpu.max": "1000 100000"}, 1),
        (V2, {"pod/box/cpu.max": "90000000 100000", "other/cpu.max": "1 1"}, 128),
        (V1, quota(".", 400_000), 4),  # Docker mounts the container's own group as the root
        (V1, quota("pod/box", -1) | quota("other", 100_000), 128),
        (V1 + "0::/", quota("pod/box", -1) | quota("pod", 300_000), 3),
    ],
)
def test_the_cpus_follow_the_quota(membership, files, cpus, container):
    container(membership, files)
    assert limits.usable_cpus() == cpus


def test_the_quota_divides_the_memory(container):
    container(V2, {"pod/cpu.max": "400000 100000", "pod/box/memory.max": 1 << 30})
    assert Allowance(None).bytes_here() == 1 << 27
