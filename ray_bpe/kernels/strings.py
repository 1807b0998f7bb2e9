"""Many byte strings in two arrays, laid out as Arrow lays them out."""

import operator
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ray_bpe.errors import InputError
from ray_bpe.jit import Bytes, Int32s, Int64s, MutBytes, kernel
from ray_bpe.kernels.bits import unsigned
from ray_bpe.kernels.intrinsics import copy_bytes

Scalar = TypeVar("Scalar", bound=np.generic)
_EXACT_IN_A_DOUBLE = 1 << 53


class Strings(NamedTuple):
    data: Bytes
    offsets: Int64s  # string i is data[offsets[i]:offsets[i + 1]]; the first need not start at 0

    @staticmethod
    def of(strings: Iterable[bytes]) -> "Strings":
        listed = list(strings)
        lengths = np.fromiter(map(len, listed), np.int64, len(listed))
        return Strings(np.frombuffer(b"".join(listed), np.uint8), offsets_of(lengths))

    @staticmethod
    def of_texts(texts: Iterable[str]) -> "Strings":
        return Strings.of(map(utf8_of, texts))

    @staticmethod
    def of_text(text: str) -> "Strings":
        """The same as `of_texts([text])`, without the cost of joining."""
        data = np.frombuffer(utf8_of(text), np.uint8)
        return Strings(data, np.array([0, len(data)]))

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @property
    def total_bytes(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    def lengths(self) -> Int64s:
        return self.offsets[1:] - self.offsets[:-1]

    def between(self, first: int, end: int) -> "Strings":
        return Strings(self.data, self.offsets[first : end + 1])

    def joined(self) -> Bytes:
        return self.data[self.offsets[0] : self.offsets[-1]]

    def copy(self) -> "Strings":
        return Strings(self.joined().copy(), self.offsets - self.offsets[0])

    def concatenate(self, indices: Int32s) -> Bytes:
        """Join the chosen strings end to end. The indices must be in range."""
        joined = np.empty(_total_length(self.offsets, indices), np.uint8)
        _concatenate(self.data, self.offsets, indices, joined)
        return joined

    def take(self, indices: Int32s) -> "Strings":
        """Copy the chosen strings. The indices must be in range."""
        lengths = self.offsets[indices + 1] - self.offsets[indices]
        return Strings(self.concatenate(indices), offsets_of(lengths))

    def replace(self, positions: Int64s, others: "Strings", choices: Int64s) -> "Strings":
        """Make a copy in which string `positions[i]` is string `choices[i]` of `others`."""
        offsets = self.offsets - self.offsets[0], self.total_bytes + others.offsets
        both = Strings(np.concatenate((self.joined(), others.data)), np.concatenate(offsets))
        indices = np.arange(self.size, dtype=np.int32)
        indices[positions] = len(self.offsets) + choices
        return both.take(indices)

    def to_list(self) -> list[bytes]:
        data = self.joined().tobytes()
        bounds = (self.offsets - self.offsets[0]).tolist()
        return [data[start:end] for start, end in pairwise(bounds)]


class Counts(NamedTuple):
    """Each string comes with the number of times that it occurs."""

    strings: Strings
    counts: Int64s

    @staticmethod
    def joined(batches: Sequence["Counts"]) -> "Counts":
        data = np.concatenate([strings.joined() for strings, _ in batches])
        offsets = offsets_of(np.concatenate([strings.lengths() for strings, _ in batches]))
        return Counts(Strings(data, offsets), np.concatenate([counts for _, counts in batches]))

    def between(self, first: int, end: int) -> "Counts":
        return Counts(self.strings.between(first, end), self.counts[first:end])

    def weighted_bytes(self) -> int:
        """Return the size of the text that was counted. It is exact, however large."""
        lengths = self.strings.lengths()
        total = np.multiply(lengths, self.counts, dtype=np.float64).sum()
        if total < _EXACT_IN_A_DOUBLE:
            return int(total)
        return int(sum(map(operator.mul, lengths.tolist(), self.counts.tolist())))

    def where(self, keep: NDArray[np.bool_]) -> "Counts":
        if keep.all():
            return self
        return Counts(self.strings.take(np.flatnonzero(keep).astype(np.int32)), self.counts[keep])


def utf8_of(text: str) -> bytes:
    try:
        return str.encode(text)
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text has a lone surrogate at index {error.start}, which UTF-8 cannot hold: "
            "remove or replace it"
        ) from None


def offsets_of(lengths: Int64s) -> Int64s:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def with_room(array: NDArray[Scalar], used: int, needed: int) -> NDArray[Scalar]:
    """Return `array` if it holds `needed` items, or else a larger copy of its used items."""
    if needed <= len(array):
        return array
    grown = np.empty(max(needed, 2 * len(array)), array.dtype)
    grown[:used] = array[:used]
    return grown


@kernel
def _total_length(offsets: Int64s, indices: Int32s) -> int:
    total = 0
    for index in indices:
        total += offsets[unsigned(index + 1)] - offsets[unsigned(index)]
    return total


@kernel
def _concatenate(data: Bytes, offsets: Int64s, indices: Int32s, joined: MutBytes) -> None:
    end = 0
    for index in indices:
        start = offsets[unsigned(index)]
        end = copy_bytes(joined, end, data, start, offsets[unsigned(index + 1)] - start)
