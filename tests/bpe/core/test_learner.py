"""What only a pipeline asks of `Learner`: a length cap on characters, and extending a model."""

import numpy as np
import pytest

from ray_bpe.bpe.core.coordinator import Coordinator
from ray_bpe.bpe.core.history import Rules
from ray_bpe.bpe.core.learner import Learner
from ray_bpe.bpe.core.shard import shards_of
from ray_bpe.errors import ConfigError
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.threads import LocalGroup
from ray_bpe.tokenizer.model import Model, byte_tokens

UNTRAINED = Model(byte_tokens("raw"), (), {}, Recipe(), "unicode")


def learner_of(words, base=UNTRAINED, cap=None):
    inventory = Counts(Strings.of_texts(words), np.array(list(words.values())))
    coordinator = Coordinator(LocalGroup(shards_of(inventory, 2)))
    code_points, totals = coordinator.character_counts()
    characters = dict(zip(code_points.tolist(), totals.tolist(), strict=True))
    return Learner(base, lambda r: coordinator.round(r).merges, Rules(), characters, cap)


def test_extending_on_the_same_words_is_training_on(rng):
    for _ in range(40):
        words = {"".join(rng.choices("ab中文é", k=5)): rng.randint(1, 3) for _ in range(8)}
        whole, first = learner_of(words), learner_of(words)
        whole.grow(280)
        first.grow(rng.randint(256, 280))
        rest = learner_of(words, first.model())
        rest.grow(280)
        assert rest.model() == whole.model()


def test_a_character_over_the_cap_gets_no_token_but_its_bytes_may():
    learner = learner_of({"中": 5, "é": 4, "ab": 1}, cap=2)
    learner.grow(257)
    assert learner.finish_with_fallback(260) == 1
    assert learner.model().validate().tokens[256:] == ("é".encode(), b"ab", b"\xb8\xad")


def test_a_model_with_fallback_cannot_be_extended():
    learner = learner_of({"é": 5})
    learner.finish_with_fallback(257)
    with pytest.raises(ConfigError, match="cannot be extended"):
        learner_of({"é": 5}, learner.model())
