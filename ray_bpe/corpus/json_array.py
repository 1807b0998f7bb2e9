"""JSON that is an array of records, or objects that span lines.

A kernel overwrites the brackets, commas and line ends between the records, in place, so that the
reader of JSON Lines gets one a line and every offset stands. It checks no syntax: that reader does.
ijson would stream an array too, but it refuses NaN and silently garbles a lone surrogate.
"""

from collections.abc import Iterator

import numpy as np

from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.jsonl import read_jsonl
from ray_bpe.corpus.totals import Batch
from ray_bpe.jit import MutBytes, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import STRIDE, trailing_zeros
from ray_bpe.kernels.intrinsics import range_mask

_QUOTE, _BACKSLASH, _COMMA, _SPACE, _LF, _CR = b'"\\, \n\r'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
# The state between runs of bytes: the brackets that are open in the record, whether the outer array
# is, whether a string is, whether the line has a record, and the bytes to pass after a backslash.
_DEPTH, _IN_ARRAY, _IN_STRING, _HAS_RECORD, _ESCAPED = range(5)


def read_json(context: SegmentContext) -> Iterator[Batch]:
    state, damaged = np.zeros(5, np.int64), context.totals.damaged_files
    yield from read_jsonl(context, lambda data: _put_on_lines(data, state))
    if state[_IN_ARRAY] and context.totals.damaged_files == damaged:
        context.tolerate_damage(EOFError("its array is never closed"), "truncated or damaged")
        context.totals.damaged_files += 1


@kernel
def _put_on_lines(data: MutBytes, state: MutInt64s) -> None:
    at = state[_ESCAPED]
    while at < len(data):
        if state[_IN_STRING]:
            at = _next_stop(data, at)
            if at < len(data):
                state[_IN_STRING] = data[at] == _BACKSLASH
                at += 1 + state[_IN_STRING]
        else:
            data[at] = _rewritten(data[at], state)
            at += 1
    state[_ESCAPED] = at - len(data)


@inline
def _next_stop(data: MutBytes, at: int) -> int:
    """Return where the next quote or backslash is, or else the end."""
    while at + STRIDE <= len(data):
        stops = range_mask(data, at, _QUOTE, _QUOTE) | range_mask(data, at, _BACKSLASH, _BACKSLASH)
        if stops:
            return int(at + trailing_zeros(stops))
        at += STRIDE
    while at < len(data) and data[at] != _QUOTE and data[at] != _BACKSLASH:
        at += 1
    return at


@inline
def _rewritten(byte: int, state: MutInt64s) -> int:
    """Follow one byte outside strings, and return what is to stand in its place."""
    is_line_end = byte in (_LF, _CR)
    if state[_DEPTH] == 0:
        if byte == (_CLOSE_LIST if state[_IN_ARRAY] else _OPEN_LIST):
            state[_IN_ARRAY] ^= 1
            return _SPACE
        if state[_HAS_RECORD] and (byte == _COMMA if state[_IN_ARRAY] else is_line_end):
            state[_HAS_RECORD] = 0
            return _LF
    if byte in (_OPEN_LIST, _OPEN_OBJECT):
        state[_DEPTH] += 1
    elif byte in (_CLOSE_LIST, _CLOSE_OBJECT) and state[_DEPTH]:
        state[_DEPTH] -= 1
    state[_IN_STRING] = byte == _QUOTE
    state[_HAS_RECORD] |= byte > _SPACE
    return _SPACE if is_line_end else byte
