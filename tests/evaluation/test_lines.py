"""Tokens in few distinct lines, against sets of the lines themselves."""

import json
from collections import defaultdict
from itertools import accumulate

import pytest

import ray_bpe
from ray_bpe.corpus import blocks
from ray_bpe.errors import InputError
from ray_bpe.evaluation import lines
from ray_bpe.evaluation.pruning import MergeTree

from format_cases import our_ids, read, save, train
from helpers import END, invoke

PARTS = ["the", " a", "bc", "é", "日", " ", "  ", ".", "1", "\0", "\n", "\n\n", "\r\n"]
SPAM = "Buy zqxjkvw pills at xqzvjwk now"
FOOTER = "Powered by Wvqzxkj"


def naive_lines(model, documents):
    """By id, the lines in which it begins."""
    found = defaultdict(set)
    for text, ids in zip(map(str.encode, documents), our_ids(model, documents), strict=True):
        starts = accumulate((len(model.tokens[i]) for i in ids), initial=0)
        for i, start in zip(ids, starts, strict=False):
            found[i].add(text.replace(b"\r", b"").split(b"\n")[text[:start].count(b"\n")])
    return found


def repetitive(rng, folder):
    """Some lines are long, and span many cuts."""
    pool = ["".join(rng.choices(PARTS[: rng.choice([10, 13])], k=k)) for k in (1, 2, 3, 9, 20, 150)]
    documents = ["\n".join(rng.choices(pool, k=rng.randint(1, 4))) for _ in range(8)]
    save(model := train(documents, size=330), folder / "old")
    (folder / "text.txt").write_bytes(END.join(documents).encode())
    return model, documents


def test_eval_lists_them_wherever_the_text_is_cut(rng, tmp_path, monkeypatch):
    for least in (1, 2, 3, 6):
        model, documents = repetitive(rng, tmp_path)
        given = tmp_path / "old", tmp_path / "text.txt"
        waste = ray_bpe.evaluate(*given, min_lines=least)["tokenizers"][0]["waste"]
        expected = naive_lines(model, documents)
        assert waste["in_few_lines"]["ids"] == sorted(
            i for i in expected if len(expected[i]) < least
        )
        for token in waste["in_few_lines"]["examples"]:
            assert token["lines"] == len(expected[token["id"]])
            assert (token["text"] or "").rstrip("\r\n") in token["line"]
            shown = token["line"].strip("…").replace("\r", "").split("\n")[0]
            assert any(shown in line.decode() for line in expected[token["id"]])
        with monkeypatch.context() as patch:
            patch.setattr(lines, "_LONG_LINE", 0)
            patch.setattr(blocks, "BLOCK_BYTES", 128)
            cut = ray_bpe.evaluate(*given, min_lines=least, split_size=rng.choice([31, 400]))
        assert cut["tokenizers"][0]["waste"] == waste


def test_prune_counts_the_lines_of_longer_tokens_too(rng, tmp_path):
    for least in (1, 2, 3):
        model, documents = repetitive(rng, tmp_path)
        found = naive_lines(model, documents)
        for left, right, result, _ in reversed(model.merges):
            found[left] |= found[result]
            found[right] |= found[result]
        settings = {"output": tmp_path / "new", "overwrite": True, "split_size": 300}
        ray_bpe.prune(tmp_path / "old", tmp_path / "text.txt", min_lines=least, **settings)
        kept = {i for i in found if len(found[i]) >= least} | MergeTree.of(model).fixed_ids()
        assert read(tmp_path / "new").tokens == tuple(model.tokens[i] for i in sorted(kept))


@pytest.mark.parametrize("sentencepiece", [None, "default", "llama2"])
def test_spam_and_a_footer_are_listed_and_removed(real_documents, tmp_path, sentencepiece):
    """By default SentencePiece's model has no line ends."""
    pages = [text[at : at + 1000] for text in real_documents for at in range(0, 8000, 1000)]
    documents = [f"{page}\n{FOOTER}\n" for page in pages] + [SPAM] * 400
    corpus, old, new = (tmp_path / name for name in ("corpus.jsonl", "old", "new"))
    corpus.write_text("\n".join(json.dumps({"text": text}) for text in documents))
    trained = ray_bpe.train(corpus, vocab_size=1200, sentencepiece=sentencepiece, output=old)
    junk = {b" zqxjkvw": SPAM, b" xqzvjwk": SPAM, b" Wvqzxkj": FOOTER}
    assert junk.keys() <= trained.vocab.keys()

    waste = ray_bpe.evaluate(old, corpus, html=tmp_path / "page.html")["tokenizers"][0]["waste"]
    listed = {
        t["text"].encode(): t["line"].strip()
        for t in waste["in_few_lines"]["examples"]
        if t["text"]
    }
    assert junk.items() <= listed.items()
    assert FOOTER not in (tmp_path / "page.html").read_text("utf-8")
    assert FOOTER in invoke("eval", old, "--input", corpus)

    pruned = ray_bpe.prune(old, corpus, min_lines=3, vocab_size=1050, output=new)
    assert pruned.vocab_size == 1050 and b" the" in pruned.vocab
    assert not any(b"zqx" in token or b"vqz" in token for token in pruned.vocab)
    assert '\n" zqxjkvw"\t' in (new / "removed_tokens.tsv").read_text("utf-8")


def test_a_corpus_of_one_line_is_refused(tmp_path):
    save(train(["one long line"]), tmp_path / "old")
    (corpus := tmp_path / "text.txt").write_text("one long line\n" * 9)
    with pytest.raises(InputError, match="no token is in 2 distinct lines"):
        ray_bpe.prune(tmp_path / "old", corpus, min_lines=2, output=tmp_path / "new")
