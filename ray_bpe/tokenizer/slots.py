"""The hash table of the encoder's cache, from pretokens to their ids.

Encoding is bound by cache misses. So a pretoken of up to 15 bytes and its ids, if they are at most
four, share one 32-byte slot. A longer spelling, or more ids, lie in arrays beside the slots.

    bytes   0 ... 14   15                              16 ... 31
            spelling   length (5 bits), ids (3 bits)   four ids; with 0 ids, where the rest lies
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutBytes, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import leading_zeros, signed, unsigned
from ray_bpe.kernels.intrinsics import SPARE_INT32S, copy_bytes, copy_int32s, load_int64, same_bytes
from ray_bpe.kernels.pages import zeroed
from ray_bpe.kernels.strings import Strings, with_room

# A slot is four int64s, of which the first two are its key. A long pretoken has a hash as LOW, and
# the length _LONG. HIGH is 0 in an empty slot.
_LOW, _HIGH = range(2)
_SLOT_INT64S, SLOT_BYTES, SLOT_IDS = 4, 32, 4
# The same slot as eight int32s: its four ids, or else these.
_IDS = 4
_SPELLING_START, _SPELLING_LENGTH, _IDS_START, _IDS_COUNT = range(_IDS, 8)
_LONG = 16
_LENGTH_SHIFT, _IDS_SHIFT = 56, 61
_KEY_BITS = (1 << _IDS_SHIFT) - 1
# By length: the bits of LOW and of HIGH that the spelling fills.
_MASKS = np.frombuffer(b"".join((b"\xff" * n).ljust(16, b"\0") for n in range(_LONG)), np.int64)
_SCRAMBLE = 0x2F0B4C47A94B9D35

_ENTRIES, _SPELLED, _MORE_IDS = range(3)
_GROWTH = 4


class Table(NamedTuple):
    slots: MutInt64s  # a power of two of slots, probed linearly, and at most half full
    fields: MutInt32s  # the same memory
    spellings: MutBytes  # those that are too long for a slot
    more_ids: MutInt32s  # of the entries whose slots do not hold them
    used: MutInt64s  # how much of each is: _ENTRIES, _SPELLED and _MORE_IDS

    @staticmethod
    def of(pretokens: Strings, ids: Int32s, slot_count: int) -> "Table":
        """Make one in which each of some distinct pretokens has one id."""
        spellings = np.empty(pretokens.total_bytes, np.uint8)
        more_ids = np.empty(len(ids) + SPARE_INT32S, np.int32)
        slots = zeroed(slot_count * _SLOT_INT64S, np.int64)
        table = Table(slots, slots.view(np.int32), spellings, more_ids, np.zeros(3, np.int64))
        if len(ids):
            _enter_all(table, *pretokens, np.pad(ids, (0, SPARE_INT32S)))
        return table

    @property
    def slot_count(self) -> int:
        return len(self.slots) // _SLOT_INT64S

    @property
    def entries(self) -> int:
        return self.used.item(_ENTRIES)

    @property
    def bytes_beside_slots(self) -> int:
        return self.used.item(_SPELLED) + self.used.item(_MORE_IDS) * self.more_ids.itemsize

    def grown(self, pretokens: int, size: int, most_slots: int) -> "Table":
        """Return a table that `has_room`. It takes the place of this one."""
        slots, _, spellings, more_ids, used = self
        entries, spelled, id_count = used.tolist()
        if 2 * (entries + pretokens) > self.slot_count:
            slots = zeroed(min(_GROWTH * self.slot_count, most_slots) * _SLOT_INT64S, np.int64)
            _move_slots(self.slots, slots)
        spellings = with_room(spellings, spelled, spelled + size)
        more_ids = with_room(more_ids, id_count, id_count + size + SPARE_INT32S)
        return Table(slots, slots.view(np.int32), spellings, more_ids, used)


@inline
def has_room(table: Table, pretokens: int, size: int) -> bool:
    """Say whether so many pretokens, of `size` bytes in all, could be new."""
    return bool(
        (2 * _SLOT_INT64S * (table.used[_ENTRIES] + pretokens) <= len(table.slots))
        & (table.used[_SPELLED] + size <= len(table.spellings))
        & (table.used[_MORE_IDS] + size + SPARE_INT32S <= len(table.more_ids))
    )


@inline
def quick_key(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return the key without a branch on the length, or else a key that no slot with ids has.

    That is the outcome for a long pretoken, and for one too near the end of the data to load.
    """
    if start > len(data) - _LONG:
        return 0, 0
    length = (end - start) * (end - start < _LONG)
    low = load_int64(data, start) & _MASKS[unsigned(2 * length)]
    high = load_int64(data, start + 8) & _MASKS[unsigned(2 * length + 1)]
    return low, high | length << _LENGTH_SHIFT


@inline
def _hash(data: Bytes, start: int, end: int) -> int:
    mixed = end - start
    while start < end:
        mixed = (mixed ^ load_int64(data, min(start, end - 8))) * _SCRAMBLE
        mixed ^= mixed >> 29
        start += 8
    return mixed


@inline
def key_of(data: Bytes, start: int, end: int) -> tuple[int, int]:
    if end - start >= _LONG:
        return _hash(data, start, end), _LONG << _LENGTH_SHIFT
    low, high = quick_key(data, start, end)
    if not high:
        for position in range(end - 1, start - 1, -1):
            high = high << 8 | low >> 56 & 0xFF
            low = low << 8 | signed(data[unsigned(position)])
    return low, high | (end - start) << _LENGTH_SHIFT


