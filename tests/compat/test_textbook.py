"""`train_bpe` and `Tokenizer.from_merges`."""

import io
import re

import pytest

from ray_bpe import Tokenizer, train_bpe
from ray_bpe.errors import FormatError

import naive
from helpers import ROOT
from texts import regex_of

END = "<|endoftext|>"
EXAMPLE = f"Hello world!{END}This is BPE training."
RULES = {(105, 115): 256, (256, 32): 257, (105, 110): 258}


def random_text(rng):
    parts = rng.choice(["ab", "ab ", "abc  \n", ["a", "é", " ", "'s", "1", "\u00a0", END]])
    return "".join(rng.choices(parts, k=rng.randint(0, 80)))


def spelled(rules):
    tokens = [bytes([byte]) for byte in range(256)]
    for (left, right), result in rules.items():
        assert result == len(tokens)
        tokens.append(tokens[left] + tokens[right])
    return [(tokens[left], tokens[right]) for left, right in rules]


def test_the_go_example_is_learned_in_silence(capfd):
    rules = train_bpe(EXAMPLE, 260)
    assert list(rules.items()) == [((105, 115), 256), ((105, 110), 257), ((72, 101), 258)]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("text", "size"), [(EXAMPLE, 257), (EXAMPLE, 0), ("", 300), (f"x{END}y", 300)]
)
def test_there_may_be_nothing_to_learn(text, size):
    assert train_bpe(text, size) == train_bpe(text, size, progress=io.StringIO()) == {}


def test_another_end_token_is_cut_out():
    assert train_bpe("abXYabXYXY", 10**9, "XY") == {(97, 98): 256}


def test_ties_go_to_the_first_seen_as_in_the_naive_trainer(rng):
    for _ in range(200):
        text, wanted = random_text(rng), rng.randint(0, 30)
        inventory = naive.count([text], regex_of("simple"), [END])
        expected = [merge[:2] for merge in naive.train(inventory, wanted, "first_seen")]
        assert spelled(train_bpe(text, 257 + wanted)) == expected, text


@pytest.mark.parametrize("size", [257 + 256, 2000, 10**6])
def test_the_progress_bar_counts_merges_and_changes_none(size, real_documents):
    text, stream = END.join(real_documents[:8]), io.StringIO()
    rules = train_bpe(text, size, progress=stream)
    assert list(rules.items()) == list(train_bpe(text, size).items())
    assert f"{len(rules)}/{size - 257}" in stream.getvalue()


def test_the_end_token_comes_last():
    tokenizer = Tokenizer.from_merges(RULES)
    assert tokenizer.encode(f"Hello world!{END}") == [*b"Hello world!", 259]
    assert tokenizer.vocab_size == 260
    assert Tokenizer.from_merges({}, "</s>").encode("a</s>") == [97, 256]


def test_only_without_a_pattern_do_merges_cross_words():
    assert Tokenizer.from_merges(RULES).encode("is in") == [256, 32, 258]
    assert Tokenizer.from_merges(RULES, pattern=None).encode("is in") == [257, 258]


def test_order_and_not_id_gives_priority():
    tokenizer = Tokenizer.from_merges({(98, 99): 300, (97, 98): 256})
    assert tokenizer.encode(f"abc{END}") == [97, 300, 301]


def test_no_pattern_is_the_textbook_encoder(rng):
    for _ in range(100):
        text, other = (random_text(rng).replace(END, "") for _ in range(2))
        merges = naive.train({text.encode(): 1}, 20, "first_seen")
        ids = {bytes([byte]): byte for byte in range(256)}
        ids |= {left + right: 256 + rank for rank, (left, right, _) in enumerate(merges)}
        rules = {(ids[left], ids[right]): ids[left + right] for left, right, _ in merges}
        tokenizer = Tokenizer.from_merges(rules, pattern=None)
        first, second = ([ids[t] for t in naive.encode(s.encode(), merges)] for s in (text, other))
        assert tokenizer.encode(text + END + other) == [*first, 256 + len(rules), *second]


@pytest.mark.parametrize(
    "rules",
    [
        {(256, 97): 257, (97, 97): 256},
        {(97, 98): 97},
        {(97, 98): 256, (98, 99): 256},
        {(97, 98): -1},
        {(97, 98): 2**40},
        {("a", "b"): 256},
    ],
)
def test_impossible_rules_are_refused(rules):
    with pytest.raises(FormatError):
        Tokenizer.from_merges(rules)


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(
        "```python\n(.*?)```", (ROOT / "docs/library.md").read_text("utf-8"), re.S
    )
    assert len(examples) == 3
    for example in examples:
        exec(example, {})
