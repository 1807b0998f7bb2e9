"""Applies merges to words: always the pair of lowest rank, and the leftmost of those.

Each merge must wait for the ranks of the two pairs that the last one made, which are seldom in the
CPU's cache. So the words of a group go in step, one merge each, and their waits overlap. A step is
three short loops: choose the pairs, join them, and rank the new ones.

A group is one linked list. Here it holds "low" and "so", with the ranks (o, w) = 2 and (l, o) = 5:

    node      0    1    2    3    4    5    6    7
    symbols  EDGE  l    o    w   EDGE  s    o   EDGE        firsts = [1, 5, 8]
    after     1    2    3    4    5    6    7
    ranks     -    5    2    -    -    -    -               of the pair that starts here

The least rank of "low" is at node 2. So that becomes "ow", after[2] and before[4] pass over node 3,
and the pairs at nodes 1 and 2 are ranked again.

One vector operation finds the least of 32 ranks. A longer word keeps levels above its ranks, where
each item is the least of 32 in the level below, so that n symbols merge in n log n time.
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.kernels.intrinsics import LEAST_BITS, LEAST_WIDTH, least, prefetch
from ray_bpe.kernels.pair_table import PairTable, expect_lookup, pair_key, pair_keys, value_of
from ray_bpe.tokenizer.words import Merges, Words

_GROUP_WORDS = 128
_EDGE = -1  # the symbol on both sides of each word
_TIED = -2  # in place of the result of a rank that merges of unlike results share
_NO_MERGE = 2 ** (31 - LEAST_BITS) - 1  # the most that `least` takes
_LOW_SYMBOLS = 256  # in most vocabularies these are the bytes
_BLOOM_BITS_PER_PAIR = 8  # at least
_BLOOM_MIX = 0x2545F4914F6CDD1D


class Ranks(NamedTuple):
    slots: Int64s  # of a `PairTable`, whose values are ranks + 1
    # Most pairs have no merge. A Bloom filter of one hash tells so, and stays in the cache.
    bloom: Bytes
    bloom_shift: int  # what is left of a hash numbers its bit
    results: Int32s  # by rank, and one more to prefetch for a word without a merge
    tied: Int64s  # the slots of a `PairTable` of results, for the ranks whose result is _TIED
    of_low: Int32s  # the ranks again, in a square with a row and column for _EDGE and low symbols


class Group(NamedTuple):
    symbols: MutInt32s
    before: MutInt32s
    after: MutInt32s
    ranks: MutInt32s  # by node, and then as many items for the levels of long words
    unranked: MutInt32s  # the nodes whose pairs have passed the filter, and wait for their ranks
    firsts: MutInt64s  # by word, and for their end: the first node
    unfinished: MutInt64s  # the words that may have another merge
    chosen: MutInt64s  # for each of those: the node of that merge
    changed: MutInt64s  # by long word, in threes: the nodes whose ranks its last merge changed

    @staticmethod
    def of(symbols: int) -> "Group":
        """Make room for words of so many symbols. Pages that no group reaches stay untouched."""
        nodes = symbols + _GROUP_WORDS + LEAST_WIDTH
        return Group(
            symbols=np.empty(nodes, np.int32),
            before=np.empty(nodes, np.int32),
            after=np.empty(nodes, np.int32),
            ranks=np.empty(2 * nodes, np.int32),
            unranked=np.empty(nodes, np.int32),
            firsts=np.empty(_GROUP_WORDS + 1, np.int64),
            unfinished=np.empty(_GROUP_WORDS, np.int64),
            chosen=np.empty(_GROUP_WORDS, np.int64),
            changed=np.empty(3 * _GROUP_WORDS, np.int64),
        )


def first_ranks(merges: Merges) -> Int64s:
    """List the ranks that can apply, ascending: of two ranks for one pair, only the first."""
    return np.sort(np.unique(pair_keys(merges[:, 0], merges[:, 1]), return_index=True)[1])


class MergeTable:
    def __init__(self, merges: Merges, shared: Int64s | None = None) -> None:
        """A merge's rank is its row. The first rows may be given lower ranks, which they share."""
        assert len(merges) < _NO_MERGE
        ranks, results = np.arange(len(merges)), np.append(merges[:, 2], _EDGE).astype(np.int32)
        if shared is not None:
            ranks[: len(shared)] = shared
            results[ranks[results[ranks] != merges[:, 2]]] = _TIED
        # In order of rank, so that the commonest pairs are found at the first probe.
        rows = first_ranks(merges)
        keys = pair_keys(merges[rows, 0], merges[rows, 1])
        bits = (_BLOOM_BITS_PER_PAIR * len(keys) + 4096).bit_length()
        bloom = np.zeros(1 << bits, np.bool_)
        bloom[(keys * _BLOOM_MIX).view(np.uint64) >> np.uint64(64 - bits)] = True
        low = rows[merges[rows, :2].max(axis=1) < _LOW_SYMBOLS]
        of_low = np.full((_LOW_SYMBOLS + 1, _LOW_SYMBOLS + 1), _NO_MERGE, np.int32)
        of_low[merges[low, 0] - _EDGE, merges[low, 1] - _EDGE] = ranks[low]
        tied = np.flatnonzero(results[ranks[rows]] == _TIED)
        self.ranks = Ranks(
            PairTable.of(keys, ranks[rows] + 1).slots,
            np.packbits(bloom, bitorder="little"),
            64 - bits,
            results,
            PairTable.of(keys[tied], merges[rows[tied], 2] + 1).slots,
            of_low.ravel(),
        )

    def apply(self, words: Words) -> Words:
        symbols, offsets = np.empty(len(words.symbols) + 1, np.int32), np.empty_like(words.offsets)
        _apply(self.ranks, Group.of(len(words.symbols)), words, symbols, offsets)
        return Words(symbols[: offsets[-1]], offsets)


