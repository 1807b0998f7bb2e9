"""How time, memory and disk follow the shards, the limit and the corpus.

python benchmarks/scaling.py shards text.txt
python benchmarks/scaling.py requests 64 1024
python benchmarks/scaling.py limited text.txt --memory 35MB
python benchmarks/scaling.py generated 1 100 --memory 2GB
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import threading
from collections import defaultdict
from pathlib import Path
from unittest import mock

import generated
import harness
import psutil

_PART_BYTES = 1 << 20


def in_turn(corpus, variants, repeats):
    """Run each list of flags on threads. Return the median figures of each, by its name."""
    runs, results = defaultdict(list), []
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out")
        for name in [*variants] * repeats:
            whole = harness.train(corpus, output, *variants[name])
            facts = harness.run_record(output)
            phases = facts["seconds"]["counting"], facts["seconds"]["merging"]
            runs[name].append((whole.seconds, *phases, facts["rounds"], whole.megabytes))
            results.append(harness.tokenizer_files(output))
    assert all(files == results[0] for files in results), "the files differ"
    medians = {name: [*map(statistics.median, zip(*r, strict=True))] for name, r in runs.items()}
    first = next(iter(medians.values()))
    rows = [
        [name, *(f"{x:.1f}" for x in m[:3]), f"{m[3]:.0f}", f"{m[4]:,.0f}"]
        + [f"{m[i] / first[i]:.2f}" for i in (0, 2)]
        for name, m in medians.items()
    ]
    header = ["", "Whole s", "Count s", "Merge s", "Rounds", "Peak MB", "Whole ÷", "Merge ÷"]
    harness.print_table(header, rows)


def shards(arguments):
    variants = {f"{count} workers": ["--workers", count] for count in (2, 64)}
    in_turn(*arguments.inputs, variants, arguments.repeats)


def requests(arguments):
    """Count the requests with which N workers load N stored parts, on threads."""
    rows = []
    for count in map(int, arguments.inputs):
        with tempfile.TemporaryDirectory() as scratch:
            counts, output = Path(scratch, "counts"), Path(scratch, "out")
            program = [sys.executable, generated.__file__]
            flags = ["--split-size", _PART_BYTES, "--checkpoint-interval", 0, "-o", counts]
            harness.measure([*program, "count", f"generated://{count * _PART_BYTES}.txt", *flags])
            flags = ["--workers", count, "--merge-workers", count]
            harness.train(f"--counts=remote://{counts}", output, *flags, size=258, program=program)
            calls = harness.run_record(output)["calls"]
            loading = [calls["_sum"], calls["ShardServer.load"]]
            made = [sum(c.get(key, 0) for c in loading) for key in ("requests", "peer_requests")]
            parts = len(list(counts.rglob("*.parquet")))
        rows.append([f"{value:,}" for value in (parts, count, *made, sum(made))])
    harness.print_table(["Parts", "Workers", "To the store", "To workers", "Requests"], rows)


def limited(arguments):
    variants = {"No limit": [], arguments.memory: ["--worker-memory", arguments.memory]}
    in_turn(*arguments.inputs, variants, arguments.repeats)


@contextlib.contextmanager
def watching_actors(scratch):
    """Record the peaks of memory by kind of actor, of scratch files, and of shards' CPU time."""
    peaks, stop = defaultdict(float), threading.Event()

    def look():
        now = defaultdict(float)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                kind = child.cmdline()[0].removeprefix("ray::").partition(".")[0]
                status = Path(f"/proc/{child.pid}/status").read_text()
                now[kind] = max(now[kind], int(status.partition("VmHWM:")[2].split()[0]) * 1024)
                if kind == "ShardActor":
                    files = Path(f"/proc/{child.pid}/fd").iterdir()
                    own = (file for file in files if file.readlink().is_relative_to(scratch))
                    now["scratch"] += sum(file.stat().st_size for file in own)
                    now["cpu"] += sum(child.cpu_times()[:2])
        peaks.update({name: max(value, peaks[name]) for name, value in now.items()})

    def watch():
        while not stop.wait(1):
            look()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        stop.set()


def generated_run(gigabytes, memory):
    with (
        mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).resolve().parent)),
        harness.ray_address(2) as address,
        tempfile.TemporaryDirectory() as folder,
        watching_actors(scratch := Path(folder, "scratch")) as peaks,
    ):
        flags = [
            "--address",
            address,
            "--workers",
            2,
            "--worker-memory",
            memory,
            "--scratch",
            scratch,
        ]
        corpus, output = f"generated://{round(gigabytes * 1e9)}.txt", Path(folder, "out")
        whole = harness.train(corpus, output, *flags, program=[sys.executable, generated.__file__])
        facts = harness.run_record(output)
        stored = [file.stat().st_size for file in Path(folder).rglob("*.parquet")]
    seconds = whole.seconds, facts["seconds"]["counting"], facts["seconds"]["merging"], peaks["cpu"]
    # A round that narrows begins with the words of the level above, and at depth 1 those are all.
    passes = sum(round["depth"] < round["cuts"] for round in facts["round_details"])
    return [
        f"{gigabytes:g}",
        *(f"{value:,.0f}" for value in (*seconds, facts["rounds"], passes, facts["workers_lost"])),
        *(f"{peaks[kind] / 1e6:,.0f}" for kind in ("ShardActor", "CoordinatorActor")),
        f"{sum(stored) / 1e9:.1f} in {len(stored)}",
        f"{peaks['scratch'] / 1e9:.1f}",
    ]


def generated_text(arguments):
    header = ["GB", "Whole s", "Count s", "Merge s", "Shards' CPU s", "Rounds", "On all words"]
    header += ["Lost", "Shard MB", "Coordinator MB", "Counts GB, files", "Scratch GB"]
    rows = [generated_run(float(size), arguments.memory) for size in arguments.inputs]
    harness.print_table(header, rows)


if __name__ == "__main__":
    parts = {
        "shards": shards,
        "requests": requests,
        "limited": limited,
        "generated": generated_text,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("inputs", nargs="+", help="a corpus, numbers of parts, or sizes in GB")
    parser.add_argument("--memory", default="2GB", help="of each worker")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    harness.print_machine()
    harness.compile_kernels()
    parts[arguments.part](arguments)
