"""`ray-bpe prune`, against the paper's loop written out."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import tokenizers

import ray_bpe
from ray_bpe.cli import cli
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.tokenizer.model import Conventions, Merge
from ray_bpe.tokenizer.tokenizer import Tokenizer

from format_cases import (
    HARD_TEXTS,
    PIECES,
    handmade,
    huggingface_ids,
    huggingface_of,
    our_ids,
    random_texts,
    read,
    save,
    tiktoken_ids,
    train,
)
from helpers import END, ROOT, tokenizer_files

PLAIN = [piece for piece in PIECES if not piece.startswith("<|")]
DOCUMENTS = random_texts("to prune", 60, PLAIN)


def prune(tokenizer, folder, *flags, documents=DOCUMENTS, name="new"):
    """Return the pruned model, and each of its ids' old id."""
    (corpus := folder / "corpus.txt").write_bytes(END.join(documents).encode())
    arguments = [tokenizer, "--input", corpus, "--special", END, "-o", folder / name, *flags]
    cli.commands["prune"].main(list(map(str, arguments)), standalone_mode=False)
    return read(folder / name), json.loads((folder / name / "id_map.json").read_bytes())["old_ids"]


def naive_prune(model, documents, size, min_documents=0):
    """Return the ids that stay."""
    counts, seen_in = Counter(), defaultdict(set)
    for document, ids in enumerate(our_ids(model, documents)):
        counts.update(ids)
        for i in ids:
            seen_in[i].add(document)
    kept = set(range(len(model.tokens)))
    operands = {result: (left, right) for left, right, result, _ in model.merges}
    while True:
        inner = {i for pair in operands.values() for i in pair} | set(model.named.values())
        leaves = [i for i in kept - inner if len(model.tokens[i]) > 1]
        rare = [i for i in leaves if len(seen_in[i]) < min_documents]
        if not rare and len(kept) <= size:
            return sorted(kept)
        leaf = min(rare or leaves, key=lambda i: (counts[i], -i))
        kept.remove(leaf)
        for operand in operands.pop(leaf, ()):
            counts[operand] += counts[leaf]
            seen_in[operand] |= seen_in[leaf]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    save(train(random_texts("to train", 300), size=500), folder := tmp_path_factory.mktemp("old"))
    return folder


@pytest.mark.parametrize("unit", ["byte", "unicode"])
def test_it_equals_the_naive_loop(unit, rng, tmp_path):
    for _ in range(6):
        pieces = rng.sample(PLAIN, rng.randint(4, 25))
        model = train(random_texts(rng.random(), 100, pieces), size=400, unit=unit)
        save(model, tmp_path / "old")
        documents = random_texts(rng.random(), 40, pieces)
        size, least = rng.randint(258, len(model.tokens)), rng.choice([0, 0, 1, 2, 5])
        flags = ["--vocab-size", size, *["--min-documents", least] * bool(least)]
        flags += ["--overwrite", "--split-size", rng.choice([100, 1000]), "--workers", 2]
        new, old_ids = prune(tmp_path / "old", tmp_path, *flags, documents=documents)
        assert old_ids == naive_prune(model, documents, size, least)
        assert new.tokens == tuple(model.tokens[i] for i in old_ids)
        merges = [(*(old_ids[i] for i in merge[:3]), merge.count) for merge in new.merges]
        assert merges == [merge for merge in model.merges if merge.result in old_ids]


def test_other_libraries_give_the_pruned_ids(old, tmp_path):
    new, _ = prune(old, tmp_path, "--vocab-size", 350)
    assert len(new.tokens) == 350
    assert our_ids(new) == huggingface_ids(tmp_path / "new") == tiktoken_ids(tmp_path / "new", new)


def test_removing_the_unused_changes_no_encoding_of_the_corpus(old, tmp_path):
    new, old_ids = prune(old, tmp_path, "--min-documents", 1)
    assert len(new.tokens) < 502
    translated = [[old_ids[i] for i in ids] for ids in our_ids(new, DOCUMENTS)]
    assert translated == our_ids(read(old), DOCUMENTS)


def test_a_document_that_two_leaves_share_counts_once(tmp_path):
    save(handmade([("a", "b"), ("ab", "c"), ("ab", "d"), ("x", "y")]), tmp_path / "old")
    documents = ["abc\nabd", "xy", "xy"]
    new, _ = prune(tmp_path / "old", tmp_path, "--min-documents", 2, documents=documents)
    assert new.tokens[256:] == (b"xy",)


