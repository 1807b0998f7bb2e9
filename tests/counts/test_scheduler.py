"""The scheduler, with workers that count nothing, and the coverage of parts."""

import contextlib
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from ray_bpe.corpus.files import File
from ray_bpe.corpus.splits import Segment, Split
from ray_bpe.counts.counting import Scheduler
from ray_bpe.counts.parts import Coverage, Covered
from ray_bpe.counts.worker import CountWorker, Saved
from ray_bpe.errors import PassingStorageError
from ray_bpe.runtime import pool, tasks
from ray_bpe.runtime.threads import ThreadEngine
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.settings.running import RunOptions
from ray_bpe.storage.location import Location


class UnluckyWorker:
    """It keeps to a `CountWorker`'s protocol, but is often slow, throttled or out of memory."""

    def __init__(self, rng):
        self.rng, self.tentative, self.splits = rng, None, []

    def count(self, target, number, split, accepted):
        self._settle(accepted)
        self.tentative = number
        return []

    def flush(self, accepted):
        self._settle(accepted)
        splits, self.splits = tuple(self.splits), []
        return [Saved(0, splits, SimpleNamespace(name=self.rng.random(), splits=splits))]

    def _settle(self, accepted):
        self.splits += [accepted] if accepted is not None and accepted == self.tentative else []
        self.tentative, luck = None, self.rng.random()
        if luck < 0.1:
            raise MemoryError if luck < 0.04 else PassingStorageError("slow down")
        time.sleep(0.03 if luck > 0.95 else 0)


@pytest.mark.parametrize("folder", [None, "stored"])
def test_every_split_ends_in_exactly_one_part_whatever_happens(folder, rng, monkeypatch, caplog):
    for name in ("count", "flush"):
        monkeypatch.setattr(CountWorker, name, getattr(UnluckyWorker, name))
    monkeypatch.setattr(pool, "REST_SECONDS", 0)
    monkeypatch.setattr(pool, "MAX_FAILURES", 1000)
    monkeypatch.setattr(pool, "_POLL_SECONDS", 0.002)
    monkeypatch.setattr(tasks, "PATIENCE_SECONDS", 0.005)
    caplog.set_level("INFO", "ray_bpe")
    file = File(Location.of("/a"), 99, "", "text", None)
    for _ in range(60):
        corpus, count = SimpleNamespace(folder=folder, parts={}), rng.randint(1, 12)
        with contextlib.closing(ThreadEngine()) as engine:
            workers = pool.Pool(
                engine, lambda: UnluckyWorker(rng), RunOptions(workers=4), pool.Demand(4)
            )
            scheduler = Scheduler([corpus], workers, rng.choice([0, 0.001, 100]))
            scheduler.add(
                0, [Split((Segment(file, i, i + 1),), ReadOptions()) for i in range(count)]
            )
            scheduler.run()
        assert scheduler.is_complete
        assert sorted(n for part in corpus.parts.values() for n in part.splits) == [*range(count)]
    assert all(event in caplog.text for event in ("was lost", "Storage failed", "repeats"))


def test_claimed_parts_and_gaps_cover_each_listed_byte_once(rng):
    def some_segment(file):
        start = rng.randrange(file.size)
        return Segment(file, start, rng.randint(start + 1, min(start + 9, file.size)))

    def bytes_of(segments):
        return Counter((s.file, byte) for s in segments for byte in range(s.start, s.end))

    files = [
        File(Location.of(f"/{name}"), 30, stamp, "text", None) for name in "ab" for stamp in "12"
    ]
    for _ in range(200):
        wanted = [Segment(file, 0, file.size) for file in rng.choices(files, k=3)]
        coverage, claimed = Coverage(wanted), []
        for _ in range(20):
            part = [some_segment(file) for file in rng.choices(files, k=rng.randint(1, 2))]
            claimed += part if coverage.claim(list(map(Covered.of, part))) else []
        assert bytes_of(claimed) + bytes_of(coverage.gaps()) == bytes_of(wanted)
