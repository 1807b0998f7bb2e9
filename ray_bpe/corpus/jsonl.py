"""JSON Lines, where each line is an object whose text field is a document.

A kernel parses the usual lines. Python parses those that it refuses, and words every error.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ray_bpe.corpus.blocks import Block, LineCuts, read_blocks
from ray_bpe.corpus.chats import ChatReading
from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.json_scan import NO_RECORD, Paths, Scan, Scanner
from ray_bpe.corpus.records import MEND_OR_SKIP, SURROGATE, BadRecordError, Record, Records, as_text
from ray_bpe.corpus.totals import BAD_TEXT_REMEDY, Batch
from ray_bpe.jit import Int64s, MutBytes
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import is_utf8
from ray_bpe.settings.filters import conditions_of

_LINES = LineCuts("JSON Lines holds one record a line")
_ONE_A_LINE = (
    "JSON Lines holds one object a line, so pass --format json for an array or indented objects, "
    "or --on-invalid skip to drop a few bad lines"
)
_MOST_DIGITS = 600  # Python may be set to refuse a longer integer

Flags = NDArray[np.bool_]


def read_jsonl(
    context: SegmentContext, rewrite: Callable[[MutBytes], None] | None = None
) -> Iterator[Batch]:
    blocks = _Blocks(context)
    for block in read_blocks(context, _LINES, rewrite):
        yield blocks.batch_of(block)


class _Blocks:
    """Turns a segment's blocks into batches, in their order."""

    def __init__(self, context: SegmentContext) -> None:
        self._context, self._totals, options = context, context.totals, context.options
        self._conditions = conditions_of(options.where)
        self._optional_fields = options.optional_fields
        self._partition = context.partition
        others = [*(test.field for test in self._conditions), *context.keep]
        self._paths = Paths(options.text_fields, others)
        self._shape = NO_RECORD if isinstance(options, ChatReading) else self._paths.shape
        self._scanner, self._records, self._lines_before = Scanner(), _Lines(context), 0

    def batch_of(self, block: Block) -> Batch:
        scan = self._scanner.scan(block, self._shape)
        passes = self._passing_lines(scan, block) if is_utf8(scan.texts) else None
        kept = self._kept_by_line(scan, block)
        if passes is None or kept is None:
            # Only Python can say which line is at fault, and what follows from it.
            scan = self._scanner.scan(block, NO_RECORD)
            passes = np.zeros(len(scan.lines), bool)
        chosen = self._chosen_values(scan, passes)
        self._add_totals(scan, passes, chosen)
        lines_of_others = self._add_refused_lines(scan, block)
        first_row = self._lines_before
        self._context.cursor.rows = self._lines_before = first_row + scan.line_count
        if not len(chosen):
            return self._records.take_batch()
        texts, lines = scan.texts, scan.values["line"][chosen]
        if lines_of_others:  # the kernel's documents and Python's go back into the order of lines
            texts = _end_to_end(texts, self._records.take_batch().documents)
            lines = np.append(lines, lines_of_others)
            order = np.argsort(lines, kind="stable")
            chosen = np.append(chosen, np.arange(scan.texts.size, texts.size))[order]
            lines = lines[order]
        rows = first_row + scan.lines["number"][lines] if self._context.is_numbered else None
        columns = [[column[line] for line in lines.tolist()] for column in kept or ()]
        fields = self._records.kept_batch(columns) if columns else None
        return Batch(_select(texts, chosen), kept=fields, rows=rows)

    def _kept_by_line(self, scan: Scan, block: Block) -> list[list[Any]] | None:
        """Return the values of each kept field, or None unless each line has a plain one."""
        columns = []
        for field in self._context.keep:
            values = _decoded(self._values_of(field, scan), block)
            if values is None or len(values) != len(scan.lines):
                return None
            columns.append(list(map(as_text, values)))
        return columns

    def _passing_lines(self, scan: Scan, block: Block) -> Flags | None:
        """Say which lines the kernel read and the filter keeps, or None if a value is unfit."""
        passes: Flags = scan.lines["is_refused"] == 0
        for condition in self._conditions:
            values = _decoded(found := self._values_of(condition.field, scan), block)
            if values is None or not all(map(condition.can_compare, values)):
                return None
            holds = np.full(
                len(passes), condition.field in self._partition or condition.holds(None)
            )
            holds[found["line"]] = list(map(condition.holds, values))
            passes &= holds
        return passes

    def _chosen_values(self, scan: Scan, passes: Flags) -> Int64s:
        """Return the values that are documents, in order of line and then of text field."""
        nodes, lines = scan.values["node"], scan.values["line"]
        text_nodes = map(self._paths.node_of.get, self._context.options.text_fields)
        chosen = np.concatenate([np.flatnonzero(nodes == node) for node in text_nodes])
        chosen = chosen[passes[lines[chosen]]]
        return np.asarray(chosen[np.argsort(lines[chosen], kind="stable")])

    def _add_totals(self, scan: Scan, passes: Flags, chosen: Int64s) -> None:
        """Count the blank lines, and those that the kernel read as `Records` would."""
        totals, read = self._totals, len(scan.lines) - int(scan.lines["is_refused"].sum())
        empty_texts = len(chosen) - int(np.count_nonzero(scan.texts.lengths()[chosen]))
        totals.empty_records += scan.line_count - len(scan.lines) + empty_texts
        totals.filtered_records += read - int(passes.sum())
        for field in self._optional_fields if read else ():
            having = int(np.count_nonzero(np.bincount(self._values_of(field, scan)["line"])))
            having = read if field in self._partition else having
            totals.records_with_field[field] = totals.records_with_field.get(field, 0) + having

    def _add_refused_lines(self, scan: Scan, block: Block) -> list[int]:
        """Give them to `Records`, and return the line of each document that it makes."""
        refused, view = np.flatnonzero(scan.lines["is_refused"]), block.data.data
        records, lines = self._records, list[int]()
        for line, row in zip(refused.tolist(), scan.lines[refused].tolist(), strict=True):
            number, start, end, _ = row
            records.row = self._lines_before + number
            place = partial(_name_line, self._context, records.row + 1, block.offset + start)
            records.add(view[start:end], place)
            lines += [line] * (len(records.documents) - len(lines))
        return lines

    def _values_of(self, field: str, scan: Scan) -> NDArray[Any]:
        values: NDArray[Any] = scan.values[scan.values["node"] == self._paths.node_of[field]]
        return values


