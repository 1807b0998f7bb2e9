"""A dry run checks what a run would, writes nothing, and comes within a factor of 2."""

import csv
import gzip
import json
import random
import tarfile
import time
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ray_bpe
from ray_bpe.corpus import reader
from ray_bpe.errors import ConfigError, InputError, RayBpeError

from helpers import END, run_cli, run_record


@pytest.fixture(scope="module")
def documents():
    """About 24 MB, whose words follow Zipf's law."""
    rng = random.Random(0)
    lines = [
        " ".join(f"w{int(rng.random() ** -3):x}".translate(LETTERS) for _ in range(40))
        for _ in range(4000)
    ]
    return [" ".join(rng.choices(lines, k=60)) for _ in range(2400)]


LETTERS = str.maketrans("0123456789", "ghijklmnop")


def write(documents, file):
    records = [{"text": text, "other": text[::-1].upper()} for text in documents]
    match file.suffix:
        case ".txt":
            file.write_text(END.join(documents))
        case ".gz":
            file.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode(), 1))
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(records), file)
        case ".csv":
            with file.open("w") as opened:
                csv.writer(opened).writerows([records[0], *(r.values() for r in records)])
        case ".zip":
            with zipfile.ZipFile(file, "w") as archive:
                for number, text in enumerate(documents):
                    archive.writestr(f"{number}.txt", text)
        case ".tar":
            write(documents, plain := file.with_suffix(".txt"))
            with tarfile.open(file, "w") as archive:
                archive.add(plain, "a.txt")
        case "":
            file.mkdir()
            for number, text in enumerate(documents):
                (file / f"{number}.txt").write_text(text)


