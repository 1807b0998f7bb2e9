"""Counts pretokens. The few thousand commonest are most of any text, and take a short cut.

They sit in a small direct-mapped table of one-word keys, where a hit costs a third of the
instructions and no cache miss. All others go on to the tally.
"""

from collections.abc import Iterable

import numpy as np

from ray_bpe.jit import Bytes, Int64s, MutInt64s, kernel, step
from ray_bpe.jit.intrinsics import load_word, signed, unsigned
from ray_bpe.pair_table import mix
from ray_bpe.strings import Counts, Strings
from ray_bpe.tally import Tally

# A slot is a key (up to seven bytes, under their length) and the hits that the tally lacks.
_SLOT_BITS = 14
_NO_KEY = -1
_TOO_LONG = 8
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(_TOO_LONG)] + [0], np.int64)
_FIRST_ELECTION = 100_000  # in pretokens


class PretokenCounter:
    """Entries are in order of first appearance, and the `ignored` strings are left out."""

    def __init__(self, ignored: Iterable[bytes] = ()) -> None:
        self.tally = Tally(ignored)
        self._common = np.tile([_NO_KEY, 0], 1 << _SLOT_BITS)
        self._seen, self._next_election = 0, _FIRST_ELECTION

    def add(self, pretokens: Strings) -> None:
        if self._seen >= self._next_election:
            # Each election reads the whole tally, so they grow rare.
            self._next_election = 8 * self._seen
            strings, counts = self.counts()
            _elect(*strings, counts, self._common, np.zeros(1 << _SLOT_BITS, np.int64))
        self._seen += pretokens.size
        starts, ends = np.empty((2, pretokens.size), np.int64)
        others = _count_common(*pretokens, self._common, starts, ends)
        self.tally.add_ranges(pretokens.data, starts[:others], ends[:others])

    def counts(self) -> Counts:
        keys, hits = self._common[0::2], self._common[1::2]
        (slots,) = hits.nonzero()
        starts = slots * 16
        self.tally.add_ranges(
            self._common.view(np.uint8), starts, starts + (keys[slots] >> 56), hits[slots]
        )
        hits[slots] = 0
        return self.tally.counts()


@step
def _key_and_slot(data: Bytes, start: int, end: int) -> tuple[int, int]:
    length = min(end - start, _TOO_LONG)
    key = load_word(data, start) & _MASKS[unsigned(length)] | length << 56
    return key, 2 * signed(mix(key) >> (64 - _SLOT_BITS))


@kernel
def _count_common(
    data: Bytes, offsets: Int64s, common: MutInt64s, starts: MutInt64s, ends: MutInt64s
) -> int:
    """Write the ranges of all other pretokens, and return their number."""
    others, start, last_loadable = 0, offsets[0], len(data) - 8
    for end in offsets[1:]:
        key, slot = _key_and_slot(data, start, end) if start <= last_loadable else (0, 0)
        if common[unsigned(slot)] == key:
            common[unsigned(slot + 1)] += 1
        else:
            starts[unsigned(others)], ends[unsigned(others)] = start, end
            others += 1
        start = end
    return others


@kernel
def _elect(
    data: Bytes, offsets: Int64s, counts: Int64s, common: MutInt64s, best: MutInt64s
) -> None:
    """Give each slot to its most frequent pretoken."""
    for i in range(len(counts)):
        start, end = offsets[i], offsets[i + 1]
        if 0 < end - start < _TOO_LONG and start + 8 <= len(data):
            key, slot = _key_and_slot(data, start, end)
            if counts[i] > best[slot // 2]:
                common[slot], best[slot // 2] = key, counts[i]
