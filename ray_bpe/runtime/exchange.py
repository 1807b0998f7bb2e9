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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ray_bpe.kernels.hash_range import ALL_HASHES, HashRange, coalesced, gaps_between
from ray_bpe.runtime.base import Actor, Peer, R, Shared, W
from ray_bpe.runtime.pool import Pool
from ray_bpe.runtime.tasks import run_tasks


class Input(Protocol):
    """An input or a cell's result, and where to find it."""

    @property
    def size(self) -> int: ...

    @property
    def holder(self) -> Peer | None: ...


T = TypeVar("T")
In = TypeVar("In", bound=Input)

_FEW_READS = 256  # so many cost less than a level does
_LARGE_READ_BYTES = 2 << 20  # its request costs little beside its content
_LARGEST_REPLY_BYTES = 16 << 20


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


class CellTask(NamedTuple):
    exchange: Shared[Exchange[Any]]
    cell: Cell
    stored_bytes: int

    @property
    def description(self) -> str:
        level, group, hashes = self.cell
        return f"the exchange of group {group + 1} at level {level}, from the hash {hashes.first}"


def make_cells(
    pool: Pool[W],
    inputs: Sequence[In],
    levels: Sequence[Level],
    make: Callable[[W, CellTask], R],
    held_by: Callable[[R, Peer], In],
) -> Exchange[In]:
    """Have the workers `make` and hold each cell. One input that is held serves as its own."""
    made: dict[Cell, tuple[Actor[W], R]] = {}

    def so_far() -> Exchange[In]:
        results = {cell: held_by(r, w.peer()) for cell, (w, r) in made.items() if not w.loss}
        return Exchange(inputs, levels, results)

    def tasks(exchange: Exchange[In], level: int) -> Iterator[CellTask]:
        shared = pool.engine.share(exchange)
        for cell in exchange.cells(level):
            reads = exchange.reads(cell.hashes, cell)
            if len(reads) > 1 or not all(read.source.holder for read in reads):
                yield CellTask(shared, cell, int(sum(r.source.size * r.fraction for r in reads)))

    for level in range(len(levels)):
        for worker, task, result, _ in run_tasks(pool, make, tasks(so_far(), level)):
            made[task.cell] = worker, result
    return so_far()


def fetch(
    read: Read[In],
    held: Callable[[Read[In], HashRange], Iterable[R] | None],
    stored: Callable[[In, HashRange], Iterable[R]],
) -> Iterator[R]:
    """Yield from a holder while it answers, and the rest from a cell's inputs or from storage."""
    source, fraction, hashes, instead = read
    for some in hashes.divide(1 + int(source.size * fraction / _LARGEST_REPLY_BYTES)):
        if (batches := held(read, some)) is None:
            rest = hashes._replace(first=some.first)
            if instead:
                yield from (batch for each in instead(rest) for batch in fetch(each, held, stored))
            else:
                yield from stored(source, rest)
            return
        yield from batches


def _divided(count: int, groups: int) -> list[range]:
    return [range(count * i // groups, count * (i + 1) // groups) for i in range(groups)]
