"""SentencePiece's BPE through every job, against that library."""

import json
import re
from collections import Counter
from itertools import chain, pairwise

import numpy as np
import pytest
import sentencepiece
import tokenizers

import ray_bpe
from ray_bpe.bpe.core.bounds import CoordinatorBounds
from ray_bpe.errors import ConfigError

from helpers import END, run_record, tokenizer_files
from sentencepiece_cases import (
    ATOMS,
    CASES,
    LLAMA_2,
    pieces_of,
    processor,
    random_lines,
    random_options,
    random_text,
    size_for,
    their_model,
    written,
)

QUICK = {"workers": 1, "no_checkpoint": True}


def model_in(folder):
    return (folder / "tokenizer.model").read_bytes()


@pytest.mark.parametrize("case", CASES)
def test_training_equals_sentencepiece(case, rng, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_bpe.corpus.blocks.BLOCK_BYTES", 4096)
    options, lines = random_options(rng), random_lines(rng)
    settings = {"vocab_size": (size := size_for(rng, options)), "output": tmp_path / "out"}
    settings |= {"hot_pair_window_size": rng.choice([None, 7]), "no_checkpoint": True}
    if case % 3:
        corpus = written(lines, tmp_path / "corpus.txt")
        ours = ray_bpe.train(corpus, sentencepiece=options, workers=2, split_size=3000, **settings)
    else:
        lines = [line.replace("c", "\n") + rng.choice(["", "\r\n"]) for line in lines]
        ours = ray_bpe.train(texts=lines, sentencepiece=[options, "sentence=document"], **settings)
    pieces = pieces_of(model_in(tmp_path / "out"))
    if options["max_sentencepiece_length"] == 2:  # pairs may run out, and it would go on at 0
        size = len(pieces)
    expected = their_model(lines, size, **options)
    assert pieces == pieces_of(expected), options
    theirs, rewritten = processor(expected), processor(model_in(tmp_path / "out"))
    texts = [random_text(rng) for _ in range(50)]
    assert ours.encode_batch(texts) == rewritten.encode(texts) == theirs.encode(texts), options
    for role in ("unk_id", "bos_id", "eos_id", "pad_id"):
        assert getattr(rewritten, role)() == getattr(theirs, role)()


@pytest.fixture(scope="module")
def lines(real_documents):
    return [line for document in real_documents[:6] for line in document.splitlines()]


@pytest.fixture(scope="module")
def text(lines, tmp_path_factory):
    return written(lines, tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture(scope="module")
def llama(text):
    """The folder of a model with Llama 2's settings."""
    ray_bpe.train(text, sentencepiece="llama2", vocab_size=900, output=text.parent / "t", **QUICK)
    return text.parent / "t"


def test_families_equal_sentencepiece_and_its_vocab_file(llama, lines, text, tmp_path):
    settings = {"input": text, "model_type": "bpe", "vocab_size": 900, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(model_prefix=tmp_path / "m", **settings, **LLAMA_2)
    assert pieces_of(model_in(llama)) == pieces_of((tmp_path / "m.model").read_bytes())
    assert (llama / "tokenizer.vocab").read_bytes() == (tmp_path / "m.vocab").read_bytes()
    assert run_record(llama)["not_written"] == {}

    ray_bpe.train(text, sentencepiece="default", vocab_size=200, output=tmp_path / "d", **QUICK)
    assert pieces_of(model_in(tmp_path / "d")) == pieces_of(their_model(lines, 200))

    ray_bpe.train(text, sentencepiece="gemma", vocab_size=900, output=tmp_path / "g", **QUICK)
    gemma = processor(model_in(tmp_path / "g"))
    assert gemma.id_to_piece([0, 1, 2, 3]) == ["<pad>", "<eos>", "<bos>", "<unk>"]
    assert gemma.encode("if\n\n     x", out_type=str) == ["if", "\n\n", "▁▁▁▁▁", "x"]


def test_no_long_sentence_is_dropped_unasked():
    long = "ж" * 3000
    assert (
        "жж".encode()
        in ray_bpe.train(texts=[long, "ab"], sentencepiece="default", vocab_size=7).vocab
    )
    limited = ["default", "max_sentence_length=4192"]
    assert (
        "ж".encode()
        not in ray_bpe.train(texts=[long, "ab"], sentencepiece=limited, vocab_size=7).vocab
    )


def test_stored_counts_bring_their_options(llama, text, lines, tmp_path):
    ray_bpe.count(text, sentencepiece="llama2", output=tmp_path / "counts", workers=1)
    ray_bpe.train(counts=tmp_path / "counts", vocab_size=[500, 900], output=tmp_path / "a", **QUICK)
    assert tokenizer_files(tmp_path / "a" / "900") == tokenizer_files(llama)
    assert pieces_of(model_in(tmp_path / "a" / "500")) == pieces_of(
        their_model(lines, 500, **LLAMA_2)
    )

    other = {"character_coverage": 0.99, "max_sentencepiece_length": 4}
    settings = {"counts": tmp_path / "counts", "vocab_size": 500, **QUICK}
    ray_bpe.train(sentencepiece=other, output=tmp_path / "b", **settings)
    assert pieces_of(model_in(tmp_path / "b")) == pieces_of(
        their_model(lines, 500, **LLAMA_2 | other)
    )
    with pytest.raises(ConfigError, match="made with split_digits True, not False"):
        ray_bpe.train(sentencepiece="split_digits=false", **settings)
    with pytest.raises(ConfigError, match="made with pattern 'sentencepiece', not 'gpt2'"):
        ray_bpe.train(pattern="gpt2", **settings)


def test_a_checkpoint_serves_a_larger_size_and_other_learning_options(llama, text, tmp_path):
    settings = {"checkpoint": tmp_path / "checkpoint", "workers": 1}
    ray_bpe.train(text, sentencepiece="llama2", vocab_size=500, **settings)
    ray_bpe.train(text, sentencepiece="llama2", vocab_size=900, output=tmp_path / "a", **settings)
    assert tokenizer_files(tmp_path / "a") == tokenizer_files(llama)
    shorter = ["llama2", "max_sentencepiece_length=3"]
    ray_bpe.train(text, sentencepiece=shorter, vocab_size=900, output=tmp_path / "b", **settings)
    assert (
        max(len(piece) for piece, _, kind in pieces_of(model_in(tmp_path / "b")) if kind == 1) == 3
    )
    assert [run_record(tmp_path / name)["splits_counted"] for name in "ab"] == [0, 0]


def test_a_mix_in_little_memory_equals_repeated_text(lines, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(CoordinatorBounds, "within", lambda _: CoordinatorBounds(4096, 4096))
    other = random_lines(rng)
    sources = [
        {"name": "a", "paths": [written(lines, tmp_path / "a.txt")]},
        {"name": "b", "paths": [written(other, tmp_path / "b.txt")], "weight": 3},
    ]
    settings = {"vocab_size": 900, "workers": 2, "output": tmp_path / "out"}
    ray_bpe.train(sources=sources, sentencepiece="llama2", **settings)
    expected = their_model(lines + 3 * other, 900, **LLAMA_2)
    assert pieces_of(model_in(tmp_path / "out")) == pieces_of(expected)
    assert any(each["depth"] for each in run_record(tmp_path / "out")["round_details"])


@pytest.mark.parametrize("split_by_whitespace", [True, False])
def test_a_long_tie_is_divided(split_by_whitespace, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(CoordinatorBounds, "within", lambda _: CoordinatorBounds(100, 4096))
    alphabet = [*map(chr, range(0x430, 0x450)), *map(chr, range(0x460, 0x470)), "  "]
    lines = ["".join(rng.choices(alphabet, k=rng.randint(2, 14))) for _ in range(250)]
    options = LLAMA_2 | {"split_by_whitespace": split_by_whitespace}
    settings = {"vocab_size": 1200, "workers": 2, "output": tmp_path / "out"}
    ray_bpe.train(texts=lines, sentencepiece=options, **settings)
    assert pieces_of(model_in(tmp_path / "out")) == pieces_of(their_model(lines, 1200, **options))
    in_the_tie = [r for r in run_record(tmp_path / "out")["round_details"] if r["threshold"] == 1]
    assert len(in_the_tie) > 3 and all(r["window_symbols"] <= 100 for r in in_the_tie)
    assert sum(r["merges"] for r in in_the_tie) > 4 * len(in_the_tie)


def test_roles_templates_and_further_tokens(text, tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    ours = ray_bpe.train(
        text,
        sentencepiece="llama2",
        vocab_size=600,
        output=tmp_path / "out",
        eos_token="<|end|>",
        added_tokens=["<think> "],
        reserved=2,
        add_bos=True,
        chat_template=tmp_path / "chat.jinja",
        **QUICK,
    )
    theirs, auto = (
        processor(model_in(tmp_path / "out")),
        AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert ours.vocab_size == theirs.vocab_size() == len(auto) == 600
    assert theirs.eos_id() == auto.eos_token_id == ours.special_tokens["<|end|>"] == 596
    sample = " def<think> f(x)"
    assert 597 in ours.encode(sample)
    assert ours.encode(sample, add_special_tokens=True) == theirs.encode(sample, add_bos=True)
    assert auto.encode(sample) == theirs.encode(sample, add_bos=True)
    chat = auto.apply_chat_template([{"role": "user", "content": "x"}])["input_ids"]
    assert chat == theirs.encode("x", add_eos=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sentencepiece": "lama2"}, "llama2"),
        ({"sentencepiece": "split_digit=true"}, "split_digits"),
        ({"sentencepiece": "input_sentence_size=1000"}, "input_sentence_size=1000 is not followed"),
        ({"sentencepiece": {"model_type": "unigram"}}, "model_type=unigram is not followed"),
        ({"sentencepiece": "character_coverage=0.5"}, "character_coverage cannot be"),
        ({"sentencepiece": "pad_id=1"}, "must differ"),
        ({"sentencepiece": "control_symbols=<unk>"}, "given twice"),
        ({"sentencepiece": "llama2", "pattern": "gpt2"}, "keep one"),
        ({"sentencepiece": "llama2", "normalize": "nfc"}, "normalization_rule_name"),
        ({"sentencepiece": "llama2", "tie_break": "largest_content"}, "tie_break does not apply"),
        ({"sentencepiece": "llama2", "superwords_after": 280}, "superwords_after does not apply"),
        ({"sentencepiece": "llama2", "vocab_size": 260}, "at least 3 more tokens"),
        ({"sentencepiece": "hard_vocab_limit=true"}, "gives only 10 tokens"),
        ({"sentencepiece": "pad_id=200"}, "lower ids"),
    ],
)
def test_what_is_not_followed_is_refused(settings, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        ray_bpe.train(written(["abc"], tmp_path / "a.txt"), **{"vocab_size": 300} | settings)


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.json"])
def test_an_extension_keeps_ids_and_equals_the_naive_loop(name, llama, rng, tmp_path):
    old, atoms = processor(model_in(llama)), [*"жяюжя", "in", "the", " ", " ", "日"]
    new_lines = [random_text(rng, atoms=atoms) for _ in range(300)]
    corpus, output = written(new_lines, tmp_path / "new.txt"), tmp_path / "out"
    ours = ray_bpe.train(corpus, from_tokenizer=llama / name, add=40, output=output, **QUICK)
    vocab = json.loads((output / "tokenizer.json").read_text())["model"]["vocab"]
    assert list(vocab)[:900] == old.id_to_piece(list(range(900)))

    words = [pieces_or_characters(old, line) for line in new_lines]
    learned = []
    while len(learned) < 36:
        pairs = Counter(pair for word in words for pair in pairwise(word))
        allowed = (p for p in pairs if re.fullmatch("▁+|▁?([a-z]+|[жяю]+|日+)", "".join(p)))
        fresh = (p for p in allowed if old.piece_to_id("".join(p)) == old.unk_id())
        best = min(fresh, key=lambda p: (-pairs[p], len("".join(p)), "".join(p)))
        learned.append("".join(best))
        words = [joined(word, best) for word in words]
    assert list(vocab)[900:936] == learned
    assert set(list(vocab)[936:]) == set("жяю日")

    theirs = tokenizers.Tokenizer.from_file(str(output / "tokenizer.json"))
    assert ours.encode_batch(new_lines) == [theirs.encode(line).ids for line in new_lines]
    assert (output / "tokenizer.model").exists() == (name == "tokenizer.model")
    if name == "tokenizer.model":
        assert ours.encode_batch(new_lines) == processor(model_in(output)).encode(new_lines)
    for row in json.loads((output / "new_tokens.json").read_text())["tokens"]:
        assert old.decode(old.encode("x") + row["old_ids"]) == "x" + row["token"].replace("▁", " ")
    with pytest.raises(ConfigError, match="settles SentencePiece's add_dummy_prefix"):
        ray_bpe.train(corpus, from_tokenizer=llama, add=9, sentencepiece="add_dummy_prefix=false")


def pieces_or_characters(old, line):
    names = "".join(f"{piece}\0" for piece in old.encode(line, out_type=str))
    for character in "жяю日":
        names = names.replace(
            "".join(f"<0x{b:02X}>\0" for b in character.encode()), f"{character}\0"
        )
    return names.split("\0")[:-1]


def joined(word, pair):
    result = []
    for piece in word:
        if result and (result[-1], piece) == pair:
            result[-1] += piece
        else:
            result.append(piece)
    return result


@pytest.mark.parametrize("case", CASES[:4])
def test_like_takes_the_options_and_reserved_pieces(case, rng, tmp_path):
    options = random_options(rng) | {"max_sentence_length": 4192, "bos_id": 1, "eos_id": 2}
    (tmp_path / "old.model").write_bytes(
        their_model(random_lines(rng), size_for(rng, options), **options)
    )
    lines, size = random_lines(rng), size_for(rng, options)
    settings = {"like": tmp_path / "old.model", "vocab_size": size, "output": tmp_path / "out"}
    ray_bpe.train(written(lines, tmp_path / "new.txt"), **settings, **QUICK)
    assert pieces_of(model_in(tmp_path / "out")) == pieces_of(their_model(lines, size, **options))


def test_pruning_keeps_the_pieces_of_its_corpus(llama, lines, tmp_path):
    some, output = "\n".join(lines[:200]), tmp_path / "out"
    corpus = written([some], tmp_path / "some.txt")
    ours = ray_bpe.prune(
        llama / "tokenizer.model", corpus, min_documents=1, output=output, workers=1
    )
    old, new = processor(model_in(llama)), processor(model_in(output))
    old_ids = json.loads((output / "id_map.json").read_text())["old_ids"]
    assert 259 < new.vocab_size() == len(old_ids) < 900
    assert [old_ids[i] for i in new.encode(some)] == old.encode(some)
    assert ours.encode_batch([*lines, "é"]) == new.encode([*lines, "é"])


@pytest.mark.parametrize("case", CASES[:6])
def test_tokenize_and_eval_give_its_ids_wherever_text_is_cut(case, rng, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_bpe.corpus.blocks.BLOCK_BYTES", 512)
    monkeypatch.setattr("ray_bpe.token_shards.plan._SMALLEST_SPLIT", 1)
    options = random_options(rng) | {"control_symbols": [], "user_defined_symbols": ["<u>"]}
    data = their_model(random_lines(rng), size_for(rng, options), **options)
    (tmp_path / "m.model").write_bytes(data)
    theirs, atoms = processor(data), [atom for atom in [*ATOMS, "\n"] if "s>" not in atom]
    texts = [f"{random_text(rng, 900, atoms)}x{rng.choice(['', ' '])}" for _ in range(12)]
    (tmp_path / "a.txt").write_bytes(END.join(texts).encode())
    (tmp_path / "b.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for corpus in tmp_path / "a.txt", tmp_path / "b.jsonl":
        output = tmp_path / corpus.stem
        ray_bpe.tokenize(
            tmp_path / "m.model",
            corpus,
            output=output,
            layout="megatron",
            shard_size=5000,
            workers=2,
        )
        ids = np.concatenate([np.fromfile(file, "<u2") for file in sorted(output.glob("*.bin"))])
        assert ids.tolist() == list(chain(*theirs.encode(texts, add_eos=True))), options
        (report,) = ray_bpe.evaluate(tmp_path / "m.model", corpus, split_size=2000, workers=2)[
            "tokenizers"
        ]
        assert (report["kind"], report["total"]["tokens"]) == ("BPE", len(ids) - len(texts))
