"""Count files: Parquet tables of (pretoken, count), with a row group for each bucket."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe.errors import FormatError, RayBpeError
from ray_bpe.jit import MutBytes
from ray_bpe.kernels.arrow import int64s_of, number_array, string_array, strings_of
from ray_bpe.kernels.buckets import Bucketed, rows_for, within
from ray_bpe.kernels.hash_range import ALL_HASHES, HashRange
from ray_bpe.kernels.strings import Counts
from ray_bpe.kernels.utf8 import is_utf8
from ray_bpe.storage import versioned
from ray_bpe.storage.exiting import delaying_exit
from ray_bpe.storage.location import Location
from ray_bpe.storage.streams import Stream

VERSION = 2
_FOOTER_KEY = b"ray_bpe"
_COLUMNS = ["pretoken", "count"]


class DamagedPartError(FormatError):
    """Its arguments are a message, and the name of the file."""

    def __str__(self) -> str:
        return str(self.args[0])


class CountFile(NamedTuple):
    name: str
    rows: int
    bytes: int  # of its pretokens
    buckets: int = 0  # none in a file of version 1, or in a user's table

    @property
    def size(self) -> int:
        """The bytes of its arrays, once it is read."""
        return self.bytes + 16 * self.rows


class _Footer(msgspec.Struct):
    """A file is named by a digest of this, since Parquet's checksums leave the footer out."""

    bucket_starts: list[int]
    nonce: str

    @property
    def file_name(self) -> str:
        return f"part-{versioned.fingerprint(self)}.parquet"


class NewFile:
    """Counts that are ready to be stored or held. Its pretokens are distinct."""

    def __init__(self, content: Bucketed) -> None:
        self.content, strings = content, content.counts.strings
        self._footer = _Footer(content.starts.tolist(), os.urandom(8).hex())
        buckets = len(content.starts) - 1
        self.file = CountFile(self._footer.file_name, strings.size, strings.total_bytes, buckets)

    def write(self, folder: Location) -> None:
        counts = self.content.counts
        schema = pa.schema(
            [pa.field("pretoken", pa.large_string(), False), pa.field("count", pa.int64(), False)],
            {_FOOTER_KEY: versioned.dump("count_file", VERSION, self._footer)},
        )
        columns = [string_array(counts.strings), number_array(counts.counts)]
        table, space = pa.Table.from_arrays(columns, schema=schema), self._space()
        sink = pa.FixedSizeBufferWriter(pa.py_buffer(space))
        # Pretokens are distinct and unsorted: dictionaries and statistics would only cost time.
        with pq.ParquetWriter(
            sink,
            schema,
            compression={"pretoken": "none", "count": "snappy"},
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        ) as writer:
            for first, end in pairwise(sorted(set(self._footer.bucket_starts))):
                writer.write_table(table.slice(first, end - first), end - first)
        (folder / self.file.name).write(space[: sink.tell()].data)

    def _space(self) -> MutBytes:
        """Return more than the file can take. That costs less than growing, as pages are lazy."""
        _, rows, text_bytes, buckets = self.file
        return np.empty(text_bytes * 9 // 8 + 16 * rows + 4096 * (buckets + 4), np.uint8)


def read_counts(
    folder: Location, file: CountFile, hashes: HashRange = ALL_HASHES
) -> Iterator[Counts]:
    """Yield the rows in a range of hashes. Only the buckets that overlap it are fetched."""
    with opened(folder / file.name) as (table, stream):
        sizes = [table.metadata.row_group(i).num_rows for i in range(table.num_row_groups)]
        if sum(sizes) != file.rows:
            raise FormatError(f"it has {sum(sizes)} rows, not {file.rows}")
        rows = range(file.rows)
        firsts = list(accumulate(sizes, initial=0))
        if file.buckets:
            footer = footer_of(table, "count_file", VERSION, _Footer, folder / file.name)
            if footer.file_name != file.name or sorted({*footer.bucket_starts}) != firsts:
                raise FormatError("its footer does not match its name")
            rows = rows_for(hashes, np.array(footer.bucket_starts))
        groups = [index for index in range(len(sizes)) if firsts[index] in rows]
        if groups:
            stream.expect([_stored_range(table.metadata, groups)])
        for index in groups:
            with delaying_exit():
                group = table.read_row_group(index, _COLUMNS, use_threads=False)
            yield within(_checked(group.columns, sizes[index]), hashes, file.buckets or 1)


def footer_of(table: Any, name: str, version: int, kind: type[versioned.T], source: object) -> Any:
    record = (table.metadata.metadata or {}).get(_FOOTER_KEY, b"")
    return versioned.parse(name, version, record, kind, source)


@contextlib.contextmanager
def opened(location: Location) -> Iterator[tuple[Any, Stream]]:
    """Open a Parquet file. Whatever is wrong with its content is a `DamagedPartError`."""
    try:
        size = location.retrying("read", lambda: location.fs.size(location.path))
        with Stream(location, size) as stream:
            with delaying_exit():
                table = pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=False)
            yield table, stream
    except (OSError, ValueError, pa.ArrowException) as error:
        if isinstance(error, RayBpeError) and type(error) is not FormatError:
            raise
        raise DamagedPartError(f"{location} is damaged ({error})", location.name) from None


def _stored_range(metadata: Any, groups: list[int]) -> range:
    first, last = metadata.row_group(groups[0]).column(0), metadata.row_group(groups[-1]).column(1)
    return range(first.data_page_offset, last.data_page_offset + last.total_compressed_size)


def _checked(columns: Sequence[Any], rows: int) -> Counts:
    words, numbers = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in columns)
    if numbers.type != pa.int64() or len(numbers) != rows or len(words) != rows:
        raise FormatError("its columns are not as they were written")
    counts = Counts(strings_of(words), int64s_of(numbers))
    if counts.counts.min(initial=1) < 1 or not is_utf8(counts.strings):
        raise FormatError("it holds values that were never written")
    return counts
