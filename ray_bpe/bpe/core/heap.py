"""The queue of candidate pairs, best first, and the tie rules that order it."""

from typing import NamedTuple

from ray_bpe.jit import MutBytes, MutInt64s, inline
from ray_bpe.kernels.bits import signed, unsigned

SMALLEST_PAIR_ID, LARGEST_CONTENT, FIRST_SEEN, SHORTEST_TEXT = range(4)
TIE_RULES = {
    "smallest_pair_id": SMALLEST_PAIR_ID,
    "largest_content": LARGEST_CONTENT,
    "first_seen": FIRST_SEEN,
    "shortest_text": SHORTEST_TEXT,
}

# A pair's count when it was queued, its tie key, and its number. The tie key is (left, right),
# except under FIRST_SEEN, where it is the position of its first occurrence.
Entry = tuple[int, int, int]


class Heap(NamedTuple):
    entries: MutInt64s  # three words each
    size: MutInt64s  # one item
    tie_rule: int
    # Each symbol's bytes: their ranks under LARGEST_CONTENT, and UTF-32BE under SHORTEST_TEXT.
    # Other rules keep none.
    spellings: MutBytes
    spelling_offsets: MutInt64s


@inline
def _compare_content(heap: Heap, first: int, second: int) -> int:
    """Negative, zero or positive, as the bytes of two symbols compare."""
    if first == second:
        return 0
    offsets = heap.spelling_offsets
    a, a_end, b, b_end = offsets[first], offsets[first + 1], offsets[second], offsets[second + 1]
    while a < a_end and b < b_end and heap.spellings[a] == heap.spellings[b]:
        a, b = a + 1, b + 1
    difference: int = (a_end - a) - (b_end - b)
    if a < a_end and b < b_end:
        difference = signed(heap.spellings[a]) - signed(heap.spellings[b])
    return difference


@inline
def _spans(heap: Heap, key: int) -> tuple[int, int, int]:
    """Return the length of a pair's text, and where its two parts start."""
    offsets, left, right = heap.spelling_offsets, key >> 32, key & 0xFFFFFFFF
    length = offsets[left + 1] - offsets[left] + offsets[right + 1] - offsets[right]
    return length, offsets[left], offsets[right]


@inline
def _compare_text(heap: Heap, first: int, second: int) -> int:
    """Negative, zero or positive, as the texts of two pairs compare: by length, and then bytes."""
    length, a, a_right = _spans(heap, first)
    other_length, b, b_right = _spans(heap, second)
    a_end, b_end = (
        heap.spelling_offsets[(first >> 32) + 1],
        heap.spelling_offsets[(second >> 32) + 1],
    )
    difference = length - other_length
    while length and not difference:
        difference = signed(heap.spellings[unsigned(a)]) - signed(heap.spellings[unsigned(b)])
        a, b, length = a + 1, b + 1, length - 1
        if a == a_end:
            a, a_end = a_right, -1
        if b == b_end:
            b, b_end = b_right, -1
    return difference


@inline
def _beats(heap: Heap, first: Entry, second: Entry) -> bool:
    if first[0] != second[0]:
        return first[0] > second[0]
    if heap.tie_rule == LARGEST_CONTENT:
        for shift in (32, 0):
            a, b = first[1] >> shift & 0xFFFFFFFF, second[1] >> shift & 0xFFFFFFFF
            order = _compare_content(heap, a, b)
            if order:
                return order > 0
    elif heap.tie_rule == SHORTEST_TEXT:
        return _compare_text(heap, first[1], second[1]) < 0
    return first[1] < second[1]


@inline
def _get(heap: Heap, index: int) -> Entry:
    at, entries = 3 * index, heap.entries
    return entries[unsigned(at)], entries[unsigned(at + 1)], entries[unsigned(at + 2)]


@inline
def _put(heap: Heap, index: int, entry: Entry) -> None:
    at, entries = 3 * index, heap.entries
    entries[unsigned(at)], entries[unsigned(at + 1)], entries[unsigned(at + 2)] = entry


@inline
def push(heap: Heap, entry: Entry) -> None:
    index = heap.size[0]
    heap.size[0] += 1
    while index and _beats(heap, entry, _get(heap, (index - 1) >> 1)):
        _put(heap, index, _get(heap, (index - 1) >> 1))
        index = (index - 1) >> 1
    _put(heap, index, entry)


@inline
def pop(heap: Heap) -> Entry:
    size = heap.size[0] = heap.size[0] - 1
    best, moved = _get(heap, signed(0)), _get(heap, size)
    index, child = 0, 1
    while child < size:
        if child + 1 < size and _beats(heap, _get(heap, child + 1), _get(heap, child)):
            child += 1
        if not _beats(heap, _get(heap, child), moved):
            break
        _put(heap, index, _get(heap, child))
        index, child = child, 2 * child + 1
    _put(heap, index, moved)
    return best
