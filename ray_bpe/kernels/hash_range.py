"""Divides the values of a 32-bit hash, and so any set of keys, into even ranges."""

from collections.abc import Iterable
from itertools import chain, pairwise
from typing import NamedTuple

HASH_BITS = 32


class HashRange(NamedTuple):
    first: int = 0
    end: int = 1 << HASH_BITS

    @property
    def fraction(self) -> float:
        """The part of all keys that it is expected to hold."""
        return self.size / (1 << HASH_BITS)

    @property
    def size(self) -> int:
        return self.end - self.first

    def overlap(self, other: "HashRange") -> "HashRange | None":
        first, end = max(self.first, other.first), min(self.end, other.end)
        return HashRange(first, end) if first < end else None

    def divide(self, count: int) -> list["HashRange"]:
        """Edges round up, so hash h is in range `(h - first) * count // (end - first)`."""
        edges = (self.first - (self.first - self.end) * i // count for i in range(count + 1))
        return [HashRange(first, end) for first, end in pairwise(edges) if first < end]


ALL_HASHES = HashRange()


def coalesced(ranges: Iterable[HashRange]) -> list[HashRange]:
    """Sort ranges that do not overlap, and join those that touch."""
    joined: list[HashRange] = []
    for hashes in sorted(ranges):
        touches = joined and joined[-1].end == hashes.first
        joined.append(HashRange(joined.pop().first, hashes.end) if touches else hashes)
    return joined


def gaps_between(ranges: Iterable[HashRange]) -> list[HashRange]:
    edges = [ALL_HASHES.first, *chain.from_iterable(sorted(ranges)), ALL_HASHES.end]
    return [HashRange(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
