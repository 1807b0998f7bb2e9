"""The recipe and the table of docs/models.md, with llama.cpp itself.

RAY_BPE_LLAMA_CPP names a clone of it, and `llama-tokenize` must be on the path, as in `.ci/run`.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import ray_bpe
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.recipe import Recipe

from format_cases import save, train
from helpers import END, ROOT

CLONE = os.environ.get("RAY_BPE_LLAMA_CPP")
pytestmark = pytest.mark.skipif(not CLONE, reason="RAY_BPE_LLAMA_CPP is not set")

PAGE = (ROOT / "docs/models.md").read_text("utf-8")
NAMES = re.findall(r"^\| `([\w.]+)` \| `([\w-]+)` \|", PAGE, re.MULTILINE)
USUAL = [*"ab  .,/($+_1", " the", " The", "23", "4567", "'s", "'ll", "\t", "\n", "\r\n", "  "]
KINDS = {
    "usual": [],
    "capitals": ["HTTP", "'S", "aB"],
    "other capitals": ["éÉ", "ß", "жЯ"],
    "other scripts": ["é", "да", "日本", "カー", "。", "한", "٣", "½", "😀", "«"],
    "marks": ["नमस्ते", "ที่", "e\u0301"],
    "spaces": ["\xa0", "\u3000", "\x85", "\x0c", "\x1c"],
    "symbols": [*"~`^|<=>"],
}
DIFFERING = {
    "deepseek3": {"symbols"},
    "o200k": {"other capitals", "marks"},
    "tekken": {"other capitals", "marks"},
    "kimi": {"capitals", "other capitals", "marks"},
}


@pytest.fixture
def their_ids(tmp_path, monkeypatch):
    """Convert the folder `model`, with the page's script."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "llama.cpp").symlink_to(CLONE)

    def converted(name, *flags):
        monkeypatch.setattr(
            sys, "argv", ["to_gguf.py", name, "model", "--outfile", "a.gguf", *flags]
        )
        exec(re.search(r"```python\n(import sys.*?)```", PAGE, re.DOTALL)[1], {})

        def encode(text):
            command = "llama-tokenize -m a.gguf --stdin --ids --no-escape --no-bos --log-disable"
            done = subprocess.run(
                command.split(), input=text.encode(), capture_output=True, check=True
            )
            return json.loads(done.stdout)

        return encode

    return converted


def configure(folder, size):
    from transformers import LlamaConfig

    LlamaConfig(vocab_size=size, architectures=["LlamaForCausalLM"]).save_pretrained(folder)


@pytest.mark.parametrize(("preset", "name"), NAMES)
def test_the_split_differs_only_where_the_table_says(preset, name, their_ids, rng, tmp_path):
    texts = {
        kind: [
            "".join(rng.choices(USUAL + 3 * more, k=rng.randint(1, 8))) + "." for _ in range(300)
        ]
        for kind, more in KINDS.items()
    }
    # The merges ignore the pattern, so that any difference in splitting changes the ids.
    model = train([text for some in texts.values() for text in some] + ["\n "] * 999, None, 3000)
    save(model := replace(model, recipe=Recipe(steps_of(preset))), tmp_path / "model")
    configure(tmp_path / "model", len(model.tokens))
    theirs, ours = their_ids(name, "--vocab-only"), ray_bpe.Tokenizer(model).encode
    differing = {k for k, some in texts.items() if theirs(END.join(some)) != ours(END.join(some))}
    assert differing == DIFFERING.get(preset, set())
    assert (theirs("a\n ") != ours("a\n ")) == (preset == "cl100k")


def test_it_does_not_normalise(their_ids, tmp_path):
    settings = {"pattern": "qwen2", "normalize": "nfc", "output": tmp_path / "model"}
    ours = ray_bpe.train(texts=["café"], vocab_size=260, **settings)
    configure(tmp_path / "model", 260)
    theirs = their_ids("qwen2", "--vocab-only")
    assert (
        theirs("café") == ours.encode("café") == ours.encode("cafe\u0301") != theirs("cafe\u0301")
    )


def test_pieces_need_no_name(their_ids, corpus, real_documents, tmp_path):
    ours = ray_bpe.train(corpus, vocab_size=900, sentencepiece="llama2", output=tmp_path / "model")
    configure(tmp_path / "model", 900)
    text = real_documents[0] + "日本語"
    assert their_ids("unused", "--vocab-only")(text) == ours.encode(text)


def test_a_resized_model_keeps_our_ids_and_runs(their_ids, corpus, real_documents, tmp_path):
    smol, japanese = "HuggingFaceTB/SmolLM2-135M-Instruct", "東京の天気は晴れです。"
    ours = ray_bpe.train(texts=[japanese], from_tokenizer=smol, add=20, output=tmp_path / "new")
    ray_bpe.resize(smol, tokenizer=tmp_path / "new", output=tmp_path / "model")
    text = japanese.join(real_documents[:5])
    assert their_ids("smollm")(text) == ours.encode(text)
    command = ["llama-simple", "-m", "a.gguf", "-n", "3", "The capital of France is"]
    assert b"Paris" in subprocess.run(command, capture_output=True, check=True).stdout
