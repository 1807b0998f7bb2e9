"""`--block` and `--only`, against the naive loop."""

import functools

import pytest
import regex

import ray_bpe
from ray_bpe.errors import ConfigError
from ray_bpe.pretokenize.patterns import PRESETS

import naive
from helpers import END, spelled

PARTS = [*"aab  1.é日本のはก😀😁", "ab", "日本"]
PATTERNS = ["ab", r"\p{Hiragana}", "[日😀]", r"^ ?\p{L}+$", r"\d|é", "^a.$", "[^\0-\x7f]"]
GPT2 = PRESETS["gpt2"].steps[0]


@functools.cache
def all_characters():
    codes = (*range(0x80, 0xD800), *range(0xE000, 0x110000))
    return b"\n".join(chr(code).encode() for code in codes)


class Refused:
    """The tokens that the rule passes over, as a container."""

    def __init__(self, block, only):
        self.block, self.only, self.known = block, only, {}

    def allows(self, text):
        is_wanted = any(regex.search(pattern, text) for pattern in self.only or [""])
        return is_wanted and not any(regex.search(pattern, text) for pattern in self.block)

    def __contains__(self, token):
        if token not in self.known:
            texts = [whole] if (whole := token.decode(errors="ignore")) else self.holders(token)
            self.known[token] = not any(map(self.allows, texts or [""]))
        return self.known[token]

    @staticmethod
    @functools.cache
    def holders(part):
        data = all_characters()
        places = (found.start() for found in regex.finditer(regex.escape(part), data))
        return [
            data[data.rfind(b"\n", 0, at) + 1 : at + 4].split(b"\n")[0].decode() for at in places
        ]


@pytest.fixture
def text(rng, tmp_path):
    documents = ["".join(rng.choices(PARTS, k=30)) for _ in range(20)]
    (path := tmp_path / "text.txt").write_text(END.join(documents), "utf-8")
    return path, naive.count(documents, GPT2)


def test_training_equals_the_naive_loop(text, rng):
    for counts in [(1, 0), (0, 1), (1, 1), (2, 2)] * 2:
        block, only = (rng.sample(PATTERNS, count) for count in counts)
        tie_break = rng.choice(["smallest_pair_id", "largest_content"])
        settings = {"workers": rng.randint(1, 3), "hot_pair_window_size": rng.choice([None, 2])}
        settings |= {"worker_memory": rng.choice([None, "20kB"]), "tie_break": tie_break}
        ours = ray_bpe.train(text[0], vocab_size=297, block=block, only=only, **settings)
        expected = naive.train(text[1], 40, tie_break, existing=Refused(block, only))
        assert spelled(ours) == expected, (block, only)


def test_a_block_that_finds_nothing_changes_nothing(text):
    assert spelled(ray_bpe.train(text[0], vocab_size=357, block="z")) == naive.train(text[1], 100)


@pytest.mark.parametrize(
    "method",
    [{"unit": "unicode"}, {"sentencepiece": "llama2"}, {"superwords_after": 270}, {"parity": True}],
    ids=str,
)
def test_every_method_obeys(text, method):
    source = {"name": "a", "paths": str(text[0])} | (
        {"parity_ratio": 1} if "parity" in method else {}
    )
    tokens = ray_bpe.train(sources=[source], vocab_size=330, block="ab|の", **method).vocab
    assert "日本".encode() in tokens
    assert not any(b"ab" in token or "の".encode() in token for token in tokens)


def test_other_patterns_do_not_resume_from_the_checkpoint(text, tmp_path):
    settings = {"vocab_size": 280, "output": tmp_path / "out", "overwrite": True}
    assert b"ab" in ray_bpe.train(text[0], **settings).vocab
    assert b"ab" not in ray_bpe.train(text[0], block="ab", **settings).vocab
    with pytest.raises(ConfigError, match="is not a regular expression"):
        ray_bpe.train(text[0], only="(", **settings)
