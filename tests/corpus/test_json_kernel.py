"""The kernel for JSON Lines, against Python's `json` and against the reader without the kernel."""

import json

import numpy as np
import pytest

from ray_bpe import RayBpeError
from ray_bpe.corpus import blocks, json_scan, jsonl
from ray_bpe.corpus.json_scan import Paths, Scanner
from ray_bpe.corpus.totals import Totals

import tabular

CHARACTERS = [
    *'ab /"\\\n\t\r\b\f\0\x1f\x7f\x80é\u07ff\u0800中\ud7ff\ue000\uffff😀\U0010ffff',
    "\\u",
]
SCALARS = ["0", "-0", "12", "-1.5", "1e5", "0.0E-0", "2e+30", "true", "false", "null", "NaN"]
OTHER_KEYS = ["id", "", "tex", "texts", "Text", "é", "a key that is longer than eight bytes"]
# What a mutation puts in: the parts of JSON, and near misses.
DEBRIS = [
    *(bytes([byte]) for byte in b'"\\{}[]:,. \t\r\n\0\f0-+eEu\x80\xc3\xff'),
    *(rb"\u12", rb"\ud800", rb"\udc00", rb"\ud83d\u0041", rb"\x", b"\xef\xbb\xbf", b"\xed\xa0\x80"),
    *(b"null", b"tru", b"-Infinity", b"1e999", b"9" * 700, b"[" * 70, b"{}", b"[]"),
    *(b'"text":"again",', rb'"t\u0065xt":null,', b'"meta":null,', b'"meta.lang":"x",'),
    *(b'"turns[].say":"x",', b'"say":"x",', b'"turns":[],', b'"score":"1",', b'"doc.body":"x",'),
]
SETTINGS = [
    {},
    {"text_field": "doc.body"},
    {"text_field": ["doc.body", "text"]},
    {"text_field": "turns[].say"},
    {"text_field": ["turns[].say", "text", "turns[].then", "grid[][]"]},
    {"where": {"meta.lang": ["en", None], "score": {"min": 0}}},
    {"where": {"text": {"not": None}, "meta.lang": {"not": "fr"}}},
    {"text_field": "turns[].say", "where": {"score": None}},
]


class Writer:
    """It writes random JSON, in every spelling that the format allows."""

    def __init__(self, rng):
        self.rng = rng

    def string(self, text=None):
        rng = self.rng
        if text is None:
            runs = rng.choices([*CHARACTERS, "x" * rng.randrange(140)], k=rng.choice([0, 1, 4, 30]))
            text = "".join(run * rng.choice([1, 1, 1, 2, 3]) for run in runs)
        return '"' + "".join(map(self._character, text)) + '"'

    def _character(self, character):
        if self.rng.random() < 0.9:
            return json.dumps(character, ensure_ascii=self.rng.random() < 0.5)[1:-1]
        units = character.encode("utf-16-be").hex(" ", 2).split()
        escaped = "".join("\\u" + self.rng.choice([unit, unit.upper()]) for unit in units)
        return "\\/" if character == "/" else escaped

    def spaced(self, token):
        return self.rng.choice(["", "", " ", "\t "]) + token + self.rng.choice(["", "", "", " "])

    def list_of(self, make):
        items = [self.spaced(make()) for _ in range(self.rng.randrange(4))]
        return "[" + (",".join(items) or self.spaced("")) + "]"

    def object(self, **members):
        others = self.rng.choices(OTHER_KEYS, k=self.rng.randrange(3))
        pairs = [*members.items(), *((key, self.anything()) for key in others)]
        self.rng.shuffle(pairs)
        spelled = (f"{self.spaced(self.string(key))}:{self.spaced(value)}" for key, value in pairs)
        return "{" + (",".join(spelled) or self.spaced("")) + "}"

    def anything(self):
        match self.rng.randrange(12):
            case 0:
                return self.object(text=self.string("not this"))
            case 1:
                return self.list_of(self.anything)
            case 2:
                return self.string()
        return self.rng.choice(SCALARS)

    def text(self):
        return self.string() if self.rng.random() < 0.9 else "null"

    def record(self):
        rng = self.rng
        optional = {
            "score": rng.choice(["1", "-0.5", "2e0", "null"]),
            "meta": self.object(lang=self.string(rng.choice(["en", "fr", "é"]))),
        }
        record = self.object(
            text=self.text(),
            doc=self.object(body=self.text()),
            turns=self.list_of(lambda: self.object(say=self.text(), then=self.text())),
            grid=self.list_of(lambda: self.list_of(self.text)),
            **{key: value for key, value in optional.items() if rng.random() < 0.8},
        )
        return self.spaced(record).encode()


def mutated(line, rng):
    """Most changes fall beside punctuation, where the syntax is decided."""
    marks = [at + rng.randrange(2) for at, byte in enumerate(line) if byte in b'{}[]:,"\\.-']
    at = rng.choice(marks) if marks and rng.random() < 0.8 else rng.randint(0, len(line))
    match rng.randrange(6):
        case 0:
            return line[:at]
        case 1:
            return line[:at] + line[at + rng.randint(1, 3) :]
    return line[:at] + rng.choice(DEBRIS) + line[at + rng.randrange(2) :]


