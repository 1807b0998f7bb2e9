"""A command that runs on the wrong machine, or names the wrong machine's files, says so."""

import json
import socket
import subprocess
import sys

import pytest

import ray_bpe
from ray_bpe.errors import ClusterError, ConfigError
from ray_bpe.jobs.job_package import check_portable
from ray_bpe.settings.config import make_config
from ray_bpe.storage.credentials import literal_secrets

AS_ON_WINDOWS = """
import mmap, os, platform
del os.sysconf, os.getuid, os.pread, os.pwrite, os.preadv, mmap.MAP_PRIVATE
platform.system = lambda: "Windows"
import ray_bpe.__main__
"""


@pytest.mark.parametrize("command", ["train a.txt --vocab-size 300 -o out", "encode out a.txt"])
def test_windows_gets_one_line(command, tmp_path):
    arguments = [sys.executable, "-c", AS_ON_WINDOWS, *command.split()]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "run it in WSL" in line


def test_a_machine_that_is_no_node_is_pointed_to_submit(monkeypatch):
    from ray_bpe.runtime import connection

    monkeypatch.setattr(connection, "_NODE_STARTING_SECONDS", 0)
    monkeypatch.setattr(connection.ray, "is_initialized", lambda: False)
    monkeypatch.setattr(connection, "_runs_ray", lambda: False)  # other tests run nodes
    with socket.create_server(("127.0.0.1", 0)) as head:
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{head.getsockname()[1]}")
        for given in address, "auto":
            remedy = r"ray-bpe submit --address http://127\.0\.0\.1:8265"
            with pytest.raises(ClusterError, match=remedy), connection.connected(given):
                pass


@pytest.fixture
def in_a_job(monkeypatch):
    settings = {"metadata": {"job_submission_id": "ray-bpe-1"}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(settings))


@pytest.mark.parametrize("key", ["inputs", "counts", "from_tokenizer", "chat_template"])
def test_a_job_says_that_it_looked_on_the_head(key, in_a_job, corpus, tmp_path, caplog):
    missing = f"{tmp_path}/mine{'/*.txt' * (key == 'inputs')}"
    settings = {"inputs": str(corpus), "output": str(tmp_path / "out"), key: missing}
    with pytest.raises(ray_bpe.RayBpeError, match=r"mine.*the job looked on the cluster's head"):
        ray_bpe.train(vocab_size=300, **settings)
    caplog.set_level("INFO")
    check_portable(make_config(vocab_size=300, **settings))
    assert "on the cluster, and not on this machine" in caplog.text


def test_a_job_writes_no_result_that_ray_would_delete(in_a_job, corpus, tmp_path, monkeypatch):
    (folder := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(folder)
    with pytest.raises(ConfigError, match="which Ray deletes"):
        ray_bpe.train(corpus, vocab_size=300, output="out")


def test_secrets_of_other_names_and_types_are_not_submitted():
    secrets = {"passphrase": "a", "pwd": "b", "password": 123456, "cookies": {"session": "c"}}
    others = {"passive": True, "max_keys": 1000, "port": 21}
    assert literal_secrets(secrets | others) == ["passphrase", "pwd", "password", "session"]
