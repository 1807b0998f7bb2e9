r"""The mask scanner: it finds where pretokens start in 64 bytes at once, by arithmetic on masks.

Bit i of a mask speaks of byte i. The drawings put bit 0 on the left, so `mask << 1` moves each bit
to the next byte, and a sum carries to the right. In their text `_` is a blank and `$` a newline.

A stride begins at the start of a pretoken, and no preset looks behind, so strides share no state.
The rules here cover common text only. Bytes that they do not cover, such as the apostrophes of
contractions, are marked `hard`, and the scalar scanner takes over there.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Bytes, Int64s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import (
    NONE,
    ONE,
    STRIDE,
    Mask,
    bits_below,
    leading_zeros,
    trailing_zeros,
    unsigned,
)
from ray_bpe.kernels.intrinsics import range_mask
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import code_point_at
from ray_bpe.pretokenize.classes import LETTER, LOWER, MARK, NUMBER, SPACE, UPPER
from ray_bpe.pretokenize.patterns import GPT2_FAMILY, O200K_FAMILY, Dialect
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.scalar import APOSTROPHE, BLANK, CR, LF, SLASH, Piece, pretoken_end
from ray_bpe.pretokenize.stages import append_starts, room_for_offsets

_TAB, _VERTICAL_TAB = b"\t\v"


class MaskScanner(NamedTuple):
    classes: Bytes
    dialect: Dialect

    def scan(self, strings: Strings, kinds: Int64s, space: MutInt64s) -> Strings:
        offsets = room_for_offsets(strings, space)
        return Strings(strings.data, offsets[: self.scan_into(*strings, kinds, offsets)])

    def scan_into(self, data: Bytes, bounds: Int64s, kinds: Int64s, offsets: MutInt64s) -> int:
        """Return the number of offsets. There must be room as `room_for_offsets` makes it."""
        return _scan(data, bounds, kinds, self, offsets)

    def cuts_between(self, codes: Int64s) -> NDArray[np.bool_]:
        """Cut after a letter that no letter, mark or apostrophe follows, and after the last of a
        run of numbers. Stored counts and seeded samples depend on this rule.
        """
        flags = self.classes[codes]
        letter, number = flags & LETTER != 0, flags & NUMBER != 0
        extends_word = letter | (flags == MARK) | (codes == APOSTROPHE)
        return np.asarray((letter[:-1] & ~extends_word[1:]) | (number[:-1] & ~number[1:]))


class _Stride(NamedTuple):
    """The classes of a stride's bytes. All bytes of a character have its bits."""

    letter: Mask
    upper: Mask  # letters in the UPPER set; caseless ones are also in `lower`
    lower: Mask
    digit: Mask
    space: Mask
    other: Mask
    blank: Mask  # U+0020 alone
    newline: Mask
    slash: Mask
    continuation: Mask  # bytes that are not the first of their character
    hard: Mask


@inline
def _first_of_runs(mask: Mask) -> Mask:
    return mask & ~(mask << 1)


@inline
def _classify_wide(piece: Piece, start: int, leads: Mask, marks_are_hard: bool) -> tuple[Mask, ...]:
    """Return the upper, lower and hard bytes beyond ASCII, up to the first hard one."""
    upper = lower = NONE
    while leads:
        bit = trailing_zeros(leads)
        code_point, after = code_point_at(piece.data, start + bit)
        flags = piece.classes[unsigned(code_point)]
        if flags & (NUMBER | SPACE) or (marks_are_hard and flags == MARK):
            return upper, lower, ONE << bit
        if flags & LETTER:
            its_bytes = ((ONE << (after - start - bit)) - ONE) << bit
            upper |= its_bytes if flags & UPPER else NONE
            lower |= its_bytes if flags & LOWER else NONE
        leads &= leads - ONE
    return upper, lower, NONE


@inline
def _classify(piece: Piece, start: int, family: int) -> _Stride:
    data = piece.data
    hard = ~bits_below(piece.end - start)
    hard |= range_mask(data, start, APOSTROPHE, APOSTROPHE)
    hard |= range_mask(data, start, _VERTICAL_TAB, _VERTICAL_TAB)
    leads = range_mask(data, start, 0xC0, 0xFF) & bits_below(trailing_zeros(hard))
    upper, lower, hard_wide = _classify_wide(piece, start, leads, family == O200K_FAMILY)
    upper |= range_mask(data, start, 0x41, 0x5A)
    lower |= range_mask(data, start, 0x61, 0x7A)
    digit = range_mask(data, start, 0x30, 0x39)
    blank = range_mask(data, start, BLANK, BLANK)
    space = blank | range_mask(data, start, _TAB, CR)
    return _Stride(
        upper | lower,
        upper,
        lower,
        digit,
        space,
        ~(upper | lower | digit | space),
        blank,
        range_mask(data, start, LF, LF) | range_mask(data, start, CR, CR),
        range_mask(data, start, SLASH, SLASH),
        range_mask(data, start, 0x80, 0xBF),
        hard | hard_wide,
    )


@inline
def _gpt2_starts(stride: _Stride, simple_spaces: bool) -> Mask:
    r"""Return the starts under the `gpt2` family.

    text    if___x1_==_2
    spaces  ..1.1..1..1.    `\s+(?!\S)` takes a run but for its last space, which starts anew
    words   1....11.1..1    the runs of `\p{L}+`, `\p{N}+` and `[^\s\p{L}\p{N}]+`
    result  1.1.1.11..1.    ` ?`: a blank that starts a pretoken takes the run after it
    """
    spaces = _first_of_runs(stride.space)
    if not simple_spaces:
        spaces |= stride.space & ~(stride.space >> 1)
    words = (
        _first_of_runs(stride.letter) | _first_of_runs(stride.digit) | _first_of_runs(stride.other)
    )
    return spaces | words & ~((spaces & stride.blank) << 1)


