"""CSV and TSV with a header, where each cell of the text column is a document.

A line end may lie within quotes, so no row can be found from the middle of a file: one worker reads
all of it. A kernel reads the usual rows. Python's parser reads the rest because, unlike pyarrow's,
it refuses a quote that is left open.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from ray_bpe import limits
from ray_bpe.corpus.blocks import BLOCK_BYTES, LineCuts, read_blocks
from ray_bpe.corpus.chats import TOOLS_FIELD, ChatReading
from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.delimited_scan import Table, usual_rows
from ray_bpe.corpus.records import SURROGATE, BadRecordError, Record, Records
from ray_bpe.corpus.totals import Batch
from ray_bpe.errors import InputError
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import is_utf8
from ray_bpe.settings.filters import Condition, conditions_of

SEPARATORS = ",;\t|"
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_EXCEL_NOTE = re.compile(r'"?sep=.?"?')


def rows_of(lines: Iterable[str], separator: str, is_quoted: bool, is_padded: bool = False) -> Any:
    """Return a `csv.reader`. Its limit on a cell is the whole process's, so it is only raised."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_BYTES))
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=is_padded, strict=True
    )


def read_delimited(context: SegmentContext) -> Iterator[Batch]:
    lines = _Lines(context)
    unread = iter(lines)
    first = next((line for line in unread if not _precedes_header(line)), None)
    if first is None:
        return
    separator = _separator(first, context)
    is_quoted = context.file.format != "unquoted-tsv"
    is_padded = first.count(f"{separator} ") == first.count(separator) > 0
    rows = rows_of(chain([first], unread), separator, is_quoted, is_padded)
    try:
        records = _Rows(context, next(rows))
    except csv.Error as error:
        raise InputError(f"{context.name} has no sound header ({error}): mend it") from None
    lines.end_row()
    size, may_be_unquoted = 0, separator == "\t" and not context.options.format
    if is_quoted and not is_padded:
        lines.table = records.table(separator, is_one_line=may_be_unquoted)
    try:
        for row in rows:
            if (texts := lines.take_texts()) is not None:
                yield from records.batches_up_to(texts)
                continue
            if may_be_unquoted and lines.in_row > 1:
                _refuse_joined_rows(row, lines)
            records.add(row, lines.place)
            if (size := size + lines.end_row()) >= BLOCK_BYTES:
                yield records.take_batch()
                size = 0
    except csv.Error as error:
        other = "" if separator != "\t" else ", pass --format unquoted-tsv if quotes are mere text"
        context.tolerate(
            f"{lines.place()} has a quote that is stray or never closed ({error})",
            f"mend it{other}, or pass --on-invalid skip to use the rows before it",
        )
        context.totals.damaged_files += 1
    yield records.take_batch()


def _refuse_joined_rows(row: list[str], lines: "_Lines") -> None:
    """TSV often has no quoting. Then quotes in two texts may seem to enclose one."""
    joined = "\t".join(row)
    tabs = [line.count("\t") for line in joined.split("\n") if line.strip()]
    is_quoted = '"' in joined  # which only a doubled quote gives
    if len(tabs) > 1 and set(tabs) == {len(row) - 1} and not is_quoted:
        raise InputError(
            f"{lines.place()} has a quote that joins {len(tabs)} lines, each like a whole row: "
            "pass --format unquoted-tsv if quotes are mere text, or else --format tsv"
        )


class _Lines:
    """Yields a file's lines to the parser, and knows where the present row began.

    With a `table`, the kernel has a turn at the first row that begins in each block. The parser
    then gets an empty line in place of those rows, and `take_texts` has their texts.
    """

    def __init__(self, context: SegmentContext) -> None:
        self._context, self._limit = context, context.limit
        self._count, self._row_start, self._row_length = 0, 1, 0
        self.table: Table | None = None
        self._texts: Strings | None = None

    def __iter__(self) -> Iterator[str]:
        for block in read_blocks(self._context, LineCuts("a row must end with a line feed")):
            data, at = block.data, 0
            while (self.in_row or self._row_start == 1) and (line := _LINE.match(data.data, at)):
                yield self._counted(line[0].decode(errors="surrogateescape"))
                at = line.end()
            rows = self.table and usual_rows(data[at:], self.table)
            if rows and rows.length and is_utf8(rows.texts):
                self._texts, at = rows.texts, at + rows.length
                self._count += rows.lines
                self.end_row()
                yield "\n"
            text = str(data[at:].data, "utf-8", "surrogateescape")
            yield from map(self._counted, io.StringIO(text, newline=""))

    def take_texts(self) -> Strings | None:
        texts, self._texts = self._texts, None
        return texts

    def _counted(self, line: str) -> str:
        self._count += 1
        self._row_length += len(line)
        if self._row_length > self._limit:
            self._context.refuse(f", line {self._row_start}, is over", "check its quotes")
        return line

    @property
    def in_row(self) -> int:
        return self._count + 1 - self._row_start

    def place(self) -> str:
        return f"{self._context.name}, line {self._row_start},"

    def end_row(self) -> int:
        """Return the row's length in characters."""
        length, self._row_length, self._row_start = self._row_length, 0, self._count + 1
        return length


