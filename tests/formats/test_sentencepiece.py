"""SentencePiece's files, and the forms that they take as a `tokenizer.json`."""

import json

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

import ray_bpe
from ray_bpe.errors import FormatError
from ray_bpe.tokenizer import streaming

from helpers import ROOT
from sentencepiece_cases import (
    ATOMS,
    CASES,
    mistral_model,
    opened,
    pieces_of,
    processor,
    random_lines,
    random_options,
    random_text,
    size_for,
    their_model,
)

ESCAPE, PREPEND = normalizers.Replace(" ", "▁"), normalizers.Prepend("▁")
FUSING = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
STRIPPING = decoders.Sequence([*FUSING, decoders.Strip(" ", 1)])
FORMS = {
    "llama, legacy": (normalizers.Sequence([PREPEND, ESCAPE]), None, STRIPPING),
    "llama": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), STRIPPING),
    "gemma": (ESCAPE, pre_tokenizers.Split(" ", "merged_with_previous"), decoders.Sequence(FUSING)),
    "words": (
        normalizers.NFKC(),
        pre_tokenizers.Metaspace(),
        decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]),
    ),
    "never": (None, pre_tokenizers.Metaspace(prepend_scheme="never"), decoders.Sequence(FUSING)),
    "generic": (
        normalizers.Sequence([ESCAPE, normalizers.Replace(Regex(r"\A▁"), "▁▁")]),
        pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(split=False),
                pre_tokenizers.Split(Regex(r"b▁a|\|\|"), "isolated"),
            ]
        ),
        STRIPPING,
    ),
}


def as_huggingface(data, folder):
    (folder / "m.model").write_bytes(data)
    ray_bpe.convert(folder / "m.model", folder / "hf", "huggingface")
    return tokenizers.Tokenizer.from_file(str(folder / "hf" / "tokenizer.json"))


@pytest.mark.parametrize("case", CASES)
def test_our_tokenizer_json_gives_sentencepieces_ids(case, rng, tmp_path):
    options = random_options(rng) | {"control_symbols": []}
    data = their_model(random_lines(rng), size_for(rng, options), **options)
    theirs, huggingface = processor(data), as_huggingface(data, tmp_path)
    # These are the texts that docs/sentencepiece.md excepts.
    excepted = {"<s>", "</s>", "<0x41>"}
    if options["normalization_rule_name"] != "identity":
        excepted |= {"\u0301", "e\u0301", "\u1112\u1161", "ﬁ", "\t", "▁"}
    atoms = [atom for atom in ATOMS if atom not in excepted]
    for text in (
        random_text(rng, atoms=atoms) + "a" + random_text(rng, 3, atoms) for _ in range(150)
    ):
        assert huggingface.encode(text).ids == theirs.encode(text), (text, options)
    assert huggingface.encode("").ids == []

    ray_bpe.convert(tmp_path / "m.model", tmp_path / "own", "ray-bpe")
    ray_bpe.convert(tmp_path / "own", tmp_path / "again.model", "sentencepiece")
    assert pieces_of((tmp_path / "again.model").read_bytes()) == pieces_of(data)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("byte_fallback", [True, False])
