"""What counts as a document, and how documents fill shards. Hugging Face gives the right ids."""

import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import ray_bpe
from ray_bpe.corpus import blocks
from ray_bpe.errors import RayBpeError
from ray_bpe.token_shards import plan

from helpers import END, ROOT, run_cli
from shard_readers import (
    manifest_of,
    read_documents,
    read_shards,
    shard_files,
    tokenize,
    write_jsonl,
)
from texts import hard_text


def test_plain_documents_come_out_whole_wherever_they_are_cut(
    small, expected, rng, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "_SMALLEST_SPLIT", 1)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 64)
    for case in range(6):
        specials = [END, "<s>", END * 2] * (case % 3)
        parts = (hard_text(rng, extra=[*specials, "<think>", "import os"]) for _ in range(8))
        text = "x" + "".join(parts)
        # Skipped bytes end a document too.
        data = text.encode().replace(b"os", b"\xff" if case % 2 else b"os")
        (path := tmp_path / f"{case}.txt").write_bytes(data)
        output, eos = tmp_path / str(case), END if case % 4 else None
        settings = {"shard_size": rng.randint(40, 400), "on_invalid": "skip", "no_eos": not eos}
        manifest = tokenize(small, path, output, add_bos=case > 2, bos_token="<s>", **settings)
        totals, bos = manifest.sources["default"].text, [manifest.bos_id] * (case > 2)
        texts = [part.decode() for part in re.split(rb"<\|endoftext\|>|<s>|\xff", data)]
        assert read_documents(output) == [bos + ids for ids in expected(texts, eos)]
        assert totals.bytes == len("".join(texts).encode())
        assert totals.skipped_bytes == data.count(b"\xff")


@pytest.mark.parametrize("layout", ["megatron", "datatrove", "parquet"])
def test_a_shard_is_filled_and_only_a_lone_document_passes_its_size(
    layout, small, expected, rng, tmp_path, monkeypatch
):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 128)
    texts = ["ab cd, " * rng.choice([1, 2, 5, 9, 20, 300]) for _ in range(40)]
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(END.join(texts).encode()))
    tokenize(small, tmp_path / "a.txt.gz", tmp_path / "o", layout, shard_size=800, id_bits=32)
    packed = [[]]
    for document in expected(texts):
        if packed[-1] and sum(map(len, packed[-1])) + len(document) > 200:
            packed.append([])
        packed[-1].append(document)
    full = -2 if layout == "megatron" else None  # its last two may share their tokens
    assert read_shards(tmp_path / "o")[:full] == packed[:full]
    assert read_documents(tmp_path / "o") == expected(texts)
    assert max(len(shard[0]) for shard in packed) > 200


@pytest.mark.parametrize("bits", [16, 32])
def test_no_shard_is_too_small_for_megatrons_split(bits, small, texts, expected, tmp_path):
    """Files and splits each end just past a shard, and the first file is tiny."""
    paths = [write_jsonl(tmp_path / "a.jsonl", texts[:1]), write_jsonl(tmp_path / "b.jsonl", texts)]
    wanted = expected(texts[:1] + texts)
    for size in paths[1].stat().st_size // 2 - 100, sum(map(len, wanted)) * bits // 8 - 100:
        output, settings = tmp_path / str(size), {"shard_size": size, "id_bits": bits}
        manifest = tokenize(small, paths, output, provenance=True, **settings)
        assert read_documents(output) == wanted
        assert all(size / 10 < shard.tokens * bits / 8 <= size for shard in manifest.shards)
        rows = pq.read_table(sorted(output.glob("*.parquet")))["source_row"].to_pylist()
        assert rows == [0, *range(len(texts))]


