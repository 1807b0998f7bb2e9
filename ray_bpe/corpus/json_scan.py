"""The kernel that parses a block of JSON Lines, and unescapes the text as it goes.

It follows a tree that describes a source's usual record. With the text field `turns[].say` and a
filter on `meta.lang`, that is:

    an object ─┬─ "turns", a list ── each element, an object ── "say", text
               └─ "meta", an object ── "lang", tested

The kernel checks all of a line's syntax, but not its UTF-8. It admits only records whose meaning is
beyond doubt: each key on the way to text is there, no wanted key is there twice, and no key spells
a nested path. It refuses all other lines, and `records.py` says whether they are errors.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.corpus.blocks import PADDING, Block
from ray_bpe.corpus.json_tokens import (
    QUOTE,
    REFUSED,
    is_null,
    read_scalar,
    read_string,
    skip_spaces,
)
from ray_bpe.jit import Bytes, MutBytes, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import STRIDE, trailing_zeros, unsigned
from ray_bpe.kernels.intrinsics import range_mask, same_bytes
from ray_bpe.kernels.strings import Strings, with_room
from ray_bpe.settings.filters import EACH

# The kinds of value, as bits. A scalar is a number, true or false.
STRING, NULL, SCALAR, OBJECT, LIST = (1 << bit for bit in range(5))
_ANY_KIND = STRING | NULL | SCALAR | OBJECT | LIST
UNWANTED, ROOT = 0, 1  # two nodes. The first stands for every value that no path leads to.
_MOST_NODES = 63  # so that a set of them is an int64
_KEY = r"[^.\[\]\ud800-\udfff]+"
_PLAIN_PATH = re.compile(rf"{_KEY}(\[\]|\.{_KEY})*")
_STEP = re.compile(rf"\[\]|\.?{_KEY}")

_LF, _CR, _COMMA, _COLON, _OPEN_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"\n\r,:[{}"
_TO_CLOSER = 2  # from either opening bracket, in ASCII
_DEEPEST = 64
_FULL = -2

# A line that is not blank. `number` counts from 0 in the block, and `end` is past the line end.
_LINE = np.dtype([(name, np.int64) for name in ("number", "start", "end", "is_refused")])
# A value of a wanted field. `line` is an index into the lines, and `start` and `end` are its JSON.
_VALUE = np.dtype([(name, np.int64) for name in ("line", "node", "start", "end")])
_ROW = 4  # int64s, in both


class Shape(NamedTuple):
    """Its arrays are indexed by node. In a set of nodes, bit i stands for node i."""

    keys: Bytes  # end to end
    key_offsets: MutInt64s
    kinds: MutInt64s  # those that its value may have
    children: MutInt64s  # a set
    on_way_to_text: int  # the set of keys that must be there if their parent is
    texts: int  # the set of the text fields
    fields: int  # the set of the text fields and the tested fields


NO_RECORD = Shape(*Strings.of([b"", b""]), np.zeros(2, np.int64), np.zeros(2, np.int64), 0, 0, 0)


class Paths:
    """Builds the `shape` for some fields, and knows the node of each."""

    def __init__(self, text_fields: Sequence[str], tested_fields: Sequence[str]) -> None:
        self._keys, self._kinds, self._children = [b"", b""], [_ANY_KIND, OBJECT], [0, 0]
        self._nodes: dict[tuple[int, bytes], int] = {}  # by parent and key
        self._required = 0
        self.node_of = {field: self._add(field, is_text=True) for field in text_fields}
        texts = sum({1 << node for node in self.node_of.values()})
        self.node_of |= {field: self._add(field, is_text=False) for field in tested_fields}
        self.shape = NO_RECORD
        if len(self._keys) <= _MOST_NODES and all(map(_PLAIN_PATH.fullmatch, self.node_of)):
            fields = sum(1 << node for node in self.node_of.values())
            tree = *Strings.of(self._keys), np.array(self._kinds), np.array(self._children)
            self.shape = Shape(*tree, self._required, texts, fields)

    def _add(self, field: str, is_text: bool) -> int:
        steps, node = _STEP.findall(field), ROOT
        for depth, step in enumerate(steps):
            self._kinds[node] &= LIST if step == EACH else OBJECT
            if step != EACH:
                for end in range(depth + 2, len(steps) + 1):
                    self._kinds[self._child(node, "".join(steps[depth:end]))] = 0
            node = self._child(node, step)
            self._required |= (is_text and step != EACH) << node
        self._kinds[node] &= STRING | NULL if is_text else STRING | NULL | SCALAR
        return node

    def _child(self, parent: int, step: str) -> int:
        key = step.removeprefix(".").encode()
        node = self._nodes.setdefault((parent, key), len(self._keys))
        if node == len(self._keys):
            self._keys.append(key)
            self._kinds.append(_ANY_KIND)
            self._children.append(0)
            self._children[parent] |= 1 << node
        return node


class Scan(NamedTuple):
    line_count: int  # with the blank ones
    lines: NDArray[Any]  # of _LINE
    values: NDArray[Any]  # of _VALUE, from the lines that are not refused
    texts: Strings  # one for each value. It is empty unless that is a string in a text field.


class _Output(NamedTuple):
    lines: MutInt64s
    values: MutInt64s
    text: MutBytes
    offsets: MutInt64s  # of each value's text
    open_values: MutInt64s  # scratch: by depth, a node times 256 plus the bracket that closes it


class Scanner:
    """Buffers are reused, so each scan is valid until the next."""

    def __init__(self) -> None:
        self._text, self._rows = np.empty(0, np.uint8), 1024

    def scan(self, block: Block, shape: Shape) -> Scan:
        data, size = block.padded, len(block.data)
        if size and data[size - 1] != _LF:  # only a file's last block can end so
            data[size] = _LF
            size += 1
        self._text = with_room(self._text, 0, size + PADDING)
        while True:
            lines, values = np.empty(self._rows, _LINE), np.empty(self._rows, _VALUE)
            offsets, scratch = np.empty(self._rows + 1, np.int64), np.empty(_DEEPEST, np.int64)
            output = _Output(
                lines.view(np.int64), values.view(np.int64), self._text, offsets, scratch
            )
            line_count, filled, found = _scan_lines(data, size, shape, output)
            if line_count != _FULL:
                texts = Strings(self._text, offsets[: found + 1])
                return Scan(line_count, lines[:filled], values[:found], texts)
            self._rows *= 4


@kernel
def _scan_lines(data: Bytes, size: int, shape: Shape, output: _Output) -> tuple[int, int, int]:
    """Return the numbers of lines (or _FULL), of those that are not blank, and of values."""
    output.offsets[0] = start = number = filled = found = 0
    while start < size:
        at = skip_spaces(data, start)
        if data[at] != _LF and data[at] != _CR:
            at, now_found = _read_record(data, at, shape, output, filled, found)
            if at == _FULL or filled * _ROW == len(output.lines):
                return _FULL, 0, 0
            is_refused = at == REFUSED or (data[at] != _LF and data[at] != _CR)
            if is_refused:
                at = _line_end(data, start)
            else:
                found = now_found
            end = at + 1 + (data[at] == _CR and data[at + 1] == _LF)
            _put_row(output.lines, filled, number, start, end, int(is_refused))
            filled += 1
        start = at + 1 + (data[at] == _CR and data[at + 1] == _LF)
        number += 1
    return number, filled, found


@inline
def _read_record(
    data: Bytes, at: int, shape: Shape, output: _Output, line: int, found: int
) -> tuple[int, int]:
    """Return what follows the record and its spaces (or REFUSED or _FULL), and the values so far.

    Each turn reads one value, or just its opening bracket, and all up to the next value.
    """
    node, depth, seen = ROOT, 0, 0  # `seen` is the set of the keys that open objects have had
    while True:
        start, kept = at, output.offsets[found]
        kind, at, text_end = _read_value(data, at, output.text, kept)
        if at == REFUSED or not shape.kinds[node] & kind or depth == _DEEPEST:
            return REFUSED, found
        needs_comma = not kind & (OBJECT | LIST)
        if not needs_comma:
            output.open_values[depth] = node << 8 | data[start] + _TO_CLOSER
            depth, seen = depth + 1, seen & ~shape.children[node]
        elif shape.fields >> node & 1:
            if found * _ROW == len(output.values):
                return _FULL, found
            _put_row(output.values, found, line, node, start, at)
            found += 1
            output.offsets[found] = kept = text_end if shape.texts >> node & 1 else kept

        at = skip_spaces(data, at)
        while data[at] == output.open_values[depth - 1] & 0xFF:
            depth -= 1
            if shape.children[output.open_values[depth] >> 8] & shape.on_way_to_text & ~seen:
                return REFUSED, found
            at, needs_comma = skip_spaces(data, at + 1), True
            if depth == 0:
                return at, found
        if needs_comma:
            if data[at] != _COMMA:
                return REFUSED, found
            at = skip_spaces(data, at + 1)

        parent = output.open_values[depth - 1]
        children = shape.children[parent >> 8]
        if parent & 0xFF == _CLOSE_OBJECT:
            at, node = _read_key(data, at, shape, children, output.text, kept)
            if at == REFUSED or (node != UNWANTED and seen >> node & 1):
                return REFUSED, found
            seen |= 1 << node
        else:
            node = trailing_zeros(unsigned(children)) if children else UNWANTED


@inline
def _read_value(data: Bytes, at: int, text: MutBytes, end: int) -> tuple[int, int, int]:
    """Return the value's kind, the end of its first token, and the end of `text` with it."""
    first = data[at]
    if first == QUOTE:
        at, end = read_string(data, at + 1, text, end)
        return STRING, at, end
    if first == _OPEN_OBJECT:
        return OBJECT, at + 1, end
    if first == _OPEN_LIST:
        return LIST, at + 1, end
    if is_null(data, at):
        return NULL, at + 4, end
    return SCALAR, read_scalar(data, at), end


