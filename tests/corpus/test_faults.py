"""Readers notice a changed file, hold a bounded amount, and read the rarer kinds of files."""

import gzip
import json
import os
import subprocess
import sys
import tracemalloc
from typing import get_args

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_bpe.corpus import blocks, jsonl, parquet
from ray_bpe.corpus.listing import list_files
from ray_bpe.corpus.reader import Reader, reader_of
from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import ChangedFileError, InputError
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.inputs import Format, ReadOptions

MB = 1 << 20


def batches(path, totals=None, record_limit=None, **options):
    """The file is listed at once, and read as the batches are asked for."""
    (file,) = list_files([str(path)], {})
    segment, options = Segment(file, 0, file.size), ReadOptions(**options)
    reader = Reader(Pretokenizer(Recipe(), []), record_limit)
    cuts, lines = reader._cuts(None, at_specials_only=False), jsonl._LINES
    cuts.find, cuts.margin, cuts.remedy = lines.find, lines.margin, lines.remedy
    return reader.batches(segment, options, totals or Totals())


def documents(path, **options):
    return [text for batch in batches(path, **options) for text in batch.documents.to_list()]


def save(path, texts, **options):
    if ".parquet" in path.name:
        pq.write_table(pa.table({"text": texts}), path, **options)
    else:
        data = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        path.write_bytes(gzip.compress(data, 0) if path.suffix == ".gz" else data)
    return path


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("on_invalid", ["error", "skip"])
@pytest.mark.parametrize("change", ["rewritten", "zeroed", "removed"])
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_changed_file_is_named_before_its_reader_ends(
    name, on_invalid, change, has_begun, tmp_path
):
    path = save(tmp_path / name, ["a" * 1000] * 2500)
    os.utime(path, (1, 1))
    reader = batches(path, on_invalid=on_invalid)
    if has_begun:
        next(reader)
    if change == "rewritten":
        save(path, ["b" * 1000] * 2500)
    elif change == "zeroed":
        path.write_bytes(bytes(path.stat().st_size))
    else:
        path.unlink()
    with pytest.raises(ChangedFileError, match=f"{name} was changed or removed"):
        list(reader)


def test_zstd_with_the_longest_window(tmp_path):
    """A stream of unknown size declares its whole window, as `zstd --long=31 < file` does."""
    window = {blocks.zstd.CompressionParameter.window_log: 31}
    compressor = blocks.zstd.ZstdCompressor(options=window)
    data = compressor.compress(b'{"text": "a"}\n') + compressor.flush()
    with pytest.raises(blocks.zstd.ZstdError, match="too much memory"):
        blocks.zstd.decompress(data)
    (tmp_path / "a.jsonl.zst").write_bytes(data)
    assert documents(tmp_path / "a.jsonl.zst") == [b"a"]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "zstd"])
def test_parquet_that_is_named_for_its_codec(codec, tmp_path):
    assert documents(save(tmp_path / f"df.parquet.{codec}", ["a"], compression=codec)) == [b"a"]


def test_parquet_inside_an_archive_is_refused_even_with_skip(tmp_path):
    path = save(tmp_path / "a.parquet.gz", ["a"])
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(InputError, match="Parquet inside gzip"):
        documents(path, on_invalid="skip")


def test_blank_lines_are_never_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "_unusual_record", pytest.fail)
    path, totals = tmp_path / "a.jsonl", Totals()
    path.write_bytes(b"\n\r\n \t\n" * 1_000_000 + b' {"text": "a"}\n{"text": null}')
    assert documents(path, totals=totals) == [b"a", b""]
    assert totals.empty_records == 3_000_001


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz"])
def test_a_long_line_is_refused_before_it_is_held(name, tmp_path):
    reader = batches(save(tmp_path / name, ["a" * 30 * MB]), record_limit=2 * MB)
    tracemalloc.start()
    with pytest.raises(InputError, match=r"limit of 2 MiB for a record: .*--worker-memory"):
        list(reader)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * MB


