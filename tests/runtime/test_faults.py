"""Stalls, stragglers, throttling and failures, on threads."""

import itertools
import threading
import time
from types import SimpleNamespace

import pytest

import ray_bpe
from ray_bpe import RayBpeError, heartbeat
from ray_bpe.bpe import coordinator_server
from ray_bpe.bpe.coordinator_server import CoordinatorServer
from ray_bpe.bpe.shard_server import ShardServer
from ray_bpe.bpe.supervisor import ShardSupervisor
from ray_bpe.counts.worker import CountWorker
from ray_bpe.errors import PassingStorageError
from ray_bpe.evaluation.worker import EvaluationWorker
from ray_bpe.runtime import pool, tasks
from ray_bpe.runtime.base import WorkerLostError
from ray_bpe.runtime.failures import Failure, Failures
from ray_bpe.runtime.host import Place
from ray_bpe.runtime.threads import ThreadEngine
from ray_bpe.token_shards.worker import TokenizingWorker

from helpers import run_record, tokenizer_files

METHODS = {
    "count": CountWorker,
    "flush": CountWorker,
    "load": ShardServer,
    "ask": coordinator_server,
    "round": CoordinatorServer,
}
OF_OTHER_JOBS = {"make": TokenizingWorker, "measure": EvaluationWorker}


@pytest.fixture
def run(corpus, clean_files, tmp_path):
    def run(**more):
        settings = {"vocab_size": 500, "split_size": "100kB", "workers": 2} | more
        settings.setdefault("merge_workers", settings["workers"])
        ray_bpe.train(corpus, output=tmp_path / "out", **settings)
        assert tokenizer_files(tmp_path / "out") == clean_files
        return run_record(tmp_path / "out")

    return run


@pytest.fixture
def before(monkeypatch):
    """Have a function run before a worker's method, with the number of that call from 0."""

    def before(name, function):
        method, calls = getattr((METHODS | OF_OTHER_JOBS)[name], name), itertools.count()

        def patched(*args):
            function(next(calls))
            return method(*args)

        monkeypatch.setattr((METHODS | OF_OTHER_JOBS)[name], name, patched)

    return before


@pytest.fixture
def hang():
    released = threading.Event()
    yield released.wait
    released.set()


@pytest.mark.parametrize("method", METHODS)
def test_a_hung_worker_is_named_and_replaced(method, run, before, hang, caplog):
    before(method, lambda call: call == 1 and hang())
    assert run(stall_timeout=1)["workers_lost"] == 1
    assert "was lost (thread " in caplog.text
    assert "it stalled" in caplog.text


@pytest.mark.parametrize("kind", ["computing", "downloading"])
@pytest.mark.parametrize("method", ["count", "ask"])
def test_slow_honest_work_is_no_stall(method, kind, run, before):
    def work(call):
        deadline = time.monotonic() + 2.5
        while call == 0 and time.monotonic() < deadline:
            if kind == "downloading":
                time.sleep(0.1)
                heartbeat.beat()

    before(method, work)
    assert run(stall_timeout=1)["workers_lost"] == 0


def test_an_idle_worker_repeats_a_hung_straggler_long_before_the_timeout(
    run, before, hang, monkeypatch, caplog
):
    monkeypatch.setattr(tasks, "PATIENCE_SECONDS", 0.2)
    caplog.set_level("INFO", "ray_bpe")
    before("count", lambda call: call == 4 and hang())
    run(stall_timeout=10_000)
    assert "Another worker repeats" in caplog.text


def test_a_straggler_that_finishes_second_is_not_counted_twice(run, monkeypatch):
    monkeypatch.setattr(tasks, "PATIENCE_SECONDS", 0.2)
    count, repeated, numbers = CountWorker.count, threading.Event(), []

    def slow_to_answer(self, target, number, *more):
        is_repeat = number in numbers
        numbers.append(number)
        saved = count(self, target, number, *more)
        if is_repeat:
            threading.Timer(0.3, repeated.set).start()
        elif number == 4:
            assert repeated.wait(60)
        return saved

    monkeypatch.setattr(CountWorker, "count", slow_to_answer)
    facts = run()
    assert (facts["splits_counted"], facts["workers_lost"]) == (len(set(numbers)), 0)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("method", ["count", "flush", "load"])
