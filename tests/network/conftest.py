import os
from collections import Counter

import pytest

from network import namespaces
from network.hosts import private_network
from network.jobs import Jobs


@pytest.fixture(scope="session", autouse=True)
def hosts_can_be_made():
    if reason := namespaces.missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="module")
def network():
    with private_network() as network:
        yield network


@pytest.fixture(scope="module")
def jobs(network, real_documents, tmp_path_factory):
    return Jobs(network, real_documents, tmp_path_factory.mktemp("local"))


def pytest_terminal_summary(terminalreporter):
    """The tally of the seeded cases."""
    passed, failed = (terminalreporter.stats.get(key, []) for key in ("passed", "failed"))
    notes = [note for report in passed + failed for note in report.user_properties]
    if tally := Counter(text for key, text in notes if key == "network"):
        faults = sum(count for text, count in tally.items() if text.startswith("faults"))
        tally["jobs: failed"] = sum("test_seeded_faults" in report.nodeid for report in failed)
        terminalreporter.section(f"{faults} network faults")
        for text, count in sorted(tally.items()):
            terminalreporter.line(f"{count:5} {text}")
