"""Each failure is charged to its cause: a piece of work, a node, or nothing at all."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

MAX_FAILURES = 6  # of the same work
_FAILURES_OF_A_BAD_NODE = 3


class Failure(NamedTuple):
    worker: Hashable = None
    node: str = ""
    last_alive: float = math.inf  # when the worker was last heard from
    noticed: float = 0.0


class Failures:
    def __init__(self) -> None:
        self._failures: defaultdict[Hashable, list[Failure]] = defaultdict(list)

    def charge(self, work: Hashable, failure: Failure) -> int:
        """Return how often the work has failed.

        A worker that has not been heard from since the work's last failure may have died in that
        same event, before it was given the work. So a lost node counts once.
        """
        failures = self._failures[work]
        if not failures or failure.last_alive > failures[-1].noticed:
            failures.append(failure)
        return len(failures)

    def suspect_node(self, work: Hashable) -> str | None:
        """The node on which the work keeps failing, if it has failed on no other."""
        failures = self._failures[work]
        is_bad = len(failures) >= _FAILURES_OF_A_BAD_NODE and len({f.node for f in failures}) == 1
        return failures[0].node if is_bad else None

    def suits(
        self, work: Hashable, worker: tuple[Hashable, str], others: Iterable[tuple[Hashable, str]]
    ) -> bool:
        """Work that failed waits for another node, or else another worker, if there is one.

        Workers are given with their nodes.
        """
        if not (failures := self._failures.get(work)):
            return True

        def record(candidate: tuple[Hashable, str]) -> tuple[int, int]:
            on_its_node = sum(failure.node == candidate[1] for failure in failures)
            return on_its_node, sum(failure.worker == candidate[0] for failure in failures)

        return record(worker) <= min(map(record, others), default=record(worker))