class _Rows(Records):
    def __init__(self, context: SegmentContext, header: list[str]) -> None:
        super().__init__(context)
        self._header, self._marked_header = header, [f"\ufeff{header[0]}", *header[1:]]
        tested = [condition.field for condition in conditions_of(context.options.where)]
        wanted = {"--text-field": context.options.text_fields, "`where`": tested}
        names = [name.strip() for name in header]
        if isinstance(context.options, ChatReading) and TOOLS_FIELD in names:
            wanted["--chat-field"] = [TOOLS_FIELD]
        self._columns = {
            field: _find_column(field, names, setting, context)
            for setting, fields in (wanted | {"--keep": context.keep}).items()
            for field in fields
            if field in names or field not in context.partition
        }

    def table(self, separator: str, is_one_line: bool) -> Table | None:
        """Describe it for the kernel, if nothing but one column's text is needed."""
        context = self._context
        if len(context.options.text_fields) > 1 or context.options.where or context.keep:
            return None
        if self._are_chats or (column := self._columns.get(self._fields[0])) is None:
            return None
        name = np.frombuffer(self._header[column].encode(errors="surrogateescape"), np.uint8)
        return Table(ord(separator), len(self._header), column, name, is_one_line)

    def batches_up_to(self, texts: Strings) -> Iterator[Batch]:
        """Yield what waits, and then the texts of the rows that the kernel has read."""
        if self.documents:
            yield self.take_batch()
        self._totals.empty_records += int(np.count_nonzero(texts.lengths() == 0))
        first, self.row = self.row, self.row + texts.size
        yield Batch(texts, rows=np.arange(first, self.row) if self._context.is_numbered else None)

    def parse(self, raw: list[str], errors: str = "surrogateescape") -> Record | None:
        # With one column, a row of empty cells or of the header's name may as well be text.
        is_whole = len(raw) == len(self._header)
        if not (is_whole and len(raw) == 1) and not any(map(str.strip, raw)):
            return None
        if not is_whole:
            raise BadRecordError(
                f"has {len(raw)} columns, not {len(self._header)}",
                "put text with separators or line ends in quotes, or pass --on-invalid skip",
            )
        # Files that were joined repeat their header.
        if len(raw) > 1 and raw in (self._header, self._marked_header):
            return None
        if errors != "surrogateescape":
            raw = [cell.encode(errors="surrogateescape").decode(errors=errors) for cell in raw]
        return {field: raw[index] for field, index in self._columns.items()}

    def comparable(self, value: str, condition: Condition) -> Any:
        return condition.typed(value)


def _precedes_header(line: str) -> bool:
    return not line.strip(f'{SEPARATORS}" \r\n') or bool(_EXCEL_NOTE.fullmatch(line.strip()))


def _separator(header: str, context: SegmentContext) -> str:
    """Return the separator that gives the header the text column. Spreadsheets choose by locale."""
    named = "," if context.file.format == "csv" else "\t"
    for separator in (named, *SEPARATORS):
        names = (name.strip().strip('"').casefold() for name in header.split(separator))
        if context.options.text_fields[0].casefold() in names:
            return separator
    return max((named, *SEPARATORS), key=header.count)


def _find_column(field: str, names: list[str], setting: str, context: SegmentContext) -> int:
    """People type headers, so case matters only between two that differ in nothing else."""
    found = [i for i, name in enumerate(names) if name == field]
    found = found or [i for i, name in enumerate(names) if name.casefold() == field.casefold()]
    if len(found) > 1:
        raise InputError(f"{context.name} has two columns {field!r}: rename one")
    if found:
        return found[0]
    if any(SURROGATE.search(name) or "\0" in name for name in names):
        raise InputError(
            f"{context.name} is not valid {context.options.encoding.upper()}: set --encoding"
        )
    raise InputError(
        f"{context.name} has no column {field!r} (its columns: "
        f"{', '.join(f'{name!r:.40}' for name in names[:20])}): check {setting} and that the "
        "first row is the header, or pass --format text to read whole files as plain text"
    )
