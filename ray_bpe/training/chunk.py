"""This module holds a chunk, a run of words that fits the CPU's cache, and finds its fragments."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ray_bpe.kernels.intrinsics import (
    NONE,
    ONE,
    STRIDE,
    Mask,
    copy_bytes,
    count_ones,
    prefetch,
    range_mask,
    sealed,
    trailing_zeros,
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
from ray_bpe.kernels.pair_table import END
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.words import Words
from ray_bpe.training.filter import HotFilter
from ray_bpe.training.history import History
from ray_bpe.training.packing import NARROW, WIDE, NarrowSymbols, Packing, Symbols

CHUNK_SYMBOLS = 1 << 18
_PREFETCH_DISTANCE = 8
_PADDING = np.full(2 * STRIDE, END, np.int32)
_NO_NARROW, _NO_WIDE, _NARROW_END = np.empty(0, NARROW.type), np.empty(0, WIDE.type), NARROW.end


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
