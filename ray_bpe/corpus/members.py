"""The files in a tar or zip archive, in their stored order. Each is valid until the next."""

import contextlib
import io
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

from ray_bpe.corpus import blocks
from ray_bpe.corpus.columns import check_held_size
from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.splits import SMALL_FILE_BYTES
from ray_bpe.errors import InputError, StorageError

DAMAGE = (*blocks.DAMAGE, tarfile.TarError, zipfile.BadZipFile, UnicodeDecodeError)
_TAR_BUFFER_BYTES = 1 << 16
_MEMORY_AN_INDEX_BYTE = 6  # zipfile holds an object for each member


class Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any]  # it gives the bytes of a small member, and else a stream


@contextlib.contextmanager
def opened_archive(context: SegmentContext) -> Iterator[Iterator[Member]]:
    """Links and folders are no members. Nothing is ever written under a member's name."""
    file = context.file
    if file.format == "tar":
        with blocks.whole(context) as stream:
            yield _tar_members(
                io.BufferedReader(blocks.Unpacked(stream, file.compression), _TAR_BUFFER_BYTES),
                context,
            )
    else:
        with context.open() as stream:
            buffered = io.BufferedReader(stream, blocks.BUFFER_BYTES)
            yield _zip_members(buffered, context)


@contextlib.contextmanager
def copied(stream: Any, compression: str | None) -> Iterator[str]:
    """Unpack to a temporary file, for a reader that must seek, and give its path."""
    with tempfile.NamedTemporaryFile(prefix="ray_bpe-") as copy:
        for run in blocks.unpacked(stream, compression):
            try:
                copy.write(run)
                copy.flush()
            except OSError as error:  # which must not pass for damage
                raise StorageError(f"cannot write {copy.name} ({error}): set TMPDIR") from None
        yield copy.name


def _tar_members(stream: Any, context: SegmentContext) -> Iterator[Member]:
    """tarfile takes a damaged or missing header for the end, and stops at the first end marker."""
    is_ended = False

    class Header(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            nonlocal is_ended
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                is_ended |= isinstance(error, tarfile.EOFHeaderError)  # type: ignore[attr-defined]
                if is_ended and not isinstance(error, tarfile.InvalidHeaderError):  # type: ignore[attr-defined]
                    raise
                raise EOFError(str(error)) from None
            is_ended = False
            return header

    options: Any = {"tarinfo": Header, "ignore_zeros": True, "errors": "replace"}
    with tarfile.TarFile(fileobj=stream, encoding="utf-8", **options) as archive:
        while header := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if header.isreg():
                yield Member(header.name, header.size, partial(_open_header, archive, header))


def _open_header(archive: Any, header: tarfile.TarInfo) -> Any:
    if header.size > SMALL_FILE_BYTES:
        return archive.extractfile(header)
    # The content follows the header, and a file object costs more than reading it does.
    source = archive.extractfile(header) if header.issparse() else archive.fileobj
    if len(content := source.read(header.size)) < header.size:
        raise EOFError(f"{header.name} is cut short")
    return content


def _zip_members(stream: Any, context: SegmentContext) -> Iterator[Member]:
    index = zipfile._EndRecData(stream)  # type: ignore[attr-defined]
    size = _MEMORY_AN_INDEX_BYTE * index[zipfile._ECD_SIZE] if index else 0  # type: ignore[attr-defined]
    check_held_size(size, "a list of members", "pack it as tar", context)
    with zipfile.ZipFile(stream) as archive:
        stream.raw.expect([range(context.file.size)])
        for entry in sorted(archive.infolist(), key=lambda entry: entry.header_offset):
            if not (entry.is_dir() or stat.S_ISLNK(entry.external_attr >> 16)):
                name = entry.filename.replace("\\", "/")
                yield Member(name, entry.file_size, partial(_open_entry, archive, entry, context))


def _open_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, context: SegmentContext) -> Any:
    try:
        return archive.read(entry) if entry.file_size <= SMALL_FILE_BYTES else archive.open(entry)
    except RuntimeError:  # which `NotImplementedError` is too
        raise InputError(
            f"{context.name} is encrypted, or packed by a method such as Deflate64: unpack it first"
        ) from None
