"""A segment of any text format, read in blocks that begin and end at cuts."""

import codecs
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.decoding import decoded
from ray_bpe.jit import Bytes, Int64s, MutBytes
from ray_bpe.pretokenize.cuts import last_cut

BLOCK_BYTES = 1 << 20
PADDING = 128  # bytes, so that a kernel can read whole strides up to a block's end
_FIRST_SEARCH_BYTES = 256


class Cuts(Protocol):
    """Finds the places where a format can be divided."""

    margin: int  # the bytes on each side that decide whether a place is a cut
    remedy: str  # for a stretch that is too long

    def find(self, data: bytes) -> Int64s: ...


class LineCuts:
    margin = 1

    def __init__(self, remedy: str) -> None:
        self.remedy = remedy

    def find(self, data: bytes) -> Int64s:
        if b"\n" not in data:  # this passes quickly over the middle of a long line
            return np.empty(0, np.int64)
        return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1


class Block(NamedTuple):
    offset: int  # in the file's text, after any decompression and decoding
    padded: MutBytes  # its data, and then PADDING bytes that may hold anything
    is_first: bool

    @property
    def data(self) -> Bytes:
        return self.padded[:-PADDING]


def read_blocks(context: SegmentContext, cuts: Cuts) -> Iterator[Block]:
    """A block is valid until the next one is asked for."""
    segment, file = context.segment, context.file
    if file.compression or not context.options.is_utf8:
        with context.open() as stream:
            stream.expect([range(file.size)])
            yield from _cut_into_blocks(_filler(decoded(stream, context)), 0, context, cuts)
        return
    with context.open() as stream:
        start = _first_cut(stream, context, segment.start, segment.end, cuts)
        if start == segment.end:
            return
        end = _first_cut(stream, context, segment.end, file.size, cuts)
    with context.open(end) as stream:
        stream.expect([range(start, end)])
        stream.seek(start)
        yield from _cut_into_blocks(stream.readinto, start, context, cuts)


def _first_cut(
    stream: io.BufferedReader, context: SegmentContext, start: int, end: int, cuts: Cuts
) -> int:
    """Return the first cut in [start, end), or else `end`. A file's start is a cut."""
    position, span = start, _FIRST_SEARCH_BYTES
    while 0 < position < end:
        _check_length(position - start, context, start, cuts)
        origin = stream.seek(max(0, position - cuts.margin))
        found = origin + cuts.find(stream.read(span + 2 * cuts.margin))
        found = found[(found >= position) & (found < position + span)]
        if len(found):
            return min(int(found[0]), end)
        position, span = position + span, min(4 * span, BLOCK_BYTES)
    return min(position, end)


def _cut_into_blocks(
    fill: Callable[[Any], int], offset: int, context: SegmentContext, cuts: Cuts
) -> Iterator[Block]:
    buffer, held = np.empty(BLOCK_BYTES + PADDING, np.uint8), 0
    while True:
        _check_length(held - cuts.margin, context, offset, cuts)
        if len(buffer) - PADDING < held + BLOCK_BYTES // 2 + 1:
            # The new half takes no memory until it is filled.
            buffer, full = np.empty(2 * len(buffer) - PADDING, np.uint8), buffer
            buffer[:held] = full[:held]
            del full
        searched = max(0, held - cuts.margin)
        room = buffer[held:-PADDING][:BLOCK_BYTES]
        count = fill(room.data)
        held += count
        at_end = count < len(room)
        cut = held if at_end else last_cut(buffer[:held], searched, cuts.find, cuts.margin)
        if cut:
            _check_length(cut - BLOCK_BYTES, context, offset, cuts)
            has_mark = offset == 0 and buffer[: min(cut, 3)].tobytes() == codecs.BOM_UTF8
            yield Block(offset + 3 * has_mark, buffer[3 * has_mark : cut + PADDING], offset == 0)
            buffer[: held - cut] = buffer[cut:held]
            offset, held = offset + cut, held - cut
        if at_end:
            return


def _check_length(length: int, context: SegmentContext, offset: int, cuts: Cuts) -> None:
    if length > context.limit:
        context.refuse(f" cannot be cut from byte {offset} on, for more than", cuts.remedy)


def _filler(runs: Iterator[bytes]) -> Callable[[Any], int]:
    """Return a function like `readinto`, which fills its buffer unless the runs of bytes end."""
    pending = memoryview(b"")

    def fill(buffer: Any) -> int:
        nonlocal pending
        done = 0
        while done < len(buffer) and (pending := pending or memoryview(next(runs, b""))):
            count = min(len(pending), len(buffer) - done)
            buffer[done : done + count] = pending[:count]
            done, pending = done + count, pending[count:]
        return done

    return fill
