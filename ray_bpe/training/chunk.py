"""This module holds a chunk, a run of words that fits the CPU's cache, and finds its fragments."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ray_bpe.kernels.intrinsics import (
    NONE,
    ONE,
    STRIDE,
    copy_bytes,
    count_ones,
    prefetch,
    range_mask,
    trailing_zeros,
    unsigned,
)
from ray_bpe.kernels.jit import Bytes, Int32s, Int64s, MutBytes, MutInt64s, kernel
from ray_bpe.kernels.pair_table import END
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.words import Words
from ray_bpe.training.filter import HotFilter
from ray_bpe.training.history import History
from ray_bpe.training.packing import NARROW, WIDE, Packing, Symbols

CHUNK_SYMBOLS = 1 << 18
_PREFETCH_DISTANCE = 8
_PADDING = np.full(2 * STRIDE, END, np.int32)


class Sites(NamedTuple):
    """Where a chunk's fragments occur."""

    starts: Int32s  # in bytes
    fragments: Int32s  # entries of the shard's tally of fragments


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
        data, packing = self.symbols.view(np.uint8), self.packing
        is_hot, is_end = hot.test(self.symbols), (self.symbols == packing.end).view(np.uint8)
        starts, ends, weights = np.empty((3, len(self.symbols) // 2), np.int64)
        count = _find_fragments(is_hot, is_end, packing.width, self.counts, starts, ends, weights)
        entries = fragments.enter(data, starts[:count], ends[:count], weights[:count])
        return Sites(starts[:count].astype(np.int32), entries)

    def rewritten(self, sites: Sites, replacements: Replacements) -> "Chunk":
        """Replace each fragment by what the merges made of it."""
        output = np.empty_like(self.symbols)
        size = _rewrite(self.symbols.view(np.uint8), *sites, *replacements, output.view(np.uint8))
        return Chunk(output[: size // output.itemsize].copy(), self.counts)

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


@kernel
def _find_fragments(
    is_hot: Bytes,
    is_end: Bytes,
    width: int,
    counts: Int64s,
    starts: MutInt64s,
    ends: MutInt64s,
    weights: MutInt64s,
) -> int:
    """Each run of hot boundaries is a fragment. Its start and end are written in bytes."""
    begun = ended = words_before = 0
    carry = NONE
    for stride in range(len(is_hot) // STRIDE - 1):
        origin = stride * STRIDE
        word_ends = range_mask(is_end, origin, 1, 1)
        between_words = word_ends | range_mask(is_end, origin + 1, 1, 1)
        hot = range_mask(is_hot, origin, 1, 1) & ~between_words
        follows_hot = hot << 1 | carry
        firsts, lasts = hot & ~follows_hot, follows_hot & ~hot
        while firsts:
            word = words_before + count_ones(word_ends & (firsts ^ (firsts - ONE)))
            starts[unsigned(begun)] = (origin + trailing_zeros(firsts)) * width
            weights[unsigned(begun)] = counts[unsigned(word)]
            begun, firsts = begun + 1, firsts & (firsts - ONE)
        while lasts:
            ends[unsigned(ended)] = (origin + trailing_zeros(lasts) + 1) * width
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
