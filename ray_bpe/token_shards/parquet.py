"""Shards as Parquet, and the Parquet file that gives the provenance of any other shard."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe.jit import Int64s
from ray_bpe.kernels.arrow import number_array
from ray_bpe.settings.tokenizing import IDS_COLUMN, LENGTHS_COLUMN, MASKS_COLUMN
from ray_bpe.token_shards.content import Content, Documents, Index, joined_tables

ROW_GROUP_TOKENS = 1 << 22
_ROW_GROUP_KEPT_BYTES = 8 << 20


def write_shard(content: Content, file: IO[bytes]) -> None:
    """A row is a document. A packed row has a list of lengths instead, and of each kept field."""
    sources = {IDS_COLUMN: (content.ids, content.id_type)}
    if content.masks:
        sources[MASKS_COLUMN] = content.masks, np.dtype(np.int8)
    for source, _ in sources.values():
        source.seek(0)

    def tables() -> Iterator[Any]:
        for offsets, others in _row_groups(content.listed, content.row_tokens):
            rows = bounds = (offsets - offsets[0]).astype(np.int32)
            if content.row_tokens:
                rows = np.arange(0, bounds[-1] + 1, content.row_tokens, dtype=np.int32)
                firsts = number_array(bounds.searchsorted(rows).astype(np.int32))
                others = {LENGTHS_COLUMN: number_array(np.diff(bounds))} | others
                others = {name: pa.ListArray.from_arrays(firsts, v) for name, v in others.items()}
            columns = {}
            for name, (source, kind) in sources.items():
                values = np.frombuffer(source.read(int(rows[-1]) * kind.itemsize), kind)
                columns[name] = pa.ListArray.from_arrays(number_array(rows), number_array(values))
            yield pa.table(columns | others)

    _write(tables(), file)


def write_provenance(content: Content, file: IO[bytes]) -> None:
    """A row is a document, and `start` is its first token in the shard."""
    groups = _row_groups(content.listed, None)
    _write((pa.table({"start": number_array(at[:-1])} | kept) for at, kept in groups), file)


def _write(tables: Iterator[Any], file: IO[bytes]) -> None:
    table = next(tables)
    # A dictionary or statistics of the ids would cost much time, and zstd packs them as small.
    others = [name for name in table.schema.names if name != IDS_COLUMN]
    options: dict[str, Any] = {"use_dictionary": others, "write_statistics": others}
    options |= {"compression": "zstd", "write_page_checksum": True}
    with pq.ParquetWriter(file, table.schema, **options) as writer:
        while table is not None:
            writer.write_table(table, len(table))
            del table  # before the next is made
            table = next(tables, None)


def _row_groups(index: Index, row_tokens: int | None) -> Iterator[tuple[Int64s, dict[str, Any]]]:
    """Yield the offsets of each group's documents, and their kept fields by name."""
    no_rows = joined_tables(pa.Table.from_batches([], schema) for schema in index.schemas)
    for group in _grouped(index, row_tokens):
        offsets = np.concatenate([group[0].offsets[:1], *(offsets[1:] for offsets, _ in group)])
        kept = {}
        if no_rows is not None:
            tables = (pa.Table.from_batches([batch]) for _, batch in group)
            table = joined_tables([no_rows, *tables])
            for name, column in zip(table.schema.names, table.columns, strict=True):
                kept[name] = column.combine_chunks().cast(_with_type(column.type))
        yield offsets, kept


def _with_type(kind: Any) -> Any:
    """Nulls and empty lists show no type. In other shards, most such fields are strings."""
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_with_type(kind.value_type)))
    return pa.string() if pa.types.is_null(kind) else kind


def _grouped(index: Index, row_tokens: int | None) -> Iterator[list[Documents]]:
    """A group takes documents while their ids fit, and ends early once it has much that is kept."""
    group, kept_bytes, step = list[Documents](), 0, row_tokens or 1
    for rest in index:
        while count := len(rest.offsets) - 1:
            room = ROW_GROUP_TOKENS // step * step or step
            last = (group[0] if group else rest).offsets[0] + room
            if kept_bytes >= _ROW_GROUP_KEPT_BYTES:  # only the packed row is still to be filled
                last = -(-rest.offsets[0] // step) * step
            if fitting := max(int(rest.offsets[1:].searchsorted(last, "right")), int(not group)):
                group.append(rest.between(0, fitting))
                kept_bytes += group[-1].kept.nbytes if rest.kept else 0
                rest = rest.between(fitting, count)
            is_full = kept_bytes >= _ROW_GROUP_KEPT_BYTES and group[-1].offsets[-1] % step == 0
            if fitting < count or is_full:
                yield group
                group, kept_bytes = [], 0
    if group:
        yield group
