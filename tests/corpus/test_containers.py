"""Containers are read or named, and are never taken for text."""

import gzip
import itertools
import json
import tracemalloc
from collections import Counter

import pytest

import ray_bpe
from ray_bpe import RayBpeError, limits
from ray_bpe.corpus import archives, blocks, listing, members
from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import StorageError
from ray_bpe.storage import streams

from helpers import END, tokenizer_files
from shard_readers import read_documents, tokenize
from tabular import batches, lines, packed, read, save, write_all
from texts import hard_text

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def wet(text, kind="conversion", language="eng"):
    body = text.encode() if isinstance(text, str) else text
    headers = f"WARC-Type: {kind}\r\nWARC-Identified-Content-Language: {language}\r\n"
    return f"WARC/1.0\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body + b"\r\n\r\n"


@pytest.fixture
def write(tmp_path):
    return lambda name, content: write_all(tmp_path, {name: content}) / name


@pytest.mark.parametrize("name", ["wiki_00", "part-00000", "x.jl", "x.jsonl-00000-of-00001"])
@pytest.mark.parametrize("field", ["text", None])
def test_records_under_any_name(name, field, write, tmp_path):
    table, csv = (
        save(tmp_path / f"a.{suffix}", [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}])
        for suffix in ("parquet", "csv")
    )
    contents = [lines("a", "b"), gzip.compress(lines("a", "b")), table.read_bytes()]
    for content in contents + [csv.read_bytes()] * (name != "x.jl"):
        assert read(write(name, content), 7, text_field=field)[0] == ["a", "b"]
    assert read(write(name, lines("a")), format="text")[0] == [lines("a").decode()]
    with pytest.raises(RayBpeError, match=r"no field 'text' \(its fields: 'body'\)"):
        read(write(name, '{"body": "a"}\n' * 2), text_field=field)


@pytest.mark.parametrize("text", ['{"a": 1} is JSON.\nYes.', '["a", "b"]', "BZh9", "a, text, b\n"])
def test_text_that_only_starts_like_data(text, write):
    assert read(write("notes", text))[0] == [text]


