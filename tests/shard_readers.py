"""Runs `tokenize`, and reads its shards back with none of its code."""

import hashlib
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from ray_bpe.jobs.tokenize import Tokenize
from ray_bpe.settings.config import make_spec
from ray_bpe.settings.specs import TokenizeSpec


def tokenize(tokenizer, inputs, output, layout="megatron", **settings):
    settings |= {"tokenizer": tokenizer, "inputs": inputs, "output": output, "layout": layout}
    return Tokenize(make_spec(TokenizeSpec, **settings)).run()


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def shard_files(folder):
    paths = sorted(Path(folder).rglob("shard-*.*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def manifest_of(folder):
    (file,) = folder.glob("*manifest.json")
    return json.loads(file.read_text())


def read_shards(folder, split=None):
    """The documents of each shard, as lists of ids. All that the manifest says is checked."""
    manifest = manifest_of(folder)
    files, shards = shard_files(folder), []
    assert [name for shard in manifest["shards"] for name in shard["files"]] == list(files)
    for shard in manifest["shards"]:
        for name, stated in shard["files"].items():
            digest = hashlib.sha256(files[name]).hexdigest()
            assert stated == {"bytes": len(files[name]), "sha256": digest}
        documents = _READERS[manifest["layout"]](folder / shard["name"], manifest["dtype"])
        assert (shard["documents"], shard["tokens"]) == (len(documents), sum(map(len, documents)))
        shards += [documents] if split in (None, shard.get("split")) else []
    for key in ("documents", "tokens"):
        assert manifest[key] == sum(shard[key] for shard in manifest["shards"])
        assert manifest[key] == sum(source[key] for source in manifest["sources"].values())
    return shards


def read_documents(folder, split=None):
    return [document for shard in read_shards(folder, split) for document in shard]


def _read_megatron(stem, dtype):
    index, ids = Path(f"{stem}.idx").read_bytes(), np.fromfile(f"{stem}.bin", dtype)
    (count,) = struct.unpack_from("<Q", index, 18)
    lengths = np.frombuffer(index, "<i4", count, 34)
    starts = np.frombuffer(index, "<i8", count, 34 + 4 * count) // ids.itemsize
    assert lengths.sum() == len(ids)
    return [ids[start : start + n].tolist() for start, n in zip(starts, lengths, strict=True)]


def _read_datatrove(stem, dtype):
    ids, ends = np.fromfile(f"{stem}.ds", dtype), np.fromfile(f"{stem}.ds.index", "<i8")
    assert ends[-1] == len(ids)
    return [document.tolist() for document in np.split(ids, ends[:-1])]


def _read_parquet(stem, dtype):
    column = pq.read_table(f"{stem}.parquet")["input_ids"]
    assert str(column.type.value_type) == dtype
    return column.to_pylist()


_READERS = {"megatron": _read_megatron, "datatrove": _read_datatrove, "parquet": _read_parquet}