def test_forms_of_tokenizer_json_follow_hugging_face(form, byte_fallback, rng, tmp_path):
    options = {"byte_fallback": byte_fallback, "normalization_rule_name": "identity"}
    options |= {"allow_whitespace_only_pieces": True, "remove_extra_whitespaces": False}
    options |= {"split_by_whitespace": rng.random() < 0.5, "character_coverage": 0.99}
    theirs = as_huggingface(
        their_model(random_lines(rng), size_for(rng, options), **options), tmp_path
    )
    theirs.normalizer, theirs.pre_tokenizer, theirs.decoder = FORMS[form]
    theirs.add_tokens([AddedToken("<u>", normalized=form != "generic")])
    theirs.add_tokens([AddedToken(t, normalized=False) for t in ("▁▁", "\t", "日本")])
    theirs.add_special_tokens([AddedToken("<m>", lstrip=True)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = ray_bpe.load(tmp_path / "tokenizer.json")
    ray_bpe.convert(tmp_path / "tokenizer.json", tmp_path / "own", "ray-bpe")
    ray_bpe.convert(tmp_path / "own", tmp_path / "again.json", "huggingface")
    again = tokenizers.Tokenizer.from_file(str(tmp_path / "again.json"))
    texts = [random_text(rng, atoms=[*ATOMS, "<m>", "\n", "ß"]) for _ in range(200)]
    for text in texts:
        ids = theirs.encode(text).ids
        assert ours.encode(text) == again.encode(text).ids == ids, text
        assert ours.decode(ids) == theirs.decode(ids, False) == again.decode(ids, False), text
    for ids in (rng.choices(range(ours.vocab_size), k=4) for _ in range(200)):
        assert ours.decode(ids) == theirs.decode(ids, False), ids
    text = "".join(texts)
    parts = [text[i : i + 20] for i in range(0, len(text), 20)]
    line = b"".join(streaming.encoded(ours._model, parts, False, False))
    assert list(map(int, line.split())) == theirs.encode(text).ids


@pytest.mark.parametrize(
    "name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3"]
)
def test_mistrals_model_before_and_after_an_extension(name, real_documents, rng, tmp_path):
    tamil = [random_text(rng, 60, "அஆகஙசஞடணதநபமயரலவழளறனாிீு்   ") for _ in range(300)]
    texts = [*real_documents[:3], *tamil[:20], "a[REFERENCE_DOC_1] b", "😀\t\x00 ▁ 12"]
    texts += [" " * n + end for n in range(70) for end in ("", "x")]
    file, output = mistral_model(name), tmp_path / "out"
    old = processor(file.read_bytes())
    assert ray_bpe.load(file).encode_batch([*texts, "<s>[INST]"]) == old.encode(
        [*texts, "<s>[INST]"]
    )

    ours = ray_bpe.train(
        texts=tamil, from_tokenizer=file, add=200, output=output, no_checkpoint=True
    )
    data = (output / "tokenizer.model").read_bytes()
    assert pieces_of(data)[:-200] == pieces_of(file.read_bytes())
    scores = [score for _, score, _ in pieces_of(data)[-200:]]
    assert scores == sorted(set(scores), reverse=True) and scores[0] < -1e9
    huggingface = tokenizers.Tokenizer.from_file(str(output / "tokenizer.json"))
    expected = processor(data).encode(texts)
    assert ours.encode_batch(texts) == [huggingface.encode(text).ids for text in texts] == expected
    assert len(ours.encode(tamil[0] * 9)) < 0.8 * len(old.encode(tamil[0] * 9))


def test_a_model_takes_the_settings_beside_it(rng, tmp_path):
    data = their_model(random_lines(rng), 100)
    config = {"add_bos_token": True, "bos_token": "<s>", "pad_token": "<pad>", "chat_template": "x"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"add_prefix_space": True}))
    (tmp_path / "tokenizer.model").write_bytes(data)
    ours = ray_bpe.load(tmp_path)
    assert (ours.special_tokens["<pad>"], ours.chat_template) == (100, "x")
    assert ours.encode("ab", add_special_tokens=True) == processor(data).encode("ab", add_bos=True)


def test_a_damaged_model_is_refused_or_stays_in_bounds(rng, tmp_path):
    data = their_model(random_lines(rng), 100)
    for end in 40, 700, len(data) - 1000:
        with pytest.raises(FormatError, match=r"damaged|cut short"):
            opened(data[:end], tmp_path)
    damaged = bytearray(data)
    for _ in range(20_000):
        damaged[rng.randrange(10_000, 150_000)] = rng.randrange(256)
    ours = opened(damaged, tmp_path)
    assert ours.decode(ours.encode("".join(map(chr, range(0x3400)))))


def test_version_3_of_model_json_still_opens():
    ours = ray_bpe.load(ROOT / "tests/fixtures/model-v3")
    assert ours.encode("the thin  é<u>") == (ids := [263, 261, 262, 270, 270, 199, 173, 3])
    assert ours.decode([1, *ids]) == "the thin  é<u>"
