"""Counting pretokens so that the latest split can be taken back.

A split may fail halfway, or turn out to have been finished by another worker. The splits before it
share its table, and must still be saved.
"""

from collections.abc import Sequence

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt64s
from ray_bpe.kernels.strings import Counts
from ray_bpe.kernels.tally import ONE_EACH, Tally, add_up
from ray_bpe.pretokenize.counter import PretokenCounter

_SHORTEST_FOLDED_LOG = 1 << 20


class _LoggedTally(Tally):
    """It notes the entry of each addition, which costs far less than a table for each split."""

    def __init__(self, ignored: Sequence[bytes], limit: int) -> None:
        self.forget_additions()
        super().__init__(ignored, limit)

    def forget_additions(self) -> None:
        self._log: list[tuple[Int32s, Int64s]] = []  # entries, and their weights
        self._log_length = 0

    def enter(
        self, data: Bytes, starts: Int64s, ends: Int64s, weights: Int64s = ONE_EACH
    ) -> Int32s:
        entries = super().enter(data, starts, ends, weights)
        self._log.append((entries, weights))
        self._log_length += len(starts)
        if self._log_length > max(2 * len(self), _SHORTEST_FOLDED_LOG):
            self._log = [(np.arange(len(self), dtype=np.int32), self.additions())]
            self._log_length = 0
        return entries

    def additions(self) -> MutInt64s:
        """By entry."""
        totals = np.zeros(len(self), np.int64)
        for entries, weights in self._log:
            add_up(entries, weights, totals)
        return totals


class UndoableCounter(PretokenCounter):
    def __init__(self, ignored: Sequence[bytes], limit: int) -> None:
        super().__init__()
        self.tally = self._logged = _LoggedTally(ignored, limit)

    def mark(self) -> None:
        self._pass_hits_on()
        self._logged.forget_additions()

    def divided_at_mark(self) -> tuple[Counts, Counts]:
        """Return the counts from before the mark, and those since."""
        strings, counts = self.counts()
        since = self._logged.additions()[len(self.tally) - len(counts) :]
        before, after = Counts(strings, counts - since), Counts(strings, since)
        return before.where(before.counts > 0), after.where(since > 0)
