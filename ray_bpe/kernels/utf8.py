"""Checks, reads and writes UTF-8, for kernels and for NumPy."""

import numpy as np

from ray_bpe.jit import Bytes, Int64s, MutBytes, inline, kernel
from ray_bpe.kernels.bits import NONE, STRIDE, signed, unsigned
from ray_bpe.kernels.intrinsics import range_mask
from ray_bpe.kernels.strings import Strings, offsets_of

_INVALID = -1


def is_utf8(strings: Strings) -> bool:
    """Say whether each string is valid. Other threads run meanwhile."""
    unchecked = _check_strides(*strings)
    if unchecked == _INVALID:
        return False
    try:
        strings.data[unchecked : strings.offsets[-1]].tobytes().decode()
    except UnicodeDecodeError:
        return False
    return True


@kernel
def _check_strides(data: Bytes, offsets: Int64s) -> int:
    """Return _INVALID, or else where a short rest starts that is still to be checked."""
    start, end = offsets[0], offsets[len(offsets) - 1]
    for offset in offsets:
        if offset < end and data[offset] & 0xC0 == 0x80:
            return _INVALID
    at, owed = start, NONE  # the continuation bytes that the stride before calls for
    while at + STRIDE < end:
        high = range_mask(data, at, 0x80, 0xFF)
        if high | owed:
            follows = range_mask(data, at, 0x80, 0xBF)
            # These are the first bytes of characters of at least so many bytes.
            two = range_mask(data, at, 0xC2, 0xF4)
            three, four = range_mask(data, at, 0xE0, 0xF4), range_mask(data, at, 0xF0, 0xF4)
            wrong = (follows ^ (owed | two << 1 | three << 2 | four << 3)) | high & ~(two | follows)
            # The second byte shows overlong forms, surrogates and what lies above U+10FFFF.
            below_a0 = range_mask(data, at + 1, 0, 0x9F)
            below_90 = range_mask(data, at + 1, 0, 0x8F)
            wrong |= range_mask(data, at, 0xE0, 0xE0) & below_a0
            wrong |= range_mask(data, at, 0xED, 0xED) & ~below_a0
            wrong |= range_mask(data, at, 0xF0, 0xF0) & below_90
            wrong |= range_mask(data, at, 0xF4, 0xF4) & ~below_90
            if wrong:
                return _INVALID
            owed = two >> 63 | three >> 62 | four >> 61
        at += STRIDE
    return int(previous_start(data, at) if owed else at)


def characters_of(data: bytes) -> tuple[Int64s, Int64s]:
    """Return the code points and their offsets. Each invalid byte becomes a lone surrogate."""
    text = data.decode(errors="surrogateescape")
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)
    is_invalid = codes >> 11 == 0xD800 >> 11
    widths = np.where(is_invalid, 1, 1 + np.searchsorted([0x7F, 0x7FF, 0xFFFF], codes))
    return codes, offsets_of(widths)


@inline
def code_point_at(data: Bytes, position: int) -> tuple[int, int]:
    """Return the character at `position` of valid UTF-8, and where the next one starts."""
    lead = signed(data[unsigned(position)])
    if lead < 0x80:
        return lead, position + 1
    second = signed(data[unsigned(position + 1)]) & 0x3F
    if lead < 0xE0:
        return (lead & 0x1F) << 6 | second, position + 2
    two_more = second << 6 | signed(data[unsigned(position + 2)]) & 0x3F
    if lead < 0xF0:
        return (lead & 0x0F) << 12 | two_more, position + 3
    three_more = two_more << 6 | signed(data[unsigned(position + 3)]) & 0x3F
    return (lead & 0x07) << 18 | three_more, position + 4


@inline
def previous_start(data: Bytes, end: int) -> int:
    """Return the start of the character that ends here in valid text."""
    start = end - 1
    while data[unsigned(start)] & 0xC0 == 0x80:
        start -= 1
    return start


@inline
def put_code_point(text: MutBytes, end: int, code: int) -> int:
    """Append a character that is no surrogate at `end`, and return the new end."""
    if code < 0x80:
        text[unsigned(end)] = code
        return end + 1
    if code < 0x800:
        text[unsigned(end)] = 0xC0 | code >> 6
    else:
        if code < 0x10000:
            text[unsigned(end)] = 0xE0 | code >> 12
        else:
            text[unsigned(end)] = 0xF0 | code >> 18
            end += 1
            text[unsigned(end)] = 0x80 | code >> 12 & 0x3F
        end += 1
        text[unsigned(end)] = 0x80 | code >> 6 & 0x3F
    text[unsigned(end + 1)] = 0x80 | code & 0x3F
    return end + 2
