"""A hash table from pairs of symbols to positive integers: counts, or ranks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ray_bpe.jit import Int32s, Int64s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import either_is_zero, leading_zeros, signed, unsigned
from ray_bpe.kernels.hash_range import ALL_HASHES, HASH_BITS, HashRange
from ray_bpe.kernels.intrinsics import load_int64, prefetch
from ray_bpe.kernels.pages import zeroed

# In training this symbol follows each word, so that a pass over many words is one flat loop.
END = 2**31 - 1

# A slot is two int64s: a key and its value. A value of 0 marks an empty slot.
_MAX_LOAD = 0.6
MIX = -0x61C8864680B583EB
_RANGE_MIX = 0x2545F4914F6CDD1D  # another, so that a range of hashes spreads over a whole table
_SLOT_BYTES = 16
_PREFETCH_DISTANCE = 40
_INT64S_IN_CACHE = 1 << 17


def pair_keys(lefts: Any, rights: Any) -> Int64s:
    """A key is the eight bytes that the two symbols fill in memory, so one load makes it."""
    keys: Int64s = np.asarray(rights, np.int64) << 32 | lefts
    return keys


def split_keys(keys: Int64s) -> tuple[Int64s, Int64s]:
    return keys & 0xFFFFFFFF, keys >> 32


class PairTable:
    def __init__(self, expected: int = 0, most_bytes: int = 1 << 62) -> None:
        self._most_slots = 1 << max(most_bytes // _SLOT_BYTES, 16).bit_length() - 1
        slots = min(1 << int(expected / _MAX_LOAD + 16).bit_length(), self._most_slots)
        self.slots = zeroed(2 * slots, np.int64)
        self.size = 0

    @staticmethod
    def of(keys: Int64s, values: Int64s, expected: int = 0) -> "PairTable":
        """Make one from distinct keys, with room for at least `expected`."""
        table = PairTable(max(len(keys), expected))
        table.size = len(keys)
        _add(table.slots, len(keys), keys, values)
        return table

    def clear(self) -> None:
        self.slots[:], self.size = 0, 0

    def count_adjacent(self, symbols: Int32s, counts: Int64s, end: int) -> bool:
        """Add each word's count to each of its pairs. Return False if they do not all fit.

        The symbol `end` follows each word. Its pairs are counted too, since a test would cost more.
        """
        position = word = 0
        while True:
            position, word, room = _count_adjacent(
                self.slots, self._capacity - self.size, symbols, counts, end, position, word
            )
            self.size = self._capacity - room
            if word == len(counts) or not self._grow():
                return word == len(counts)

    def count_adjacent_within(
        self, symbols: Int32s, counts: Int64s, end: int, hashes: HashRange
    ) -> bool:
        """As `count_adjacent`, for the pairs in a range of hashes. The table does not grow."""
        keys, weights = np.empty((2, len(symbols)), np.int64)
        chosen = _pairs_within(symbols, counts, end, hashes, keys, weights)
        room = _add(self.slots, self._capacity - self.size, keys[:chosen], weights)
        self.size = self._capacity - room
        return room >= 0

    def number(self, keys: Int64s) -> Int64s:
        """Return the number of each key. A table used so numbers its keys as they first come."""
        numbers, done = np.empty(len(keys), np.int64), 0
        while done < len(keys):
            if self._capacity - self.size < min(len(keys) - done, self._capacity // 4):
                has_grown = self._grow()
                assert has_grown, "a table that numbers keys has no bound"
            end = done + self._capacity - self.size  # so that they fit even if all are new
            self.size = _number(self.slots, self.size, keys[done:end], numbers[done:end])
            done = end
        return numbers

    def keys_by_number(self) -> Int64s:
        keys, values = self.items()
        ordered = np.empty_like(keys)
        ordered[values - 1] = keys
        return ordered

    def get(self, keys: Int64s) -> Int64s:
        values = np.empty(len(keys), np.int64)
        _get(self.slots, keys, values)
        return values

    def stretches(self, length: int) -> Iterator[slice]:
        """Divide the slots, so that `items` can list a large table in little memory."""
        return (slice(2 * i, 2 * (i + length)) for i in range(0, len(self.slots) // 2, length))

    def items(
        self, least: int = 1, stretch: slice = slice(None), hashes: HashRange = ALL_HASHES
    ) -> tuple[Int64s, Int64s]:
        """Return the keys whose value is at least `least`, and those values, in no useful order."""
        slots = self.slots[stretch]
        keys, values = np.empty((2, min(self.size, len(slots) // 2) + 1), np.int64)
        count = _items(slots, least, hashes, keys, values)
        return keys[:count], values[:count]

    @property
    def _capacity(self) -> int:
        return int(len(self.slots) // 2 * _MAX_LOAD)

    def _grow(self) -> bool:
        if len(self.slots) // 2 >= self._most_slots:
            return False
        grown = zeroed(2 * len(self.slots), np.int64)
        for stretch in self.stretches(_INT64S_IN_CACHE):
            _add(grown, self.size, *self.items(1, stretch))
        self.slots = grown
        return True


@inline
def pair_key(left: int, right: int) -> int:
    return int(signed(right) << 32 | signed(left))


@inline
def mix(key: int) -> np.uint64:
    """A hash whose high bits are good."""
    return np.uint64(key * MIX)


@inline
def _home(slots: Int64s, key: int) -> int:
    return int(2 * signed(mix(key) >> (leading_zeros(len(slots)) + 2)))


@inline
def _find(slots: Int64s, key: int) -> int:
    slot = _home(slots, key)
    while slots[unsigned(slot)] != key and slots[unsigned(slot + 1)] != 0:
        slot = (slot + 2) & (len(slots) - 1)
    return slot


@inline
def value_of(slots: Int64s, key: int) -> int:
    """0 for a key that is absent. That is hard to predict, so one branch serves both outcomes."""
    slot = _home(slots, key)
    while True:
        value: int = slots[unsigned(slot + 1)]
        if either_is_zero(slots[unsigned(slot)] ^ key, value):
            return value
        slot = (slot + 2) & (len(slots) - 1)


@inline
def expect_lookup(slots: Int64s, key: int) -> None:
    prefetch(slots, _home(slots, key))


@kernel
def _count_adjacent(
    slots: MutInt64s, room: int, symbols: Int32s, counts: Int64s, end: int, position: int, word: int
) -> tuple[int, int, int]:
    """Stops at the end of the words, or when there is no room. `symbols` must be padded."""
    misses_cache = len(slots) > _INT64S_IN_CACHE
    while word < len(counts):
        if misses_cache:
            expect_lookup(slots, load_int64(symbols, position + _PREFETCH_DISTANCE))
        key = load_int64(symbols, position)
        slot = unsigned(_find(slots, key))
        if slots[slot + unsigned(1)] == 0:
            if room <= 0:
                break
            slots[slot] = key
            room -= 1
        slots[slot + unsigned(1)] += counts[unsigned(word)]
        word += key & 0xFFFFFFFF == end
        position += 1
    return position, word, room


@kernel
def _get(slots: Int64s, keys: Int64s, values: MutInt64s) -> None:
    for i in range(len(keys)):
        values[i] = value_of(slots, keys[i])


@inline
def _is_within(key: int, hashes: HashRange) -> bool:
    """Pairs that share a symbol differ in 32 bits only, so the key is folded before it is mixed."""
    hashed = signed(unsigned((key ^ key >> 29) * _RANGE_MIX) >> unsigned(64 - HASH_BITS))
    return bool(unsigned(hashed - hashes.first) < unsigned(hashes.end - hashes.first))


@kernel
def _pairs_within(
    symbols: Int32s,
    counts: Int64s,
    end: int,
    hashes: HashRange,
    keys: MutInt64s,
    weights: MutInt64s,
) -> int:
    chosen = position = word = 0
    while word < len(counts):
        key = keys[unsigned(chosen)] = load_int64(symbols, position)
        weights[unsigned(chosen)] = counts[unsigned(word)]
        chosen += _is_within(key, hashes)
        word += key & 0xFFFFFFFF == end
        position += 1
    return chosen


@kernel
def _add(slots: MutInt64s, room: int, keys: Int64s, weights: Int64s) -> int:
    """Return the room that is left, or -1 if it ran out."""
    for i in range(len(keys)):
        expect_lookup(slots, keys[unsigned(min(i + _PREFETCH_DISTANCE, len(keys) - 1))])
        slot = unsigned(_find(slots, keys[i]))
        room -= slots[slot + unsigned(1)] == 0
        if room < 0:
            break
        slots[slot] = keys[i]
        slots[slot + unsigned(1)] += weights[i]
    return room


@kernel
def _number(slots: MutInt64s, size: int, keys: Int64s, numbers: MutInt64s) -> int:
    for i in range(len(keys)):
        expect_lookup(slots, keys[unsigned(min(i + _PREFETCH_DISTANCE, len(keys) - 1))])
        slot = _find(slots, keys[i])
        if slots[slot + 1] == 0:
            size += 1
            slots[slot], slots[slot + 1] = keys[i], size
        numbers[i] = slots[slot + 1] - 1
    return size


@kernel
def _items(slots: Int64s, least: int, hashes: HashRange, keys: MutInt64s, values: MutInt64s) -> int:
    count = 0
    for slot in range(len(slots) // 2):
        key, value = slots[2 * slot], slots[2 * slot + 1]
        keys[unsigned(count)], values[unsigned(count)] = key, value
        count += (value >= least) & _is_within(key, hashes)
    return count