@inline
def _link(group: Group, symbols: Int32s, bounds: Int64s, done: int, words: int) -> int:
    """Return the number of nodes. Node 0 is an edge, so that every word has one before it."""
    group.symbols[0], node = _EDGE, 1
    for word in range(words):
        group.firsts[word], group.unfinished[word] = node, word
        i, end = bounds[done + word], bounds[done + word + 1]
        while i < end:
            group.symbols[unsigned(node)] = symbols[unsigned(i)]
            node, i = node + 1, i + 1
        group.symbols[unsigned(node)] = _EDGE
        node += 1
    group.firsts[words] = node
    return node


@inline
def _filter(ranks: Ranks, group: Group, node: int, key: int, waiting: int) -> int:
    """Give the node's pair no merge, and let it wait for its rank if it may have one."""
    bit = unsigned(key * _BLOOM_MIX) >> unsigned(ranks.bloom_shift)
    passes = signed(ranks.bloom[bit >> unsigned(3)] >> (bit & unsigned(7))) & 1
    expect_lookup(ranks.slots, key * passes)
    group.ranks[unsigned(node)], group.unranked[unsigned(waiting)] = _NO_MERGE, node
    return int(waiting + passes)


@inline
def _first_pairs(ranks: Ranks, group: Group, nodes: int) -> int:
    """Rank all pairs if all symbols are low, or else filter them. Return the number that wait."""
    symbols, waiting, highest = group.symbols, signed(0), np.uint32(0)
    for node in range(nodes - 1):
        group.after[node], group.before[node + 1] = node + 1, node
        highest = max(highest, np.uint32(symbols[node] - _EDGE))
    for node in range(nodes - 1):
        left, right = symbols[node], symbols[node + 1]
        if highest <= _LOW_SYMBOLS:
            place = (left - _EDGE) * (_LOW_SYMBOLS + 1) + right - _EDGE
            group.ranks[node] = ranks.of_low[unsigned(place)]
        else:
            waiting = _filter(ranks, group, node, pair_key(left, right), waiting)
    return int(waiting)


@inline
def _rank_pairs(ranks: Ranks, group: Group, waiting: int) -> None:
    for i in range(waiting):
        node = unsigned(group.unranked[i])
        key = pair_key(group.symbols[node], group.symbols[unsigned(group.after[node])])
        group.ranks[node] = (value_of(ranks.slots, key) - 1) & _NO_MERGE


@inline
def _level_start(group: Group, first: int, size: int, level: int) -> int:
    """Level 0 is the ranks. The others lie in the second half of that array, each in its gap."""
    return first + (len(group.symbols) + (size >> level) if level else 0)


@inline
def _least_of_block(group: Group, first: int, size: int, level: int, block: int) -> int:
    count = ((size - 1) >> LEAST_BITS * level) + 1 - block * LEAST_WIDTH
    start = _level_start(group, first, size, level) + block * LEAST_WIDTH
    return int(least(group.ranks, start, count))