def test_sources_and_files_keep_their_order(small, expected, real_documents, tmp_path):
    texts = [text[:9000] for text in real_documents]
    (tmp_path / "z").mkdir()
    pq.write_table(pa.table({"text": texts[:10]}), tmp_path / "z/1.parquet", row_group_size=2)
    write_jsonl(tmp_path / "z/2.jsonl", texts[10:20])
    (tmp_path / "z/3.txt").write_text(texts[20], "utf-8")
    (tmp_path / "z/4.txt").write_text(texts[21], "utf-8-sig")
    write_jsonl(tmp_path / "a.jsonl", texts[22:])
    sources = [
        {"name": "z", "paths": sorted(tmp_path.glob("z/*"), reverse=True)},
        {"name": "a", "paths": tmp_path / "a.jsonl"},
    ]
    manifest = tokenize(small, None, tmp_path / "o", sources=sources, shard_size="20kB")
    assert read_documents(tmp_path / "o") == expected(texts)
    assert {name: each.documents for name, each in manifest.sources.items()} == {"z": 22, "a": 3}


@pytest.mark.parametrize("match", [False, True])
def test_a_special_token_in_a_record_is_text_unless_asked_for(match, small, expected, tmp_path):
    texts = [f"a{END}b<think>", "<s>"]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    manifest = tokenize(small, path, tmp_path / "o", match_specials=match, eos_token="<s>")
    assert (documents := read_documents(tmp_path / "o")) == expected(texts, "<s>", match)
    assert (documents[1] == [manifest.eos_id] * 2) == match


def test_kept_fields_stay_beside_their_documents(small, expected, tmp_path):
    rows = [{"text": "a" * (i % 7), "id": i, "meta": {"even": i % 2 == 0}} for i in range(99)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=10)
    settings = {"keep": ["id", "meta"], "where": {"id": {"min": 15}}, "shard_size": 100}
    tokenize(small, tmp_path / "a.parquet", tmp_path / "o", "parquet", **settings)
    rows = [row for row in rows[15:] if row["text"]]
    wanted = [{"input_ids": expected([row.pop("text")])[0], **row} for row in rows]
    assert pq.read_table(sorted(tmp_path.glob("o/*.parquet"))).to_pylist() == wanted


def test_each_text_of_a_list_has_its_records_kept_fields(small, expected, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"t":["a","","b"],"u":"x"}\n{"t":["c"],"u":null}')
    tokenize(small, tmp_path / "a.jsonl", tmp_path / "o", "parquet", text_field="t[]", keep="u")
    stored = pq.read_table(tmp_path / "o/shard-00000-00000-train.parquet").to_pydict()
    assert stored == {"input_ids": expected("abc"), "u": ["x", "x", None]}


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_kept_list_of_json_is_a_list(shuffle, small, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 64)
    rows = [{"a": [], "b": None, "c": []}] * 5 + [{"a": ["x"], "b": [1, 2], "c": [{"k": 1}]}]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": "t"} | row) for row in rows))
    tokenize(small, tmp_path / "a.jsonl", tmp_path / "o", "parquet", keep=[*"abc"], shuffle=shuffle)
    stored = pq.read_table(tmp_path / "o", columns=[*"abc"]).to_pylist()
    assert sorted(stored, key=lambda row: row["a"]) == [*rows[:5], rows[5] | {"c": ['{"k":1}']}]


def test_a_kept_field_of_two_types_is_an_error(small, tmp_path):
    for name, value in ("a", 1), ("b", "one"):
        pq.write_table(pa.table({"text": ["a"], "id": [value]}), tmp_path / f"{name}.parquet")
    with pytest.raises(RayBpeError, match="two types"):
        tokenize(small, tmp_path, tmp_path / "o", "parquet", keep="id")


def test_workers_and_memory_change_no_byte(small, corpus, tmp_path):
    tokenize(small, corpus, tmp_path / "a", "parquet", shard_size="100kB", workers=1)
    settings = {"workers": 3, "worker_memory": "4MB", "split_size": "7kB"}
    tokenize(small, corpus, tmp_path / "b", "parquet", shard_size="100kB", **settings)
    assert len(files := shard_files(tmp_path / "a")) > 10
    assert shard_files(tmp_path / "b") == files
    assert manifest_of(tmp_path / "a") == manifest_of(tmp_path / "b")


