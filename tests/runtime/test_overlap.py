import gzip
import itertools
import time

import pytest

import ray_bpe
from ray_bpe.counts import worker
from ray_bpe.runtime.overlap import made_ahead

from helpers import tokenizer_files


def test_items_come_in_order_and_then_the_error():
    def items():
        yield from range(20)
        raise KeyError("late")

    made = made_ahead(items(), int)
    assert list(itertools.islice(made, 20)) == list(range(20))
    with pytest.raises(KeyError, match="late"):
        next(made)


def test_closing_stops_the_other_thread():
    numbers = itertools.count()
    made = made_ahead(numbers, int)
    assert next(made) == 0
    made.close()
    assert next(numbers) < 10


def test_an_item_that_is_not_copied_lasts_until_the_next_is_asked_for():
    def in_one_buffer():
        buffer = [0]
        for buffer[0] in range(20):
            yield buffer

    made = made_ahead(in_one_buffer(), lambda item: None if item[0] % 3 else item.copy())
    assert [time.sleep(0.002) or item[0] for item in itertools.islice(made, 11)] == [*range(11)]
    made.close()


def test_one_packed_file_is_read_by_a_second_thread(corpus, clean_files, tmp_path, monkeypatch):
    (packed := tmp_path / "corpus.txt.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    uses = []
    monkeypatch.setattr(worker, "made_ahead", lambda *given: uses.append(1) or made_ahead(*given))
    monkeypatch.setattr("ray_bpe.counts.sources._BYTES_A_SPARE_WORKER", 1)
    monkeypatch.setattr("ray_bpe.corpus.blocks.BLOCK_BYTES", 10_000)
    ray_bpe.train(packed, vocab_size=500, output=tmp_path / "out", workers=2)
    assert uses and tokenizer_files(tmp_path / "out") == clean_files
