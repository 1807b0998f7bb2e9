"""This module finds cuts: the places where text can be divided without changing its pretokens.

The start of a special token is a cut under any recipe, and a place that one spans, or might span,
never is. Other cuts lie between two characters. For compiled steps, their machine says which. For
the mask scanner's presets, they lie after a letter that no letter, mark or apostrophe follows, and
after a number that no number follows. Stored counts and seeded samples depend on that rule.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Bytes, Int64s
from ray_bpe.kernels.utf8 import characters_of
from ray_bpe.pretokenize.classes import LETTER, MARK, NUMBER
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.stages import CompiledSteps

_BYTE_ORDER_MARK = 0xFEFF
_FIRST_SEARCH_BYTES, _LONGEST_SEARCH_BYTES = 256, 1 << 20


class TextCuts:
    """Whether a place is a cut depends only on the `margin` bytes on each side of it."""

    def __init__(self, pretokenizer: Pretokenizer, *, at_specials_only: bool = False) -> None:
        self._separator = pretokenizer.separator
        self.margin = max(4, self._separator.margin)
        self._flags = pretokenizer.classes if pretokenizer.dialect else None
        # Later stages work within the pieces of the first, so its cuts hold for them too.
        first = next(iter(pretokenizer.stages), None)
        self._steps = first if isinstance(first, CompiledSteps) else None
        if at_specials_only:
            self._flags = self._steps = None
        self.remedy = (
            "is it text?"
            if self._flags is not None
            else "the pattern allows no cut there, so put a special token between documents"
        )

    def find(self, data: bytes) -> Int64s:
        """Return ascending positions. `data` may be invalid, or start and end in a character."""
        is_cut = np.zeros(len(data) + 1, np.bool_)
        if self._flags is not None or self._steps:
            is_cut[self._between_characters(data)] = True
        self._separator.adjust_cuts(data, is_cut)
        return np.flatnonzero(is_cut)

    def _between_characters(self, data: bytes) -> Int64s:
        codes, offsets = characters_of(data)
        valid = codes >> 11 != 0xD800 >> 11
        # A file's byte order mark is dropped, so no text would come before a cut that followed it.
        is_text = valid & (codes != _BYTE_ORDER_MARK)
        is_cut = self._after_each(codes) & is_text[:-1] & valid[1:]
        return offsets[1 + np.flatnonzero(is_cut)]

    def _after_each(self, codes: Int64s) -> NDArray[np.bool_]:
        """Say for each character but the last whether the steps allow a cut after it."""
        if self._steps:
            classes = self._steps.tables.classes_of(codes)
            return self._steps.cuts[classes[:-1], classes[1:]]
        assert self._flags is not None
        flags = self._flags[codes]
        letter, number = flags & LETTER != 0, flags & NUMBER != 0
        extends_word = letter | (flags == MARK) | (codes == ord("'"))
        return np.asarray((letter[:-1] & ~extends_word[1:]) | (number[:-1] & ~number[1:]))


def last_cut(
    data: Bytes | bytearray, searched: int, find: Callable[[bytes], Int64s], margin: int
) -> int:
    """Return the last cut after `searched` that no later text can undo, or 0.

    `find` lists the cuts of some bytes, and `margin` bytes on each side decide what is one.
    """
    end, span = len(data) - margin, _FIRST_SEARCH_BYTES
    while end > searched:
        start = max(searched, end - span)
        origin = max(0, start - margin)
        found = origin + find(bytes(data[origin : end + margin]))
        found = found[(found > start) & (found <= end)]
        if len(found):
            return int(found[-1])
        end, span = start, min(4 * span, _LONGEST_SEARCH_BYTES)
    return 0
