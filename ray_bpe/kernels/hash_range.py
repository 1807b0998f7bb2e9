"""Divides the values of a 32-bit hash, and so any set of keys, into even ranges."""

from itertools import pairwise
from typing import NamedTuple

HASH_BITS = 32


class HashRange(NamedTuple):
    first: int = 0
    end: int = 1 << HASH_BITS

    @property
    def fraction(self) -> float:
        """The part of all keys that it is expected to hold."""
        return (self.end - self.first) / (1 << HASH_BITS)

    def divide(self, count: int) -> list["HashRange"]:
        """Edges round up, so hash h is in range `(h - first) * count // (end - first)`."""
        edges = (self.first - (self.first - self.end) * i // count for i in range(count + 1))
        return [HashRange(first, end) for first, end in pairwise(edges) if first < end]


ALL_HASHES = HashRange()
