"""A folder gives the text that is meant: no other split, no deleted row, and nothing twice."""

import gzip
import json
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.cli import cli
from ray_bpe.corpus import listing
from ray_bpe.formats.table import WRITABLE

from helpers import run_record, spelled
from tabular import lines, packed, read, save, write_all

UUID = "0a1b2c3d-0000-4000-8000-0123456789ab"


def run(*args):
    cli.main(list(map(str, args)), standalone_mode=False)


@pytest.mark.parametrize("kind", ["folder", "tgz", "zip"])
def test_a_source_tree_is_an_ordinary_corpus(kind, tmp_path):
    text = {
        "README.md": "# A project",
        "train.py": "learn()",
        "train/model.py": "pass",
        "test/test_model.py": "assert 1",
        "model.c": "int a;",
        "model.h": "int b;",
        "solver.jl": "x = 1",
        "package.json": '{\n "name": "a"\n}',
        "test/cases.json": '[{"a": 1}]',
        "test/train.csv": "a,b\n1,2",
        "test/test.csv": "a,b\n3,4",
        "demo.ipynb": '{\n "cells": [{"text": "a"}]\n}',
    }
    others = {"logo.png": b"\x89PNG", "paper.pdf": "%PDF", "x.zip": packed("zip", {"z.txt": "z"})}
    files = text | others if kind == "folder" else {f"a.{kind}": packed(kind, text | others)}
    assert Counter(read(write_all(tmp_path, files))[0]) == Counter([*text.values(), "z"])