def test_the_map_is_as_in_version_1(tmp_path):
    model = handmade([("a", "b"), ("c", "d")])
    save(replace(model, tokens=(*model.tokens, b"")).with_specials(["<s>"]), tmp_path / "old")
    prune(tmp_path / "old", tmp_path, "--vocab-size", 258, documents=["cd"])
    stored = json.loads((ROOT / "tests/fixtures/id-map-v1/id_map.json").read_bytes())
    assert json.loads((tmp_path / "new/id_map.json").read_bytes()) == stored
    assert (stored["new_ids"][256:], stored["old_ids"][256:]) == (
        [None, 256, None, 257],
        [257, 259],
    )


def test_merges_that_never_apply_protect_no_token(old, tmp_path):
    """Llama 3's `tokenizer.json` lists every pair that spells a token, and its ranks list none."""
    model = read(old)
    ids = model.ordinary_tokens()
    pairs = [(t[:at], t[at:]) for t in ids for at in range(1, len(t))]
    merges = tuple(Merge(ids[a], ids[b], ids[a + b], 0) for a, b in pairs if {a, b} <= ids.keys())
    assert len(merges) > len(model.merges)
    save(replace(model, merges=merges), tmp_path / "all")
    ranks = old / "tokenizer.tiktoken", tmp_path, "--pattern", "gpt2", "--special", "<|end|>"
    expected, old_ids = prune(*ranks, "--vocab-size", 330, name="ranks")
    new, new_old_ids = prune(tmp_path / "all/tokenizer.json", tmp_path, "--vocab-size", 330)
    assert old_ids == new_old_ids == naive_prune(model, DOCUMENTS, 330)
    assert our_ids(expected) == our_ids(new) == huggingface_ids(tmp_path / "new")


def test_a_foreign_tokenizer_keeps_its_named_tokens_roles_and_templates(old, tmp_path):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    theirs = huggingface_of(old)
    unused = [token for token in read(old).tokens if token.isalpha()][-1].decode()
    theirs.add_tokens(["<think>", unused])
    theirs.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True), "<s>"])
    theirs.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", theirs.token_to_id("<s>"))]
    )
    roles = {"bos_token": "<s>", "mask_token": "<mask>", "pad_token": END}
    chat = "{{ bos_token }}<think>{{ messages[0].content }}"
    before = PreTrainedTokenizerFast(tokenizer_object=theirs, chat_template=chat, **roles)
    before.save_pretrained(tmp_path / "old")
    new, old_ids = prune(tmp_path / "old", tmp_path, "--vocab-size", 280, documents=["xyz"])
    after = AutoTokenizer.from_pretrained(tmp_path / "new")
    assert len(after) == 280
    assert (after.chat_template, after.all_special_tokens) == (chat, ["<s>", END, "<mask>"])
    text = f"x <mask><think>{unused}{END}"
    assert [old_ids[i] for i in after(text).input_ids] == before(text).input_ids
    texts = [text, *HARD_TEXTS]
    assert after(texts).input_ids == Tokenizer(new).encode_batch(texts, add_special_tokens=True)


def test_ordinary_tokens_stay_if_a_role_or_a_missing_byte_needs_them(tmp_path):
    model = handmade([("a", "b"), ("ab", "c"), ("c", "d")], ["x!", "yy", "??"], whole_words=True)
    tokens = tuple(b"" if token == b"!" else token for token in model.tokens)
    conventions = Conventions({"pad_token": "abc"})
    save(replace(model, tokens=tokens, unknown_id=258, conventions=conventions), tmp_path / "old")
    new, _ = prune(tmp_path / "old", tmp_path, "--min-documents", 1, documents=["z"])
    assert new.tokens[255:] == (b"x!", b"??", b"ab", b"abc")
    assert new.tokens[new.unknown_id] == b"??"


