"""An exchange: many inputs each hold all hashes, and each reader wants one range from all of them.

Directly, P inputs and S readers make P × S reads. So workers first combine groups of about √P
inputs over wide ranges, and readers take their ranges from those results, in about 2 P √P reads:

    level 0   each worker fetches some inputs from storage, whole
    level 1   each cell is a group of those over a wide range
    readers   each reads its own range from one cell of every group

A cell's result is only a shortcut. If it is missing or its worker does not answer, the reader goes
to the cell's own inputs, so a loss costs some reads and nothing is ever made again.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from ray_bpe.kernels.hash_range import ALL_HASHES, HashRange, coalesced, gaps_between

T = TypeVar("T")

_FEW_READS = 256  # so many cost less than a level does
_LARGE_READ_BYTES = 2 << 20  # its request costs little beside its content


class Level(NamedTuple):
    groups: int
    ranges: list[HashRange]


class Cell(NamedTuple):
    level: int
    group: int
    hashes: HashRange


class Read(NamedTuple, Generic[T]):
    source: T
    fraction: float  # of the source
    hashes: HashRange
    instead: "Callable[[HashRange], list[Read[T]]] | None"  # of a cell's result: its inputs


def plan(inputs: int, size: float, wanted: Sequence[HashRange], workers: int) -> list[Level]:
    """`size` is the bytes of all inputs, and `wanted` has the readers' ranges, in order."""
    fraction, reads = sum(hashes.fraction for hashes in wanted), inputs * len(wanted)
    are_large = size * fraction >= reads * _LARGE_READ_BYTES
    if (len(wanted) * 2 > workers) if are_large else (reads <= _FEW_READS):
        return []
    levels = []
    if fraction > 1 / 2 and len(wanted) > 2:
        levels.append(Level(inputs := min(inputs, workers), [ALL_HASHES]))
    side = math.isqrt(inputs - 1) + 1
    count = min(len(wanted), side, workers)
    wide = (wanted[some.start : some.stop] for some in _divided(len(wanted), count))
    ranges = [hashes for some in wide for hashes in coalesced(some)]
    groups = max(1, min(side, workers // count))
    is_needed = groups < inputs and (are_large or inputs * len(wanted) > _FEW_READS)
    return [*levels, Level(groups, ranges)] if is_needed else levels


class Exchange(NamedTuple, Generic[T]):
    inputs: Sequence[T]
    levels: Sequence[Level]
    results: Mapping[Cell, T]

    def cells(self, level: int) -> Iterator[Cell]:
        groups, ranges = self.levels[level]
        return (Cell(level, group, hashes) for group in range(groups) for hashes in ranges)

    def reads(self, hashes: HashRange, cell: Cell | None = None) -> list[Read[T]]:
        """Return what a reader or a cell must read, in order to have some of its hashes."""
        level = cell.level if cell else len(self.levels)
        below = self.levels[level - 1].groups if level else len(self.inputs)
        members = _divided(below, self.levels[level].groups)[cell.group] if cell else range(below)
        if level == 0:
            return [Read(self.inputs[i], hashes.fraction, hashes, None) for i in members]
        reads, ranges = [], self.levels[level - 1].ranges
        for wide in (*ranges, *gaps_between(ranges)):
            for group in members if (some := wide.overlap(hashes)) else ():
                assert some
                instead = partial(self.reads, cell=(inner := Cell(level - 1, group, wide)))
                if inner in self.results:
                    reads.append(Read(self.results[inner], some.size / wide.size, some, instead))
                else:
                    reads += instead(some)
        return reads


def _divided(count: int, groups: int) -> list[range]:
    return [range(count * i // groups, count * (i + 1) // groups) for i in range(groups)]
