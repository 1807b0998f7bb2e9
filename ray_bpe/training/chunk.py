"""A run of a shard's words that fits the CPU's cache, and the three passes over it.

The passes have no branch that depends on the data: each writes its output every time, and moves
on only if it wants to keep it.
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutBytes, MutInt64s, kernel, step
from ray_bpe.jit.intrinsics import copy_bytes, leading_zeros, prefetch, unsigned
from ray_bpe.pair_table import mix, pair_key
from ray_bpe.strings import Strings
from ray_bpe.tally import Tally
from ray_bpe.words import END, SYMBOL_BYTES, MergeTable, Words

_FILTER_BITS_PER_PAIR = 32
_PREFETCH_DISTANCE = 8


class HotFilter:
    """A Bloom filter of the hot pairs. A false hit only makes a fragment longer."""

    def __init__(self, keys: Int64s) -> None:
        words = max(1024, len(keys) * _FILTER_BITS_PER_PAIR // 64)
        self.bits = np.zeros(1 << (words - 1).bit_length(), np.int64)
        _fill_filter(self.bits, keys)


class Sites(NamedTuple):
    """Where a chunk's fragments occur."""

    starts: Int32s
    fragments: Int32s  # entries of the shard's tally of fragments


class Chunk(NamedTuple):
    symbols: Int32s  # END follows each word
    counts: Int64s  # by word

    def pairs(self) -> tuple[Int64s, Int64s]:
        """The key of each adjacent pair, and the count of its word."""
        keys, weights = np.empty((2, len(self.symbols)), np.int64)
        count = _list_pairs(*self, keys, weights)
        return keys[:count], weights[:count]

    def cut(self, hot: HotFilter, fragments: Tally) -> Sites:
        """Cut at every boundary that is not hot, and tally the pieces of two or more symbols."""
        edges, weights = np.empty((2, len(self.symbols)), np.int64)
        count = _find_edges(*self, hot.bits, edges, weights)
        starts, lasts = edges[0:count:2], edges[1:count:2]
        entries = fragments.enter(
            self.symbols.view(np.uint8),
            starts * SYMBOL_BYTES,
            (lasts + 1) * SYMBOL_BYTES,
            weights[0:count:2].copy(),
        )
        return Sites(starts.astype(np.int32), entries)

    def rewritten(self, sites: Sites, before: Strings, after: Strings) -> "Chunk":
        """With each fragment replaced by what the merges made of it."""
        symbols = self.symbols.view(np.uint8)
        output = np.empty_like(symbols)
        size = _rewrite(symbols, *sites, before.offsets, *after, output)
        return Chunk(output[:size].view(np.int32).copy(), self.counts)

    def merged(self, merges: MergeTable) -> "Chunk":
        """The slow way to the same end, for merges that no cut prepared."""
        offsets = np.concatenate([[0], np.flatnonzero(self.symbols == END) + 1])
        return Chunk(merges.apply(Words(self.symbols, offsets)).symbols.copy(), self.counts)


@kernel
def _list_pairs(symbols: Int32s, counts: Int64s, keys: MutInt64s, weights: MutInt64s) -> int:
    count = word = 0
    for i in range(len(symbols) - 1):
        left, right = symbols[i], symbols[i + 1]
        keys[unsigned(count)] = pair_key(left, right)
        weights[unsigned(count)] = counts[unsigned(word)]
        count += (left != END) & (right != END)
        word += left == END
    return count


@step
def _filter_place(bits: Int64s, key: int) -> tuple[np.uint64, int]:
    """One word of the filter, and two bits in it."""
    mixed = mix(key)
    return mixed >> 1 >> leading_zeros(len(bits)), 1 << (mixed >> 28 & 63) | 1 << (mixed >> 34 & 63)  # type: ignore[return-value]


@kernel
def _fill_filter(bits: MutInt64s, keys: Int64s) -> None:
    for key in keys:
        word, mask = _filter_place(bits, key)
        bits[word] |= mask


@kernel
def _find_edges(
    symbols: Int32s, counts: Int64s, bits: Int64s, edges: MutInt64s, weights: MutInt64s
) -> int:
    """Edges alternate: the first symbol of a fragment, then its last."""
    count = word = 0
    inside = False
    for i in range(len(symbols) - 1):
        left, right = symbols[i], symbols[i + 1]
        place, mask = _filter_place(bits, pair_key(left, right))
        hot = (bits[place] & mask == mask) & (left != END) & (right != END)
        edges[unsigned(count)], weights[unsigned(count)] = i, counts[unsigned(word)]
        count += hot != inside
        inside = hot
        word += left == END
    return count


@kernel
def _rewrite(
    symbols: Bytes,
    starts: Int32s,
    fragments: Int32s,
    old_offsets: Int64s,
    merged: Bytes,
    offsets: Int64s,
    output: MutBytes,
) -> int:
    read = written = 0
    for i in range(len(starts)):
        if i + _PREFETCH_DISTANCE < len(starts):
            prefetch(old_offsets, fragments[i + _PREFETCH_DISTANCE])
            prefetch(offsets, fragments[i + _PREFETCH_DISTANCE])
        start, this, following = starts[i] * SYMBOL_BYTES, fragments[i], fragments[i] + 1
        written = copy_bytes(output, written, symbols, read, start - read)
        first = offsets[unsigned(this)]
        written = copy_bytes(output, written, merged, first, offsets[unsigned(following)] - first)
        read = start + old_offsets[unsigned(following)] - old_offsets[unsigned(this)]
    return copy_bytes(output, written, symbols, read, len(symbols) - read)