@pytest.mark.parametrize(
    "name", ["a.txt", "a.jsonl.gz", "a.parquet", "a.csv", "a.zip", "a.tar", "a"]
)
def test_the_text_is_estimated_from_a_part_of_it(name, documents, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_bpe.corpus.sample.SAMPLE_BYTES", 8 << 20)
    write(documents, tmp_path / name)
    estimate = ray_bpe.count(tmp_path / name, output=tmp_path / "o", dry_run=True)["estimate"]
    text = sum(map(len, documents))
    assert estimate["sample_bytes"] < text / 2
    assert text / 1.5 < estimate["text_bytes"] < text * 1.5


@pytest.fixture(scope="module")
def tokenizer(corpus, tmp_path_factory):
    ray_bpe.train(corpus, vocab_size=2000, output=(folder := tmp_path_factory.mktemp("t") / "t"))
    return folder


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_the_figures_of_each_job_are_near_its_runs(corpus, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_bpe.corpus.sample.SAMPLE_BYTES", 256 << 10)
    monkeypatch.setattr("ray_bpe.corpus.sample._SEGMENT_BYTES", 8 << 10)

    def dry(function, *arguments, **settings):
        estimate = function(*arguments, **settings, dry_run=True)["estimate"]
        assert list(tmp_path.iterdir()) == []
        return estimate

    output = tmp_path / "new" / "out"
    trained = dry(
        ray_bpe.train, corpus, vocab_size=2000, output=output, trace=tmp_path / "a/b.json"
    )
    pruned = dry(ray_bpe.prune, tokenizer, corpus, vocab_size=1000, output=output)
    measured = dry(ray_bpe.evaluate, tokenizer, corpus, html=output, status=tmp_path / "status")
    encoded = dry(ray_bpe.tokenize, tokenizer, corpus, layout="megatron", output=output)
    tokens = ray_bpe.tokenize(tokenizer, corpus, layout="megatron", output=output)["tokens"]
    ray_bpe.prune(tokenizer, corpus, vocab_size=1000, output=tmp_path / "pruned")
    distinct = run_record(tokenizer)["calls"]["ShardServer.load"]["rows_made"]
    for estimate, real in [
        (trained["distinct_pretokens"], distinct),
        (trained["stored_bytes"], size_of(tokenizer.parent)),
        (pruned["stored_bytes"], size_of(tmp_path / "pruned")),
        (encoded["stored_bytes"], size_of(output)),
        *((each["tokens"], tokens) for each in (pruned, measured, encoded)),
    ]:
        assert real / 2 < estimate < real * 2


def test_stored_counts_and_a_cap_need_no_whole_reading(corpus, tmp_path):
    ray_bpe.count(corpus, output=tmp_path / "counts")
    size = corpus.stat().st_size
    stored = ray_bpe.train(counts=tmp_path / "counts", vocab_size=300, dry_run=True)["estimate"]
    assert stored["sample_bytes"] == 0 and stored["text_bytes"] == pytest.approx(size, rel=0.1)
    sources = [{"name": "some", "paths": corpus, "max_bytes": 100_000}]
    capped = ray_bpe.train(sources=sources, vocab_size=300, dry_run=True)["estimate"]
    assert (
        capped["text_bytes"] == 100_000
        and capped["distinct_pretokens"] < stored["distinct_pretokens"]
    )


def test_it_stops_where_a_run_would(corpus, tokenizer, tmp_path):
    (tmp_path / "file").write_text("a file")
    (tmp_path / "bad.txt").write_bytes(b"caf\xe9 au lait, " * 9)
    (tmp_path / "empty.jsonl").write_text('{"text": ""}\n')
    for settings, kind, message in [
        ({"output": tokenizer}, ConfigError, "pass --overwrite"),
        ({"output": tmp_path / "file/below"}, RayBpeError, "file"),
        ({"inputs": tmp_path / "missing"}, InputError, "missing"),
        ({"inputs": tmp_path / "bad.txt"}, InputError, "not valid UTF-8"),
        ({"inputs": tmp_path / "empty.jsonl"}, InputError, "no text"),
        ({"address": "127.0.0.1:9"}, RayBpeError, "no Ray head"),
        ({"inputs": None, "texts": ["a"]}, ConfigError, "dry run"),
    ]:
        with pytest.raises(kind, match=message):
            ray_bpe.train(**{"inputs": corpus, "vocab_size": 300, "dry_run": True} | settings)


def test_the_command_says_that_these_are_estimates_and_which_files_will_lack(corpus, tmp_path):
    flags = "--vocab-size", 300, "--normalize", "nfc", "-o", tmp_path / "out", "--dry-run"
    printed = run_cli("train", corpus, *flags).stdout
    assert printed.startswith("These are estimates")
    assert "No tokenizer.tiktoken: " in printed and "--worker-memory" in printed
    assert list(tmp_path.iterdir()) == []


def test_a_source_without_text_is_refused_or_at_least_named(tmp_path, monkeypatch, caplog):
    (file := tmp_path / "a.jsonl").write_text('{"text": "some text", "n": 1}\n' * 50_000)
    settings = {"output": tmp_path / "out", "dry_run": True}
    with pytest.raises(InputError, match="has the field 'm'"):
        ray_bpe.count(file, where={"m": 1}, **settings)
    sources = [{"name": f"n{n}", "paths": file, "where": {"n": n}} for n in (1, 2)]
    with pytest.raises(InputError, match="leaves the source 'n2' no text"):
        ray_bpe.count(sources=sources, **settings)
    monkeypatch.setattr("ray_bpe.corpus.sample.SAMPLE_BYTES", 1 << 19)
    ray_bpe.count(sources=sources, **settings)
    assert "The sample of the source 'n2' has no text" in caplog.text


def test_a_wait_for_the_compiler_does_not_shrink_the_sample(corpus, tmp_path, monkeypatch):
    waits, is_utf8 = [0.5], reader.is_utf8

    def compiling(documents):
        time.sleep(waits.pop() if waits else 0)
        return is_utf8(documents)

    monkeypatch.setattr(reader, "is_utf8", compiling)
    monkeypatch.setattr("ray_bpe.corpus.sample._READING_SECONDS", 0.5)
    estimate = ray_bpe.count(corpus, output=tmp_path / "out", dry_run=True)["estimate"]
    assert estimate["sample_bytes"] > corpus.stat().st_size / 2 > 256 << 10
