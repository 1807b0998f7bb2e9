"""This module applies merges to words: always the pair of lowest rank, and the leftmost of those.

Each merge must wait for the ranks of the two pairs that the last one made, which are seldom in the
CPU's cache. So a group of words takes turns, one merge each, and their waits overlap.

A group is one linked list. Here it holds "low" and "so", with the ranks (o, w) = 2 and (l, o) = 5:

    node      0    1    2    3    4    5    6    7
    symbols  END   l    o    w   END   s    o   END
    after     1    2    3    4    5    6    7           firsts = [0, 4, 7]
    leaf      -   5,1  2,2   -    -    -    -           rank,node of the pair that starts here

The least leaf of "low" is 2,2. So node 2 becomes "ow", after[2] and before[4] pass over node 3,
and the leaves of nodes 1 and 2 are looked up again.

A word of `size` nodes owns 2 × size places of `trees`, from twice its first node. The second half
is its leaves. A long word keeps a tournament in the first half, where place p is the lesser of
places 2p and 2p + 1, so that place 1 is the next merge. If "low" were long:

    place     0    1    2    3  |  4    5    6    7
    trees         2,2  5,1  2,2 |  -   5,1  2,2   -
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.kernels.intrinsics import LEAST_WIDTH, ONE, least, signed, trailing_zeros, unsigned
from ray_bpe.kernels.jit import Int32s, Int64s, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.kernels.pair_table import END, PairTable, expect_lookup, pair_key, pair_keys, value_of
from ray_bpe.tokenizer.words import Merges, Words

_GROUP_WORDS = 32  # fewer than the bits of a mask
_LOW_SYMBOLS = 256  # in most vocabularies these are the bytes, which words start as
_NO_MERGE = 2**63 - 1
_MOST_FLAT_LEAVES = 96  # up to here, reading all leaves beats keeping their parents


class Group(NamedTuple):
    """Words as one linked list, with END on both sides of each.

    Each node has a leaf: the (rank, node) of the pair that it starts. A long word keeps a
    tournament over its leaves, each parent the lesser child, so n symbols merge in n log n time.
    """

    symbols: MutInt32s
    before: MutInt32s
    after: MutInt32s
    trees: MutInt64s
    firsts: MutInt64s  # by word: the END before it
    latest: MutInt64s  # by word: the node that its last merge made

    @staticmethod
    def of(symbols: int) -> "Group":
        """Make room for words of so many symbols. Pages that no group reaches stay untouched."""
        nodes = symbols + _GROUP_WORDS + 1
        return Group(
            symbols=np.empty(nodes, np.int32),
            before=np.empty(nodes, np.int32),
            after=np.empty(nodes, np.int32),
            trees=np.empty(2 * nodes + LEAST_WIDTH, np.int64),
            firsts=np.empty(_GROUP_WORDS + 1, np.int64),
            latest=np.empty(_GROUP_WORDS, np.int64),
        )


class Ranks(NamedTuple):
    slots: MutInt64s  # of a `PairTable`, whose values are ranks + 1
    low: MutInt32s  # the same for pairs of low symbols, in a table that stays in the CPU's cache
    results: MutInt32s  # by rank


def first_ranks(merges: Merges) -> Int64s:
    """List the ranks that can apply, ascending: of two ranks for one pair, only the first."""
    return np.sort(np.unique(pair_keys(merges[:, 0], merges[:, 1]), return_index=True)[1])


class MergeTable:
    def __init__(self, merges: Merges) -> None:
        # In order of rank, so that the commonest pairs are found at the first probe.
        ranks = first_ranks(merges)
        keys = pair_keys(merges[ranks, 0], merges[ranks, 1])
        slots = PairTable.of(keys, ranks + 1, 2 * len(ranks)).slots
        self.ranks = Ranks(
            slots, np.zeros(_LOW_SYMBOLS**2, np.int32), merges[:, 2].astype(np.int32)
        )
        low = ranks[merges[ranks, :2].max(axis=1) < _LOW_SYMBOLS]
        self.ranks.low[merges[low, 0] * _LOW_SYMBOLS + merges[low, 1]] = low + 1

    def apply(self, words: Words) -> Words:
        symbols, offsets = np.empty_like(words.symbols), np.empty_like(words.offsets)
        _apply(self.ranks, Group.of(len(symbols)), *words, symbols, offsets)
        return Words(symbols[: offsets[-1]], offsets)


@inline
def _pair_at(group: Group, node: int) -> int:
    right = group.after[unsigned(node)]
    return pair_key(group.symbols[unsigned(node)], group.symbols[unsigned(right)])


@inline
def _packed(rank: int, node: int) -> int:
    """Make a leaf. The rank -1, of a pair without one, sets every bit, giving _NO_MERGE."""
    return (rank << 32 | node | rank >> 63) & _NO_MERGE


@inline
def _leaf(ranks: Int64s, group: Group, node: int) -> int:
    return _packed(value_of(ranks, _pair_at(group, node)) - 1, node)


@inline
def _tree_of(group: Group, word: int) -> tuple[int, int, int]:
    """Return where the word's places start in `trees`, its first node and its number of nodes."""
    first = group.firsts[unsigned(word)]
    return 2 * first, first, group.firsts[unsigned(word + 1)] - first


