"""`encode --show`, `inspect` and `diff`."""

import json
import re
from dataclasses import replace

import pytest

import ray_bpe
from ray_bpe.cli import tools
from ray_bpe.corpus import blocks
from ray_bpe.errors import ConfigError
from ray_bpe.evaluation.quoting import escaped, unescaped
from ray_bpe.evaluation.showing import shown
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.memory import Allowance
from ray_bpe.tokenizer.model import Conventions, Merge, Template

import naive
from format_cases import GPT2, TEXTS, handmade, huggingface_of, random_texts, save, trained
from helpers import END, invoke

HOSTILE = "\x1b[2J\x9b\u202e\x07"
QUOTED = r'"((?:[^"\\]|\\.)*)"'
PAIRS = [("a", "b"), ("ab", "ab"), (" ", "abab"), ("1", "2"), ("\x1b", "["), (" ", " ")]


def is_text(output):
    return all(line.isprintable() for line in output.split("\n"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    small = handmade(PAIRS).with_specials([END, f"<{HOSTILE}>"])
    merges = tuple(Merge(*merge[:3], 90 - 10 * rank) for rank, merge in enumerate(small.merges))
    conventions = Conventions({"bos_token": END}, Template.starting_with(END), {"default": HOSTILE})
    save(replace(small, merges=merges, conventions=conventions), folder / "small")
    save(trained(), folder / "bytes")
    save(replace(trained(), whole_words=True, recipe=Recipe((GPT2,), "nfkc")), folder / "whole")
    for name in ("default", "llama2"):
        texts = random_texts("pieces", 200)
        ray_bpe.train(texts=texts, vocab_size=500, sentencepiece=name, output=folder / name)
    return folder


@pytest.mark.parametrize("name", ["small", "bytes", "whole", "default", "llama2"])
def test_show_has_the_ids_of_encode(folders, name, monkeypatch):
    monkeypatch.setattr(tools, "_READ_BYTES", 500)
    text, tokenizer = " ".join([*TEXTS, HOSTILE, "ᚠᚡ ᚢ"]), ray_bpe.load(folders / name)
    output = invoke("encode", folders / name, "--show", "--add-special-tokens", input=text.encode())
    cells = [
        cell
        for line in output.splitlines()
        for cell in re.findall(rf"  {QUOTED} (\d+)", re.sub(f"^{QUOTED}", "", line))
    ]
    assert [int(i) for _, i in cells] == tokenizer.encode(text, add_special_tokens=True)
    assert all(tokenizer.vocab[unescaped(token)] == int(i) for token, i in cells)
    assert is_text(output)


def test_show_has_a_line_for_each_pretoken_and_colours_only_tokens(folders):
    text = f"It's  abab 12{HOSTILE}日本\n"
    lines = invoke("encode", folders / "small", "--show", input=text.encode()).splitlines()
    pretokens = [unescaped(re.match(QUOTED, line)[1]).decode() for line in lines]
    assert pretokens == naive.pretokens(text, GPT2)
    model = ray_bpe.load(folders / "small")._model
    coloured = b"".join(shown(model, [text], False, False, Allowance(None), True)).decode()
    assert '"12"\x1b[0m' in coloured
    assert re.sub(r"\x1b\[\d+m", "", coloured).splitlines() == lines


def test_the_summary(folders):
    found = json.loads(invoke("inspect", folders / "small", "--json"))
    assert (found["vocab_size"], found["merges"], found["properties"]["recipe"]) == (264, 6, "gpt2")
    assert found["properties"]["roles"] == {"eos_token": END, "bos_token": END}
    assert found["by_length"] == {"1": 256, "2": 4, "4": 1, "5": 1}
    scripts = {"Latin": 52 + 3, "digits": 11, "part of a character": 128, "whitespace": 11}
    assert scripts.items() <= found["by_script"].items()
    assert is_text(invoke("inspect", folders / "small"))
    pieces = json.loads(invoke("inspect", folders / "llama2", "--json"))
    assert pieces["by_script"]["part of a character"] == 128
    assert pieces["properties"]["sentencepiece"]["byte_fallback"]
    assert len(invoke("inspect", folders / "default")) < 5000


def test_a_tokens_tree_and_lines(folders, tmp_path):
    (text := tmp_path / "text.txt").write_text(
        f"x abab\r\nab{HOSTILE}{END}x abab\nab" + "-" * 300, "utf-8"
    )
    tree = json.loads(invoke("inspect", folders / "small", " abab", "--json"))["tree"]
    assert [(node["text"], node["parts"], node["count"]) for node in tree] == [
        (" abab", [32, 257], 70), (" ", [], None), ("abab", [256, 256], 80), ("ab", [97, 98], 90),
        ("a", [], None), ("b", [], None),
    ]  # fmt: skip
    found = json.loads(invoke("inspect", folders / "small", "ab", "--input", text, "--json"))
    lines = [("x abab", 2), (f"ab{HOSTILE}", 1), ("ab" + "-" * 100 + "…", 1)]
    assert (found["uses"], [tuple(line.values()) for line in found["lines"]]) == (4, lines)
    assert is_text(invoke("inspect", folders / "small", "ab", "--input", text))
    by_id = invoke("inspect", folders / "small", "--id", 260)
    assert by_id == invoke("inspect", folders / "small", r"\x1b[") and is_text(by_id)
    for arguments, message in [
        (["aba"], 'encodes to "ab" 256  "a" 97'),
        (["--id", 264], "the highest is 263"),
        (["--input", text], "the lines of one token"),
    ]:
        with pytest.raises(ConfigError, match=message):
            invoke("inspect", folders / "small", *arguments)


def test_the_tree_is_indented_by_depth(folders):
    rows = invoke("inspect", folders / "small", " abab").splitlines()[1:]
    assert [row[: row.rindex('"') + 1] for row in rows] == [
        '" abab"',
        '├─ " "',
        '└─ "abab"',
        '   ├─ "ab"',
        '   │  ├─ "a"',
        '   │  └─ "b"',
        '   └─ "ab"',
    ]


def test_a_long_line_is_listed_once_with_all_its_uses(folders, tmp_path):
    line = "-" * 150 + "12" + "-12" * 80
    (text := tmp_path / "text.txt").write_text(f"12 12\n{line}\n" * 3)
    found = json.loads(invoke("inspect", folders / "small", "12", "--input", text, "--json"))
    lines = [(f"…{line[50:252]}…", 3 * 81), ("12 12", 3 * 2)]
    assert (found["uses"], [tuple(line.values()) for line in found["lines"]]) == (249, lines)


def test_all_that_is_invisible_is_escaped_and_reads_back():
    hidden = "\0\x7f\x85\xa0\xad\u034f\u200d\u2028\u3000\u3164\ufe0f\U000e0041\U000e0100"
    assert escaped(hidden.encode()).isascii()
    assert escaped("é 日本 😀".encode()) == "é 日本 😀"
    every = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x20000)])).encode() + b"\\x80\x80"
    assert unescaped(escaped(every)) == every


