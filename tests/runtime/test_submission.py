"""Jobs on a real head and real worker nodes, reading from and writing to an S3 server.

RAY_BPE_S3_ENDPOINT names a server to use in place of moto's. It must accept the keys below.
"""

import contextlib
import functools
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import s3fs
import yaml
from moto.server import ThreadedMotoServer

import ray_bpe
from ray_bpe.errors import ClusterError, InputError, StoppedError

from helpers import CLI, END, ROOT, run_cli, run_record, tokenizer_files
from shard_readers import read_documents
from submit_servers import Gate, RayCluster, fetch, kill_trees, wait_for

KEYS = {
    "READER_KEY": "the-reader",
    "READER_SECRET": "secret-of-the-reader",
    "WRITER_KEY": "the-writer",
    "WRITER_SECRET": "secret-of-the-writer",
}
RAY = Path(sys.executable).with_name("ray")
EARLY_FILES, LATE_FILES, VOCAB_SIZE = 4, 4, 1000


@pytest.fixture(scope="module")
def endpoint():
    if given := os.environ.get("RAY_BPE_S3_ENDPOINT"):
        yield given
        return
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(scope="module")
def s3(endpoint):
    key, secret = KEYS["WRITER_KEY"], KEYS["WRITER_SECRET"]
    return s3fs.S3FileSystem(
        key=key, secret=secret, endpoint_url=endpoint, use_listings_cache=False
    )


