"""The ordinary sequential trainer, with postings and a heap. It picks every merge.

All occurrences of a pair appear at once, when the younger of its symbols is made. After that its
count only falls. So its postings are written once, in order of position, and a pair that starts
below the threshold needs neither postings nor a place in the heap.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from ray_bpe.bpe.core.eligibility import (
    SpellingHashes,
    hash_and_suspect,
    joined_piece,
    joined_shape,
)
from ray_bpe.bpe.core.heap import FIRST_SEEN, Heap, pop, push
from ray_bpe.jit import Int32s, Int64s, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.jit.loader import Array
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.kernels.intrinsics import copy_bytes, prefetch
from ray_bpe.kernels.pair_table import END, pair_key

# A symbol in a linked list. `pair` is the pair that it starts, and `weight` its word's count.
NODE = np.dtype(
    [("weight", "i8"), ("symbol", "i4"), ("pair", "i4"), ("before", "i4"), ("after", "i4")]
)
# Its postings are postings[first:end]. While a new pair is being counted, `end` is their number.
PAIR = np.dtype([("total", "i8"), ("left", "i4"), ("right", "i4"), ("first", "i4"), ("end", "i4")])
NO_PAIR = 0
NOT_POSTED = -1
# The items of `Window.used`. The last two are pairs: the one that Python may refuse, and one that
# it has let pass.
PAIRS, _POSTINGS, MERGES, TOKEN_BYTES, SUSPECT, CLEARED, _COUNTERS = range(7)
# Why `learn` returns.
DONE, NEEDS_SPELLING_ROOM, MAY_BE_REFUSED, TOO_MANY_BYTES = range(4)
_PREFETCH_DISTANCE = 16


class Window(NamedTuple):
    nodes: Annotated[Any, Array(NODE, is_written=True)]  # END stands on both sides of each word
    pairs: Annotated[Any, Array(PAIR, is_written=True)]
    postings: MutInt32s  # positions; one is stale if its node now starts another pair
    fresh: MutInt32s  # scratch: the positions of pairs that are not posted yet
    pair_before: MutInt32s  # by symbol: the latest pair of it and a new symbol
    pair_after: MutInt32s  # by symbol: the latest pair of a new symbol and it
    lengths: MutInt64s  # by symbol
    shapes: MutInt64s  # by symbol, as in `WordLimit`; they stay 0 if there is no such limit
    pieces: MutInt64s  # by symbol, the shapes of `PieceLimit`; empty if there is no such limit
    hashes: SpellingHashes
    used: MutInt64s  # counters, by the names above
    threshold: int
    last_tied: int  # see `Threshold`
    max_token_length: int
    largest_shape: int
    largest_piece: int
    has_vetoes: int
    max_vocab_bytes: int


def first_counters() -> MutInt64s:
    used = np.zeros(_COUNTERS, np.int64)
    used[PAIRS] = NO_PAIR + 1
    return used


@inline
def _count_occurrence(window: Window, position: int, number: int, fresh: int) -> int:
    node, pair = window.nodes[unsigned(position)], window.pairs[unsigned(number)]
    node.pair = number
    pair.left, pair.right = node.symbol, window.nodes[unsigned(node.after)].symbol
    pair.total += node.weight
    pair.end += 1
    window.fresh[unsigned(fresh)] = position
    return fresh + 1


@inline
def _put_node(window: Window, position: int, symbol: int, weight: int) -> None:
    node = window.nodes[unsigned(position)]
    node.weight, node.symbol, node.pair = weight, symbol, NO_PAIR
    node.before, node.after = position - 1, position + 1


@kernel
def link(window: Window, symbols: Int32s, offsets: Int64s, counts: Int64s) -> int:
    """Make the nodes, and list the position of each pair as fresh. Return how many there are."""
    fresh = 0
    for word in range(len(counts)):
        _put_node(window, offsets[word] + word, signed(END), signed(0))
        for i in range(offsets[word], offsets[word + 1]):
            _put_node(window, i + word + 1, signed(symbols[unsigned(i)]), counts[word])
            window.fresh[unsigned(fresh)] = i + word + 1
            fresh += i + 1 < offsets[word + 1]
    _put_node(window, len(window.nodes) - 1, signed(END), signed(0))
    return fresh


@kernel
def list_keys(window: Window, first: int, keys: MutInt64s) -> None:
    """Write the keys of the fresh pairs from `first` on."""
    for i in range(len(keys)):
        position = window.fresh[unsigned(first + i)]
        left, right = window.nodes[unsigned(position)], window.nodes[unsigned(position + 1)]
        keys[i] = pair_key(left.symbol, right.symbol)


@kernel
def count_numbered(window: Window, first: int, numbers: Int64s, first_number: int) -> None:
    """Count the fresh pairs from `first` on, whose numbers are counted from `first_number`."""
    for i in range(len(numbers)):
        position = signed(window.fresh[unsigned(first + i)])
        _count_occurrence(window, position, first_number + numbers[i], first + i)


@inline
def _is_admitted(window: Window, pair: Any) -> bool:
    is_early_in_tie = signed(pair.left) << 32 | pair.right <= window.last_tied
    return bool(pair.total + is_early_in_tie > window.threshold)


@inline
def _is_eligible(window: Window, pair: Any) -> bool:
    left, right = unsigned(pair.left), unsigned(pair.right)
    pieces = window.pieces
    if len(pieces) and joined_piece(pieces[left], pieces[right]) > window.largest_piece:
        return False
    return bool(
        window.lengths[left] + window.lengths[right] <= window.max_token_length
        and joined_shape(window.shapes[left], window.shapes[right]) <= window.largest_shape
    )


@inline
def enqueue(window: Window, heap: Heap, number: int) -> None:
    pair = window.pairs[unsigned(number)]
    tie = signed(pair.left) << 32 | pair.right
    if heap.tie_rule == FIRST_SEEN:
        while window.nodes[window.postings[pair.first]].pair != number:
            pair.first += 1
        tie = signed(window.postings[pair.first])
    push(heap, (pair.total, tie, number))


@inline
def give_postings(window: Window, first_new: int, fresh: int) -> None:
    """Give postings to those new pairs that could win."""
    for number in range(first_new, window.used[PAIRS]):
        pair = window.pairs[unsigned(number)]
        if _is_admitted(window, pair) and _is_eligible(window, pair):
            pair.first = window.used[_POSTINGS]
            window.used[_POSTINGS] += pair.end
            pair.end = pair.first
        else:
            pair.first = NOT_POSTED
    for i in range(fresh):
        node = window.nodes[unsigned(window.fresh[i])]
        pair = window.pairs[unsigned(node.pair)]
        if pair.first == NOT_POSTED:
            node.pair = NO_PAIR
        else:
            window.postings[unsigned(pair.end)] = window.fresh[i]
            pair.end += 1


@inline
def _post(window: Window, heap: Heap, first_new: int, fresh: int) -> None:
    give_postings(window, first_new, fresh)
    for number in range(first_new, window.used[PAIRS]):
        if window.pairs[unsigned(number)].first != NOT_POSTED:
            enqueue(window, heap, number)


@inline
def pop_best(window: Window, heap: Heap) -> int:
    """Counts only fall, so entries are upper bounds, and the first current one is the best."""
    while heap.size[0]:
        queued_total, _, number = pop(heap)
        pair = window.pairs[unsigned(number)]
        if _is_admitted(window, pair):
            if pair.total == queued_total:
                return number
            enqueue(window, heap, number)
    return NO_PAIR


@inline
def _uncount(window: Window, node: Any) -> None:
    window.pairs[unsigned(node.pair)].total -= node.weight
    node.pair = NO_PAIR


@inline
def _replace(window: Window, number: int, symbol: int) -> None:
    """Merge a pair from left to right, and leave just the merged positions as its postings."""
    nodes, postings, pair = window.nodes, window.postings, window.pairs[unsigned(number)]
    end: int = signed(pair.first)
    for i in range(pair.first, min(pair.first + _PREFETCH_DISTANCE, pair.end)):
        prefetch(nodes, postings[unsigned(i)])
    for i in range(pair.first, pair.end):
        if i + _PREFETCH_DISTANCE < pair.end:
            prefetch(nodes, postings[unsigned(i + _PREFETCH_DISTANCE)])
        position = postings[unsigned(i)]
        node = nodes[unsigned(position)]
        if node.pair == number:
            absorbed = nodes[unsigned(node.after)]
            _uncount(window, nodes[unsigned(node.before)])
            _uncount(window, node)
            _uncount(window, absorbed)
            node.symbol, node.after = symbol, absorbed.after
            nodes[unsigned(node.after)].before = position
            postings[unsigned(end)] = position
            end += 1
    pair.end = end


@inline
def _new_pair(window: Window, latest: MutInt32s, neighbour: int, first_new: int) -> int:
    if latest[unsigned(neighbour)] < first_new:
        latest[unsigned(neighbour)] = window.used[PAIRS]
        window.used[PAIRS] += 1
    number: int = signed(latest[unsigned(neighbour)])
    return number


@inline
def merge(window: Window, number: int, symbol: int) -> int:
    """Apply a merge and count the pairs that it makes. Return the number of fresh positions."""
    nodes, first_new, fresh = window.nodes, window.used[PAIRS], signed(0)
    _replace(window, number, symbol)
    for i in range(window.pairs[unsigned(number)].first, window.pairs[unsigned(number)].end):
        position = signed(window.postings[unsigned(i)])
        node = nodes[unsigned(position)]
        left, right = nodes[unsigned(node.before)].symbol, nodes[unsigned(node.after)].symbol
        # Two new symbols side by side are counted once, from the left one.
        if left != END and left != symbol:
            made = _new_pair(window, window.pair_before, left, first_new)
            fresh = _count_occurrence(window, signed(node.before), made, fresh)
        if right != END:
            made = _new_pair(window, window.pair_after, right, first_new)
            fresh = _count_occurrence(window, position, made, fresh)
    return int(fresh)


@inline
def _spell(heap: Heap, left: int, right: int, symbol: int) -> bool:
    """Record a new symbol's bytes, if they fit."""
    spellings, offsets = heap.spellings, heap.spelling_offsets
    end = offsets[symbol]
    for part in (left, right):
        length = offsets[part + 1] - offsets[part]
        if end + length > len(spellings):
            return False
        end = copy_bytes(spellings, end, spellings, offsets[part], length)
    offsets[symbol + 1] = end
    return True


