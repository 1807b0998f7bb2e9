"""Time each kind of input, engine, command and Python function beside a plain training run.

    python benchmarks/interfaces.py text.txt [--only PART...] [--repeats 3] [--store FOLDER]

Each figure is a median of runs that took turns. Commands are whole processes. The small input is
the corpus's first 100 kB. `--store` keeps the corpus in its other kinds of file for the next time.
"""

import argparse
import gc
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import containers
import distant
import harness
import peers

import ray_bpe

from no_compiler import AS_A_USER, without_numba

SMALL_BYTES, SOME_BYTES, OBJECTS = 100e3, 20e6, 20_000
SMALL_VOCABULARY, VOCABULARY = 1000, 50_000


class Bench(NamedTuple):
    corpus: Path
    scratch: Path
    store: Path
    repeats: int

    def in_turn(self, contestants):
        """Return the median of each function's results."""
        results = [[run() for run in contestants.values()] for _ in range(self.repeats)]
        medians = map(statistics.median, zip(*results, strict=True))
        return dict(zip(contestants, medians, strict=True))

    def print_ratios(self, title, contestants):
        """The first is the measure of the others."""
        seconds = self.in_turn(contestants)
        first = next(iter(seconds.values()))
        rows = [[name, f"{each:.2f}", f"{each / first:.2f}"] for name, each in seconds.items()]
        harness.print_table([title, "Seconds", "÷ the first"], rows)

    def command(self, *words, **options):
        """Run it with nothing at `out`, and nothing in the way of a checkpoint."""
        for folder in ("out", "out.checkpoint"):
            shutil.rmtree(self.scratch / folder, ignore_errors=True)
        program = options.pop("program", harness.CLI)
        harness.into_page_cache(word for word in words if isinstance(word, Path))
        with (self.scratch / "printed").open("wb") as printed:
            return harness.measure([*program, *words], stdout=printed, **options).seconds

    def train(self, path, *flags, size=VOCABULARY, **options):
        out = self.scratch / "out"
        return self.command("train", path, "--vocab-size", size, "-o", out, *flags, **options)

    def tokenizer(self, size=VOCABULARY):
        if not (folder := self.scratch / f"tokenizer-{size}").exists():
            self.train(self.corpus, size=size)
            (self.scratch / "out").rename(folder)
        return folder

    def tokenize(self, path, *flags, layout="megatron"):
        tokenizer, out = self.tokenizer(), self.scratch / "out"
        return self.command("tokenize", tokenizer, path, "--layout", layout, "-o", out, *flags)

    def converted(self, kind):
        return containers.converted(self.corpus, kind, self.store)

    def documents(self, size, after=0):
        taken, total = [], -after
        for document in peers.documents(self.corpus):
            taken += [document] * (total >= 0)
            if (total := total + len(document.encode())) >= size:
                break
        return taken


def inputs(bench):
    """It fails unless every kind of file gives the same merges."""
    merges = set()

    def train(path):
        seconds = bench.train(path)
        merges.add((bench.scratch / "out/merges.txt").read_bytes())
        return seconds

    paths = {"plain": bench.corpus} | {kind: bench.converted(kind) for kind in containers.WRITERS}
    bench.print_ratios("train from", {kind: partial(train, path) for kind, path in paths.items()})
    if len(merges) > 1:
        sys.exit("The kinds of file gave different merges.")
    kinds = ("plain", "small files", "jsonl.gz", "Parquet")
    bench.print_ratios("tokenize from", {k: partial(bench.tokenize, paths[k]) for k in kinds})
    to = partial(bench.tokenize, paths["jsonl"])
    layouts = {
        "Megatron": to,
        "Parquet": partial(to, layout="parquet"),
        "Parquet with --keep": partial(to, "--keep", "id", "--keep", "meta.url", layout="parquet"),
    }
    bench.print_ratios("tokenize jsonl to", layouts)


def engines(bench):
    """An idle Ray takes CPU, so each run has its own."""
    train = partial(bench.train, bench.corpus)

    def on_ray():
        with harness.ray_address(2) as address:
            return train("--address", address)

    def first_run():
        return train(env=os.environ | {"RAY_BPE_CACHE": tempfile.mkdtemp(dir=bench.scratch)})

    contestants = {
        "2 threads": train,
        "1 thread": partial(train, "--workers", 1),
        "a running Ray": on_ray,
        "--address local": partial(train, "--address", "local"),
        "256,000 tokens": partial(train, size=256_000),
        "a first run": first_run,
    }
    bench.print_ratios("train on", contestants)


def image(bench):
    """`ray-bpe warm` fills a cache as on a generic CPU. The run may only read it, without Numba."""
    cache = {"RAY_BPE_CACHE": str(folder := bench.scratch / "image")}
    seconds = bench.command("warm", env=os.environ | cache | {"NUMBA_CPU_NAME": "generic"})
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"\nray-bpe warm took {seconds:.0f} s and wrote {size / 1e6:.1f} MB.")
    folder.chmod(0o555)
    settings = os.environ | cache | without_numba(bench.scratch, harness.ROOT)
    train, program = partial(bench.train, bench.corpus), [*AS_A_USER, *harness.CLI]
    runs = {"warm": train, "in an image": partial(train, env=settings, program=program)}
    bench.print_ratios("train", runs)


