"""Which nodes a Ray cluster has, and which of them are about to go or have gone without a word.

Ray takes a minute to notice a silent node. We connect to each node's raylet every second. Its
kernel answers that however busy the node is, so silence means the machine or the network.
"""

import contextlib
import selectors
import socket
import threading
import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import ray
from ray._private.state import state as cluster_state

from ray_bpe.runtime.base import Departures

Address = tuple[str, int]

PROBE_SECONDS = 1.0
SILENT_PROBES = 4  # in a row
# When no node answers, the fault is probably our own link's, and there is nobody to turn to.
_SILENT_PROBES_OF_ALL = 45
_TRIES_OF_A_SUSPECT = 4  # at once, so that a lossy link does not pass for silence


class Node(NamedTuple):
    address: Address
    resources: dict[str, float]


class Prober:
    """It counts probes, not seconds, so a process that is held up accuses nobody."""

    def __init__(self) -> None:
        self.misses: Counter[Address] = Counter()

    def probe(self, addresses: Collection[Address]) -> None:
        """Take up to `PROBE_SECONDS`, and count a miss for each address that does not answer."""
        unanswered, deadline = set(addresses), time.monotonic() + PROBE_SECONDS
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
            for address in addresses:
                for _ in range(_TRIES_OF_A_SUSPECT if self.misses[address] else 1):
                    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
                    probe = stack.enter_context(socket.socket(family))
                    probe.setblocking(False)
                    with contextlib.suppress(OSError):
                        probe.connect_ex(address)
                    selector.register(probe, selectors.EVENT_WRITE, (probe, address))
            while unanswered and (events := selector.select(deadline - time.monotonic())):
                for key, _ in events:
                    probe, address = key.data
                    selector.unregister(probe)
                    with contextlib.suppress(OSError):
                        probe.getpeername()
                        unanswered.discard(address)
        self.misses = Counter({address: self.misses[address] + 1 for address in unanswered})


class NodeWatch:
    """A thread keeps it up to date, so the driver never waits for the network."""

    def __init__(self) -> None:
        self.here: str = ray.get_runtime_context().get_node_id()
        self.nodes, self.departures = living_nodes(), Departures()
        self._prober, self._closed = Prober(), threading.Event()
        self._listing = threading.Lock()  # held while the thread uses Ray
        threading.Thread(target=self._watch, name="ray_bpe", daemon=True).start()

    def address_of(self, node: str) -> Address | None:
        if node not in self.nodes:
            self.nodes = living_nodes()
        return self.nodes[node].address if node in self.nodes else None

    def close(self) -> None:
        self._closed.set()
        self._listing.acquire(timeout=PROBE_SECONDS)

    def _watch(self) -> None:
        began = time.monotonic()
        while not self._closed.wait(max(began + PROBE_SECONDS - time.monotonic(), 0)):
            began = time.monotonic()
            with contextlib.suppress(Exception):  # a head that is gone fails the calls themselves
                self._look()

    def _look(self) -> None:
        with self._listing:
            self.nodes, draining = living_nodes(), frozenset(cluster_state.get_draining_nodes())
        others = {node: at for node, (at, _) in self.nodes.items() if node != self.here}
        self._prober.probe({*others.values()})
        misses = self._prober.misses
        are_all_silent = len(others) > 1 and all(misses[at] for at in others.values())
        most = _SILENT_PROBES_OF_ALL if are_all_silent else SILENT_PROBES
        silent = frozenset(node for node, at in others.items() if misses[at] >= most)
        self.departures = Departures(silent, draining)


def living_nodes() -> dict[str, Node]:
    return {
        node["NodeID"]: Node(
            (node["NodeManagerAddress"], node["NodeManagerPort"]), node["Resources"]
        )
        for node in ray.nodes()
        if node["Alive"]
    }