@pytest.fixture(scope="module")
def texts(real_documents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    names = [f"early-{i}" for i in range(EARLY_FILES)] + [f"late-{i}" for i in range(LATE_FILES)]
    text = END.join(real_documents)
    length = len(text) // len(names)
    for number, name in enumerate(names):
        (folder / f"{name}.txt").write_text(text[number * length :][:length], "utf-8")
    return folder


@pytest.fixture(scope="module")
def clean_files(texts, tmp_path_factory):
    output = tmp_path_factory.mktemp("clean") / "tokenizer"
    run_cli("train", texts, "--vocab-size", VOCAB_SIZE, "--output", output)
    return tokenizer_files(output)


@pytest.fixture(scope="module")
def inputs(s3, texts):
    bucket = new_bucket(s3, "corpus")
    s3.pipe({f"{bucket}/texts/{path.name}": path.read_bytes() for path in texts.iterdir()})
    return f"s3://{bucket}/texts"


@pytest.fixture
def output(s3):
    return f"s3://{new_bucket(s3, 'models')}/tokenizer"


@pytest.fixture
def gate(endpoint):
    with contextlib.closing(Gate(endpoint)) as gate:
        yield gate


@pytest.fixture
def config(inputs, output, endpoint, gate, texts, tmp_path):
    settings = {
        "inputs": inputs,
        "output": output,
        "vocab_size": VOCAB_SIZE,
        "address": "local",
        # Each file is one split, and each split is one part.
        "split_size": max(path.stat().st_size for path in texts.iterdir()),
        "checkpoint_interval": 0,
        "input_storage_options": {
            "endpoint_url": gate.url,
            "key": "${READER_KEY}",
            "secret": "${READER_SECRET}",
            "config_kwargs": {"read_timeout": 600},
        },
        "output_storage_options": {
            "endpoint_url": endpoint,
            "key": "${WRITER_KEY}",
            "secret": "${WRITER_SECRET}",
        },
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "job.yaml"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Only it has the keys. It cannot import ray_bpe, unless a job brings the package along."""
    hiding = tmp_path_factory.mktemp("hiding")
    (hiding / "ray_bpe.py").write_text("raise ImportError('this cluster has no ray_bpe')")
    # pytest's own folders are too deep for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        (Path(folder) / "ray_bpe.py").symlink_to(hiding / "ray_bpe.py")  # where the nodes start
        cluster = RayCluster(Path(sys.executable), Path(folder), KEYS | {"PYTHONPATH": str(hiding)})
        with contextlib.closing(cluster):
            cluster.start_head()
            cluster.add_worker()
            yield cluster


@pytest.fixture
def submit(cluster, config):
    return ["submit", "--address", cluster.url, "--config", config, "--no-install"]


def new_bucket(s3, prefix):
    s3.mkdir(bucket := f"{prefix}-{secrets.token_hex(4)}")
    return bucket


@contextlib.contextmanager
def started(arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*CLI, *arguments], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def await_held(gate, process, shards):
    wait_for(lambda: len(gate.held) == shards or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()


def ray_job(verb, cluster, *arguments):
    command = [RAY, "job", verb, "--address", cluster.url, *arguments]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def job_status(cluster, job_id):
    return json.loads(fetch(f"{cluster.url}/api/jobs/{job_id}"))["status"]


def run_status(output, endpoint, *more):
    options = [f"endpoint_url={endpoint}", "key=${WRITER_KEY}", "secret=${WRITER_SECRET}"]
    flags = [f"--storage-option={option}" for option in options]
    return run_cli("status", output, *flags, *more, env=os.environ | KEYS).stdout


def download(s3, output, tmp_path):
    s3.get(f"{output}/", str(tmp_path / "result"), recursive=True)
    return tmp_path / "result"


def test_a_job_on_s3_outlives_a_node(
    cluster, submit, gate, s3, endpoint, output, texts, clean_files, tmp_path
):
    doomed = cluster.add_worker()
    elsewhere = dict.fromkeys(["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"], "http://127.0.0.1:9")
    with started(submit, env=os.environ | elsewhere, cwd=tmp_path) as process:
        # Each node has one CPU, so now both are in the middle of a split.
        await_held(gate, process, shards=2)
        (driver,) = cluster.drivers()
        assert Path(f"/proc/{driver}/cwd/ray_bpe").is_dir(), "a node has replaced the job's folder"
        assert len(s3.glob(f"{output}.checkpoint/counts/*/*.parquet")) == EARLY_FILES
        size = sum(path.stat().st_size for path in texts.iterdir())
        status = json.loads(run_status(output, endpoint, "--json"))
        assert (status["phase"], status["total"]) == ("counting", size)
        gauges = wait_for(lambda: len(found := cluster.gauges()) >= 2 and found, 60)
        assert gauges["ray_bpe_counting_bytes_target"] == size
        assert gauges["ray_bpe_counting_bytes_done"] < size

        kill_trees(*doomed)
        gate.opened.set()
        printed, log = process.communicate(timeout=300)

    assert (process.returncode, printed) == (0, ""), log
    assert "on the cluster of this Ray job" in log
    assert "A worker was lost" in log
    result = download(s3, output, tmp_path)
    assert tokenizer_files(result) == clean_files
    facts = run_record(result)
    assert (facts["workers_lost"], facts["splits_counted"]) == (1, EARLY_FILES + LATE_FILES)
    assert run_status(output, endpoint).startswith("done")
    assert {(method, path[:7]) for method, path in gate.requests} <= {
        ("GET", "/corpus"),
        ("HEAD", "/corpus"),
    }

    kept = {"log": log.encode(), "jobs": fetch(f"{cluster.url}/api/jobs/").encode()}
    kept |= s3.cat(s3.find(output.rpartition("/")[0]))
    kept |= {str(path): path.read_bytes() for path in cluster.files()}
    assert any(name.endswith("settings.yaml") for name in kept)
    for secret in [*KEYS.values(), os.environ["RAY_AUTH_TOKEN"]]:
        assert [name for name, data in kept.items() if secret.encode() in data] == []


def test_no_wait_prints_an_id_that_a_retry_finds_and_cancel_stops(cluster, submit):
    result = run_cli(*submit, "--no-wait")
    (job_id,) = result.stdout.splitlines()
    assert result.stderr == f"Submitting the job {job_id} to {cluster.url}.\n"
    again = json.loads(run_cli(*submit[:3], "train", *submit[3:], "--no-wait", "--json").stdout)
    assert again == {"job": job_id, "address": cluster.url, "attached": True}
    cancelled = json.loads(run_cli("cancel", "--address", cluster.url, job_id, "--json").stdout)
    assert (job_status(cluster, job_id), cancelled["phase"]) == ("STOPPED", "stopped")
    assert run_cli("status", "--address", cluster.url, job_id).stdout.startswith("stopped")
    assert "knows no job" in run_cli("cancel", "--address", cluster.url, "other", code=2).stderr


@pytest.fixture
def send(cluster, config, monkeypatch):
    """`ray_bpe.submit` with the config file's settings, but for its inputs and output."""
    stored = yaml.safe_load(config.read_text())
    kept = {key: stored[key] for key in stored.keys() - {"inputs", "output", "address"}}
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    return functools.partial(ray_bpe.submit, address=cluster.url, no_install=True, **kept)


CLIENT = """
import json, sys, ray_bpe
job = ray_bpe.submit("count", *sys.argv[1:2], **json.loads(sys.argv[2]))
print(job.id, flush=True)
job.result()
"""


def test_a_pipeline_counts_trains_and_tokenizes_through_a_lost_client_and_a_cancel(
    cluster, send, gate, s3, inputs, output, texts, clean_files, tmp_path
):
    counts, shards = f"{output}-counts", f"{output}-shards"
    settings = json.dumps(send.keywords | {"output": counts})
    with subprocess.Popen([sys.executable, "-c", CLIENT, inputs, settings], stdout=-1) as client:
        job_id = client.stdout.readline().decode().strip()
        wait_for(lambda: gate.held)
        client.kill()
    job = ray_bpe.Job(cluster.url, job_id)
    assert send("count", inputs, output=counts).id == job_id
    assert wait_for(job.status)["phase"] == "counting"
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.1)

    job.cancel()
    status = job.wait()
    assert (status["phase"], status["last_phase"]) == ("stopped", "counting")
    assert "SIGTERM" in status["message"] and 0 < status["done"] < status["total"]
    assert ray_bpe.status(counts, storage_options=send.keywords["output_storage_options"]) == status
    with pytest.raises(StoppedError):
        job.result()

    gate.opened.set()
    resumed = send("count", inputs, output=counts)
    assert resumed.id != job_id and resumed.result() is None
    assert "Resuming: " in resumed.logs()
    assert resumed.logs().splitlines()[-1].startswith("Bottleneck: ")
    counting = resumed.status()["phases"]["counting"]
    assert counting["requests"] and counting["storage_wait_seconds"] and counting["cpu_seconds"]

    tokenizer = send("train", counts=counts, vocab_size=VOCAB_SIZE, output=output).result()
    assert tokenizer_files(download(s3, output, tmp_path)) == clean_files
    assert tokenizer.merges == ray_bpe.load(tmp_path / "result").merges

    manifest = send("tokenize", output, inputs, layout="megatron", output=shards).result()
    local = ray_bpe.tokenize(tmp_path / "result", texts, layout="megatron", output=tmp_path / "ids")
    assert manifest.keys() == local.keys() and manifest["shards"] == local["shards"]
    s3.get(f"{shards}/", str(tmp_path / "shards"), recursive=True)
    assert read_documents(tmp_path / "shards") == read_documents(tmp_path / "ids")
    told = json.dumps([resumed.logs(), resumed.status(), manifest])
    assert [secret for secret in KEYS.values() if secret in told] == []


def test_eval_and_prune_give_what_their_functions_give(send, texts, tmp_path):
    ray_bpe.train(texts, vocab_size=400, output=(old := str(tmp_path / "old")))
    here = {"input_storage_options": {}, "output_storage_options": {}}
    pruning = send("prune", old, texts, vocab_size=300, output=tmp_path / "a", **here)
    measuring = send("eval", [old], texts, **here)
    assert measuring.wait()["phase"] == "done", measuring.logs()
    assert measuring.result() == ray_bpe.evaluate(old, texts)
    local = ray_bpe.prune(old, texts, vocab_size=300, output=tmp_path / "b")
    assert pruning.result().merges == local.merges


def test_a_job_that_fails_while_planning_says_why(send, inputs, output):
    job = send("count", f"{inputs}/*.parquet", output=output)
    with pytest.raises(InputError, match="no file matches") as failure:
        job.result()
    stored = ray_bpe.status(output, storage_options=send.keywords["output_storage_options"])
    assert stored == job.status()
    assert [stored[key] for key in ("phase", "last_phase", "retryable")] == [
        *("failed", "planning", False)
    ]
    assert stored["message"] == str(failure.value) and not failure.value.retryable


def test_a_killed_driver_is_a_failure_that_a_retry_may_cure(cluster, send, inputs, output, gate):
    job = send("count", inputs, output=output)
    wait_for(lambda: job.status()["phase"] != "pending")
    kill_trees(*cluster.drivers())
    with pytest.raises(ClusterError, match="was lost") as failure:
        job.result()
    assert failure.value.retryable and job.status()["retryable"]


def test_ctrl_c_stops_the_job_and_says_so(cluster, submit, gate):
    with started(submit) as process:
        await_held(gate, process, shards=1)
        process.send_signal(signal.SIGINT)
        _, log = process.communicate(timeout=120)
    assert process.returncode == 130, log
    assert "Traceback" not in log
    (job_id,) = re.findall(r"Stopping the job (\S+)\.", log)
    wait_for(lambda: job_status(cluster, job_id) == "STOPPED", 60)


def test_a_failing_job_gives_its_message_and_exit_code(submit):
    flags = "--input-storage-option", "key=${UNSET_KEY}", "--json", "--log-format", "json"
    result = run_cli(*submit, *flags, code=2)
    message = "a storage option needs the variable 'UNSET_KEY': set it"
    assert json.loads(result.stdout)["error"]["message"] == message
    events = list(map(json.loads, result.stderr.splitlines()))
    assert [event["message"] for event in events if event["level"] == "error"] == [message]


@pytest.mark.parametrize("token", [{"RAY_AUTH_TOKEN": "0" * 64}, {}], ids=["wrong", "missing"])
def test_a_bad_token_is_one_line(submit, token):
    others = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
    (line,) = run_cli(*submit, code=1, env=others | token).stderr.splitlines()
    assert "is missing or wrong" in line
    assert "RAY_AUTH_TOKEN" in line


def test_plain_ray_job_submit(cluster, config, gate, s3, output, clean_files, tmp_path):
    gate.opened.set()
    config.write_text(config.read_text().replace("address: local\n", ""))
    installed = json.dumps({"env_vars": {"PYTHONPATH": str(ROOT)}})
    command = ["env", "-C", "/", "ray-bpe", "train", "--config", config]
    ray_job("submit", cluster, "--runtime-env-json", installed, "--", *command)
    result = download(s3, output, tmp_path)
    assert tokenizer_files(result) == clean_files
    assert run_record(result)["engine"] == "ray"