def _decoded(found: NDArray[Any], block: Block) -> list[Any] | None:
    view = block.data.data
    spellings = [view[start:end] for start, end in found[["start", "end"]].tolist()]
    try:
        return msgspec.json.decode(b"[%b]" % b",".join(spellings), type=list)
    except ValueError:
        return None


def _end_to_end(first: Strings, second: Strings) -> Strings:
    """Both must start at offset 0."""
    offsets = np.concatenate((first.offsets[:-1], first.total_bytes + second.offsets))
    return Strings(np.concatenate((first.joined(), second.joined())), offsets)


def _select(texts: Strings, indices: Int64s) -> Strings:
    """Do as `take` does, but without a copy if the chosen texts lie end to end already."""
    starts, ends = texts.offsets[indices], texts.offsets[indices + 1]
    if np.array_equal(starts[1:], ends[:-1]):
        return Strings(texts.data[: ends[-1]], np.append(starts, ends[-1]))
    return texts.take(indices.astype(np.int32))


def _name_line(context: SegmentContext, number: int, offset: int) -> str:
    """Only the first segment of a file knows its line numbers."""
    place = context.place(offset)
    unit = "record" if context.file.format == "json" else "line"
    line = f"{unit} {number} ({place})" if context.segment.start == 0 else f"the line at {place}"
    return f"{context.name}, {line},"


class _Lines(Records):
    def __init__(self, context: SegmentContext) -> None:
        super().__init__(context)
        self._remedy = _ONE_A_LINE if context.file.format == "jsonl" else MEND_OR_SKIP

    def parse(self, raw: memoryview, errors: str = "surrogateescape") -> Record | None:
        try:
            record = msgspec.json.decode(raw)
        except (ValueError, RecursionError):
            if not (line := str(raw, "utf-8-sig", errors)).strip():
                return None
            record = _unusual_record(line, self._context.options.encoding, self._remedy)
        if not isinstance(record, dict):
            raise BadRecordError("is not a JSON object", self._remedy)
        return record


def _unusual_record(line: str, encoding: str, remedy: str) -> Any:
    """Python's parser also reads NaN, huge numbers and lone surrogates, which real corpora hold."""
    try:
        return json.loads(line, parse_int=_number, strict=False)
    except (ValueError, RecursionError) as error:
        if SURROGATE.search(line) or "\0" in line:
            raise BadRecordError(f"is not valid {encoding.upper()}", BAD_TEXT_REMEDY) from None
        cause = getattr(error, "msg", "nested too deeply")
        raise BadRecordError(f"is not one whole JSON object ({cause})", remedy) from None


def _number(digits: str) -> float:
    return int(digits) if len(digits) <= _MOST_DIGITS else float(digits)