@pytest.mark.parametrize("most_sniffed", [0, 32])
def test_binaries_among_code_are_passed_over(most_sniffed, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_SNIFFED", most_sniffed)
    write_all(tmp_path, {"a.c": "a", "a.o": rng.randbytes(900) + b"strings " * 9, "Makefile": "b"})
    for size in (50, 10**6):
        assert read(tmp_path, size)[0] == ["b", "a"]


@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_a_source_trees_fixtures_that_hold_no_text_are_passed_over(kind, tmp_path, rng):
    zones = {"CET": rng.randbytes(900), "GMT": b"TZif" + bytes(40) + b"\xff\xffGMT", "z": "z"}
    files = {"a.py": "a" * 9999, "zones.zip": packed("zip", zones)}
    for name, field in (("b.parquet", "n"), ("c.feather", "n"), ("d.parquet", "text")):
        files[name] = save(tmp_path / name, [{field: "d"}]).read_bytes()
    tree = write_all(tmp_path / "t", files if kind == "folder" else {"a.tar": packed(kind, files)})
    assert sorted(read(tree)[0]) == ["a" * 9999, "d", "z"]
    message = r"b\.parquet has no column 'text'" if kind == "folder" else "CET is binary"
    with pytest.raises(RayBpeError, match=message):
        read(tree, text_field="text")


def test_among_code_records_stay_records_and_a_link_is_read_once(tmp_path):
    files = {"a.py": "a" * 999, "b.py": "b", "c.json": '[{"text": "c"}]', "d.csv": "id,text\n1,d"}
    (write_all(tmp_path, files) / "link.py").symlink_to("b.py")
    assert read(tmp_path)[0] == ["a" * 999, *"bcd"]


@pytest.mark.parametrize("data", [lines("a" * 50), b'[{"text": "%b"}]' % (b"a" * 50)])
def test_scripts_beside_data(data, tmp_path):
    write_all(tmp_path, {"a.json": data, "load.py": "b", "clean.py": "c"})
    with pytest.raises(RayBpeError, match=r"plain text among .*clean\.py: .*glob.*--format text"):
        read(tmp_path)
    assert read(tmp_path, format="text")[0] == [data.decode(), "c", "b"]
    assert read([tmp_path / "*.json", tmp_path / "*.py"])[0] == ["a" * 50, "c", "b"]


@pytest.mark.parametrize(
    "name",
    ["{}/0.jsonl", "data/{}-00000-of-00001.jsonl", "en/c4-{}.0.json", "wiki.{}.raw", "split={}/a"],
)
def test_splits(name, tmp_path):
    splits = ["test", "train", "validation"]
    write_all(tmp_path, {name.format(s): lines(s) if ".json" in name else s for s in splits})
    with pytest.raises(RayBpeError, match=r"splits test, train, validation: .*split train.* all"):
        read(tmp_path)
    assert read(tmp_path, dataset_split="all")[0] == splits
    assert read([tmp_path / name.format(split) for split in splits])[0] == splits
    for split in splits:
        assert read(tmp_path, dataset_split=split)[0] == [split]


@pytest.mark.parametrize("kind", ["folder", "zip"])
@pytest.mark.parametrize(
    ("test", "others"),
    [
        ("test-00000-of-00001", ["train-00000-of-00001", "unsupervised-00000-of-00001"]),  # IMDb
        ("test", ["data"]),
        ("test/0", ["0", "1"]),
        ("testset", ["trainset"]),
    ],
)
def test_a_test_split_beside_data_with_other_names(test, others, kind, tmp_path):
    files = {f"{name}.jsonl": lines(name * (1 + 9 * (name[0] == "u"))) for name in [*others, test]}
    path = write_all(tmp_path / "a", files if kind == "folder" else {"a.zip": packed(kind, files)})
    with pytest.raises(RayBpeError, match="has the splits test, train"):
        read(path)
    assert read(path, dataset_split="test")[0] == [test]
    documents = read(path, dataset_split="train")[0]
    assert len(documents) == len(others)
    assert test not in documents


def test_a_benchmark_has_splits_but_a_crawl_by_topic_has_none(tmp_path):
    write_all(tmp_path, {f"a/{name}.jsonl": lines(name) for name in ("test", "validation")})
    with pytest.raises(RayBpeError, match="splits test, validation: pass --dataset-split test"):
        read(tmp_path / "a")
    topics = ["blood-test", "dev", "news", "test-prep", "testing"]
    assert read(write_all(tmp_path / "b", {f"{t}.jsonl": lines(t) for t in topics}))[0] == topics


def test_prose_beside_data_is_meant_only_if_there_is_much(tmp_path):
    write_all(tmp_path, {"a.jsonl": lines("a" * 500), "b.txt": "b" * 200})
    assert len(read(tmp_path)[0]) == 2
    with pytest.raises(RayBpeError, match=r"plain text among .*b\.txt"):
        read(write_all(tmp_path, {"b.txt": "a note"}))


def test_without_splits_all_is_for_training(tmp_path):
    folder = write_all(tmp_path / "a", {"blood-test.txt": "a", "contest.txt": "b", "x.txt": "c"})
    assert read(folder)[0] == read(folder, dataset_split="train")[0] == ["a", "b", "c"]
    with pytest.raises(RayBpeError, match=r"no file of text is left.*--dataset-split"):
        read(folder, dataset_split="validation")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_hive_partitions(suffix, tmp_path):
    for language, year in (
        ("en", 2020),
        ("en", 2024),
        ("zh%2Fcn", 2024),
        ("__HIVE_DEFAULT_PARTITION__", 1),
    ):
        rows = [{"text": f"{language[:2]}{year}-{n}", "n": n} for n in (0, 1)]
        save(tmp_path / f"language={language}/year={year}/a.{suffix}", rows)
    assert read(tmp_path, where=["language: en", "n: 1"])[0] == ["en2020-1", "en2024-1"]
    assert read(tmp_path, where="language: null")[0] == ["__1-0", "__1-1"]
    where = {"year": {"min": 2021}, "n": 0}
    documents, totals, kept = read(tmp_path, keep=["language"], where=where)
    assert (documents, kept["language"].to_pylist()) == (["en2024-0", "zh2024-0"], ["en", "zh/cn"])
    assert totals.records_with_field["year"] == 4
    with pytest.raises(RayBpeError, match=r"no file of text is left.*`where`"):
        read(tmp_path, where="language: fr")


def test_partitions_of_plain_text_and_a_field_that_records_have_too(tmp_path):
    write_all(tmp_path, {"a/l=en/a.txt": "en", "a/l=de/a.txt": "de"})
    assert read(tmp_path / "a", where="l: en")[0] == ["en"]
    write_all(tmp_path, {"b/l=en/a.jsonl": lines("en", l="en") + lines("de", l="de")})
    assert read(tmp_path / "b", where="l: en")[0] == ["en"]


def test_a_delta_table_gives_its_live_files(tmp_path):
    def commit(version, *actions):
        write_all(tmp_path, {f"_delta_log/{version:020}.json": "\n".join(map(json.dumps, actions))})

    for name in "abcd":
        save(tmp_path / f"k=x y/{name}-{UUID}.parquet", [{"text": name}])
    a, b, c = ({"path": f"k=x%20y/{name}-{UUID}.parquet"} for name in "abc")
    commit(0, {"protocol": {"minReaderVersion": 1}}, {"add": a}, {"add": b})
    commit(1, {"add": c}, {"remove": a})
    for path in (tmp_path, tmp_path / "**/*.parquet", tmp_path / "k=x y", [*tmp_path.glob("k*/*")]):
        assert read(path)[0] == ["b", "c"]
    (tmp_path / f"_delta_log/{0:020}.json").unlink()
    with pytest.raises(RayBpeError, match="log is not whole"):
        read(tmp_path)
    checkpoint = pa.table({"add": [b, c, None], "remove": [None, None, a]})
    pq.write_table(checkpoint, tmp_path / f"_delta_log/{1:020}.checkpoint.parquet")
    commit(2, {"remove": b})
    assert read(tmp_path)[0] == ["c"]
    commit(3, {"remove": c}, {"add": c | {"deletionVector": {"cardinality": 1}}})
    with pytest.raises(RayBpeError, match=r"deletion vectors.*export"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("kind", "log"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", "data/.hoodie/a.commit")]
)
def test_other_tables_are_refused(kind, log, tmp_path):
    save(write_all(tmp_path, {log: "{}"}) / f"data/k=1/{UUID}.parquet", [{"text": "a"}])
    for path in ("", "data", "data/k=1", "**/*.parquet"):
        with pytest.raises(RayBpeError, match=f"a table of {kind}.*deleted rows: export"):
            read(tmp_path / path)


def test_no_file_counts_twice(tmp_path):
    one = write_all(tmp_path, {"links/v1/x.jsonl": lines("a")}) / "links/v1/x.jsonl"
    (tmp_path / "links/latest").symlink_to("v1")
    write_all(tmp_path / "packed", {"x.jsonl": lines("a"), "x.jsonl.gz": gzip.compress(lines("a"))})
    write_all(tmp_path / "unpacked", {"x/a.txt": "a", "x.tar.gz": packed("tgz", {"a.txt": "a"})})
    save(write_all(tmp_path / "converted", {"x.jsonl": lines("a")}) / "x.parquet", [{"text": "a"}])
    folders = [tmp_path / name for name in ("links", "packed", "unpacked", "converted")]
    sources = [{"name": "a", "paths": one}, {"name": "b", "paths": tmp_path / "links/latest"}]
    twice = [{"inputs": paths} for paths in (*folders, [one, one], [one, one.parent])]
    for settings in (*twice, {"sources": sources}):
        with pytest.raises(RayBpeError, match="give its source a weight"):
            ray_bpe.train(vocab_size=258, output=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_sources_may_take_different_parts_of_one_file(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"text": t, "title": "xy", "n": t} for t in ("ab", "cd")])
    parts = [{"where": "n: ab", "weight": 3}, {"where": "n: cd"}, {"text_field": "title"}]
    sources = [{"name": f"s{i}", "paths": path} | part for i, part in enumerate(parts)]
    found = ray_bpe.train(sources=sources, vocab_size=260)
    assert spelled(found) == [(b"a", b"b", 3), (b"x", b"y", 2), (b"c", b"d", 1)]


def test_a_text_field_given_twice_means_both(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"title": "ab", "body": "cd cd"}])
    fields = "--text-field", "title", "--text-field", "body"
    run("train", path, *fields, "--vocab-size", 259, "-o", tmp_path / "out")
    assert run_record(tmp_path / "out")["bytes"] == len("ab" + "cd cd")


def test_what_convert_and_eval_wrote_is_no_corpus(tmp_path):
    corpus = write_all(tmp_path / "corpus", {"a.txt": "ab ab", "page.html": "<!doctype html>"})
    ray_bpe.train(corpus, vocab_size=258, output=(ours := tmp_path / "ours"))
    for format in {*WRITABLE} - {"gob", "sentencepiece"}:
        run("convert", ours, corpus / format, "--format", format)
    for format in ("ray-bpe", "huggingface"):
        run("convert", ours, corpus / f"{format}.json", "--format", format)
    run("eval", ours, "--input", corpus, "--html", corpus / "first.html")
    shutil.copy(corpus / "first.html", corpus / "a.gob")
    assert [file.location.name for file in listing.list_files([str(corpus)], {})] == [
        "a.txt",
        "page.html",
    ]
