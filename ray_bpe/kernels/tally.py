"""This module is a hash table that counts byte strings, such as pretokens and fragments.

Counting is bound by cache misses. So a key of up to 15 bytes sits in its 32-byte slot beside its
count, and the slots of a batch of keys are prefetched before any is read.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ray_bpe.kernels.intrinsics import (
    copy_bytes,
    leading_zeros,
    load_int64,
    prefetch,
    same_bytes,
    signed,
    unsigned,
)
from ray_bpe.kernels.jit import (
    Bytes,
    Int32s,
    Int64s,
    MutBytes,
    MutInt32s,
    MutInt64s,
    inline,
    kernel,
)
from ray_bpe.kernels.strings import Counts, Strings, with_room

# The four int64s of a slot. A short key is its bytes, with its length + 1 in the top byte of HIGH.
# A long key is a hash of its bytes and its negated length. HIGH is 0 in an empty slot.
_LOW, _HIGH, _COUNT, _ENTRY = range(4)
_SLOT_INT64S = 4
_LONGEST_SHORT_KEY = 15
_LOW_MASKS = np.array([(1 << 8 * min(n, 8)) - 1 for n in range(16)], np.uint64).view(np.int64)
_HIGH_MASKS = np.array([(1 << 8 * max(n - 8, 0)) - 1 for n in range(16)], np.int64)
_MIX_LOW, _MIX_HIGH = -0x61C8864680B583EB, 0x2545F4914F6CDD1D

_BATCH = 64
_MAX_LOAD = 0.75
_NEARLY_FULL = 0.8  # of that load
ONE_EACH = np.empty(0, np.int64)
_NO_ENTRIES = np.empty(0, np.int32)


class _Table(NamedTuple):
    slots: MutInt64s  # a power of two of slots, probed linearly
    arena: MutBytes  # the distinct keys, in order of first appearance
    offsets: MutInt64s  # entry i is arena[offsets[i]:offsets[i + 1]]; its length caps the load
    size: MutInt64s  # one item: the number of entries
    queue: MutInt64s  # scratch: LOW, HIGH and the home slot of each waiting key


class Tally:
    """Distinct strings and their counts. Entries are numbered in order of first appearance.

    The `ignored` strings take the first entries, and are left out of `counts`. An owner that gives
    a `limit` in bytes must itself stop adding once the table `is_full`.
    """

    def __init__(self, ignored: Iterable[bytes] = (), limit: int = 1 << 62) -> None:
        self._limit = limit
        self._table = _Table(
            slots=_empty_slots(1),
            arena=np.empty(0, np.uint8),
            offsets=np.zeros(1, np.int64),
            size=np.zeros(1, np.int64),
            queue=np.empty(3 * _BATCH, np.int64),
        )
        self.add(Strings.of(ignored))
        self._ignored = len(self)

    def __len__(self) -> int:
        return int(self._table.size[0])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._table)

    @property
    def is_full(self) -> bool:
        """Whether it has passed its limit, or is about to grow and would then."""
        slots, _, offsets, _, _ = self._table
        size = slots.nbytes + offsets.nbytes + int(offsets[len(self)])
        will_grow = len(self) > _NEARLY_FULL * len(offsets)
        return len(self) > self._ignored and size + will_grow * slots.nbytes > self._limit

    def reserve(self, strings: int, total_bytes: int) -> None:
        """Make room for so many more at once, which spares growing by steps."""
        self._make_room(total_bytes, len(self) + strings)

    def add(self, strings: Strings, weights: Int64s = ONE_EACH) -> None:
        self.add_ranges(strings.data, strings.offsets[:-1], strings.offsets[1:], weights)

    def add_ranges(
        self, data: Bytes, starts: Int64s, ends: Int64s, weights: Int64s = ONE_EACH
    ) -> None:
        self._add(data, starts, ends, weights, _NO_ENTRIES)

    def enter(
        self, data: Bytes, starts: Int64s, ends: Int64s, weights: Int64s = ONE_EACH
    ) -> Int32s:
        """Add each `data[start:end]`, and return its entry."""
        entries = np.empty(len(starts), np.int32)
        self._add(data, starts, ends, weights, entries)
        return entries

    def strings(self) -> Strings:
        """A view that later additions leave intact."""
        offsets = self._table.offsets[: len(self) + 1]
        return Strings(self._table.arena[: offsets[-1]], offsets)

    def counts(self) -> Counts:
        counts = np.empty(len(self), np.int64)
        _gather_counts(self._table.slots, counts)
        return Counts(self.strings(), counts).between(self._ignored, len(self))

    def _add(
        self, data: Bytes, starts: Int64s, ends: Int64s, weights: Int64s, entries: Int32s
    ) -> None:
        done = 0
        while (done := _add(self._table, data, starts, ends, weights, entries, done)) < len(starts):
            self._make_room(int(ends[done] - starts[done]))

    def _make_room(self, key_bytes: int, entries: int = 0) -> None:
        slots, arena, offsets, size, queue = self._table
        used = int(offsets[len(self)])
        if max(len(self), entries) + 1 >= len(offsets):
            count = len(slots) // _SLOT_INT64S
            may_leap = count < 1 << 22 and 6 * slots.nbytes <= self._limit
            count = max(1024, count * (4 if may_leap else 2))
            count = max(count, 1 << int(entries / _MAX_LOAD).bit_length())
            slots = _empty_slots(count)
            _rehash(self._table.slots, slots)
            offsets = np.empty(int(count * _MAX_LOAD), np.int64)
            offsets[: len(self) + 1] = self._table.offsets[: len(self) + 1]
            key_bytes = max(
                key_bytes, 4 * used * may_leap
            )  # pages cost nothing until they are used
        arena = with_room(arena, used, used + key_bytes + 4096)
        self._table = _Table(slots, arena, offsets, size, queue)


def _empty_slots(count: int) -> MutInt64s:
    """Aligned, so that no slot straddles two cache lines."""
    int64s = np.zeros((count + 1) * _SLOT_INT64S, np.int64)
    skip = -int64s.ctypes.data % 32 // 8
    return int64s[skip : skip + count * _SLOT_INT64S]


@inline
def _long_key(data: Bytes, start: int, end: int) -> tuple[int, int]:
    mixed = load_int64(data, end - 8)
    position = start
    while position < end - 8:
        mixed *= _MIX_LOW
        mixed = (mixed ^ mixed >> 32) + load_int64(data, position)
        position += 8
    return mixed, start - end


@inline
def _key(data: Bytes, start: int, end: int) -> tuple[int, int]:
    length = end - start
    if length > _LONGEST_SHORT_KEY:
        return _long_key(data, start, end)
    if start + 16 <= len(data):
        low = load_int64(data, start) & _LOW_MASKS[unsigned(length)]
        high = load_int64(data, start + 8) & _HIGH_MASKS[unsigned(length)]
    else:
        low = high = 0
        while end > start:
            end -= 1
            high = high << 8 | low >> 56 & 0xFF
            low = low << 8 | signed(data[end])
    return low, high | (length + 1) << 56


@inline
def _home(slots: Int64s, low: int, high: int) -> int:
    mixed = unsigned(low * _MIX_LOW + high * _MIX_HIGH)
    slot: int = signed(mixed >> 1 >> leading_zeros(len(slots))) & -_SLOT_INT64S
    return slot


@inline
def _next(slots: Int64s, slot: int) -> int:
    return (slot + _SLOT_INT64S) & (len(slots) - 1)


@inline
def _spells(table: _Table, slot: int, data: Bytes, start: int, length: int) -> bool:
    stored = table.offsets[unsigned(table.slots[unsigned(slot + _ENTRY)])]
    return same_bytes(table.arena, stored, data, start, length)


@inline
def _find(table: _Table, slot: int, low: int, high: int, data: Bytes, start: int) -> int:
    """The slot that holds the key, or else the empty slot where it belongs."""
    slots = table.slots
    while True:
        stored_high = slots[unsigned(slot + _HIGH)]
        if stored_high == high and slots[unsigned(slot + _LOW)] == low:
            if high > 0 or _spells(table, slot, data, start, -high):
                return slot
        elif stored_high == 0:
            return slot
        slot = _next(slots, slot)


@inline
def _append(table: _Table, data: Bytes, start: int, end: int) -> int:
    """Store a new key and return its entry, or -1 if the table must grow first."""
    entry: int = table.size[0]
    used = table.offsets[entry]
    if entry + 1 == len(table.offsets) or used + end - start > len(table.arena):
        return -1
    table.offsets[entry + 1] = copy_bytes(table.arena, used, data, start, end - start)
    table.size[0] = entry + 1
    return entry


@inline
def _enqueue(table: _Table, place: int, data: Bytes, start: int, end: int) -> None:
    low, high = _key(data, start, end)
    home, queue = _home(table.slots, low, high), table.queue
    prefetch(table.slots, home)
    prefetch(table.slots, _next(table.slots, home))
    queue[3 * place], queue[3 * place + 1], queue[3 * place + 2] = low, high, home


@inline
def _claim(table: _Table, place: int, data: Bytes, starts: Int64s, ends: Int64s, index: int) -> int:
    """The slot of a queued key, which it takes if it is new. -1 if the table must grow first."""
    slots, queue = table.slots, table.queue
    low, high, slot = queue[3 * place], queue[3 * place + 1], int(queue[3 * place + 2])
    differences = slots[unsigned(slot + _LOW)] ^ low | slots[unsigned(slot + _HIGH)] ^ high
    if (differences | high >> 63) == 0:  # a short key at home, as most are
        return slot
    start, end = starts[unsigned(index)], ends[unsigned(index)]
    slot = _find(table, slot, low, high, data, start)
    if slots[unsigned(slot + _HIGH)] == 0:
        entry = _append(table, data, start, end)
        if entry < 0:
            return -1
        slots[slot + _LOW], slots[slot + _HIGH], slots[slot + _ENTRY] = low, high, entry
    return slot


@kernel
def _add(
    table: _Table,
    data: Bytes,
    starts: Int64s,
    ends: Int64s,
    weights: Int64s,
    entries: MutInt32s,
    first: int,
) -> int:
    """Add keys from `first` on, and return the index of the first that did not fit."""
    while first < len(starts):
        size = min(_BATCH, len(starts) - first)
        for place in range(size):
            index = unsigned(first + place)
            _enqueue(table, place, data, starts[index], ends[index])
        for place in range(size):
            index = unsigned(first + place)
            slot = _claim(table, place, data, starts, ends, first + place)
            if slot < 0:
                return first + place
            table.slots[unsigned(slot + _COUNT)] += weights[index] if len(weights) else 1
            if len(entries):
                entries[index] = table.slots[unsigned(slot + _ENTRY)]
        first += size
    return first


@kernel
def _rehash(old: Int64s, new: MutInt64s) -> None:
    for source in range(0, len(old), _SLOT_INT64S):
        if old[source + _HIGH] != 0:
            slot = _home(new, old[source + _LOW], old[source + _HIGH])
            while new[slot + _HIGH] != 0:
                slot = _next(new, slot)
            for item in range(_SLOT_INT64S):
                new[slot + item] = old[source + item]


@kernel
def _gather_counts(slots: Int64s, counts: MutInt64s) -> None:
    for slot in range(0, len(slots), _SLOT_INT64S):
        if slots[slot + _HIGH] != 0:
            counts[slots[slot + _ENTRY]] = slots[slot + _COUNT]
