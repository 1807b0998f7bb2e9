import itertools

import pytest

from ray_bpe.bpe import coordinator_server
from ray_bpe.runtime.base import WorkerLostError
from ray_bpe.runtime.threads import ThreadEngine


@pytest.fixture
def sabotage(monkeypatch):
    """Strike at some calls to the shards, by their numbers from 0.

    A fault is "worker" or "coordinator", to kill the latest of those, or "run", to end it all.
    """
    ask, latest = coordinator_server.ask, {}
    for kind in ("worker", "coordinator"):
        start = getattr(ThreadEngine, f"start_{kind}")

        def starting(*args, kind=kind, start=start):
            latest[kind] = start(*args)
            return latest[kind]

        monkeypatch.setattr(ThreadEngine, f"start_{kind}", starting)

    def sabotage(faults, when=lambda server: True):
        calls = itertools.count()

        def asking(server, *args):
            fault = when(server) and faults.get(next(calls))
            if fault == "run":
                raise ZeroDivisionError
            if fault:
                latest[fault].kill(WorkerLostError("it was killed"))
            return ask(server, *args)

        monkeypatch.setattr(coordinator_server, "ask", asking)

    return sabotage
