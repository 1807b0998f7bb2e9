"""The files of each layout, against datatrove's own."""

import json

import datasets
import fsspec
import humanize
import pandas
import pyarrow.parquet as pq
import pytest
from datatrove.data import Document
from datatrove.pipeline.tokens import DocumentTokenizer, MegatronDocumentTokenizer
from transformers import AutoTokenizer

from ray_bpe.errors import ConfigError, InputError
from ray_bpe.storage import versioned
from ray_bpe.token_shards import layouts, parquet
from ray_bpe.token_shards.folder import Manifest

from helpers import END, ROOT
from shard_readers import read_documents, read_shards, shard_files, tokenize, write_jsonl


@pytest.fixture(scope="module")
def wide(small, tmp_path_factory):
    """The same tokenizer, with tokens that no text gives before its special ones, up to 128,000."""
    file = json.loads((small / "tokenizer.json").read_text())
    vocab, added = file["model"]["vocab"], file["added_tokens"]
    for token in added:
        vocab.pop(token["content"], None)
    vocab |= {f"unused{i}": i for i in range(len(vocab), 128_001 - len(added))}
    for i, token in enumerate(added, len(vocab)):
        token["id"] = i
    path = tmp_path_factory.mktemp("wide") / "tokenizer.json"
    path.write_text(json.dumps(file))
    return path


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize("layout", ["megatron", "datatrove"])
def test_the_files_are_datatroves(layout, bits, small, wide, real_documents, tmp_path):
    tokenizer = str(wide if bits == 32 else small / "tokenizer.json")
    texts = [*(text[:3000] for text in real_documents), "é 中<think>", " "]
    path, name = write_jsonl(tmp_path / "a.jsonl", texts), {"datatrove": tokenizer}.get(layout)
    manifest = tokenize(tokenizer, path, tmp_path / "o", layout, tokenizer_name=name)
    assert manifest.dtype.endswith(str(bits))

    options = {"tokenizer_name_or_path": tokenizer, "eos_token": END}
    if layout == "megatron":
        step = MegatronDocumentTokenizer(str(tmp_path / "theirs"), **options)
    else:
        step = DocumentTokenizer(str(tmp_path / "theirs"), shuffle_documents=False, **options)
    step.run(Document(text, str(i)) for i, text in enumerate(texts))
    theirs = {path.name.partition(".")[2]: path.read_bytes() for path in tmp_path.glob("theirs/*")}
    assert {n.partition(".")[2]: data for n, data in shard_files(tmp_path / "o").items()} == theirs


def test_numbers_for_people_are_datatroves(rng):
    edges = [0, 9, 999, 1005, 1015, 9995, 9996, 99_960, 999_499, 999_500, 10**12]
    for number in [*edges, *(int(10 ** rng.uniform(0, 13)) for _ in range(3000))]:
        assert layouts.for_people(number) == humanize.metric(number, unit="T")


@pytest.mark.parametrize(
    ("layout", "size", "bits", "id_type"),
    [
        ("megatron", 65_499, None, "uint16"),
        ("megatron", 65_500, None, "int32"),
        ("megatron", 65_536, 16, "uint16"),
        ("datatrove", 65_536, None, "uint16"),
        ("datatrove", 65_537, None, "uint32"),
        ("datatrove", 300, 32, "uint32"),
        ("parquet", 300, None, "int32"),
    ],
)
def test_the_width_of_ids(layout, size, bits, id_type):
    assert layouts.LAYOUTS[layout].id_type(size, bits) == id_type


def test_an_id_that_16_bits_cannot_hold_is_an_error(wide, corpus, tmp_path):
    with pytest.raises(ConfigError, match="id 128000, and 16 bits"):
        tokenize(wide, corpus, tmp_path / "o", id_bits=16)
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize("layout", ["megatron", "datatrove", "parquet"])
def test_empty_documents_are_left_out(layout, small, expected, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["", "a", ""])
    manifest = tokenize(small, path, tmp_path / "o", layout)
    assert read_documents(tmp_path / "o") == expected(["a"])
    assert manifest.sources["default"].text.empty_records == 2


def test_parquet_has_row_groups_of_whole_documents(small, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_TOKENS", 6)
    texts = ["a", "b", "c", "d", "~" * 20, "e"]
    tokenize(small, write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "o", "parquet", id_bits=16)
    assert read_documents(tmp_path / "o") == expected(texts)
    stored = pq.read_metadata(tmp_path / "o/shard-00000-00000-train.parquet")
    assert [stored.row_group(i).num_rows for i in range(stored.num_row_groups)] == [3, 1, 1, 1]


def test_a_length_that_the_index_cannot_hold_is_an_error(small, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "MOST_INDEXED_TOKENS", 1000)
    with pytest.raises(InputError, match="holds at most 1,000"):
        tokenize(small, corpus, tmp_path)
    assert not (tmp_path / "manifest.json").exists()


@pytest.mark.parametrize("validation", [None, 0.2])
def test_a_folder_of_parquet_opens_as_it_is(validation, small, texts, tmp_path):
    path, output = write_jsonl(tmp_path / "a.jsonl", texts[:50]), tmp_path / "o"
    tokenize(small, path, output, "parquet", validation=validation)
    documents = read_documents(output)
    assert pq.read_table(output)["input_ids"].to_pylist() == documents
    assert len(pandas.read_parquet(output)) == 50
    cache = {"cache_dir": tmp_path / "cache"}
    for way in {"path": str(output)}, {"path": "parquet", "data_dir": str(output)}:
        splits = datasets.load_dataset(**way, **cache)
        assert list(splits) == ["train", "validation"][: 1 + bool(validation)]
        assert [row["input_ids"] for split in splits.values() for row in split] == documents


def test_datatroves_metadata_names_what_transformers_loads(small, tmp_path):
    path, remote = write_jsonl(tmp_path / "a.jsonl", ["a"]), f"memory://{tmp_path}/tokenizer.json"

    def name(tokenizer, **settings):
        tokenize(tokenizer, path, tmp_path / "o", "datatrove", overwrite=True, **settings)
        return (tmp_path / "o/shard-00000-00000.ds.metadata").read_text().partition("|2")[0]

    assert AutoTokenizer.from_pretrained(name(small / "tokenizer.json")).eos_token == END
    fsspec.filesystem("memory").pipe(remote, (small / "tokenizer.json").read_bytes())
    with pytest.raises(ConfigError, match="--tokenizer-name"):
        name(remote)
    assert name(remote, tokenizer_name="org/model") == "org/model"


def test_version_1_of_the_manifest_opens():
    folder = ROOT / "tests/fixtures/shards-v1"
    manifest = versioned.parse(
        "manifest", 1, (folder / "manifest.json").read_bytes(), Manifest, folder
    )
    assert (manifest.layout, manifest.documents, manifest.tokens) == ("megatron", 2, 6)
    assert read_shards(folder) == [[[256, 257, manifest.eos_id], [48, 97, manifest.eos_id]]]