def test_throttled_storage_costs_a_retry(method, workers, run, before, monkeypatch):
    def throttle(call):
        if call < 4:
            raise PassingStorageError("slow down")

    monkeypatch.setattr(pool, "REST_SECONDS", 0.01)
    before(method, throttle)
    assert run(workers=workers)["workers_lost"] == 0


def test_storage_that_stays_throttled_names_the_split(run, before, monkeypatch):
    def throttle(_):
        raise PassingStorageError("slow down")

    monkeypatch.setattr(pool, "REST_SECONDS", 0.01)
    before("count", throttle)
    with pytest.raises(RayBpeError, match=r"6 times for .*corpus\.txt \(bytes .*slow down"):
        run()


def test_many_different_workers_may_be_lost_within_one_round(run, started, monkeypatch):
    round, victims = CoordinatorServer.round, iter(range(10))

    def kill_one_more(*args):
        if (victim := next(victims, None)) is not None:
            started[victim].kill(WorkerLostError("it was killed"))
        return round(*args)

    monkeypatch.setattr(CoordinatorServer, "round", kill_one_more)
    assert run(workers=32)["workers_lost"] == 10


def test_eight_workers_that_die_together_are_one_event(run, started, before):
    def kill_all(call):
        for worker in started[:8] if call == 0 else ():
            worker.kill(WorkerLostError("its node was lost"))

    before("count", kill_all)
    assert run(workers=8, split_size="10MB")["workers_lost"] == 8


def test_counts_that_go_with_a_bad_node_are_counted_again(run, started, monkeypatch):
    """With no checkpoint, the node's healthy worker holds counts that exist nowhere else."""
    start = ThreadEngine.start_worker

    def on_two_nodes(engine, make, placement):
        worker = start(engine, make, placement)
        node = "bad" if len(started) <= 2 else "good"
        worker._host._place = worker._host._place._replace(node=node)
        return worker

    note_setback, load = pool.Pool.note_setback, ShardSupervisor._load

    def third_failure(self, actor, *more):
        with monkeypatch.context() as patch:
            patch.setattr(Failures, "suspect_node", lambda *_: actor.place.node)
            note_setback(self, actor, *more)

    def lose_one_after_loading(self):
        load(self)
        self._pool.lose(started[0], WorkerLostError("it was killed"))

    monkeypatch.setattr(ThreadEngine, "start_worker", on_two_nodes)
    monkeypatch.setattr(pool.Pool, "note_setback", third_failure)
    monkeypatch.setattr(ShardSupervisor, "_load", lose_one_after_loading)
    assert run(workers=3, no_checkpoint=True, split_size="20kB")["workers_lost"] == 2


def test_work_that_failed_waits_for_another_node_and_then_suspects_its_own():
    failures = Failures()
    workers = [SimpleNamespace(place=Place(name[0], name)) for name in ("a1", "a2", "b1")]
    assert failures.charge("split", Failure(workers[0], "a", last_alive=1, noticed=2)) == 1
    assert failures.charge("split", Failure(workers[1], "a", last_alive=1, noticed=3)) == 1
    assert [failures.suits("split", worker, workers) for worker in workers] == [False, False, True]
    assert [failures.suits("split", worker, workers[:2]) for worker in workers[:2]] == [False, True]
    for moment in (4, 6):
        assert failures.suspect_node("split") is None
        failures.charge("split", Failure(f"a{moment}", "a", moment, moment + 1))
    assert failures.suspect_node("split") == "a"


@pytest.mark.parametrize("job", ["tokenize", "evaluate"])
def test_other_jobs_outlive_a_lost_worker_and_a_straggler(
    job, corpus, clean_files, before, hang, tmp_path, monkeypatch, caplog
):
    def run(**more):
        settings = {
            "split_size": "100kB",
            "shard_size": "100kB",
            "layout": "megatron",
            "workers": 2,
        }
        return getattr(ray_bpe, job)(tmp_path / "model.json", corpus, **settings, **more)

    def fault(call):
        if call == 1:
            raise MemoryError
        return call == 4 and hang()

    (tmp_path / "model.json").write_bytes(clean_files["model.json"])
    expected = run(output=tmp_path / "clean")
    monkeypatch.setattr(tasks, "PATIENCE_SECONDS", 0.2)
    caplog.set_level("INFO", "ray_bpe")
    before({"tokenize": "make", "evaluate": "measure"}[job], fault)
    assert run(output=tmp_path / "out") == expected
    assert "out of memory" in caplog.text and "Another worker repeats" in caplog.text
