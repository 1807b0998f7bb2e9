"""A run's status while it lasts, and what its record says afterwards."""

import datetime
import json
import re
import time

import pytest

import ray_bpe
from ray_bpe.errors import InputError
from ray_bpe.runtime import progress
from ray_bpe.runtime.phases import bottleneck, phase_costs
from ray_bpe.runtime.trace import Record
from ray_bpe.storage import streams

from helpers import run_record


def call(began, seconds, cpu, **amounts):
    costs = {"cpu_seconds": cpu, "waiting_seconds": seconds - cpu, **amounts}
    return Record("count", began, seconds, costs, 100)


@pytest.mark.parametrize(
    ("one", "other", "cause"),
    [
        (call(1, 9, 9), call(1, 9, 8), "the CPU of 2 workers"),
        (call(1, 9, 1, storage_wait_seconds=8, requests=7), call(1, 9, 9), "storage, 44% .* 7 req"),
        (call(1, 9, 9), call(1, 1, 1), r"one worker \(a\)"),
        (call(7, 3, 3), call(7, 3, 3), "waited for a start or a task, 67%"),
        (call(1, 9, 2, spilled_bytes=2e9), call(1, 9, 2), "scratch disk, with 2 GB"),
        (call(1, 9, 2), call(1, 9, 2), "waited for a CPU"),
    ],
)
def test_the_bottleneck_is_named(one, other, cause):
    driver = [call(0, 1, 1)._replace(name="planning"), call(1, 9, 0)._replace(name="counting")]
    named = bottleneck(phase_costs(driver, {"a": [one], "b": [other]}, [], are_threads=False))
    assert re.match(f"counting, 9.0 s of 10.0 s: .*{cause}", named), named


def test_of_workers_that_are_all_busy_the_slowest_reads_least():
    workers = {"a": [call(0, 9, 9, read_bytes=900)], "b": [call(0, 8, 8, read_bytes=100)]}
    costs = phase_costs([call(0, 9, 1)._replace(name="counting")], workers, [], False)["counting"]
    assert (costs.slowest_worker.worker, costs.cpu_seconds, costs.read_bytes) == ("b", 18, 1000)


def test_a_run_on_a_slow_store_has_a_rate_and_then_blames_the_store(corpus, tmp_path, monkeypatch):
    seen, retrying = [], streams.Location._with_retries

    def slowly(location, verb, once):
        if location.path != str(corpus):
            return retrying(location, verb, once)
        seen.append(json.loads(file.read_text()) if file.exists() else {})
        return retrying(location, verb, lambda attempt: time.sleep(0.02) or once(attempt))

    file = tmp_path / "out.checkpoint/_status.json"
    ray_bpe.train(corpus, vocab_size=260)  # so that no kernel is loaded meanwhile
    monkeypatch.setattr(streams.Location, "_with_retries", slowly)
    monkeypatch.setattr(progress, "_REPORT_SECONDS", 0)
    ray_bpe.train(corpus, vocab_size=260, output=tmp_path / "out", split_size="100kB", workers=1)
    assert any(status.get("rate") and status["seconds_left"] for status in seen)
    record = run_record(tmp_path / "out")
    counting = record["phases"]["counting"]
    assert counting["read_bytes"] >= corpus.stat().st_size and counting["peak_memory_bytes"] > 1e7
    assert counting["storage_wait_seconds"] >= 0.02 * 20 and counting["requests"] >= 20
    assert "waiting for storage" in record["bottleneck"]


def test_spilled_bytes_are_recorded(corpus, tmp_path):
    for name, memory in ("tight", "100kB"), ("ample", None):
        ray_bpe.train(corpus, vocab_size=300, output=tmp_path / name, worker_memory=memory)
        assert bool(run_record(tmp_path / name)["phases"]["merging"]["spilled_bytes"]) == bool(
            memory
        )


def test_a_failure_while_planning_is_in_the_status(tmp_path):
    with pytest.raises(InputError) as failure:
        ray_bpe.train(tmp_path / "missing.txt", vocab_size=300, output=tmp_path / "out")
    status = ray_bpe.status(tmp_path / "out")
    assert (status["phase"], status["message"]) == ("failed", str(failure.value))


def test_a_status_that_nobody_renews_is_a_failure(tmp_path, monkeypatch):
    running = progress.Progress()
    running.keep_in(streams.Location.of(tmp_path), at_once=True, is_own=True)
    running.begin("counting", 10, 4)
    running.writer.flush()
    assert ray_bpe.status(tmp_path)["phase"] == "counting"
    later = progress.now() + datetime.timedelta(minutes=11)
    monkeypatch.setattr("ray_bpe.jobs.status.now", lambda: later)
    status = ray_bpe.status(tmp_path)
    assert [status[key] for key in ("phase", "last_phase", "done", "retryable")] == [
        *("failed", "counting", 4, True)
    ]


def test_a_job_that_failed_while_planning_hides_no_later_run(corpus, tmp_path):
    output = tmp_path / "out"
    with pytest.raises(InputError):
        ray_bpe.count(tmp_path / "missing", output=output, status=output)
    assert ray_bpe.status(output)["phase"] == "failed"
    ray_bpe.train(corpus, vocab_size=300, output=output)
    assert ray_bpe.status(output)["phase"] == "done"
