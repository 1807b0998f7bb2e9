"""Counts pretokens, with a fast path for the common short ones that fill most text.

Those sit in a small direct-mapped table whose keys are one int64 each, where a hit costs a third of
the instructions and stays in the cache. All others go on to the tally.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int64s, MutBytes, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import (
    ONE,
    STRIDE,
    bits_below,
    leading_zeros,
    signed,
    trailing_zeros,
    unsigned,
)
from ray_bpe.kernels.intrinsics import load_int64, prefetch, range_mask
from ray_bpe.kernels.pages import zeroed
from ray_bpe.kernels.pair_table import mix
from ray_bpe.kernels.strings import Counts, Strings, with_room
from ray_bpe.kernels.tally import Tally

# A key is up to eight bytes, filled up with 0xFF. UTF-8 has neither that byte nor 0xFE.
_LONGEST_KEY = 8
_TOO_LONG, _NO_KEY = -1, -2
_FILLINGS = np.array([-1 << 8 * length for length in range(_LONGEST_KEY)] + [0, _TOO_LONG])
_SLOT_BITS = 16
_KEYS_AT_ONCE = 4 * STRIDE
_FIRST_REFILL = 100_000  # in pretokens
_REFILL_GROWTH = 4


class _Common(NamedTuple):
    slots: MutInt64s  # in twos: a key, and the hits that the tally lacks
    batch: MutInt64s  # scratch: the keys of some pretokens
    is_hit: MutBytes  # scratch, for the same


class PretokenCounter:
    """Takes valid UTF-8. Entries are in order of first appearance, without the `ignored`."""

    def __init__(self, ignored: Iterable[bytes] = ()) -> None:
        self.tally = Tally(ignored)
        self._common = _Common(
            slots=zeroed(2 << _SLOT_BITS, np.int64),
            batch=np.empty(_KEYS_AT_ONCE, np.int64),
            is_hit=np.empty(_KEYS_AT_ONCE, np.uint8),
        )
        self._common.slots[::2] = _NO_KEY
        self._starts, self._ends = np.empty((2, 0), np.int64)  # scratch, for the other pretokens
        self._seen, self._next_refill = 0, _FIRST_REFILL

    def add(self, pretokens: Strings) -> None:
        if self._seen >= self._next_refill:
            # Each refill reads the whole tally, so they grow rare.
            self._next_refill = _REFILL_GROWTH * self._seen
            _refill(self.counts(), self._common.slots, np.zeros(1 << _SLOT_BITS, np.int64))
        self._seen += pretokens.size
        starts = self._starts = with_room(self._starts, 0, pretokens.size)
        ends = self._ends = with_room(self._ends, 0, pretokens.size)
        others = _count_common(*pretokens, self._common, starts, ends)
        self.tally.enter(pretokens.data, starts[:others], ends[:others])

    def counts(self) -> Counts:
        self._pass_hits_on()
        return self.tally.counts()

    def _pass_hits_on(self) -> None:
        slots = self._common.slots
        starts, ends, hits = np.empty((3, 1 << _SLOT_BITS), np.int64)
        count = _take_hits(slots, starts, ends, hits)
        self.tally.enter(slots.view(np.uint8), starts[:count], ends[:count], hits[:count].copy())


@inline
def _key(data: Bytes, start: int, end: int) -> int:
    return int(load_int64(data, start) | _FILLINGS[unsigned(min(end - start, _LONGEST_KEY + 1))])


@inline
def _slot(key: int) -> np.uint64:
    return np.uint64(mix(key) >> unsigned(64 - _SLOT_BITS) << ONE)


@inline
def _make_keys(data: Bytes, offsets: Int64s, first: int, size: int, common: _Common) -> None:
    """Pretokens too near the end of the data to load get a key that no slot holds."""
    while size and offsets[first + size - 1] + _LONGEST_KEY > len(data):
        size -= 1
        common.batch[size] = _TOO_LONG
    start = offsets[first]
    for i in range(size):
        end = offsets[unsigned(first + i + 1)]
        key = common.batch[i] = _key(data, start, end)
        prefetch(common.slots, signed(_slot(key)))
        start = end


@inline
def _count_hits(common: _Common, size: int) -> None:
    """Misses are unpredictable, so there is no branch."""
    for i in range(size):
        key = common.batch[i]
        is_hit = common.is_hit[i] = common.slots[_slot(key)] == key
        common.slots[_slot(key) + ONE] += is_hit


@kernel
def _count_common(
    data: Bytes, offsets: Int64s, common: _Common, starts: MutInt64s, ends: MutInt64s
) -> int:
    """Write the ranges of all other pretokens, and return their number."""
    others = 0
    for first in range(0, len(offsets) - 1, _KEYS_AT_ONCE):
        size = min(_KEYS_AT_ONCE, len(offsets) - 1 - first)
        _make_keys(data, offsets, first, size, common)
        _count_hits(common, size)
        for stride in range(0, size, STRIDE):
            misses = range_mask(common.is_hit, stride, 0, 0) & bits_below(size - stride)
            while misses:
                i, misses = first + stride + trailing_zeros(misses), misses & (misses - ONE)
                starts[unsigned(others)] = offsets[unsigned(i)]
                ends[unsigned(others)] = offsets[unsigned(i + 1)]
                others += 1
    return others


@kernel
def _take_hits(slots: MutInt64s, starts: MutInt64s, ends: MutInt64s, hits: MutInt64s) -> int:
    """List the keys that have hits, as ranges of the slots' own bytes, and return their number."""
    count = 0
    for slot in range(0, len(slots), 2):
        length = _LONGEST_KEY - leading_zeros(~unsigned(slots[slot])) // 8
        starts[count], ends[count], hits[count] = 8 * slot, 8 * slot + length, slots[slot + 1]
        count += slots[slot + 1] != 0
        slots[slot + 1] = 0
    return count


@kernel
def _refill(pretokens: Counts, slots: MutInt64s, best: MutInt64s) -> None:
    """Give each slot to its most frequent pretoken."""
    (data, offsets), counts = pretokens
    for i in range(len(counts)):
        start, end = offsets[i], offsets[i + 1]
        if 0 < end - start <= _LONGEST_KEY and start + _LONGEST_KEY <= len(data):
            key = _key(data, start, end)
            if counts[i] > best[_slot(key) >> ONE]:
                slots[_slot(key)], best[_slot(key) >> ONE] = key, counts[i]
