"""The files of each layout, made from a shard's bare ids. All are little-endian."""

import struct
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe.errors import ConfigError, InputError
from ray_bpe.jit import Int64s
from ray_bpe.settings.specs import IDS_COLUMN, LayoutName

_MEGATRON_TYPE_CODES = {"uint16": 8, "int32": 4}
_LONGEST_DOCUMENT = 2**31 - 1  # in tokens, for Megatron and Parquet
_ROW_GROUP_TOKENS = 1 << 22


class Content(NamedTuple):
    """The documents of one shard."""

    ids: IO[bytes]  # the file of their bare ids
    offsets: Int64s  # where each starts, in tokens, and their end
    kept: list[Any]  # pyarrow record batches, which together have a row for each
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


def _write_megatron_index(content: Content, file: IO[bytes]) -> None:
    """Each document is one sequence."""
    lengths, code = _lengths(content), _MEGATRON_TYPE_CODES[content.id_type.name]
    file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(lengths) + 1))
    file.write(lengths.astype("<i4").data)
    file.write((content.offsets[:-1] * content.id_type.itemsize).astype("<i8").data)
    file.write(np.arange(len(lengths) + 1, dtype="<i8").data)


def _write_datatrove_index(content: Content, file: IO[bytes]) -> None:
    file.write(content.offsets[1:].astype("<u8").data)


def _write_datatrove_metadata(content: Content, file: IO[bytes]) -> None:
    tokens = int(content.offsets[-1])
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
    """Write a row a document, in row groups that do not depend on how the documents were read."""
    _lengths(content)
    offsets, kept = content.offsets, _joined(content.kept)
    column = pa.field(IDS_COLUMN, pa.list_(pa.from_numpy_dtype(content.id_type)))
    schema = pa.schema([column, *(kept.schema if kept else ())])
    content.ids.seek(0)
    with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
        first = 0
        while first < len(offsets) - 1:
            fitting = np.searchsorted(offsets, offsets[first] + _ROW_GROUP_TOKENS, "right") - 1
            end = max(int(fitting), first + 1)
            bounds = (offsets[first : end + 1] - offsets[first]).astype(np.int32)
            ids = content.ids.read(int(bounds[-1]) * content.id_type.itemsize)
            lists = pa.ListArray.from_arrays(bounds, np.frombuffer(ids, content.id_type))
            others = kept[first:end].combine_chunks().columns if kept else ()
            writer.write_table(pa.table([lists, *others], schema=schema), end - first)
            first = end


def _joined(batches: list[Any]) -> Any:
    """A shard may span files, in which a field has a narrow type and a wide one, or only nulls."""
    try:
        tables = list(map(pa.table, batches))
        return pa.concat_tables(tables, promote_options="permissive") if tables else None
    except pa.ArrowException as error:
        raise InputError(
            f"a kept field has two types in the files of one source ({error}): make each kind of "
            "file a source of its own, or do not keep the field"
        ) from None


def _lengths(content: Content) -> Int64s:
    lengths = np.diff(content.offsets)
    if lengths.max() > _LONGEST_DOCUMENT:
        raise InputError(
            f"a document has {lengths.max():,} tokens, and this layout holds at most "
            f"{_LONGEST_DOCUMENT:,}: divide it with a special token, or use --layout datatrove"
        )
    return lengths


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
