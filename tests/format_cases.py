"""Models, texts and other libraries' encoders, for the tests of the file formats."""

import functools
import json
import os
import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiktoken
import tiktoken.load
import tokenizers

from ray_bpe.bpe.core.history import Rules
from ray_bpe.bpe.core.learner import Learner, in_one_window
from ray_bpe.formats.export import render_folder
from ray_bpe.formats.reading import read_model
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.pretokenize.patterns import PRESETS, steps_of
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import END_OF_TEXT, Merge, Model, byte_tokens
from ray_bpe.tokenizer.tokenizer import Tokenizer

GPT2 = PRESETS["gpt2"].steps[0]
SPECIALS = (END_OF_TEXT, "<|end|>")
PIECES = [
    *"abAB  \n\n\r\t\v\0'/.,#\\\"123é²ſЖж中文\xa0\x85\x1c\u2028\u0301🙂",
    *["'s", "'LL", "\r\n", "हिन्दी", "1234567", *SPECIALS],
]
HARD_TEXTS = ["", "abz", "1234567", "a\n  ", "é 1<|end|>", "a\n\n" * 9, "a \n \nb", "हिन्दी", "a, b"]


def random_texts(seed, count, pieces=PIECES):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randint(1, 30))) for _ in range(count)]


TEXTS = HARD_TEXTS + random_texts("to encode", 150)


def learner_over(texts, pattern, unit="byte", base=None):
    pretokens = (
        Pretokenizer(Recipe.of_pattern(pattern), SPECIALS)
        .pretokenize(Strings.of_texts(texts))
        .to_list()
    )
    words = Counter(word for word in pretokens if word.decode() not in SPECIALS)
    characters = Counter()
    if unit == "unicode":
        characters.update(ord(c) for word in words.elements() for c in word.decode() if c > "\x7f")
    counts = Counts(Strings.of(words), np.array(list(words.values())))
    base = base or Model(byte_tokens("raw"), (), {}, Recipe.of_pattern(pattern), unit)
    return Learner(base, in_one_window(counts), Rules(), characters)


def train(texts, pattern=GPT2, size=700, unit="byte"):
    learner = learner_over(texts, pattern, unit)
    learner.grow(size)
    return learner.model().with_specials(SPECIALS)


@functools.cache
def trained(pattern="gpt2", unit="byte"):
    """Its merges ignore the pattern, so that any difference in splitting changes the ids."""
    model = train(HARD_TEXTS * 5 + random_texts("to train", 400), None, 900, unit)
    return replace(model, recipe=Recipe(steps_of(pattern) if pattern else ()))


def handmade(pairs, extra=(), **fields):
    """Ids follow the order of `extra` and then of the merges' results."""
    joined = [*extra, *(left + right for left, right in pairs)]
    tokens = tuple(dict.fromkeys([*Model.untrained(Recipe()).tokens, *map(str.encode, joined)]))
    ids = [[tokens.index(part.encode()) for part in (a, b, a + b)] for a, b in pairs]
    return Model(tokens, tuple(Merge(*row, 0) for row in ids), {}, Recipe((GPT2,)), **fields)


def save(model, folder):
    """Return the reasons for the files left out."""
    files, reasons = render_folder(model)
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return reasons


def read(path, **options):
    return read_model(Location.of(path), **options)


def our_ids(model, texts=TEXTS):
    return Tokenizer(model).encode_batch(texts)


def huggingface_of(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def tokenizers_1_ids(folders, texts):
    """For each folder, the ids that tokenizers 1.x gives without and with its template."""
    home = os.environ.get("RAY_BPE_TOKENIZERS_1")
    if not home:
        pytest.skip("set RAY_BPE_TOKENIZERS_1 to a folder where tokenizers 1.x is installed")
    script = """
import json, sys, tokenizers
assert tokenizers.__version__.startswith("1.")
texts = json.load(sys.stdin)
for folder in sys.argv[1:]:
    encode = tokenizers.Tokenizer.from_file(folder + "/tokenizer.json").compile().encode
    rows = [[list(encode(t, add_special_tokens=adds).ids) for t in texts] for adds in (False, True)]
    print(json.dumps(rows))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script, *folders],
        input=json.dumps(texts),
        text=True,
        env={**os.environ, "PYTHONPATH": home},
    )
    return list(map(json.loads, output.splitlines()))


def huggingface_ids(folder, texts=TEXTS):
    tokenizer = huggingface_of(folder)
    ids = [tokenizer.encode(text).ids for text in texts]
    assert [tokenizer.decode(row, skip_special_tokens=False) for row in ids] == texts
    return ids


def tiktoken_ids(folder, model, texts=TEXTS):
    with mock.patch.dict(os.environ, TIKTOKEN_CACHE_DIR=""):  # it caches files by path
        ranks = tiktoken.load.load_tiktoken_bpe(str(folder / "tokenizer.tiktoken"))
    encoding = tiktoken.Encoding(
        "test", pat_str=model.pattern, mergeable_ranks=ranks, special_tokens=dict(model.specials)
    )
    return [encoding.encode(text, allowed_special="all") for text in texts]
