"""This module packs a machine into tables, and holds the one kernel that runs them.

The kernel sweeps over all pieces at once, and no branch in its passes depends on the text. Each
byte gets a code, the backward pass turns codes into prospects, and the forward pass turns those
into ones and zeros. A table's entry holds the start of the next state's row above an output byte.
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutBytes, MutInt64s, inline, kernel
from ray_bpe.kernels.intrinsics import ONE, STRIDE, range_mask, signed, trailing_zeros, unsigned
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import code_point_at
from ray_bpe.pretokenize.compiler.machine import Machine, Pass, distinct_rows
from ray_bpe.pretokenize.compiler.parser import UnsupportedError
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.scanner import append_starts, room_for_offsets

# The codes: a byte that starts no character, the first byte of a special token, and then two for
# each class. The second of those is for a piece's first character.
_INSIDE, _SPECIAL, _FIRST_CLASS = range(3)
_BYTE_VALUES = 256
# A lookup must wait for the one before it, so several stretches of text advance in turn.
_LANES, _LANE_BYTES = 8, 1000


class Tables(NamedTuple):
    character_codes: Bytes  # by code point
    byte_codes: Bytes  # by byte: _INSIDE for all beyond ASCII
    backward: Int32s
    forward: Int32s

    def classes_of(self, code_points: Int64s) -> Int64s:
        """Return the numbers that the machine's classes had."""
        return (self.character_codes[code_points].astype(np.int64) - _FIRST_CLASS) // 2


def pack(machine: Machine) -> Tables:
    """Add the columns for `_INSIDE`, which keeps the state, and for the ends of pieces."""
    backward, forward = machine.backward, machine.forward
    # A piece's first character has a prospect that sends every state where it would send state 0.
    opening, targets = distinct_rows(forward.next[0][:, None])
    opened = np.broadcast_to(targets.T, (len(forward.next), len(targets)))
    forward = Pass(np.hstack([forward.next, opened]), np.hstack([forward.output, opened * 0 + 1]))
    first_prospects = opening[backward.output] + machine.forward.next.shape[1]
    backward = Pass(
        _interleaved(backward.next, backward.next * 0),
        _interleaved(backward.output, first_prospects) + _FIRST_CLASS,
    )
    if max(backward.next.shape[1], forward.next.shape[1]) + _FIRST_CLASS > _BYTE_VALUES:
        raise UnsupportedError("too many states")
    codes = (machine.classes.by_code_point() * 2 + _FIRST_CLASS).astype(np.uint8)
    return Tables(codes, np.pad(codes[:0x80], (0, 0x80)), _entries(backward), _entries(forward))


def _interleaved(even: Int64s, odd: Int64s) -> Int64s:
    return np.dstack([even, odd]).reshape(len(even), -1)


def _entries(tables: Pass) -> Int32s:
    """`_INSIDE` and `_SPECIAL` write themselves: as prospects, and then as 0 and 1."""
    states = np.arange(len(tables.next))
    after = np.column_stack([states, states * 0, tables.next])
    output = np.column_stack([states * 0 + _INSIDE, states * 0 + _SPECIAL, tables.output])
    return np.asarray(after * after.shape[1] << 8 | output, np.int32).ravel()


def scan(strings: Strings, kinds: Int64s, tables: Tables, space: MutInt64s) -> Strings:
    """Divide the strings of the kind TEXT, which are valid UTF-8. None may be empty."""
    size = strings.total_bytes
    codes, prospects = np.empty((2, size + STRIDE), np.uint8)
    scratch = codes, prospects, np.empty(_LANES, np.int64)
    offsets = room_for_offsets(strings, space)
    count = _scan(strings.joined(), strings.offsets, kinds, *tables, *scratch, offsets)
    return Strings(strings.data, offsets[:count])


