"""Compiles steps into stages, and holds the one kernel that runs their tables.

Neighbouring steps share one table, where they fit.

The kernel sweeps over all pieces at once, and no branch in its passes depends on the text. Each
byte gets a code, the backward pass turns codes into prospects, and the forward pass turns those
into ones and zeros. A table's entry holds the start of the next state's row above its output.
"""

import contextlib
import functools
import pickle
import zlib
from typing import Annotated, Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from ray_bpe.jit import Bytes, Int64s, MutBytes, MutInt64s, inline, kernel
from ray_bpe.jit.cache import cached_bytes
from ray_bpe.jit.loader import Array
from ray_bpe.kernels.bits import ONE, STRIDE, signed, trailing_zeros, unsigned
from ray_bpe.kernels.intrinsics import load_uint16, range_mask, same_bytes
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import code_point_at
from ray_bpe.pretokenize.classes import CODE_POINTS
from ray_bpe.pretokenize.compiler.choices import machine_of
from ray_bpe.pretokenize.compiler.machine import Machine, Pass, distinct_rows, fold
from ray_bpe.pretokenize.compiler.parser import UnsupportedError
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.stages import SlowStep, append_starts, room_for_offsets
from ray_bpe.pretokenize.syntax import compile_pattern

# The codes: a byte that starts no character, the first byte of a special token, and then two for
# each class. The second of those is for a piece's first character.
_INSIDE, _SPECIAL, _FIRST_CLASS = range(3)
_BYTE_VALUES = 256
_OUTPUT_BITS = 16  # of an entry, so that storing it as a prospect needs no mask
_MOST_COLUMNS, _MOST_ENTRIES = 1 << 11, 1 << 20
_Prospects = Annotated[NDArray[np.uint16], Array(np.uint16, is_written=True)]
# A lookup must wait for the one before it, so several stretches of text advance in turn.
_LANES, _LANE_BYTES = 8, 1000
_Four = tuple[int, int, int, int]


class _Tables(NamedTuple):
    character_codes: Bytes  # by code point
    byte_codes: Bytes  # _INSIDE beyond ASCII. By byte or, for repeats, by it and the one before
    backward: Int64s
    forward: Int64s


class CompiledSteps(NamedTuple):
    tables: _Tables
    cuts: NDArray[np.bool_]  # see `Machine.cuts`

    def scan(self, strings: Strings, kinds: Int64s, space: MutInt64s) -> Strings:
        size = strings.total_bytes + STRIDE
        scratch = np.empty(size, np.uint8), np.empty(size, np.uint16)
        offsets = room_for_offsets(strings, space)
        count = _scan(strings.joined(), strings.offsets, kinds, self.tables, *scratch, offsets)
        return Strings(strings.data, offsets[:count])

    def cuts_between(self, codes: Int64s) -> NDArray[np.bool_]:
        """Say for each code point but the last whether text may be cut after it."""
        by_code_point = self.tables.character_codes
        repeated = len(by_code_point) - CODE_POINTS

        def classes_of(points: Int64s) -> Bytes:
            return (by_code_point[points] - _FIRST_CLASS) // 2

        # What precedes a character may be out of sight, so it is taken both ways.
        first, after = codes[:-1], classes_of(codes[1:] + repeated * (codes[1:] == codes[:-1]))
        return self.cuts[classes_of(first), after] & self.cuts[classes_of(first + repeated), after]


Stage = CompiledSteps | SlowStep


@functools.lru_cache(maxsize=16)
def stages_of(steps: tuple[str, ...]) -> list[Stage]:
    """Building takes longer than training on a small corpus, so it is kept beside the kernels."""
    for step in steps:
        compile_pattern(step)
    name = f"steps-{regex.__version__}-{np.__version__}"
    stored = cached_bytes(name, lambda: zlib.compress(pickle.dumps(build_stages(steps)), 1))
    stages: list[Stage] = pickle.loads(zlib.decompress(stored))
    return stages


def build_stages(steps: tuple[str, ...]) -> list[Stage]:
    stages: list[Stage] = []
    last: Machine | None = None
    for step in steps:
        try:
            machine = machine_of(step)
            stages.append(_pack(machine))
        except UnsupportedError as reason:
            stages.append(SlowStep(step, str(reason)))
            last = None
            continue
        if last is not None:
            with contextlib.suppress(UnsupportedError):
                both = fold(last, machine)
                stages[-2:], machine = [_pack(both)], both
        last = machine
    return stages


def _pack(machine: Machine) -> CompiledSteps:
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
    (_, classes), (states, prospects) = backward.next.shape, forward.next.shape
    columns = prospects + _FIRST_CLASS
    if (
        classes + _FIRST_CLASS > _BYTE_VALUES
        or columns >= _MOST_COLUMNS
        or states * columns >= _MOST_ENTRIES
    ):
        raise UnsupportedError("too many states")
    codes = (machine.classes.by_code_point() * 2 + _FIRST_CLASS).astype(np.uint8)
    of_bytes = np.pad(codes.reshape(-1, CODE_POINTS)[:, :0x80], [(0, 0), (0, 0x80)])
    if len(of_bytes) > 1:
        of_bytes = np.where(np.eye(_BYTE_VALUES), of_bytes[1, :, None], of_bytes[0, :, None])
    tables = _Tables(codes, of_bytes.ravel(), _entries(backward), _entries(forward))
    return CompiledSteps(tables, machine.cuts())


