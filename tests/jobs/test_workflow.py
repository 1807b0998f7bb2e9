"""Count once, mix, several sizes, extend."""

import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiktoken
import tokenizers
from tiktoken.load import load_tiktoken_bpe

import ray_bpe
from ray_bpe import RayBpeError

import naive
from helpers import END, run_record, spelled, stored_counts, tokenizer_files
from texts import PATTERNS


def count(**settings):
    ray_bpe.count(**settings)


@pytest.fixture
def two(tmp_path, real_documents):
    """Two sources of unequal size: their paths, and their counts."""
    texts = {"a": real_documents[1][:3000], "b": "привет мир, как дела? " * 20}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text, "utf-8")
    sources = [{"name": name, "paths": [tmp_path / f"{name}.txt"]} for name in texts]
    return sources, {name: naive.count([text], PATTERNS["gpt2"]) for name, text in texts.items()}


def test_counts_open_elsewhere_and_train_without_the_corpus(corpus, real_documents, tmp_path):
    (copy := tmp_path / "copy.txt").write_bytes(corpus.read_bytes())
    count(inputs=copy, output=tmp_path / "counts", split_size="100kB", checkpoint_interval=0)
    copy.unlink()
    expected = naive.count(real_documents, PATTERNS["gpt2"])
    assert stored_counts(tmp_path / "counts") == expected
    assert sum(pq.read_table(tmp_path / "counts")["count"].to_pylist()) == expected.total()
    ray_bpe.train(counts=tmp_path / "counts", vocab_size=500, output=tmp_path / "a", workers=3)
    ray_bpe.train(corpus, vocab_size=500, output=tmp_path / "b")
    assert tokenizer_files(tmp_path / "a") == tokenizer_files(tmp_path / "b")


def test_counting_again_mends_and_replaces_only_when_told(two, tmp_path):
    sources, counts = two
    output = tmp_path / "counts"
    count(sources=sources[:1], output=output)
    (part,) = output.rglob("*.parquet")
    part.write_bytes((data := part.read_bytes())[:100] + b"damage" + data[106:])
    with pytest.raises(RayBpeError, match=r"damaged.*ray-bpe count"):
        ray_bpe.train(counts=output, vocab_size=300)
    count(sources=sources[:1], output=output)
    assert stored_counts(output) == counts["a"]
    with pytest.raises(RayBpeError, match="--overwrite"):
        count(sources=sources[1:], output=output)
    count(sources=sources[1:], output=output, overwrite=True)
    assert stored_counts(output) == counts["b"]


@pytest.mark.parametrize(
    ("change", "named"),
    [({"pattern": "o200k"}, "pattern 'gpt2', not 'o200k'"), ({"special_tokens": ["<s>"]}, "<s>")],
)
def test_counts_made_otherwise_are_refused_by_name(change, named, two, tmp_path):
    count(sources=two[0], output=tmp_path / "counts")
    with pytest.raises(RayBpeError, match=named):
        ray_bpe.train(counts=tmp_path / "counts", vocab_size=300, **change)


