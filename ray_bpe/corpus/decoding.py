"""A stream of UTF-8 from a file that is compressed, or in another encoding."""

import bz2
import codecs
import functools
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.files import File
from ray_bpe.errors import InputError
from ray_bpe.logs import size_text
from ray_bpe.storage.streams import Stream

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# `zstd --long=31` needs this much history, which the library refuses unless it is asked to.
_LONGEST_WINDOW = {int(zstd.DecompressionParameter.window_log_max): 31}
# A decompressor loses what it decoded in the call that meets the damage, so calls are short.
_READ_BYTES = 1 << 16
# Each read of the file itself goes through the retries, which cost more than a short read does.
_BUFFER_BYTES = 1 << 20
_DECOMPRESSORS: dict[str | None, Callable[[BinaryIO], Iterator[bytes]]] = {
    None: lambda stream: _reads(stream.read),
    "gzip": lambda stream: _reads(gzip.GzipFile(fileobj=stream).read1),
    "zstd": lambda stream: _all_members(
        stream, lambda: zstd.ZstdDecompressor(options=_LONGEST_WINDOW)
    ),
    "bz2": lambda stream: _all_members(stream, bz2.BZ2Decompressor),
    "xz": lambda stream: _all_members(stream, lzma.LZMADecompressor),
}
# Whatever another encoding cannot decode becomes one invalid byte, and is handled as such.
codecs.register_error("ray_bpe.mark", lambda error: ("\udcff", error.end))


def decoded(stream: Stream, context: SegmentContext) -> Iterator[bytes]:
    runs, options = _decompressed(stream, context), context.options
    return runs if options.is_utf8 else _as_utf8(runs, context.file, options.encoding)


def _decompressed(stream: Stream, context: SegmentContext) -> Iterator[bytes]:
    file, done = context.file, 0
    try:
        if file.size == 0:
            raise EOFError("it has no bytes")
        for run in _DECOMPRESSORS[file.compression](io.BufferedReader(stream, _BUFFER_BYTES)):
            done += len(run)
            yield run
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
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
            if run := decompressor.decompress(data, _READ_BYTES):
                yield run
            data = decompressor.unused_data
    if not decompressor.eof:
        raise EOFError("it ends before its end marker")


def _as_utf8(runs: Iterator[bytes], file: File, encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(runs, encoding, "ray_bpe.mark"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise InputError(f"{file.location} is not {encoding} ({error}): check --encoding") from None
