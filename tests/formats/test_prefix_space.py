"""`add_prefix_space` trains, loads and exports as in Hugging Face."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers

import ray_bpe
from ray_bpe.errors import ConfigError, FormatError

from helpers import END, run_record
from shard_readers import read_documents

TEXTS = ["def f(x):", " import os", "\nif", f"a{END}b{END} c", "", "  two", "é1234"]


def theirs_trained(documents):
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.pre_tokenizer = level = pre_tokenizers.ByteLevel(add_prefix_space=True)
    options = {"initial_alphabet": level.alphabet(), "special_tokens": [END], "vocab_size": 400}
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, **options)
    theirs.train_from_iterator(documents, trainer)
    return theirs


@pytest.fixture(scope="module")
def lines(real_documents, tmp_path_factory):
    documents = [line for line in real_documents[0].split("\n") if line] + real_documents[1:3]
    (file := tmp_path_factory.mktemp("lines") / "lines.txt").write_text(END.join(documents))
    return file, documents


def test_training_and_tokenizing_equal_theirs_wherever_the_text_is_cut(lines, tmp_path):
    (file, documents), out = lines, tmp_path / "out"
    theirs = theirs_trained(documents)
    settings = {"add_prefix_space": True, "split_size": 500, "output": tmp_path / "counts"}
    ray_bpe.count(file, **settings)
    alike = {"initial_alphabet": "byte_level", "specials_first": True, "vocab_size": 400}
    ours = ray_bpe.train(counts=tmp_path / "counts", output=out, **alike)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text).ids for text in TEXTS]
    written = json.loads((out / "tokenizer.json").read_text())["model"]["merges"]
    assert written == json.loads(theirs.to_str())["model"]["merges"]
    assert "puts a space" in run_record(out)["not_written"]["tokenizer.tiktoken"]
    ray_bpe.tokenize(out, file, layout="megatron", output=tmp_path / "ids", shard_size="1kB")
    assert read_documents(tmp_path / "ids") == [theirs.encode(d + END).ids for d in documents]
    like = ray_bpe.train(file, like=out, vocab_size=300)
    assert like.encode("a") == like.encode(" a")


@pytest.mark.parametrize(
    "more", [{}, {"pattern": "llama3"}, {"pattern": "smollm2"}, {"unit": "unicode"}]
)
def test_an_export_gives_our_ids_and_comes_back(more, lines, tmp_path):
    ours = ray_bpe.train(lines[0], vocab_size=400, add_prefix_space=True, output=tmp_path, **more)
    ids, theirs = ours.encode_batch(TEXTS), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.decode(ours.encode("a")) == " a"
    assert [theirs.encode(text) for text in TEXTS] == ids
    assert ray_bpe.load(tmp_path / "tokenizer.json").encode_batch(TEXTS) == ids


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("in_settings", [False, True])
def test_a_folder_means_what_transformers_says(name, in_file, in_settings, lines, tmp_path):
    saved = theirs_trained(lines[1][:50])
    saved.pre_tokenizer.add_prefix_space = in_file
    saved.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": name, "add_prefix_space": in_settings}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    if (name, in_file, in_settings) == ("PreTrainedTokenizerFast", False, True):
        with pytest.raises(ConfigError, match="make the two agree"):
            ray_bpe.load(tmp_path)
    else:
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert ray_bpe.load(tmp_path).encode_batch(TEXTS) == list(map(theirs.encode, TEXTS))


def test_a_space_before_every_piece_is_refused_and_so_is_a_flag_against_the_file(lines, tmp_path):
    saved, file = theirs_trained(lines[1][:50]), tmp_path / "tokenizer.json"
    saved.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    saved.save(str(file))
    with pytest.raises(ConfigError, match="leave out --add-prefix-space"):
        ray_bpe.load(file, add_prefix_space=True)
    saved.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(), pre_tokenizers.ByteLevel()]
    )
    saved.save(str(file))
    with pytest.raises(FormatError, match="before every piece"):
        ray_bpe.load(file)
