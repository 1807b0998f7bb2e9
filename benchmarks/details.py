"""Figures other than whole runs against peers.

    python benchmarks/details.py text.txt code.txt [--only PART...]

Each ratio compares measurements that were taken in turn, in this one run.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import harness
import peers
import regex
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

from ray_bpe.bpe.shard_server import ShardServer
from ray_bpe.corpus.listing import list_files
from ray_bpe.corpus.splits import Segment, Split
from ray_bpe.counts.worker import Target
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.storage import streams
from ray_bpe.storage.location import Location


def seconds_of(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def in_turn(contestants, repeats):
    """The median of each function's results."""
    results = [[run() for run in contestants.values()] for _ in range(repeats)]
    return dict(zip(contestants, map(statistics.median, zip(*results, strict=True)), strict=True))


def first_documents(corpus, size):
    documents, total = [], 0
    for document in peers.documents(corpus):
        documents.append(document)
        if (total := total + len(document.encode())) >= size:
            break
    return documents, total


def counting(corpus, scratch, repeats):
    """One core reads, validates, splits and counts the whole file. `regex` gets its first 20 MB."""
    (file,) = list_files([str(corpus)], {})
    split = Split((Segment(file, 0, file.size),), ReadOptions())
    documents, size = first_documents(corpus, 20e6)

    def ours(name):
        worker = ShardServer(
            Pretokenizer(Recipe.of_pattern(PRESETS[name].steps[0]), [peers.END]), Allowance(None)
        )
        return file.size / 1e6 / seconds_of(worker.count, Target(0, None, "error"), 0, split, None)

    def baseline():
        pattern, words = regex.compile(PRESETS["gpt2"].steps[0]), Counter()
        return (
            size / 1e6 / seconds_of(lambda: [words.update(pattern.findall(d)) for d in documents])
        )

    presets = {name: lambda name=name: ours(name) for name in ("gpt2", "cl100k", "o200k")}
    rates = in_turn({"regex, gpt2": baseline, **presets}, repeats)
    rows = [
        [name, f"{rate:.1f}", f"{rate / rates['regex, gpt2']:.1f}", f"{rate / rates['gpt2']:.0%}"]
        for name, rate in rates.items()
    ]
    harness.print_table([f"Counting {corpus.name}", "MB/s", "× regex", "Of gpt2"], rows)


class DistantFile(LocalFileOpener):
    """Stands in for object storage: 30 ms to open, then 30 ms and 80 MB/s for each request."""

    def __init__(self, *args, **options):
        time.sleep(0.03)
        super().__init__(*args, **options)

    def readinto(self, buffer):
        time.sleep(0.03 + len(buffer) / 80e6)
        return self.f.readinto(buffer)


class DistantDisk(LocalFileSystem):
    protocol = "distant"
    async_impl = True  # as object stores are: threads may share it
    mirror_sync_methods = False

    def _open(self, path, mode="rb", **_):
        return DistantFile(path, mode, fs=self)


def remote(corpus, scratch, repeats):
    """One worker counts one 256 MB split, with and without requests made side by side."""
    (file,) = list_files([str(corpus)], {})
    file = file._replace(location=Location(DistantDisk(), str(corpus)))
    size = min(file.size, 1 << 28)
    split = Split((Segment(file, 0, size),), ReadOptions())

    def rate(requests):
        worker = ShardServer(
            Pretokenizer(Recipe.of_pattern(PRESETS["gpt2"].steps[0]), [peers.END]), Allowance(None)
        )
        with mock.patch.object(streams, "REQUESTS_AHEAD", requests):
            return size / 1e6 / seconds_of(worker.count, Target(0, None, "error"), 0, split, None)

    rates = in_turn({n: lambda n=n: rate(n) for n in (1, streams.REQUESTS_AHEAD)}, repeats)
    rows = [[n, f"{r:.0f}", f"{r / rates[1]:.1f}"] for n, r in rates.items()]
    harness.print_table([f"Requests at a time for {corpus.name}, simulated", "MB/s", "× one"], rows)


def sizes(corpus, scratch, repeats):
    def run(size):
        return harness.train(corpus, scratch / str(size), size=size).seconds

    seconds = in_turn({size: lambda size=size: run(size) for size in (50_000, 256_000)}, repeats)
    rows = [
        [
            f"{size:,}",
            f"{s:.1f}",
            f"{s / seconds[50_000]:.2f}",
            harness.run_record(scratch / str(size))["rounds"],
        ]
        for size, s in seconds.items()
    ]
    harness.print_table([f"Tokens from {corpus.name}", "Seconds", "× 50,000", "Rounds"], rows)


def startup(corpus, scratch, repeats):
    (tiny := scratch / "tiny.txt").write_text(first_documents(corpus, 20_000)[0][0])

    def run(**environment):
        return harness.train(tiny, scratch / "out", size=500, env=os.environ | environment).seconds

    cases = {
        "--help": lambda: harness.measure([*harness.CLI, "--help"]).seconds,
        "A tiny corpus": run,
        "The same, compiling": lambda: run(RAY_BPE_CACHE=tempfile.mkdtemp(dir=scratch)),
    }
    rows = [[name, f"{seconds:.2f}"] for name, seconds in in_turn(cases, repeats).items()]
    harness.print_table(["Whole process", "Seconds"], rows)


def main():
    parts = {part.__name__: part for part in (counting, remote, sizes, startup)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    harness.print_machine()
    harness.compile_kernels()
    for name in arguments.only:
        for corpus in arguments.corpora[: 1 if name == "startup" else None]:
            with tempfile.TemporaryDirectory() as scratch:
                parts[name](corpus, Path(scratch), arguments.repeats)


if __name__ == "__main__":
    main()
