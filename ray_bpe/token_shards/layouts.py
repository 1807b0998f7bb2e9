"""The files of each layout, made from a shard's bare ids. All are little-endian."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe.errors import ConfigError, InputError
from ray_bpe.jit import Int64s
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.specs import IDS_COLUMN, LayoutName
from ray_bpe.storage.spill_store import InMemory, OnDisk, SpillStore

_MEGATRON_TYPE_CODES = {"uint16": 8, "int32": 4}
_LONGEST_DOCUMENT = 2**31 - 1  # in tokens, for Megatron and Parquet
_ROW_GROUP_TOKENS = 1 << 22
_ROW_GROUP_KEPT_BYTES = 8 << 20
_BYTES_A_PARQUET_TOKEN = 32  # of memory, while pyarrow writes it


class Documents(NamedTuple):
    """Some that follow each other in a shard."""

    offsets: Int64s  # where each starts, in tokens, and their end
    kept: Any  # a pyarrow record batch with a row for each, or None

    def between(self, first: int, end: int) -> "Documents":
        return Documents(self.offsets[first : end + 1], self.kept and self.kept[first:end])


class Index:
    """All that a shard holds beside its ids. A spill store has it, since it can outweigh them."""

    def __init__(self, store: SpillStore) -> None:
        self.documents = self.tokens = 0
        self.schemas: list[Any] = []  # of the kept fields, each once
        self._store, self._stored = store, list[InMemory | OnDisk]()

    def add(self, ends: Int64s, kept: Any) -> None:
        arrays: list[Any] = [np.append(self.tokens, ends)]
        if kept:
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), kept.schema) as writer:
                writer.write_batch(kept)
            arrays.append(np.frombuffer(sink.getvalue(), np.uint8))
            if kept.schema not in self.schemas:
                self.schemas.append(kept.schema)
        self._stored.append(self._store.keep(arrays))
        self.documents, self.tokens = self.documents + len(ends), int(ends[-1])

    def __iter__(self) -> Iterator[Documents]:
        for offsets, *kept in (stored.load() for stored in self._stored):
            batch = pa.ipc.open_stream(pa.py_buffer(kept[0])).read_next_batch() if kept else None
            yield Documents(offsets, batch)


class Content(NamedTuple):
    """The documents of one shard."""

    ids: IO[bytes]  # the file of their bare ids
    listed: Index
    id_type: np.dtype[Any]
    tokenizer: str  # its name


Write = Callable[[Content, IO[bytes]], object]


class Layout(NamedTuple):
    files: dict[str, Write | None]  # by suffix; None stands for the file of bare ids
    most_narrow_tokens: int  # a larger vocabulary has wide ids, unless the user chooses
    wide_type: str

    def id_type(self, vocab_size: int, bits: int | None) -> np.dtype[Any]:
        if bits == 16 and vocab_size > 1 << 16:
            raise ConfigError(
                f"the tokenizer has the id {vocab_size - 1}, and 16 bits hold only ids up to "
                "65535: leave out --id-bits"
            )
        is_narrow = bits == 16 if bits else vocab_size <= self.most_narrow_tokens
        return np.dtype("uint16" if is_narrow else self.wide_type)


def check_length(tokens: int, layout: LayoutName, allowance: Allowance, origin: object) -> None:
    """Refuse a document that has reached so many tokens, if the layout or the memory is too small.

    pyarrow writes a row whole.
    """
    most, remedy = _LONGEST_DOCUMENT, "or use --layout datatrove"
    if layout == "parquet":
        most = allowance.share(_BYTES_A_PARQUET_TOKEN, _ROW_GROUP_TOKENS, most)
    if most < _LONGEST_DOCUMENT:
        remedy = "use another --layout, or raise --worker-memory"
    if tokens > most and layout != "datatrove":
        raise InputError(
            f"{origin} has a document of too many tokens, where this layout holds at most "
            f"{most:,}: divide it with --separator, {remedy}"
        )


def _write_megatron_index(content: Content, file: IO[bytes]) -> None:
    """Each document is one sequence."""
    index, code = content.listed, _MEGATRON_TYPE_CODES[content.id_type.name]
    file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, index.documents, index.documents + 1))
    for offsets, _ in index:
        file.write(np.diff(offsets).astype("<i4").data)
    for offsets, _ in index:
        file.write((offsets[:-1] * content.id_type.itemsize).astype("<i8").data)
    for first in range(0, index.documents + 1, step := 1 << 20):
        file.write(np.arange(first, min(first + step, index.documents + 1), dtype="<i8").data)


def _write_datatrove_index(content: Content, file: IO[bytes]) -> None:
    for offsets, _ in content.listed:
        file.write(offsets[1:].astype("<u8").data)


def _write_datatrove_metadata(content: Content, file: IO[bytes]) -> None:
    tokens = content.listed.tokens
    lines = f"{content.tokenizer}|{content.id_type.itemsize}", str(tokens), for_people(tokens)
    file.write("\n".join(lines).encode())


def for_people(tokens: int) -> str:
    """Give three digits and a metric prefix, as datatrove does: 1,234,567 is "1.23 MT"."""
    thousands = (len(str(tokens)) - 1) // 3
    mantissa, exponent = f"{tokens / 1000**thousands:.2e}".split("e")
    more, place = divmod(int(exponent), 3)
    prefix = " kMGTPE"[thousands + more].strip()
    return f"{float(mantissa) * 10**place:.{2 - place}f} {prefix}T"


def _write_parquet(content: Content, file: IO[bytes]) -> None:
    """Write a row a document."""
    no_rows = _joined(pa.Table.from_batches([], schema) for schema in content.listed.schemas)
    column = pa.field(IDS_COLUMN, pa.list_(pa.from_numpy_dtype(content.id_type)))
    schema = pa.schema([column, *(() if no_rows is None else no_rows.schema)])
    content.ids.seek(0)
    with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
        for group in _row_groups(content.listed):
            start = group[0].offsets[:1]
            bounds = np.concatenate([start, *(offsets[1:] for offsets, _ in group)]) - start
            ids = content.ids.read(int(bounds[-1]) * content.id_type.itemsize)
            values = np.frombuffer(ids, content.id_type)
            columns = [pa.ListArray.from_arrays(bounds.astype(np.int32), values)]
            if no_rows is not None:
                kept = _joined([no_rows, *(pa.table(kept) for _, kept in group)])
                columns += kept.combine_chunks().columns
            writer.write_table(pa.table(columns, schema=schema), len(bounds) - 1)


def _row_groups(index: Index) -> Iterator[list[Documents]]:
    """A group takes documents while their ids fit, and ends early once it has much that is kept."""
    group, kept_bytes = list[Documents](), 0
    for rest in index:
        while count := len(rest.offsets) - 1:
            last = (group[0] if group else rest).offsets[0] + _ROW_GROUP_TOKENS
            if fitting := max(int(rest.offsets[1:].searchsorted(last, "right")), int(not group)):
                group.append(rest.between(0, fitting))
                kept_bytes += group[-1].kept.nbytes if rest.kept else 0
                rest = rest.between(fitting, count)
            if fitting < count or kept_bytes >= _ROW_GROUP_KEPT_BYTES:
                yield group
                group, kept_bytes = [], 0
    if group:
        yield group


def _joined(tables: Iterable[Any]) -> Any:
    """A shard may span files, in which a field has a narrow type and a wide one, or only nulls."""
    try:
        listed = list(tables)
        return pa.concat_tables(listed, promote_options="permissive") if listed else None
    except pa.ArrowException as error:
        raise InputError(
            f"a kept field has two types in the files of one source ({error}): make each kind of "
            "file a source of its own, or do not keep the field"
        ) from None


LAYOUTS: dict[LayoutName, Layout] = {
    "megatron": Layout({".bin": None, ".idx": _write_megatron_index}, 65_499, "int32"),
    "datatrove": Layout(
        {
            ".ds": None,
            ".ds.index": _write_datatrove_index,
            ".ds.metadata": _write_datatrove_metadata,
        },
        1 << 16,
        "uint32",
    ),
    # Parquet stores narrow integers as 32 bits anyway, and many readers know no uint16.
    "parquet": Layout({".parquet": _write_parquet}, 0, "int32"),
}
