"""`texts=` gives the tokenizer that the same documents give from a file."""

import logging
import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import ray_bpe
from ray_bpe import RayBpeError

import naive
from helpers import END, run_record, spelled, stored_counts, tokenizer_files
from tabular import save
from texts import PATTERNS, hard_text

LETTERS = str.maketrans("0123456789", "ghijklmnop")
TEXTS = ["low lower", "", f"slow{END}é lowest", None, "newer wider", "low low"]
RECORDS = [{"text": text, "n": n} for n, text in enumerate(TEXTS)]


def count(texts, pattern="gpt2"):
    return naive.count([text for text in texts if text], PATTERNS[pattern], [END])


@pytest.fixture
def counted(tmp_path):
    def counted(texts, **settings):
        ray_bpe.count(texts=texts, output=tmp_path / "counts", overwrite=True, **settings)
        return stored_counts(tmp_path / "counts")

    return counted


def test_strings_records_and_batches_of_every_kind(counted):
    import pandas

    table = pa.Table.from_pylist(RECORDS)
    for texts in (
        iter(TEXTS),
        [TEXTS[:2], tuple(TEXTS[2:4]), np.array(TEXTS[4:])],
        [pa.array(TEXTS[:3]), pa.chunked_array([TEXTS[3:]])],
        RECORDS,
        [RECORDS[:2], table[2:4].to_pydict(), table[4:].to_batches()],
        table.to_pydict(),
        table.to_reader(2),
        pandas.DataFrame(RECORDS),
        pandas.DataFrame(RECORDS)["text"],
    ):
        assert counted(texts) == count(TEXTS), type(texts)


def test_hugging_face_datasets_with_their_views_and_transforms(counted):
    import datasets

    dataset = datasets.Dataset.from_list(RECORDS)
    for texts in (dataset, dataset["text"], dataset.iter(4), dataset.to_iterable_dataset()):
        assert counted(texts) == count(TEXTS), type(texts)
    assert counted(dataset.select([4, 0, 0])) == count([TEXTS[4], TEXTS[0], TEXTS[0]])
    for texts in (dataset, dataset.to_iterable_dataset()):
        assert counted(texts, where={"n": {"min": 4}}) == count(TEXTS[4:])
    shouting = dataset.with_transform(lambda rows: {"text": ["LOW"] * len(rows["text"])})
    assert counted(shouting) == {b"LOW": 6}
    chats = datasets.Dataset.from_list([{"m": [{"content": text} for text in TEXTS]}])
    for texts in (chats, list(chats)):
        assert counted(texts, text_field="m[].content") == count(TEXTS)
    with pytest.raises(RayBpeError, match=r"keys \['train'\]: pass one of its values"):
        counted(datasets.DatasetDict(train=dataset))


def test_the_files_are_those_of_the_same_corpus(real_documents, clean_files, tmp_path):
    ray_bpe.train(texts=iter(real_documents), vocab_size=500, output=tmp_path / "out")
    assert tokenizer_files(tmp_path / "out") == clean_files
    assert run_record(tmp_path / "out")["sources"]["texts"]["documents"] == len(real_documents)


def test_without_an_output_nothing_is_left(tmp_path):
    tokenizer = ray_bpe.train(texts=["aab aab"], vocab_size=258, scratch=tmp_path / "scratch")
    assert spelled(tokenizer) == [(b"a", b"a", 2)]
    assert list((tmp_path / "scratch").iterdir()) == []


