"""A segment of any text format: unpacked, decoded, and read in blocks that end at cuts."""

import bz2
import codecs
import contextlib
import functools
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from isal import igzip_lib

from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.files import File
from ray_bpe.corpus.sniffing import HEAD_BYTES, is_to_be_read
from ray_bpe.errors import InputError
from ray_bpe.jit import Bytes, Int64s, MutBytes
from ray_bpe.logs import size_text
from ray_bpe.pretokenize.cuts import last_cut

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# `zstd --long=31` needs this much history, which the library refuses unless it is asked to.
_LONGEST_WINDOW = {int(zstd.DecompressionParameter.window_log_max): 31}
_ZSTD = functools.partial(zstd.ZstdDecompressor, options=_LONGEST_WINDOW)
_GZIP = functools.partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP)
# A decompressor loses what it decoded in the call that meets the damage, so calls are short.
_READ_BYTES = 1 << 16
_HEADER_BYTES = 1 << 12
# Each read of the file itself goes through the retries, which cost more than a short read does.
BUFFER_BYTES = 1 << 20
_GZIP_ERROR: type[Exception] = igzip_lib.IsalError  # type: ignore[assignment]
DAMAGE = (OSError, EOFError, zlib.error, _GZIP_ERROR, lzma.LZMAError, zstd.ZstdError)
_DECOMPRESSORS: dict[str | None, Callable[[BinaryIO], Iterator[bytes]]] = {
    None: lambda stream: _reads(stream.read),
    "gzip": lambda stream: _all_members(stream, _GZIP),
    "zstd": lambda stream: _all_members(stream, _ZSTD),
    "bz2": lambda stream: _all_members(stream, bz2.BZ2Decompressor),
    "xz": lambda stream: _all_members(stream, lzma.LZMADecompressor),
}
# Whatever another encoding cannot decode becomes one invalid byte, and is handled as such.
codecs.register_error("ray_bpe.mark", lambda error: ("\udcff", error.end))
BLOCK_BYTES = 1 << 20
PADDING = 128  # bytes, so that a kernel can read whole strides up to a block's end
_FIRST_SEARCH_BYTES = 256


def unpacked(stream: Any, compression: str | None) -> Iterator[bytes]:
    return _DECOMPRESSORS[compression](stream)


def unpacked_start(head: bytes, compression: str) -> bytes:
    """Return enough to sniff. Damage is for the file's reader to report."""
    start = b""
    try:
        for run in unpacked(io.BytesIO(head), compression):
            if len(start := start + run) >= HEAD_BYTES:
                break
    except DAMAGE:
        pass
    return start[:HEAD_BYTES]


@contextlib.contextmanager
def whole(context: SegmentContext) -> Iterator[Any]:
    """Open a file, or a member of an archive, to read it from start to end."""
    if context.member:
        yield context.member
        return
    with context.open() as stream:
        stream.expect([range(context.file.size)])
        buffered = io.BufferedReader(stream, BUFFER_BYTES)
        context.follow(buffered.tell)
        yield buffered


def _decoded(stream: BinaryIO, context: SegmentContext) -> Iterator[bytes]:
    runs, options = _decompressed(stream, context), context.options
    return runs if options.is_utf8 else _as_utf8(runs, context.file, options.encoding)


def _decompressed(stream: BinaryIO, context: SegmentContext) -> Iterator[bytes]:
    file, done = context.file, 0
    try:
        if file.size == 0:
            raise EOFError("it has no bytes")
        for run in unpacked(stream, file.compression):
            done += len(run)
            yield run
    except DAMAGE as error:
        state = f"truncated or damaged after {size_text(done)} of text"
        context.tolerate_damage(error, state, f"byte {done}; ")
        context.totals.damaged_files += 1


def _reads(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(functools.partial(read, _READ_BYTES), b"")


def _all_members(stream: BinaryIO, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Unpack every member. `BZ2File` and `LZMAFile` stop silently at padding or later damage."""
    decompressor = new_decompressor()
    for data in _reads(stream.read):
        while data or not (decompressor.needs_input or decompressor.eof):
            if decompressor.eof:
                if not (data := data.lstrip(b"\0")):
                    break
                decompressor = new_decompressor()
                # isal misreads some headers that come in two pieces.
                data += stream.read(max(_HEADER_BYTES - len(data), 0))
            if run := decompressor.decompress(data, _READ_BYTES):
                yield run
            data = decompressor.unused_data
    if not decompressor.eof:
        raise EOFError("it ends before its end marker, or has stray bytes after that")


def _as_utf8(runs: Iterator[bytes], file: File, encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(runs, encoding, "ray_bpe.mark"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise InputError(f"{file.location} is not {encoding} ({error}): check --encoding") from None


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


def read_blocks(
    context: SegmentContext, cuts: Cuts, rewrite: Callable[[MutBytes], None] | None = None
) -> Iterator[Block]:
    """A block is valid until the next one is asked for. `rewrite` may change each run in place."""
    segment, file = context.segment, context.file
    if file.compression or context.member or not context.options.is_utf8:
        with whole(context) as stream:
            yield from _cut_into_blocks(
                _filler(_decoded(stream, context)), 0, context, cuts, rewrite
            )
        return
    with context.open() as stream:
        # Every segment of a file must come to the same answer.
        is_in_doubt = file.is_optional and segment.end - segment.start < file.size
        if is_in_doubt and not is_to_be_read(file, stream.read(HEAD_BYTES), context.options):
            return
        start = _first_cut(stream, context, segment.start, segment.end, cuts)
        if start == segment.end:
            return
        end = _first_cut(stream, context, segment.end, file.size, cuts)
    with context.open(end) as stream:
        stream.expect([range(start, end)])
        stream.seek(start)
        yield from _cut_into_blocks(stream.readinto, start, context, cuts, rewrite)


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
    fill: Callable[[Any], int],
    offset: int,
    context: SegmentContext,
    cuts: Cuts,
    rewrite: Callable[[MutBytes], None] | None,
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
        if offset == held == 0 and not context.file.is_sniffed:
            head = room[: min(count, HEAD_BYTES)].tobytes()
            if not is_to_be_read(context.file, head, context.options):
                return
        if rewrite:
            rewrite(room[:count])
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


class Unpacked(io.RawIOBase):
    """A stream's unpacked bytes, for a library that wants a file. It seeks forward only."""

    def __init__(self, stream: BinaryIO, compression: str | None) -> None:
        self._fill = _filler(unpacked(stream, compression)) if compression else stream.readinto  # type: ignore[attr-defined]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Reads are short, so that little is lost with one that meets damage."""
        count: int = self._fill(memoryview(buffer)[:_READ_BYTES])
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (self._position if whence == io.SEEK_CUR else 0)
        if target < self._position or whence == io.SEEK_END:
            raise io.UnsupportedOperation("it points backwards")
        while self._position < target and self.read(min(target - self._position, _READ_BYTES)):
            pass
        return self._position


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
