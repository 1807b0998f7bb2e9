"""Times the driver's own work on a simulated large run: python benchmarks/driver.py

The files and the parts' records are real, on the local disk. The workers are only names, the input
files are sparse, and the count files are empty, since the driver reads none of those.
"""

import os
import pickle
import tempfile
import time
from pathlib import Path

import harness

from ray_bpe.bpe.assignment import fill_gaps
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.count_cache import CountRef
from ray_bpe.counts.files import CountFile
from ray_bpe.counts.parts import Coverage, Covered, Part
from ray_bpe.counts.sources import demand_of, find_sources
from ray_bpe.counts.store import Store
from ray_bpe.counts.worker import CountWorker, Target
from ray_bpe.jobs.goal import Goal
from ray_bpe.runtime.host import Call
from ray_bpe.settings.config import make_spec
from ray_bpe.settings.specs import TrainSpec
from ray_bpe.storage.location import Location

FILES, PARTS, WORKERS = 100_000, 10_000, 1000
FILE_BYTES = 6_000_000


def write_corpus(folder):
    for number in range(FILES):
        path = folder / f"{number % 100:02}/documents-{number:06}.jsonl.zst"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        # The first thousandth are tiny, so that some splits name as many files as they may.
        os.truncate(path, 100 if number % 100 == 0 else FILE_BYTES)


def write_parts(corpus, folder):
    """They cover nine tenths of the files."""
    segments = corpus.wanted()[FILES // 10 :]
    for number in range(PARTS):
        (file := Path(folder.path, f"part-{number:016x}.parquet")).touch()
        covered = tuple(map(Covered.of, segments[number::PARTS]))
        Part(covered, Totals(), "error", (CountFile(file.name, 10**6, 10**7, 1024),)).write(folder)


def plan(config, store):
    pretokenizer = Goal.of(config).pretokenizer
    (corpus,), _ = find_sources(config, (), pretokenizer, store, None)
    demand_of([corpus])
    return corpus


def resume(corpus, store):
    coverage = Coverage(corpus.wanted())
    store.begin(corpus.record)
    parts = [part for part in store.parts(corpus.record) if coverage.claim(part.segments)]
    assert len(parts) == PARTS
    return parts, corpus.splits_of(coverage.gaps())


def divide(parts, folder):
    """Hand out the ranges of hashes with the list of all files."""
    fill_gaps(dict.fromkeys(range(WORKERS), ()))
    return pickle.dumps([CountRef(file, folder, None) for part in parts for file in part.files])


def main():
    seconds = {}

    def timed(function, *args):
        started = time.perf_counter()
        result = function(*args)
        seconds[function.__name__] = time.perf_counter() - started
        return result

    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(Path(scratch, "corpus"))
        config, store = (
            make_spec(TrainSpec, vocab_size=1000, inputs=f"{scratch}/corpus"),
            Store(Location.of(f"{scratch}/c")),
        )
        corpus = timed(plan, config, store)
        store.begin(corpus.record)
        write_parts(corpus, folder := store.folder_of(corpus.record))
        parts, splits = timed(resume, corpus, store)
        shared = timed(divide, parts, folder)
    target = Target(0, folder, "error", WORKERS)
    task = max(len(pickle.dumps(Call(CountWorker.count, (target, 0, s, 0), {}))) for s in splits)
    rows = [[name, f"{s:.1f} s"] for name, s in (seconds | {"all": sum(seconds.values())}).items()]
    rows += [["The largest task", f"{task / 1e3:.1f} kB"]]
    rows += [["The list of count files, sent once to each node", f"{len(shared) / 1e3:.0f} kB"]]
    harness.print_table([f"{FILES:,} files, {PARTS:,} parts, {WORKERS:,} workers", ""], rows)


if __name__ == "__main__":
    harness.print_machine()
    main()