def test_a_users_own_table(tmp_path):
    rows = [("007", 9), ("NA", 5), (' a,"b', 4), ("NA", 2), ("zz", 0), (END, 99)]
    words, numbers = zip(*rows, strict=True)
    pq.write_table(pa.table({"word": words, "count": numbers}), tmp_path / "t.parquet")
    quoted = "".join('"{}",{}\r\n'.format(w.replace('"', '""'), n) for w, n in rows)
    (tmp_path / "t.csv").write_bytes(f"\ufeffWord,Count\r\n{quoted}".encode())
    (tmp_path / "t.tsv").write_text("word\tcount\n" + "".join(f"{w}\t{n}\n" for w, n in rows))
    expected = naive.train({b"007": 9, b"NA": 7, b' a,"b': 4}, 20)
    for name in ("t.parquet", "t.csv", "t.tsv"):
        assert spelled(ray_bpe.train(counts=tmp_path / name, vocab_size=277, workers=2)) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("word,count\nab,-1\n", "negative"),
        ("word,count\nab,1.5\n", "line 2 .*whole number"),
        ('word,count\n",7\nand,3\n', "line 3"),
        ("word;count\nab;1\n", "separator"),
        ("ab,3\ncd,1\n", "header"),
        ("word,count\n", "no words"),
        (f"word,count\nabc,{2**62}\n", "overflow"),
    ],
)
def test_a_bad_table_names_its_cause(content, cause, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(RayBpeError, match=cause):
        ray_bpe.train(counts=tmp_path / "t.csv", vocab_size=300)


def test_weight_two_equals_two_copies_of_the_data(two, tmp_path):
    a, b = two[0]
    ray_bpe.train(sources=[a, b | {"weight": 2}], vocab_size=330, output=tmp_path / "x")
    copy = shutil.copy(*b["paths"], tmp_path / "copy.txt")
    ray_bpe.train([*a["paths"], *b["paths"], copy], vocab_size=330, output=tmp_path / "y")
    assert tokenizer_files(tmp_path / "x") == tokenizer_files(tmp_path / "y")


@pytest.mark.parametrize(
    ("mix", "share_of_b"),
    [
        (({"weight": 0.5}, {"weight": 1.5}), None),
        (({"share": 0.25}, {"share": 0.75}), 0.75),
        (({}, {"share": 0.1}), 0.1),
    ],
)
def test_a_mix_of_stored_counts_is_the_one_reported(mix, share_of_b, two, tmp_path):
    sources, counts = two
    count(sources=sources, output=tmp_path / "counts")
    named = [{"name": name, **extra} for name, extra in zip("ab", mix, strict=True)]
    found = ray_bpe.train(
        counts=tmp_path / "counts", sources=named, vocab_size=297, output=tmp_path / "out"
    )
    used = run_record(tmp_path / "out")["sources"]
    inventory = Counter()
    for name, words in counts.items():
        inventory.update({word: n * used[name]["multiplier"] for word, n in words.items()})
    assert spelled(found) == naive.train(inventory, 40)
    if share_of_b:
        assert used["b"]["share"] == pytest.approx(share_of_b, rel=0.002)
    else:
        assert (used["a"]["multiplier"], used["b"]["multiplier"]) == (1, 3)


def test_a_new_mix_reuses_the_checkpoint(two, tmp_path):
    a, b = two[0]
    for weight in (1, 5, 0):
        sources = [a, b | {"weight": weight}]
        found = ray_bpe.train(
            sources=sources, vocab_size=280, output=tmp_path / "o", overwrite=True
        )
        assert found.merges == ray_bpe.train(sources=sources, vocab_size=280).merges
        assert run_record(tmp_path / "o")["splits_counted"] == (2 if weight == 1 else 0)


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (({"share": 0.5}, {"share": 0.2}), "add up to 0.7"),
        (({"share": 1}, {}), "leave nothing for 'b'"),
        (({"weight": 2**61}, {}), "overflow"),
        (({"weight": 1, "share": 0.5}, {}), "keep one"),
    ],
)
def test_a_bad_mix_is_refused(mix, cause, two):
    sources = [source | extra for source, extra in zip(two[0], mix, strict=True)]
    with pytest.raises(RayBpeError, match=cause):
        ray_bpe.train(sources=sources, vocab_size=300)


@pytest.mark.parametrize("name", ["corpus.txt", "corpus.parquet"])
def test_a_cap_samples_by_seed_alone(name, corpus, real_documents, tmp_path):
    path = corpus if name == "corpus.txt" else tmp_path / name
    pq.write_table(pa.table({"text": real_documents}), tmp_path / "corpus.parquet")

    def sample(label, max_bytes=50_000, **settings):
        source = {"name": "s", "paths": path, "max_bytes": max_bytes}
        count(sources=[source], output=tmp_path / label, **settings)
        return stored_counts(tmp_path / label)

    first = sample("a", workers=1)
    assert 49_800 < sum(len(word) * n for word, n in first.items()) <= 50_000
    assert sample("b", workers=3, split_size="7kB") == first
    assert sample("c", seed=1) != first
    assert sample("d", "1GB") == naive.count(real_documents, PATTERNS["gpt2"])


@pytest.mark.parametrize("more", [{}, {"unit": "unicode", "primary_vocab_ratio": 0.6}], ids=str)
def test_several_sizes_equal_separate_runs(more, two, tmp_path):
    settings = {"sources": two[0], "reserved": 2, **more}
    largest = ray_bpe.train(vocab_size="330,270,290", output=tmp_path / "all", **settings)
    assert largest.special_tokens == {END: 327, "<|reserved_0|>": 328, "<|reserved_1|>": 329}
    for size in (270, 290, 330):
        ray_bpe.train(vocab_size=size, output=tmp_path / str(size), **settings)
        assert tokenizer_files(tmp_path / f"all/{size}") == tokenizer_files(tmp_path / str(size))


def test_an_extension_keeps_old_ids_and_appends(tmp_path):
    (tmp_path / "ab.txt").write_text("ab")
    (tmp_path / "bc.txt").write_text("bc" * 9)
    base = ray_bpe.train(tmp_path / "ab.txt", vocab_size=258, output=tmp_path / "base")
    found = ray_bpe.train(tmp_path / "bc.txt", vocab_size=259, from_tokenizer=tmp_path / "base")
    assert found.merges == [*base.merges, (98, 99, 258, 9)]
    assert found.special_tokens == {END: 257}


