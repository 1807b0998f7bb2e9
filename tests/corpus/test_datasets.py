"""Arrow, CSV and whole dataset folders are read as their tools save them."""

import gzip
import logging
import struct
from unittest import mock

import msgspec
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.corpus import blocks, delimited
from ray_bpe.corpus.totals import Totals

from helpers import run_record, spelled
from tabular import read, save
from texts import hard_text

TEXTS = ['He said "no", twice;\r\nthen\tleft', "é 中", "", "last"]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def test_a_folder_of_parquet_is_read_without_its_card_and_licence(write, tmp_path, caplog):
    data = save(tmp_path / "set/data/train.parquet", [{"text": "ab ab"}])
    for name in ("README.md", "LICENSE", "dataset_infos.json", "data/LICENSE-CC-BY-4.0.txt"):
        write(f"set/{name}", "xy " * 5000)
    with caplog.at_level(logging.INFO, "ray_bpe"):
        tokenizer = ray_bpe.train(tmp_path / "set", vocab_size=258)
    assert tokenizer.merges == ray_bpe.train(data, vocab_size=258).merges
    assert "Passing over 4 files" in caplog.text and "README.md" in caplog.text
    assert read(f"{tmp_path}/set/*")[0] == ["ab ab"]
    assert len(read([tmp_path / "set/README.md", data])[0]) == 2


def test_a_readme_among_plain_text_is_text(write, tmp_path):
    for name in ("README.md", "LICENSE", "guide.md"):
        write(name, name * 9)
    save(tmp_path / "small.jsonl", [{"text": "a"}])
    assert len(read(tmp_path)[0]) == 4
    save(tmp_path / "license_plates.jsonl", [{"text": "a" * 999}])
    with pytest.raises(RayBpeError, match=r"plain text among its data files, such as .*guide\.md"):
        read(tmp_path)
    (tmp_path / "guide.md").unlink()
    assert len(read(tmp_path)[0]) == 2


