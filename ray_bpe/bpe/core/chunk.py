"""A chunk, a run of words that fits the CPU's cache, and the search for its fragments.

A symbol is held in two bytes, until there are too many for that. Most of the work is in the first
rounds, whatever the size of the vocabulary. Two bytes halve the memory of those, and let fragments
of up to five symbols be short keys of a tally.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.bpe.core.history import History
from ray_bpe.jit import Bytes, Int32s, Int64s, MutBytes, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.jit.loader import Array
from ray_bpe.kernels.bits import (
    NONE,
    ONE,
    STRIDE,
    Mask,
    count_ones,
    leading_zeros,
    trailing_zeros,
    unsigned,
)
from ray_bpe.kernels.intrinsics import copy_bytes, load_int64, prefetch, range_mask, sealed
from ray_bpe.kernels.pages import zeroed
from ray_bpe.kernels.pair_table import END, MIX, split_keys
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.words import Words

Symbols = NDArray[Any]  # of a packing's type
NarrowSymbols = Annotated[NDArray[np.uint16], Array(np.uint16)]

CHUNK_SYMBOLS = 1 << 18
_PREFETCH_DISTANCE = 8
_PADDING = np.full(2 * STRIDE, END, np.int32)
_FILTER_BYTES_A_PAIR = 64
_SMALLEST_FILTER = 1 << 17


class Packing(NamedTuple):
    type: Any
    width: int  # in bytes
    end: int  # it stands for END, whose low bits it is

    @staticmethod
    def of(history: History) -> "Packing":
        """It follows from the history alone, so the shards and the coordinator agree on it."""
        return NARROW if len(history.lengths) <= MOST_NARROW_SYMBOLS else WIDE

    def pack(self, words: Words) -> Strings:
        symbols = words.symbols.astype(self.type, copy=False)
        return Strings(symbols.view(np.uint8), words.offsets * self.width)

    def unpack(self, strings: Strings) -> Words:
        """The strings hold no END."""
        symbols = strings.joined().view(self.type).astype(np.int32, copy=False)
        return Words(symbols, (strings.offsets - strings.offsets[0]) // self.width)


NARROW, WIDE = Packing(np.uint16, 2, 0xFFFF), Packing(np.int32, 4, END)
MOST_NARROW_SYMBOLS = NARROW.end
_NO_NARROW, _NO_WIDE, _NARROW_END = np.empty(0, NARROW.type), np.empty(0, WIDE.type), NARROW.end


class HotFilter:
    """Tells with one load whether a boundary may be hot. A false hit only lengthens a fragment.

    It has a byte for each hash, which is 1 for the hot pairs.
    """

    def __init__(self, keys: Int64s, packing: Packing, most_bytes: int) -> None:
        size = max(min(len(keys) * _FILTER_BYTES_A_PAIR, most_bytes // 2), _SMALLEST_FILTER)
        self._flags, self._width = zeroed(1 << (size - 1).bit_length(), np.uint8), packing.width
        lefts, rights = split_keys(keys)
        pairs = (lefts | rights << 8 * self._width).view(np.uint64)
        hashes = pairs * np.uint64(_multiplier(self._width) % 2**64)
        self._flags[hashes >> np.uint64(65 - len(self._flags).bit_length())] = 1

    def test(self, symbols: Symbols) -> Bytes:
        """Return whether each symbol begins a pair that may be hot. The last few are left unset."""
        found = np.empty(len(symbols), np.uint8)
        _test(symbols.view(np.uint8), self._width, _multiplier(self._width), self._flags, found)
        return found


class Sites(NamedTuple):
    """Where a chunk's fragments occur."""

    starts: Int32s  # in bytes
    fragments: Int32s  # entries of the shard's tally of fragments


class _Found(NamedTuple):
    """The occurrences of fragments. Starts and ends are in bytes."""

    sites: MutInt32s  # the starts again, as they are kept
    starts: MutInt64s
    ends: MutInt64s
    weights: MutInt64s


class Replacements(NamedTuple):
    """What some merges made of each fragment."""

    data: Bytes  # the new fragments, end to end
    offsets: Int64s  # in twos: where a fragment began among the old ones, and begins among the new

    @staticmethod
    def of(before: Strings, after: Strings) -> "Replacements":
        return Replacements(after.data, np.column_stack((before.offsets, after.offsets)).ravel())