@pytest.mark.parametrize("unit", ["byte", "unicode"])
def test_extending_on_the_same_text_equals_training_further(unit, two, tmp_path):
    settings = {"sources": two[0], "pattern": "cl100k", "unit": unit}
    ray_bpe.train(vocab_size=275, output=tmp_path / "base", **settings)
    found = ray_bpe.train(sources=two[0], vocab_size=400, from_tokenizer=tmp_path / "base")
    assert spelled(found) == spelled(ray_bpe.train(vocab_size=400, **settings))


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.tiktoken"])
def test_an_extension_of_a_foreign_file_loads_in_its_library(file, corpus, two, tmp_path):
    base = ray_bpe.train(corpus, vocab_size=500, output=tmp_path / "base")
    output = tmp_path / "out"
    found = ray_bpe.train(
        sources=two[0],
        vocab_size=560,
        from_tokenizer=tmp_path / "base" / file,
        pattern="gpt2",
        first_new_id=499 if file.endswith("tiktoken") else None,
        output=output,
    )
    assert found.vocab_size == len(found.vocab) == 560
    assert list(found.vocab)[:499] == list(base.vocab)[:499]
    text = "привет мир, import this as that"
    ranks = load_tiktoken_bpe(str(output / "tokenizer.tiktoken"))
    encoding = tiktoken.Encoding(
        "x", pat_str=found.pattern, mergeable_ranks=ranks, special_tokens={}
    )
    theirs = tokenizers.Tokenizer.from_file(str(output / "tokenizer.json"))
    assert found.encode(text) == encoding.encode(text) == theirs.encode(text).ids


def test_an_extension_never_repeats_a_token_that_no_merge_makes(tmp_path):
    vocab = {c: i for i, c in enumerate([*tokenizers.pre_tokenizers.ByteLevel.alphabet(), "ab"])}
    foreign = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    foreign.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    foreign.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "t.txt").write_text("ab\n" * 5 + "abc\n" * 2)
    found = ray_bpe.train(
        tmp_path / "t.txt", vocab_size=260, from_tokenizer=tmp_path / "tokenizer.json"
    )
    assert spelled(found) == [(b"b", b"c", 2), (b"a", b"bc", 2)]


def test_stored_counts_stand_in_only_for_what_was_counted(two, tmp_path):
    (a, b), counts = two
    count(inputs=a["paths"], output=tmp_path / "plain")
    same = ray_bpe.train(a["paths"], counts=tmp_path / "plain", vocab_size=267)
    assert spelled(same) == naive.train(counts["a"], 10)
    more = ray_bpe.train(b["paths"], counts=tmp_path / "plain", vocab_size=267)
    assert spelled(more) == naive.train(counts["a"] + counts["b"], 10)
    count(sources=[a], output=tmp_path / "named")
    with pytest.raises(RayBpeError, match="were made with paths"):
        ray_bpe.train(sources=[b | {"name": "a"}], counts=tmp_path / "named", vocab_size=300)


def test_min_frequency_needs_whole_weights(two):
    sources = [source | {"share": 0.5} for source in two[0]]
    with pytest.raises(RayBpeError, match="use whole weights"):
        ray_bpe.train(sources=sources, vocab_size=300, min_frequency=2)


def test_special_tokens_of_a_tiktoken_file_keep_their_ids(two, tmp_path):
    (a, b), old = two[0], tmp_path / "old"
    ray_bpe.train(a["paths"], vocab_size=300, output=old)
    settings = {"pattern": "gpt2", "special_tokens": [END], "vocab_size": 310}
    extended = ray_bpe.train(b["paths"], from_tokenizer=old / "tokenizer.tiktoken", **settings)
    assert (extended.special_tokens, extended.vocab_size) == ({END: 299}, 310)


def test_a_cap_samples_row_groups_from_all_over_a_file(tmp_path):
    rows = [f"{topic} " * 100 for topic in "abcdefghij" for _ in range(100)]
    pq.write_table(pa.table({"text": rows}), tmp_path / "a.parquet", row_group_size=2)
    source = {"name": "a", "paths": tmp_path / "a.parquet", "max_bytes": 60_000}
    count(sources=[source], output=tmp_path / "counts")
    assert len({word.strip() for word in stored_counts(tmp_path / "counts")} - {b""}) >= 8


def test_a_special_token_in_a_table_takes_no_share(tmp_path):
    (tmp_path / "p.csv").write_text(f"word,count\n{END},1000\nab,10\n")
    (tmp_path / "q.csv").write_text("word,count\ncd,10\n")
    sources = [{"name": "p", "share": 0.9}, {"name": "q", "share": 0.1}]
    tables = [tmp_path / "p.csv", tmp_path / "q.csv"]
    tokenizer = ray_bpe.train(counts=tables, sources=sources, vocab_size=259)
    assert spelled(tokenizer) == [(b"a", b"b", 90), (b"c", b"d", 10)]


def test_a_folder_of_sizes_is_not_one_tokenizer(corpus, tmp_path, caplog):
    ray_bpe.train(corpus, vocab_size=[260, 270], output=tmp_path / "sizes")
    with pytest.raises(RayBpeError, match=r"several sizes: .*260, .*270"):
        ray_bpe.load(tmp_path / "sizes")
    ray_bpe.train(corpus, vocab_size=[280, 290], output=tmp_path / "sizes/260")
    assert "holds an earlier tokenizer" in caplog.text
