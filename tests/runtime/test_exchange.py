"""An exchange gives each reader every input once, in few reads, whatever is lost."""

import json
from types import SimpleNamespace

import pytest

import ray_bpe
from ray_bpe.counts import sums
from ray_bpe.counts.count_cache import CountRef
from ray_bpe.counts.files import CountFile
from ray_bpe.kernels.hash_range import ALL_HASHES, coalesced
from ray_bpe.runtime.base import PeerLostError
from ray_bpe.runtime.exchange import Exchange, plan
from ray_bpe.runtime.threads import ThreadActor
from ray_bpe.storage.location import Location

from helpers import run_record, tokenizer_files


def originals(reads):
    """Follow each result down to the inputs."""
    for read in reads:
        yield from originals(read.instead(read.hashes)) if read.instead else [read]


def test_every_input_is_read_once_whichever_results_are_missing(rng):
    for _ in range(100):
        inputs, readers, workers = (rng.randint(1, 70) for _ in range(3))
        every = ALL_HASHES.divide(readers)
        wanted = sorted(rng.sample(every, rng.choice([readers, rng.randint(1, readers)])))
        levels = plan(inputs, rng.choice([1, 1e12]), wanted, workers)
        empty = Exchange(range(inputs), levels, {})
        cells = [cell for level in range(len(levels)) for cell in empty.cells(level)]
        exchange = empty._replace(results={cell: cell for cell in cells if rng.random() < 0.8})
        hashes = rng.choice(every)
        reads = list(originals(exchange.reads(hashes)))
        assert sum(read.hashes.size for read in reads) == inputs * hashes.size
        for source in range(inputs):
            assert coalesced(read.hashes for read in reads if read.source == source) == [hashes]


def test_a_narrow_range_may_take_all_of_a_stored_sum_into_memory(monkeypatch):
    held, hashes, memory = [], ALL_HASHES.divide(1000)[0], 1 << 20
    file = CountFile("sum", 0, memory // 10)
    files = [CountRef(file, Location.of("memory://sums"), None, ranges=[hashes])] * 9
    monkeypatch.setattr(sums, "side_by_side", lambda _, __, at_once: held.append(at_once) or ())
    cache = SimpleNamespace(read=lambda _: ())
    list(sums.summed_words(cache, Exchange(files, [], {}).reads, hashes, memory))
    assert 0 < max(held) * file.size <= memory / 4


@pytest.fixture(scope="module")
def parts(corpus, tmp_path_factory):
    """Stored counts in 64 parts."""
    folder, size = tmp_path_factory.mktemp("parts"), corpus.stat().st_size // 64 + 1
    ray_bpe.count(corpus, output=folder, split_size=size, checkpoint_interval=0)
    assert len(list(folder.rglob("*.parquet"))) == 64
    return folder


def train_on(parts, output, **settings):
    ray_bpe.train(counts=parts, vocab_size=500, output=output, workers=64, **settings)
    return run_record(output)["calls"]


def test_64_workers_load_64_parts_in_few_requests(parts, clean_files, tmp_path):
    calls = train_on(parts, tmp_path / "out", merge_workers=64, trace=tmp_path / "trace.json")
    loading = [calls["_sum"], calls["ShardServer.load"]]
    assert 64 <= sum(costs.get("requests", 0) for costs in loading) <= 64 * 4
    assert sum(costs["peer_requests"] for costs in loading) <= 1024
    assert tokenizer_files(tmp_path / "out") == clean_files
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "ShardServer.load" for event in events) == 64


def test_readers_go_round_workers_that_do_not_answer(
    parts, clean_files, rng, tmp_path, monkeypatch
):
    peek, failures = ThreadActor.peek, []

    def unsure(self, call):
        if rng.random() < 0.2:
            failures.append(call)
            raise PeerLostError("it does not answer")
        return peek(self, call)

    monkeypatch.setattr(ThreadActor, "peek", unsure)
    monkeypatch.setattr("ray_bpe.runtime.exchange._LARGEST_REPLY_BYTES", 2000)
    train_on(parts, tmp_path / "out", merge_workers=20)
    assert len(failures) > 50
    assert tokenizer_files(tmp_path / "out") == clean_files
