"""JSON's strings, numbers and literals, as steps of the kernel in `json_scan.py`.

Each step returns where its token ends, or REFUSED if the token is not plainly sound. No step goes
past a line feed, but it may read and write a stride beyond where it stands.
"""

import numpy as np

from ray_bpe.jit import Bytes, MutBytes, inline
from ray_bpe.kernels.bits import NONE, STRIDE, signed, trailing_zeros, unsigned
from ray_bpe.kernels.intrinsics import copy_stride, load_int64, range_mask
from ray_bpe.kernels.utf8 import put_code_point

REFUSED = -1
QUOTE, _BACKSLASH, _SPACE, _TAB, _MINUS, _PLUS, _POINT, _ZERO, _E = b'"\\ \t-+.0e'
_LOWER_CASE = 0x20  # the bit
_LAST_CONTROL = 0x1F
_ALL = ~NONE
_NULL, _TRUE, _FALSE, _NAN, _UNICODE_ESCAPE = (
    int.from_bytes(spelling, "little") for spelling in (b"null", b"true", b"false", b"NaN", b"\\u")
)
_LONGEST_NUMBER = 100  # parsers disagree on the value of a much longer one

# By the byte after a backslash: the byte that the two stand for, or else 0.
_UNESCAPED = np.zeros(256, np.uint8)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
# By byte: its value as a hex digit, or else -1.
_HEX = np.full(256, -1, np.int8)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


@inline
def skip_spaces(data: Bytes, at: int) -> int:
    while data[unsigned(at)] == _SPACE or data[unsigned(at)] == _TAB:
        at += 1
    return at


@inline
def read_string(data: Bytes, at: int, text: MutBytes, end: int) -> tuple[int, int]:
    """Unescape the string whose content starts at `at` to `text[end:]`, and return both ends.

    Each run of plain bytes is copied as a whole stride, and the next run overwrites the excess.
    Finding the next stride's mask early halves the speed: LLVM carries it over as 64 single bits.
    """
    while True:
        origin = at
        stops = range_mask(data, at, QUOTE, QUOTE) | range_mask(data, at, _BACKSLASH, _BACKSLASH)
        stops |= range_mask(data, at, 0, _LAST_CONTROL)
        copy_stride(text, end, data, at)
        while stops:
            stop = origin + trailing_zeros(stops)
            end += stop - at
            if data[unsigned(stop)] != _BACKSLASH:
                return (stop + 1 if data[unsigned(stop)] == QUOTE else REFUSED), end
            byte = _UNESCAPED[data[unsigned(stop + 1)]]
            if byte:
                text[unsigned(end)] = byte
                at, end = stop + 2, end + 1
            else:
                at, end = _read_unicode_escapes(data, stop, text, end)
                if at == REFUSED:
                    return REFUSED, end
            if at >= origin + STRIDE:
                break
            copy_stride(text, end, data, at)
            stops &= _ALL << unsigned(at - origin)
        else:
            at, end = origin + STRIDE, end + origin + STRIDE - at


@inline
def _read_unicode_escapes(data: Bytes, at: int, text: MutBytes, end: int) -> tuple[int, int]:
    r"""Read a whole run of `\uXXXX`, as `ensure_ascii` writes for most scripts."""
    while True:
        code = _escaped_unit(data, at)
        if code >> 11 == 0xD800 >> 11:
            at += 6
            low = _escaped_unit(data, at)
            is_pair = code < 0xDC00 and low >> 10 == 0xDC00 >> 10
            code = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF) if is_pair else -1
        if code < 0:
            return REFUSED, end
        at, end = at + 6, put_code_point(text, end, code)
        if load_int64(data, at) & 0xFFFF != _UNICODE_ESCAPE:
            return at, end


@inline
def _escaped_unit(data: Bytes, at: int) -> int:
    r"""Return the value of the `\uXXXX` at `at`, or a negative number if there is none."""
    six = load_int64(data, at)
    high = signed(_HEX[six >> 16 & 0xFF]) << 4 | _HEX[six >> 24 & 0xFF]
    low = signed(_HEX[six >> 32 & 0xFF]) << 4 | _HEX[six >> 40 & 0xFF]
    return high << 8 | low if six & 0xFFFF == _UNICODE_ESCAPE else -1


@inline
def is_null(data: Bytes, at: int) -> bool:
    return bool(load_int64(data, at) & 0xFFFF_FFFF == _NULL)


@inline
def read_scalar(data: Bytes, start: int) -> int:
    """Read a number, `true`, `false`, or the `NaN` that Python writes."""
    eight = load_int64(data, start)
    if eight & 0xFFFF_FFFF == _TRUE:
        return start + 4
    if eight & 0xFF_FFFF_FFFF == _FALSE:
        return start + 5
    if eight & 0xFF_FFFF == _NAN:
        return start + 3
    at = start + (data[start] == _MINUS)
    at = at + 1 if data[at] == _ZERO else _read_digits(data, at)
    if at != REFUSED and data[at] == _POINT:
        at = _read_digits(data, at + 1)
    if at != REFUSED and data[at] | _LOWER_CASE == _E:
        at = _read_digits(data, at + 1 + (data[at + 1] == _PLUS) + (data[at + 1] == _MINUS))
    return at if at - start <= _LONGEST_NUMBER else REFUSED


@inline
def _read_digits(data: Bytes, start: int) -> int:
    at = start
    while _ZERO <= data[unsigned(at)] <= _ZERO + 9:
        at += 1
    return at if at > start else REFUSED
