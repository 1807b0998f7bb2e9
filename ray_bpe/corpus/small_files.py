"""Many small files, which are fetched side by side and share their batches."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, starmap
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
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import is_utf8
from ray_bpe.settings.filters import canonical
from ray_bpe.storage import streams
from ray_bpe.storage.requests import side_by_side

_MOST_REQUESTS = 128
_BYTES_BESIDE_A_TEXT = 64


def read_small_files(context: SegmentContext) -> Iterator[Batch]:
    """Read a segment that `splits.joined` has made."""

    def read_alone(file: File, content: bytes) -> Iterator[Batch]:
        own = replace(context, name=str(file.location), segment=Segment(file, 0, file.size))
        return read_segment(replace(own, content=content, cache={}))

    gathered, files = Gathered(context, read_alone), (context.file, *context.segment.others)
    for file, content in zip(files, _contents(files), strict=True):
        yield from gathered.add(file, content, _is_as_listed(file, content, context))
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
    """Sound small files of plain text, or of one JSON object, that wait for a batch.

    Any other file is left to `read_alone`, which words every error.
    """

    def __init__(
        self, context: SegmentContext, read_alone: Callable[[File, Any], Iterator[Batch]]
    ) -> None:
        self._context, self._read_alone, self._records = context, read_alone, Records(context)
        self._texts: list[tuple[File, bytes]] = []
        self._tested = (canonical(context.options.where) or {}).keys()
        # A numbered batch is of one file.
        self._is_of_use, self._size = context.options.is_utf8 and not context.is_numbered, 0

    def add(self, file: File, content: Any, may_wait: bool = True) -> Iterable[Batch]:
        """Return the batches that are due."""
        if not (may_wait and self._takes(file, content)):
            return self._after_the_waiting(file, content)
        self._size += len(content) + _BYTES_BESIDE_A_TEXT
        return self.batches() if self._size >= blocks.BLOCK_BYTES else ()

    def batches(self) -> Iterator[Batch]:
        waiting, self._texts, self._size = self._texts, [], 0
        if self._records.documents:
            yield self._records.take_batch()
        elif waiting:
            texts = Strings.of([content.removeprefix(codecs.BOM_UTF8) for _, content in waiting])
            if is_utf8(texts):
                yield TextBatch(*self._context.text_cuts.documents_of(texts, continues=False))
            else:
                yield from chain.from_iterable(starmap(self._read_alone, waiting))

    def _after_the_waiting(self, file: File, content: Any) -> Iterator[Batch]:
        yield from self.batches()
        yield from self._read_alone(file, content)

    def _takes(self, file: File, content: Any) -> bool:
        is_text = file.format == "text"
        if is_text and self._tested and self._tested - partition_of(file.location).keys():
            raise no_fields_error("`where`", file)
        if not (self._is_of_use and isinstance(content, bytes)) or file.compression:
            return False
        if is_text and not (self._context.keep or self._records.documents):
            self._texts.append((file, content))
            return True
        if file.format not in ("json", "jsonl") or self._texts or "=" in file.location.path:
            return False
        if file.format == "jsonl" and content.find(b"\n", 0, -1) >= 0:
            return False
        try:
            record = msgspec.json.decode(content, type=dict)
        except (ValueError, RecursionError):
            return False
        self._records.add(record, lambda: str(file.location))
        return True