@inline
def _code_characters(text: Bytes, tables: Tables, codes: MutBytes) -> None:
    for at in range(len(text)):
        codes[unsigned(at)] = tables.byte_codes[text[unsigned(at)]]
    strides_end = len(text) - len(text) % STRIDE
    for stride in range(0, strides_end, STRIDE):
        leads = range_mask(text, stride, 0xC0, 0xFF)
        while leads:
            _code_wide(text, stride + trailing_zeros(leads), tables, codes)
            leads &= leads - ONE
    for at in range(strides_end, len(text)):
        if text[at] >= 0xC0:
            _code_wide(text, at, tables, codes)


@inline
def _code_wide(text: Bytes, at: int, tables: Tables, codes: MutBytes) -> None:
    codes[unsigned(at)] = tables.character_codes[unsigned(code_point_at(text, at)[0])]


@inline
def _code_pieces(bounds: Int64s, kinds: Int64s, codes: MutBytes) -> None:
    for i in range(len(kinds)):
        start = bounds[i] - bounds[0]
        if kinds[i] == TEXT:
            codes[start] += 1
        else:
            codes[start] = _SPECIAL
            for at in range(start + 1, bounds[i + 1] - bounds[0]):
                codes[at] = _INSIDE


class _Sweep(NamedTuple):
    table: Int32s
    source: Bytes
    target: MutBytes
    way: int  # 1 or -1


@inline
def _look_up(sweep: _Sweep, entry: int, at: int) -> int:
    found: int = signed(sweep.table[unsigned((entry >> 8) + signed(sweep.source[unsigned(at)]))])
    return found


@inline
def _move(sweep: _Sweep, entry: int, at: int) -> int:
    entry = _look_up(sweep, entry, at)
    sweep.target[unsigned(at)] = entry & 0xFF
    return entry


@inline
def _mend(sweep: _Sweep, entry: int, guessed_end: int, at: int) -> int:
    """Do a lane again from its true `entry`, until that meets the guess. Return its last entry."""
    guess = 0
    for _ in range(_LANE_BYTES):
        if entry >> 8 == guess >> 8:
            return guessed_end
        guess, entry = _look_up(sweep, guess, at), _move(sweep, entry, at)
        at += sweep.way
    return entry


@inline
def _run(sweep: _Sweep, at: int, size: int, lanes: MutInt64s) -> None:
    """Make one pass over `size` bytes, of which the first is at `at`.

    Each lane guesses that it starts in state 0. Real patterns forget a wrong guess within a few
    characters. One that never does costs a second pass.
    """
    entry, gap = 0, sweep.way * _LANE_BYTES
    for _ in range(size // (_LANES * _LANE_BYTES)):
        for lane in range(_LANES):
            lanes[lane] = 0
        for i in range(_LANE_BYTES):
            for lane in range(_LANES):
                lanes[lane] = _move(sweep, lanes[lane], at + lane * gap + i * sweep.way)
        for lane in range(_LANES):
            entry = _mend(sweep, entry, lanes[lane], at)
            at += gap
    for i in range(size % (_LANES * _LANE_BYTES)):
        entry = _move(sweep, entry, at + i * sweep.way)


@kernel
def _scan(
    text: Bytes,
    bounds: Int64s,
    kinds: Int64s,
    character_codes: Bytes,
    byte_codes: Bytes,
    backward: Int32s,
    forward: Int32s,
    codes: MutBytes,
    prospects: MutBytes,
    lanes: MutInt64s,
    offsets: MutInt64s,
) -> int:
    size, tables = len(text), Tables(character_codes, byte_codes, backward, forward)
    _code_characters(text, tables, codes)
    _code_pieces(bounds, kinds, codes)
    _run(_Sweep(backward, codes, prospects, -1), size - 1, size, lanes)
    is_start = codes
    _run(_Sweep(forward, prospects, is_start, 1), 0, size, lanes)
    for past in range(STRIDE):
        is_start[size + past] = past == 0
    count = 0
    for stride in range(0, size + 1, STRIDE):
        starts = range_mask(is_start, stride, 1, 1)
        count = append_starts(offsets, count, bounds[0] + stride, starts)
    return count
