"""Helpers that save the same records in every format, and read them back as documents."""

import csv
import io
import json
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe.corpus.reader import Reader
from ray_bpe.corpus.sources import list_sources
from ray_bpe.corpus.splits import segments_of
from ray_bpe.corpus.totals import Totals
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import make_spec
from ray_bpe.settings.specs import EvalSpec

from texts import PATTERNS

COLUMNAR = ["parquet", "arrow", "feather"]
NESTING = ["jsonl", *COLUMNAR]
ALL = [*NESTING, "csv", "tsv"]
_READER = Reader(Pretokenizer(Recipe.of_pattern(PATTERNS["gpt2"]), []))


def save(path, records, rows=3):
    """`records` are dicts or a table, and `rows` of them go in a row group or a record batch."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            dialect = "excel" if path.suffix == ".csv" else "excel-tab"
            writer = csv.DictWriter(file, records[0], dialect=dialect)
            writer.writeheader()
            writer.writerows(records)
    else:
        table = pa.Table.from_pylist(records) if isinstance(records, list) else records
        if path.suffix == ".parquet":
            pq.write_table(table, path, row_group_size=rows)
        else:
            new = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
            with new(path, table.schema) as writer:
                writer.write_table(table, rows)
    return path


def write_all(folder, files):
    """`files` has text or bytes by path."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def lines(*texts, **fields):
    return "".join(json.dumps({"text": text, **fields}) + "\n" for text in texts).encode()


def packed(kind, files):
    """Return a zip or tar archive. `files` are pairs, or a dict, of a name and text or bytes."""
    pairs = files.items() if isinstance(files, dict) else files
    pairs = [(name, data.encode() if isinstance(data, str) else data) for name, data in pairs]
    if kind == "zip":
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in pairs:
                archive.writestr(name, data)
        return buffer.getvalue()
    mode = {"tar": "w", "tgz": "w:gz"}.get(kind) or kind.replace("tar.", "w:")
    with tarfile.open(mode=mode, fileobj=(buffer := io.BytesIO())) as archive:
        for name, data in pairs:
            (header := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def batches(path, totals, size=10**9, keep=(), **settings):
    spec = make_spec(EvalSpec, inputs=path, **settings)
    ((_, files, reading),) = list_sources(spec, spec.all_sources(), None)
    for segment in segments_of(files, reading, size):
        yield from _READER.batches(segment, reading, totals, keep)


def read(path, size=10**9, keep=(), **settings):
    """Return the documents, the totals and the table of kept fields."""
    documents, totals, kept = [], Totals(), []
    for batch in batches(path, totals, size, keep, **settings):
        documents += [document.decode() for document in batch.documents.to_list()]
        if keep:
            assert len(batch.kept) == batch.documents.size
            kept.append(pa.table(batch.kept))
    # A column of only nulls has no type yet.
    return documents, totals, pa.concat_tables(kept, promote_options="default") if kept else None
