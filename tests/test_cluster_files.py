"""The files in cluster/ are validated here, and never run."""

import json
import os
import re
import shutil
import subprocess
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml

from ray_bpe.settings.config import make_config

from helpers import ROOT

CLUSTER = ROOT / "cluster"


def load(path):
    return yaml.safe_load(path.read_text("utf-8"))


def closed(schema):
    """Kubernetes' schemas accept unknown fields, and so any misspelling."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    for inner in [*schema.get("properties", {}).values(), schema.get("items")]:
        if inner:
            closed(inner)
    return schema


def test_rayjob_fits_kuberays_schema():
    path = os.environ.get("RAY_BPE_RAYJOB_SCHEMA")
    if not path:
        pytest.skip("set RAY_BPE_RAYJOB_SCHEMA to the path of KubeRay's ray.io_rayjobs.yaml")
    job, definition = load(CLUSTER / "rayjob.yaml"), load(Path(path))["spec"]
    versions = {f"{definition['group']}/{v['name']}": v for v in definition["versions"]}
    schema = closed(versions[job["apiVersion"]]["schema"]["openAPIV3Schema"])
    assert job["kind"] == definition["names"]["kind"]
    jsonschema.Draft4Validator(schema).validate(job)

    pod = job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]
    pod["nodeSelectors"] = pod.pop("nodeSelector")
    assert not jsonschema.Draft4Validator(schema).is_valid(job)


def test_launcher_file_fits_rays_schema():
    schema = json.loads((resources.files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(load(CLUSTER / "launcher-aws.yaml"), schema)


@pytest.mark.parametrize(
    ("linter", "name"), [("shellcheck", "slurm.sbatch"), ("hadolint", "Dockerfile")]
)
def test_linter_is_content(linter, name):
    if not shutil.which(linter):
        pytest.skip(f"{linter} is not installed")
    result = subprocess.run([linter, CLUSTER / name], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout


def test_files_agree_on_rays_version():
    version = load(CLUSTER / "rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"ARG RAY_VERSION={version}\n" in (CLUSTER / "Dockerfile").read_text()
    assert f":{version}-" in load(CLUSTER / "launcher-aws.yaml")["docker"]["image"]


def test_image_copies_only_what_the_checkout_has():
    copies = re.findall(r"(?m)^COPY --\S+ (.*) \S+$", (CLUSTER / "Dockerfile").read_text())
    names = " ".join(copies).split()
    assert "pyproject.toml" in names
    assert [name for name in names if not (ROOT / name).exists()] == []


def test_rayjob_can_hold_the_workers_of_its_example():
    config = make_config(ROOT / "configs/s3-parquet-1tb.yaml")
    (group,) = load(CLUSTER / "rayjob.yaml")["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    # Ray keeps up to 30% of a node's memory for its object store.
    memory = 0.7 * int(limits["memory"].removesuffix("Gi")) * 2**30
    workers_a_pod = min(int(limits["cpu"]), memory // config.worker_memory)
    assert workers_a_pod * group["maxReplicas"] >= config.max_workers


def test_rayjob_fits_its_nodes_and_outlives_its_head():
    spec = load(CLUSTER / "rayjob.yaml")["spec"]
    assert spec["submissionMode"] == "SidecarMode" and spec["backoffLimit"] > 0
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    resources = group["template"]["spec"]["containers"][0]["resources"]
    assert int(resources["requests"]["cpu"]) < int(resources["limits"]["cpu"]) == 16


def test_the_aws_head_may_pass_the_workers_role():
    types = load(CLUSTER / "launcher-aws.yaml")["available_node_types"]
    head, worker = (types[n]["node_config"]["IamInstanceProfile"]["Name"] for n in ("head", "spot"))
    (statement,) = json.loads((CLUSTER / "aws-head-policy.json").read_text())["Statement"]
    assert (statement["Effect"], statement["Action"]) == ("Allow", "iam:PassRole")
    assert statement["Resource"].endswith(f":role/{worker}")
    assert f"put-role-policy --role-name {head} " in (CLUSTER / "launcher-aws.yaml").read_text()


def test_slurm_raises_the_limit_on_open_files_before_ray_starts():
    script = (CLUSTER / "slurm.sbatch").read_text()
    assert script.index("\nulimit -n ") < script.index("ray start")
