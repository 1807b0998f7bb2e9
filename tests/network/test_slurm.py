"""cluster/slurm.sbatch under a real Slurm, with a controller and three nodes on hosts of their own.

apt-get install --no-install-recommends slurmctld slurmd slurm-client munge
RAY_BPE_SLURM=1 pytest tests/network/test_slurm.py
"""

import os
import shutil

import pytest

from helpers import ROOT, tokenizer_files, wait_until
from network.hosts import Run, private_network
from network.jobs import READING

pytestmark = pytest.mark.skipif(not os.environ.get("RAY_BPE_SLURM"), reason="set RAY_BPE_SLURM=1")

CONFIGURATION = """
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
StateSaveLocation=/tmp/slurm
SlurmdSpoolDir=/tmp/slurm
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName={nodes} CPUs=1 RealMemory=2000
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(tmp_path):
    """Gives the network, the host to submit from, and the nodes. All of them share `tmp_path`."""
    assert shutil.which("slurmctld"), "Slurm is not installed"
    with private_network(shared=tmp_path) as network:
        controller, *nodes = hosts = [network.add_host() for _ in range(4)]
        names = ",".join(node.name for node in nodes)
        text, key = CONFIGURATION.format(controller=controller.name, nodes=names), os.urandom(64)
        for host in hosts:
            host.run("mount", "-t", "tmpfs", "none", "/etc/slurm")
            host.path("/etc/slurm/slurm.conf").write_text(text)
            host.run("mkdir", "-m", "755", "/run/munge", "/tmp/slurm")
            host.path("/run/munge/key").touch(0o600)
            host.path("/run/munge/key").write_bytes(key)
            files = [f"--{kind}-file=/run/munge/{kind}" for kind in ("key", "log", "pid", "seed")]
            host.run("munged", "--force", *files)
            host.start("slurmctld" if host is controller else "slurmd", "-D")
        wait_until(lambda: controller.run("sinfo", "-h", "-o", "%D %T") == "3 idle\n")
        yield network, controller, nodes


def test_the_script_uses_all_nodes_outlives_one_and_leaves_nothing(
    slurm, corpus, clean_files, tmp_path
):
    network, controller, nodes = slurm
    network.s3.put("corpus/corpus.txt", corpus.read_bytes())
    network.s3.delay(READING, 1)  # which leaves work for the nodes that join late
    log, output = tmp_path / "slurm.log", tmp_path / "out"
    job = controller.start(
        *("sbatch", "--wait", "--nodes=3", f"--output={log}", ROOT / "cluster/slurm.sbatch"),
        *("s3://test/corpus", "--vocab-size", 500, "--split-size", "10kB", "-o", output),
    )
    run = Run(network, job)
    try:
        run.reach_each(nodes, READING)
        network.unplug(nodes.pop())
        network.heal()
        assert run.finish() == 0
    finally:
        print(log.read_text() if log.exists() else "The job did not start.")
    assert tokenizer_files(output) == clean_files
    wait_until(lambda: not any("raylet" in line for node in nodes for line in node.processes()))
