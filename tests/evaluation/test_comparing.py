"""`ray-bpe eval` on recipes, other kinds of tokenizer and many sources, against their libraries."""

import io
import json
import random
import sys
from collections import Counter
from dataclasses import replace
from itertools import product

import msgspec
import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

import ray_bpe
from ray_bpe.corpus import blocks
from ray_bpe.errors import ConfigError, FormatError, InputError
from ray_bpe.evaluation.table import render_table
from ray_bpe.evaluation.usage import unreachable_ids
from ray_bpe.formats import foreign
from ray_bpe.jobs.evaluate import Evaluate
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import make_spec
from ray_bpe.settings.specs import EvalSpec
from ray_bpe.tokenizer.model import Merge, Model

from helpers import END, run_cli

PARTS = [*["the", "then", "it's", "12345", "привет", "日本語", "e\u0301", "ﬁ"], *"   \n.", "    "]


def made_up(seed, count=25):
    rng = random.Random(seed)
    return ["a" + "".join(rng.choices(PARTS, k=rng.randint(0, 80))) for _ in range(count)]


DOCUMENTS = made_up(1)


def hugging_face(model, trainer, normalizer, pre_tokenizer, decoder):
    made = tokenizers.Tokenizer(model)
    made.normalizer, made.pre_tokenizer, made.decoder = normalizer, pre_tokenizer, decoder
    made.train_from_iterator(made_up(0), trainer)
    return made


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The documents as `text.txt`, and a folder for each kind of tokenizer."""
    folder = tmp_path_factory.mktemp("comparing")
    (folder / "text.txt").write_bytes(END.join(DOCUMENTS).encode())
    ray_bpe.train(folder / "text.txt", vocab_size=330, output=folder / "bpe", no_checkpoint=True)
    recipe = {"pattern": "deepseek3", "normalize": "nfkc", "added_tokens": ["  ", "'s", "fi"]}
    settings = {"vocab_size": 300, "output": folder / "recipe", "no_checkpoint": True}
    ray_bpe.train(folder / "text.txt", **recipe, **settings)
    common = {"special_tokens": ["[UNK]", END], "show_progress": False}
    wordpiece = hugging_face(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer(vocab_size=90, **common),
        *(normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()),
    )
    unigram = hugging_face(
        models.Unigram(),
        trainers.UnigramTrainer(vocab_size=60, unk_token="[UNK]", **common),
        *(normalizers.NFKC(), pre_tokenizers.Metaspace(), decoders.Metaspace()),
    )
    unigram.enable_truncation(5)
    unigram.enable_padding(length=500)
    for name, made in {"wordpiece": wordpiece, "unigram": unigram}.items():
        (folder / name).mkdir()
        made.save(str(folder / name / "tokenizer.json"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(made_up(0)),
        model_writer=(model := io.BytesIO()),
        vocab_size=50,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
    )
    (folder / "sentencepiece").mkdir()
    (folder / "sentencepiece/tokenizer.model").write_bytes(model.getvalue())
    return folder


def usages(job):
    job.plan()
    return job.work()


def evaluation(paths, inputs, **settings):
    return Evaluate(make_spec(EvalSpec, inputs=inputs, **settings), list(map(str, paths)))


def their_ids(path, documents=DOCUMENTS):
    if (path / "tokenizer.model").exists():
        return sentencepiece.SentencePieceProcessor(str(path / "tokenizer.model")).encode(documents)
    theirs = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
    theirs.no_padding()
    theirs.no_truncation()
    return [theirs.encode(document, add_special_tokens=False).ids for document in documents]


def assert_counts_are_theirs(folder, path, monkeypatch, sizes=(19, 150, 10**6)):
    encoded = their_ids(path)
    uses = Counter(i for ids in encoded for i in ids)
    documents = Counter(i for ids in encoded for i in set(ids))
    words = sum(len(document.split()) for document in DOCUMENTS)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 128)
    for size in sizes:
        settings = {"split_size": size, "workers": 2, "special_tokens": [END]}
        ((usage,),) = (
            u.values() for u in usages(evaluation([path], folder / "text.txt", **settings))
        )
        assert Counter(dict(enumerate(usage.frequencies.tolist()))) == uses
        assert Counter(dict(enumerate(usage.document_frequencies.tolist()))) == documents
        assert (usage.totals.documents, usage.words) == (len(DOCUMENTS), words)
        assert usage.totals.bytes == len("".join(DOCUMENTS).encode())
    return usage


@pytest.mark.parametrize(
    ("kind", "round_trips", "changes_text"),
    [
        ("bpe", True, False),
        ("recipe", True, True),
        ("unigram", True, True),
        ("sentencepiece", True, True),
        ("wordpiece", False, True),
    ],
)
def test_each_kind_counts_as_its_library_does(folder, monkeypatch, kind, round_trips, changes_text):
    usage = assert_counts_are_theirs(folder, folder / kind, monkeypatch)
    assert (usage.round_trips, usage.changes_text) == (round_trips, changes_text)


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-cased",
        "google-t5/t5-small",
        "EleutherAI/pythia-70m",
    ],
)
def test_a_real_tokenizer_counts_as_its_library_does(folder, tmp_path, monkeypatch, name):
    try:
        tokenizers.Tokenizer.from_pretrained(name).save(str(tmp_path / "tokenizer.json"))
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    assert_counts_are_theirs(folder, tmp_path, monkeypatch, sizes=[1000])


def test_words_are_counted_once_wherever_the_cuts_fall(folder, tmp_path):
    path = folder / "text.txt"
    ray_bpe.train(path, regex=r"(?s).", vocab_size=258, output=tmp_path / "o", no_checkpoint=True)
    total = evaluation([tmp_path / "o"], path, split_size=7).run().tokenizers[0].total
    assert total.words == sum(len(document.split()) for document in DOCUMENTS)


def test_all_kinds_give_one_report_on_threads_and_on_ray(folder, tmp_path):
    command = ["eval", "recipe", "unigram", "sentencepiece/tokenizer.model", "--input", "text.txt"]
    threads = run_cli(
        *command, "--json", "--samples", "--html", tmp_path / "a.html", cwd=folder
    ).stdout
    on_ray = ["--json", "--address", "local", "--workers", 2, "--split-size", 1000]
    assert run_cli(*command, *on_ray, cwd=folder).stdout == threads
    kinds = [tokenizer["kind"] for tokenizer in json.loads(threads)["tokenizers"]]
    assert kinds == ["BPE", "Hugging Face Unigram", "SentencePiece"]
    assert "▁" in (tmp_path / "a.html").read_text("utf-8")


@pytest.mark.parametrize("kind", ["unigram", "sentencepiece"])
def test_unknown_tokens_are_counted_and_told(folder, tmp_path, caplog, kind):
    (path := tmp_path / "a.txt").write_text("the ☃ then ☃", "utf-8")
    report = evaluation([folder / kind], path).run()
    assert report.tokenizers[0].total.unknown_tokens == 2
    assert render_table(report).splitlines()[1].endswith("NO")
    assert "2 unknown tokens" in caplog.text


@pytest.mark.parametrize("kind", ["unigram", "sentencepiece"])
def test_a_missing_library_is_named_with_its_command(folder, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ConfigError, match=r"pip install '(tokenizers|sentencepiece)<1'$"):
        evaluation([folder / kind], folder / "text.txt").run()


@pytest.mark.parametrize("name", ["unigram/tokenizer.json", "sentencepiece/tokenizer.model"])
def test_a_truncated_file_is_named(folder, tmp_path, name):
    (path := tmp_path / (folder / name).name).write_bytes((folder / name).read_bytes()[:300])
    with pytest.raises(FormatError, match=path.name):
        evaluation([path], folder / "text.txt").run()


def test_a_document_too_long_for_another_library_is_refused(folder, monkeypatch):
    monkeypatch.setattr(foreign, "MAX_DOCUMENT_BYTES", 1000)
    with pytest.raises(InputError, match="--separator"):
        settings = {"split_size": 100, "separator": "none"}
        evaluation([folder / "sentencepiece"], folder / "text.txt", **settings).run()


def test_each_tokenizer_without_a_pattern_gets_its_own(folder):
    ranks = "bpe/tokenizer.tiktoken"
    command = ["eval", ranks, "bpe", ranks, "--input", "text.txt", "--json"]
    patterns = ["--pattern", "llama3", "--pattern", "qwen2"]
    forms = ["--normalize", "none", "--normalize", "nfc"]
    report = json.loads(run_cli(*command, *patterns, *forms, cwd=folder).stdout)
    recipes = [(t["pattern"], t["normalize"]) for t in report["tokenizers"]]
    assert recipes == [("llama3", None), ("gpt2", None), ("qwen2", "nfc")]
    report = json.loads(run_cli(*command, "--step", "deepseek3", *forms[2:], cwd=folder).stdout)
    assert [t["pattern"] for t in report["tokenizers"]] == ["deepseek3", "gpt2", "deepseek3"]
    refusal = run_cli(*command, *patterns, "--pattern", "gpt2", cwd=folder, code=2).stderr
    assert "3 patterns for 2 tokenizers" in refusal


def test_parallel_sources_get_relative_tokens_and_gini(folder, tmp_path):
    texts = {name: "".join(made_up(i, 1 + i)) for i, name in enumerate(["1e3", "007", "日本語"])}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    sources = [{"name": name, "paths": tmp_path / name} for name in texts]
    report = evaluation([folder / "bpe"], None, sources=sources, parallel=True).run()
    costs = list(map(len, their_ids(folder / "bpe", list(texts.values()))))
    gini = sum(abs(a - b) for a, b in product(costs, costs)) / (2 * len(costs) * sum(costs))
    parity = report.tokenizers[0].parity
    assert list(parity.relative_tokens.values()) == [cost / min(costs) for cost in costs]
    assert parity.gini == pytest.approx(gini)
    *_, ratios, relative = (table.splitlines()[1:] for table in render_table(report).split("\n\n"))
    assert ratios[0].split() == ["1e3", f"{len(texts['1e3'].encode()) / costs[0]:.3f}"]
    assert [line.split()[0] for line in relative] == [*texts, "(Gini)"]
    assert len(relative[2]) + len("日本語") == len(relative[0])  # each of these takes two cells
    with pytest.raises(ConfigError, match="--parallel"):
        evaluation([folder / "bpe"], folder / "text.txt", parallel=True).run()


def test_tokens_that_never_occur_or_come_from_few_documents(folder):
    made = evaluation([folder / "bpe"], folder / "text.txt", split_size=50, rare_documents=9)
    waste = made.run().tokenizers[0].waste
    documents = Counter(i for ids in their_ids(folder / "bpe") for i in set(ids))
    assert waste.unused.ids == [i for i in range(329) if i not in documents]
    assert waste.in_few_documents.ids == sorted(i for i, n in documents.items() if n < 9) != []
    assert waste.unreachable.ids == [0xC0, 0xC1, *range(0xF5, 0x100)]


def test_a_token_that_other_merges_forestall_is_unreachable():
    tokens = (*Model.untrained(Recipe()).tokens, b"ab", b"bc", b"abc", b"xy", b"\xe6a", b"\xe0\xa4")
    merges = (97, 98, 256), (98, 99, 257), (97, 257, 258), (0xE6, 97, 260), (0xE0, 0xA4, 261)
    model = Model(tokens, tuple(Merge(*merge, 0) for merge in merges), {}, Recipe())
    assert [i for i in unreachable_ids(model) if i > 255] == [258, 259, 260]
    assert [i for i in unreachable_ids(replace(model, whole_words=True)) if i > 255] == [260]


def test_a_byte_level_file_that_we_cannot_hold_shows_its_tokens_as_text(folder, tmp_path):
    theirs = tokenizers.Tokenizer.from_file(str(folder / "bpe/tokenizer.json"))
    theirs.normalizer = normalizers.Lowercase()
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours, foreign = evaluation([folder / "bpe", tmp_path], folder / "text.txt").run().tokenizers
    assert foreign.kind == "Hugging Face BPE"
    assert msgspec.structs.replace(ours.total, curve=None) == foreign.total


def test_there_is_no_curve_if_a_merge_makes_an_added_token(folder, tmp_path):
    theirs = tokenizers.Tokenizer.from_file(str(folder / "bpe/tokenizer.json"))
    assert theirs.token_to_id("the") is not None
    theirs.add_tokens(["the"])
    theirs.save(str(tmp_path / "tokenizer.json"))
    (found,) = evaluation([tmp_path], folder / "text.txt").run().tokenizers
    assert (found.kind, found.total.curve) == ("BPE", None)
    assert found.total.tokens == sum(map(len, their_ids(tmp_path)))


def test_a_tokenizer_that_loses_text_is_not_the_best(folder):
    inputs = [folder / "text.txt", folder / "bpe/merges.txt"]
    names = [str(folder / name) for name in ("wordpiece", "recipe")]
    made = Evaluate(make_spec(EvalSpec, inputs=inputs), names)
    report = made.run()
    lossy, whole = (tokenizer.total for tokenizer in report.tokenizers)
    assert lossy.tokens < whole.tokens and whole.round_trips and not lossy.round_trips
    page = made.page(report)
    assert f'class="best">{whole.bytes_per_token:.3f}' in page
    rows = [row.partition("</th>")[0] for row in page.split('<tr class="best">')[1:]]
    assert len(rows) == 3 and all(names[1] in row for row in rows)