@inline
def _obstacle(window: Window, heap: Heap, number: int, symbol: int) -> int:
    """Prepare to make a pair into `symbol`, and return DONE unless Python must step in first."""
    pair = window.pairs[number]
    window.used[SUSPECT] = number
    window.lengths[symbol] = window.lengths[pair.left] + window.lengths[pair.right]
    window.shapes[symbol] = joined_shape(window.shapes[pair.left], window.shapes[pair.right])
    if len(window.pieces):
        window.pieces[symbol] = joined_piece(window.pieces[pair.left], window.pieces[pair.right])
    is_suspect = hash_and_suspect(window.hashes, pair.left, pair.right, symbol)
    if (is_suspect or window.has_vetoes) and number != window.used[CLEARED]:
        return MAY_BE_REFUSED
    if window.used[TOKEN_BYTES] + window.lengths[symbol] > window.max_vocab_bytes:
        return TOO_MANY_BYTES
    if len(heap.spellings) and not _spell(heap, pair.left, pair.right, symbol):
        return NEEDS_SPELLING_ROOM
    return DONE


@inline
def accept(window: Window, heap: Heap, number: int, symbol: int, merges: MutInt64s) -> int:
    """Record a merge and return DONE, or queue the pair again and return the obstacle."""
    obstacle = _obstacle(window, heap, number, symbol)
    if obstacle != DONE:
        enqueue(window, heap, number)
        return obstacle
    pair, rank = window.pairs[number], window.used[MERGES]
    merges[4 * rank], merges[4 * rank + 1] = pair.left, pair.right
    merges[4 * rank + 2], merges[4 * rank + 3] = symbol, pair.total
    window.used[MERGES] += 1
    window.used[TOKEN_BYTES] += window.lengths[symbol]
    return DONE


@kernel
def learn(window: Window, heap: Heap, fresh: int, first_symbol: int, merges: MutInt64s) -> int:
    """Fill `merges`. After any result but DONE, it can be called again with no `fresh`."""
    first_new = NO_PAIR + 1 if fresh else window.used[PAIRS]
    while 4 * window.used[MERGES] < len(merges):
        _post(window, heap, first_new, fresh)
        number = pop_best(window, heap)
        if number == NO_PAIR:
            break
        symbol = first_symbol + window.used[MERGES]
        obstacle = accept(window, heap, number, symbol, merges)
        if obstacle != DONE:
            return obstacle
        first_new = window.used[PAIRS]
        fresh = merge(window, number, symbol)
    return DONE
