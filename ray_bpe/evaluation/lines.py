"""The distinct lines that each token occurs in. Few of them mark junk, however often they repeat.

A token belongs to the line in which it begins, and a line is known by a hash of its bytes, less any
CR. Each token keeps up to `most` hashes, and with so many it is *common*. So the count is exact
below that, and those of two texts add up by their union.

A cut may fall within a line. The two parts wait as an `OpenLine` each, and are counted once they
are joined. The hash reads bytes as the digits of a number, so it follows from those of the parts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.tokenizer.packed import packed

_BASE = 0x9E3779B97F4A7C15
_LF, _CR = 10, 13
_NONE = -1
# A context is a token and so many on each side. The outermost only show that the line goes on.
_REACH = 17
_WIDTH = 2 * _REACH + 1
_LONG_LINE = 4096  # in ids


class Spellings(NamedTuple):
    """By id, what a token does to the hash of its line."""

    values: MutInt64s  # the hash of its bytes before any line end
    shifts: MutInt64s  # `_BASE` to the power of their number
    breaks: MutInt64s  # whether it holds a line end
    rests: MutInt64s  # the hash of its bytes after the last line end

    @staticmethod
    def of(tokens: Sequence[bytes]) -> "Spellings":
        spellings = Spellings(*np.zeros((4, len(tokens)), np.int64))
        _hash_tokens(*packed(tokens), spellings)
        return spellings


class OpenLine(NamedTuple):
    value: int = 0
    shift: int = 1  # as in `Spellings`
    ids: Int32s = np.empty(0, np.int32)

    def then(self, later: "OpenLine") -> "OpenLine":
        """A line may be of any length, so only its ends and each id's first context are kept."""
        ids = np.concatenate((self.ids, later.ids))
        if len(ids) > _LONG_LINE:
            firsts = np.full(ids.max() + 1, len(ids) - 1)
            np.minimum.at(firsts, ids, np.arange(len(ids)))
            is_kept, centres = np.zeros(len(ids), np.bool_), np.union1d(firsts, len(ids) - 1)
            for step in range(-_REACH, _REACH + 1):
                is_kept[(centres + step).clip(0, len(ids) - 1)] = True
            ids = ids[is_kept]
        value, shift = self.value * later.shift + later.value, self.shift * later.shift
        return OpenLine(_wrapped(value), _wrapped(shift), ids)


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class Lines(NamedTuple):
    """What a `LineCounter` has found. Its size follows the text, and not the vocabulary."""

    most: int
    common: Int32s
    rare: Int32s  # the other ids that occur, ascending
    counts: Int32s  # for each rare id
    hashes: Int64s  # those of each rare id in turn
    contexts: Int32s  # a row for each rare id: where it first occurs, filled up with _NONE
    first: OpenLine  # what comes before any line ends; it is not counted
    last: OpenLine | None  # nor is what follows the last line end, if there is one

    def example(self, id: int, tokens: Sequence[bytes]) -> tuple[int, str]:
        """Return a rare token's number of lines, and its context in the first."""
        row = self.rare.searchsorted(id)
        before, *ids, after = self.contexts[row].tolist()
        text = b"".join(tokens[i] for i in ids if i != _NONE).decode(errors="ignore").rstrip("\r\n")
        return self.counts.item(row), "…" * (before != _NONE) + text + "…" * (after != _NONE)

    def by_id(self) -> dict[int, set[int]]:
        """Return the hashes of each rare id."""
        groups = np.split(self.hashes, self.counts.cumsum())
        return {i: {*group.tolist()} for i, group in zip(self.rare.tolist(), groups, strict=False)}


class _Table(NamedTuple):
    """Rows are taken in turn, so that memory is touched only for the tokens that occur."""

    counts: MutInt32s  # by id
    rows: MutInt32s  # by id, if it is rare
    hashes: MutInt64s  # `most` to a row
    contexts: MutInt32s  # _WIDTH to a row


