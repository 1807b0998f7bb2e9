import pytest
import tokenizers

import ray_bpe

from helpers import END


@pytest.fixture(scope="session")
def small(corpus, tmp_path_factory):
    """The folder of a tokenizer with 600 tokens, two of them special, and an added one."""
    output = tmp_path_factory.mktemp("small") / "out"
    settings = {"special_tokens": [END, "<s>"], "added_tokens": ["<think>"], "no_checkpoint": True}
    ray_bpe.train(corpus, vocab_size=600, output=output, **settings)
    return output


@pytest.fixture(scope="session")
def expected(small):
    """Gives Hugging Face's ids for the texts that are not empty."""
    theirs = tokenizers.Tokenizer.from_file(str(small / "tokenizer.json"))

    def encode(texts, eos=END, match_specials=False):
        theirs.encode_special_tokens = not match_specials
        ending = [theirs.token_to_id(eos)] if eos else []
        return [each.ids + ending for each in theirs.encode_batch([t for t in texts if t])]

    return encode


@pytest.fixture
def texts(real_documents):
    """600 distinct documents of up to 400 characters."""
    whole = "".join(real_documents)
    return [f"{i} {whole[400 * i :][: i * 37 % 400]}" for i in range(600)]


@pytest.fixture
def small_pieces(monkeypatch):
    """Then a small corpus has many splits, batches, parts and blocks."""
    monkeypatch.setattr("ray_bpe.token_shards.plan._SMALLEST_SPLIT", 1)
    monkeypatch.setattr("ray_bpe.token_shards.parts._SMALLEST_PART_BYTES", 1)
    monkeypatch.setattr("ray_bpe.token_shards.parts._BLOCK_BYTES", 1000)
    monkeypatch.setattr("ray_bpe.corpus.blocks.BLOCK_BYTES", 3000)
