"""Even shards: the shuffle, the validation set, and layouts that cut documents."""

import json
import struct
from itertools import chain

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest

import ray_bpe
from ray_bpe.errors import RayBpeError, StorageError
from ray_bpe.runtime import exchange
from ray_bpe.token_shards import cutting, parquet, parts
from ray_bpe.token_shards.worker import TokenizingWorker

from helpers import END
from shard_readers import (
    manifest_of,
    read_documents,
    read_shards,
    shard_files,
    tokenize,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.fixture
def run(small, texts, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", texts)

    def run(name, layout="megatron", inputs=path, **settings):
        output = name if "://" in name else tmp_path / name
        tokenize(small, inputs, output, layout, **{"shard_size": "24kB"} | settings)
        return output

    return run


@pytest.fixture
def calls(monkeypatch):
    """The names of the splits that were encoded, and of the even shards that were made."""
    made, original = [], TokenizingWorker._made
    monkeypatch.setattr(
        TokenizingWorker, "_made", lambda w, name, f: made.append(name) or original(w, name, f)
    )
    return made


def test_a_shuffle_has_every_document_once_in_even_shards(run, texts, expected):
    shards, wanted = read_shards(output := run("o", shuffle=True)), expected(texts)
    found = list(chain.from_iterable(shards))
    assert sorted(found) == sorted(wanted)
    places = [wanted.index(document) for document in found]
    assert abs(np.corrcoef(places, range(len(places)))[0, 1]) < 0.15
    assert np.count_nonzero(np.diff(places) == 1) < 8
    sizes = [sum(map(len, shard)) for shard in shards]
    assert len(sizes) > 3 and max(sizes) <= 12_000
    assert max(sizes) - min(sizes) <= 2 * max(map(len, wanted))
    assert not list(output.rglob("*.part"))
    assert read_documents(run("other", shuffle=True, seed=1)) != found


def test_even_shards_keep_the_order_and_the_sources_apart(run, texts, expected, tmp_path):
    more = write_jsonl(tmp_path / "b.jsonl", texts[:50])
    sources = [{"name": "a", "paths": tmp_path / "a.jsonl"}, {"name": "b", "paths": more}]
    output = run("o", inputs=None, sources=sources, even_shards=True, worker_memory="100kB")
    assert read_documents(output) == expected(texts + texts[:50])
    *of_a, of_b = manifest_of(output)["shards"]
    assert {shard["source"] for shard in of_a} == {"a"} and of_b["documents"] == 50
    assert min(shard["tokens"] for shard in of_a) > 9000


@pytest.mark.parametrize("more", [{}, {"pack": 100}, {"shuffle": False}], ids=str)
def test_workers_memory_and_the_exchange_change_no_byte(more, run, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "_FEW_READS", 1)
    monkeypatch.setattr(parquet, "_ROW_GROUP_KEPT_BYTES", 2000)
    monkeypatch.setattr(cutting, "_RUN_DOCUMENTS", 16)
    settings = {"shuffle": True, "validation": 0.2, "provenance": True, "keep": "text"} | more
    clean = shard_files(run("a", "parquet", workers=1, **settings))
    assert shard_files(run("b", "parquet", workers=3, worker_memory="150kB", **settings)) == clean
    assert manifest_of(tmp_path / "a") == manifest_of(tmp_path / "b")
    remote = run(f"memory://{tmp_path}/c", "parquet", workers=2, **settings)
    stored = fsspec.get_mapper(remote)
    assert {name: data for name, data in stored.items() if "shard-" in name} == clean


def test_a_lost_holder_costs_only_reads(run, started, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "_FEW_READS", 1)
    clean, cut, levels = shard_files(run("a", shuffle=True)), TokenizingWorker._cut, set()
    started.clear()

    def kill_one(worker, task):
        levels.update(cell.level for cell in task.documents.exchange.get().results)
        started[0].kill()
        return cut(worker, task)

    monkeypatch.setattr(TokenizingWorker, "_cut", kill_one)
    stored = fsspec.get_mapper(run(f"memory://{tmp_path}/b", shuffle=True, workers=2))
    assert {name: data for name, data in stored.items() if "shard-" in name} == clean
    assert levels == {0, 1}


def test_ray_makes_the_same_shards_through_the_exchange(run, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "_FEW_READS", 1)
    settings = {"shuffle": True, "validation": 0.1, "provenance": True}
    output = run("ray", address=cluster.address, workers=2, trace=tmp_path / "t.json", **settings)
    assert shard_files(output) == shard_files(run("threads", **settings))
    assert "hold_cell" in (tmp_path / "t.json").read_text()


def test_a_rerun_makes_only_what_is_missing(run, calls, tmp_path, monkeypatch):
    clean, cut = shard_files(run("clean", shuffle=True)), TokenizingWorker._cut

    def fail_at_the_third(worker, task):
        if task.name == "0_00002":
            raise StorageError("the disk is full")
        return cut(worker, task)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(TokenizingWorker, "_cut", fail_at_the_third)
        run("o", shuffle=True, workers=1)
    (part,) = (output := tmp_path / "o").glob("_receipts/00001_*.part")
    part.write_bytes(part.read_bytes()[::-1])
    calls.clear()
    assert shard_files(run("o", shuffle=True, worker_memory="150kB")) == clean
    assert sorted(calls) == ["00001", *(f"0_{i:05}" for i in range(2, len(clean) // 2))]
    calls.clear()
    manifest = manifest_of(output)
    assert (manifest_of(run("o", shuffle=True)), calls) == (manifest, [])
    (output / "shard-00000-00001.idx").unlink()
    assert shard_files(run("o", shuffle=True)) == clean
    assert [name for name in calls if "_" in name] == ["0_00001"]
    with pytest.raises(RayBpeError, match="--overwrite"):
        run("o", shuffle=True, seed=1)
    assert shard_files(run("o", overwrite=True)) == shard_files(run("plain"))


def test_a_side_follows_from_the_text_alone(run, texts, expected, tmp_path):
    output = run("o", validation=0.25)
    held_out = read_documents(output, "validation")
    assert 110 < len(held_out) < 190
    assert read_documents(output, "train") == [d for d in expected(texts) if d not in held_out]
    assert manifest_of(output)["sources"]["default"]["validation_documents"] == len(held_out)
    # Copies, in plain text that is cut within its documents.
    (tmp_path / "b.txt").write_text(END.join(texts[::-1]), "utf-8")
    both = run("both", inputs=[tmp_path / "a.jsonl", tmp_path / "b.txt"], validation=0.25)
    assert read_documents(both, "validation") == held_out + held_out[::-1]
    assert read_documents(run("seed", validation=0.25, seed=1), "validation") != held_out
    with pytest.raises(RayBpeError, match="raise --validation"):
        run("none", validation=1e-9)


@pytest.mark.parametrize(("bits", "magic"), [(16, (20240520, 1)), (32, (20240801, 7))])
def test_nanogpt_has_equal_shards_and_the_end_token_first(bits, magic, run, texts, expected):
    output, ids, sizes = run("o", "nanogpt", id_bits=bits, provenance=True), [], []
    wanted = [[document[-1], *document[:-1]] for document in expected(texts)]
    for file in sorted(output.glob("*.bin")):
        header = struct.unpack_from("<256i", data := file.read_bytes())
        own = np.frombuffer(data, f"<u{bits // 8}", offset=1024).tolist()
        assert header == (*magic, len(own), *[0] * 253)
        second = pq.read_table(file.with_suffix(".provenance.parquet")).to_pylist()[1]
        assert own[second["start"] :][:3] == wanted[second["source_row"]][:3]
        ids, sizes = ids + own, [*sizes, len(own)]
    assert ids == list(chain.from_iterable(wanted))
    assert len({*sizes[:-1]}) == 1 and 0 <= sizes[0] - sizes[-1] < len(sizes)
    assert (manifest_of(output)["documents"], manifest_of(output)["tokens"]) == (600, len(ids))


def test_packed_rows_have_one_length_and_lose_nothing(run, texts, expected, small, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_TOKENS", 1000)
    output = run("o", "parquet", pack=128, provenance=True, add_bos=True, bos_token="<s>")
    documents, bos = {}, ray_bpe.load(small).special_tokens["<s>"]
    for row in pq.read_table(output).to_pylist():
        assert len(row["input_ids"]) == sum(row["seq_lengths"]) == 128
        pieces = np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1])
        for number, piece in zip(row["source_row"], pieces, strict=True):
            documents.setdefault(number, []).extend(piece.tolist())
    manifest = manifest_of(output)
    assert documents.pop(None) == [manifest["eos_id"]] * manifest["shards"][-1]["padding"]
    assert documents == {i: [bos, *ids] for i, ids in enumerate(expected(texts))}
    assert manifest["tokens"] == sum(map(len, documents.values()))


def test_a_document_longer_than_a_shard_stays_whole(run, texts, expected, tmp_path):
    texts = [*texts[:9], "".join(texts[:300]), *texts[9:20]]
    (tmp_path / "b.txt").write_text(END.join(texts), "utf-8")
    output = run("o", "datatrove", tmp_path / "b.txt", shuffle=True, shard_size="8kB")
    assert sorted(read_documents(output)) == sorted(expected(texts))


def test_a_document_that_memory_cannot_hold_is_refused(run, corpus, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_TOKENS", 100)
    with pytest.raises(RayBpeError, match=r"corpus\.txt has a document.*--worker-memory"):
        run("o", inputs=corpus, shuffle=True, worker_memory="100kB")


def test_the_order_of_a_seed_never_changes(run, texts, expected):
    """A run that resumes must agree with the shards that are there."""
    wanted, found = expected(texts), read_documents(output := run("o", shuffle=True, seed=7))
    assert (parts.VERSION, [wanted.index(ids) for ids in found[:5]]) == (
        1,
        [595, 403, 42, 171, 396],
    )
    assert json.loads((output / "manifest.json").read_text())["seed"] == 7


def test_small_files_that_are_read_together_stay_documents(run, texts, expected, tmp_path):
    (folder := tmp_path / "files").mkdir()
    texts = texts[:200]
    for i, text in enumerate(texts):
        if i % 10 < 7:
            (folder / f"{i:03}.txt").write_bytes(f"{text}{END * (i % 3)}".encode())
        else:
            write_jsonl(folder / f"{i:03}.jsonl", [text])
    assert read_documents(run("plain", inputs=folder, shard_size="1MB")) == expected(texts)
    one = write_jsonl(tmp_path / "one.jsonl", texts)
    settings = {"validation": 0.3, "shard_size": "1MB"}
    assert shard_files(run("a", inputs=folder, **settings)) == shard_files(
        run("b", inputs=one, **settings)
    )