def test_pruning_and_extending_adapts_at_the_same_size(old, tmp_path):
    words = ["ᎣᏏᏲ", "ᏙᎯᏧ", "ᏣᎳᎩ", "ᎦᏬᏂᎯᏍᏗ", "ሰላም", "ለዓለም", "እንዴት", "ናችሁ"]
    language = " ".join(random.Random(0).choices(words, k=200))
    pruned, old_ids = prune(old, tmp_path, "--vocab-size", 450, documents=[*DOCUMENTS, language])
    (tmp_path / "language.txt").write_text(language, "utf-8")
    settings = {"from_tokenizer": tmp_path / "new", "output": tmp_path / "adapted"}
    adapted = ray_bpe.train(tmp_path / "language.txt", vocab_size=502, **settings)
    original = ray_bpe.load(old)
    assert adapted.vocab_size == original.vocab_size == 502
    assert adapted.special_tokens == pruned.specials
    assert len(adapted.encode(language)) < len(original.encode(language)) / 3
    assert our_ids(read(tmp_path / "adapted")) == huggingface_ids(tmp_path / "adapted")
    for row in json.loads((tmp_path / "adapted/new_tokens.json").read_bytes())["tokens"]:
        spelled = original.decode_bytes([old_ids[i] for i in row["old_ids"]])
        assert spelled == adapted.decode_bytes([row["id"]])


def test_it_replaces_a_tokenizer_only_when_told_to(old, tmp_path):
    prune(old, tmp_path, "--vocab-size", 300)
    for name in ("run.json", "new_tokens.json", "notes.md"):
        (tmp_path / "new" / name).write_text("{}")
    before = tokenizer_files(tmp_path / "new")
    with pytest.raises(ConfigError, match="pass --overwrite"):
        prune(old, tmp_path, "--vocab-size", 290)
    (tmp_path / "link").symlink_to(tmp_path / "new")
    for name in ("new", "link"):
        with pytest.raises(ConfigError, match="holds the tokenizer to start from"):
            prune(tmp_path / name, tmp_path, "--vocab-size", 290, "--overwrite")
    assert tokenizer_files(tmp_path / "new") == before
    assert len(prune(old, tmp_path, "--vocab-size", 290, "--overwrite")[0].tokens) == 290
    assert {file.name for file in (tmp_path / "new").iterdir()} == {*before, "run.json"} - {
        "new_tokens.json"
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("seed: 0", "pass --vocab-size, --min-documents or both"),
        ("vocab_size: 257", "use 258 or more"),
        ("vocab_size: 503", "more than the tokenizer's 502"),
        ("vocab_size: [300, 400]", "one size"),
        ("{vocab_size: 300, pattern: qwen2}", "has the pattern 'gpt2'"),
        ("{vocab_size: 300, counts: there}", "counts does not apply"),
        ("{vocab_size: 300, pad_to_multiple: 64}", "a multiple of it"),
        ("{vocab_size: 300, sources: [{name: a, paths: a.txt, weight: 0}]}", "has weight 0"),
        ("{vocab_size: 300, sources: [{name: a, paths: a.txt, max_bytes: 9}]}", "has max_bytes"),
    ],
)
def test_it_refuses_by_name_before_any_work(old, tmp_path, settings, message):
    (tmp_path / "config.yaml").write_text(settings)
    arguments = [old, "--config", tmp_path / "config.yaml", "-o", tmp_path / "new"]
    with pytest.raises(ConfigError, match=message):
        cli.commands["prune"].main(list(map(str, arguments)), standalone_mode=False)
    assert not (tmp_path / "new").exists()


def test_a_weight_counts_as_the_text_so_many_times(old, tmp_path):
    sources = []
    for name, documents, weight in ("a", DOCUMENTS[:50], 1), ("b", DOCUMENTS[50:], 9):
        (path := tmp_path / f"{name}.txt").write_bytes(END.join(documents).encode())
        sources.append({"name": name, "paths": str(path), "weight": weight})
    (config := tmp_path / "config.yaml").write_text(json.dumps({"sources": sources}))
    flags = [old, "--config", config, "--special", END, "--vocab-size", 330, "-o", tmp_path / "new"]
    cli.commands["prune"].main(list(map(str, flags)), standalone_mode=False)
    old_ids = json.loads((tmp_path / "new/id_map.json").read_bytes())["old_ids"]
    assert old_ids == naive_prune(read(old), DOCUMENTS[:50] + DOCUMENTS[50:] * 9, 330)
    assert old_ids != naive_prune(read(old), DOCUMENTS, 330)


def test_a_corpus_of_too_few_documents_is_refused(old, tmp_path):
    with pytest.raises(InputError, match="only 1 document, so"):
        prune(old, tmp_path, "--min-documents", 2, documents=["one long text"])
