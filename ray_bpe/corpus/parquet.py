"""Parquet, where each value of the text column is a document.

A page that is too large to unpack is refused before pyarrow unpacks it. A page is unpacked whole,
and only its own header says to what size: pyarrow's writer puts 1,024 values in one, however long
they are. The headers lie between the pages, so they are parsed from the bytes that pyarrow reads in
any case. They are structs in Thrift's compact protocol.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe.corpus.blocks import BLOCK_BYTES
from ray_bpe.corpus.columns import Columns, Schema, check_held_size
from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.files import compression_in_name
from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.totals import Batch
from ray_bpe.errors import InputError
from ray_bpe.storage.exiting import delaying_exit
from ray_bpe.storage.streams import Stream

# Nothing tells how long the next rows are, so few are decoded at once.
_MOST_ROWS = 128
_MOST_DICTIONARY_ROWS = 4096  # these are mere indices, and each run copies the whole dictionary
_DAMAGE = (OSError, pa.ArrowException, UnicodeDecodeError)
_DAMAGED = "truncated, damaged or not Parquet"
_UNPACKED_SIZE, _STORED_SIZE = 2, 3  # the numbers of a header's fields
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12  # Thrift's types


def read_parquet(context: SegmentContext) -> Iterator[Batch]:
    """Damage costs the rest of its row group and no more, wherever the segments end."""
    segment, totals = context.segment, context.totals
    with context.open() as stream:
        _refuse_archive(stream, context)
        try:
            with delaying_exit():
                pages, table, schema = _opened(stream, context)
                groups = _row_groups(table.metadata, segment)
        except _DAMAGE as error:
            context.tolerate_damage(error, _DAMAGED)
            totals.damaged_files += segment.start == 0
            return
        columns = Columns(schema, context)
        groups = [group for group in groups if not _is_ruled_out(table, group, columns)]
        stream.expect(_stored_ranges(table, [index for index, _, _ in groups], columns.leaves))
        reached = 0  # the row
        context.follow(lambda: context.file.size * reached // groups[-1][2])
        for index, row, end in groups:
            pages.begin_row_group()
            try:
                for rows in _joined(_runs(table, index, columns)):
                    reached = row + len(rows)
                    yield from columns.batches(rows, row)
                    row = reached
                if row < end:
                    raise pa.ArrowInvalid(f"rows {row} to {end - 1} are missing")
            except _DAMAGE as error:
                context.tolerate_damage(error, _DAMAGED)
            totals.skipped_records += end - row


def _opened(stream: Stream, context: SegmentContext) -> tuple["PageWatcher", Any, Schema]:
    """A wide table's footer takes longer than its text, so it serves the next segment too."""
    opened: tuple[PageWatcher, Any, Schema] | None = context.cache.pop(context.file, None)
    if opened:
        opened[0].stream = stream
    else:
        pages = PageWatcher(stream, partial(_check_page, context))
        # With a buffer, pages are streamed; without, a whole column chunk is read at once.
        table = pq.ParquetFile(
            pages, buffer_size=8 * BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        opened = pages, table, Schema(table.schema_arrow, context.name)
    if context.segment.end - context.segment.start < context.file.size:
        context.cache[context.file] = opened
    return opened


def _refuse_archive(stream: Stream, context: SegmentContext) -> None:
    """pandas names a file `df.parquet.gzip` for the codec of its pages, but gzip would so too."""
    compression = compression_in_name(context.file.location.name)
    if compression and stream.read(4) not in (b"PAR1", b""):
        raise InputError(
            f"{context.file.location} is Parquet inside {compression}: decompress it first"
        )


def _check_page(context: SegmentContext, size: int) -> None:
    remedy = "write it with smaller pages, as pyarrow does with write_batch_size=16"
    check_held_size(size, "a page", remedy, context)


def _row_groups(metadata: Any, segment: Segment) -> list[tuple[int, int, int]]:
    """Return the index, the first row and the end of each of the segment's row groups.

    Groups divide the file by their sizes: a stored offset, if damaged, could lie in no segment.
    """
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    rows = list(accumulate((group.num_rows for group in groups), initial=0))
    if rows != sorted(rows) or metadata.num_rows not in (0, rows[-1]):  # some writers leave it 0
        raise pa.ArrowInvalid("its row groups do not add up to its rows")
    places = list(accumulate((max(group.total_byte_size, 1) for group in groups), initial=0))
    return [
        (index, row, end)
        for index, (row, end) in enumerate(pairwise(rows))
        if row < end
        and segment.start <= places[index] * segment.file.size // places[-1] < segment.end
    ]


def _is_ruled_out(table: Any, group: tuple[int, int, int], columns: Columns) -> bool:
    index, row, end = group
    if all(test.may_pass(table.metadata.row_group(index)) for test in columns.filters):
        return False
    columns.rule_out(end - row)
    return True


def _stored_ranges(table: Any, groups: list[int], leaves: list[int]) -> Iterator[range]:
    """Yield where the file keeps some columns of these row groups."""
    for index in groups:
        for leaf in leaves:
            chunk = table.metadata.row_group(index).column(leaf)
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            yield range(start, start + chunk.total_compressed_size)


def _runs(table: Any, index: int, columns: Columns) -> Iterator[Any]:
    """Yield a row group in runs of rows, each sized by the one before it."""
    runs = table.reader.iter_batches(1, [index], columns.leaves, use_threads=False)
    while True:
        with delaying_exit():
            rows = next(runs, None)
        if rows is None:
            return
        yield rows
        if columns.are_all_dictionaries:
            table.reader.set_batch_size(_MOST_DICTIONARY_ROWS)
        else:
            fitting = BLOCK_BYTES * len(rows) // max(rows.get_total_buffer_size(), 1)
            table.reader.set_batch_size(min(fitting + 1, 8 * len(rows), _MOST_ROWS))


def _joined(runs: Iterable[Any]) -> Iterator[Any]:
    """Join short runs into about a block each."""
    held, size = [], 0
    for run in runs:
        held.append(run)
        size += run.get_total_buffer_size()
        if size >= BLOCK_BYTES:
            yield run if len(held) == 1 else pa.concat_batches(held)
            held, size = [], 0
    if held:
        yield pa.concat_batches(held)


class PageWatcher(io.RawIOBase):
    """Passes reads on to a stream, and tells `on_page` the unpacked size of each page in them."""

    def __init__(self, stream: BinaryIO, on_page: Callable[[int], None]) -> None:
        self.stream, self._on_page = stream, on_page
        # By where a column's next read will start: the bytes left of its page, and a begun header.
        self._columns: dict[int, tuple[int, bytes]] | None = None

    def begin_row_group(self) -> None:
        """From now on, a read that continues no other is taken for the start of a column."""
        self._columns = {}

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.stream.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        start, data = self.stream.tell(), self.stream.read(size)
        if self._columns is not None:
            position, begun = self._columns.pop(start, (0, b""))
            self._columns[start + len(data)] = self._scan(begun + data, position)
        return data

    def _scan(self, data: bytes, position: int) -> tuple[int, bytes]:
        try:
            while position < len(data):
                fields, end = _struct(data, position)
                self._on_page(fields[_UNPACKED_SIZE])
                position = end + abs(fields[_STORED_SIZE])
        except IndexError:
            return 0, data[position:]
        except (KeyError, RecursionError):  # damage, which pyarrow will report
            return 1 << 62, b""
        return position - len(data), b""


def _struct(data: bytes, position: int) -> tuple[dict[int, int], int]:
    """Return the integer fields of the struct at a position by their numbers, and its end."""
    fields, number = {}, 0
    while tag := data[position]:
        step, kind = divmod(tag, 16)
        number, position = number + step, position + 1
        if step and kind in _INTEGERS:
            zigzag, position = _varint(data, position)
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
        elif step and kind == _BINARY:
            position = sum(_varint(data, position))
        elif step and kind == _STRUCT:
            position = _struct(data, position)[1]
        elif not (step and kind in _BOOLEANS):
            raise KeyError(tag)
    return fields, position + 1


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[position + index] & 0x7F) << 7 * index
        if data[position + index] < 0x80:
            return value, position + index + 1
    raise KeyError(value)