def test_a_piece_may_be_named_as_sentencepiece_does(folders, tmp_path):
    piece = next(t for t in ray_bpe.load(folders / "default").vocab if re.fullmatch(rb" \w+", t))
    (text := tmp_path / "text.txt").write_bytes(b"@\n" + piece[1:] + b"\n@")
    name = "▁" + piece[1:].decode()
    found = json.loads(invoke("inspect", folders / "default", name, "--input", text, "--json"))
    assert found["tree"][0]["text"] == found["lines"][0]["text"] == piece.decode()


def test_what_differs(folders, tmp_path):
    other = handmade([("1", "2"), ("a", "b"), ("x", "y")]).with_specials([END])
    save(replace(other, recipe=Recipe((GPT2,), "nfc")), tmp_path / "b")
    found = json.loads(invoke("diff", folders / "small", tmp_path / "b", "--json"))
    assert found["properties"]["normalize"] == [None, "nfc"]
    assert found["properties"]["roles.bos_token"] == [END, None]
    assert [(t["text"], t["id"], t["id_in_b"]) for t in found["moved"]] == [
        ("ab", 256, 257),
        ("12", 259, 256),
        (END, 262, 259),
    ]
    assert [t["id"] for t in found["only_in_a"]] == [257, 258, 260, 261, 263]
    assert ([t["text"] for t in found["only_in_b"]], found["same_id"]) == (["xy"], 256)
    assert not (found["identical"] or found["same_merges"])
    assert is_text(invoke("diff", folders / "small", tmp_path / "b"))
    ranks = folders / "bytes/tokenizer.tiktoken", "--pattern", "gpt2"
    assert json.loads(invoke("diff", folders / "bytes", *ranks, "--json"))["same_merges"]
    for name in ("bytes", "llama2"):
        same = invoke("diff", folders / name, folders / name / "model.json")
        assert same == "The tokenizers are the same.\n"


def test_the_lines_that_change_most(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 256)
    documents = [text.replace("<|", "") for text in TEXTS if text] + ["abab", "x", HOSTILE * 30]
    (text := tmp_path / "text.txt").write_bytes(END.join(documents).encode())
    arguments = "diff", folders / "small", folders / "bytes", "--input", text
    found = json.loads(invoke(*arguments, "--json"))["texts"]
    lines = [line for document in documents for line in re.findall(r"[^\n]*\n|[^\n]+", document)]
    a, b = (
        [e.tokens for e in huggingface_of(at).encode_batch(lines, add_special_tokens=False)]
        for at in arguments[1:3]
    )
    assert (found["lines"], found["changed_lines"]) == (len(lines), sum(map(list.__ne__, a, b)))
    assert found["tokens"] == [sum(map(len, a)), sum(map(len, b))]
    gains = {line: abs(len(x) - len(y)) for line, x, y in zip(lines, a, b, strict=True)}
    listed = [abs(int.__sub__(*line["tokens"])) for line in found["most_changed"]]
    assert listed == sorted(gains.values(), reverse=True)[:10]
    assert is_text(invoke(*arguments))
