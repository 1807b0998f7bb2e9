"""The sizes past which input is refused, and the machine's own limits."""

import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from ray_bpe.errors import ConfigError

# A JSON line, a Parquet value, or a stretch of plain text with no place to cut it.
MAX_RECORD_BYTES = 256 << 20
MAX_PRETOKEN_BYTES = 64 << 20
MAX_VOCAB_SIZE = 1 << 24
# Of all learned tokens. Within one long word, each token may be the last one and a byte more.
MAX_VOCAB_BYTES = 128 << 20
# Counts are signed 64-bit integers. No pair outnumbers the weighted bytes of the corpus.
MAX_WEIGHTED_BYTES = (1 << 63) - 1

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def check_platform() -> None:
    if platform.system() == "Windows":
        raise ConfigError("ray-bpe does not run on Windows: run it in WSL or in a Linux container")


def usable_cpus() -> int:
    """The CPUs that this process may run on, or fewer if its container has a quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min([len(affinity(0)) if affinity else os.cpu_count() or 1, *_cpu_quotas()])


def usable_memory() -> int:
    """The machine's memory, or its container's limit."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    found = _cgroup_limits("memory", ["memory.limit_in_bytes"], ["memory.max"])
    return min([physical, *(limit for (limit,) in found)])


@functools.cache  # `encode_batch` asks at each call
def _cpu_quotas() -> list[int]:
    """Each is rounded up, so that no part of a CPU stays idle."""
    found = _cgroup_limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return [-(-quota // period) for quota, period in found]


def _cgroup_limits(controller: str, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each group that holds this process and sets a limit."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (_CGROUPS / controller, v1) if controllers else (_CGROUPS, v2)
        own = Path(group.lstrip("/"))
        for files in ([root / folder / name for name in names] for folder in (own, *own.parents)):
            if all(os.access(file, os.R_OK) for file in files):
                words = [word for file in files for word in file.read_text().split()]
                if words and all(map(str.isdigit, words)):  # no limit is "max" or -1
                    yield list(map(int, words))
