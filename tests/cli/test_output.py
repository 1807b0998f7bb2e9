"""What a program reads: the object of --json, the events of the log, and the exit code."""

import datetime
import json
import signal
import socket
import subprocess
import sys

import pytest

import ray_bpe
from ray_bpe.errors import ConfigError
from ray_bpe.logs import as_event, record_of

from helpers import CLI, run_cli, run_record, wait_until

FOR_MACHINES = "--json", "--log-format", "json"


def parsed(result):
    events = list(map(json.loads, result.stderr.splitlines()))
    assert all(datetime.datetime.fromisoformat(event["time"]).tzinfo for event in events)
    return json.loads(result.stdout), events


def test_a_result_is_one_object_and_the_log_ends_with_the_bottleneck(corpus, tmp_path):
    name = tmp_path / 'a "b"\n\x1b[31m'
    printed, events = parsed(
        run_cli("train", corpus, "--vocab-size", 300, "-o", name, *FOR_MACHINES)
    )
    assert (printed["tokenizer"], printed["vocab_size"]) == (str(name), 300)
    assert printed["run"] == run_record(name)["run"]
    assert events[-1]["message"] == f"Bottleneck: {printed['bottleneck']}."
    phases = [event["status"]["phase"] for event in events if "status" in event]
    assert [*dict.fromkeys(phases)] == ["planning", "counting", "merging", "publishing", "done"]
    assert ray_bpe.status(name)["phases"] == printed["phases"]


@pytest.mark.parametrize(
    ("arguments", "kind", "code"),
    [("train --no-such-flag", "ConfigError", 2), ("count missing.txt -o out", "InputError", 1)],
)
def test_a_failure_is_one_object_too(arguments, kind, code, tmp_path):
    printed, events = parsed(run_cli(*arguments.split(), *FOR_MACHINES, code=code, cwd=tmp_path))
    message = events[-1]["message"]
    assert events[-1]["level"] == "error"
    assert printed == {
        "error": {"type": kind, "message": message, "exit_code": code, "retryable": False}
    }


def test_a_head_that_is_down_may_be_retried_and_its_password_is_not_shown(corpus, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flags = "--address", f"127.0.0.1:{deaf.getsockname()[1]}", "-o", tmp_path / "out"
        printed, _ = parsed(run_cli("count", corpus, *flags, *FOR_MACHINES, code=75))
    assert printed["error"]["retryable"] and ray_bpe.status(tmp_path / "out")["retryable"]
    flags = "--address", "ray://me:hunter2@127.0.0.1:9", "-o", tmp_path / "out"
    result = run_cli("count", corpus, *flags, *FOR_MACHINES, code=1)
    assert "hunter2" not in result.stdout + result.stderr + str(ray_bpe.status(tmp_path / "out"))


def test_sigterm_leaves_its_reason_and_the_progress(corpus, tmp_path):
    slow = "--regex", r"(\w)(?=\w*\1)|\w+", "--split-size", "10kB", "--workers", "1"
    (large := tmp_path / "large.txt").write_bytes(corpus.read_bytes() * 30)
    command = [*CLI, "count", large, *slow, "-o", tmp_path / "out", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        status = tmp_path / "out/_status.json"
        wait_until(lambda: status.exists() and '"counting"' in status.read_text())
        process.send_signal(signal.SIGTERM)
        printed = json.load(process.stdout)
    assert process.returncode == printed["error"]["exit_code"] == 143
    found = ray_bpe.status(tmp_path / "out")
    assert (found["phase"], found["last_phase"]) == ("stopped", "counting")
    assert (found["message"], found["total"]) == ("it got SIGTERM", large.stat().st_size)


def test_a_line_of_rays_becomes_an_event_and_an_event_stays_itself():
    event = as_event(record_of("\x1b[36m(ShardActor pid=7)\x1b[0m Warning: 100% slow"))
    found = json.loads(event)
    assert (found["level"], found["message"]) == ("warning", "(ShardActor pid=7) 100% slow")
    assert as_event(record_of(event)) == event


@pytest.mark.parametrize(
    "arguments",
    ["prune tok https://me:hunter2@host/a?sig=hunter2", "count a.txt -o s3://me:hunter2@bucket/a"],
)
def test_a_misplaced_password_is_not_shown(arguments, tmp_path):
    result = run_cli(*arguments.split(), *FOR_MACHINES, code=2, cwd=tmp_path)
    assert "***@" in result.stdout and "hunter2" not in result.stdout + result.stderr


def test_a_bug_is_events_without_a_password_and_ends_with_the_error():
    bug = "lambda: {}['ftp://me:hunter' '2@host']"
    program = f"from ray_bpe import cli; cli.check_platform = {bug}; cli.main()"
    command = [sys.executable, "-c", program, "count", *FOR_MACHINES]
    result = subprocess.run(command, capture_output=True, text=True)
    printed, events = parsed(result)
    assert (result.returncode, printed["error"]["type"]) == (1, "KeyError")
    assert events[0]["message"].startswith("Traceback") and events[-1]["level"] == "error"
    assert "hunter2" not in result.stdout + result.stderr


def test_what_cannot_name_a_job_is_refused_before_any_request():
    with pytest.raises(ConfigError, match="id is empty"):
        ray_bpe.Job("http://127.0.0.1:9", "")
    with pytest.raises(ConfigError, match="texts cannot be submitted"):
        ray_bpe.submit("train", texts=["a"], address="http://127.0.0.1:9")
