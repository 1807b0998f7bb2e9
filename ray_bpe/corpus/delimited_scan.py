"""A kernel that takes one column from the usual rows of CSV, several times as fast as Python.

It stops before any row that needs a judgement: one that is malformed, unfinished, possibly blank
or possibly the header again. Python's parser takes over there, and words every error.
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, MutBytes, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import STRIDE, trailing_zeros
from ray_bpe.kernels.intrinsics import copy_bytes, range_mask
from ray_bpe.kernels.strings import Strings

_QUOTE, _SPACE, _LF, _CR = b'" \n\r'
_MARK_BYTES = 3  # a byte order mark, before a repeated header
_NONE = -1
# Whether a character that begins with this byte is surely no space.
_IS_PRINTING = np.array([_SPACE < b < 0xC2 or 0xC2 < b < 0xE1 or b > 0xE3 for b in range(256)])


class Table(NamedTuple):
    separator: int
    columns: int
    wanted: int  # the column of the text
    name: Bytes  # of that column
    is_one_line: bool  # whether a row of several lines needs a judgement too


class Rows(NamedTuple):
    texts: Strings
    length: int  # of the data that they were read from
    lines: int


def usual_rows(data: Bytes, table: Table) -> Rows:
    texts, offsets = np.empty(len(data), np.uint8), np.empty(len(data) + 1, np.int64)
    rows, length = _scan(data, table, texts, offsets)
    return Rows(Strings(texts, offsets[: rows + 1]), length, _count_lines(data[:length]))


@kernel
def _scan(data: Bytes, table: Table, texts: MutBytes, offsets: MutInt64s) -> tuple[int, int]:
    rows = at = offsets[0] = 0
    while at < len(data) and data[at] != _LF and data[at] != _CR:
        end, size = _row(data, at, table, texts, offsets[rows])
        if end == _NONE or _may_be_name(texts, offsets[rows], size, table.name):
            break
        if table.is_one_line and _lines_in(data, at, end) > 1:
            break
        rows, at = rows + 1, end
        offsets[rows] = size
    return rows, at


@inline
def _row(data: Bytes, at: int, table: Table, texts: MutBytes, size: int) -> tuple[int, int]:
    """Add its text to `texts`. Return where it ends, if it is usual, and their new size."""
    is_filled = table.columns == 1
    for column in range(table.columns):
        if column and data[at - 1] != table.separator:
            return _NONE, size
        at, end = _cell(data, at, table.separator, texts, size)
        if at >= len(data):
            return _NONE, size
        is_filled |= end > size and _IS_PRINTING[texts[size]]
        size, at = end if column == table.wanted else size, at + 1
    if data[at - 1] == _CR and at < len(data):
        at += 1
    return at if is_filled and data[at - 1] == _LF else _NONE, size


@inline
def _cell(data: Bytes, at: int, separator: int, texts: MutBytes, size: int) -> tuple[int, int]:
    """Copy it without its quotes. Return where it ends in the data and in `texts`."""
    if at == len(data) or data[at] != _QUOTE:
        start = at
        while at < len(data) and data[at] != separator and data[at] != _LF and data[at] != _CR:
            at += 1
        return at, copy_bytes(texts, size, data, start, at - start)
    start, at = at + 1, _next_quote(data, at + 1)
    while at + 1 < len(data) and data[at + 1] == _QUOTE:
        size = copy_bytes(texts, size, data, start, at + 1 - start)
        start, at = at + 2, _next_quote(data, at + 2)
    return at + 1, copy_bytes(texts, size, data, start, at - start)


@inline
def _next_quote(data: Bytes, at: int) -> int:
    while at + STRIDE <= len(data):
        quotes = range_mask(data, at, _QUOTE, _QUOTE)
        if quotes:
            return int(at + trailing_zeros(quotes))
        at += STRIDE
    while at < len(data) and data[at] != _QUOTE:
        at += 1
    return at


@inline
def _may_be_name(texts: MutBytes, start: int, end: int, name: Bytes) -> bool:
    is_alike = end - start in (len(name), len(name) + _MARK_BYTES)
    for back in range(1, len(name) + 1):
        is_alike = is_alike and texts[end - back] == name[len(name) - back]
    return is_alike


@kernel
def _count_lines(data: Bytes) -> int:
    return _lines_in(data, 0, len(data))


@inline
def _lines_in(data: Bytes, start: int, end: int) -> int:
    """Count as Python does, for which a lone carriage return ends one too. One ends at `end`."""
    lines = min(end - start, 1)
    for at in range(start, end - 1):
        lines += (data[at] == _LF) | ((data[at] == _CR) & (data[at + 1] != _LF))
    return lines