def scan(data, fields=("text",), tested=()):
    """The padding looks like more of a record, which the kernel must not take in."""
    padded = np.frombuffer(data + b'"}' * (blocks.PADDING // 2), np.uint8).copy()
    return Scanner().scan(blocks.Block(0, padded, True), Paths(fields, tested).shape)


def text_of(line):
    """Return what the kernel must give for a line, or None if it must refuse it."""
    try:
        return (json.loads(line.decode(errors="surrogateescape"))["text"] or "").encode(
            errors="surrogateescape"
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def outcome(path, settings):
    totals, documents = Totals(), []
    try:
        for batch in tabular.batches(path, totals, **settings):
            texts = batch.documents.to_list()
            documents += zip(texts, batch.kept.to_pylist(), strict=True) if batch.kept else texts
    except RayBpeError as error:
        return documents, str(error)
    return documents, totals


def test_sound_records_are_read_as_python_reads_them(rng):
    lines = [Writer(rng).record() for _ in range(300)]
    found = scan(b"\n".join(lines))
    assert found.texts.to_list() == list(map(text_of, lines))


def test_a_damaged_line_is_refused_or_read_as_python_reads_it(rng):
    writer = Writer(rng)
    sound = [writer.object(text=writer.text()).encode() for _ in range(400)]
    data = b"\n".join(mutated(line, rng) for line in sound * 20)
    found, lines = scan(data), data.splitlines()
    numbers = found.lines["number"][found.values["line"]]
    assert found.texts.to_list() == [text_of(lines[number]) for number in numbers]
    assert len(numbers) == (found.lines["is_refused"] == 0).sum()
    assert 0.1 < len(numbers) / len(lines) < 0.9


def test_a_record_that_is_cut_short_anywhere_is_refused():
    line = rb'{"a":[1.5e+3,true,{"b":null}],"text":"x\n\u00e9\ud83d\ude00\\"}'
    for end in range(1, len(line) + 1):
        assert scan(line[:end]).lines["is_refused"].tolist() == [end < len(line)]


def test_every_short_spelling_of_a_number_is_judged_as_python_judges_it():
    spellings = [""]
    for _ in range(5):
        spellings = ["", *(first + rest for first in "01-+.eE" for rest in spellings)]
    lines = [b'{"text":"a","n":%b}' % spelling.encode() for spelling in spellings]
    refused = scan(b"\n".join(lines)).lines["is_refused"]
    assert refused.tolist() == [text_of(line) is None for line in lines]


def test_every_character_is_unescaped():
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    assert scan(json.dumps({"text": text}).encode()).texts.to_list() == [text.encode()]


@pytest.mark.parametrize("escape", [r"\"", r"\\", r"\\\"", r"\u00e9", r"\ud83d\ude00", ""])
def test_an_escape_may_lie_across_strides(escape):
    texts = [f"{'a' * before}{escape}{'b' * after}" for before in range(131) for after in (0, 70)]
    lines = [b'{"text":"%b"}' % text.encode() for text in texts]
    assert scan(b"\n".join(lines)).texts.to_list() == list(map(text_of, lines))


def test_deep_nesting_is_read_or_refused():
    lines = [b'{"text":"a","n":%b1%b}' % (b"[" * depth, b"]" * depth) for depth in range(100)]
    assert scan(b"\n".join(lines)).lines["is_refused"].tolist() == [0] * 63 + [1] * 37


def test_lines_end_as_in_splitlines(rng):
    for _ in range(500):
        data = b"".join(rng.choices([b'{"text":""}', b"a", b"\r", b"\n", b"\t", b"\0"], k=7))
        found, lines = scan(data), data.splitlines(keepends=True)
        filled = [(number, line) for number, line in enumerate(lines) if line.strip()]
        assert [(n, data[start:end]) for n, start, end, _ in found.lines.tolist()] == filled
        assert found.line_count == len(lines)


@pytest.mark.parametrize("settings", [*SETTINGS, {"keep": ["doc.body"]}], ids=str)
def test_usual_records_never_reach_python(settings, rng, tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_bytes(
        b"\r\n".join(Writer(rng).record() for _ in range(40))
    )
    monkeypatch.setattr(jsonl._Lines, "parse", pytest.fail)
    assert outcome(path, settings)[0]


ODD_SETTINGS = [
    {"text_field": ["doc", "doc.body"]},
    {"text_field": "turns[]say"},
    {"text_field": "turns[]."},
    {"text_field": ["text", *(f"absent{number}" for number in range(70))]},
    {"where": {"meta": {"not": None}}},
    {"keep": ["score", "text"]},
    {"keep": ["doc.body"], "text_field": "turns[].say", "where": {"meta.lang": "en"}},
    {"keep": ["doc"]},
]


@pytest.mark.parametrize("settings", [*SETTINGS, *ODD_SETTINGS], ids=lambda s: str(s)[:70])
def test_the_kernel_changes_no_document_total_or_error(settings, rng, tmp_path, monkeypatch):
    path, sound = tmp_path / "a.jsonl", [Writer(rng).record() for _ in range(20)]
    for _ in range(20):
        lines = [mutated(line, rng) if rng.random() < 0.4 else line for line in sound]
        path.write_bytes(b"".join(line + rng.choice([b"\n", b"\r\n", b"\n \n"]) for line in lines))
        monkeypatch.setattr(blocks, "BLOCK_BYTES", rng.choice([500, 5000, 1 << 20]))
        chosen = settings | {"on_invalid": rng.choice(["error", "skip", "replace"])}
        found = outcome(path, chosen)
        with monkeypatch.context() as patch:
            patch.setattr(json_scan, "_MOST_NODES", 0)  # so that the kernel refuses every line
            assert found == outcome(path, chosen)
