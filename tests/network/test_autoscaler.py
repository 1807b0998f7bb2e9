"""Ray's own autoscaler, with a provider whose new nodes are processes on the head's host.

RAY_BPE_AUTOSCALER=1 pytest tests/network/test_autoscaler.py
"""

import json
import os
import sys

import pytest

from helpers import wait_until
from network.hosts import Run
from network.jobs import MERGING, READING

pytestmark = pytest.mark.skipif(
    not os.environ.get("RAY_BPE_AUTOSCALER"), reason="set RAY_BPE_AUTOSCALER=1"
)

MAX_WORKERS = 3
STORE_BYTES = 100 << 20
HEAD_ID = "f" * 51 + "00000"  # the provider takes the head to have this
CONFIGURATION = {
    "cluster_name": "test",
    "provider": {
        "type": "fake_multinode",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {
            "resources": {"CPU": 1, "object_store_memory": STORE_BYTES},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 2 * MAX_WORKERS,
        },
    },
    "max_workers": 2 * MAX_WORKERS,
    "upscaling_speed": 1.0,
    "idle_timeout_minutes": 0.1,
    "auth": {},
    "docker": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "initialization_commands": [],
    "setup_commands": [],
    "head_setup_commands": [],
    "worker_setup_commands": [],
    "head_start_ray_commands": [],
    "worker_start_ray_commands": [],
}
# The corpus is then worth more workers than the cap allows.
DRIVER = """
from ray_bpe.cli import main
from ray_bpe.runtime import pool
pool.BYTES_A_NEW_WORKER = 100_000
main()
"""


def test_a_cluster_grows_from_nothing_for_counting_and_shrinks_for_merging(
    network, corpus, clean_files
):
    head = network.add_host()
    head.path("/tmp/cluster.yaml").write_text(json.dumps(CONFIGURATION))
    start = head.start(
        *("ray", "start", "--head", "--num-cpus=0", "--include-dashboard=false"),
        f"--node-ip-address={head}",
        f"--object-store-memory={STORE_BYTES}",
        "--autoscaling-config=/tmp/cluster.yaml",
        "--block",
        RAY_FAKE_CLUSTER="1",
        RAY_CLOUD_INSTANCE_ID=HEAD_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_ID,
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        PYTHONUNBUFFERED="1",
    )

    def running(name):
        return sum(name in line.partition(" ")[0] for line in head.processes())

    def nodes():
        return running("/raylet") - 1

    wait_until(lambda: "Ray runtime started" in start.output or not start.is_running)
    assert nodes() == 0
    network.s3.put("corpus/corpus.txt", corpus.read_bytes())
    network.s3.delay(READING, 2)  # so that counting lasts until the nodes have come
    job = head.start(
        *(sys.executable, "-c", DRIVER, "train", "s3://test/corpus", "-o", "s3://test/out"),
        *("--vocab-size", 500, "--split-size", "10kB", "--hot-pair-window-size", 4),
        *("--address", f"{head}:6379", "--max-workers", MAX_WORKERS),
    )
    wait_until(lambda: running("ray::ShardActor") == MAX_WORKERS or not job.is_running)
    network.s3.heal()
    assert nodes() == MAX_WORKERS

    run = Run(network, job)
    assert run.reach(MERGING)
    wait_until(lambda: running("ray::ShardActor") < MAX_WORKERS - 1)
    assert running("ray::ShardActor") == 1
    wait_until(lambda: nodes() <= 1)  # while S3 keeps the job from ending
    assert run.finish() == 0
    files = network.s3.get("out/")
    assert {name: files[name] for name in files if name != "run.json"} == clean_files