def _interleaved(even: Int64s, odd: Int64s) -> Int64s:
    return np.dstack([even, odd]).reshape(len(even), -1)


def _entries(tables: Pass) -> Int64s:
    """`_INSIDE` and `_SPECIAL` write themselves: as prospects, and then as 0 and 1."""
    states = np.arange(len(tables.next))
    after = np.column_stack([states, states * 0, tables.next])
    output = np.column_stack([states * 0 + _INSIDE, states * 0 + _SPECIAL, tables.output])
    return np.asarray(after * after.shape[1] << _OUTPUT_BITS | output, np.int64).ravel()


@inline
def _code_characters(text: Bytes, tables: _Tables, codes: MutBytes) -> None:
    if len(tables.byte_codes) == _BYTE_VALUES:
        for at in range(len(text)):
            codes[unsigned(at)] = tables.byte_codes[text[unsigned(at)]]
    else:
        for at in range(min(len(text), 1)):
            codes[at] = tables.byte_codes[signed(text[at]) * _BYTE_VALUES + 0xFF]
        for at in range(1, len(text)):
            codes[unsigned(at)] = tables.byte_codes[load_uint16(text, at - 1)]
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
def _code_wide(text: Bytes, at: int, tables: _Tables, codes: MutBytes) -> None:
    code_point, end = code_point_at(text, at)
    before = 2 * at - end  # where the character would start, if it were there before too
    if len(tables.byte_codes) > _BYTE_VALUES and before >= 0 and text[at - 1] == text[end - 1]:
        code_point += CODE_POINTS * same_bytes(text, before, text, at, end - at)
    codes[unsigned(at)] = tables.character_codes[unsigned(code_point)]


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
    table: Int64s
    source: NDArray[Any]
    target: NDArray[Any]
    way: int  # 1 or -1


@inline
def _look_up(sweep: _Sweep, entry: int, at: int) -> int:
    row = entry >> _OUTPUT_BITS
    return int(signed(sweep.table[unsigned(row + signed(sweep.source[unsigned(at)]))]))


@inline
def _move(sweep: _Sweep, entry: int, at: int) -> int:
    entry = _look_up(sweep, entry, at)
    sweep.target[unsigned(at)] = entry & (1 << _OUTPUT_BITS) - 1
    return entry


@inline
def _move_four(sweep: _Sweep, entries: _Four, at: int) -> _Four:
    """A tuple stays in registers. An array would not, since the target might overlap it."""
    gap = sweep.way * _LANE_BYTES
    return (
        _move(sweep, entries[0], at),
        _move(sweep, entries[1], at + gap),
        _move(sweep, entries[2], at + 2 * gap),
        _move(sweep, entries[3], at + 3 * gap),
    )


@inline
def _redo(sweep: _Sweep, entry: int, guessed_end: int, at: int) -> int:
    """Do a lane again from its true `entry`, until that meets the guess. Return its last entry."""
    guess = 0
    for _ in range(_LANE_BYTES):
        if entry >> _OUTPUT_BITS == guess >> _OUTPUT_BITS:
            return guessed_end
        guess, entry = _look_up(sweep, guess, at), _move(sweep, entry, at)
        at += sweep.way
    return entry


@inline
def _run(sweep: _Sweep, at: int, size: int) -> None:
    """Make one pass over `size` bytes, of which the first is at `at`.

    Each lane guesses that it starts in state 0. Real patterns forget a wrong guess within a few
    characters. One that never does costs a second pass.
    """
    entry, gap = 0, sweep.way * _LANE_BYTES
    for _ in range(size // (_LANES * _LANE_BYTES)):
        near = far = (0, 0, 0, 0)
        for i in range(_LANE_BYTES):
            near = _move_four(sweep, near, at + i * sweep.way)
            far = _move_four(sweep, far, at + i * sweep.way + 4 * gap)
        for guessed_end in near + far:
            entry = _redo(sweep, entry, guessed_end, at)
            at += gap
    for i in range(size % (_LANES * _LANE_BYTES)):
        entry = _move(sweep, entry, at + i * sweep.way)


@kernel
def _scan(
    text: Bytes,
    bounds: Int64s,
    kinds: Int64s,
    tables: _Tables,
    codes: MutBytes,
    prospects: _Prospects,
    offsets: MutInt64s,
) -> int:
    size = len(text)
    _code_characters(text, tables, codes)
    _code_pieces(bounds, kinds, codes)
    _run(_Sweep(tables.backward, codes, prospects, -1), size - 1, size)
    is_start = codes
    _run(_Sweep(tables.forward, prospects, is_start, 1), 0, size)
    for past in range(STRIDE):
        is_start[size + past] = past == 0
    count = 0
    for stride in range(0, size + 1, STRIDE):
        starts = range_mask(is_start, stride, 1, 1)
        count = append_starts(offsets, count, bounds[0] + stride, starts)
    return count
