"""Replays the recorded costs of real runs on many cores, with a stated network and store.

python benchmarks/replay.py record FOLDER [--gigabytes 20]   real runs, on generated text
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
from costs import FRAGMENTS, LEADING, Costs, Run

import ray_bpe
from ray_bpe.bpe.assignment import shards_wanted
from ray_bpe.bpe.core.bounds import CoordinatorBounds
from ray_bpe.corpus.splits import default_split_size
from ray_bpe.counts.count_cache import CountRef
from ray_bpe.counts.files import CountFile
from ray_bpe.counts.sums import reads_at_once
from ray_bpe.kernels.hash_range import ALL_HASHES
from ray_bpe.runtime import exchange, groups
from ray_bpe.storage import streams

MEMORY = 4_000_000_000
SIZES = {"100 GB": 1e11, "1 TB": 1e12, "10 TB": 1e13}
CORES = (16, 32, 64, 128, 256, 512, 1024)
_REQUESTS_FOR_CUTS, _REQUESTS_FOR_A_FILE = 2, 3


class World(NamedTuple):
    """The assumptions. Each worker has a core, and the head has its own."""

    store_requests: float = 5500  # a second, in all
    store_latency: float = 0.03
    bandwidth: float = 100e6  # of a connection, to the store or between workers
    head_bandwidth: float = 1.25e9  # of all its connections together
    peer_latency: float = 0.001
    starts: float = 200  # of actors, a second
    introduction: float = 1e-4  # the head's time when one actor first calls another
    shares_cores: bool = False  # whether the head runs on the workers' cores


FREE_HEAD = World(head_bandwidth=math.inf, starts=math.inf, introduction=0)
THIS_MACHINE = World(math.inf, 0, math.inf, math.inf, 0, math.inf, 0, shares_cores=True)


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
        self.shards = shards_wanted([CountRef(file, None, None)] * self.parts, cores, MEMORY)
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
        corpus = SimpleNamespace(size=int(self.size), location=SimpleNamespace(is_local=False))
        split = default_split_size([corpus])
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
        for cells_a_range, ranges in [*levels, (1, wanted)]:
            is_stored = inputs == self.parts > self.cores  # a worker holds only its last part
            if cells_a_range == inputs and not is_stored:
                continue
            cells, reads = cells_a_range * len(ranges), math.ceil(inputs / cells_a_range)
            rows = reads * costs.words(self.size / inputs) / len(ranges)
            requests = reads * _REQUESTS_FOR_A_FILE * is_stored
            latency = requests * world.store_latency + reads * world.peer_latency
            at_once = min(reads_at_once(rows * self.row_bytes / reads, MEMORY // 2), reads)
            bytes_a_row = costs.stored_bytes_a_row if is_stored else self.row_bytes
            waiting = (latency + rows * bytes_a_row / world.bandwidth) / at_once
            working = rows * costs.sum_a_row + reads * costs.of_pieces.a_reply
            limits = (
                math.ceil(cells / self.cores) * (working + waiting),
                cells * requests / world.store_requests,
                cells * reads * world.introduction * (not is_stored),
                cells * costs.driver_a_task,
            )
            inputs, path, cpu = cells_a_range, path + max(limits), cpu + cells * working
        return Step(path, cpu)

    def merge(self):
        costs, phases = self.costs, self.costs.large.phases
        driver = sum(phases[name]["cpu_seconds"] for name in ("merging", "publishing"))
        path = cpu = driver + costs.learn_a_symbol * costs.window_symbols(self.size)
        columns = groups.columns_for(self.shards)
        path += self.shards * columns * self.world.introduction
        for name in (LEADING, FRAGMENTS):
            one = self._in_a_grid(columns) if name == FRAGMENTS and columns else self._asked(name)
            times = costs.times_asked(name, self.size)
            path, cpu = path + times * one.path, cpu + times * one.cpu
        return Step(path, cpu)

    def _asked(self, name):
        costs, own = self.costs, self.costs.shard_seconds(name, self.size) / self.shards
        size_of = lambda shards: costs.reply_bytes(name, self.size, shards / self.shards)  # noqa: E731
        return self._tree(self.shards, own, size_of, costs.in_a_tree[name])

    def _in_a_grid(self, columns):
        costs, world, pieces = self.costs, self.world, self.costs.of_pieces
        one, whole = (costs.reply_bytes(FRAGMENTS, self.size, s) for s in (1 / self.shards, 1))
        own = costs.shard_seconds(FRAGMENTS, self.size) / self.shards + one * costs.divide_a_byte
        holding = self._tree(self.shards, own, lambda _: 0, costs.in_a_tree[LEADING])
        row = pieces.fixed + columns * pieces.a_reply + one * pieces.a_byte
        row += 2 * world.peer_latency + one / columns / world.bandwidth

        def size_of(rows):
            return costs.reply_bytes(FRAGMENTS, self.size, rows * columns / self.shards) / columns

        column = self._tree(self.shards // columns, row, size_of, pieces, has_request=False)
        arriving = max(whole / columns / world.bandwidth, whole / world.head_bandwidth)
        joining = columns * pieces.a_reply + whole * costs.of_joining.a_byte
        cpu = holding.cpu + columns * column.cpu + joining
        return Step(holding.path + column.path + arriving + joining, cpu)

    def _tree(self, actors, own, size_of, summing, has_request=True):
        """Each takes `own` seconds for its reply. `size_of` gives the bytes of a sum of so many."""
        world, request = self.world, self.costs.request_bytes(self.size) * has_request

        def reply(place):
            """Return the time to it, the CPU time, and the actors that it sums."""
            is_actor, first = place >= 0, groups.FAN_IN * (place + 1)
            below = [reply(i) for i in range(actors)[first : first + groups.FAN_IN]]
            ready = summing.fixed + len(below) * summing.a_reply + own * is_actor
            arrivals = [(ready, size_of(1))] * is_actor
            for number, (path, _, count) in enumerate(below, 1):
                travel = 2 * world.peer_latency + (request + size_of(count)) / world.bandwidth
                sent = summing.fixed + number * summing.a_reply
                arrivals.append((max(ready, sent + travel + path), size_of(count)))
            now, cpu = 0, ready + sum(cpu for _, cpu, _ in below)
            for arrival, size in sorted(arrivals):
                seconds = size * summing.a_byte * bool(below)
                now, cpu = max(now, arrival) + seconds, cpu + seconds
            return now, cpu, is_actor + sum(count for _, _, count in below)

        return Step(*reply(-1)[:2])


def real_run(folder, gigabytes, workers, *flags):
    """Return its seconds. It has a Ray of its own, which is running already."""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        mock.patch.dict(os.environ, PYTHONPATH=f"{Path(__file__).resolve().parent}:{harness.ROOT}"),
        harness.ray_address(workers) as address,
    ):
        flags += "--address", address, "--workers", workers, "--trace", folder / "trace.json"
        corpus = f"generated://{round(gigabytes * 1e9)}.txt"
        program = [sys.executable, generated.__file__]
        seconds = harness.train(corpus, folder / "out", *flags, program=program).seconds
    shutil.rmtree(folder / "out.checkpoint", ignore_errors=True)
    return seconds


def narrowed_run(folder, counts, growth):
    """Merge on threads, with the bound on a window divided by `growth`."""
    bounds = CoordinatorBounds(round(CoordinatorBounds().window_symbols / growth))
    files = {"output": folder / "out", "trace": folder / "trace.json"}
    with mock.patch.object(CoordinatorBounds, "within", return_value=bounds):
        ray_bpe.train(counts=counts, vocab_size=50_000, no_checkpoint=True, **files)


def costs_in(folder, sizes=SIZES):
    costs = Costs(Run(folder / "small"), Run(folder / "large"))
    for name in sizes:
        costs.add_narrowed(SIZES[name], Run(folder / name))
    return costs


def record(arguments):
    folder, gigabytes = arguments.folder, arguments.gigabytes or 20
    counts, small = folder / "counts", f"generated://{round(gigabytes * 1e8)}.txt"
    real_run(folder / "small", gigabytes / 10, 9, "--merge-workers", 9)
    real_run(folder / "large", gigabytes, 2, "--worker-memory", MEMORY)
    ray_bpe.count(small, output=counts)
    for name, size in SIZES.items():
        narrowed_run(folder / name, counts, costs_in(folder, ()).window_growth(size))
    shutil.rmtree(counts)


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
        free = [sum(Replay(costs, size, cores, FREE_HEAD).seconds().values()) for cores in CORES]
        for cores, if_free in zip(CORES, free, strict=True):
            steps = (replay := Replay(costs, size, cores, World())).seconds()
            whole = curves.setdefault(name, {})[cores] = sum(steps.values())
            times = (f"{seconds:,.0f}" for seconds in (*steps.values(), whole))
            gains = (f"{gain:.1f}" for gain in (curves[name][CORES[0]] / whole, free[0] / if_free))
            rows.append([name, cores, replay.shards, *times, *gains])
    header = ["Simulated", "Cores", "Shards", "Start s", "Count s", "Load s", "Merge s", "Whole s"]
    harness.print_table([*header, "Speed-up", "With no limits on the head"], rows)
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
