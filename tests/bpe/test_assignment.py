"""Merging takes the shards that pay, and a loss moves only what was lost."""

import itertools
from collections import Counter

import pytest

import ray_bpe
from ray_bpe.bpe import supervisor
from ray_bpe.bpe.assignment import fill_gaps
from ray_bpe.bpe.coordinator_server import CoordinatorServer
from ray_bpe.bpe.shard_server import ShardServer
from ray_bpe.counts import count_cache
from ray_bpe.counts.worker import CountWorker
from ray_bpe.errors import ClusterError
from ray_bpe.kernels.hash_range import ALL_HASHES, coalesced
from ray_bpe.runtime.base import DepartedError, WorkerLostError
from ray_bpe.runtime.starter import Starter

from helpers import run_record, tokenizer_files


def test_a_replacement_takes_the_vacant_range_and_no_other_moves():
    first = fill_gaps(dict.fromkeys("abc", ()))
    survivors = {worker: first[worker] for worker in "ac"}
    assert fill_gaps(survivors | {"d": []}) == survivors | {"d": first["b"]}


def test_whoever_comes_and_goes_every_hash_is_held_once(rng):
    held, names = {}, iter(range(10**6))
    for _ in range(300):
        kept = {worker: ranges for worker, ranges in held.items() if rng.random() < 0.8}
        kept |= {next(names): [] for _ in range(rng.randint(not kept, 5))}
        held = fill_gaps(kept)
        assert all(held[worker][: len(ranges)] == ranges for worker, ranges in kept.items())
        every = [hashes for ranges in held.values() for hashes in ranges]
        assert coalesced(every) == [ALL_HASHES]
        assert sum(hashes.size for hashes in every) == ALL_HASHES.size


def test_a_lost_shard_goes_to_a_few_of_many():
    held = fill_gaps(dict.fromkeys(range(200), ()))
    del held[7]
    assert Counter(map(len, fill_gaps(held).values())) == {1: 195, 2: 4}


def before_each_round(monkeypatch, function):
    round, numbers = CoordinatorServer.round, iter(range(10**6))
    patched = lambda *args: (function(next(numbers)), round(*args))[1]  # noqa: E731
    monkeypatch.setattr(CoordinatorServer, "round", patched)


@pytest.mark.parametrize("no_checkpoint", [False, True])
def test_workers_that_merging_does_not_need_are_given_back(
    no_checkpoint, corpus, clean_files, started, tmp_path, monkeypatch
):
    alive = []
    before_each_round(monkeypatch, lambda _: alive.append(sum(not w.loss for w in started)))
    settings = {"workers": 12, "split_size": "50kB", "no_checkpoint": no_checkpoint}
    ray_bpe.train(corpus, vocab_size=500, output=tmp_path / "out", **settings)
    record = run_record(tmp_path / "out")
    assert (record["workers"], record["workers_lost"]) == (12, 0)
    # With no checkpoint, the others hold the only copy of their counts.
    assert {*alive} == {12 if no_checkpoint else record["shards"]} and record["shards"] <= 2
    assert tokenizer_files(tmp_path / "out") == clean_files


def test_survivors_take_a_lost_range_and_share_it_with_a_latecomer(
    corpus, clean_files, started, tmp_path, monkeypatch
):
    request, load, loads = Starter.request, ShardServer.load, []

    def recorded(self, inventory, ranges):
        loads.append(round(sum(h.fraction for h in ranges if h not in self._ranges), 2))
        load(self, inventory, ranges)

    def strike(number):
        if number == 2:
            monkeypatch.setattr(Starter, "request", lambda *_: None)
            started[0].kill(WorkerLostError("it was killed"))
        if number == 5:
            monkeypatch.setattr(Starter, "request", request)

    monkeypatch.setattr(supervisor, "REPLACEMENT_SECONDS", 0)
    monkeypatch.setattr(ShardServer, "load", recorded)
    before_each_round(monkeypatch, strike)
    settings = {"workers": 2, "merge_workers": 2, "hot_pair_window_size": 20}
    ray_bpe.train(corpus, vocab_size=500, output=tmp_path / "out", **settings)
    assert loads[:3] == [0.5, 0.5, 0.5] and len(loads) == 5
    assert tokenizer_files(tmp_path / "out") == clean_files


