"""Seeded faults. Each job ends in a local run's bytes, or in an error that names a true cause.

    RAY_BPE_NETWORK_CASES=45 RAY_BPE_NETWORK_FIRST_SEED=0 pytest tests/network/test_seeded.py

A seed fixes the job, the faults and the requests at which they strike, but not who does what work.
"""

import os
import random
import re
import threading
import time

import pytest

from network.jobs import MERGING, PUBLISHING, READING, SAVING

FIRST = int(os.environ.get("RAY_BPE_NETWORK_FIRST_SEED", 0))
CASES = int(os.environ.get("RAY_BPE_NETWORK_CASES", 0))
pytestmark = pytest.mark.skipif(not CASES, reason="set RAY_BPE_NETWORK_CASES to a number")

# The requests of each phase, and the most of them that pass before a fault.
PHASES = {
    "planning": ("/test", 20),
    "reading": (READING, 8),
    "saving": (SAVING, 2),
    "merging": (f'{MERGING}|"phase": "merging"', 1),
    "publishing": (PUBLISHING, 2),
}
# A job, whether it has a checkpoint, and its phases after planning, as often as they are struck.
JOBS = [
    ("train", True, "reading reading saving merging merging merging publishing"),
    ("train", False, "reading reading merging merging publishing"),
    ("count", True, "reading reading saving saving publishing"),
    ("tokenize", True, "reading reading saving saving publishing"),
    ("train", True, "reading saving saving merging merging merging publishing"),
    ("eval", True, "reading reading reading reading"),
    ("prune", True, "reading reading reading publishing"),
    ("prune", False, "reading reading reading publishing"),
]
# How long a fault lasts. The longest is past Ray's patience with a node, and a request's retries.
SECONDS = [1, 4, 4, 10, 10, 30] * 3 + [120]
S3_IS_NAMED = r"s3://test/.*([Tt]ime|[Cc]onnect|answer)"


class Faults:
    """Each takes a node, and returns a pattern for the errors that it could truly cause."""

    def __init__(self, network, rng):
        self._network, self._rng, self._healing = network, rng, threading.Timer(0, None)
        self.nodes = network.nodes  # but none that is drained

    def unplug(self, node):
        self._network.unplug(node)
        self._replace(node)
        return rf"{node}\b"

    def drain(self, node):
        self._network.heal()  # or the notice might not arrive
        self._network.drain(node)
        self._replace(node)
        return "drain"

    def cut_two_nodes(self, node):
        other = self._rng.choice([each for each in self.nodes if each is not node])
        self._network.cut(node, other)
        return rf"{node}\b.*{other}\b|{other}\b.*{node}\b"

    def cut_node_from_head(self, node):
        self._network.cut(node, self._network.head)
        return rf"{node}\b"

    def cut_node_from_s3(self, node):
        self._network.cut(node, self._network.s3_host)
        return S3_IS_NAMED

    def cut_head_from_s3(self, _):
        return self.cut_node_from_s3(self._network.head)

    def lose_packets(self, _):
        self._network.lose_packets(self._rng.choice([1, 3, 10, 25]))
        return S3_IS_NAMED

    def leave_unanswered(self, _):
        self._network.s3.leave_unanswered(self._rng.choice([" GET ", " PUT ", " (PUT|POST) "]))
        return S3_IS_NAMED

    # Once the workers are done, only these can do harm.
    OF_THE_HEAD = (cut_head_from_s3, lose_packets, leave_unanswered)
    ALL = (*OF_THE_HEAD, unplug, unplug, drain, cut_two_nodes, cut_node_from_head, cut_node_from_s3)

    def heal_in(self, seconds):
        """Faults that overlap end together."""
        self._healing.cancel()
        self._healing = threading.Timer(seconds, self._network.heal)
        self._healing.start()
        return self._healing

    def _replace(self, node):
        self.nodes[self.nodes.index(node)] = self._network.add_node()


@pytest.mark.parametrize("seed", range(FIRST, FIRST + max(CASES, 1)))
def test_seeded_faults(seed, network, jobs, record_property):
    rng, (name, has_checkpoint, phases) = random.Random(seed), JOBS[seed % len(JOBS)]
    phases, order = ["planning", *phases.split()], list(PHASES)
    moments = sorted(rng.sample(phases, min(rng.randint(4, 7), len(phases))), key=order.index)
    # The status shows when merging begins, even with no checkpoint.
    flags = [] if has_checkpoint else ["--no-checkpoint", "--status", f"s3://test/status{seed}"]
    if name in ("train", "count"):
        flags += ["--checkpoint-interval", rng.choice([0.5, 120])]
    run, faults, causes = jobs.start(name, *flags), Faults(network, rng), []
    try:
        for phase in moments:
            network.s3.delay(READING, 0.15)
            # If the phase has passed, the fault strikes in a later one.
            requests = "|".join(PHASES[later][0] for later in order[order.index(phase) :])
            sender = run.reach(requests, skip=rng.randint(0, PHASES[phase][1]))
            is_publishing = re.search(PUBLISHING, network.s3.stopped_at(0) or "")
            if pause := rng.choice([0, 0, 0.03, 0.1, 0.3]):  # to strike between requests too
                run.go_on()
                time.sleep(pause)
            if not run.program.is_running:
                break
            fault = rng.choice(Faults.OF_THE_HEAD if is_publishing else Faults.ALL)
            node = rng.choice(faults.nodes)
            causes.append(fault(faults, sender if sender in faults.nodes else node))
            if fault is not Faults.leave_unanswered:  # which counts only if such a request comes
                record_property("network", f"faults: {fault.__name__.replace('_', ' ')}")
            faults.heal_in(rng.choice(SECONDS))
        code = run.finish()
    finally:
        faults.heal_in(0).join()
        for _ in filter(lambda request: request.startswith("unanswered"), network.s3.requests()):
            record_property("network", "faults: leave unanswered")
    if code:
        error = run.program.log.splitlines()[-1]
        assert error.startswith("Error: ") and "Traceback" not in run.program.log
        assert causes and re.search("|".join(causes), error) and "memory" not in error
        jobs.start_again()
    jobs.check()
    ending = "a true cause, and the same bytes on a rerun" if code else "the same bytes"
    record_property("network", f"jobs: {ending}")


@pytest.mark.parametrize("fault", ["cut", "bar_workers"])
def test_a_grid_of_shards_goes_on_without_one_of_two_nodes_that_are_apart(fault, network, jobs):
    run = jobs.start("train", cpus=3)
    assert run.reach(MERGING)
    getattr(network, fault)(*network.nodes[:2])
    jobs.check()
    assert "cannot reach each other" in run.program.log
