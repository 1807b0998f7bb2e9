"""A quick test for a merge that would spell a token which the vocabulary has already.

The hash of two strings end to end follows from their own hashes, so the window's kernel can keep
one for each new symbol. It stops only where a token has the same hash, and Python compares bytes.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int64s, MutInt64s, inline, kernel
from ray_bpe.kernels.intrinsics import signed, unsigned
from ray_bpe.kernels.pair_table import PairTable, value_of
from ray_bpe.kernels.strings import Strings

_BASE = 0x100000001B3


class SpellingHashes(NamedTuple):
    """Bytes are read as the digits of a number in `_BASE`, modulo 2 to the 64."""

    values: MutInt64s  # by symbol
    shifts: MutInt64s  # by symbol: `_BASE` to the power of its length
    existing: MutInt64s  # the slots of a `PairTable` whose keys are the existing tokens' values


def spelling_hashes(
    spellings: Sequence[bytes], more: int, existing: Collection[bytes]
) -> SpellingHashes:
    """Leave room for `more` symbols."""
    keys = np.unique(_hashes(list(existing), 0)[0])
    table = PairTable.of(keys, np.ones(len(keys), np.int64))
    return SpellingHashes(*_hashes(spellings, more), table.slots)


def _hashes(strings: Sequence[bytes], more: int) -> tuple[MutInt64s, MutInt64s]:
    values, shifts = np.zeros((2, len(strings) + more), np.int64)
    _hash_all(*Strings.of(strings), values, shifts)
    return values, shifts


@kernel
def _hash_all(data: Bytes, offsets: Int64s, values: MutInt64s, shifts: MutInt64s) -> None:
    for i in range(len(offsets) - 1):
        value, shift = unsigned(0), unsigned(1)
        for position in range(offsets[i], offsets[i + 1]):
            value, shift = value * unsigned(_BASE) + data[position], shift * unsigned(_BASE)
        values[i], shifts[i] = signed(value), signed(shift)


@inline
def hash_and_suspect(hashes: SpellingHashes, left: int, right: int, symbol: int) -> bool:
    """Give `symbol` the hash of a pair, and return whether an existing token has the same."""
    shift = unsigned(hashes.shifts[right])
    value = signed(unsigned(hashes.values[left]) * shift + unsigned(hashes.values[right]))
    hashes.values[symbol] = value
    hashes.shifts[symbol] = signed(unsigned(hashes.shifts[left]) * shift)
    return value_of(hashes.existing, value) != 0
