"""Finds added tokens in text. The leftmost match wins, and of those the longest.

It follows Hugging Face in two odd details. A `single_word` match that is refused still hides the
matches that overlap it. And the search goes on from a token's own end, so that another token may
match within the whitespace that `rstrip` swallowed.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import NONE, ONE, STRIDE, Mask, trailing_zeros, unsigned
from ray_bpe.kernels.intrinsics import range_mask
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import code_point_at, previous_start
from ray_bpe.pretokenize.classes import flag_table
from ray_bpe.pretokenize.pieces import ADDED, NO_TOKEN, SPECIAL, TEXT, AddedToken, Pieces

WHITESPACE, WORD = 1, 2  # the classes of characters that a token's rules ask about
_LSTRIP, _RSTRIP, _SINGLE_WORD = 1, 2, 4
_MOST_PREFIXES = 8
_DEAD, _ROOT = 0, 1
_ALL_TEXT = np.empty(0, np.int64)  # in place of each piece's token


class Trie(NamedTuple):
    columns: Bytes  # by byte; all bytes that no token holds share one column
    width: int  # the number of columns
    children: Int32s  # node n goes on to children[n * width + column], which may be _DEAD
    tokens: Int32s  # by node: the token that ends there, or NO_TOKEN
    prefixes: Int64s  # in fours: the lowest and highest first byte of some tokens, and second byte


class _Rules(NamedTuple):
    flags: Bytes  # by token: _LSTRIP, _RSTRIP and _SINGLE_WORD
    classes: Bytes  # by code point; empty if no token has a flag


class _Found(NamedTuple):
    bounds: MutInt64s  # the new pieces' offsets; a token's piece includes what it swallowed
    tokens: MutInt64s
    firsts: MutInt64s  # for each old piece, and for their end: the index of the next new piece


class TokenFinder:
    """Looks for the keys of `spellings`, whose values are indices into `tokens`."""

    def __init__(self, tokens: tuple[AddedToken, ...], spellings: Mapping[bytes, int]) -> None:
        self.spellings, self.longest = spellings, max(map(len, spellings), default=0)
        self._trie = make_trie(spellings)
        flags = [
            t.lstrip * _LSTRIP | t.rstrip * _RSTRIP | t.single_word * _SINGLE_WORD for t in tokens
        ]
        self.classes = _character_classes() if any(flags) else np.empty(0, np.uint8)
        self._rules = _Rules(np.array(flags, np.uint8), self.classes)
        # NO_TOKEN indexes the last item.
        self._kinds = np.array([*(SPECIAL if token.special else ADDED for token in tokens), TEXT])
        self._contents = Strings.of_texts(token.content for token in tokens)
        self._respells = any(
            flags[i] & (_LSTRIP | _RSTRIP) or spelling != tokens[i].content.encode()
            for spelling, i in spellings.items()
        )
        self._bytes_per_piece = 256 if all(token.special for token in tokens) else 8

    def separate(self, documents: Strings) -> Pieces:
        return self._separate(documents, _ALL_TEXT, documents.offsets)

    def separate_further(self, pieces: Pieces) -> Pieces:
        """Divide the pieces that are text, and keep the tokens that were found before."""
        return self._separate(pieces.strings, pieces.tokens, pieces.documents)

    def _separate(self, old: Strings, old_tokens: Int64s, documents: Int64s) -> Pieces:
        data, offsets = old
        firsts = np.empty(len(offsets), np.int64)
        needed, capacity = 8 + len(offsets) + old.total_bytes // self._bytes_per_piece, 0
        while needed > capacity:
            capacity = needed
            bounds, tokens = np.empty(capacity + 1, np.int64), np.empty(capacity, np.int64)
            found = _Found(bounds, tokens, firsts)
            needed = _separate(data, offsets, old_tokens, self._trie, self._rules, found)
        strings, tokens = Strings(data, bounds[: needed + 1]), tokens[:needed]
        if self._respells and len(matched := np.flatnonzero(tokens != NO_TOKEN)):
            strings = strings.replace(matched, self._contents, tokens[matched])
            documents = strings.offsets[firsts[np.searchsorted(offsets, documents)]]
        return Pieces(strings, self._kinds[tokens], tokens, documents)

    def occurrences(self, data: bytes) -> tuple[Int64s, Int64s, Int64s]:
        """Return the start, end and index of the longest token at each place where one starts."""
        ends, tokens = np.empty((2, len(data)), np.int64)
        _match_everywhere(np.frombuffer(data, np.uint8), self._trie, ends, tokens)
        starts = np.flatnonzero(tokens != NO_TOKEN)
        return starts, ends[starts], tokens[starts]


def make_trie(spellings: Mapping[bytes, int]) -> Trie:
    used = sorted(set(b"".join(spellings)))  # UTF-8 never has all 256
    columns = np.zeros(256, np.uint8)
    columns[used] = range(1, len(used) + 1)
    nodes = {b"": _ROOT}
    for spelling in spellings:
        for length in range(1, len(spelling) + 1):
            nodes.setdefault(spelling[:length], _ROOT + len(nodes))
    children = np.full((_ROOT + len(nodes), len(used) + 1), _DEAD, np.int32)
    tokens = np.full(len(children), NO_TOKEN, np.int32)
    for prefix, node in nodes.items():
        if prefix:
            children[nodes[prefix[:-1]], columns[prefix[-1]]] = node
            tokens[node] = spellings.get(prefix, NO_TOKEN)
    return Trie(columns, len(used) + 1, children.ravel(), tokens, _prefixes(spellings))


def _prefixes(spellings: Mapping[bytes, int]) -> Int64s:
    """Each prefix costs time at every stride, so many are widened into one."""
    prefixes = {(s[0], s[0], s[1], s[1]) if len(s) > 1 else (s[0], s[0], 0, 255) for s in spellings}
    if len(prefixes) > _MOST_PREFIXES:
        first, _, low, high = zip(*prefixes, strict=True)
        prefixes = {(min(first), max(first), min(low), max(high))}
    return np.array(sorted(prefixes), np.int64).ravel()


@functools.cache
def _character_classes() -> Bytes:
    return flag_table({WHITESPACE: r"\p{White_Space}", WORD: r"\w"})


@inline
def candidates_at(data: Bytes, start: int, prefixes: Int64s) -> Mask:
    """Mark where, in the next stride, the first two bytes of a token may stand."""
    if start + STRIDE >= len(data):
        return ~NONE
    found = NONE
    for i in range(len(prefixes) // 4):
        first = range_mask(data, start, prefixes[4 * i], prefixes[4 * i + 1])
        found |= first & range_mask(data, start + 1, prefixes[4 * i + 2], prefixes[4 * i + 3])
    return found


@inline
def longest_match(data: Bytes, start: int, end: int, trie: Trie) -> tuple[int, int]:
    """Return the token that starts here, or NO_TOKEN, and its end."""
    node, token, token_end = _ROOT, NO_TOKEN, start
    for position in range(start, end):
        node = trie.children[unsigned(node * trie.width + trie.columns[data[unsigned(position)]])]
        if node == _DEAD:
            break
        if trie.tokens[unsigned(node)] != NO_TOKEN:
            token, token_end = trie.tokens[unsigned(node)], position + 1
    return token, token_end


@inline
def _next_match(data: Bytes, start: int, end: int, trie: Trie) -> tuple[int, int, int]:
    """Return the next token, or NO_TOKEN, with its start and end."""
    while start < end:
        candidates = candidates_at(data, start, trie.prefixes)
        while candidates:
            position = start + trailing_zeros(candidates)
            token, token_end = longest_match(data, position, end, trie)
            if token != NO_TOKEN:
                return token, position, token_end
            candidates &= candidates - ONE
        start += STRIDE
    return NO_TOKEN, end, end


@inline
def _class_at(data: Bytes, position: int, rules: _Rules) -> int:
    return int(rules.classes[code_point_at(data, position)[0]])


@inline
def _touches_word(data: Bytes, first: int, last: int, start: int, end: int, rules: _Rules) -> bool:
    if first > start and _class_at(data, previous_start(data, first), rules) == WORD:
        return True
    return last < end and _class_at(data, last, rules) == WORD


@inline
def _strip_left(data: Bytes, position: int, limit: int, rules: _Rules) -> int:
    while position > limit and _class_at(data, previous_start(data, position), rules) == WHITESPACE:
        position = previous_start(data, position)
    return max(position, limit)


@inline
def _strip_right(data: Bytes, position: int, limit: int, rules: _Rules) -> int:
    while position < limit and _class_at(data, position, rules) == WHITESPACE:
        position = code_point_at(data, position)[1]
    return position


@inline
def _append(found: _Found, count: int, end: int, token: int) -> int:
    if count < len(found.tokens):
        found.bounds[count + 1], found.tokens[count] = end, token
    return count + 1


@inline
def _separate_text(
    data: Bytes, start: int, end: int, trie: Trie, rules: _Rules, found: _Found, count: int
) -> int:
    done = searched = start
    while searched < end:
        token, first, searched = _next_match(data, searched, end, trie)
        if token == NO_TOKEN:
            break
        flags, last = rules.flags[token], searched
        if flags & _SINGLE_WORD and _touches_word(data, first, last, start, end, rules):
            continue
        if flags & _LSTRIP:
            first = _strip_left(data, first, done, rules)
        if flags & _RSTRIP:
            last = _strip_right(data, max(last, done), end, rules)
        if done < first:
            count = _append(found, count, first, NO_TOKEN)
        if first < last:
            count, done = _append(found, count, last, token), last
    return _append(found, count, end, NO_TOKEN) if done < end else count


@kernel
def _separate(
    data: Bytes, offsets: Int64s, tokens: Int64s, trie: Trie, rules: _Rules, found: _Found
) -> int:
    """Return the number of new pieces, of which only those that fit are written."""
    found.bounds[0], count = offsets[0], 0
    for piece in range(len(offsets) - 1):
        found.firsts[piece] = count
        start, end = offsets[piece], offsets[piece + 1]
        if not len(tokens) or tokens[piece] == NO_TOKEN:
            count = _separate_text(data, start, end, trie, rules, found, count)
        else:
            count = _append(found, count, end, tokens[piece])
    found.firsts[len(offsets) - 1] = count
    return count


@kernel
def _match_everywhere(data: Bytes, trie: Trie, ends: MutInt64s, tokens: MutInt64s) -> None:
    for start in range(len(data)):
        tokens[start], ends[start] = longest_match(data, start, len(data), trie)
