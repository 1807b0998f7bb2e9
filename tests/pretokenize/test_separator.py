"""Added tokens and normalising against Hugging Face, and every cut against the whole text."""

import unicodedata
from collections import Counter
from itertools import groupby, pairwise

import numpy as np
import pytest
import tokenizers

from ray_bpe.corpus import blocks
from ray_bpe.corpus.listing import list_files
from ray_bpe.corpus.reader import Reader
from ray_bpe.corpus.splits import Segment, Split, segments_of
from ray_bpe.corpus.totals import Totals
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.cuts import TokenCuts
from ray_bpe.pretokenize.normalizer import normalizable_codes
from ray_bpe.pretokenize.pieces import ADDED, SPECIAL, TEXT, AddedToken
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.pretokenize.separator import Separator
from ray_bpe.settings.inputs import ReadOptions

import naive
from texts import PATTERNS

THEIRS = {"nfc": tokenizers.normalizers.NFC(), "nfkc": tokenizers.normalizers.NFKC()}
each_form = pytest.mark.parametrize("form", THEIRS)
LETTERS = [
    *"aab<>_1.   \n",
    "é",
    "e",
    "\u0301",
    "\u0323",
    "＜",
    "\xa0",
    "\u3000",
    "¨",
    "中",
    "\u0338",
]


def normalized(form, texts):
    pieces = Separator(Recipe((), form), []).separate(Strings.of_texts(texts))
    return [text.decode() for text in Strings(pieces.strings.data, pieces.documents).to_list()]


def assert_normalized_alike(form, texts):
    for text, ours in zip(texts, normalized(form, texts), strict=True):
        assert ours == THEIRS[form].normalize_str(text), ascii(text)


@each_form
def test_every_code_point_is_normalized_as_by_hugging_face(form):
    """Each stands between marks of the highest and lowest class, which shows its own class."""
    codes = [*range(0xD800), *range(0xE000, 0x110000)]
    context = {True: "a\u0345{0}\u0334{0}", False: "{0}"}
    texts = [context[code < 0x20000].format(chr(code)) for code in codes]
    assert_normalized_alike(form, ["".join(texts[i : i + 500]) for i in range(0, len(texts), 500)])


@each_form
def test_every_decomposition_is_composed_as_by_hugging_face(form):
    characters = [c for c in map(chr, range(0x30000)) if not unicodedata.is_normalized("NFKD", c)]
    assert_normalized_alike(form, [unicodedata.normalize("NFKD", c) for c in characters])


@each_form
def test_sequences_of_marks_are_normalized_as_by_hugging_face(form, rng):
    marks = [c for c in map(chr, range(0x20000)) if unicodedata.combining(c)]
    composed = [c for c in map(chr, normalizable_codes()) if unicodedata.decomposition(c)]
    texts = []
    for _ in range(10_000):
        some = "".join(rng.sample(composed, 2))
        kinds = [*some, *unicodedata.normalize("NFKD", some), *rng.sample(marks, 3)]
        kinds += rng.sample([*"가각\u1100\u1161\u11a8ㅏｶﾞ\u0f73\u0344\u09c7\u09be", "x" * 70], 3)
        texts.append("".join(rng.choices(kinds, k=rng.randint(0, 12))))
    assert_normalized_alike(form, texts)


def test_characters_newer_than_unicode_9_stay_as_they_are():
    texts = ["㋿", "a\u1df9\u0301", "\U00011935\U00011930"]
    assert all(unicodedata.normalize("NFKC", text) != text for text in texts)
    assert normalized("nfkc", texts) == texts


def random_case(rng):
    """Returns a form, tokens, and a function that makes text for them."""
    form, letters = rng.choice([None, "nfc", "nfkc"]), rng.sample(LETTERS, rng.randint(2, 8))
    contents = [
        "".join(rng.choices(letters, k=rng.randint(1, 4))) for _ in range(rng.choice([1, 3, 12]))
    ]
    # Which of two tokens with one normal form wins is not defined in Hugging Face.
    contents = {unicodedata.normalize("NFKC", content): content for content in contents}.values()
    odds = [0.5, *rng.choices([0, 0.4], k=4)]
    tokens = [AddedToken(content, *(rng.random() < p for p in odds)) for content in contents]
    parts = [*letters, *contents, " ", "x"]
    return form, tokens, lambda longest: "".join(rng.choices(parts, k=rng.randint(0, longest)))


def listed(pieces):
    texts = [text.decode() for text in pieces.strings.to_list()]
    firsts = np.searchsorted(pieces.strings.offsets, pieces.documents)
    assert np.array_equal(pieces.strings.offsets[firsts], pieces.documents)
    found = list(zip(texts, pieces.kinds.tolist(), strict=True))
    return [found[first:end] for first, end in pairwise(firsts)]


class Recorder:
    """A pre-tokenizer for Hugging Face that notes the text between tokens."""

    def pre_tokenize(self, text):
        self.splits = text.get_splits()


def their_separator(form, tokens):
    theirs, recorder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?")), Recorder()
    theirs.normalizer = THEIRS.get(form)
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(recorder)
    theirs.add_tokens([tokenizers.AddedToken(**token._asdict()) for token in tokens])
    by_id = {
        theirs.token_to_id(t.content): (t.content, SPECIAL if t.special else ADDED) for t in tokens
    }

    def separate(text):
        theirs.encode(text)
        return [by_id[found[0].id] if found else (part, TEXT) for part, _, found in recorder.splits]

    return separate


