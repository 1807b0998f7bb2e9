"""Unigram and WordPiece in `encode`, `decode` and `tokenize`, against their own libraries."""

import io
import json
import random
import shutil

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import ray_bpe
from ray_bpe.corpus import blocks
from ray_bpe.errors import ConfigError, FormatError, InputError
from ray_bpe.formats import foreign
from ray_bpe.token_shards import plan

from helpers import END, invoke, unavailable
from shard_readers import read_documents, tokenize, write_jsonl

PARTS = [*["the", "Then", "it's", "12345", "привет", "日本語", "e\u0301", "ﬁ"], *"   \n./<s>"]
RNG = random.Random(0)
DOCUMENTS = ["a" + "".join(RNG.choices(PARTS, k=RNG.randint(0, 60))) for _ in range(60)]
DOCUMENTS = [text.replace("<s>", "s").replace("</s>", "s") for text in DOCUMENTS]
TEXT = "the Then </s> it's ☃  привет\n"
KINDS = ["wordpiece/tokenizer.json", "unigram/tokenizer.json", "sentencepiece/spiece.model"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    (folder / "text.txt").write_bytes(END.join(DOCUMENTS).encode())
    common = {"special_tokens": ["<unk>", "</s>"], "show_progress": False}
    stages = {
        "wordpiece": (
            models.WordPiece(unk_token="<unk>"),
            trainers.WordPieceTrainer(vocab_size=90, **common),
            *(
                normalizers.BertNormalizer(),
                pre_tokenizers.BertPreTokenizer(),
                decoders.WordPiece(),
            ),
        ),
        "unigram": (
            models.Unigram(),
            trainers.UnigramTrainer(vocab_size=60, unk_token="<unk>", **common),
            *(normalizers.NFKC(), pre_tokenizers.Metaspace(), decoders.Metaspace()),
        ),
    }
    for name, (model, trainer, *others) in stages.items():
        made = tokenizers.Tokenizer(model)
        made.normalizer, made.pre_tokenizer, made.decoder = others
        made.train_from_iterator(DOCUMENTS, trainer)
        made.add_tokens(["<added>"])
        made.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
        (folder / name).mkdir()
        made.save(str(folder / name / "tokenizer.json"))
        (folder / name / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(DOCUMENTS),
        model_writer=(model := io.BytesIO()),
        vocab_size=50,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        eos_id=1,
        bos_id=2,
    )
    (folder / "sentencepiece").mkdir()
    (folder / KINDS[2]).write_bytes(model.getvalue())
    return folder


def library_of(file):
    """Return its functions that encode and decode."""
    if file.suffix == ".model":
        processor = sentencepiece.SentencePieceProcessor(str(file))
        return lambda text, template=False: processor.encode(text), processor.decode
    theirs = tokenizers.Tokenizer.from_file(str(file))
    return (
        lambda text, template=False: theirs.encode(text, add_special_tokens=template).ids,
        lambda ids: theirs.decode(ids, skip_special_tokens=False),
    )


def encoded(*arguments, text=TEXT):
    return [int(word) for word in invoke("encode", *arguments, input=text).split()]


def assert_commands_are_theirs(file, folder, output, eos, **settings):
    encode, decode = library_of(file)
    assert encoded(file) == (ids := encode(TEXT))
    assert encoded(file, "--add-special-tokens") == encode(TEXT, True)
    assert invoke("decode", file, input=" ".join(map(str, ids))) == decode(ids)
    tokenize(file, folder / "text.txt", output, **settings)
    assert read_documents(output) == [[*encode(text), eos] for text in DOCUMENTS]


@pytest.mark.parametrize("kind", KINDS)
def test_commands_give_the_librarys_ids_wherever_text_is_cut(folder, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 128)
    monkeypatch.setattr(plan, "_SMALLEST_SPLIT", 1)
    monkeypatch.setattr(foreign, "_BYTES_AT_A_TIME", 100)
    assert_commands_are_theirs(folder / kind, folder, tmp_path, 1, shard_size=700, workers=2)
    assert encoded((folder / kind).parent) == encoded(folder / kind)
    assert encoded(folder / kind, text="") == []
    rows = invoke("encode", folder / kind, "--show", input="the привет").splitlines()
    assert len(rows) == 2 and "привет" in rows[1]


@pytest.mark.parametrize(
    ("name", "file", "eos"),
    [
        ("google-t5/t5-small", "spiece.model", ("</s>", 1)),
        ("google-t5/t5-small", "tokenizer.json", ("</s>", 1)),
        ("google-bert/bert-base-uncased", "tokenizer.json", ("[SEP]", 102)),
    ],
)
def test_real_tokenizers(folder, tmp_path, name, file, eos):
    from huggingface_hub import hf_hub_download

    try:
        path = shutil.copyfile(hf_hub_download(name, file), tmp_path / file)
    except OSError as error:
        unavailable(f"no download of {name}: {error}")
    assert_commands_are_theirs(path, folder, tmp_path / "out", eos[1], eos_token=eos[0])


@pytest.mark.parametrize("kind", KINDS)
def test_only_trusted_text_makes_a_special_token(folder, tmp_path, kind):
    file, encode = folder / kind, library_of(folder / kind)[0]
    records = write_jsonl(tmp_path / "a.jsonl", ["the</s> it's <added>", "\0", "the"])
    tokenize(file, records, tmp_path / "text")
    first, _, last = read_documents(tmp_path / "text")
    assert first.count(1) == 1 and first[-2:] == [encode("<added>")[-1], 1]
    assert last == [*encode("the"), 1]
    assert 1 not in encoded(file, "--specials-as-text")
    tokenize(file, records, tmp_path / "matched", match_specials=True)
    expected = [*encode("the"), 1, *encode(" it's <added>"), 1]
    assert read_documents(tmp_path / "matched")[0] == expected
    (plain := tmp_path / "a.txt").write_text("the</s>Then")
    tokenize(file, plain, tmp_path / "plain")
    assert read_documents(tmp_path / "plain") == [[*encode(text), 1] for text in ("the", "Then")]


def test_shards_can_be_shuffled_and_estimated(folder, tmp_path):
    given, settings = (folder / KINDS[2], folder / "text.txt"), {"shuffle": True, "add_bos": True}
    made, encode = tokenize(*given, tmp_path / "a", **settings), library_of(given[0])[0]
    assert sorted(read_documents(tmp_path / "a")) == sorted([2, *encode(t), 1] for t in DOCUMENTS)
    estimate = ray_bpe.tokenize(*given, output=tmp_path / "b", layout="megatron", dry_run=True)
    assert estimate["estimate"]["tokens"] == pytest.approx(made.tokens, rel=0.3)


def test_another_model_does_not_resume_these_shards(folder, tmp_path):
    file = tmp_path / "tokenizer.json"
    document = json.loads((folder / KINDS[1]).read_text("utf-8"))
    file.write_text(json.dumps(document))
    tokenize(file, folder / "text.txt", tmp_path / "out", no_eos=True)
    file.write_text(json.dumps(document | {"normalizer": None}))
    with pytest.raises(ConfigError, match="--overwrite"):
        tokenize(file, folder / "text.txt", tmp_path / "out", no_eos=True)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"pattern": "gpt2"}, "leave out --pattern"),
        ({"special_tokens": ["<new>"]}, "give it as --separator"),
        ({"separator": "none"}, "with --separator"),
    ],
)
def test_refusals_have_a_remedy(folder, tmp_path, monkeypatch, settings, remedy):
    monkeypatch.setattr(foreign, "MAX_DOCUMENT_BYTES", 1000)
    with pytest.raises((ConfigError, InputError), match=remedy):
        tokenize(folder / KINDS[0], folder / "text.txt", tmp_path, **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_other_uses_name_the_commands_that_take_it(folder, kind):
    with pytest.raises(FormatError, match="encode, decode, tokenize and eval take"):
        ray_bpe.load(folder / kind)


def test_a_bpe_without_its_settings_is_not_taken_for_unigram(folder, tmp_path):
    from ray_bpe.formats.sentencepiece_proto import ModelProto

    pieces = ModelProto.FromString((folder / KINDS[2]).read_bytes()).pieces
    (file := tmp_path / "a.model").write_bytes(ModelProto(pieces=pieces).SerializeToString())
    with pytest.raises(FormatError, match="cut short"):
        tokenize(file, folder / "text.txt", tmp_path / "out")


def test_a_bare_list_of_word_pieces_has_a_remedy(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\nthe\n")
    with pytest.raises(FormatError, match="save_pretrained"):
        ray_bpe.load(tmp_path)
