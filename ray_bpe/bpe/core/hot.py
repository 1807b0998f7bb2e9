"""The search for a round's hot pairs: at least all that its threshold admits.

Short reports with bounds nearly always suffice. Where they cannot tell the leading pairs apart, as
in a tie of millions, every pair is summed exactly, one range of hashes at a time.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ray_bpe.bpe.core.history import History, Request
from ray_bpe.bpe.core.ranking import Report, Threshold, joined, sum_reports
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.jit import Int64s
from ray_bpe.kernels.hash_range import ALL_HASHES
from ray_bpe.kernels.pair_table import split_keys
from ray_bpe.runtime.base import Group

_REPORT_SIZE_PER_PAIR = 4


class Hot(NamedTuple):
    keys: Int64s
    threshold: Threshold
    is_exact: bool  # whether the keys are just those admitted


class _Asked(NamedTuple):
    history: History
    floor: Threshold
    size: int

    def covers(self, other: "_Asked") -> bool:
        is_wider = self.floor.strictness <= other.floor.strictness and self.size >= other.size
        return is_wider and self.history is other.history


class HotPairFinder:
    def __init__(self, shards: Group[Shard]) -> None:
        self.received_bytes = 0
        # A pair that would repeat a token cannot win, so it does not count towards the K leading
        # pairs. It stays hot, since a later pair at its boundary may win.
        self.passed_over: Int64s = np.empty(0, np.int64)
        self._shards = shards
        self._exact_ranges = 1
        self._last: tuple[_Asked, Report] | None = None
        self._reports_failed = False  # in the last round

    def find(self, request: Request, floor: Threshold, size: int, *, exactly: bool) -> Hot:
        """Aim at the `size` leading pairs, and go no lower than the floor."""
        hot = None if exactly else self._from_reports(request, floor, size)
        return hot or self._from_exact_counts(request, floor, size)

    def _from_reports(self, request: Request, floor: Threshold, size: int) -> Hot | None:
        most, order = request.rules.bounds.reported_pairs, request.history.tie_order
        report_size = min(_REPORT_SIZE_PER_PAIR * size + len(self.passed_over), most)
        while True:
            report = self._report(_Asked(request.history, floor, report_size))
            threshold = floor.stricter(Threshold(self._candidates(report).threshold(size)))
            hot = report.keys[threshold.admits(report.keys, report.at_most, order)]
            is_last_try = report_size == most or self._reports_failed
            # Loose bounds are correct too, but make many pairs hot that are not.
            is_tight = 2 * report.left_out < threshold.count or len(hot) <= 2 * size
            is_complete = report.left_out < threshold.count
            if (is_complete and is_tight) or is_last_try:
                self._reports_failed = not is_complete
                return Hot(hot, threshold, False) if is_complete else None
            report_size = min(2 * report_size, most)

    def _report(self, asked: _Asked) -> Report:
        """The report before a narrowing serves within it too, which spares a call."""
        if not (self._last and self._last[0].covers(asked)):
            total = functools.partial(sum_reports, size=asked.size)
            self._last = asked, self._shards.reduce(total, Shard.leading_pairs, *asked)
            self.received_bytes += self._last[1].nbytes
        return self._last[1]

    def _from_exact_counts(self, request: Request, floor: Threshold, size: int) -> Hot:
        most = request.rules.bounds.reported_pairs
        total = functools.partial(_sum_exact, most=most)
        pending, best, threshold = ALL_HASHES.divide(self._exact_ranges), joined([]), floor
        while pending:
            arguments = request.history, floor, pending[-1], most
            report = self._shards.reduce(total, Shard.exact_pairs, *arguments)
            if report is None:
                pending = [half for hashes in pending for half in hashes.divide(2)]
                self._exact_ranges *= 2
                continue
            pending.pop()
            self.received_bytes += report.nbytes
            best = joined([best, _admitted(report, threshold, request.history)])
            threshold = threshold.stricter(self._threshold_of(best, size, request))
            best = _admitted(best, threshold, request.history)
        self._exact_ranges = max(1, self._exact_ranges // 2)  # a later level may have fewer pairs
        return Hot(best.keys, threshold, True)

    def _threshold_of(self, exact: Report, size: int, request: Request) -> Threshold:
        candidates = self._candidates(exact)
        count = candidates.threshold(size)
        tied = request.history.tie_order(*split_keys(candidates.keys[candidates.at_least == count]))
        room = size - np.count_nonzero(candidates.at_least > count)
        if not request.divides_ties or len(tied) <= room:
            return Threshold(count)
        return Threshold(count, int(np.partition(tied, room - 1)[room - 1]))

    def _candidates(self, report: Report) -> Report:
        if len(self.passed_over) == 0:
            return report
        return report.where(~np.isin(report.keys, self.passed_over))


def _admitted(exact: Report, threshold: Threshold, history: History) -> Report:
    return exact.where(threshold.admits(exact.keys, exact.at_least, history.tie_order))


def _sum_exact(replies: Iterable[Report | None], most: int) -> Report | None:
    total = joined([])
    for report in replies:
        if report is None or (total := sum_reports([total, report], most)).left_out:
            return None
    return total