def commands(bench):
    (small := bench.scratch / "small.txt").write_text(peers.END.join(bench.documents(SMALL_BYTES)))
    columns = [
        bench.in_turn(_commands(bench, path, size))
        for path, size in ((small, SMALL_VOCABULARY), (bench.corpus, VOCABULARY))
    ]
    rows = [[name, *(f"{column[name]:.2f}" for column in columns)] for name in columns[0]]
    harness.print_table(["Command", "Small, seconds", "Large"], rows)


def _commands(bench, path, size):
    run, out, ours = bench.command, bench.scratch / "out", bench.tokenizer()
    other, counts = bench.tokenizer(VOCABULARY // 2), bench.scratch / f"counts-{size}"
    run("count", path, "-o", counts)
    run("encode", ours, path)
    ids = (bench.scratch / "printed").rename(bench.scratch / f"ids-{size}")
    train, to_out = partial(bench.train, path, size=size), lambda *words: run(*words, "-o", out)
    return {
        "--help": partial(run, "--help"),
        "train": train,
        "train --dry-run": partial(train, "--dry-run"),
        "train --from": partial(to_out, "train", path, "--from", other, "--add", size // 10),
        "train --only": partial(train, "--only", r"\D+"),
        "count": partial(to_out, "count", path),
        "train --counts": partial(bench.train, f"--counts={counts}", size=size),
        "tokenize": partial(bench.tokenize, path),
        "eval": partial(run, "eval", ours, "--input", path),
        "prune": partial(to_out, "prune", ours, "--input", path, "--vocab-size", VOCABULARY // 2),
        "encode": partial(run, "encode", ours, path),
        "decode": partial(run, "decode", ours, ids),
        "inspect --input": partial(run, "inspect", ours, "--id", 5000, "--input", path),
        "diff --input": partial(run, "diff", ours, other, "--input", path),
        "convert": partial(run, "convert", ours, out, "--format", "huggingface"),
    }


def functions(bench):
    """Each gets a new tokenizer, whose threads have seen other text once."""
    folder, others = bench.tokenizer(), bench.documents(SOME_BYTES, after=SOME_BYTES)
    columns = []
    for size, vocabulary in (SMALL_BYTES, SMALL_VOCABULARY), (SOME_BYTES, VOCABULARY):
        texts = bench.documents(size)
        calls = _functions(folder, texts, ray_bpe.load(folder).encode_batch(texts), vocabulary)
        timed = {name: partial(_milliseconds, call, folder, others) for name, call in calls.items()}
        columns.append(bench.in_turn(timed))
    rows = [[name, *(f"{column[name]:.1f}" for column in columns)] for name in columns[0]]
    harness.print_table(["Function", "100 kB, milliseconds", "20 MB"], rows)


def _functions(folder, texts, ids, size):
    calls = {
        "load": lambda _: ray_bpe.load(folder),
        "train(texts=)": lambda _: ray_bpe.train(texts=texts, vocab_size=size),
        "train_bpe": lambda _: ray_bpe.train_bpe(peers.END.join(texts), size),
        "encode": lambda tokenizer: list(map(tokenizer.encode, texts)),
        "decode": lambda tokenizer: list(map(tokenizer.decode, ids)),
    }
    for name, threads in itertools.product(("encode_batch", "encode_batch_to_numpy"), (1, 2)):
        method = getattr(ray_bpe.Tokenizer, name)
        calls[f"{name}, threads={threads}"] = partial(method, texts=texts, threads=threads)
    return calls


def _milliseconds(call, folder, others):
    tokenizer = ray_bpe.load(folder)
    tokenizer.decode(tokenizer.encode_batch(others, threads=2)[0])
    gc.collect()
    started = time.perf_counter()
    _kept = call(tokenizer)  # freeing it is the caller's work
    return (time.perf_counter() - started) * 1e3


def storage(bench):
    """One worker counts from simulated storage."""
    objects = bench.scratch / "objects"
    for number, text in enumerate(itertools.islice(peers.documents(bench.corpus), OBJECTS)):
        (objects / f"{number // 1000}").mkdir(parents=True, exist_ok=True)
        (objects / f"{number // 1000}/{number}.txt").write_text(text)
    rows = []
    for name, path in ("one object", bench.corpus), (f"{OBJECTS:,} objects", objects):
        distant.requests.clear()
        ray_bpe.train(f"distant://{path}", vocab_size=300, workers=1, output=bench.scratch / name)
        record = harness.run_record(bench.scratch / name)
        seconds = record["seconds"]["counting"]
        rate = sum(source["bytes"] for source in record["sources"].values()) / 1e6 / seconds
        rows.append([name, f"{seconds:.1f}", f"{rate:.0f}", f"{distant.mean_under_way():.0f}"])
    harness.print_table(["Simulated storage", "Seconds", "MB/s", "Requests under way"], rows)


def main():
    parts = {part.__name__: part for part in (inputs, engines, image, commands, functions, storage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--store", type=Path)
    arguments = parser.parse_args()
    harness.print_machine()
    harness.compile_kernels()
    with tempfile.TemporaryDirectory() as folder, mock.patch("ray_bpe.api.visible_log"):
        scratch = Path(folder)
        bench = Bench(arguments.corpus, scratch, arguments.store or scratch, arguments.repeats)
        for name in arguments.only:
            parts[name](bench)


if __name__ == "__main__":
    main()