@inline
def _update_levels(group: Group, first: int, size: int, block: int) -> None:
    """Set the items above a word's ranks from `LEAST_WIDTH * block` on, which have changed."""
    level = signed(0)
    while (size - 1) >> LEAST_BITS * (level + 1):
        rank = _least_of_block(group, first, size, level, block) >> LEAST_BITS
        group.ranks[_level_start(group, first, size, level + 1) + block] = rank
        level, block = level + 1, block >> LEAST_BITS


@inline
def _choose_in_long(group: Group, word: int, first: int, size: int, is_new: bool) -> int:
    """Bring the word's levels up to date, and follow them down to its least rank."""
    updated = -1
    for i in range((size - 1) // LEAST_WIDTH + 1 if is_new else 3):
        block = i if is_new else max(group.changed[3 * word + i] - first, 0) >> LEAST_BITS
        if block != updated:
            _update_levels(group, first, size, block)
        updated = block
    level = place = signed(0)
    while (size - 1) >> LEAST_BITS * (level + 1):
        level += 1
    while level >= 0:
        lane = _least_of_block(group, first, size, level, place) & LEAST_WIDTH - 1
        level, place = level - 1, place * LEAST_WIDTH + lane
    node = group.changed[3 * word + 1] = first + place
    group.changed[3 * word], group.changed[3 * word + 2] = group.before[node], group.after[node]
    return int(node)


@inline
def _choose_pairs(results: Int32s, group: Group, words: int, is_new: bool) -> int:
    """Keep the unfinished words that have a merge, and return their number."""
    kept = 0
    for i in range(words):
        word = group.unfinished[i]
        first = group.firsts[unsigned(word)]
        size = group.firsts[unsigned(word + 1)] - first - 1
        if size > LEAST_WIDTH:
            node = _choose_in_long(group, word, first, size, is_new)
            rank = group.ranks[node]
        else:
            best = least(group.ranks, first, size)
            node, rank = first + (best & LEAST_WIDTH - 1), best >> LEAST_BITS
        group.unfinished[unsigned(kept)], group.chosen[unsigned(kept)] = word, node
        kept += rank != _NO_MERGE
        prefetch(results, min(rank, len(results) - 1))
    return kept


@inline
def _join_pairs(ranks: Ranks, group: Group, words: int) -> int:
    """Return the number of new pairs that wait for their ranks."""
    waiting = signed(0)
    for i in range(words):
        node = group.chosen[i]
        previous, absorbed = group.before[unsigned(node)], group.after[unsigned(node)]
        following = group.after[unsigned(absorbed)]
        made = signed(ranks.results[unsigned(group.ranks[unsigned(node)])])
        if made == _TIED:
            made = value_of(ranks.tied, pair_key(group.symbols[node], group.symbols[absorbed])) - 1
        group.symbols[unsigned(node)] = made
        group.after[unsigned(node)], group.before[unsigned(following)] = following, node
        group.ranks[unsigned(absorbed)] = _NO_MERGE
        key = pair_key(group.symbols[unsigned(previous)], made)
        waiting = _filter(ranks, group, signed(previous), key, waiting)
        key = pair_key(made, group.symbols[unsigned(following)])
        waiting = _filter(ranks, group, node, key, waiting)
    return int(waiting)


@inline
def _unlink(group: Group, nodes: int, merged: MutInt32s, offsets: MutInt64s, word: int) -> None:
    """Append the symbols that are left. An edge is written too, and then overwritten."""
    node, count = 0, offsets[word]
    while node < nodes - 1:
        node = group.after[unsigned(node)]
        symbol = merged[unsigned(count)] = group.symbols[unsigned(node)]
        offsets[unsigned(word + 1)] = count
        count, word = count + (symbol != _EDGE), word + (symbol == _EDGE)


def _merge_words(
    ranks: Ranks, group: Group, given: Words, merged: MutInt32s, offsets: MutInt64s
) -> None:
    """`merged` needs one item more than the words have symbols."""
    symbols, bounds = given
    offsets[0] = 0
    for done in range(0, len(bounds) - 1, _GROUP_WORDS):
        words, is_new = min(_GROUP_WORDS, len(bounds) - 1 - done), True
        nodes = _link(group, symbols, bounds, done, words)
        waiting = _first_pairs(ranks, group, nodes)
        while words:
            _rank_pairs(ranks, group, waiting)
            words, is_new = _choose_pairs(ranks.results, group, words, is_new), False
            waiting = _join_pairs(ranks, group, words)
        _unlink(group, nodes, merged, offsets, done)


# The encoder runs the same code within its own kernel.
_apply, merge_words = kernel(_merge_words), inline(_merge_words)