def test_command_and_function_take_a_file_that_stores_only_ranks(tmp_path):
    ranks = ROOT / "tests/fixtures/release-facc091/output/tokenizer.tiktoken"
    (tmp_path / "a.txt").write_text("one<end>two words")
    flags = ["--pattern", "gpt2", "--special-id", "<end>=70000", "--layout", "datatrove"]
    flags += ["--eos-token", "<end>"]
    run_cli("tokenize", ranks, tmp_path / "a.txt", "-o", tmp_path / "o", *flags)
    texts = ray_bpe.load(ranks, pattern="gpt2").encode_batch(["one", "two words"])
    assert read_documents(tmp_path / "o") == [[*ids, 70000] for ids in texts]
    assert run_cli("status", tmp_path / "o").stdout.startswith("done")
    settings = {"pattern": "gpt2", "special_token_ids": {"<end>": 70000}, "layout": "datatrove"}
    settings["eos_token"] = "<end>"
    ray_bpe.tokenize(ranks, tmp_path / "a.txt", output=tmp_path / "python", **settings)
    assert shard_files(tmp_path / "python") == shard_files(tmp_path / "o")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layout": None}, "layout is not set"),
        ({"layout": "megatorn"}, "did you mean 'megatron'"),
        ({"id_bits": 8}, "use 16 or 32"),
        ({"eos_token": "<|endoftxt|>"}, "did you mean '<|endoftext|>'"),
        ({"eos_token": "<s>", "no_eos": True}, "keep one"),
        ({"added_tokens": ["<think>", "<tool>"]}, "lacks '<tool>'"),
        ({"bos_token": "<b>"}, "lacks '<b>'"),
        ({"add_bos": True}, "name it with --bos-token"),
        ({"pack": 9}, "has no rows"),
        ({"chat_field": "messages", "layout": "parquet"}, "plain text"),
        ({"keep": "url"}, "holds only ids"),
        ({"keep": "url", "layout": "parquet"}, "plain text"),
        ({"inputs": None}, "there is no input"),
        ({"inputs": None, "sources": [{"name": "a", "paths": "a", "max_bytes": 9}]}, "max_bytes"),
    ],
)
def test_a_wrong_setting_is_named_before_anything_is_written(
    settings, cause, small, corpus, tmp_path
):
    with pytest.raises(RayBpeError, match=re.escape(cause)):
        tokenize(small, **{"inputs": corpus, "output": tmp_path / "o"} | settings)
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(
    ("settings", "eos"),
    [
        ({}, END),
        ({"pad_token": END}, END),
        ({"eos_token": "</s>"}, "</s>"),
        ({"special_tokens": ["<|im_end|>"], "eos_token": "<|im_end|>"}, "<|im_end|>"),
        ({"special_tokens": ["<pad>"]}, None),
        ({"special_tokens": ["<pad>"], "pad_token": "<pad>"}, None),
        ({"special_tokens": ["</s>"]}, None),
        ({"special_tokens": ["<a>", "<b>"]}, None),
        ({"eos_token": "<|im_end|>"}, None),
        ({"eos_token": "</s>", "chat_template": "chat.jinja"}, None),
        ({"special_tokens": ["<|end_of_text|>"], "eos_token": "<|eot_id|>"}, None),
    ],
)
def test_documents_end_in_the_folders_eos_unless_that_is_in_doubt(
    settings, eos, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "ray_bpe")
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content + eos_token }}")
    (tmp_path / "a.txt").write_text("low lower")
    ids = ray_bpe.train("a.txt", vocab_size=260, output="t", **settings).special_tokens
    if eos:
        assert json.loads((tmp_path / "t/tokenizer_config.json").read_text())["eos_token"] == eos
    else:
        with pytest.raises(RayBpeError, match="ends a document with --eos-token"):
            tokenize("t", "a.txt", "o")
        assert not (tmp_path / "o").exists()
    token = eos or min(ids)
    tokenize("t", "a.txt", "o", eos_token=None if eos else token)
    assert read_documents(tmp_path / "o")[0][-1] == ids[token]
    assert f"Each document ends with {token!r}" in caplog.text