class Chunk(NamedTuple):
    symbols: Symbols  # END follows each word, and padding the last, so that passes may read ahead
    counts: Int64s  # by word

    @staticmethod
    def of(inventory: Counts, history: History) -> "Chunk":
        symbols = history.alphabet.spell(inventory.strings, ended=True).symbols
        return Chunk(_padded(symbols, Packing.of(history)), inventory.counts)

    @staticmethod
    def of_words(words: Words, counts: Int64s, packing: Packing) -> "Chunk":
        symbols = np.insert(words.symbols, words.offsets[1:], END)
        return Chunk(_padded(symbols, packing), counts.copy())

    @property
    def packing(self) -> Packing:
        return NARROW if self.symbols.dtype == NARROW.type else WIDE

    @property
    def symbol_count(self) -> int:
        return len(self.symbols) - len(self.counts) - len(_PADDING)

    def as_int32s(self) -> tuple[Int32s, Int64s, int]:
        """Return the symbols, the counts, and the symbol that ends a word."""
        return self.symbols.astype(np.int32, copy=False), self.counts, self.packing.end

    def widened(self) -> "Chunk":
        symbols, counts, end = self.as_int32s()
        return self if end == END else Chunk(np.where(symbols == end, END, symbols), counts)

    def extract(self, hot: HotFilter, fragments: Tally) -> Sites:
        """Tally each run of two or more symbols whose boundaries are all hot."""
        width, size = self.packing.width, len(self.symbols) // 2
        found = _Found(np.empty(size, np.int32), *(np.empty(size, np.int64) for _ in range(3)))
        narrow, wide = (self.symbols, _NO_WIDE) if width == 2 else (_NO_NARROW, self.symbols)
        count = _find_fragments(narrow, wide, self.counts, hot.test(self.symbols), found)
        ranges = found.starts[:count], found.ends[:count], found.weights[:count]
        entries = fragments.enter(self.symbols.view(np.uint8), *ranges)
        return Sites(found.sites[:count].copy(), entries)

    def rewritten(self, sites: Sites, replacements: Replacements) -> "Chunk":
        """Replace each fragment by what the merges made of it."""
        output = np.empty_like(self.symbols)
        size = _rewrite(self.symbols.view(np.uint8), *sites, *replacements, output.view(np.uint8))
        output.resize(size // output.itemsize, refcheck=False)  # it frees the rest with no copy
        return Chunk(output, self.counts)

    def merged(self, merges: MergeTable, packing: Packing) -> "Chunk":
        """Apply merges to whole words, when no fragment positions were saved."""
        symbols = self.widened().symbols
        offsets = np.concatenate([[0], np.flatnonzero(symbols == END) + 1])
        merged = merges.apply(Words(symbols, offsets)).symbols
        return Chunk(merged.astype(packing.type), self.counts)


def _padded(symbols: Int32s, packing: Packing) -> Symbols:
    return np.concatenate([symbols, _PADDING], dtype=packing.type, casting="unsafe")


def runs_of(counts: Counts, size: int) -> Iterator[Counts]:
    """Divide strings into runs of about `size` bytes."""
    offsets = counts.strings.offsets
    edges = np.searchsorted(offsets, np.arange(offsets[0], offsets[-1], size))
    for first, end in pairwise(sorted({*edges.tolist(), len(offsets) - 1})):
        yield counts.between(first, end)


def _multiplier(width: int) -> int:
    """Its low bits are 0, so that whatever follows a pair in eight bytes drops out of a product."""
    return MIX >> 64 - 16 * width << 64 - 16 * width | 1 << 64 - 16 * width


@kernel
def _test(symbols: Bytes, width: int, multiplier: int, flags: Bytes, found: MutBytes) -> None:
    shift = unsigned(leading_zeros(len(flags)) + 1)
    for i in range(len(found) - 4):
        found[i] = flags[unsigned(load_int64(symbols, i * width) * multiplier) >> shift]


@inline
def _word_ends(narrow: NarrowSymbols, wide: Int32s, start: int) -> Mask:
    ends: Mask = (
        sealed(range_mask(narrow, start, _NARROW_END, _NARROW_END))
        if len(narrow)
        else sealed(range_mask(wide, start, END, END))
    )
    return ends


@kernel
def _find_fragments(
    narrow: NarrowSymbols, wide: Int32s, counts: Int64s, is_hot: Bytes, found: _Found
) -> int:
    """Each run of hot boundaries is a fragment. One of the two arrays of symbols is empty."""
    begun = ended = words_before = 0
    width, carry = 2 if len(narrow) else 4, NONE
    for origin in range(0, len(is_hot) - 2 * STRIDE + 1, STRIDE):
        word_ends = _word_ends(narrow, wide, origin)
        ends_next = _word_ends(narrow, wide, origin + 1)
        hot = range_mask(is_hot, origin, 1, 1) & ~word_ends & ~ends_next
        follows_hot = hot << 1 | carry
        firsts, lasts = hot & ~follows_hot, follows_hot & ~hot
        while firsts:
            word = words_before + count_ones(word_ends & (firsts ^ (firsts - ONE)))
            start, at = (origin + trailing_zeros(firsts)) * width, unsigned(begun)
            found.sites[at], found.starts[at] = start, start
            found.weights[at] = counts[unsigned(word)]
            begun, firsts = begun + 1, firsts & (firsts - ONE)
        while lasts:
            found.ends[unsigned(ended)] = (origin + trailing_zeros(lasts) + 1) * width
            ended, lasts = ended + 1, lasts & (lasts - ONE)
        carry, words_before = hot >> (STRIDE - 1), words_before + count_ones(word_ends)
    return ended


@kernel
def _rewrite(
    symbols: Bytes,
    starts: Int32s,
    fragments: Int32s,
    merged: Bytes,
    offsets: Int64s,
    output: MutBytes,
) -> int:
    read = written = 0
    for i in range(len(starts)):
        ahead = min(i + _PREFETCH_DISTANCE, len(starts) - 1)
        prefetch(offsets, 2 * fragments[unsigned(ahead)])
        start, at = starts[i], 2 * fragments[i]
        old_length = offsets[unsigned(at + 2)] - offsets[unsigned(at)]
        first, end = offsets[unsigned(at + 1)], offsets[unsigned(at + 3)]
        written = copy_bytes(output, written, symbols, read, start - read)
        written = copy_bytes(output, written, merged, first, end - first)
        read = start + old_length
    return copy_bytes(output, written, symbols, read, len(symbols) - read)
