"""A hash table from pairs of symbols to positive integers: counts, or the ranks of merges."""

from typing import Any

import numpy as np

from ray_bpe.jit import Int64s, MutInt64s, kernel, step
from ray_bpe.jit.intrinsics import leading_zeros, prefetch, signed, unsigned

# A slot is two words: a key and its value. A value of 0 marks an empty slot.
_MAX_LOAD = 0.7
_MIX = -0x61C8864680B583EB
_PREFETCH_DISTANCE = 16


def pair_keys(lefts: Any, rights: Any) -> Int64s:
    """Keys sort as (left, right) does."""
    keys: Int64s = np.asarray(lefts, np.int64) << 32 | rights
    return keys


def split_keys(keys: Int64s) -> tuple[Int64s, Int64s]:
    return keys >> 32, keys & 0xFFFFFFFF


class PairTable:
    def __init__(self, expected: int = 0) -> None:
        self.slots = np.zeros(2 << int(expected / _MAX_LOAD + 2).bit_length(), np.int64)
        self.size = 0

    def add(self, keys: Int64s, values: Int64s) -> None:
        done = 0
        while done < len(keys):
            room = int(len(self.slots) // 2 * _MAX_LOAD) - self.size
            if room < min(len(keys) - done, len(self.slots) // 16 + 1):
                self._grow()
                continue
            self.size += _add(self.slots, keys[done : done + room], values[done : done + room])
            done += room

    def get(self, keys: Int64s) -> Int64s:
        values = np.empty(len(keys), np.int64)
        _get(self.slots, keys, values)
        return values

    def items(self, least: int = 1) -> tuple[Int64s, Int64s]:
        """The keys whose value is at least `least`, and those values, in no useful order."""
        keys, values = np.empty(self.size + 1, np.int64), np.empty(self.size + 1, np.int64)
        count = _items(self.slots, least, keys, values)
        return keys[:count], values[:count]

    def _grow(self) -> None:
        items = self.items()
        self.slots = np.zeros(max(2 * len(self.slots), 1024), np.int64)
        _add(self.slots, *items)


@step
def pair_key(left: int, right: int) -> int:
    key: int = signed(left) << 32 | signed(right)
    return key


@step
def mix(key: int) -> np.uint64:
    """A hash whose high bits are good."""
    mixed: np.uint64 = unsigned((key ^ key >> 29) * _MIX)
    return mixed


@step
def _home(slots: Int64s, key: int) -> int:
    slot: int = signed(mix(key) >> 1 >> leading_zeros(len(slots))) & -2
    return slot


@step
def _find(slots: Int64s, key: int) -> int:
    slot = _home(slots, key)
    while slots[unsigned(slot)] != key and slots[unsigned(slot + 1)] != 0:
        slot = (slot + 2) & (len(slots) - 1)
    return slot


@step
def value_of(slots: Int64s, key: int) -> int:
    """0 for a key that is absent."""
    value: int = slots[unsigned(_find(slots, key) + 1)]
    return value


@kernel
def _add(slots: MutInt64s, keys: Int64s, values: Int64s) -> int:
    new = 0
    for i in range(len(keys)):
        if i + _PREFETCH_DISTANCE < len(keys):
            prefetch(slots, _home(slots, keys[i + _PREFETCH_DISTANCE]))
        slot = _find(slots, keys[i])
        new += slots[unsigned(slot + 1)] == 0
        slots[unsigned(slot)] = keys[i]
        slots[unsigned(slot + 1)] += values[i]
    return new


@kernel
def _get(slots: Int64s, keys: Int64s, values: MutInt64s) -> None:
    for i in range(len(keys)):
        values[i] = value_of(slots, keys[i])


@kernel
def _items(slots: Int64s, least: int, keys: MutInt64s, values: MutInt64s) -> int:
    count = 0
    for slot in range(len(slots) // 2):
        keys[unsigned(count)], values[unsigned(count)] = slots[2 * slot], slots[2 * slot + 1]
        count += slots[2 * slot + 1] >= least
    return count
