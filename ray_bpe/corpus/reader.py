"""A split's documents and pretokens, whatever the format of its files.

An excerpt is measured in the text as it was read, like the `max_bytes` that it serves. The totals
measure the text that is counted: after normalising, and without special tokens.

A new format needs a function like `read_text`, a row in `_READERS`, its suffixes in `files.py`,
any signature in `sniffing.py`, and its name in `settings.inputs.Format`. A reader of lines builds
on `blocks.py` and `records.py`, and a reader of Arrow data on `columns.py`.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pkgutil import resolve_name
from typing import Any

import numpy as np

from ray_bpe import limits
from ray_bpe.corpus import blocks
from ray_bpe.corpus.blocks import Block, read_blocks
from ray_bpe.corpus.chats import ChatReading
from ray_bpe.corpus.context import Cursor, SegmentContext
from ray_bpe.corpus.files import File, Kind, NoColumnError, no_fields_error
from ray_bpe.corpus.splits import Segment, Split, joined
from ray_bpe.corpus.totals import BAD_TEXT_REMEDY, Batch, TextBatch, Totals
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.jit import Int64s, kernel
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import is_utf8
from ray_bpe.pretokenize.cuts import TextCuts, last_cut
from ray_bpe.pretokenize.pieces import SPECIAL, Pieces
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.stages import NO_SPACE, room_for_offsets
from ray_bpe.settings.filters import EACH
from ray_bpe.settings.inputs import ReadOptions

FormatReader = Callable[[SegmentContext], Iterator[Batch]]

_READERS: dict[Kind, str] = {
    "text": "reader:read_text",
    "jsonl": "jsonl:read_jsonl",
    "json": "json_array:read_json",
    "wet": "wet:read_wet",
    "tar": "archives:read_archive",
    "zip": "archives:read_archive",
    "parquet": "parquet:read_parquet",
    "arrow": "arrow:read_arrow",
    "csv": "delimited:read_delimited",
    "tsv": "delimited:read_delimited",
    "unquoted-tsv": "delimited:read_delimited",
}
_SMALL_FILES_READER = f"{__package__}.small_files:read_small_files"
_INVALID_BYTES = re.compile("[\udc80-\udcff]+")
_SEARCH_BYTES = 4096  # for a cut in a long document, which stays whole where there is none
_MOST_BLOCKS_OF_SPACE = 3  # a larger batch is rare, so its offsets' space is not kept


class Reader:
    """Reads one split after another. Buffers are reused, so each item is valid until the next.

    It holds a few copies of its longest record. `record_limit` bounds that, in bytes.
    """

    def __init__(
        self, pretokenizer: Pretokenizer, record_limit: int | None = None, is_numbered: bool = False
    ) -> None:
        self._is_numbered = is_numbered
        self._pretokenizer, self._record_limit = pretokenizer, record_limit
        self._separator = pretokenizer.separator
        self._cuts = functools.cache(functools.partial(TextCuts, pretokenizer))
        self._space = NO_SPACE  # for a batch's offsets
        self._cache: dict[File, Any] = {}
        self.cursor = Cursor()

    def batches(
        self, segment: Segment, options: ReadOptions, totals: Totals, keep: Sequence[str] = ()
    ) -> Iterator[Batch]:
        """Yield a segment's documents in their order, and raise if its file changes meanwhile.

        A record gives a document for each text field, or for each element of a list, in that order.
        Null or empty text is an empty document. Blank lines, null or empty lists, records that the
        filter takes out and text that `on_invalid` skips give none. Splits change none of this.

        With `keep`, `Batch.kept` has a column of each name, and a row for each document. Parquet
        and Arrow keep their types, with dictionaries and views made plain. JSON and CSV give
        strings, nulls and lists: any other value is its JSON text. A field that a JSON record lacks
        is an error, or a null if `on_invalid` says to go on.
        """
        if within_lists := [field for field in keep if EACH in field]:
            raise ConfigError(f"--keep {within_lists[0]!r} is within a list: keep the whole list")
        name, fields = str(segment.file.location), tuple(dict.fromkeys(keep))
        cuts = self._cuts(options.separator, at_specials_only=segment.cut_at_specials)
        self._cache = self._cache if segment.file in self._cache else {}
        limit, own = self._record_limit, (segment, cuts, self._cache, self.cursor)
        context = SegmentContext(name, options, totals, limit, fields, *own)
        context = dataclasses.replace(context, is_numbered=self._is_numbered)
        read = resolve_name(_SMALL_FILES_READER) if segment.others else read_segment
        return read(context)

    def pretokens(self, split: Split, totals: Totals) -> Generator[Strings, None, None]:
        """Added tokens may be among them, but then their spelling is in `Separator.specials`."""
        for segment in joined(split.segments):
            batches = self.batches(segment, split.reading, totals)
            yield from self.pretokens_of(batches, totals, segment, segment.excerpt)

    def pretokens_of(
        self,
        batches: Iterable[Batch],
        totals: Totals,
        origin: Segment | str,
        excerpt: tuple[int, int] | None = None,
    ) -> Iterator[Strings]:
        """Do as `pretokens` does, with batches from anywhere. `origin` is for messages."""
        seen = 0
        if not excerpt:
            batches = (some for batch in batches for some in in_blocks(batch, self._cuts("none")))
        for batch in batches:
            documents, continues = batch.documents, batch.continues
            pieces = self._separator.separate(documents, continues)
            if pieces.strings.total_bytes < _MOST_BLOCKS_OF_SPACE * blocks.BLOCK_BYTES:
                self._space = room_for_offsets(pieces.strings, self._space)
            pretokens = self._pretokenizer.pretokenize_pieces(pieces, self._space)
            if excerpt:
                edges = (self._separated_length(batch, at - seen) for at in excerpt)
                pretokens = _within(pretokens, *edges)
                continues &= seen > excerpt[0]
            seen += documents.total_bytes
            check_lengths(pretokens, origin)
            _add_totals(totals, pieces, pretokens, continues)
            yield pieces.text_only(pretokens) if self._separator.has_lookalikes else pretokens

    def _separated_length(self, batch: Batch, length: int) -> int:
        """Return how long the first `length` bytes of the documents are, once they are pieces."""
        if length <= 0 or not self._separator.changes_text:
            return length
        data, offsets = batch.documents
        end = min(offsets[0] + length, offsets[-1])
        while end < offsets[-1] and data[end] & 0xC0 == 0x80:  # within a character
            end -= 1
        start = Strings(data, offsets.clip(max=end))
        return self._separator.separate(start, batch.continues).strings.total_bytes


def reader_of(format: Kind) -> FormatReader:
    """Import a format's reader, so that a run loads only the kernels and libraries of its files."""
    reader: FormatReader = resolve_name(f"{__package__}.{_READERS[format]}")
    return reader


