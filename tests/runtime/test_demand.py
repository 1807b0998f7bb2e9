"""How many workers a job asks for. `tests/network/test_autoscaler.py` has Ray's autoscaler obey."""

import contextlib

import pytest

from ray_bpe.runtime.pool import Demand, Pool
from ray_bpe.runtime.threads import ThreadEngine
from ray_bpe.settings.running import RunOptions


@pytest.mark.parametrize(
    ("demand", "options", "wanted"),
    [
        (Demand(100, 10**9), {}, 4),  # what the cluster has
        (Demand(3, 10**9), {}, 3),
        (Demand(400, 10**11), {}, 50),
        (Demand(10, 10**11), {}, 10),  # large files that cannot be divided
        (Demand(400, 10**11), {"max_workers": 20}, 20),
        (Demand(400, 10**11), {"workers": 2}, 2),
    ],
)
def test_it_asks_for_what_the_corpus_can_use(demand, options, wanted, monkeypatch):
    monkeypatch.setattr(ThreadEngine, "slots", lambda *_: 4)
    with contextlib.closing(ThreadEngine()) as engine:
        engine.most_at_once = 1000  # as on a cluster that can grow
        assert len(Pool(engine, object, RunOptions(**options), demand).free()) == wanted
