"""A hash table that counts byte strings, such as pretokens and fragments.

Counting is bound by cache misses. So a key of up to 11 bytes sits whole in its 16-byte slot, and
the slots of a batch of keys are prefetched before any is read. The counts lie apart, in order of
first appearance, which keeps those of common keys close together.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutBytes, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import leading_zeros, signed, unsigned
from ray_bpe.kernels.intrinsics import copy_bytes, load_int64, prefetch, same_bytes
from ray_bpe.kernels.pages import zeroed
from ray_bpe.kernels.strings import Counts, Strings, with_room

# A slot is two int64s, and the second is 0 while it is empty:
#
#                   first            second, from its highest byte down
#     short key     bytes 0 to 7     length + 1, bytes 10 to 8, and four bytes of entry
#     long key      a hash           _LONG, and four bytes of entry
_SLOT_INT64S = 2
_LONGEST_SHORT_KEY = 11
_LONG, _ENTRY_BITS = -1 << 32, 0xFFFFFFFF
_LOW_MASKS = np.array([(1 << 8 * min(n, 8)) - 1 for n in range(12)], np.uint64).view(np.int64)
_HIGH_MASKS = np.array([(1 << 8 * max(n - 8, 0)) - 1 << 32 for n in range(12)], np.int64)
_MIX_LOW, _MIX_HIGH = -0x61C8864680B583EB, 0x2545F4914F6CDD1D

_BATCH = 64
_SLOTS_A_LINE = 4  # of the CPU's cache
_MAX_LOAD = 0.75
_NEARLY_FULL = 0.8  # of that load
ONE_EACH = np.empty(0, np.int64)


class _Table(NamedTuple):
    slots: MutInt64s  # a power of two of slots, probed linearly
    arena: MutBytes  # the distinct keys, in order of first appearance
    offsets: MutInt64s  # entry i is arena[offsets[i]:offsets[i + 1]]; its length caps the load
    size: MutInt64s  # one item: the number of entries
    batch: MutInt64s  # scratch: the two halves and the home slot of each key


class Tally:
    """Distinct strings and their counts. Entries are numbered in order of first appearance.

    The `ignored` strings take the first entries, and are left out of `counts`. An owner that gives
    a `limit` in bytes must itself stop adding once the table `is_full`.
    """

    def __init__(self, ignored: Iterable[bytes] = (), limit: int = 1 << 62) -> None:
        self._limit = limit
        self._table = _Table(
            slots=np.zeros(_SLOT_INT64S, np.int64),
            arena=np.empty(0, np.uint8),
            offsets=np.zeros(1, np.int64),
            size=np.zeros(1, np.int64),
            batch=np.empty(3 * _BATCH, np.int64),
        )
        self._counts = np.zeros(0, np.int64)
        self.add(Strings.of(ignored))
        self._ignored = len(self)

    def __len__(self) -> int:
        return int(self._table.size[0])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._table) + self._counts.nbytes

    @property
    def is_full(self) -> bool:
        """Whether it has passed its limit, or is about to grow and would then."""
        slots, _, offsets, _, _ = self._table
        tables = slots.nbytes + offsets.nbytes + self._counts.nbytes
        will_grow = len(self) > _NEARLY_FULL * len(offsets)
        size = tables * (1 + will_grow) + int(offsets[len(self)])
        return len(self) > self._ignored and size > self._limit

    def reserve(self, strings: int, total_bytes: int) -> None:
        """Make room for so many more at once, which spares growing by steps."""
        self._make_room(total_bytes, len(self) + strings)

    def add(self, strings: Strings, weights: Int64s = ONE_EACH) -> None:
        self.enter(strings.data, strings.offsets[:-1], strings.offsets[1:], weights)

    def enter(
        self, data: Bytes, starts: Int64s, ends: Int64s, weights: Int64s = ONE_EACH
    ) -> Int32s:
        """Add each `data[start:end]`, and return its entry."""
        entries, done = np.empty(len(starts), np.int32), 0
        while (done := _enter(self._table, data, starts, ends, entries, done)) < len(starts):
            self._make_room(int(ends[done] - starts[done]))
        add_up(entries, weights, self._counts)
        return entries

    def strings(self) -> Strings:
        """A view that later additions leave intact."""
        offsets = self._table.offsets[: len(self) + 1]
        return Strings(self._table.arena[: offsets[-1]], offsets)

    def counts(self) -> Counts:
        counts = self._counts[: len(self)].copy()
        return Counts(self.strings(), counts).between(self._ignored, len(self))

    def _make_room(self, key_bytes: int, entries: int = 0) -> None:
        slots, arena, offsets, size, batch = self._table
        used, spare = int(offsets[len(self)]), 4096
        if max(len(self), entries) + 1 >= len(offsets):
            count = len(slots) // _SLOT_INT64S
            may_leap = count < 1 << 22 and 12 * slots.nbytes <= self._limit
            count = max(1024, count * (4 if may_leap else 2))
            count = max(count, 1 << int(entries / _MAX_LOAD).bit_length())
            slots = zeroed(count * _SLOT_INT64S, np.int64)
            _rehash(self._table.slots, slots)
            offsets = _longer(offsets, len(self) + 1, int(count * _MAX_LOAD))
            self._counts = _longer(self._counts, len(self), len(offsets))
            spare = max(spare, 4 * used * may_leap)  # pages cost nothing until they are used
        arena = with_room(arena, used, used + key_bytes + spare)
        self._table = _Table(slots, arena, offsets, size, batch)


def _longer(array: Int64s, used: int, length: int) -> MutInt64s:
    longer = zeroed(length, np.int64)
    longer[:used] = array[:used]
    return longer


@inline
def _long_key(data: Bytes, start: int, end: int) -> tuple[int, int]:
    mixed = load_int64(data, end - 8) + end - start
    position = start
    while position < end - 8:
        mixed *= _MIX_LOW
        mixed = (mixed ^ mixed >> 32) + load_int64(data, position)
        position += 8
    return mixed, _LONG


@inline
def _key(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return a slot's two halves, without the entry."""
    length = end - start
    if length > _LONGEST_SHORT_KEY:
        return _long_key(data, start, end)
    if start + 12 <= len(data):
        low = load_int64(data, start) & _LOW_MASKS[unsigned(length)]
        high = load_int64(data, start + 4) & _HIGH_MASKS[unsigned(length)]
    else:
        low = high = 0
        while end > start:
            end -= 1
            high = high << 8 | (low >> 56 & 0xFF) << 32
            low = low << 8 | signed(data[end])
    return low, high | (length + 1) << 56


