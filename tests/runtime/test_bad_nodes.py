"""A node that cannot start workers, or keeps killing them, costs retries and not the run."""

import json
import os
import subprocess
import sys
from unittest import mock

from helpers import ROOT, SMALL_NODE, running_cluster, tokenizer_files

# Functions of the main program travel to the workers by value, so its patches apply there.
DRIVER = """
import json, os, sys
import ray_bpe
from ray_bpe.bpe.shard_server import ShardServer

def load(self, *args, original=ShardServer.load):
    if os.environ.get("IS_BAD_NODE"):
        os._exit(1)
    original(self, *args)

ShardServer.load = load
ray_bpe.train(**json.loads(sys.argv[1]))
"""


def train_beside_a_bad_node(environment, corpus, output):
    with running_cluster(num_cpus=1) as cluster:
        with mock.patch.dict(os.environ, environment):
            cluster.add_node(num_cpus=1, wait=False, **SMALL_NODE)
        settings = {"inputs": str(corpus), "output": str(output), "vocab_size": 500, "workers": 2}
        settings["merge_workers"] = 2
        command = [
            sys.executable,
            "-c",
            DRIVER,
            json.dumps(settings | {"address": cluster.address}),
        ]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd="/")
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_a_node_that_cannot_start_workers(corpus, clean_files, tmp_path):
    (tmp_path / "ray_bpe.py").write_text("raise ImportError('the installation failed here')")
    broken = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'tests'}"}
    log = train_beside_a_bad_node(broken, corpus, tmp_path / "out")
    assert "A worker failed to start" in log
    assert tokenizer_files(tmp_path / "out") == clean_files


def test_a_node_whose_workers_keep_dying(corpus, clean_files, tmp_path):
    log = train_beside_a_bad_node({"IS_BAD_NODE": "1"}, corpus, tmp_path / "out")
    assert "fails on one node alone" in log
    assert tokenizer_files(tmp_path / "out") == clean_files


def test_rays_failure_to_set_up_an_environment_is_a_loss_like_any_other():
    from ray import exceptions

    from ray_bpe.runtime.base import WorkerLostError
    from ray_bpe.runtime.peers import translate

    assert type(translate(exceptions.RuntimeEnvSetupError("pip failed"))) is WorkerLostError
