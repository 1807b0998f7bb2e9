"""This module decides whose turn it is in parity-aware training.

Each step goes to the language that is compressed least. A step is logged as that language's number
if it makes a merge, and as the number's complement (~) if the language has no pair left to merge.
Such a language is spent. Idle steps take their place in the window too, as in Hugging Face.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.kernels.jit import Int64s, MutInt64s, inline
from ray_bpe.kernels.signatures import Array

Floats = Annotated[NDArray[np.float64], Array(np.float64, is_written=True)]

NOBODY = -1
_FAIR_SHARES = 2  # of the window's steps, which a language may have before it is passed over


class Balance(NamedTuple):
    """The settings of parity. Texts are numbered: the languages, and then their parallel texts."""

    languages: int
    ratios: tuple[float, ...] = ()  # by language; with none, there are parallel texts
    after: int = 0  # the ordinary merges that come first
    window: int = 0  # in steps; 0 for no window

    @property
    def texts(self) -> int:
        return self.languages * (1 if self.ratios else 2)


class Turns(NamedTuple):
    log: MutInt64s  # every step so far, and room for more
    size: MutInt64s  # one item: the number of steps
    recent: MutInt64s  # by language: its steps within the window
    is_spent: MutInt64s  # by language
    first_lengths: Floats  # by language; with parallel texts these and the ratios are all 1
    ratios: Floats
    window: int
    quota: int  # the most recent steps that a language may have, and still be picked

    @staticmethod
    def after(log: Int64s, room: int, balance: Balance, first_lengths: Int64s) -> "Turns":
        count, window, ones = balance.languages, balance.window, np.ones(balance.languages)
        recent = log[max(len(log) - window, 0) :]
        fractions = np.arange(1, window + 1) / max(window, 1)
        return Turns(
            log=np.pad(log, (0, room)),
            size=np.array([len(log)]),
            recent=np.bincount(np.maximum(recent, ~recent), minlength=count),
            is_spent=np.bincount(~log[log < 0], minlength=count),
            first_lengths=first_lengths.astype(np.float64) if balance.ratios else ones,
            ratios=np.array(balance.ratios, np.float64) if balance.ratios else ones,
            window=window,
            quota=int(np.count_nonzero(fractions <= _FAIR_SHARES / count)),
        )


@inline
def _neediest(turns: Turns, lengths: Int64s, quota: int) -> int:
    chosen, lowest = NOBODY, np.inf
    for language in range(len(lengths)):
        if not turns.is_spent[language] and turns.recent[language] <= quota:
            compression = turns.first_lengths[language] / lengths[language] / turns.ratios[language]
            if chosen == NOBODY or compression < lowest:
                chosen, lowest = language, compression
    return chosen


@inline
def whose_turn(turns: Turns, lengths: Int64s) -> int:
    """Return NOBODY if all are spent. `lengths` has each language's measure, in tokens."""
    chosen = _neediest(turns, lengths, turns.quota)
    if chosen != NOBODY:
        return chosen
    # All that are not spent are over their quota. Hugging Face then lets the first language idle.
    # If that is over its quota too, it never returns, and here the quota gives way.
    chosen = _neediest(turns, lengths, turns.window)
    return 0 if chosen != NOBODY and turns.recent[0] <= turns.quota else chosen


@inline
def log_step(turns: Turns, step: int) -> None:
    size = turns.size[0]
    turns.log[size], turns.size[0] = step, size + 1
    turns.recent[max(step, ~step)] += 1
    if size >= turns.window:
        oldest = turns.log[size - turns.window]
        turns.recent[max(oldest, ~oldest)] -= 1
    if step < 0:
        turns.is_spent[~step] = 1
