"""`ray-bpe eval`, against the naive encoder."""

import gzip
import json
import random
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import regex

import ray_bpe
from ray_bpe.corpus import blocks
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.evaluation.figures import evaluated
from ray_bpe.evaluation.page import spans_of
from ray_bpe.evaluation.table import render_table
from ray_bpe.evaluation.usage import OwnTokenizer, Usage
from ray_bpe.jobs.evaluate import Evaluate
from ray_bpe.jobs.prune import Prune
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import make_spec
from ray_bpe.settings.specs import EvalSpec, PruneSpec
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Merge, Model

import naive
from helpers import END, run_cli, spelled, tokenizer_files

PARTS = [
    *["the", "then", "it's", "aaaa", "12345", "a1b2", "x.y", "привет", "日本語", "हिन्दी", "😀"],
    *[" ", " ", " ", "  ", "\n", "\r\n", "\t", "\u3000", "\xa0", "\x1c", "\x1b[2J", "\x80", "\0"],
]
HOSTILE = "</script><img src=x onerror=alert(1)>&amp;\"'</style></div><!--"


def made_up(seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randint(1, 60))) for _ in range(30)]


DOCUMENTS = made_up(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The documents as `text.txt`, and tokenizers trained on others."""
    folder = tmp_path_factory.mktemp("eval")
    (folder / "text.txt").write_bytes(END.join(DOCUMENTS).encode())
    (folder / "train.txt").write_bytes(END.join(made_up(0)).encode())
    for name, settings in {
        "gpt2": {},
        "o200k": {"pattern": "o200k", "special_tokens": ["<|other|>"]},
        "custom": {"regex": r"\s*\S+|\s+"},
        "unicode": {"unit": "unicode", "primary_vocab_ratio": 0.7},
    }.items():
        settings |= {"vocab_size": 370, "output": folder / name, "no_checkpoint": True}
        ray_bpe.train(folder / "train.txt", **settings)
    return folder


def evaluation(tokenizers, inputs=None, **settings):
    return Evaluate(make_spec(EvalSpec, inputs=inputs, **settings), list(map(str, tokenizers)))


def quoting(folder):
    return {"html": folder / "page.html", "samples": True}


def naive_tokens(tokenizer, merges=None):
    rules = spelled(tokenizer)[:merges]
    tokens = Counter()
    for word, count in naive.count(DOCUMENTS, tokenizer.pattern).items():
        tokens.update(naive.encode(word, rules) * count)
    return tokens


@pytest.mark.parametrize("name", ["gpt2", "o200k", "custom"])
def test_figures_equal_the_naive_ones(folder, name):
    # The second tokenizer's special token separates documents for the first as well.
    report = evaluation([folder / name, folder / "gpt2"], folder / "text.txt").run()
    figures, tokenizer = report.tokenizers[0].total, ray_bpe.load(folder / name)
    tokens, ids = naive_tokens(tokenizer), tokenizer.vocab
    words = sum(len(regex.findall(r"\P{White_Space}+", document)) for document in DOCUMENTS)
    size = len("".join(DOCUMENTS).encode())
    assert (figures.bytes, figures.documents, figures.words) == (size, len(DOCUMENTS), words)
    assert figures.tokens == tokens.total()
    assert figures.bytes_per_token == size / tokens.total()
    assert figures.tokens_per_word == tokens.total() / words
    assert figures.vocab_used == len(tokens) / (tokenizer.vocab_size - 1)
    assert figures.round_trips
    for listed, key in (figures.longest, lambda t: -len(t)), (figures.rarest, tokens.get):
        expected = sorted(sorted(tokens, key=ids.get), key=key)[:10]
        assert [(t.id, t.hex, t.length, t.count) for t in listed] == [
            (ids[token], token.hex(), len(token), tokens[token]) for token in expected
        ]
    sizes = 257, 267, 279, 292, 304, 318, 332, 347, 362, 370
    assert figures.curve == [(size, naive_tokens(tokenizer, size - 257).total()) for size in sizes]


def test_the_curve_of_unicode_units_is_that_of_fewer_merges(folder):
    curve = evaluation([folder / "unicode"], folder / "text.txt").run().tokenizers[0].total.curve
    model = ray_bpe.load(folder / "unicode")._model
    assert len(curve) > 2
    for size, tokens in curve:
        kept = len(model.merges) - (len(model.tokens) - size)
        dropped = {merge.result for merge in model.merges[kept:]}
        vocabulary = tuple(b"" if i in dropped else t for i, t in enumerate(model.tokens))
        smaller = ray_bpe.Tokenizer(replace(model, tokens=vocabulary, merges=model.merges[:kept]))
        assert tokens == sum(map(len, smaller.encode_batch(DOCUMENTS)))


@pytest.mark.parametrize(
    ("merges", "whole_words"),
    [
        ([(97, 98, 256), (98, 99, 257), (256, 99, 258), (97, 257, 258)], False),
        ([(256, 99, 258), (97, 98, 256), (98, 99, 257)], False),
        ([(97, 98, 256), (98, 99, 257)], True),
    ],
)
def test_there_is_no_curve_where_it_would_be_a_guess(merges, whole_words):
    tokens = (*Model.untrained(Recipe()).tokens, b"ab", b"bc", b"abc")
    model = Model(
        tokens, tuple(Merge(*m, 0) for m in merges), {}, Recipe(), whole_words=whole_words
    )
    usage = Usage.empty(len(tokens))
    usage.frequencies[258] = 1
    vocabulary = OwnTokenizer(model).vocabulary()
    assert evaluated("edited", vocabulary, {"text": usage}, 1, False).total.curve is None


@pytest.mark.parametrize(("workers", "split_size"), [(1, 23), (3, 101), (2, 2000)])
def test_workers_splits_and_blocks_change_nothing(folder, monkeypatch, workers, split_size):
    def outputs(**settings):
        tokenizers = [folder / name for name in ("gpt2", "o200k", "custom")]
        made = evaluation(tokenizers, folder / "text.txt", **quoting(folder), **settings)
        report = made.run()
        return report, made.page(report)

    expected = outputs(workers=1)
    assert outputs(workers=workers, split_size=split_size) == expected
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4 * split_size)
    assert outputs()[0] == expected[0]


def test_named_sources_in_every_format(folder, tmp_path):
    lines = "".join(json.dumps({"body": document}) + "\n" for document in DOCUMENTS)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    pq.write_table(pa.table({"text": DOCUMENTS}), tmp_path / "a.parquet", row_group_size=7)
    sources = [
        {"name": "text", "paths": folder / "text.txt", "weight": 5},
        {"name": "jsonl", "paths": tmp_path / "a.jsonl.gz", "text_field": "body"},
        {"name": "parquet", "paths": tmp_path / "a.parquet"},
    ]
    (found,) = evaluation([folder / "gpt2"], sources=sources, split_size=500).run().tokenizers
    assert found.sources["text"] == found.sources["jsonl"] == found.sources["parquet"]
    assert found.total.tokens == 3 * found.sources["text"].tokens
    assert found.total.vocab_used == found.sources["text"].vocab_used


def test_the_pattern_is_for_formats_that_store_none(folder):
    tokenizers = [folder / "o200k", folder / "o200k/tokenizer.tiktoken", folder / "gpt2"]
    with pytest.raises(ConfigError, match="--pattern"):
        evaluation(tokenizers, folder / "text.txt").run()
    whole, bare, other = (
        evaluation(tokenizers, folder / "text.txt", pattern="o200k").run().tokenizers
    )
    assert (whole.pattern, bare.pattern, other.pattern) == ("o200k", "o200k", "gpt2")
    assert (bare.total.tokens, bare.total.rarest) == (whole.total.tokens, whole.total.rarest)


def test_a_wrong_encoding_fails_the_round_trip(folder, monkeypatch):
    def shuffled(*args, encode=Encoder.encode_each):
        ids, offsets = encode(*args)
        return np.sort(ids), offsets

    monkeypatch.setattr(Encoder, "encode_each", shuffled)
    report = evaluation([folder / "gpt2"], folder / "text.txt").run()
    assert not report.tokenizers[0].total.round_trips
    assert render_table(report).splitlines()[1].endswith("NO")


def test_bad_text_is_refused_or_reported(folder, tmp_path, caplog):
    (path := tmp_path / "bad.txt").write_bytes(b"one two\xff three " * 20)
    with pytest.raises(InputError, match="--on-invalid"):
        evaluation([folder / "gpt2"], path).run()
    report = evaluation([folder / "gpt2"], path, on_invalid="skip", split_size=16, workers=3).run()
    assert report.sources[str(path)].skipped_bytes == 20
    assert report.sources[str(path)].first_problem.endswith("at byte 7")
    assert report.tokenizers[0].total.words == 60
    assert "skipped bytes: 20" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "--input"),
        ({"samples": True}, "--html"),
        ({"inputs": ["a.txt", "a.txt"]}, "given twice"),
        ({"sources": [{"name": "a"}]}, "no paths"),
        ({"sources": [{"name": "a", "paths": "a.txt", "max_bytes": 9}]}, "max_bytes"),
    ],
)
def test_refusals(folder, settings, message):
    with pytest.raises(ConfigError, match=message):
        evaluation([folder / "gpt2"], **settings).run()


def test_sources_without_words_or_text(folder, tmp_path):
    (path := tmp_path / "a.txt").write_text(f" \n{END}")
    assert evaluation([folder / "gpt2"], path).run().tokenizers[0].total.tokens_per_word is None
    path.write_text(END * 2)
    with pytest.raises(InputError, match="has no text"):
        evaluation([folder / "gpt2"], path).run()


def test_a_lone_byte_has_length_one_and_controls_are_escaped(folder, tmp_path):
    (path := tmp_path / "\x1b[2J.txt").write_text("À\x1b", "utf-8")
    made = evaluation([folder / "gpt2"], path, **quoting(tmp_path))
    report = made.run()
    lone = {"id": 128, "text": None, "hex": "80", "length": 1, "count": 1, "documents": 1}
    assert lone in msgspec.to_builtins(report.tokenizers[0].total.longest)
    table, page = render_table(report), made.page(report)
    assert r'"\x1b" (1) "\x80" (1) "\xc3" (1)' in table
    assert r"\x80</code> <small>1<" in page
    assert "\x1b" not in table + page


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_text_tokens_and_names_stay_text_in_the_page(tmp_path):
    (path := tmp_path / "<img src=y onload=z>.txt").write_text(HOSTILE)
    name = tmp_path / "<script>alert(2)"
    ray_bpe.train(path, regex=".+", vocab_size=400, output=name, no_checkpoint=True)
    made = evaluation([name], path, **quoting(tmp_path))
    page = made.page(made.run())
    parsed = Parsed(page)
    assert not parsed.tags & {"script", "img", "link", "a", "iframe"}
    assert not parsed.attributes & {"src", "href", "onerror", "onload"}
    assert "url(" not in page and "@import" not in page
    assert {HOSTILE, HOSTILE[:40] + "…", str(path), str(name)} <= set(parsed.texts)


def test_a_sample_passes_over_a_header(folder, tmp_path):
    (path := tmp_path / "a.txt").write_text("licence\n" * 100 + "本文です\n" * 1000, "utf-8")
    made = evaluation([folder / "gpt2"], path)
    assert "↵" not in made.page(made.run())  # unless asked, the page quotes nothing
    made = evaluation([folder / "gpt2"], path, **quoting(tmp_path))
    text = "".join(Parsed(made.page(made.run())).texts)
    assert text.count("本文です↵") == 8
    assert "licence↵" not in text


def test_a_character_that_tokens_share_stays_whole():
    tokens = [b"a\xe6", b"\x97\xa5\xe6\x9c\xac", b"b"]
    assert list(spans_of([0, 1, 2], tokens)) == [
        ([0], [0], [("a", False)]),
        ([0, 1], [0, 1, 1], [("日", False)]),
        ([1], [1], [("本", False)]),
        ([2], [2], [("b", False)]),
    ]


def test_ray_prints_the_same_json_as_threads(cluster, folder, tmp_path):
    inputs = ["--input", "text.txt", "--input", "train.txt"]
    command = ["eval", "gpt2", "o200k", *inputs, "--json", "--samples", "--html"]
    threads = run_cli(*command, tmp_path / "threads.html", cwd=folder).stdout
    on_ray = ["--address", cluster.address, "--workers", 2, "--split-size", 1000]
    assert run_cli(*command, tmp_path / "ray.html", *on_ray, cwd=folder).stdout == threads
    assert (tmp_path / "ray.html").read_bytes() == (tmp_path / "threads.html").read_bytes()
    assert threads.isascii() and threads.rstrip("\n").isprintable()
    figures = json.loads(threads)["tokenizers"][0]["sources"]["text.txt"]
    assert figures["tokens"] == naive_tokens(ray_bpe.load(folder / "gpt2")).total()


def test_a_text_field_for_plain_text_is_a_mistake(folder):
    command = ["eval", "gpt2", "--input", "text.txt", "--text-field", "body"]
    assert "--format" in run_cli(*command, cwd=folder, code=2).stderr


def test_ray_prunes_as_threads_do(cluster, folder, tmp_path):
    on_ray = {"address": cluster.address, "workers": 2, "split_size": 1000}
    for name, engine in {"threads": {"workers": 1}, "ray": on_ray}.items():
        settings = {"inputs": folder / "text.txt", "vocab_size": 320, "output": tmp_path / name}
        Prune(
            make_spec(PruneSpec, tokenizer=folder / "gpt2", min_documents=2, **settings, **engine)
        ).run()
    assert tokenizer_files(tmp_path / "ray") == tokenizer_files(tmp_path / "threads")