@inline
def _home(slots: Int64s, low: int, high: int) -> int:
    mixed = unsigned(low * _MIX_LOW + (high >> 32) * _MIX_HIGH)
    return int(signed(mixed >> 1 >> leading_zeros(len(slots))) & -_SLOT_INT64S)


@inline
def _after(slots: Int64s, slot: int, steps: int) -> int:
    return (slot + steps * _SLOT_INT64S) & (len(slots) - 1)


@inline
def _differences(slots: Int64s, slot: int, low: int, high: int) -> int:
    return int(slots[unsigned(slot)] ^ low | (slots[unsigned(slot + 1)] ^ high) >> 32)


@inline
def _spells(table: _Table, slot: int, data: Bytes, start: int, end: int) -> bool:
    entry = table.slots[unsigned(slot + 1)] & _ENTRY_BITS
    first, last = table.offsets[unsigned(entry)], table.offsets[unsigned(entry + 1)]
    return last - first == end - start and same_bytes(table.arena, first, data, start, end - start)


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
def _claim(table: _Table, slot: int, low: int, high: int, data: Bytes, start: int, end: int) -> int:
    """Probe for a key's slot, which it takes if it is new. -1 if the table must grow first."""
    slots = table.slots
    while slots[unsigned(slot + 1)]:
        if not _differences(slots, slot, low, high) and (
            high != _LONG or _spells(table, slot, data, start, end)
        ):
            return slot
        slot = _after(slots, slot, 1)
    entry = _append(table, data, start, end)
    if entry < 0:
        return -1
    slots[slot], slots[slot + 1] = low, high | entry
    return slot


@inline
def _prepare(table: _Table, place: int, data: Bytes, start: int, end: int) -> None:
    low, high = _key(data, start, end)
    home, batch = _home(table.slots, low, high), table.batch
    prefetch(table.slots, home)
    prefetch(table.slots, _after(table.slots, home, _SLOTS_A_LINE // 2))
    batch[3 * place], batch[3 * place + 1], batch[3 * place + 2] = low, high, home


@kernel
def _enter(
    table: _Table, data: Bytes, starts: Int64s, ends: Int64s, entries: MutInt32s, first: int
) -> int:
    """Find the entries of the keys from `first` on. Return the index of one that does not fit."""
    slots, batch = table.slots, table.batch
    while first < len(starts):
        size = min(_BATCH, len(starts) - first)
        for place in range(size):
            index = unsigned(first + place)
            _prepare(table, place, data, starts[index], ends[index])
        for place in range(size):
            index = unsigned(first + place)
            low, high, slot = batch[3 * place], batch[3 * place + 1], batch[3 * place + 2]
            if _differences(slots, slot, low, high) | high >> 63:  # not a short key at home
                slot = _claim(table, slot, low, high, data, starts[index], ends[index])
                if slot < 0:
                    return first + place
            entries[index] = slots[unsigned(slot + 1)] & _ENTRY_BITS
        first += size
    return first


@kernel
def add_up(entries: Int32s, weights: Int64s, totals: MutInt64s) -> None:
    for i in range(len(entries)):
        totals[unsigned(entries[i])] += weights[i] if len(weights) else 1


@kernel
def _rehash(old: Int64s, new: MutInt64s) -> None:
    for source in range(0, len(old), _SLOT_INT64S):
        low, high = old[source], old[source + 1]
        if high:
            slot = _home(new, low, high)
            while new[slot + 1]:
                slot = _after(new, slot, 1)
            new[slot], new[slot + 1] = low, high
