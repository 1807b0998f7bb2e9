"""Where one run on threads spends its time: python benchmarks/kernels.py CORPUS."""

import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import harness

import ray_bpe
from ray_bpe.jit.kernel_code import Kernel

calls = defaultdict(list)  # CPU seconds, by kernel


def timed(kernel, load=Kernel.load):
    entry, name = load(kernel), ".".join(kernel.name.split(".")[-2:])

    def call(*args):
        started = time.thread_time()
        result = entry(*args)
        calls[name].append(time.thread_time() - started)
        return result

    return call


if __name__ == "__main__":
    harness.compile_kernels()
    Kernel.load = timed
    with tempfile.TemporaryDirectory() as scratch:
        ray_bpe.train(sys.argv[1], vocab_size=50_000, output=Path(scratch, "out"))
        phases = harness.run_record(Path(scratch, "out"))["seconds"]
    harness.print_table(["Phase", "Seconds"], phases.items())
    seconds = {name: sum(each) for name, each in calls.items()}
    seconds["outside kernels"] = time.process_time() - sum(seconds.values())
    rows = [[name, f"{seconds[name]:.2f}"] for name in sorted(seconds, key=seconds.get)[::-1]]
    harness.print_table(["Kernel", "CPU seconds"], rows)
