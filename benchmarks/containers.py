"""The documents of a corpus, written in each kind of file that is timed.

A record has an id before its text and nested metadata after it. Compression has the default levels
of the `gzip` and `zstd` commands.
"""

import csv
import gzip
import io
import itertools
import json
import os
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import peers
import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe.corpus.blocks import zstd

_FILES_A_FOLDER = 1000


def records(corpus):
    for number, text in enumerate(filter(None, peers.documents(corpus))):
        meta = {"url": f"https://example.org/{number}", "score": 0.5, "licence": None}
        yield {"id": number, "text": text, "meta": meta}


def lines(corpus, ensure_ascii=False):
    return (json.dumps(record, ensure_ascii=ensure_ascii).encode() for record in records(corpus))


def write_files(corpus, folder):
    for record in records(corpus):
        (inner := folder / f"{record['id'] // _FILES_A_FOLDER:03}").mkdir(exist_ok=True)
        (inner / f"{record['id']:06}.txt").write_bytes(record["text"].encode())


def write_lines(corpus, folder, suffix, opener, ensure_ascii=False):
    with opener(folder / f"a.{suffix}", "wb") as file:
        for line in lines(corpus, ensure_ascii):
            file.write(line + b"\n")


def write_array(corpus, folder):
    (folder / "a.json").write_bytes(b"[" + b",\n".join(lines(corpus)) + b"]")


def write_csv(corpus, folder):
    with (folder / "a.csv").open("w", encoding="utf-8", newline="") as file:
        rows = ([r["id"], r["text"], r["meta"]["url"]] for r in records(corpus))
        csv.writer(file).writerows(itertools.chain([["id", "text", "url"]], rows))


def write_parquet(corpus, folder, rows):
    pq.write_table(pa.Table.from_pylist(list(records(corpus))), folder / "a.parquet", rows)


def write_tar(corpus, folder):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for record in records(corpus):
            header, text = tarfile.TarInfo(f"{record['id']:06}.txt"), record["text"].encode()
            header.size = len(text)
            archive.addfile(header, io.BytesIO(text))


def write_wet(corpus, folder):
    with (folder / "a.warc.wet").open("wb") as file:
        for record in records(corpus):
            text, url = record["text"].encode(), record["meta"]["url"].encode()
            file.write(b"WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: %b\r\n" % url)
            file.write(b"Content-Length: %d\r\n\r\n%b\r\n\r\n" % (len(text), text))


WRITERS = {
    "small files": write_files,
    "CSV": write_csv,
    "jsonl": partial(write_lines, suffix="jsonl", opener=open, ensure_ascii=True),
    "jsonl.gz": partial(write_lines, suffix="jsonl.gz", opener=partial(gzip.open, compresslevel=6)),
    "jsonl.zst": partial(write_lines, suffix="jsonl.zst", opener=zstd.open),
    "Parquet": partial(write_parquet, rows=1000),
    "one row group": partial(write_parquet, rows=1 << 26),
    "tar": write_tar,
    "JSON array": write_array,
    "WET": write_wet,
}


def converted(corpus, kind, store):
    """Return the folder that has the corpus in this kind of file. It is made only once."""
    folder = store / f"{corpus.stem}-{kind.replace(' ', '-')}"
    if not folder.exists():
        store.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=store))
        WRITERS[kind](corpus, unfinished)
        unfinished.rename(folder)
        os.sync()
    return folder
