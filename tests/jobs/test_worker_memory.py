"""Inputs that are large in some way stay within the bound, or are refused.

The peaks are tracemalloc's, which sees Python's objects and NumPy's arrays.
"""

import contextlib
import gc
import json
import random
import tracemalloc
import weakref
from itertools import product, repeat

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import ray_bpe
from ray_bpe import limits
from ray_bpe.errors import InputError
from ray_bpe.formats import export
from ray_bpe.jobs.evaluate import Evaluate
from ray_bpe.jobs.prune import Prune
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.threads import ThreadEngine
from ray_bpe.settings.config import make_spec
from ray_bpe.settings.specs import EvalSpec, PruneSpec
from ray_bpe.storage.lease import leased
from ray_bpe.storage.location import Location
from ray_bpe.token_shards import parquet
from ray_bpe.tokenizer import streaming
from ray_bpe.tokenizer.model import Merge, Model, byte_tokens

import stores
from helpers import END, ROOT, run_cli, tokenizer_files
from shard_readers import read_documents, shard_files, tokenize, write_jsonl

SMALL = ROOT / "tests/fixtures/release-facc091/output"
BOUND = {"workers": 1, "worker_memory": "4MB"}


def measured(work):
    """Return the peak in MB and the result. A first run loads all that is loaded once."""
    work()
    tracemalloc.start()
    try:
        result = work()
        return tracemalloc.get_traced_memory()[1] / 1e6, result
    finally:
        tracemalloc.stop()


def evaluate(tokenizer, inputs=None, **settings):
    spec = make_spec(EvalSpec, inputs=inputs, **BOUND | settings)
    return Evaluate(spec, [str(tokenizer)]).run().tokenizers[0]


def prune(tokenizer, inputs=None, **settings):
    settings = BOUND | {"overwrite": True, "no_checkpoint": True} | settings
    return Prune(make_spec(PruneSpec, tokenizer=tokenizer, inputs=inputs, **settings)).run()