@inline
def home(slots: Int64s, low: int, high: int) -> int:
    """Return the first slot to probe. A slot is named by its place in `slots`."""
    mixed = unsigned((low * _SCRAMBLE + high) * _SCRAMBLE)
    return int(signed(mixed >> unsigned(leading_zeros(len(slots)) + 1)) & -_SLOT_INT64S)


@inline
def _has_key(slots: Int64s, slot: int, low: int, high: int) -> bool:
    differing = (slots[unsigned(slot + _HIGH)] ^ high) & _KEY_BITS
    return bool(differing | slots[unsigned(slot + _LOW)] ^ low == 0)


@inline
def _held_ids(slots: Int64s, slot: int) -> int:
    return int(signed(unsigned(slots[unsigned(slot + _HIGH)]) >> unsigned(_IDS_SHIFT)))


@inline
def held_ids_of(slots: Int64s, slot: int, low: int, high: int) -> int:
    """Return how many ids this very slot holds for a key, which is 0 if it has another."""
    return _held_ids(slots, slot) * _has_key(slots, slot, low, high)


@inline
def copy_slot(fields: Int32s, slot: int, ids: MutInt32s, count: int) -> None:
    """Copy all four ids, however many are true. The loads come first, and so become one move."""
    at, to = unsigned(2 * slot + _IDS), unsigned(count)
    one, two, three = unsigned(1), unsigned(2), unsigned(3)
    four = fields[at], fields[at + one], fields[at + two], fields[at + three]
    ids[to], ids[to + one], ids[to + two], ids[to + three] = four


@inline
def append_ids(table: Table, slot: int, ids: MutInt32s, count: int) -> int:
    """Append the ids of any entry, and return the new count."""
    held = _held_ids(table.slots, slot)
    if held:
        copy_slot(table.fields, slot, ids, count)
        return count + held
    start = signed(table.fields[unsigned(2 * slot + _IDS_START)])
    length = signed(table.fields[unsigned(2 * slot + _IDS_COUNT)])
    return copy_int32s(ids, count, table.more_ids, start, length)


@inline
def _spells(table: Table, slot: int, data: Bytes, start: int, length: int) -> bool:
    if table.fields[unsigned(2 * slot + _SPELLING_LENGTH)] != length:
        return False
    stored = signed(table.fields[unsigned(2 * slot + _SPELLING_START)])
    return same_bytes(table.spellings, stored, data, start, length)


@inline
def enter(table: Table, low: int, high: int, data: Bytes, start: int, end: int) -> tuple[int, bool]:
    """Return a pretoken's slot, and whether it is new. If so, the caller must `set_ids`."""
    slots, length = table.slots, end - start
    slot = home(slots, low, high)
    while slots[unsigned(slot + _HIGH)]:
        is_alike = _has_key(slots, slot, low, high)
        if is_alike and (length < _LONG or _spells(table, slot, data, start, length)):
            return slot, False
        slot = (slot + _SLOT_INT64S) & (len(slots) - 1)
    slots[unsigned(slot + _LOW)], slots[unsigned(slot + _HIGH)] = low, high
    table.used[_ENTRIES] += 1
    if length >= _LONG:
        stored = table.fields[unsigned(2 * slot + _SPELLING_START)] = table.used[_SPELLED]
        table.fields[unsigned(2 * slot + _SPELLING_LENGTH)] = length
        table.used[_SPELLED] = copy_bytes(table.spellings, stored, data, start, length)
    return slot, True


@inline
def set_ids(table: Table, slot: int, ids: Int32s, start: int, count: int) -> None:
    """Give a new entry `count` ids, from `ids[start]` on. SPARE_INT32S more must follow those."""
    high = table.slots[unsigned(slot + _HIGH)]
    if (high >> _LENGTH_SHIFT < _LONG) & (count > 0) & (count <= SLOT_IDS):
        table.slots[unsigned(slot + _HIGH)] = high | count << _IDS_SHIFT
        for i in range(SLOT_IDS):
            table.fields[unsigned(2 * slot + _IDS + i)] = ids[unsigned(start + i)]
    else:
        stored = table.fields[unsigned(2 * slot + _IDS_START)] = table.used[_MORE_IDS]
        table.fields[unsigned(2 * slot + _IDS_COUNT)] = count
        table.used[_MORE_IDS] = copy_int32s(table.more_ids, stored, ids, start, count)


@kernel
def _enter_all(table: Table, data: Bytes, offsets: Int64s, ids: Int32s) -> None:
    for i in range(len(offsets) - 1):
        low, high = key_of(data, offsets[i], offsets[i + 1])
        slot, _ = enter(table, low, high, data, offsets[i], offsets[i + 1])
        set_ids(table, slot, ids, i, signed(1))


@kernel
def _move_slots(old: Int64s, new: MutInt64s) -> None:
    for taken in range(0, len(old), _SLOT_INT64S):
        if old[taken + _HIGH]:
            free = home(new, old[taken + _LOW], old[taken + _HIGH] & _KEY_BITS)
            while new[unsigned(free + _HIGH)]:
                free = (free + _SLOT_INT64S) & (len(new) - 1)
            for i in range(_SLOT_INT64S):
                new[unsigned(free + i)] = old[unsigned(taken + i)]
