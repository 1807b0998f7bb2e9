"""Counts in order of a hash of the pretoken, so that each can be given to one shard.

With n buckets, bucket b holds the b-th of n even ranges of the hash. The hash is part of the stored
format, so it must never change. It differs from the tally's, or a bucket would crowd one corner of
that table.
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int64s, MutBytes, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.kernels.hash_range import ALL_HASHES, HASH_BITS, HashRange
from ray_bpe.kernels.intrinsics import copy_bytes, load_int64
from ray_bpe.kernels.strings import Counts, Strings, offsets_of

MOST_BUCKETS = 1024  # each is a row group, with a line in the file's footer
_FEWEST_ROWS_A_BUCKET = 1024
_MOST_ROWS_A_BUCKET = 1 << 16
_USUAL_BUCKETS = 16
_MOST_BUCKETS_FOR_READERS = 64  # more readers go through an exchange
_STIR, _FINISH = -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


class Bucketed(NamedTuple):
    counts: Counts
    starts: Int64s  # bucket b is rows starts[b] to starts[b + 1]


def bucket_count(rows: int, readers: int) -> int:
    """A power of two: enough that each of a few readers has its own, unless they would be tiny."""
    wanted = max(
        _USUAL_BUCKETS, min(2 * readers, _MOST_BUCKETS_FOR_READERS), rows // _MOST_ROWS_A_BUCKET
    )
    count = max(1, min(wanted, rows // _FEWEST_ROWS_A_BUCKET, MOST_BUCKETS))
    return 1 << (count - 1).bit_length()


def into_buckets(counts: Counts, count: int, hashes: HashRange = ALL_HASHES) -> Bucketed:
    """The buckets divide `hashes`, within which all of the pretokens lie."""
    buckets = hashes_of(counts.strings)
    buckets -= hashes.first
    buckets *= count
    buckets //= hashes.end - hashes.first
    rows, sizes = np.zeros((2, count), np.int64)
    _measure(counts.strings.offsets, buckets, rows, sizes)
    row_starts, byte_starts = offsets_of(rows), offsets_of(sizes)
    data = np.empty(counts.strings.total_bytes, np.uint8)
    offsets, numbers = np.zeros(len(buckets) + 1, np.int64), np.empty(len(buckets), np.int64)
    cursors = _Cursors(row_starts.copy(), byte_starts.copy(), byte_starts[1:])
    _scatter(*counts.strings, counts.counts, buckets, cursors, data, offsets, numbers)
    return Bucketed(Counts(Strings(data, offsets), numbers), row_starts)


def rows_for(hashes: HashRange, starts: Int64s) -> range:
    """The rows of all buckets that overlap a range of hashes."""
    count = len(starts) - 1
    first, last = hashes.first * count >> HASH_BITS, (hashes.end - 1) * count >> HASH_BITS
    return range(starts[first], starts[last + 1])


def within(counts: Counts, hashes: HashRange, buckets: int = 1) -> Counts:
    """Of rows from `rows_for`, keep those in the range. Whole buckets need no second look."""
    if all(edge * buckets % (1 << HASH_BITS) == 0 for edge in hashes):
        return counts
    found = hashes_of(counts.strings)
    return counts.where((found >= hashes.first) & (found < hashes.end))


def hashes_of(strings: Strings) -> Int64s:
    hashes = np.empty(strings.size, np.int64)
    _hash_all(*strings, hashes)
    return hashes


class _Cursors(NamedTuple):
    """By bucket."""

    next_row: MutInt64s
    next_byte: MutInt64s
    end_byte: MutInt64s


@inline
def _stirred(state: int, eight_bytes: int) -> int:
    state = (state ^ eight_bytes) * _STIR
    stirred: int = state ^ signed(unsigned(state) >> unsigned(29))
    return stirred


@inline
def _last_bytes(data: Bytes, start: int, end: int) -> int:
    """Fewer than eight, as a little-endian integer."""
    value = 0
    if start + 8 <= len(data):
        value = load_int64(data, start) & (1 << 8 * (end - start)) - 1
    else:
        for position in range(start, end):
            value |= signed(data[position]) << 8 * (position - start)
    return value


@kernel
def _hash_all(data: Bytes, offsets: Int64s, hashes: MutInt64s) -> None:
    for i in range(len(hashes)):
        position, end = offsets[i], offsets[i + 1]
        state = (end - position) * _FINISH
        while position + 8 <= end:
            state, position = _stirred(state, load_int64(data, position)), position + 8
        state = _stirred(state, _last_bytes(data, position, end)) * _FINISH
        hashes[i] = signed(unsigned(state) >> unsigned(64 - HASH_BITS))


@kernel
def _measure(offsets: Int64s, buckets: Int64s, rows: MutInt64s, sizes: MutInt64s) -> None:
    for i in range(len(buckets)):
        rows[buckets[i]] += 1
        sizes[buckets[i]] += offsets[i + 1] - offsets[i]


@kernel
def _scatter(
    source: Bytes,
    bounds: Int64s,
    counts: Int64s,
    buckets: Int64s,
    cursors: _Cursors,
    data: MutBytes,
    offsets: MutInt64s,
    numbers: MutInt64s,
) -> None:
    for i in range(len(buckets)):
        bucket = unsigned(buckets[i])
        # A copy may write past its end, so it is shown no further than the end of its bucket.
        own, start = data[: cursors.end_byte[bucket]], bounds[i]
        end = copy_bytes(own, cursors.next_byte[bucket], source, start, bounds[i + 1] - start)
        row = cursors.next_row[bucket]
        offsets[unsigned(row + 1)], numbers[unsigned(row)] = end, counts[i]
        cursors.next_row[bucket], cursors.next_byte[bucket] = row + 1, end
