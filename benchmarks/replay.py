"""Replays the recorded costs of real runs on many cores, with a stated network and store.

python benchmarks/replay.py record FOLDER [--gigabytes 20]   two real runs, on generated text
python benchmarks/replay.py check FOLDER [--gigabytes 6]     real runs on 1 and 2 cores, predicted
python benchmarks/replay.py chart FOLDER [--svg FILE]        simulated: 100 GB, 1 TB and 10 TB

The splits, the requests, the exchange, the number of shards and their tree are the product's own
plans. Each step takes as long as its slowest path.
"""

import argparse
import math
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import chart
import generated
import harness
from costs import ASKED, Costs, Run

from ray_bpe.bpe.assignment import shards_wanted
from ray_bpe.corpus.splits import default_split_size
from ray_bpe.counts.count_cache import CountRef
from ray_bpe.counts.files import CountFile
from ray_bpe.counts.sums import READS_AHEAD
from ray_bpe.kernels.hash_range import ALL_HASHES
from ray_bpe.runtime import exchange, peers
from ray_bpe.storage import streams

MEMORY = "4GB"
SIZES = {"100 GB": 1e11, "1 TB": 1e12, "10 TB": 1e13}
CORES = (16, 32, 64, 128, 256, 512, 1024)
_REQUESTS_FOR_CUTS, _REQUESTS_FOR_A_FILE = 2, 3


class World(NamedTuple):
    """The assumptions. Each worker has a core, and the head has its own."""

    store_requests: float = 5500  # a second, in all
    store_latency: float = 0.03
    bandwidth: float = 100e6  # of a connection, to the store or between workers
    peer_latency: float = 0.001
    starts: float = 200  # of actors, a second
    introduction: float = 1e-4  # the head's time when one actor first calls another
    shares_cores: bool = False  # whether the head runs on the workers' cores


THIS_MACHINE = World(math.inf, 0, math.inf, 0, math.inf, 0, shares_cores=True)


class Step(NamedTuple):
    path: float  # the seconds of its slowest path
    cpu: float  # of all processes


class Replay:
    def __init__(self, costs, size, cores, world):
        self.costs, self.size, self.cores, self.world = costs, size, cores, world
        self.parts = cores * self._saves()
        self.part_rows = costs.words(size / self.parts)
        file = CountFile(
            "", int(self.part_rows), int(self.part_rows * (costs.stored_bytes_a_row - 6))
        )
        self.row_bytes = file.size / file.rows
        self.shards = shards_wanted([CountRef(file, None, None)] * self.parts, cores, 4e9)
        self.shards = min(self.shards, cores)

    def _saves(self):
        """A worker saves whenever its table is full, and at the end."""
        return math.ceil(self.size / self.cores / self.costs.bytes_a_part)

    def seconds(self):
        steps = {name: getattr(self, name)() for name in ("start", "count", "load", "merge")}
        sharing = self.cores if self.world.shares_cores else math.inf
        return {name: max(step.path, step.cpu / sharing) for name, step in steps.items()}

    def start(self):
        driver, worker = self.costs.large.phases["planning"]["cpu_seconds"], self.costs.worker_start
        path = driver + self.cores / self.world.starts / 2 + worker  # the first workers begin early
        return Step(path, driver + worker * (self.cores + 1))

    def count(self):
        costs, world = self.costs, self.world
        split = default_split_size([SimpleNamespace(size=int(self.size))])
        tasks, spans = math.ceil(self.size / split), list(streams.requests_for(range(split), True))
        first_bytes = (_REQUESTS_FOR_CUTS + 1) * world.store_latency + len(
            spans[0]
        ) / world.bandwidth
        reading = split / world.bandwidth / streams.REQUESTS_AHEAD
        task = first_bytes + max(split * costs.count_a_byte, reading)
        saving = self.part_rows * costs.save_a_row
        upload = (
            2 * world.store_latency + self.part_rows * costs.stored_bytes_a_row / world.bandwidth
        )
        limits = (
            math.ceil(tasks / self.cores) * task,
            tasks * (len(spans) + _REQUESTS_FOR_CUTS) / world.store_requests,
            tasks * costs.driver_a_task,
        )
        cpu = self.size * costs.count_a_byte + self.parts * saving + tasks * costs.driver_a_task
        return Step(max(limits) + self._saves() * (saving + upload), cpu)

    def load(self):
        """The levels of the exchange in turn, and then the shards."""
        costs, world, wanted = self.costs, self.world, ALL_HASHES.divide(self.shards)
        size = self.parts * self.part_rows * self.row_bytes
        levels = exchange.plan(self.parts, size, wanted, self.cores)
        inputs, path, cpu = self.parts, 0, 0
        for groups, ranges in [*levels, (1, wanted)]:
            is_stored = inputs == self.parts > self.cores  # a worker holds only its last part
            if groups == inputs and not is_stored:
                continue
            cells, reads = groups * len(ranges), math.ceil(inputs / groups)
            rows = reads * costs.words(self.size / inputs) / len(ranges)
            requests = reads * _REQUESTS_FOR_A_FILE * is_stored
            latency = requests * world.store_latency + reads * world.peer_latency
            are_small = rows * self.row_bytes / reads <= exchange.LARGE_READ_BYTES
            bytes_a_row = costs.stored_bytes_a_row if is_stored else self.row_bytes
            waiting = (latency + rows * bytes_a_row / world.bandwidth) / READS_AHEAD**are_small
            working = rows * costs.sum_a_row + 2 * reads * costs.call
            limits = (
                math.ceil(cells / self.cores) * (working + waiting),
                cells * requests / world.store_requests,
                cells * reads * world.introduction * (not is_stored),
                cells * costs.driver_a_task,
            )
            inputs, path, cpu = groups, path + max(limits), cpu + cells * working
        return Step(path, cpu)

    def merge(self):
        costs, phases = self.costs, self.costs.large.phases
        path = cpu = costs.coordinator_seconds(self.size) + sum(
            phases[name]["cpu_seconds"] for name in ("merging", "publishing")
        )
        for name in ASKED:
            times, (one_path, one_cpu, _) = costs.times_asked(name, self.size), self._tree(name)
            path, cpu = path + times * one_path, cpu + times * one_cpu
        return Step(path, cpu)

    def _tree(self, name, place=-1):
        """Return the time to a reply, the CPU time, and the shards that the reply sums."""
        costs, world, first = self.costs, self.world, peers.FAN_IN * (place + 1)
        below = [self._tree(name, i) for i in range(self.shards)[first : first + peers.FAN_IN]]
        own = costs.shard_seconds(name, costs.words(self.size) / self.shards) * (place >= 0)
        arrivals = [(own, costs.reply_bytes(name, self.size, 1 / self.shards))] * (place >= 0)
        for number, (path, _, shards) in enumerate(below, 1):
            size = costs.reply_bytes(name, self.size, shards / self.shards)
            travel = number * costs.call + 2 * world.peer_latency + size / world.bandwidth
            arrivals.append((max(own, path + travel), size))
        now, cpu = 0, own + sum(cpu for _, cpu, _ in below)
        for arrival, size in sorted(arrivals):
            summing = size * costs.sum_a_byte(name) * bool(below)
            now, cpu = max(now, arrival) + summing, cpu + summing
        return now, cpu, (place >= 0) + sum(shards for _, _, shards in below)