class LineCounter:
    """It takes texts, or what other counters have found, in the corpus's order."""

    def __init__(self, vocab_size: int, most: int) -> None:
        self._hashes = np.empty((vocab_size, most), np.int64)
        self._contexts = np.empty((vocab_size, _WIDTH), np.int32)
        counts, rows = np.zeros((2, vocab_size), np.int32)
        self._table = _Table(counts, rows, self._hashes.ravel(), self._contexts.ravel())
        self._most, self._used, self._open = most, 0, OpenLine()
        self._first: OpenLine | None = None

    def add_text(self, spellings: Spellings, ids: Int32s, offsets: Int64s, continues: bool) -> None:
        """`offsets` are those of one or more documents."""
        if not continues:
            self.end_line()
        ends, values = np.empty((2, len(ids) + len(offsets)), np.int64)
        last = _find_lines(spellings, ids, offsets, ends, values) - 1
        shift = spellings.shifts[ids[: ends[0]]].prod().item()
        self._open = self._open.then(OpenLine(values.item(0), shift, ids[: ends[0]]))
        if last:
            self.end_line()
            self._count(ids, ends[:last], values[1:last])
            self._open = OpenLine().then(
                OpenLine(values.item(last), 1, ids[ends[last - 1] : ends[last]])
            )

    def add(self, later: Lines) -> None:
        self._open = self._open.then(later.first)
        if later.last is None:
            return
        self.end_line()
        is_new = self._table.counts[later.rare] == 0
        ids = later.rare.repeat(later.counts)
        self._count(ids, np.arange(len(ids) + 1), later.hashes)
        self._contexts[self._table.rows[later.rare[is_new]]] = later.contexts[is_new]
        self._table.counts[later.common] = self._most
        self._open = later.last

    def end_line(self) -> None:
        """The first line may have begun in an earlier text, so it is only set aside."""
        line, self._open = self._open, OpenLine()
        if self._first is None:
            self._first = line
        else:
            self._count(line.ids, np.array([0, len(line.ids)]), np.array([line.value]))

    def lines(self) -> Lines:
        most, counts = self._most, self._table.counts
        common = np.flatnonzero(counts == most).astype(np.int32)
        rare = np.flatnonzero((counts > 0) & (counts < most)).astype(np.int32)
        rows = self._table.rows[rare]
        hashes = self._hashes[rows][np.arange(most) < counts[rare, None]]
        ends = (self._open, None) if self._first is None else (self._first, self._open)
        return Lines(most, common, rare, counts[rare], hashes, self._contexts[rows], *ends)

    def _count(self, ids: Int32s, bounds: Int64s, values: Int64s) -> None:
        self._used = _count_lines(self._table, self._most, self._used, ids, bounds, values)


@kernel
def _hash_tokens(data: Bytes, offsets: Int64s, spellings: Spellings) -> None:
    for id in range(len(offsets) - 1):
        value, shift = unsigned(0), unsigned(1)
        spellings.shifts[id] = 1
        for byte in data[offsets[id] : offsets[id + 1]]:
            if byte == _LF:
                spellings.breaks[id], value = 1, unsigned(0)
            elif byte != _CR:
                value, shift = value * unsigned(_BASE) + unsigned(byte + 1), shift * unsigned(_BASE)
            if not spellings.breaks[id]:
                spellings.values[id], spellings.shifts[id] = signed(value), signed(shift)
        spellings.rests[id] = signed(value)


@kernel
def _find_lines(
    spellings: Spellings, ids: Int32s, offsets: Int64s, ends: MutInt64s, values: MutInt64s
) -> int:
    """Write where each line ends, and its hash. Return their number."""
    count = 0
    for document in range(len(offsets) - 1):
        value = unsigned(0)
        for position in range(offsets[document], offsets[document + 1]):
            id = unsigned(ids[unsigned(position)])
            value = value * unsigned(spellings.shifts[id]) + unsigned(spellings.values[id])
            if spellings.breaks[id]:
                ends[count], values[count] = position + 1, signed(value)
                count, value = count + 1, unsigned(spellings.rests[id])
        ends[count], values[count] = offsets[document + 1], signed(value)
        count += 1
    return count


@kernel
def _count_lines(
    table: _Table, most: int, used: int, ids: Int32s, bounds: Int64s, values: Int64s
) -> int:
    """Return how many rows are now in use."""
    for line in range(len(values)):
        own = ids[bounds[line] : bounds[line + 1]]
        for position in range(len(own)):
            id = unsigned(own[position])
            if table.counts[id] == most:
                continue
            if table.counts[id] == 0:
                table.rows[id], used = used, used + 1
                _copy_context(own, position, table.contexts[table.rows[id] * _WIDTH :])
            hashes = table.hashes[table.rows[id] * most :]
            table.counts[id] = _include(hashes, table.counts[id], values[line])
    return used


@inline
def _copy_context(line: Int32s, position: int, context: MutInt32s) -> None:
    for i in range(_WIDTH):
        at = position - _REACH + i
        context[i] = line[at] if 0 <= at < len(line) else _NONE


@inline
def _include(hashes: MutInt64s, count: int, value: int) -> int:
    """Return the new count."""
    for i in range(count):
        if hashes[i] == value:
            return count
    hashes[count] = value
    return count + 1
