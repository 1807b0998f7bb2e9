"""SentencePiece's BPE through every job, against that library."""

import pytest

import ray_bpe

from sentencepiece_cases import (
    CASES,
    pieces_of,
    processor,
    random_lines,
    random_options,
    random_text,
    size_for,
    their_model,
    written,
)

LLAMA_2 = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "split_digits": True,
    "allow_whitespace_only_pieces": True,
    "character_coverage": 0.99995,
    "byte_fallback": True,
}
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
    expected = their_model(lines, size, **options)
    assert pieces_of(model_in(tmp_path / "out")) == pieces_of(expected), options
    theirs, rewritten = processor(expected), processor(model_in(tmp_path / "out"))
    texts = [random_text(rng) for _ in range(50)]
    assert ours.encode_batch(texts) == rewritten.encode(texts) == theirs.encode(texts), options
    for role in ("unk_id", "bos_id", "eos_id", "pad_id"):
        assert getattr(rewritten, role)() == getattr(theirs, role)()