def real_run(folder, gigabytes, workers, *flags):
    """Return its seconds. It has a Ray of its own, which is running already."""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        mock.patch.dict(os.environ, PYTHONPATH=f"{Path(__file__).resolve().parent}:{harness.ROOT}"),
        harness.ray_address(workers) as address,
    ):
        flags = [
            "--address",
            address,
            "--workers",
            workers,
            "--trace",
            folder / "trace.json",
            *flags,
        ]
        corpus, program = (
            f"generated://{round(gigabytes * 1e9)}.txt",
            [sys.executable, generated.__file__],
        )
        seconds = harness.train(corpus, folder / "out", *flags, program=program).seconds
    shutil.rmtree(folder / "out.checkpoint")
    return seconds


def costs_in(folder):
    return Costs(Run(folder / "small"), Run(folder / "large"))


def record(arguments):
    gigabytes = arguments.gigabytes or 20
    real_run(arguments.folder / "small", gigabytes / 10, 8, "--merge-workers", 8)
    real_run(arguments.folder / "large", gigabytes, 2, "--worker-memory", MEMORY)


def check(arguments):
    costs, gigabytes, rows = costs_in(arguments.folder), arguments.gigabytes or 6, []
    for cores in (2, 1):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        real = real_run(arguments.folder / "check", gigabytes, cores, "--worker-memory", MEMORY)
        predicted = sum(Replay(costs, gigabytes * 1e9, cores, THIS_MACHINE).seconds().values())
        rows.append([cores, f"{real:.1f}", f"{predicted:.1f}", f"{predicted / real - 1:+.1%}"])
    harness.print_table([f"Cores, for {gigabytes:g} GB", "Real s", "Predicted s", "Error"], rows)


def draw(arguments):
    costs, curves, rows = costs_in(arguments.folder), {}, []
    for name, size in SIZES.items():
        for cores in CORES:
            steps = (replay := Replay(costs, size, cores, World())).seconds()
            whole = curves.setdefault(name, {})[cores] = sum(steps.values())
            times = (f"{seconds:,.0f}" for seconds in (*steps.values(), whole))
            rows.append(
                [name, cores, replay.shards, *times, f"{curves[name][CORES[0]] / whole:.1f}"]
            )
    header = ["Simulated", "Cores", "Shards", "Start s", "Count s", "Load s", "Merge s", "Whole s"]
    harness.print_table([*header, "Speed-up"], rows)
    if arguments.svg:
        arguments.svg.write_text(chart.render_curves(curves, "Simulated time to train", "cores"))


if __name__ == "__main__":
    parts = {"record": record, "check": check, "chart": draw}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=lambda path: Path(path).resolve(), help="for the records")
    parser.add_argument("--gigabytes", type=float)
    parser.add_argument("--svg", type=Path)
    arguments = parser.parse_args()
    harness.print_machine()
    if arguments.part != "chart":
        harness.compile_kernels()
    parts[arguments.part](arguments)
