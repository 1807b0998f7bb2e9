"""Runs with superwords equal a naive second stage."""

import json
from collections import Counter

import numpy as np
import pytest

import ray_bpe
from ray_bpe.bpe.core.eligibility import WordLimit
from ray_bpe.bpe.superwords import SentenceShard
from ray_bpe.errors import ConfigError
from ray_bpe.pretokenize.patterns import PRESETS

import naive
from helpers import END, run_cli, run_record, spelled, tokenizer_files

PAPER = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"
PARTS = [" a", " a", " b", " ab", "b", " é", " ", ":", ": ", ".", "\n", "12", "--"]


def random_documents(rng, count=12):
    return ["".join(rng.choices(PARTS, k=rng.randint(1, 60))) for _ in range(count)]


def written(path, documents):
    path.write_text(END.join(documents), "utf-8")
    return path


def sentences_of(documents, pattern=PAPER):
    return Counter(piece.encode() for text in documents for piece in naive.pieces(text, pattern))


def expected(documents, ordinary, more, pattern=PAPER, max_words=4, **rules):
    first = naive.train(naive.count(documents, PRESETS["gpt2"].steps[0]), ordinary, **rules)
    more += ordinary - len(first)
    return first + naive.superwords(
        sentences_of(documents, pattern), first, more, max_words, **rules
    )


def test_shapes_allow_what_spellings_do(rng):
    tokens = ["".join(rng.choices("a: ", k=rng.randint(1, 5))).encode() for _ in range(60)]
    lefts, rights = np.divmod(np.arange(3600), 60)
    for most in (1, 2, 4):
        joined = [tokens[a] + tokens[b] for a, b in zip(lefts, rights, strict=True)]
        allowed = [len(token.split()) <= most and b": " not in token for token in joined]
        assert WordLimit.of(tokens, most, 0).allows(lefts, rights).tolist() == allowed


def test_runs_equal_the_naive_stages(rng, tmp_path):
    for case in range(16):
        documents, ordinary = random_documents(rng), rng.choice([0, 5, 20, 200])
        pattern, max_words = rng.choice([PAPER, r"\n"]), rng.choice([1, 2, 4])
        tie_break = rng.choice(["smallest_pair_id", "largest_content"])
        cap = rng.choice([None, 6])
        tokenizer = ray_bpe.train(
            written(tmp_path / f"{case}.txt", documents),
            vocab_size=257 + ordinary + 50,
            superwords_after=256 + ordinary,
            superwords_regex=None if pattern == PAPER else pattern,
            max_words=None if max_words == 4 else max_words,
            tie_break=tie_break,
            max_token_length=cap,
            workers=rng.randint(1, 3),
            split_size=rng.choice([None, 300]),
            worker_memory=rng.choice([None, "20kB"]),
            hot_pair_window_size=rng.choice([None, 3]),
        )
        rules = {"tie_break": tie_break, "cap": cap}
        assert spelled(tokenizer) == expected(documents, ordinary, 50, pattern, max_words, **rules)


def test_real_text_gives_our_ids_in_hugging_face_whatever_the_memory(
    corpus, real_documents, tmp_path
):
    from tokenizers import Tokenizer

    settings = {"vocab_size": 1000, "superwords_after": 700, "normalize": "nfc"}
    ours = ray_bpe.train(corpus, **settings, output=tmp_path / "a")
    ray_bpe.train(corpus, **settings, output=tmp_path / "b", workers=3, worker_memory="1MB")
    assert tokenizer_files(tmp_path / "a") == tokenizer_files(tmp_path / "b")
    assert run_record(tmp_path / "a")["superword_merges"] == 299
    assert sum(len(token.split()) > 1 for token in ours.vocab) > 10
    theirs = Tokenizer.from_file(str(tmp_path / "a/tokenizer.json"))
    for text in (*real_documents[:5], "cafe\u0301 is not  in 12345: x  \n"):
        assert theirs.encode(text).ids == ours.encode(text)


def test_a_mix_at_several_sizes(rng, tmp_path):
    one, other = random_documents(rng), random_documents(rng, 4)
    sources = [
        {"name": "one", "paths": written(tmp_path / "one.txt", one)},
        {"name": "other", "paths": written(tmp_path / "other.txt", other), "weight": 3},
    ]
    sizes, output = [267, 277, 290, 307], tmp_path / "out"
    ray_bpe.train(sources=sources, vocab_size=sizes, superwords_after=276, output=output)
    merges = expected(one + 3 * other, 20, 30)
    for size in sizes:
        assert spelled(ray_bpe.load(output / str(size))) == merges[: size - 257]
    ray_bpe.train(sources=sources, vocab_size=277, output=tmp_path / "plain")
    assert tokenizer_files(output / "277") == tokenizer_files(tmp_path / "plain")