def test_a_few_files_are_sniffed_and_workers_check_the_rest(tmp_path, monkeypatch):
    sniffed = []
    monkeypatch.setattr(listing, "refuse_pointer", lambda name, _: sniffed.append(name))
    write_all(tmp_path, {f"wiki/{i}": lines("a") for i in range(100)})
    assert read(tmp_path / "wiki")[0] == ["a"] * 100
    assert len(sniffed) == 32
    write_all(tmp_path, {f"text/{i}": "a" * 20_000 for i in range(40)})
    for content, message in [
        (lines("a"), "holds jsonl.*--format"),
        (packed("tar", {"a": "a"}), "holds tar"),
        (wet("a"), "holds wet"),
        (POINTER, "Git LFS"),
        (PNG, "binary"),
    ]:
        with pytest.raises(RayBpeError, match=message):
            read(write_all(tmp_path / "text", {"odd": content}), on_invalid="skip")


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv", "parquet", "arrow", "jsonl.zst", "zip"])
@pytest.mark.parametrize("most_sniffed", [0, 32])
def test_a_git_lfs_pointer(suffix, most_sniffed, write, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_SNIFFED", most_sniffed)
    for path in (
        write(f"a.{suffix}", POINTER),
        write("b.tar", packed("tar", {f"a.{suffix}": POINTER})),
    ):
        with pytest.raises(RayBpeError, match=r"Git LFS pointer.*git lfs pull"):
            read(path, on_invalid="skip")


def test_what_no_reader_takes_is_named_even_with_skip(write, rng):
    for name, content, message in [
        ("a.pdf", b"text", r"a \.pdf file"),
        ("a.png", PNG, r"a \.png file"),
        ("a.txt", b"%PDF-1.7\n", "binary"),
        ("a.bin", rng.randbytes(5000), "binary"),
        ("a.pages", packed("zip", {"a.xml": "a"}), "binary"),
        ("a.txt", "some plain text".encode("utf-16-le"), "--encoding utf-16-le"),
    ]:
        with pytest.raises(RayBpeError, match=message):
            read(write(name, content), on_invalid="skip")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_what_pythons_parser_does(indent, write, rng, monkeypatch):
    texts = ['"],[\\', "\\" * 70, *(hard_text(rng, 40) for _ in range(60))]
    records = [{"x": [{"]": float("nan")}, "\ud800"], "turns": [{"say": t}] * 2} for t in texts]
    array = json.dumps(records, indent=indent)
    objects = "\n".join(json.dumps(record, indent=indent) for record in records)
    for content in (array, "\ufeff" + array.replace("\n", "\r\n") + "\r\n", objects):
        for size in (1, 67, 1 << 20):
            monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
            found = read(write("a.json", content), 50, text_field="turns[].say")
            assert found[0] == [text for text in texts for _ in "ab"]
    packed_array = write("b.json.gz", gzip.compress(array.encode("utf-16")))
    assert len(read(packed_array, text_field="turns[].say", encoding="utf-16")[0]) == 124


def test_a_bad_json_array(write):
    path = write("a.json", '[\n {"text": "a"},\n {"body": "b"},\n {"text": "c"}\n]\n')
    with pytest.raises(RayBpeError, match=r"a\.json, record 2 .*has no field 'text'"):
        read(path)
    assert read(path, on_invalid="skip")[0] == ["a", "c"]
    with pytest.raises(RayBpeError, match="its array is never closed"):
        read(path := write("a.json", '[{"text": "a"}, {"text": "b"},'))
    documents, totals, _ = read(path, on_invalid="skip")
    assert (documents, totals.damaged_files) == (["a", "b"], 1)


@pytest.mark.parametrize("kind", ["tar", "tgz", "tar.xz", "zip"])
@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
def test_each_member_is_a_file(kind, small_bytes, write, tmp_path, monkeypatch):
    table = save(tmp_path / "a.parquet", [{"text": "d"}]).read_bytes()
    files = {
        "./set/a.jsonl": lines("a"),
        "set/README.md": "a card",
        "set/._a.jsonl": b"\0\5\x16\7",
        "set/b.json": '[{"text": "b"}]',
        "set/c.jsonl.gz": gzip.compress(lines("c")),
        "set/d.parquet": table,
        "set/e.csv": "id,text\n1,e",
        "set/f.zip": packed("zip", {"wiki_00": lines("f")}),
        "set/g.warc.wet": wet("g"),
        "set/logo.png": PNG,
    }
    monkeypatch.setattr(members, "SMALL_FILE_BYTES", small_bytes)
    assert read(write(f"a.{kind}", packed(kind, files)), 100)[0] == list("abcdefg")


def test_tars_in_a_tar_as_openwebtext_has_them(write):
    inner = packed("tar.xz", {"1-a.txt": "\ufeffone", "2-b.txt": "two"})
    assert read(write("urlsf_subset00-1_data.xz", inner))[0] == ["one", "two"]
    outer = packed("tar", {f"openwebtext/{name}_data.xz": inner for name in "xy"})
    assert read(write("openwebtext.tar", outer + packed("tar", {"z": "z"})))[0] == [
        *["one", "two"] * 2,
        "z",
    ]
    for _ in range(3):
        outer = packed("zip", {"again": outer})
    with pytest.raises(RayBpeError, match="within 3 other archives"):
        read(write("deep.zip", outer))


@pytest.mark.parametrize("first_members", [7, 1000])
def test_webdataset(first_members, write, monkeypatch):
    monkeypatch.setattr(archives, "_FIRST_MEMBERS", first_members)
    files = {}
    for i in range(6):
        about = json.dumps({"caption": f"c{i}", "n": i}, indent=i % 2 or None)
        files |= {f"{i}.jpg": PNG, f"{i}.cls": "7", f"{i}.json": about, f"{i}.txt": f"t{i}"}
    path = write("00000.tar", packed("tar", files))
    for field in (None, "txt"):
        assert read(path, text_field=field)[0] == [f"t{i}" for i in range(6)]
    documents, _, kept = read(path, keep=["n"], text_field="caption", where="n: {min: 4}")
    assert (documents, kept["n"].to_pylist()) == (["c4", "c5"], ["4", "5"])


@pytest.mark.parametrize(
    "names",
    [
        "a.c a.h b.c b.h notes.md notes.txt",
        "a.c a.h logo.png logo.txt z.c",
        "a.js a.json b.js b.json",
        "a.jsonl a.txt b.jsonl b.txt",
        "a.de a.en b.de b.en c.log c.txt",
    ],
)
def test_members_that_share_a_name_need_be_no_webdataset(names, write):
    texts = {name: "{}" if name.endswith(".json") else name for name in names.split()}
    files = {name: lines(text) if ".jsonl" in name else text for name, text in texts.items()}
    documents = read(write("a.tar", packed("tar", files)))[0]
    assert documents == [text for text in texts.values() if text != "logo.png"]


@pytest.mark.parametrize("kind", ["tar", "tgz", "zip"])
def test_damage_to_an_archive_is_never_silent(kind, write, rng):
    texts = [rng.randbytes(400).hex() for _ in range(4)]
    data = packed(kind, {f"{i}.txt": text for i, text in enumerate(texts)})
    end = 4 * 1536 if kind == "tar" else len(data) - 1
    flipped = data[:1540] + bytes([data[1540] ^ 1]) + data[1541:]
    for damaged in (b"", data[:end], data[:1536], data[:1600], data[: end // 4 * 3 - 600], flipped):
        good = write("good.txt", "a")
        with pytest.raises(RayBpeError, match=f"truncated, damaged or not {kind[:3]}|not tar"):
            read([path := write(f"a.{kind}", damaged), good])
        documents, totals, _ = read([path, good], on_invalid="skip")
        assert totals.damaged_files == 1
        assert damaged == flipped or documents[:-1] == texts[: len(documents) - 1]


def test_the_rules_for_a_folder_hold_in_an_archive(write, monkeypatch):
    monkeypatch.setattr(archives, "_FIRST_MEMBERS", 1)
    monkeypatch.setattr(archives, "_MOST_NAMES", 2)
    splits = {f"set/{split}/{i}.txt": split for split in ("test", "train") for i in range(3)}
    for files, message in [
        (splits, "has the splits test, train"),
        ({"a.jsonl": lines("a"), "load.py": "a"}, "plain text among"),
        ({"a.jsonl": lines("a"), "a.jsonl.gz": gzip.compress(lines("a"))}, "weight"),
        ([("a.txt", "old"), ("a.txt", "new")], "stored twice"),
        ({"a.txt": "a", "a.pdf": "a"}, r"a\.tar/a\.pdf is a \.pdf file"),
        ({"a.txt": b"\xff"}, r"a\.tar/a\.txt is not valid UTF-8"),
        ({"t/_delta_log/0.json": "{}"}, "a table with a log"),
    ]:
        with pytest.raises(RayBpeError, match=message):
            read(write("a.tar", packed("tar", files)))
    assert read(write("a.tar", packed("tar", splits)), dataset_split="train")[0] == ["train"] * 3


def test_an_archives_splits_win_over_its_folders_name(write, monkeypatch):
    path = write("training-data/a.tar", packed("tar", {"test.txt": "a", "train.txt": "b"}))
    assert read(path.parent, dataset_split="train")[0] == ["b"]
    monkeypatch.setattr(archives, "_FIRST_MEMBERS", 1)
    with pytest.raises(RayBpeError, match="several splits, but its path names one"):
        read(path.parent, dataset_split="train")


def test_archives_that_are_splits_and_one_that_has_none(write, tmp_path):
    for split in ("train", "test"):
        write(f"set/{split}/0.tar", packed("tar", {"a.txt": split, "blood-test.txt": "b"}))
    for split in ("train", "test"):
        assert read(tmp_path / "set", dataset_split=split)[0] == [split, "b"]
    with pytest.raises(RayBpeError, match="only some names"):
        read(tmp_path / "set/train/0.tar", dataset_split="train")


@pytest.mark.parametrize("name", ["a.wet", "a.tar", "a.zip"])
def test_a_failing_store_is_no_damage(name, write, monkeypatch, rng):
    text = rng.randbytes(2 << 20).hex()
    path = write(name, wet(text) if name == "a.wet" else packed(name[2:], {"a.txt": text}))
    read_into, reads = streams._Handle.read_into, itertools.count()

    def failing(*args):
        if next(reads) >= first_failure:
            raise StorageError("refused")
        return read_into(*args)

    monkeypatch.setattr(streams._Handle, "read_into", failing)
    for first_failure in (0, 1, 2):  # noqa: B007
        reads = itertools.count()
        with pytest.raises(StorageError, match="refused"):
            read(path, on_invalid="skip")


def test_an_encrypted_zip(write):
    data = bytearray(packed("zip", {"a.txt": "a"}))
    data[data.index(b"PK\1\2") + 8] |= 1
    with pytest.raises(RayBpeError, match="is encrypted"):
        read(write("a.zip", bytes(data)), on_invalid="skip")


def test_wet(write):
    texts, field = ["one\n", "WARC/1.0\r\n\r\né", "three"], "WARC-Identified-Content-Language"
    records = [wet("about", "warcinfo"), *map(wet, texts[:2]), wet(texts[2], language="deu")]
    path = write("a.warc.wet.gz", b"".join(map(gzip.compress, records)))
    assert read(path)[0] == read(write("part-0", b"".join(records)))[0] == texts
    documents, _, kept = read(path, keep=[field], where={field: "deu"})
    assert (documents, kept[field].to_pylist()) == (["three"], ["deu"])
    assert read(write("b.wet", wet(b"a\xff")), on_invalid="replace")[0] == ["a\ufffd"]
    with pytest.raises(RayBpeError, match="'response' records, not their text"):
        read(write("a.warc", wet("<html>", "response")), on_invalid="skip")
    wrong_length = records[1].replace(b"Length: 4", b"Length: 1")
    for rest in (records[1][:-6], records[1][:25], b"junk", wrong_length + records[1]):
        with pytest.raises(RayBpeError, match="truncated, damaged or not WET"):
            read(path := write("c.wet", records[3] + rest))
        assert read(path, on_invalid="skip")[0][:1] == ["three"]


@pytest.mark.parametrize("name", ["a.json", "a.tgz", "a.zip", "many.tgz", "a.wet.gz"])
def test_containers_are_streamed(name, write, monkeypatch):
    def content(texts):
        if name == "a.json":
            return json.dumps([{"text": text} for text in texts])
        if name == "a.wet.gz":
            return gzip.compress(b"".join(map(wet, texts)), 1)
        if name == "many.tgz":
            return packed("tgz", {f"{i}.txt": text for i, text in enumerate(texts)})
        return packed(name[2:], {"a.jsonl": lines(*texts)})

    texts = ["a" * 100_000] * 400
    reader = batches(write(name, content(texts)), Totals())
    size = next(reader).documents.total_bytes
    tracemalloc.start()
    size += sum(batch.documents.total_bytes for batch in reader)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (size, peak < 12 << 20) == (40_000_000, True)
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(RayBpeError, match="limit of 1 MiB for a record"):
        read(write(name, content(["a" * (4 << 20)])))


def test_every_job_takes_an_archive_as_it_takes_the_folder(tmp_path, real_documents, monkeypatch):
    monkeypatch.setattr(members, "SMALL_FILE_BYTES", 5000)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 3000)
    one, two, three = (text[:8000] for text in real_documents[:3])
    files = {
        "a.txt": f"x{END}y",
        "b.txt": one + END + two,
        "c.jsonl": lines(f"p{END}q"),
        "d.txt": three,
    }
    write_all(write_all(tmp_path, {"a.tgz": packed("tgz", files)}) / "folder", files)
    results = []
    for name in ("folder", "a.tgz"):
        path, out = tmp_path / name, tmp_path / f"out-{name}"
        ray_bpe.count(path, output=out / "counts")
        tokenizer = ray_bpe.train(counts=out / "counts", vocab_size=300, output=out / "tokenizer")
        tokenize(out / "tokenizer", path, out / "shards")
        texts = Counter(map(tokenizer.decode, read_documents(out / "shards")))
        report = ray_bpe.evaluate(tokenizer, inputs=path)
        results.append(
            (tokenizer_files(out / "tokenizer"), texts, report["tokenizers"][0]["total"])
        )
    assert results[0] == results[1]
    assert texts == Counter(text + END for text in ["x", "y", one, two, f"p{END}q", three])
