"""Stored counts serve neither twice, nor for files that have changed or are now read otherwise."""

from unittest import mock

import pytest

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.corpus.files import File
from ray_bpe.corpus.listing import list_files
from ray_bpe.errors import ConfigError

from helpers import spelled
from shard_readers import tokenize
from tabular import lines, packed, write_all


def test_counts_beside_paths_that_have_changed(tmp_path):
    corpus, counts = write_all(tmp_path / "corpus", {"c.txt": "ab ab"}), tmp_path / "cc"
    ray_bpe.count(corpus, output=counts)
    for files, change in ({"d.txt": "a"}, r"d\.txt is new"), ({"c.txt": "xy"}, r"c\.txt changed"):
        with pytest.raises(RayBpeError, match=f"no longer match its files .*{change}.*count"):
            ray_bpe.train(write_all(corpus, files), counts=counts, vocab_size=258)
        (corpus / "d.txt").unlink(missing_ok=True)
    assert spelled(ray_bpe.train(counts=counts, vocab_size=258)) == [(b"a", b"b", 2)]
    (corpus / "c.txt").unlink()
    assert spelled(ray_bpe.train(corpus, counts=counts, vocab_size=258)) == [(b"a", b"b", 2)]


@pytest.mark.parametrize("given", [{}, {"sources": [{"name": "default"}]}])
def test_a_way_of_reading_that_the_counts_did_not_follow_stops(given, tmp_path):
    padded, counts = {"special_tokens": ["<pad>"]}, tmp_path / "counts"
    ray_bpe.count(write_all(tmp_path / "a", {"a.txt": "ab"}), output=counts, **padded)
    settings = given | padded | {"counts": counts, "vocab_size": 258}
    for key, value in (("text_field", "body"), ("separator", "@"), ("separator", "none")):
        with pytest.raises(RayBpeError, match=f"made with {key} .*, not '{value}'"):
            ray_bpe.train(**settings, **{key: value})
    defaults = {"text_field": "text", "separator": "<|endoftext|>"}
    assert spelled(ray_bpe.train(**settings, **defaults)) == [(b"a", b"b", 1)]


def test_counts_that_cover_other_inputs_or_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(write_all(tmp_path, {"a.txt": "ab", "b.txt": "ab ab"}))
    (tmp_path / "link.txt").symlink_to("a.txt")
    ray_bpe.count("a.txt", output="a")
    ray_bpe.count(["a.txt", "b.txt"], output="both")
    assert spelled(ray_bpe.train("b.txt", counts="a", vocab_size=258)) == [(b"a", b"b", 3)]
    for inputs, counts in [
        (["a.txt", "b.txt"], "a"),
        ("link.txt", "a"),
        (None, ["a", "a"]),
        (None, ["a", "both"]),
    ]:
        with pytest.raises(RayBpeError, match="give its source a weight"):
            ray_bpe.train(inputs, counts=counts, vocab_size=258)


@pytest.mark.parametrize(
    ("name", "content"),
    [("wiki_00", lines("ab", x="yyyyy")), ("a.csv", "x,text\nyyyyy,ab")],
    ids=["lines", "table"],
)
def test_what_a_release_counted_as_plain_text_does_not_serve(name, content, tmp_path):
    path, settings = write_all(tmp_path, {name: content}) / name, {"vocab_size": 258}
    (file,) = list_files([str(path)], {})
    as_then = [File(file.location, file.size, file.stamp, "text", None, is_sniffed=True)]
    with mock.patch("ray_bpe.corpus.sources.list_files", return_value=as_then):
        old = ray_bpe.train(path, checkpoint=tmp_path / "checkpoint", **settings)
        ray_bpe.count(path, output=tmp_path / "counts")
    new = ray_bpe.train(path, checkpoint=tmp_path / "checkpoint", **settings)
    assert (spelled(old), spelled(new)) == ([(b"y", b"y", 4)], [(b"a", b"b", 1)])
    with pytest.raises(RayBpeError, match="no longer match"):
        ray_bpe.train(path, counts=tmp_path / "counts", **settings)


def test_the_split_of_an_archive_sets_its_counts_and_shards_apart(tmp_path):
    write_all(tmp_path, {"a.zip": packed("zip", {"train.txt": "ab", "test.txt": "cd"})})
    settings = {"inputs": tmp_path / "a.zip", "vocab_size": 258, "checkpoint": tmp_path / "c"}
    ray_bpe.train(dataset_split="train", output=tmp_path / "t", **settings)
    assert spelled(ray_bpe.train(dataset_split="test", **settings)) == [(b"c", b"d", 1)]
    places = tmp_path / "t", tmp_path / "a.zip", tmp_path / "shards"
    tokenize(*places, dataset_split="train")
    with pytest.raises(RayBpeError, match="--overwrite"):
        tokenize(*places, dataset_split="test")


@pytest.mark.parametrize(
    "recipe",
    [
        {"pattern": "qwen2", "normalize": "nfc"},
        {"pattern": "deepseek3"},
        {"regex": r"\w+|\s"},
        {"regex": r"[\p{L}&&[^e]]+"},
        {"steps": [r"\d", "gpt2"]},
    ],
    ids=str,
)
def test_the_recipe_comes_from_the_counts(recipe, corpus, tmp_path):
    ray_bpe.count(corpus, output=tmp_path / "counts", **recipe)
    found = ray_bpe.train(counts=tmp_path / "counts", vocab_size=300)
    assert found._model == ray_bpe.train(corpus, vocab_size=300, **recipe)._model
    with pytest.raises(ConfigError, match="were made with"):
        ray_bpe.train(counts=tmp_path / "counts", vocab_size=300, pattern="gpt2")
