"""`<|endoftext|>`, or another separator, divides plain text, whatever the special tokens are."""

import pytest

import ray_bpe
from ray_bpe.corpus import blocks
from ray_bpe.errors import ConfigError, InputError

from helpers import END, run_record
from shard_readers import read_documents, tokenize, write_jsonl

PADDED = {"special_tokens": ["<pad>"], "vocab_size": 300}


@pytest.fixture
def texts(real_documents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 256)
    words = real_documents[0].split()
    return [" ".join(words[i : i + i % 9 + 1]) for i in range(300)]


@pytest.mark.parametrize("separator", [None, "\n\n", "=é="])
@pytest.mark.parametrize("recipe", [{}, {"regex": r"\S+|\s+", "normalize": "nfc"}])
def test_training_is_as_on_the_documents(separator, recipe, texts, tmp_path):
    text = (separator or END).join(["", *texts, "", ""])
    (tmp_path / "a.txt").write_text(text, "utf-8")
    settings = PADDED | recipe
    ours = ray_bpe.train("a.txt", separator=separator, split_size=333, output="t", **settings)
    assert ours.merges == ray_bpe.train(texts=texts, **settings).merges
    assert (ours.special_tokens, run_record("t")["documents"]) == ({"<pad>": 299}, len(texts))
    assert run_record("t")["bytes"] == len("".join(texts).encode())


def test_in_a_record_or_with_none_it_is_text(texts, tmp_path):
    (tmp_path / "a.txt").write_text(text := END.join(texts), "utf-8")
    ours = ray_bpe.train(write_jsonl(tmp_path / "a.jsonl", [text]), **PADDED)
    assert b"endoftext" in ours.vocab
    assert ray_bpe.train("a.txt", separator="none", output="t", **PADDED).merges == ours.merges
    with pytest.raises(ConfigError, match="other inputs or settings"):
        ray_bpe.train("a.txt", output="t", **PADDED)
    assert b"endoftext" not in ray_bpe.train("a.txt", output="t", overwrite=True, **PADDED).vocab


def test_a_blank_line_of_windows_is_not_missed(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"ab\r\n\r\nab")
    with pytest.raises(InputError, match="Windows line ends"):
        ray_bpe.train(path, separator="\n\n", **PADDED)
    assert len(ray_bpe.train(path, separator="\r\n\r\n", **PADDED).merges) == 1


def test_it_divides_for_a_tokenizer_that_lacks_it(texts, tmp_path):
    (tmp_path / "a.txt").write_text(END.join(texts), "utf-8")
    old = ray_bpe.train(texts=["low lower"], output="old", eos_token="</s>", **PADDED)
    extension = {"from_tokenizer": "old", "add": 30}
    ray_bpe.count("a.txt", from_tokenizer="old", output="counts")
    merges = ray_bpe.train(texts=texts, **extension).merges
    assert ray_bpe.train("a.txt", **extension).merges == merges
    assert ray_bpe.train("a.txt", counts="counts", **extension).merges == merges
    rows = old.encode_batch(texts)
    total = ray_bpe.evaluate("old", "a.txt")["tokenizers"][0]["total"]
    assert (total["documents"], total["tokens"]) == (len(rows), sum(map(len, rows)))
    report = ray_bpe.evaluate("old", "a.txt", separator="none", special_token_ids={END: 999})
    assert report["tokenizers"][0]["total"] == total
    tokenize("old", "a.txt", "shards")
    eos = old.special_tokens["</s>"]
    assert read_documents(tmp_path / "shards") == [[*row, eos] for row in rows]
