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