def test_pieces_equal_those_of_hugging_face(rng):
    for _ in range(1200):
        form, tokens, make_text = random_case(rng)
        # Hugging Face panics when such a token lies within what another has swallowed.
        if any(t.rstrip for t in tokens):
            tokens = [t._replace(lstrip=t.lstrip and not t.content.isspace()) for t in tokens]
        ours, theirs = Separator(Recipe((), form), tokens), their_separator(form, tokens)
        documents = [make_text(40) for _ in range(4)]
        pieces = ours.separate(Strings.of_texts(["ignored", *documents]).between(1, 5))
        found = listed(pieces)
        assert found == list(map(theirs, documents)), (form, tokens, documents)
        texts = "\0".join(text for document in found for text, kind in document if kind == TEXT)
        assert not any(special in texts.encode() for special in ours.specials)


def test_every_cut_leaves_the_pieces_alone(rng):
    tried = 0
    for _ in range(700):
        form, tokens, make_text = random_case(rng)
        separator, data = Separator(Recipe((), form), tokens), make_text(25).encode()
        rules = TokenCuts(separator)

        def cuts(data, offered, rules=rules):
            is_cut = np.array([offered and byte & 0xC0 != 0x80 for byte in data + b" "])
            rules.adjust(data, is_cut)
            return is_cut

        (whole,) = listed(separator.separate(Strings.of([data])))
        is_cut, is_added = cuts(data, True), cuts(data, False)
        for at in range(1, len(data)):
            case = form, tokens, data[:at], data[at:]
            origin = max(0, at - rules.margin)
            if origin < at:
                assert cuts(data[origin : at + rules.margin], True)[at - origin] == is_cut[at]
            if not is_cut[at]:
                continue
            tried += 1
            left, right = listed(separator.separate(Strings.of([data[:at], data[at:]])))
            assert right[0][1] == SPECIAL or (left[-1][1] != SPECIAL and not is_added[at]), case
            if left[-1][1] == right[0][1] == TEXT:
                assert left[-1][0][-1] == data[:at].decode()[-1], case
                assert right[0][0][0] == data[at:].decode()[0], case
                left[-1] = left[-1][0] + right.pop(0)[0], TEXT
            assert left + right == whole, case
    assert tried > 3000


def test_normal_text_and_plain_specials_are_not_copied():
    documents = Strings.of_texts(["é<s>हिन्दी বাংলা", "", "中"])
    separator = Separator(Recipe((), "nfc"), ["<s>"])
    assert separator.separate(documents).strings.data is documents.data
    assert not separator.has_lookalikes


def test_stored_settings_grow_only_with_what_is_new():
    assert Separator(Recipe(), ["b", AddedToken("a")]).stored_settings() == {
        "special_tokens": ["a", "b"]
    }
    cases = [(form, AddedToken("a")) for form in (None, "nfc", "nfkc")]
    flags = AddedToken._field_defaults
    cases += [(None, AddedToken("a", **{name: not value})) for name, value in flags.items()]
    stored = {str(Separator(Recipe((), form), [token]).stored_settings()) for form, token in cases}
    assert len(stored) == len(cases)


def test_a_lookalike_is_told_from_the_token():
    tokens = ["<s>", AddedToken("ab", special=False, single_word=True)]
    pretokenizer = Pretokenizer(Recipe((r"[a-z<>]+",), "nfkc"), tokens)
    pieces = pretokenizer.separator.separate(Strings.of_text("1ab ＜s＞ ab <s>"))
    pretokens = pretokenizer.pretokenize_pieces(pieces)
    assert pretokens.to_list() == b"1|ab| |<s>| |ab| |<s>".split(b"|")
    assert np.array_equal(pieces.tokens_among(pretokens), [[5, 7], [1, 0]])
    assert pieces.text_only(pretokens).to_list() == b"1|ab| |<s>| | ".split(b"|")
    assert pretokenizer.separator.has_lookalikes and not pretokenizer.separator.specials


def read(path, pretokenizer, size=10**9, excerpt=None):
    reader, words, totals, reading = Reader(pretokenizer), Counter(), Totals(), ReadOptions()
    for segment in segments_of(list_files([str(path)], {}), reading, size):
        for pretokens in reader.pretokens(
            Split((Segment(*segment[:3], excerpt),), reading), totals
        ):
            words.update(w for w in pretokens.to_list() if w not in pretokenizer.specials)
    return words, totals.bytes, totals.documents


def test_the_reader_counts_alike_for_any_splits(rng, tmp_path):
    for case in range(120):
        form, tokens, make_text = random_case(rng)
        (path := tmp_path / f"{case}.txt").write_bytes((text := "x" + make_text(150)).encode())
        pieces = Separator(Recipe((), form), tokens).separate(Strings.of_text(text))
        (pieces,) = listed(pieces)
        words = naive.count([part for part, kind in pieces if kind == TEXT], PATTERNS["gpt2"])
        size = sum(len(part.encode()) for part, kind in pieces if kind != SPECIAL)
        documents = sum(key for key, _ in groupby(kind != SPECIAL for _, kind in pieces))
        pretokenizer = Pretokenizer(Recipe((PATTERNS["gpt2"],), form), tokens)
        assert read(path, pretokenizer, rng.randint(5, 60)) == (words, size, documents)


@pytest.mark.parametrize("block_bytes", [64, 1 << 20])
def test_an_excerpt_is_measured_before_normalising(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    (path := tmp_path / "a.txt").write_text(" ａａ b" * 100 + " ｃｃ d" * 100, "utf-8")
    pretokenizer = Pretokenizer(Recipe((PATTERNS["gpt2"],), "nfkc"), [])
    words = {b" aa": 9, b" b": 10, b" cc": 20, b" d": 20}
    assert read(path, pretokenizer, excerpt=(9 * 90 + 5, 9 * 120)) == (words, 147, 1)
