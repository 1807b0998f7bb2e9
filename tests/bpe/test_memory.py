"""Buckets, scratch files and memory limits."""

import errno
import os
from collections import Counter

import numpy as np
import psutil
import pytest

import ray_bpe
from ray_bpe import RayBpeError, limits
from ray_bpe.bpe.coordinator_server import CoordinatorServer
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.counts.files import NewFile, read_counts
from ray_bpe.counts.worker import UndoableCounter
from ray_bpe.kernels.buckets import into_buckets
from ray_bpe.kernels.hash_range import ALL_HASHES
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.runtime import memory
from ray_bpe.storage.location import Location
from ray_bpe.storage.spill_store import SpillStore

import naive
from helpers import END, run_record, spelled, tokenizer_files
from texts import PATTERNS, hard_text


def as_counter(batches):
    rows = (zip(c.strings.to_list(), c.counts.tolist(), strict=True) for c in batches)
    return Counter(dict(row for some in rows for row in some))


def test_any_number_of_readers_divide_a_file_between_them(rng, tmp_path):
    words = {"".join(rng.choices("abé", k=rng.randint(1, 40))).encode() for _ in range(4000)}
    counts = Counts(Strings.of(words), np.arange(1, len(words) + 1))
    for buckets in (1, 8, 1024):
        (new := NewFile(into_buckets(counts, buckets))).write(folder := Location.of(tmp_path))
        for readers in (1, 3, 8):
            read = [
                as_counter(read_counts(folder, new.file, h)) for h in ALL_HASHES.divide(readers)
            ]
            assert sum(read, Counter()) == as_counter([counts])
            assert max(map(len, read)) < 1.2 * len(words) / readers


def test_a_reader_needs_only_its_own_buckets(tmp_path):
    counts = Counts(Strings.of(b"%d" % i for i in range(20_000)), np.ones(20_000, np.int64))
    (new := NewFile(into_buckets(counts, 8))).write(folder := Location.of(tmp_path))
    data = bytearray((tmp_path / new.file.name).read_bytes())
    data[100 : len(data) // 3] = bytes(len(data) // 3 - 100)
    (tmp_path / new.file.name).write_bytes(data)
    assert len(as_counter(read_counts(folder, new.file, ALL_HASHES.divide(2)[1]))) > 9000


def test_the_latest_split_can_be_told_from_the_earlier_ones(rng, monkeypatch):
    monkeypatch.setattr("ray_bpe.counts.worker._SHORTEST_FOLDED_LOG", 1000)
    vocabulary = [rng.randbytes(6).hex()[: rng.randint(1, 12)].encode() for _ in range(5000)]
    counter, expected = UndoableCounter([vocabulary[0]], 1 << 40), [Counter(), Counter()]
    for batch in range(20):
        if batch in (2, 9):
            counter.mark()
        words = rng.choices(vocabulary, [1 / rank for rank in range(1, 5001)], k=50_000)
        counter.add(Strings.of(words))
        expected[batch >= 9].update(word for word in words if word != vocabulary[0])
    assert [as_counter([counts]) for counts in counter.divided_at_mark()] == expected


@pytest.mark.parametrize("no_checkpoint", [False, True])
def test_each_pretoken_is_held_by_one_shard(
    no_checkpoint, corpus, real_documents, tmp_path, monkeypatch
):
    held, shard = [], Shard.__init__

    def recorded(self, words, bounds):
        held.append(as_counter(words := list(words)))
        shard(self, words, bounds)

    monkeypatch.setattr(Shard, "__init__", recorded)
    settings = {
        "workers": 5,
        "merge_workers": 5,
        "split_size": "50kB",
        "no_checkpoint": no_checkpoint,
    }
    ray_bpe.train(corpus, vocab_size=260, output=tmp_path / "out", **settings)
    expected = naive.count(real_documents, PATTERNS["gpt2"])
    assert sum(held, Counter()) == expected
    assert (len(held), sum(map(len, held))) == (5, len(expected))


def test_tiny_limits_equal_the_textbook(rng, tmp_path):
    for case in range(12):
        documents = [hard_text(rng, 400) + "x" for _ in range(30)]
        (path := tmp_path / f"{case}.txt").write_bytes(END.join(documents).encode())
        tokenizer = ray_bpe.train(
            path,
            vocab_size=317,
            output=tmp_path / str(case),
            worker_memory=rng.choice([1, 5000, 200_000]),
            no_checkpoint=case % 2 == 0,
            workers=rng.randint(1, 4),
            split_size=rng.choice([500, 10**6]),
        )
        assert spelled(tokenizer) == naive.train(naive.count(documents, PATTERNS["gpt2"]), 60)


def scratch_files(folder):
    descriptors = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))  # noqa: PTH208
    return [path for path in map(os.path.realpath, descriptors) if path.startswith(str(folder))]


