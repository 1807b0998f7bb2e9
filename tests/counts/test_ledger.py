"""The ledger and the coverage of parts, with no workers."""

from collections import Counter

from ray_bpe.corpus.files import File
from ray_bpe.corpus.splits import Segment
from ray_bpe.counts.ledger import Ledger
from ray_bpe.counts.parts import Coverage, Covered
from ray_bpe.storage.location import Location


def test_a_lost_worker_undoes_only_what_it_alone_held():
    ledger = Ledger()
    ledger.add([10, 20, 30, 40])
    for part, is_stored in (("stored", True), ("held", False), (None, False)):
        split = ledger.take("a")
        assert ledger.finish("a")
        if part:
            ledger.save("a", part, (split,), is_stored)
    assert (ledger.take("a"), ledger.holder_of("stored"), ledger.finished_bytes) == (3, "a", 60)
    assert ledger.lose("a") == ["held"]
    assert (ledger.holder_of("stored"), ledger.finished_bytes) == (None, 10)
    assert {ledger.take(worker) for worker in "bcde"} == {1, 2, 3, None}


def test_the_first_to_finish_a_repeated_split_wins():
    ledger = Ledger()
    ledger.add([1])
    ledger.repeat("fast", ledger.take("slow"))
    assert (ledger.finish("fast"), ledger.finish("slow")) == (True, False)
    assert (ledger.unsaved("fast"), ledger.unsaved("slow"), ledger.is_complete) == ([0], [], False)


def test_every_split_ends_in_exactly_one_part_whatever_happens(rng):
    for _ in range(300):
        ledger, count, is_stored = Ledger(), rng.randint(1, 12), rng.random() < 0.5
        ledger.add([1] * count)
        counting, parts, names = {}, {}, iter(range(10**6))
        while not ledger.is_complete:
            worker, luck = rng.choice("abcd"), rng.random()
            if luck < 0.03:
                counting.pop(worker, None)
                for name in ledger.lose(worker):
                    del parts[name]
            elif worker in counting:
                (ledger.abandon if luck < 0.2 else ledger.finish)(worker)
                del counting[worker]
            elif luck < 0.3 and (splits := tuple(ledger.unsaved(worker))):
                parts[name := next(names)] = splits
                ledger.save(worker, name, splits, is_stored)
            elif (split := ledger.take(worker)) is not None:
                counting[worker] = split
            elif counting:
                counting[worker] = rng.choice(list(counting.values()))
                ledger.repeat(worker, counting[worker])
        assert sorted(split for part in parts.values() for split in part) == list(range(count))
        assert ledger.finished_bytes == count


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