def test_memory_does_not_follow_the_length(tmp_path):
    texts = (f"{'word ' * 2000}{i}" for i in range(6000))
    ray_bpe.count(texts=["warm up"], output=tmp_path / "first")
    tracemalloc.start()
    ray_bpe.count(texts=texts, output=tmp_path / "counts", workers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 << 20
    assert stored_counts(tmp_path / "counts")[b" word"] == 6000 * 1999


def test_the_same_texts_are_recognised_however_they_were_divided(tmp_path, rng, caplog):
    words = [rng.randbytes(4).hex().translate(LETTERS) for _ in range(150_000)]
    texts = [" ".join(words[i : i + 100]) for i in range(0, len(words), 100)]
    settings, checkpoint = (
        {"vocab_size": 260, "output": tmp_path / "out"},
        tmp_path / "out.checkpoint",
    )
    first = ray_bpe.train(texts=texts, workers=1, **settings)
    with caplog.at_level(logging.INFO, "ray_bpe"):
        ray_bpe.train(texts=texts[::-1], workers=2, worker_memory="4MB", **settings)
    assert "already holds the result" in caplog.text
    assert len(list(checkpoint.glob("counts/*/*.parquet"))) > 1
    assert stored_counts(checkpoint) == count(texts)
    resumed = ray_bpe.train(counts=checkpoint, overwrite=True, **settings)
    assert (resumed.merges, run_record(tmp_path / "out")["rounds"]) == (first.merges, 0)
    with pytest.raises(RayBpeError, match="overwrite"):
        ray_bpe.train(texts=[texts[0].replace("a", "b", 1), *texts[1:]], **settings)


def test_texts_mix_with_files(tmp_path):
    (tmp_path / "a.txt").write_text("ab\n" * 3)
    assert b"ab" in ray_bpe.train(tmp_path / "a.txt", texts=["cd"], vocab_size=258).vocab
    sources = [{"name": "a", "paths": tmp_path / "a.txt"}, {"name": "texts", "weight": 4}]
    assert b"cd" in ray_bpe.train(sources=sources, texts=["cd"], vocab_size=258).vocab


def test_a_failing_iterable_leaves_the_earlier_counts(counted, tmp_path):
    def failing():
        yield "x" * (2 << 20)
        raise KeyError("mine")

    before = counted(TEXTS)
    with pytest.raises(KeyError, match="mine"):
        counted(failing(), worker_memory=1000)
    with pytest.raises(RayBpeError, match="holds counts of 'texts'"):
        ray_bpe.count(texts=failing(), output=tmp_path / "counts")
    assert stored_counts(tmp_path / "counts") == before


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        ("one text", {}, "texts is one str"),
        ([], {}, "has no text"),
        (["a", 5], {}, "item 1, is 5, of type int"),
        ([b"a"], {}, "of type bytes"),
        (["a", "b\ud800"], {}, "item 1, has invalid text"),
        ([{"body": "a"}], {}, "has no field 'text' .*'body'"),
        (["a"], {"where": {"n": 1}}, "is bare text"),
        (["a"], {"superwords_after": 257}, "reads the corpus twice"),
    ],
    ids=range(8),
)
def test_what_is_no_text_is_refused(texts, settings, message):
    with pytest.raises(RayBpeError, match=message):
        ray_bpe.train(texts=texts, vocab_size=258, **settings)


def test_a_ray_dataset_is_counted_by_tasks(tmp_path, rng):
    records = [{"text": hard_text(rng, 40), "n": n} for n in range(300)]
    for i in range(3):
        save(tmp_path / f"data/{i}.parquet", records[i::3], rows=50)
    script = """
import pyarrow.parquet as pq, ray, ray.data, ray_bpe
from ray_bpe.counts import texts
texts._Counter.add = None  # the driver must count nothing
ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=200 << 20)
dataset = ray.data.from_arrow([pq.read_table(f"data/{i}.parquet") for i in range(3)])
try:
    ray_bpe.count(texts=dataset, text_field="body", output="counts")
except ray_bpe.RayBpeError as error:
    print(error)
ray_bpe.count(texts=dataset, where={"n": {"min": 100}}, output="counts")
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=140, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "texts has no column 'body'" in result.stdout
    assert stored_counts(tmp_path / "counts") == count(r["text"] for r in records[100:])
    ray_bpe.train(counts=tmp_path / "counts", vocab_size=260, output=tmp_path / "out")
    assert run_record(tmp_path / "out")["sources"]["texts"]["filtered_records"] == 100
