"""Models of SentencePiece's give its ids and its text, wherever the text is cut."""

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from ray_bpe.tokenizer import streaming

from sentencepiece_cases import (
    ATOMS,
    CASES,
    opened,
    processor,
    random_lines,
    random_options,
    random_text,
    size_for,
    their_model,
)


def edited(data, rng):
    """Real files were changed by hand: scores tie, and pieces are lacking or unused."""
    file = ModelProto.FromString(data)
    for i, piece in enumerate(file.pieces):
        if piece.type == piece.NORMAL and rng.random() < 0.4:
            change = rng.choice(["tie", "tie", "tie", "raise", "unused", "remove"])
            piece.score = {"tie": -1e9, "raise": -rng.randrange(5)}.get(change, piece.score)
            piece.type = piece.UNUSED if change == "unused" else piece.NORMAL
            piece.piece = f"gone{i}" if change == "remove" else piece.piece
    return file.SerializeToString()


def in_parts(text, rng):
    edges = sorted(rng.choices(range(len(text) + 1), k=len(text) // 40))
    return [text[start:end] for start, end in zip([0, *edges], [*edges, None], strict=True)]


@pytest.mark.parametrize("case", CASES)
def test_ids_and_text_equal_sentencepiece(case, rng, tmp_path):
    options = random_options(rng)
    data = their_model(random_lines(rng), size_for(rng, options), **options)
    data = edited(data, rng) if case % 2 else data
    ours, theirs = opened(data, tmp_path), processor(data)
    atoms = [*ATOMS, "\n", "▅", "ﷺ", "ǆ", "ß"]
    texts = [random_text(rng, rng.choice([3, 30, 300]), atoms) for _ in range(100)]
    texts += [" ", "\x01", "▁", "ﷺ" * 300]
    for text, ids in zip(texts, ours.encode_batch(texts), strict=True):
        assert ids == ours.encode(text) == theirs.encode(text), (text, options)
        assert ours.decode(ids) == theirs.decode(ids), (text, options)
    likely = [*range(ours.vocab_size), *[1, 2, *theirs.encode("  a é")] * 20]
    for ids in (rng.choices(likely, k=rng.randint(1, 6)) for _ in range(200)):
        assert ours.decode(ids) == theirs.decode(ids), (ids, options)

    text = "".join(texts)
    line = b"".join(streaming.encoded(ours._model, in_parts(text, rng), False, False)).decode()
    assert list(map(int, line.split())) == theirs.encode(text), options
    back = b"".join(streaming.decoded(ours._model, in_parts(line, rng))).decode()
    assert back == theirs.decode(theirs.encode(text))