def read_segment(context: SegmentContext) -> Iterator[Batch]:
    try:
        for batch in reader_of(context.file.format)(context):
            yield batch._replace(file=batch.file or context.name) if context.is_numbered else batch
    except NoColumnError:
        if not context.file.is_optional:
            raise


def read_text(context: SegmentContext) -> Iterator[Batch]:
    """A file of plain text is one document, unless the separator or special tokens divide it."""
    if context.keep:
        raise no_fields_error("--keep", context.file)
    if isinstance(context.options, ChatReading):
        raise no_fields_error("--chat-field", context.file)
    for block in read_blocks(context, context.text_cuts):
        documents = Strings(block.data, np.array([0, len(block.data)]))
        if not is_utf8(documents):
            documents = _mended(block, context)
        yield TextBatch(*context.text_cuts.documents_of(documents, continues=not block.is_first))


def _mended(block: Block, context: SegmentContext) -> Strings:
    """Skipped bytes end a document: joining their neighbours would invent a word."""
    data = block.data.tobytes()
    valid = [run.encode() for run in _INVALID_BYTES.split(data.decode(errors="surrogateescape"))]
    where = context.place(block.offset + len(valid[0]))
    problem = f"{context.file.location} is not valid {context.options.encoding.upper()} at {where}"
    context.tolerate(problem, BAD_TEXT_REMEDY)
    invalid = len(data) - sum(map(len, valid))
    if context.options.on_invalid == "skip":
        context.totals.skipped_bytes += invalid
        return Strings.of(valid)
    context.totals.replaced_bytes += invalid
    return Strings.of_texts([data.decode(errors="replace")])


def in_blocks(batch: Batch, cuts: TextCuts) -> Iterator[Batch]:
    """Cut long documents into about a block each, so that their pretokens stay in the cache."""
    (data, offsets), continues, size = batch.documents, batch.continues, blocks.BLOCK_BYTES
    for end in range(offsets[0] + size, offsets[-1] - size, size):
        after = offsets.searchsorted(end)
        start = max(offsets[after - 1], end - _SEARCH_BYTES)
        if cut := last_cut(data[start:end], cuts.margin, cuts.find, cuts.margin):
            yield Batch(Strings(data, np.append(offsets[:after], start + cut)), continues)
            offsets, continues = np.append(start + cut, offsets[after:]), True
    yield Batch(Strings(data, offsets), continues)


def _within(pretokens: Strings, start: int, end: int) -> Strings:
    offsets = pretokens.offsets - pretokens.offsets[0]
    first = min(int(np.searchsorted(offsets, start)), pretokens.size)
    return pretokens.between(first, max(first, int(np.searchsorted(offsets, end, "right")) - 1))


def _add_totals(totals: Totals, pieces: Pieces, pretokens: Strings, continues: bool) -> None:
    offsets, first, end = pieces.strings.offsets, pretokens.offsets[0], pretokens.offsets[-1]
    size, documents = _measure(offsets, pieces.kinds, pieces.documents, first, end, continues)
    totals.bytes += size
    totals.documents += documents


@kernel
def _measure(
    offsets: Int64s, kinds: Int64s, documents: Int64s, first: int, end: int, continues: bool
) -> tuple[int, int]:
    """Return the bytes of the pieces' text between two offsets, and the documents that it begins.

    Text begins a document unless it follows text of the same one, as it may at an added token.
    """
    size = begun = document = 0
    follows_text = continues
    for piece in range(len(kinds)):
        while document < len(documents) and documents[document] <= offsets[piece]:
            follows_text, document = follows_text and piece == 0, document + 1
        length = min(offsets[piece + 1], end) - max(offsets[piece], first)
        has_text = length > 0 and kinds[piece] != SPECIAL
        size += length * has_text
        begun += has_text and not follows_text
        follows_text = has_text
    return size, begun


def check_lengths(pretokens: Strings, origin: Segment | str) -> None:
    limit = limits.MAX_PRETOKEN_BYTES
    if pretokens.total_bytes > limit and pretokens.lengths().max() > limit:
        name = origin if isinstance(origin, str) else origin.name
        raise InputError(
            f"{name} has a pretoken of {pretokens.lengths().max():,} bytes, over "
            f"the limit of {limit >> 20} MiB: break it into lines or documents"
        )