@pytest.mark.parametrize(
    ("match", "separator"),
    [(True, None), (True, "<s>"), (False, "\n\n"), (False, END), (False, "none")],
)
def test_only_the_separator_divides_if_it_is_given_or_specials_are_matched(
    match, separator, small, expected, rng, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "_SMALLEST_SPLIT", 1)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 64)
    parts = ["a", " word", " none", "<s>", END, "\n", "\n\n", "<think>", "é"]
    text = "a<s>b" + "".join(rng.choices(parts, k=600))
    (path := tmp_path / "a.txt").write_text(text, "utf-8")
    tokenize(small, path, tmp_path / "o", match_specials=match, separator=separator, shard_size=150)
    texts = [text] if separator == "none" else text.split(separator or END)
    assert read_documents(tmp_path / "o") == expected(texts, match_specials=match)
    with pytest.raises(RayBpeError, match="other inputs or settings"):
        tokenize(small, path, tmp_path / "o", match_specials=match, separator="<", shard_size=150)


@pytest.mark.parametrize("unknown", [None, "<s>"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_byte_without_a_token_follows_on_invalid(name, unknown, small, tmp_path):
    document = json.loads((small / "tokenizer.json").read_bytes())
    vocabulary = document["model"]["vocab"]
    vocabulary["unreachable"] = vocabulary.pop("Ą")  # the byte 4
    (file := tmp_path / "tokenizer.json").write_text(json.dumps(document))
    dropping = tokenizers.Tokenizer.from_file(str(file))
    document["model"]["unk_token"] = unknown
    file.write_text(json.dumps(document))
    texts, path = ["fine", "a \x04 b\x04", " \x04", "-\x04-"], tmp_path / name
    write_jsonl(path, texts) if name == "a.jsonl" else path.write_text(END.join(texts))
    with pytest.raises(RayBpeError, match=f"{name} has the byte 0x04.*--on-invalid"):
        tokenize(file, path, tmp_path / "o")
    assert not (tmp_path / "o/manifest.json").exists()

    totals = tokenize(file, path, tmp_path / "skip", on_invalid="skip").sources["default"].text
    assert read_documents(tmp_path / "skip") == [dropping.encode(t + END).ids for t in texts]
    assert (totals.skipped_bytes, totals.replaced_bytes) == (4, 0)
    totals = tokenize(file, path, tmp_path / "new", on_invalid="replace").sources["default"].text
    decoded = dropping.decode_batch(read_documents(tmp_path / "new"), skip_special_tokens=False)
    assert decoded == [text.replace("\x04", unknown or "\ufffd") + END for text in texts]
    assert (totals.skipped_bytes, totals.replaced_bytes) == (0, 4)


def test_a_corpus_without_text_is_refused(small, tmp_path):
    (tmp_path / "a.txt").write_text(END * 3)
    with pytest.raises(RayBpeError, match="has no text"):
        tokenize(small, tmp_path / "a.txt", tmp_path / "o")
    assert not (tmp_path / "o/manifest.json").exists()


def test_tiny_files_still_make_several_tasks(small, texts, expected, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for i, text in enumerate(texts):
        (folder / f"{i:03}.txt").write_bytes(text.encode())
    shards = tokenize(small, folder, tmp_path / "o", shard_size="100kB").shards
    assert len({shard.name.split("-")[1] for shard in shards}) > 2
    assert read_documents(tmp_path / "o") == expected(texts)