@pytest.mark.skipif(not psutil.LINUX, reason="it looks in /proc")
@pytest.mark.parametrize("no_checkpoint", [False, True])
def test_shards_stream_from_scratch_files_that_have_no_names(
    no_checkpoint, corpus, clean_files, tmp_path, monkeypatch
):
    scratch, seen, round = tmp_path / "scratch", [], CoordinatorServer.round
    monkeypatch.setattr(
        CoordinatorServer,
        "round",
        lambda *args: (
            seen.append((scratch_files(scratch), list(scratch.iterdir()))) or round(*args)
        ),
    )
    settings = {"worker_memory": "300kB", "scratch": scratch, "no_checkpoint": no_checkpoint}
    ray_bpe.train(corpus, vocab_size=500, output=tmp_path / "out", workers=2, **settings)
    assert tokenizer_files(tmp_path / "out") == clean_files
    assert max(round["depth"] for round in run_record(tmp_path / "out")["round_details"]) > 0
    assert all(opened and not named for opened, named in seen)


@pytest.mark.skipif(not psutil.LINUX, reason="it looks in /proc")
def test_a_spool_frees_memory_and_disk_with_their_arrays(tmp_path):
    spill_store = SpillStore(1000, str(tmp_path))
    kept = [spill_store.keep([np.arange(i, i + 100), np.ones(3, np.int32)]) for i in range(3)]
    assert [k.load()[0][0] for k in kept] == [0, 1, 2]
    assert kept[2].slice(0, 5, 7).tolist() == [7, 8]
    assert (spill_store.disk_bytes, len(scratch_files(tmp_path)), spill_store.has_room(500)) == (
        1624,
        1,
        False,
    )
    kept.clear()
    assert (spill_store.disk_bytes, scratch_files(tmp_path), spill_store.has_room(1000)) == (
        0,
        [],
        True,
    )


def test_a_full_scratch_disk_is_named_and_loses_no_counts(
    corpus, clean_files, tmp_path, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings = {"vocab_size": 500, "output": tmp_path / "out", "worker_memory": "300kB"}
    with monkeypatch.context() as patch, pytest.raises(RayBpeError, match=r"No space.*--scratch"):
        patch.setattr(os, "pwrite", refuse)
        ray_bpe.train(corpus, **settings)
    ray_bpe.train(corpus, **settings)
    assert tokenizer_files(tmp_path / "out") == clean_files
    assert run_record(tmp_path / "out")["splits_counted"] == 0


@pytest.mark.skipif(not psutil.LINUX, reason="control groups are Linux's")
def test_the_default_limit_follows_the_container(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    assert memory.usable_memory() == psutil.virtual_memory().total
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text(f"{1 << 30}\n")
    assert memory.usable_memory() == 1 << 30
    assert memory.Allowance(None, threads=1 << 20).bytes_here() == 64 << 20
    assert memory.Allowance(None).bytes_here() <= 1 << 29
    assert memory.Allowance(5).bytes_here() == 5