@pytest.mark.parametrize(("after", "ordinary"), [(256, 10), (266, 10), (271, 15)])
def test_an_old_tokenizer_gains_superwords(after, ordinary, rng, tmp_path):
    corpus = written(tmp_path / "in.txt", documents := random_documents(rng))
    old = ray_bpe.train(corpus, vocab_size=267, output=tmp_path / "old")
    file = tmp_path / "old/tokenizer.json"
    new = ray_bpe.train(corpus, from_tokenizer=file, add=30, superwords_after=after)
    assert old.vocab.items() <= new.vocab.items()
    assert spelled(new)[10:] == expected(documents, ordinary, 40 - ordinary)[10:]


def test_a_foreign_tokenizer_may_have_stray_tokens_and_merges_out_of_order(tmp_path):
    from tokenizers import Tokenizer

    corpus = written(tmp_path / "in.txt", [" abc d"] * 3 + [" x y"] * 5)
    ray_bpe.train(corpus, vocab_size=256, special_tokens=[], output=tmp_path / "old")
    old = json.loads((file := tmp_path / "old/tokenizer.json").read_text("utf-8"))
    old["model"]["vocab"] |= {"abc": 256, "Ġabc": 257, "ab": 258, "Ġx": 259, "Ġy": 260, "ĠxĠy": 261}
    old["model"]["merges"] = [["Ġ", "abc"], ["ab", "c"], ["a", "b"], ["Ġ", "x"], ["Ġ", "y"]]
    file.write_text(json.dumps(old))
    settings = {"from_tokenizer": file, "add": 9, "superwords_after": 256}
    new = ray_bpe.train(corpus, **settings, output=tmp_path / "new")
    assert spelled(new)[5:] == [(b" ", b"d", 3), (b" abc", b" d", 3)]
    theirs = Tokenizer.from_file(str(tmp_path / "new/tokenizer.json"))
    assert theirs.encode(" abc d x y").ids == new.encode(" abc d x y")


def test_lost_workers_and_an_interruption_change_nothing(rng, tmp_path, sabotage):
    corpus = written(tmp_path / "in.txt", documents := random_documents(rng))
    settings = {"vocab_size": 327, "superwords_after": 276, "hot_pair_window_size": 4, "workers": 2}

    def holds_sentences(server):
        return any(isinstance(shard, SentenceShard) for shard in server.shards)

    sabotage({12: "run"}, holds_sentences)
    with pytest.raises(ZeroDivisionError):
        ray_bpe.train(corpus, **settings, output=tmp_path / "out")
    sabotage({3: "worker", 20: "coordinator"}, holds_sentences)
    resumed = ray_bpe.train(corpus, **settings, output=tmp_path / "out")
    assert spelled(resumed) == expected(documents, 20, 50)
    facts = run_record(tmp_path / "out")
    assert facts["splits_counted"] == 0
    assert facts["workers_lost"] == 2
    assert sum(round["merges"] for round in facts["round_details"]) < 50
    with pytest.raises(ConfigError, match="holds another tokenizer"):
        ray_bpe.train(corpus, **settings, output=tmp_path / "out", max_words=2)


def test_stored_counts_serve_only_beside_their_corpus(rng, tmp_path):
    corpus = written(tmp_path / "in.txt", documents := random_documents(rng))
    other = written(tmp_path / "other.txt", ["more"])
    settings = {"vocab_size": 290, "superwords_after": 270}
    ray_bpe.count(inputs=corpus, output=tmp_path / "counts", **settings)
    flags = "--vocab-size", 290, "--superwords-after", 270, "-o", tmp_path / "out"
    error = run_cli("train", "--counts", tmp_path / "counts", *flags, code=2).stderr
    assert "superwords_after reads the corpus again" in error
    assert not list(tmp_path.glob("out*"))
    with pytest.raises(ConfigError, match="'default' has only stored counts"):
        ray_bpe.train(other, counts=tmp_path / "counts", **settings)
    tokenizer = ray_bpe.train(corpus, counts=tmp_path / "counts", **settings)
    assert spelled(tokenizer) == expected(documents, 14, 19)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"superwords_after": 299}, "leaves no room for superwords"),
        ({"superwords_after": 280, "unit": "unicode"}, "cannot be used with the unit 'unicode'"),
        ({"superwords_after": 280, "superwords_regex": "("}, r"'\('"),
        ({"max_words": 2}, "max_words is for superwords"),
        ({"superwords_regex": "a"}, "superwords_regex is for superwords"),
    ],
)
def test_what_is_not_supported_is_refused_before_any_work(settings, message, corpus, tmp_path):
    with pytest.raises(ConfigError, match=message):
        ray_bpe.train(corpus, vocab_size=300, output=tmp_path / "out", **settings)
    assert not list(tmp_path.iterdir())