@inline
def _set_leaf(group: Group, word: int, node: int, value: int) -> None:
    origin, first, size = _tree_of(group, word)
    place = size + node - first
    group.trees[unsigned(origin + place)] = value
    while size > _MOST_FLAT_LEAVES and place > 1:
        value = min(value, group.trees[unsigned(origin + (place ^ 1))])
        place >>= 1
        group.trees[unsigned(origin + place)] = value


@inline
def _least_leaf(group: Group, word: int) -> int:
    origin, _, size = _tree_of(group, word)
    if size > _MOST_FLAT_LEAVES:
        return int(group.trees[origin + 1])
    found, place = _NO_MERGE, size
    while place < 2 * size:
        found = min(found, least(group.trees, origin + place, 2 * size - place))
        place += LEAST_WIDTH
    return found


@inline
def _link(group: Group, symbols: Int32s, bounds: Int64s) -> None:
    node = group.firsts[0] = 0
    group.symbols[0] = END
    for word in range(1, len(bounds)):
        for i in range(bounds[word - 1], bounds[word]):
            node += 1
            group.symbols[unsigned(node)] = symbols[unsigned(i)]
        node += 1
        group.symbols[node], group.firsts[word] = END, node
    for i in range(node + 1):
        group.before[i], group.after[i] = i - 1, i + 1


@inline
def _plant_tree(ranks: Int64s, low_ranks: Int32s, group: Group, word: int) -> None:
    origin, first, size = _tree_of(group, word)
    group.trees[origin + size] = group.trees[origin + 2 * size - 1] = _NO_MERGE  # beside END
    for node in range(first + 1, first + size - 1):
        left, right = group.symbols[unsigned(node)], group.symbols[unsigned(node + 1)]
        if 0 <= left | right < _LOW_SYMBOLS:
            value = signed(low_ranks[unsigned(left * _LOW_SYMBOLS + right)])
        else:
            value = value_of(ranks, pair_key(left, right))
        group.trees[unsigned(origin + size + node - first)] = _packed(value - 1, node)
    place = size - 1
    while size > _MOST_FLAT_LEAVES and place > 0:
        child = origin + 2 * place
        group.trees[origin + place] = min(group.trees[child], group.trees[child + 1])
        place -= 1


@inline
def _merge_once(ranks: Int64s, results: Int32s, group: Group, word: int) -> bool:
    """Apply the word's best merge, if it has one. The caller ranks the two new pairs."""
    best = _least_leaf(group, word)
    if best == _NO_MERGE:
        return False
    node = group.latest[unsigned(word)] = best & 0xFFFFFFFF
    absorbed = signed(group.after[unsigned(node)])
    following = group.after[unsigned(absorbed)]
    group.symbols[unsigned(node)] = results[unsigned(best >> 32)]
    group.after[unsigned(node)], group.before[unsigned(following)] = following, node
    _set_leaf(group, word, absorbed, signed(_NO_MERGE))
    expect_lookup(ranks, _pair_at(group, node))
    expect_lookup(ranks, _pair_at(group, signed(group.before[unsigned(node)])))
    return True


@inline
def _merge_fully(ranks: Int64s, results: Int32s, group: Group, words: int) -> None:
    unfinished = (ONE << words) - ONE
    while unfinished:
        waiting = unfinished
        while waiting:
            word, waiting = trailing_zeros(waiting), waiting & (waiting - ONE)
            if not _merge_once(ranks, results, group, word):
                unfinished ^= ONE << word
        waiting = unfinished
        while waiting:
            word, waiting = trailing_zeros(waiting), waiting & (waiting - ONE)
            made = group.latest[unsigned(word)]
            for node in (made, signed(group.before[unsigned(made)])):
                _set_leaf(group, word, node, _leaf(ranks, group, node))


def _merge_words(
    ranks: Ranks,
    group: Group,
    symbols: Int32s,
    bounds: Int64s,
    merged: MutInt32s,
    offsets: MutInt64s,
) -> None:
    """`merged` may be `symbols` itself."""
    count = offsets[0] = 0
    for done in range(0, len(bounds) - 1, _GROUP_WORDS):
        words = min(_GROUP_WORDS, len(bounds) - 1 - done)
        _link(group, symbols, bounds[done : done + words + 1])
        for word in range(words):
            _plant_tree(ranks.slots, ranks.low, group, word)
        _merge_fully(ranks.slots, ranks.results, group, words)
        for word in range(words):
            node = group.after[group.firsts[word]]
            while node < group.firsts[word + 1]:
                merged[unsigned(count)] = group.symbols[unsigned(node)]
                count, node = count + 1, group.after[unsigned(node)]
            offsets[done + word + 1] = count


_apply, merge_words = kernel(_merge_words), inline(_merge_words)
