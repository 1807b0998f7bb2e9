"""Many small files, which are fetched side by side and share their batches."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from ray_bpe.corpus import blocks
from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.files import File, no_fields_error
from ray_bpe.corpus.partitions import partition_of
from ray_bpe.corpus.reader import read_segment
from ray_bpe.corpus.records import Records
from ray_bpe.corpus.sniffing import HEAD_BYTES, is_to_be_read
from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.totals import Batch, TextBatch
from ray_bpe.errors import InputError
from ray_bpe.kernels.strings import Strings
from ray_bpe.settings.filters import canonical
from ray_bpe.storage import streams
from ray_bpe.storage.requests import side_by_side

_MOST_REQUESTS = 128
_BYTES_BESIDE_A_TEXT = 64


def read_small_files(context: SegmentContext) -> Iterator[Batch]:
    """Read a segment that `splits.joined` has made."""
    gathered, files = Gathered(context), (context.file, *context.segment.others)
    for file, content in zip(files, _contents(files), strict=True):
        if not (_is_as_listed(file, content, context) and gathered.takes(file, content)):
            yield from gathered.batches()
            own = {"name": str(file.location), "segment": Segment(file, 0, file.size)}
            yield from read_segment(replace(context, **own, content=content, cache={}))  # type: ignore[arg-type]
        elif gathered.size >= blocks.BLOCK_BYTES:
            yield from gathered.batches()
    yield from gathered.batches()


def _contents(files: Sequence[File]) -> Iterator[bytes]:
    """No more bytes are under way than a stream of a large file has."""

    def read(file: File) -> bytes:
        return streams.read_listed(file.location, file.size, file.stamp)

    if all(file.location.is_local or not file.location.driver.is_concurrent for file in files):
        return map(read, files)
    fitting = streams.REQUESTS_AHEAD * streams.REQUEST_BYTES // max(file.size for file in files)
    return side_by_side(read, files, min(max(fitting, 1), _MOST_REQUESTS))


def _is_as_listed(file: File, content: bytes, context: SegmentContext) -> bool:
    """Say whether it is text or JSON as it stands. A format's own reader sniffs any other."""
    if file.compression or file.format not in ("text", "json", "jsonl"):
        return False
    head, options = content[:HEAD_BYTES], context.options
    return file.is_sniffed or (options.is_utf8 and is_to_be_read(file, head, options))


class Gathered:
    """Sound small files of plain text, or of one JSON object, that wait for a batch."""

    def __init__(self, context: SegmentContext) -> None:
        self._context, self._records = context, Records(context)
        self._texts: list[bytes] = []
        self._tested = (canonical(context.options.where) or {}).keys()
        self._is_utf8, self.size = context.options.is_utf8, 0

    def takes(self, file: File, content: Any) -> bool:
        """Any other file is left to its own reader, which words every error."""
        if (
            file.format == "text"
            and self._tested
            and self._tested - partition_of(file.location).keys()
        ):
            raise no_fields_error("`where`", file)
        is_readable = isinstance(content, bytes) and self._is_utf8 and not file.compression
        if self._context.is_numbered or not is_readable:  # a numbered batch is of one file
            return False
        try:
            if file.format == "text" and not (self._context.keep or self._records.documents):
                content.decode()
                self._texts.append(content.removeprefix(codecs.BOM_UTF8))
            elif (
                file.format in ("json", "jsonl")
                and not self._texts
                and "=" not in file.location.path
            ):
                self._records.add(
                    msgspec.json.decode(content, type=dict), lambda: str(file.location)
                )
            else:
                return False
        except InputError:
            raise
        except (ValueError, RecursionError):
            return False
        self.size += len(content) + _BYTES_BESIDE_A_TEXT
        return True

    def batches(self) -> Iterator[Batch]:
        if self._texts:
            cuts = self._context.text_cuts
            yield TextBatch(*cuts.documents_of(Strings.of(self._texts), continues=False))
        elif self._records.documents:
            yield self._records.take_batch()
        self._texts, self.size = [], 0
