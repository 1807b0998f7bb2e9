"""Each document's file and row, in each kind of input."""

import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import END
from shard_readers import manifest_of, read_shards, tokenize

pytestmark = pytest.mark.usefixtures("small_pieces")


def write(path, texts):
    """Return the text at each file and row."""
    table, found = pa.table({"text": texts}), dict(enumerate(texts))
    if path.suffix == ".jsonl":  # Python parses the lines with a NaN, and a kernel the others
        records = ({"text": t} | ({} if len(t) % 5 else {"n": float("nan")}) for t in texts)
        path.write_text("".join(json.dumps(r) * bool(r["text"]) + "\n" for r in records))
    elif path.suffix == ".json":
        path.write_text(json.dumps(table.to_pylist(), indent=1))
    elif path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=20, compression="none")
    elif path.suffix == ".csv":
        table.to_pandas().to_csv(path)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, 20)
    elif path.suffix == ".txt":
        path.write_text(END.join(texts), "utf-8")
        found = dict(enumerate(filter(None, texts)))
    else:
        members = {}
        with tarfile.open(path, "w") as archive:
            for i in range(3):
                own = write(member := path.with_name(f"{i}.txt"), texts[i::3])
                archive.add(member, member.name)
                members |= {(f"{path}/{i}.txt", row): text for (_, row), text in own.items()}
        return members
    return {(str(path), row): text for row, text in found.items() if text}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv", "arrow", "txt", "tar"])
def test_each_document_has_its_file_and_row(suffix, small, texts, expected, tmp_path):
    texts = [text * bool(i % 9) for i, text in enumerate(texts[:200])]
    paths, output = [tmp_path / f"{name}.{suffix}" for name in "ab"], tmp_path / "o"
    wanted = write(paths[0], texts) | write(paths[1], texts[::-1])
    settings = {"shard_size": "14kB", "provenance": True, "shuffle": suffix in ("jsonl", "txt")}
    tokenize(small, paths, output, **settings)
    found = {}
    for shard, documents in zip(manifest_of(output)["shards"], read_shards(output), strict=True):
        rows, start = pq.read_table(output / f"{shard['name']}.provenance.parquet").to_pylist(), 0
        for row, ids in zip(rows, documents, strict=True):
            assert row["start"] == start
            found[row["source_file"], row["source_row"]], start = ids, start + len(ids)
    assert found == dict(zip(wanted, expected(wanted.values()), strict=True))