def saved(folder, pairs):
    tokens, merges = list(byte_tokens("raw")), []
    for left, right in pairs:
        merges.append(Merge(left, right, len(tokens), 1))
        tokens.append(tokens[left] + tokens[right])
    model = Model(tuple(tokens), tuple(merges), {}, Recipe(steps_of("gpt2"))).with_specials([END])
    (folder / "model.json").write_bytes(export.render_folder(model)[0]["model.json"])
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A tokenizer with a token for each pair of ASCII characters."""
    return saved(tmp_path_factory.mktemp("wide"), product(range(128), repeat=2))


def test_memory_does_not_follow_the_number_of_sources(wide, tmp_path):
    lines = [f"line {i} " * (i + 1) for i in range(100)]
    for i, line in enumerate(lines):
        (tmp_path / f"{i}.txt").write_text(line)
    sources = [{"name": f"s{i}", "paths": tmp_path / f"{i}.txt"} for i in range(100)]
    peak, found = measured(lambda: evaluate(wide, sources=sources))
    assert peak < 30
    expected = list(map(len, ray_bpe.load(wide).encode_batch(lines)))
    assert [figures.tokens for figures in found.sources.values()] == expected
    assert found.total.tokens == sum(expected)

    settings = {"sources": sources, "temperature": 2, "vocab_size": 270}
    assert measured(lambda: prune(wide, output=tmp_path / "a", **settings))[0] < 30
    prune(wide, output=tmp_path / "b", worker_memory="1GB", workers=3, **settings)
    assert tokenizer_files(tmp_path / "a") == tokenizer_files(tmp_path / "b")


def test_a_long_record_is_encoded_in_blocks(real_documents, tmp_path):
    text = "".join(real_documents) * 8
    path = write_jsonl(tmp_path / "a.jsonl", [text, "short"])
    peak, found = measured(lambda: evaluate(SMALL, path, worker_memory="200MB"))
    assert peak < 13 * len(text) / 1e6
    tokens = sum(map(len, ray_bpe.load(SMALL).encode_batch([text, "short"])))
    assert (found.total.documents, found.total.tokens) == (2, tokens)
    assert found.total.words == len(text.split()) + 1


@pytest.mark.parametrize(
    ("name", "bound", "message"),
    [
        ("a.jsonl", "50MB", "4.77 MiB for a record"),
        ("a.txt", "50MB", "4.77 MiB for a record"),
        ("a.txt", "100MB", "pretoken of 7,000,000 bytes, over the limit of 6 MiB"),
    ],
)
def test_jobs_refuse_what_is_too_long(name, bound, message, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["word " * 1_400_000])
    (tmp_path / "a.txt").write_text(" " * 7_000_000)
    with pytest.raises(InputError, match=f"{message}.*--worker-memory"):
        evaluate(SMALL, tmp_path / name, worker_memory=bound)
    with pytest.raises(InputError, match=message):
        prune(SMALL, tmp_path / name, worker_memory=bound, min_documents=1, output=tmp_path / "o")
    with pytest.raises(InputError, match=message):
        tokenize(SMALL, tmp_path / name, tmp_path / "shards", worker_memory=bound)


def test_the_bound_limits_the_documents_of_another_library(tmp_path):
    model = tokenizers.models.WordLevel({"a": 0, "?": 1}, "?")
    tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("a " * 600_000)
    with pytest.raises(InputError, match=r"over 1 MiB.*--worker-memory"):
        evaluate(tmp_path / "tokenizer.json", tmp_path / "a.txt")


def test_parquet_refuses_a_document_as_soon_as_it_is_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_TOKENS", 1000)
    (path := tmp_path / "a.txt").write_bytes(b"q z " * 1_000_000 + b"\xff")
    with pytest.raises(InputError, match=r"a\.txt has a document.*125,000.*--worker-memory"):
        tokenize(SMALL, path, tmp_path / "o", "parquet", **BOUND)


def test_kept_fields_wait_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP_KEPT_BYTES", 2 << 20)
    pages = [f"{i:05}" * 20_000 for i in range(400)]
    lines = (json.dumps({"text": page[:5], "page": page}) + "\n" for page in pages)
    (path := tmp_path / "a.jsonl").write_text("".join(lines))
    settings = {"keep": ["page"], "shard_size": "64MB"}
    held, write = [], pq.ParquetWriter.write_table

    def recorded(writer, table, rows):
        held.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
        write(writer, table, rows)

    tokenize(SMALL, path, tmp_path / "a", "parquet", **settings)
    monkeypatch.setattr(pq.ParquetWriter, "write_table", recorded)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        tokenize(SMALL, path, tmp_path / "b", "parquet", **settings, **BOUND)
    finally:
        tracemalloc.stop()
    assert max(held) - before < 30e6
    assert shard_files(tmp_path / "a") == shard_files(tmp_path / "b")
    assert pq.read_table(sorted(tmp_path.glob("b/*.parquet")))["page"].to_pylist() == pages
    assert read_documents(tmp_path / "b")[7][:-1] == ray_bpe.load(SMALL).encode("00007")


def test_an_index_of_many_documents_waits_on_disk(tmp_path):
    count, folders = 3_000_000, map(str, range(2))
    (path := tmp_path / "a.txt").write_text(f"a{END}" * count)
    settings = {"shard_size": "64MB", **BOUND}
    peak, manifest = measured(lambda: tokenize(SMALL, path, tmp_path / next(folders), **settings))
    assert peak < 70
    assert manifest.documents == count
    index = (tmp_path / "1/shard-00000-00000.idx").read_bytes()
    starts, numbers = np.split(np.frombuffer(index, "<i8", offset=34 + 4 * count), [count])
    assert np.array_equal(numbers, np.arange(count + 1))
    assert np.array_equal(starts, 4 * numbers[:-1])


def test_encode_refuses_what_is_past_a_limit(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("a" * 7_000_000)
    message = run_cli("encode", SMALL, path, "--worker-memory", "100MB", code=1).stderr
    assert "over the limit of 6 MiB" in message

    model = ray_bpe.load(SMALL)._model
    monkeypatch.setattr(limits, "MAX_PRETOKEN_BYTES", 5000)
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 50_000)
    assert b"".join(streaming.encoded(model, ["a" * 5000, "\nb" * 50_000], False, False))
    with pytest.raises(InputError, match="pretoken of 5,001 bytes"):
        list(streaming.encoded(model, ["a" * 5001], False, False))
    with pytest.raises(InputError, match="cannot be cut"):
        list(streaming.encoded(model, repeat("a" * 1000, 1000), False, False))


def test_decode_holds_few_long_tokens_at_once(tmp_path):
    doubling = [(97, 97), *((i, i) for i in range(256, 271))]
    model = ray_bpe.load(saved(tmp_path, doubling))._model
    peak, size = measured(lambda: sum(map(len, streaming.decoded(model, ["271 " * 1000]))))
    assert size == 1000 << 16
    assert peak < 30


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_count_table_is_read_in_batches(name, tmp_path):
    words = [f"{i % 100:03}" * 500 for i in range(20_000)]
    (tmp_path / "t.csv").write_text("word,count\n" + "".join(f"{word},2\n" for word in words))
    table = pa.table({"word": words, "count": [2] * len(words)})
    pq.write_table(table, tmp_path / "t.parquet", compression="none", use_dictionary=False)
    (tmp_path / "summed.csv").write_text("word,count\n" + ",400\n".join([*words[:100], ""]))
    peak, found = measured(lambda: ray_bpe.train(counts=tmp_path / name, vocab_size=300, **BOUND))
    assert peak < 30
    assert found.merges == ray_bpe.train(counts=tmp_path / "summed.csv", vocab_size=300).merges


def test_a_large_vocabulary_takes_little_for_each_token(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_BATCH", 1000)
    monkeypatch.setattr(export, "LARGE_VOCABULARY", 1000)
    letters = random.Random(0).choices("abcdefghijklmnopqrstuvwxyz    ", k=200_000)
    (path := tmp_path / "a.txt").write_text("".join(letters))
    settings = {"vocab_size": 50_000, "overwrite": True, "no_checkpoint": True, **BOUND}
    peak, trained = measured(lambda: ray_bpe.train(path, output=tmp_path / "a", **settings))
    assert peak < 30
    peak, loaded = measured(lambda: ray_bpe.load(tmp_path / "a"))
    assert peak < 20
    assert loaded.merges == trained.merges
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "a/tokenizer.json"))
    assert theirs.encode(path.read_text()).ids == trained.encode(path.read_text())
    monkeypatch.setattr(export, "_BATCH", 1 << 30)
    assert export.render_folder(loaded._model)[0] == tokenizer_files(tmp_path / "a")


def test_an_upload_to_s3_is_read_a_few_parts_ahead(tmp_path):
    size, ahead, sent = 64 << 20, [], []

    def note(request):
        if "partNumber" in request.path:
            ahead.append(file.tell() - sum(sent))
            sent.append(len(request.body))

    with (
        stores.s3_server() as address,
        stores.S3Proxy(address) as store,
        (tmp_path / "shard").open("w+b") as file,
        leased(Location.of(store.root, store.options), "shard") as folder,
    ):
        file.truncate(size)
        store.fault = note
        (folder / "shard").upload(file)
        assert (folder / "shard").info()["size"] == size
    assert max(ahead) <= 32 << 20


def test_a_reply_goes_as_soon_as_its_caller_drops_it():
    gc.disable()
    try:
        with contextlib.closing(ThreadEngine()) as engine:
            actor = engine.start_coordinator(lambda: np.arange(3))
            reply = weakref.ref(actor.call(np.copy).result())
            actor.call(len).result()
            assert reply() is None
    finally:
        gc.enable()
