"""Arrow's two formats: streams, which `datasets` saves, and files (Feather).

Segments share out the record batches. A file lists them in its footer. A stream is a chain of
messages, which each segment follows from the start, reading only the headers of those before it:

    0xFFFFFFFF, the header's length | the header, a FlatBuffers table | the body
"""

import io
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from ray_bpe.corpus.columns import Columns, check_held_size
from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.totals import Batch
from ray_bpe.storage.exiting import delaying_exit
from ray_bpe.storage.streams import Stream

_FILE_MARK, _MESSAGE_MARK = b"ARROW1", b"\xff\xff\xff\xff"
_LONGEST_HEADER = 64 << 20
_KIND, _BODY_LENGTH = 1, 3  # the numbers of a header's fields
_RECORD_BATCH = 3  # a kind of message
_DAMAGE = (OSError, pa.ArrowException, UnicodeDecodeError, struct.error)

# A record batch's number in its file, and the call that reads it.
_Unread = tuple[int, Callable[[], Any]]


def read_arrow(context: SegmentContext) -> Iterator[Batch]:
    """Damage costs its record batch, or all that follows if it breaks the chain of messages."""
    with context.open() as stream:
        is_file = stream.read(len(_FILE_MARK)) == _FILE_MARK
        messages, before, is_numbered = _Messages(stream, context), 0, context.is_numbered
        try:
            with delaying_exit():
                columns, batches = _open_file(stream, context) if is_file else messages.open()
            for number, read in batches:
                if (rows := _sound_rows(number, read, columns, context)) is not None:
                    for batch in columns.batches(rows, 0, f" of record batch {number}"):
                        yield batch._replace(rows=before + batch.rows) if is_numbered else batch
                    context.cursor.rows = before = before + len(rows)
        except _DAMAGE as error:
            context.tolerate_damage(error, "truncated, damaged or not Arrow")
            context.totals.damaged_files += messages.is_in_segment


def _sound_rows(
    number: int, read: Callable[[], Any], columns: Columns, context: SegmentContext
) -> Any:
    """Return the columns that are needed, or None if they are damaged."""
    try:
        with delaying_exit():
            rows = read().select(columns.names)
        for column in rows.columns:
            _validate(column)
    except _DAMAGE as error:
        context.tolerate_damage(error, f"damaged in record batch {number}")
        context.totals.skipped_batches += 1
        return None
    return rows


def _validate(column: Any) -> None:
    """Arrow has no checksums, and kernels trust offsets. Invalid text is handled row by row."""
    try:
        column.validate(full=True)
    except pa.ArrowInvalid as error:
        if "UTF8" not in str(error):
            raise


def _open_file(stream: Stream, context: SegmentContext) -> tuple[Columns, Iterator[_Unread]]:
    schema, segment = pa.ipc.open_file(stream).schema, context.segment
    columns = Columns(schema, context)
    needed = [schema.get_field_index(name) for name in columns.names]
    options = pa.ipc.IpcReadOptions(included_fields=needed, use_threads=False)
    file = pa.ipc.open_file(stream, options=options)
    count = file.num_record_batches
    own = (i for i in range(count) if segment.start <= i * segment.file.size // count < segment.end)
    return columns, ((number, partial(file.get_batch, number)) for number in own)


class _Messages(io.RawIOBase):
    """Shows pyarrow a stream without the record batches of other segments."""

    def __init__(self, stream: Stream, context: SegmentContext) -> None:
        self._stream, self._context = stream, context
        self._position = 0  # of the message that is being looked at
        self._shown: list[range] = []  # the bytes that pyarrow is to read next

    @property
    def is_in_segment(self) -> bool:
        """Of all the segments that meet a break in the chain, only one may count it."""
        segment = self._context.segment
        return segment.start <= min(self._position, max(segment.file.size - 1, 0))

    def open(self) -> tuple[Columns, Iterator[_Unread]]:
        schema = self._message_at(0)
        if schema is None:
            raise pa.ArrowInvalid("it has no schema")
        end, _ = schema
        self._shown.append(range(end))
        reader = pa.ipc.open_stream(self, options=pa.ipc.IpcReadOptions(use_threads=False))
        columns = Columns(reader.schema, self._context)
        return columns, ((number, reader.read_next_batch) for number in self._own(end))

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if not (self._shown and size):
            return b""
        span = self._shown[0]
        self._shown[:1] = [span[size:]] if size < len(span) else []
        self._stream.seek(span.start)
        return self._stream.read(min(size, len(span)))

    def _own(self, position: int) -> Iterator[int]:
        """Show each of the segment's record batches in turn, after its dictionaries."""
        segment, number = self._context.segment, 0
        self._stream.expect([range(segment.start, segment.end)])
        while segment.end > min(position, segment.file.size - 1):
            if (message := self._message_at(position)) is None:
                if self._stream.read(1):
                    raise pa.ArrowInvalid("it goes on after its end marker")
                return
            end, is_record_batch = message
            if position >= segment.start or not is_record_batch:
                remedy = "write it in smaller record batches"
                check_held_size(end - position, "a record batch", remedy, self._context)
                self._shown.append(range(position, end))
            if position >= segment.start and is_record_batch:
                yield number
                self._shown.clear()  # whatever a failed read has left
            position, number = end, number + is_record_batch

    def _message_at(self, start: int) -> tuple[int, bool] | None:
        """Return its end and whether it is a record batch, or None at the end marker."""
        self._position = self._stream.seek(start)
        prefix = self._stream.read(8)
        length = int.from_bytes(prefix[4:], "little")
        if len(prefix) < 8:
            raise pa.ArrowInvalid("it ends before its end marker")
        if prefix[:4] != _MESSAGE_MARK or length > _LONGEST_HEADER:
            raise pa.ArrowInvalid(f"no message starts at byte {start}")
        if length == 0:
            return None
        header = self._stream.read(length)
        end = start + 8 + length + _header_field(header, _BODY_LENGTH, "<Q")
        if end > self._context.file.size:
            raise pa.ArrowInvalid(f"the message at byte {start} is cut short")
        return end, _header_field(header, _KIND, "<B") == _RECORD_BATCH


def _header_field(header: bytes, number: int, layout: str) -> int:
    """Return an integer of the root table. That points to a list of where its fields lie."""

    def at(layout: str, offset: int) -> int:
        return int(struct.unpack_from(layout, header, offset)[0])

    table = at("<I", 0)
    places, entry = table - at("<i", table), 4 + 2 * number
    place = at("<H", places + entry) if entry < at("<H", places) else 0
    return at(layout, table + place) if place else 0
