"""Whole runs on the same documents in several formats, as ratios to plain text.

    python benchmarks/formats.py text.txt code.txt [--only FORMAT...] [--keep FOLDER]

The runs are taken in turn, and all must give the same tokenizer. A JSON record has an id before its
text and nested metadata after it. "escaped" is `ensure_ascii=True`, which is Python's default.
"""

import argparse
import contextlib
import gzip
import itertools
import json
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import harness
import peers
import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe.corpus.blocks import zstd

FILES = 8
GROUP = 100  # documents: the files take turns at such groups, so that their sizes are alike


def groups_of(corpus, size):
    documents = peers.documents(corpus)
    return iter(lambda: list(itertools.islice(documents, size)), [])


def write_lines(corpus, folder, suffix, opener, files=FILES, ensure_ascii=False):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        paths = (folder / f"{number}.{suffix}" for number in range(files))
        streams = [stack.enter_context(opener(path)) for path in paths]
        for stream, group in zip(itertools.cycle(streams), groups_of(corpus, GROUP)):
            for text, number in zip(group, numbers, strict=False):
                meta = {"url": f"https://example.org/{number}", "score": 0.5, "licence": None}
                record = {"id": number, "text": text, "meta": meta}
                stream.write(json.dumps(record, ensure_ascii=ensure_ascii).encode() + b"\n")


def write_parquet(corpus, folder):
    with pq.ParquetWriter(folder / "a.parquet", pa.schema({"text": pa.string()})) as table:
        for group in groups_of(corpus, 1000):
            table.write_table(pa.table({"text": group}))


# The levels are the defaults of the `zstd` and `gzip` commands.
open_zstd = partial(zstd.open, mode="wb", level=3)
open_gzip = partial(gzip.open, mode="wb", compresslevel=6)
WRITERS = {
    "jsonl.zst": partial(write_lines, suffix="jsonl.zst", opener=open_zstd),
    "jsonl.zst-escaped": partial(
        write_lines, suffix="jsonl.zst", opener=open_zstd, ensure_ascii=True
    ),
    "jsonl.gz": partial(write_lines, suffix="jsonl.gz", opener=open_gzip),
    "jsonl": partial(write_lines, suffix="jsonl", opener=lambda path: path.open("wb"), files=1),
    "parquet": write_parquet,
}


def converted(corpus, name, store):
    folder = store / f"{corpus.stem}-{name}"
    if not folder.exists():
        partial_folder = Path(tempfile.mkdtemp(dir=store))
        WRITERS[name](corpus, partial_folder)
        partial_folder.rename(folder)
        os.sync()
    return folder


def compare(corpus, names, store, scratch, repeats):
    inputs = {"text": corpus} | {name: converted(corpus, name, store) for name in names}
    rounds = [
        [harness.train(path, scratch / name).seconds for name, path in inputs.items()]
        for _ in range(repeats)
    ]
    models = {(scratch / name / "model.json").read_bytes() for name in inputs}
    assert len(models) == 1, "the formats give different tokenizers"
    seconds = dict(zip(inputs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    rows = [[name, f"{s:.2f}", f"{s / seconds['text']:.2f}"] for name, s in seconds.items()]
    harness.print_table([f"{corpus.name} as", "Seconds", "× text"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--keep", type=Path, help="keep the converted files here, to use again")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    harness.print_machine()
    harness.compile_kernels()
    with tempfile.TemporaryDirectory() as scratch:
        (lines := Path(scratch, "a.jsonl")).write_text('{"text": "This compiles the parser."}')
        harness.train(lines, Path(scratch, "out"), size=260)
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
    for corpus in arguments.corpora:
        with tempfile.TemporaryDirectory() as scratch:
            store = arguments.keep or Path(scratch)
            compare(corpus, arguments.only, store, Path(scratch), arguments.repeats)


if __name__ == "__main__":
    main()