@pytest.mark.parametrize("kind", ["uneven", "dictionary", "stored as a dictionary"])
def test_parquet_is_decoded_a_little_at_a_time(kind, tmp_path):
    path, long = tmp_path / "a.parquet", "word " * 10_000
    if kind == "uneven":
        save(
            path,
            [*map(str, range(50_000)), *(f"{i}{long}" for i in range(1000))],
            write_batch_size=8,
        )
    else:
        values = pa.DictionaryArray.from_arrays([0, None, 1] * 1000, [long, "a"])
        save(path, values, store_schema=kind == "dictionary")
    expected = pq.read_table(path)["text"].cast(pa.string()).fill_null("").to_pylist()
    before, done = pa.total_allocated_bytes(), 0
    for batch in batches(path, record_limit=MB):
        assert pa.total_allocated_bytes() - before < 30 * MB
        texts = [text.decode() for text in batch.documents.to_list()]
        assert texts == expected[done : done + len(texts)]
        done += len(texts)
    assert done == len(expected)


def test_a_page_that_memory_cannot_hold_is_refused(tmp_path):
    texts = [*map(str, range(5000)), *(f"{i:20000}" for i in range(1000))]
    path = save(tmp_path / "a.parquet", texts, use_dictionary=False)
    with pytest.raises(InputError, match=r"has a page of .* MB, over the limit.*--worker-memory"):
        documents(path, record_limit=MB)
    assert len(documents(path)) == len(texts)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_every_page_is_seen_wherever_the_reads_end(version, tmp_path, rng):
    texts = [rng.randbytes(rng.randrange(200)).hex() for _ in range(500)]
    options = {"data_page_size": 2000, "write_batch_size": 4, "dictionary_pagesize_limit": 5000}
    path = save(tmp_path / "a.parquet", texts, data_page_version=version, **options)
    chunk, seen = pq.read_metadata(path).row_group(0).column(0), []
    for most in (3, 700, 10**6):
        with path.open("rb") as file:
            seen.append(sizes := [])
            watcher, left = parquet.PageWatcher(file, sizes.append), chunk.total_compressed_size
            watcher.begin_row_group()
            watcher.seek(chunk.dictionary_page_offset)
            while left:
                left -= len(watcher.read(min(left, rng.randint(1, most))))
    assert seen[0] == seen[1] == seen[2]
    # The footer's total also counts the headers, with their statistics.
    assert sum(map(len, texts)) < sum(sizes) < chunk.total_uncompressed_size


def test_python_exits_cleanly_while_threads_are_reading_parquet(tmp_path):
    path = save(tmp_path / "a.parquet", ["a"] * 20, row_group_size=1)
    script = f"""
import sys, threading, time
from ray_bpe.corpus.listing import list_files
from ray_bpe.corpus.reader import ReadOptions, Pretokenizer, Reader, Segment, Totals
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.streams import Stream
(file,), inside = list_files([{str(path)!r}], {{}}), threading.Event()
reader = Reader(Pretokenizer(Recipe(), []))
def slow_read(self, size):
    inside.set()
    time.sleep(0.01)
    return super(Stream, self).read(size)
Stream.read = slow_read
def work():
    while True:
        list(reader.batches(Segment(file, 0, file.size), ReadOptions(), Totals()))
for _ in range(4):
    threading.Thread(target=work, daemon=True).start()
inside.wait()
sys.exit(1)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (1, b"")


def test_every_format_has_a_reader():
    assert all(callable(reader_of(format)) for format in get_args(Format))


def test_plain_training_imports_neither_the_encoder_nor_the_json_kernel():
    script = r"""
import sys
import ray_bpe.bpe.core.coordinator, ray_bpe.bpe.core.learner, ray_bpe.formats.embedding_maps
from ray_bpe.corpus.reader import Reader, reader_of
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.formats.export import render_folder
from ray_bpe.tokenizer.model import Model
render_folder(Model.untrained(Recipe()))
reader_of("text")
assert not {"ray_bpe.tokenizer.encode_kernels", "ray_bpe.corpus.json_scan"} & set(sys.modules)
reader_of("jsonl")
assert "ray_bpe.corpus.json_scan" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