@pytest.mark.parametrize("method", [{}, {"parity": True}, {"superwords_after": 290}])
def test_survivors_absorb_stored_sums_with_any_method(
    method, real_documents, started, tmp_path, monkeypatch
):
    sources, request = [], Starter.request
    for number, document in enumerate(real_documents[:2], 1):
        (path := tmp_path / f"{number}.txt").write_text(document[:5000], "utf-8")
        share = {"parity_ratio" if "parity" in method else "weight": number}
        sources.append({"name": f"s{number}", "paths": path, **share})
    settings = {"sources": sources, "vocab_size": 320, **method}
    ray_bpe.train(output=tmp_path / "clean", workers=1, **settings)

    def strike(number):
        if number % 2 and len(alive := [worker for worker in started if not worker.loss]) > 1:
            alive[0].kill(WorkerLostError("it was killed"))

    def once(self, count):
        self.request = lambda _: None
        request(self, count)

    monkeypatch.setattr(supervisor, "REPLACEMENT_SECONDS", 0)
    monkeypatch.setattr(Starter, "request", once)
    before_each_round(monkeypatch, strike)
    running = {"workers": 3, "merge_workers": 3, "hot_pair_window_size": 8}
    ray_bpe.train(output=tmp_path / "out", worker_memory="100kB", **running, **settings)
    stages = 2 if "superwords_after" in method else 1
    assert run_record(tmp_path / "out")["workers_lost"] == 2 * stages
    assert tokenizer_files(tmp_path / "out") == tokenizer_files(tmp_path / "clean")


def test_a_run_whose_shards_never_last_a_round_ends(corpus, started, tmp_path, monkeypatch):
    def depart(_):
        started[-1].kill(DepartedError("its node went silent"))

    before_each_round(monkeypatch, depart)
    with pytest.raises(ClusterError, match=r"20 times within one round \(its node went silent"):
        ray_bpe.train(corpus, vocab_size=500, output=tmp_path / "out", workers=1)


def test_a_run_goes_on_if_its_sums_cannot_be_stored(
    corpus, clean_files, started, tmp_path, monkeypatch
):
    def strike(number):
        if number == 1:
            (tmp_path / "out.checkpoint/sums").write_text("in the way")
            started[0].kill(WorkerLostError("it was killed"))

    before_each_round(monkeypatch, strike)
    ray_bpe.train(corpus, vocab_size=500, output=tmp_path / "out", workers=1)
    assert tokenizer_files(tmp_path / "out") == clean_files
    assert run_record(tmp_path / "out")["calls"]["ShardServer.store_sums"]["calls"] == 1


@pytest.mark.parametrize("fate", ["kept", "deleted", "damaged"])
def test_after_one_loss_shards_load_from_stored_sums(
    fate, corpus, clean_files, started, tmp_path, monkeypatch
):
    folders, read, sums = [], count_cache.read_counts, tmp_path / "out.checkpoint/sums"

    def strike(number):
        assert any(sums.glob("*")) == (number > 1)
        if number == 3:
            folders.clear()
            for file in sums.iterdir() if fate != "kept" else ():
                file.unlink() if fate == "deleted" else file.write_bytes(b"PAR1")
        if number in (1, 3):
            started[number // 2].kill(WorkerLostError("it was killed"))

    noting = lambda folder, *args: folders.append(folder.name) or read(folder, *args)  # noqa: E731
    monkeypatch.setattr(count_cache, "read_counts", noting)
    before_each_round(monkeypatch, strike)
    settings = {"workers": 2, "merge_workers": 2, "hot_pair_window_size": 20, "split_size": "50kB"}
    ray_bpe.train(corpus, vocab_size=500, output=tmp_path / "out", **settings)
    assert folders[0] == "sums" and (folders == ["sums"]) == (fate == "kept")
    assert tokenizer_files(tmp_path / "out") == clean_files and not any(sums.iterdir())


def test_only_sums_are_deleted_from_their_folder(corpus, tmp_path):
    (sums := tmp_path / "checkpoint/sums").mkdir(parents=True)
    for name in ("corpus.md5", "part-0.parquet", "part-0123456789abcdef.parquet"):
        (sums / name).write_text("kept?")
    ray_bpe.train(corpus, vocab_size=260, output=tmp_path / "out", checkpoint=sums.parent)
    assert sorted(file.name for file in sums.iterdir()) == ["corpus.md5", "part-0.parquet"]


def test_counts_that_never_outlast_their_node_end_the_run(corpus, started, monkeypatch):
    count, calls = CountWorker.count, itertools.count(1)

    def departing(*args):
        if next(calls) % 3 == 0:
            started[-1].kill(DepartedError("its node went silent"))
        return count(*args)

    monkeypatch.setattr(CountWorker, "count", departing)
    with pytest.raises(ClusterError, match=r"lost with over 20 nodes.*with a checkpoint"):
        ray_bpe.train(corpus, vocab_size=500, no_checkpoint=True, workers=1, split_size="50kB")
