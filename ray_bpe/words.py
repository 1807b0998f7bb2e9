"""Words as sequences of 32-bit symbols: how text becomes symbols, and how merges apply to them.

The encoder and the shards share this code. For the encoder, symbols are token ids.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt32s, MutInt64s, kernel, step
from ray_bpe.jit.intrinsics import signed, unsigned
from ray_bpe.pair_table import END, PairTable, pair_key, pair_keys, value_of
from ray_bpe.pretokenize.classes import code_point_at
from ray_bpe.strings import Strings

SYMBOL_BYTES = 4
_NO_MERGE = 2**63 - 1
_LONGEST_WITHOUT_TREE = 64  # up to here, reading all leaves beats keeping their parents

Merges = NDArray[np.int64]  # one row a merge, by rank: left, right, result, count
NO_MERGES = np.empty((0, 4), np.int64)


class Words(NamedTuple):
    symbols: Int32s
    offsets: Int64s  # word i is symbols[offsets[i]:offsets[i + 1]]

    @staticmethod
    def from_strings(strings: Strings) -> "Words":
        offsets = (strings.offsets - strings.offsets[0]) // SYMBOL_BYTES
        return Words(strings.joined().view(np.int32), offsets)

    def as_strings(self) -> Strings:
        return Strings(self.symbols.view(np.uint8), self.offsets * SYMBOL_BYTES)


class Alphabet(NamedTuple):
    """The symbols that words start as."""

    of_byte: Int32s
    of_character: Int32s  # by code point; one that is past the end, or -1, starts as its bytes

    @staticmethod
    def of(tokens: Mapping[bytes, int], characters: Mapping[int, int]) -> "Alphabet":
        of_character = np.full(max(characters, default=-1) + 1, -1, np.int32)
        of_character[list(characters)] = list(characters.values())
        return Alphabet(np.array([tokens[bytes([b])] for b in range(256)], np.int32), of_character)

    def spell(self, strings: Strings, *, ended: bool = False) -> Words:
        """With `ended`, END follows each word."""
        symbols = np.empty(strings.total_bytes + ended * strings.size, np.int32)
        offsets = np.empty(strings.size + 1, np.int64)
        _spell(*strings, *self, ended, symbols, offsets)
        return Words(symbols[: offsets[-1]], offsets)


class MergeTable:
    """Applies merges: of the pairs in a word, always the lowest rank, and the leftmost of those."""

    def __init__(self, merges: Merges) -> None:
        keys, ranks = np.unique(pair_keys(merges[:, 0], merges[:, 1]), return_index=True)
        self._ranks = PairTable.of(keys, ranks + 1)
        self._results = merges[:, 2].astype(np.int32)

    def apply(self, words: Words) -> Words:
        longest = len(words.symbols)  # pages that no word reaches are never touched
        word = _Word(
            np.empty(longest, np.int32),
            np.empty(longest + 1, np.int32),
            np.empty(longest, np.int32),
            np.empty(2 * longest + 2, np.int64),
        )
        symbols, offsets = np.empty_like(words.symbols), np.empty_like(words.offsets)
        _apply(self._ranks.slots, self._results, *words, word, symbols, offsets)
        return Words(symbols[: offsets[-1]], offsets)


@kernel
def _spell(
    data: Bytes,
    bounds: Int64s,
    of_byte: Int32s,
    of_character: Int32s,
    ended: bool,
    symbols: MutInt32s,
    offsets: MutInt64s,
) -> None:
    count = offsets[0] = 0
    for word in range(1, len(bounds)):
        position, end = bounds[word - 1], bounds[word]
        while position < end:
            symbol, after = of_byte[data[unsigned(position)]], position + 1
            if len(of_character) and data[unsigned(position)] >= 0xC0:
                code_point, character_end = code_point_at(data, position)
                if code_point < len(of_character) and of_character[code_point] >= 0:
                    symbol, after = of_character[code_point], character_end
            symbols[unsigned(count)] = symbol
            count, position = count + 1, after
        if ended:
            symbols[count] = END
            count += 1
        offsets[word] = count


class _Word(NamedTuple):
    """A linked list under a tournament tree, so that n symbols merge in n log n time."""

    symbols: MutInt32s
    before: MutInt32s  # -1 at the start
    after: MutInt32s  # the word's length at the end
    tree: MutInt64s  # leaf length + i is (rank, i) for the pair at i; a parent is the lesser child


@step
def _leaf(ranks: Int64s, word: _Word, length: int, position: int) -> int:
    right = word.after[unsigned(position)]
    if right == length:
        return _NO_MERGE
    key = pair_key(word.symbols[unsigned(position)], word.symbols[unsigned(right)])
    rank = value_of(ranks, key)
    return (rank - 1) << 32 | position if rank else _NO_MERGE


@step
def _set_leaf(tree: MutInt64s, length: int, position: int, value: int) -> None:
    node = length + position
    tree[unsigned(node)] = value
    while length > _LONGEST_WITHOUT_TREE and node > 1:
        value = min(value, tree[unsigned(node ^ 1)])
        node >>= 1
        tree[unsigned(node)] = value


@step
def _least_leaf(tree: MutInt64s, length: int) -> int:
    if length > _LONGEST_WITHOUT_TREE:
        return int(tree[1])
    least, node = _NO_MERGE, length
    while node < 2 * length:
        least, node = min(least, tree[unsigned(node)]), node + 1
    return least


@step
def _load(ranks: Int64s, word: _Word, symbols: Int32s, start: int, length: int) -> None:
    for i in range(length):
        word.symbols[i], word.before[i], word.after[i] = symbols[unsigned(start + i)], i - 1, i + 1
    for i in range(length):
        word.tree[unsigned(length + i)] = _leaf(ranks, word, length, i)
    node = length - 1
    while length > _LONGEST_WITHOUT_TREE and node > 0:
        word.tree[node] = min(word.tree[2 * node], word.tree[2 * node + 1])
        node -= 1


@step
def _merge_fully(ranks: Int64s, results: Int32s, word: _Word, length: int) -> None:
    while True:
        least = _least_leaf(word.tree, length)
        if least == _NO_MERGE:
            return
        position = least & 0xFFFFFFFF
        absorbed, before = signed(word.after[position]), signed(word.before[position])
        word.symbols[position] = results[least >> 32]
        word.after[position] = word.after[unsigned(absorbed)]
        word.before[unsigned(word.after[position])] = position
        _set_leaf(word.tree, length, absorbed, signed(_NO_MERGE))
        _set_leaf(word.tree, length, position, _leaf(ranks, word, length, position))
        if before >= 0:
            _set_leaf(word.tree, length, before, _leaf(ranks, word, length, before))


@kernel
def _apply(
    ranks: Int64s,
    results: Int32s,
    symbols: Int32s,
    bounds: Int64s,
    word: _Word,
    merged: MutInt32s,
    offsets: MutInt64s,
) -> None:
    count = offsets[0] = 0
    for i in range(1, len(bounds)):
        length = bounds[i] - bounds[i - 1]
        _load(ranks, word, symbols, bounds[i - 1], length)
        _merge_fully(ranks, results, word, length)
        position = 0
        while position < length:
            merged[unsigned(count)] = word.symbols[unsigned(position)]
            count, position = count + 1, word.after[unsigned(position)]
        offsets[i] = count
