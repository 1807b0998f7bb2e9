"""Common Crawl's WET files. A record's fields are its content, `text`, and its headers."""

import io
from collections.abc import Iterator
from functools import partial
from typing import Any

from fastwarc.warc import ArchiveIterator

from ray_bpe.corpus.blocks import BLOCK_BYTES, DAMAGE, Unpacked, whole
from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.records import Record, Records
from ray_bpe.corpus.totals import Batch
from ray_bpe.errors import InputError

_HEADER_BYTES = 400  # about, so that empty records fill a batch too


def read_wet(context: SegmentContext) -> Iterator[Batch]:
    records, held = _Pages(context), 0
    with whole(context) as stream:
        try:
            for number, page in enumerate(_pages(stream, context), 1):
                records.add(page, partial("{}, record {},".format, context.name, number))
                if (held := held + len(page[1]) + _HEADER_BYTES) >= BLOCK_BYTES:
                    yield records.take_batch()
                    held = 0
        except DAMAGE as error:
            context.tolerate_damage(error, "truncated, damaged or not WET")
            context.totals.damaged_files += 1
    yield records.take_batch()


def _pages(stream: Any, context: SegmentContext) -> Iterator[tuple[dict[str, str], bytes]]:
    """The library takes a record that is cut short for a whole one, so each is checked."""
    needs_headers = (
        context.keep or context.options.where or context.options.text_fields != ("text",)
    )
    content = io.BufferedReader(Unpacked(stream, context.file.compression))
    for record in ArchiveIterator(content, parse_http=False):
        kind, length = record.headers.get("WARC-Type"), record.content_length
        if kind is None or record.headers.get("Content-Length") is None:
            raise EOFError("a record lacks its type or length")
        if kind not in ("conversion", "warcinfo"):
            raise InputError(
                f"{context.name} is a WARC file with {kind!r:.40} records, not their text: use "
                "the crawl's WET files"
            )
        if length > context.limit:
            context.refuse(" has a page over", "divide it")
        if len(text := record.reader.read()) < length:
            raise EOFError("its last record is cut short")
        if kind == "conversion":
            yield dict(record.headers.astuples()) if needs_headers else {}, text


class _Pages(Records):
    def parse(self, raw: tuple[dict[str, str], bytes], errors: str = "surrogateescape") -> Record:
        return raw[0] | {"text": raw[1].decode(errors=errors)}

    def comparable(self, value: str, condition: Any) -> Any:
        return condition.typed(value)
