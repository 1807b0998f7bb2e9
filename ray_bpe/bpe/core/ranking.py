"""The ranking of pairs: how far down it a round may go, and what shards report of it.

A report has bounds on the counts of the leading pairs, and is small enough to send. A sum of
reports is a report, so they can be summed in any order, and in a tree.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Int64s
from ray_bpe.kernels.pair_table import PairTable, split_keys
from ray_bpe.tokenizer.words import Merges

_WHOLE_TIE = 2**63 - 1
_NONE = np.empty(0, np.int64)


def tie_order(lefts: Int64s, rights: Int64s) -> Int64s:
    order: Int64s = lefts << 32 | rights
    return order


_Order = Callable[[Int64s, Int64s], Int64s]


class Threshold(NamedTuple):
    """Admits the pairs that count more than `count`, and some or all that count just that.

    Only under `smallest_pair_id` may it divide a tie. A new symbol is greater than all before it,
    so the pair at a boundary can only move back in that order, as its count can only fall. So too
    under `shortest_text`, since a later pair there is longer.
    """

    count: int  # type: ignore[assignment]
    last_tied: int = _WHOLE_TIE  # the `tie_order` of the last pair admitted at that count

    @property
    def divides_a_tie(self) -> bool:
        return self.last_tied != _WHOLE_TIE

    @property
    def strictness(self) -> tuple[int, int]:
        return self.count, -self.last_tied

    def stricter(self, other: "Threshold") -> "Threshold":
        return self if self.strictness >= other.strictness else other

    def admits(self, keys: Int64s, counts: Int64s, order: _Order = tie_order) -> NDArray[np.bool_]:
        if not self.divides_a_tie:
            return counts >= self.count
        return counts + (order(*split_keys(keys)) <= self.last_tied) > self.count

    def admits_all(self, merges: Merges, order: _Order = tie_order) -> bool:
        lefts, rights, _, counts = merges.T
        return bool((counts + (order(lefts, rights) <= self.last_tied) > self.count).all())


class Report(NamedTuple):
    keys: Int64s
    at_least: Int64s
    at_most: Int64s  # the very same array, where the counts are exact
    left_out: int  # no eligible pair that is missing from `keys` counts more

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes * (2 if self.at_least is self.at_most else 3)

    def where(self, keep: NDArray[np.bool_] | Int64s) -> "Report":
        at_least = self.at_least[keep]
        at_most = at_least if self.at_least is self.at_most else self.at_most[keep]
        return Report(self.keys[keep], at_least, at_most, self.left_out)

    def leading(self, size: int) -> "Report":
        """Keep at most `size` pairs. Those that tie with a dropped one are dropped too."""
        if len(self.keys) <= size:
            return self
        dropped = int(np.partition(self.at_most, -size - 1)[-size - 1])
        return self.where(np.flatnonzero(self.at_most > dropped))._replace(
            left_out=max(self.left_out, dropped)
        )

    def threshold(self, rank: int) -> int:
        """Return a count that `rank` pairs are sure to reach, or 1 if there are fewer."""
        if len(self.keys) < rank:
            return 1
        return int(np.partition(self.at_least, -rank)[-rank])


def joined(reports: Sequence[Report]) -> Report:
    """Join one shard's reports on different pairs."""
    counts = np.concatenate([_NONE, *(report.at_least for report in reports)])
    keys = np.concatenate([_NONE, *(report.keys for report in reports)])
    return Report(keys, counts, counts, max((report.left_out for report in reports), default=0))


def sum_reports(reports: Iterable[Report], size: int) -> Report:
    """A pair that a report omits may count anything up to that report's `left_out` there."""
    numbers, left_out = PairTable(), 0
    at_least = excess = _NONE  # by number; the excess is over the sum of all `left_out`
    for report in reports:
        numbers = numbers if numbers.size else PairTable(len(report.keys))
        rows = numbers.number(report.keys)
        if numbers.size > len(at_least):
            at_least, excess = (
                np.pad(a, (0, 2 * numbers.size - len(a))) for a in (at_least, excess)
            )
        at_least[rows] += report.at_least
        excess[rows] += report.at_most - report.left_out
        left_out += report.left_out
    at_least, excess = at_least[: numbers.size], excess[: numbers.size]
    return Report(numbers.keys_by_number(), at_least, excess + left_out, left_out).leading(size)
