"""Across a network that fails, each job gives the bytes of a local run."""

import subprocess
import sys

import psutil

from helpers import ROOT, wait_until
from network.hosts import sent_by
from network.jobs import FILES, MERGING, READING, SAVING


def has_workers(node):
    return any("ray::ShardActor" in command for command in node.processes())


def test_nodes_are_unplugged_while_counting_and_while_merging(network, jobs):
    run = jobs.start_all_reading("train")
    network.s3.heal()
    network.unplug(run.reach(READING, skip=9))  # with counts that it has not saved
    network.add_node()
    assert run.reach(MERGING)
    network.unplug(network.nodes[0])
    jobs.check()
    assert jobs.record()["workers_lost"] >= 2


def test_the_head_loses_s3_for_a_while_and_two_nodes_lose_each_other(network, jobs):
    run = jobs.start_all_reading("train")
    network.cut(network.head, network.s3_host)
    # Counting outlasts the time between two writes of the status, and must not wait for them.
    network.s3.delay(READING, 0.6)
    assert run.reach(f"{READING}{FILES - 1}", seconds=45)
    network.heal()
    network.cut(*network.nodes[:2])
    jobs.check()


def test_a_node_is_drained_and_another_loses_s3_for_good_as_it_saves(network, jobs):
    run = jobs.start_all_reading("train")
    drained, *others = network.nodes
    assert has_workers(drained)
    network.drain(drained)
    while has_workers(drained):
        assert run.reach(READING), "the job never left the node"
    network.s3.heal()
    network.cut(run.reach(sent_by(others, SAVING)), network.s3_host)
    jobs.check()


def test_a_node_is_unplugged_as_it_uploads_a_token_shard(network, jobs):
    run = jobs.start("tokenize")
    network.unplug(run.reach(f"{SAVING}.*partNumber", skip=2))
    jobs.check()


def test_a_node_is_cut_from_the_head_while_evaluating(network, jobs):
    run = jobs.start("eval")
    network.cut(run.reach(READING, skip=5), network.head)
    jobs.check()


def test_hosts_share_no_disk_and_faults_are_silent(network):
    one, other = network.add_host(), network.add_host()
    one.run("touch", "/tmp/mine", "/dev/shm/mine")
    assert not other.path("/tmp/mine").exists() and not other.path("/dev/shm/mine").exists()
    for folder in (ROOT, sys.prefix, "/var/tmp"):
        one.run("test", "-d", folder, "-a", "!", "-w", folder)
    assert "default" not in one.run("ip", "route")

    def answer():
        """The other listens on no port, so a refusal shows that packets pass."""
        call = f"import socket; socket.create_connection(('{other}', 80), 0.5)"
        (program := one.start(sys.executable, "-Sc", call)).wait(30)
        return program.log.splitlines()[-1].partition(":")[0]

    for fault in (lambda: network.cut(one, other), lambda: network.lose_packets(100)):
        fault()
        assert answer() == "TimeoutError"
        network.heal()
        assert answer() == "ConnectionRefusedError"
    network.unplug(other)
    assert answer() == "TimeoutError"


def test_a_host_ends_when_its_owner_is_killed():
    code = """
from network.namespaces import Host
host = Host("host", "", {})
host.start("setsid", "--fork", "sleep", 600)
while "sleep 600" not in host.processes(): pass
print(flush=True)
input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", code], cwd=ROOT / "tests", **pipes) as owner:
        owner.stdout.readline()
        started = owner.children(recursive=True)
        assert "sleep" in [process.name() for process in started]
        owner.kill()
    wait_until(lambda: not any(process.is_running() for process in started))