def test_a_csv_is_a_table_unless_the_format_is_text(write, tmp_path):
    path = save(tmp_path / "news.csv", [{"url": "xyxyxy", "text": "ab ab"}])
    settings = {"vocab_size": 258, "output": tmp_path / "out"}
    assert spelled(ray_bpe.train(path, format="text", **settings)) == [(b"x", b"y", 3)]
    assert spelled(ray_bpe.train(path, overwrite=True, **settings)) == [(b"a", b"b", 2)]
    assert run_record(tmp_path / "out")["bytes"] == 5
    with pytest.raises(RayBpeError, match=r"no column 'text'.*--text-field.*--format text"):
        ray_bpe.train(write("other.csv", "id,body\n1,a\n"), vocab_size=258)


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_cells_may_hold_anything(suffix, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    texts = [*TEXTS, "long\n" * 30_000, *(hard_text(rng, 30) for _ in range(200))]
    path = save(tmp_path / f"a.{suffix}", [{"id": 1, "text": text} for text in texts])
    assert read(path, 100)[0] == texts
    (packed := tmp_path / f"a.{suffix}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read(packed)[0] == texts


@pytest.mark.parametrize(
    "content",
    [
        '\ufeff"id","text"\r\n1,"a, b"\r\n\r\n2,c',
        "sep=;\nID;Text\n1;a, b\n;\n2;c\n",
        "\n,\nid\ttext\r1\ta, b\r2\tc\r",
        'id, text\n1, "a, b"\n2, c\n',
        'id,text\n1,"a, b"\n\ufeffid,text\n2,c\n',
    ],
    ids=["Excel", "semicolons", "tabs", "padded", "joined"],
)
def test_csv_as_people_save_it(content, write):
    assert read(write("a.csv", content))[0] == ["a, b", "c"]


@pytest.mark.parametrize(
    ("content", "message", "left"),
    [
        ("id,text\n1,a\n2,b, c\n3,d\n", "line 3, has 3 columns, not 2", ["a", "d"]),
        ('id,text\n1,a\n2,"b\n3,d\n', "line 3, has a quote that is stray or never closed", ["a"]),
        ("My export\nid,text\n1,a\n", "'My export'.*the first row is the header", None),
        ("text,text\na,b\n", "two columns 'text'", None),
        ("id,text\n1,a\n".encode("utf-16"), "set --encoding", None),
    ],
    ids=range(5),
)
def test_a_bad_csv_names_its_cause(content, message, left, write):
    with pytest.raises(RayBpeError, match=message):
        read(path := write("a.csv", content))
    if left:
        documents, totals, _ = read(path, on_invalid="skip")
        assert (documents, totals.skipped_records + totals.damaged_files) == (left, 1)


def test_tsv_whose_quotes_are_text(write):
    path = write("a.tsv", 'id\ttext\n1\t"Go," he said.\n2\t"No"\n')
    with pytest.raises(RayBpeError, match="--format unquoted-tsv"):
        read(path)
    assert read(path, format="unquoted-tsv")[0] == ['"Go," he said.', '"No"']


def test_quotes_that_may_join_rows_of_tsv(write):
    path = write("a.tsv", 'id\ttext\n1\t"Hello\n2\tsecond\n3\tsize 5"\n')
    for on_invalid in ("error", "skip"):
        with pytest.raises(RayBpeError, match=r"line 2, .*joins 3 lines.*--format unquoted-tsv"):
            read(path, on_invalid=on_invalid)
    assert read(path, format="unquoted-tsv")[0] == ['"Hello', "second", 'size 5"']
    assert read(path, format="tsv")[0] == ["Hello\n2\tsecond\n3\tsize 5"]
    assert read(write("b.tsv", 'id\ttext\n1\t"a\nb"\n'))[0] == ["a\nb"]


def test_a_parquet_footer_that_says_no_rows(tmp_path):
    path = save(tmp_path / "a.parquet", [{"text": letter} for letter in "abcdefg"])
    data = path.read_bytes()
    assert data.count(b"\x16\x0e\x19") == 1  # 7 rows, and then the groups
    path.write_bytes(data.replace(b"\x16\x0e\x19", b"\x16\x00\x19"))
    assert pq.read_metadata(path).num_rows == 0
    assert read(path, 100)[0] == pq.read_table(path)["text"].to_pylist() == list("abcdefg")


def test_a_wide_footer_is_parsed_once_for_all_segments(tmp_path, monkeypatch):
    columns = {"text": list("abcdefghi")} | {f"c{i}": range(9) for i in range(300)}
    path, opened = save(tmp_path / "a.parquet", pa.table(columns)), mock.Mock(wraps=pq.ParquetFile)
    monkeypatch.setattr(pq, "ParquetFile", opened)
    assert read(path, path.stat().st_size // 20)[0] == columns["text"]
    assert opened.call_count == 1


def test_what_the_datasets_library_saves(tmp_path, real_documents):
    import datasets

    texts = [*TEXTS, *real_documents[:8]]
    source = save(tmp_path / "a.jsonl", [{"text": text, "n": 1} for text in texts])
    dataset = datasets.Dataset.from_json(str(source), cache_dir=str(tmp_path / "cache"))
    assert read(tmp_path / "cache", 1000)[0] == texts
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved", num_shards={"train": 3})
    # Each of these leaves a cache file in the saved folder.
    saved = datasets.load_from_disk(tmp_path / "saved")["train"]
    saved.filter(lambda row: row["text"])
    upper = saved.map(lambda row: {"text": row["text"].upper()}, writer_batch_size=2)
    assert read(tmp_path / "saved", 1000)[0] == texts
    assert read(upper.cache_files[0]["filename"], 1000)[0] == [text.upper() for text in texts]


def test_compressed_feather_and_dictionaries_that_change(tmp_path):
    table = pa.table({"n": range(40), "text": TEXTS * 10})
    pyarrow.feather.write_feather(table, tmp_path / "a.feather", compression="zstd", chunksize=3)
    assert read(tmp_path / "a.feather", 100)[0] == TEXTS * 10
    parts = [pa.record_batch({"text": pa.array([text]).dictionary_encode()}) for text in TEXTS * 10]
    assert read(save(tmp_path / "a.arrow", pa.Table.from_batches(parts)), 100)[0] == TEXTS * 10


@pytest.mark.parametrize("suffix", ["arrow", "feather"])
def test_damaged_arrow_is_reported_and_costs_the_same_at_any_split_size(suffix, tmp_path, rng):
    path = save(tmp_path / f"a.{suffix}", [{"text": letter * 9} for letter in "abcdefgh"], rows=2)
    data = path.read_bytes()
    save(tmp_path / "b.jsonl", [{"text": "z"}])
    cuts = [data[: rng.randrange(len(data))] for _ in range(8)]
    for damaged in (b"", data[:-8], data + data[:9], *cuts):
        path.write_bytes(damaged)
        with pytest.raises(RayBpeError, match="truncated, damaged or not Arrow"):
            read(tmp_path)
        whole, divided = (read(tmp_path, size, on_invalid="skip") for size in (10**9, 70))
        assert whole[0] == divided[0]
        assert whole[1].damaged_files == divided[1].damaged_files == 1
    offsets = struct.pack("<3i", 0, 9, 18)
    at = data.index(offsets, data.index(offsets) + 1)
    path.write_bytes(data[:at] + struct.pack("<3i", 0, 2**31 - 1, 18) + data[at + 12 :])
    for size in (10**9, 70):
        documents, totals, _ = read(path, size, on_invalid="skip")
        assert (documents, totals.skipped_batches) == ([letter * 9 for letter in "abefgh"], 1)


def test_a_record_batch_that_memory_cannot_hold_is_refused(tmp_path):
    path = save(tmp_path / "a.arrow", [{"text": "a " * 50_000}] * 300, rows=300)
    with pytest.raises(RayBpeError, match=r"a record batch of 30 MB.*--worker-memory"):
        ray_bpe.train(path, vocab_size=258, worker_memory="20MB")


def test_totals_are_stored_as_they_were_until_a_new_one_is_used():
    assert list(msgspec.to_builtins(Totals())) == [
        *("bytes", "documents", "empty_records", "replaced_bytes", "skipped_bytes"),
        *("replaced_records", "skipped_records", "damaged_files", "first_problem"),
    ]