@inline
def _read_key(
    data: Bytes, at: int, shape: Shape, nodes: int, text: MutBytes, spare: int
) -> tuple[int, int]:
    """Return where the key's value starts, and which of `nodes` it is. It uses `text[spare:]`."""
    if data[at] != QUOTE:
        return REFUSED, UNWANTED
    at, end = read_string(data, at + 1, text, spare)
    if at == REFUSED:
        return REFUSED, UNWANTED
    at = skip_spaces(data, at)
    if data[at] != _COLON:
        return REFUSED, UNWANTED
    at = skip_spaces(data, at + 1)
    while nodes:
        node = trailing_zeros(unsigned(nodes))
        start = shape.key_offsets[node]
        length = shape.key_offsets[node + 1] - start
        if length == end - spare and same_bytes(text, spare, shape.keys, start, length):
            return at, node
        nodes &= nodes - 1
    return at, UNWANTED


@inline
def _line_end(data: Bytes, at: int) -> int:
    while True:
        ends = range_mask(data, at, _LF, _LF) | range_mask(data, at, _CR, _CR)
        if ends:
            return int(at + trailing_zeros(ends))
        at += STRIDE


@inline
def _put_row(table: MutInt64s, row: int, first: int, second: int, third: int, fourth: int) -> None:
    at = row * _ROW
    table[at], table[at + 1], table[at + 2], table[at + 3] = first, second, third, fourth