@inline
def _digit_group_starts(digit: Mask, max_digits: int) -> Mask:
    r"""Return the starts of `\p{N}{1,3}`, where 3 is `max_digits`.

    text             1234567_89
    ends_longer_run  ...1111...    the digits that have three digits before them
    result           1..1..1.1.    each start is moved on by three for as long as it lands there
    """
    ends_longer_run = digit
    for _ in range(max_digits):
        ends_longer_run &= ends_longer_run << 1
    starts = latest = _first_of_runs(digit)
    while latest:
        latest = latest << max_digits & ends_longer_run
        starts |= latest
    return starts


@inline
def _cl100k_starts(stride: _Stride, max_digits: int) -> tuple[Mask, Mask]:
    r"""Return the starts under the `cl100k` family, and more hard bytes.

    Adding a run's first bit to the run clears it, and carries a bit to the byte after it.

    text                 f(x):$$___y_=$_$z
    punctuation          .1.1.............    ` ?[^\s\p{L}\p{N}]+` starts here, or at a blank before
    after_punctuation    .....11......1...    its `[\r\n]*` takes these
    indents              .......1......1..    `\s*[\r\n]+` has ended before these
    last_inline          .........1.1.....    `\s+(?!\S)` leaves these to what follows
    spaces               .......1.1.1..1..    where whitespace starts a pretoken
    after_prefix         ..1.1.....1.1....    `[^\r\n\p{L}\p{N}]?` joins a letter that stands here
    words                1...............1    so `\p{L}+` starts a pretoken only here
    ends_line_of_spaces  ...............1.    hard: `\s*[\r\n]+` goes on past the indent before it
    """
    newline = stride.newline
    after_punctuation = newline & ~(newline + (newline & stride.other << 1))
    inline = stride.space & ~newline
    indents = inline & newline << 1
    last_inline = inline & ~(stride.space >> 1)
    spaces = _first_of_runs(stride.space & ~after_punctuation) | indents | last_inline
    punctuation = _first_of_runs(stride.other) & ~(stride.blank << 1)
    after_prefix = ((last_inline | punctuation) << 1) + stride.continuation
    words = _first_of_runs(stride.letter) & ~(after_prefix & ~stride.continuation)
    ends_line_of_spaces = (inline + indents) & newline
    starts = spaces | punctuation | words | _digit_group_starts(stride.digit, max_digits)
    return starts, ends_line_of_spaces


@inline
def _case_starts(stride: _Stride) -> tuple[Mask, Mask]:
    r"""Return the starts and hard bytes that `o200k` adds to those of `cl100k`.

    text     getHTTPCode;$/
    capital  ...11111......
    starts   ...1..........    `UPPER* LOWER+` ends where a capital follows lower case
    hard     .............1    `[\r\n/]*` may take it. A capital after a caseless letter is hard too
    """
    capital = stride.upper & ~stride.lower
    caseless = stride.upper & stride.lower
    return capital & stride.lower << 1, capital & caseless << 1 | stride.slash & stride.newline << 1


@inline
def _stride_starts(piece: Piece, start: int, dialect: Dialect) -> tuple[Mask, int]:
    """Return the certain starts after `start`, and the first hard byte (64 for none)."""
    stride = _classify(piece, start, dialect.family)
    hard = stride.hard
    if dialect.family == GPT2_FAMILY:
        starts = _gpt2_starts(stride, dialect.simple_spaces)
    else:
        starts, more_hard = _cl100k_starts(stride, dialect.max_digits)
        hard |= more_hard
        if dialect.family == O200K_FAMILY:
            more_starts, more_hard = _case_starts(stride)
            starts |= more_starts
            hard |= more_hard
    first_hard = trailing_zeros(hard)
    # How whitespace splits depends on what follows it, so stop at the last byte that is not.
    certain = STRIDE - leading_zeros(~stride.space & bits_below(first_hard))
    return starts & bits_below(certain) & ~ONE, first_hard


@inline
def _scan_piece(piece: Piece, start: int, dialect: Dialect, offsets: MutInt64s, count: int) -> int:
    while start < piece.end:
        scalar_through = start
        if start + STRIDE <= len(piece.data):
            origin = start
            starts, first_hard = _stride_starts(piece, origin, dialect)
            if starts:
                count = append_starts(offsets, count, origin, starts)
                start = origin + STRIDE - 1 - leading_zeros(starts)
            if first_hard < STRIDE:
                scalar_through = min(origin + first_hard, piece.end - 1)
        while start <= scalar_through:
            start = pretoken_end(piece, start, dialect)
            offsets[unsigned(count)] = start
            count += 1
    return count


@kernel
def _scan(data: Bytes, bounds: Int64s, kinds: Int64s, scan: MaskScanner, offsets: MutInt64s) -> int:
    offsets[0] = bounds[0]
    count = 1
    for i in range(len(kinds)):
        if kinds[i] == TEXT:
            piece = Piece(data, bounds[i + 1], scan.classes)
            count = _scan_piece(piece, bounds[i], scan.dialect, offsets, count)
        else:
            offsets[count] = bounds[i + 1]
            count += 1
    return count
