"""Word counts in memory, kept fit for the engine."""

import array
import operator
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ray_bpe.errors import InputError
from ray_bpe.limits import MAX_WEIGHTED_BYTES
from ray_bpe.strings import Counts, Strings
from ray_bpe.tally import Tally

WordCounts = Mapping[str, int] | Iterable[tuple[str, int]]
_EXACT_IN_A_DOUBLE = 1 << 53


class Inventory:
    """Every count is positive, no word is a special token, and no total can overflow.

    An addition that is refused changes nothing.
    """

    def __init__(self, specials: Sequence[bytes], counts: Counts | None = None) -> None:
        self._specials = list(dict.fromkeys(specials))
        self._tally = Tally(self._specials)
        self._weighted_bytes = 0
        self._lock = threading.Lock()  # the tally's kernel runs without the GIL
        if counts is not None:
            self.add(counts)

    def __len__(self) -> int:
        return len(self._tally) - len(self._specials)

    def add(self, words: Counts) -> None:
        words = words.where((words.counts > 0) & (words.strings.lengths() > 0))
        with self._lock:
            self._reserve(_weighted_bytes(words))
            self._tally.add(*words)

    def add_each_once(self, words: Strings) -> None:
        with self._lock:
            self._reserve(words.total_bytes)
            self._tally.add(words)

    def counts(self) -> Counts:
        """A snapshot, in order of first appearance."""
        with self._lock:
            return self._tally.counts()

    def _reserve(self, weighted_bytes: int) -> None:
        if self._weighted_bytes + weighted_bytes > MAX_WEIGHTED_BYTES:
            raise _too_large()
        self._weighted_bytes += weighted_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return Inventory, (self._specials, self.counts())


def counts_of(words: WordCounts) -> Counts:
    texts: Iterable[str]
    if isinstance(words, Mapping):
        texts, numbers = words.keys(), list(words.values())
    else:
        entries = list(words)
        if not set(map(len, entries)) <= {2}:
            raise TypeError("words are a mapping to counts, or pairs: write them like [('ab', 3)]")
        texts, numbers = [text for text, _ in entries], [count for _, count in entries]
    try:
        # NumPy would round 1.5 down, where `array` refuses it.
        counts = np.frombuffer(array.array("q", numbers), np.int64)
    except OverflowError:
        raise _too_large() from None
    strings = Strings.of_texts(texts)
    if counts.min(initial=0) < 0:
        at = int(counts.argmin())
        word = strings.between(at, at + 1).to_list()[0].decode()
        raise InputError(f"the word {word!r} counts {counts[at]}: give counts of 0 or more")
    return Counts(strings, counts)


def _weighted_bytes(words: Counts) -> int:
    lengths = words.strings.lengths()
    total = np.multiply(lengths, words.counts, dtype=np.float64).sum()
    if total < _EXACT_IN_A_DOUBLE:
        return int(total)
    return int(sum(map(operator.mul, lengths.tolist(), words.counts.tolist())))


def _too_large() -> InputError:
    return InputError("the counts times the words' lengths pass 64 bits: scale the counts down")
