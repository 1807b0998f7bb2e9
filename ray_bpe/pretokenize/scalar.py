"""Scans for the presets that have a dialect, one character at a time.

`pretoken_end` is their complete definition, and `masks` is a faster way for common text.
"""

from typing import NamedTuple

from ray_bpe.jit import Bytes, inline
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.kernels.utf8 import code_point_at
from ray_bpe.pretokenize.classes import LETTER, LOWER, NEWLINE, NUMBER, OTHER, SPACE, UPPER
from ray_bpe.pretokenize.patterns import GPT2_FAMILY, O200K_FAMILY, Dialect

APOSTROPHE, BLANK, SLASH, LF, CR = b"' /\n\r"
_S, _D, _M, _T = b"sdmt"
_LL, _VE, _RE, _LONG_S = (int.from_bytes(pair.encode()) for pair in ("ll", "ve", "re", "ſ"))


class Piece(NamedTuple):
    """A piece is valid UTF-8 with no special token. The pattern sees nothing from `end` on."""

    data: Bytes
    end: int
    classes: Bytes


@inline
def _class_at(piece: Piece, position: int) -> tuple[int, int]:
    """Return a character's flags (0 at the end of the piece), and where the next one starts."""
    if position >= piece.end:
        return 0, position
    code_point, after = code_point_at(piece.data, position)
    return signed(piece.classes[unsigned(code_point)]), after


@inline
def _byte_at(piece: Piece, position: int) -> int:
    return signed(piece.data[position]) if position < piece.end else 0


@inline
def _run(piece: Piece, position: int, members: int, watched: int) -> tuple[int, int, int]:
    """Skip `members`. Return the end, where the last one starts, and the end of the last `watched`.

    The last two are the start of the run if there is no such character.
    """
    last = after_watched = position
    while True:
        flags, after = _class_at(piece, position)
        if not flags & members:
            return position, last, after_watched
        if flags & watched:
            after_watched = after
        last, position = position, after


@inline
def _skip(piece: Piece, position: int, members: int) -> int:
    return _run(piece, position, members, members)[0]


@inline
def _contraction_end(piece: Piece, start: int, any_case: bool) -> int:
    """Return the end of 's, 'd, 'm, 't, 'll, 've or 're at `start`, or else `start`."""
    if _byte_at(piece, start) != APOSTROPHE:
        return start
    one = _byte_at(piece, start + 1)
    two = one << 8 | _byte_at(piece, start + 2)
    if any_case:
        if two == _LONG_S:
            return start + 3
        one, two = one | 0x20, two | 0x2020
    if (one == _S) | (one == _D) | (one == _M) | (one == _T):
        return start + 2
    return start + 3 if (two == _LL) | (two == _VE) | (two == _RE) else start


@inline
def _spaces_end(piece: Piece, start: int, dialect: Dialect) -> int:
    r"""Follow `\s++$|\s*[\r\n]+|\s+(?!\S)|\s+`, or those branches that the dialect has."""
    end, last, after_newline = _run(piece, start, signed(SPACE), signed(NEWLINE))
    at_the_end = end == piece.end
    if dialect.simple_spaces or (at_the_end and dialect.final_spaces_whole):
        return end
    if dialect.family != GPT2_FAMILY and after_newline > start:
        return after_newline
    return end if at_the_end or last == start else last


@inline
def _digits_end(piece: Piece, position: int, max_digits: int) -> int:
    for _ in range(max_digits):
        flags, after = _class_at(piece, position)
        if not flags & NUMBER:
            break
        position = after
    return position


@inline
def _punctuation_end(piece: Piece, position: int, takes_slashes: bool) -> int:
    position = _skip(piece, position, signed(OTHER))
    while True:
        byte = _byte_at(piece, position)
        if not (byte == LF or byte == CR or (takes_slashes and byte == SLASH)):  # noqa: SIM109
            return position
        position += 1


@inline
def _cased_word(piece: Piece, start: int) -> tuple[int, bool]:
    """Return the end of `UPPER* LOWER+` and True, or else the end of `UPPER*` and False."""
    upper_end, _, after_caseless = _run(piece, start, signed(UPPER), signed(LOWER))
    lower_end = _skip(piece, upper_end, signed(LOWER))
    if lower_end > upper_end:
        return lower_end, True
    if after_caseless > start:
        return after_caseless, True
    return upper_end, False


@inline
def _o200k_word_end(piece: Piece, start: int, flags: int, body: int) -> int:
    """Return the end of a word whose letters start at `body`, or `start` if there is none."""
    end, has_lower = _cased_word(piece, body)
    if flags & LOWER and not has_lower:
        # A mark that fails as the prefix of a word with lower case is such a word by itself.
        end = body
    elif end == body:
        return start
    return _contraction_end(piece, end, True)


@inline
def pretoken_end(piece: Piece, start: int, dialect: Dialect) -> int:
    """Return the end of the pretoken that starts at `start`."""
    family = dialect.family
    if family != O200K_FAMILY:
        end = _contraction_end(piece, start, family != GPT2_FAMILY)
        if end > start:
            return end
    flags, second = _class_at(piece, start)
    next_flags = _class_at(piece, second)[0]
    # A blank joins what follows it, so what follows decides the kind of pretoken.
    joined = next_flags if _byte_at(piece, start) == BLANK else flags

    if family == GPT2_FAMILY:
        kind = joined & (LETTER | NUMBER | OTHER)
        if kind:
            return _skip(piece, second, kind)
    else:
        if flags & NUMBER:
            return _digits_end(piece, start, dialect.max_digits)
        body = start if flags & (LETTER | NEWLINE) else second
        if family == O200K_FAMILY:
            end = _o200k_word_end(piece, start, flags, body)
            if end > start:
                return end
        elif (flags if body == start else next_flags) & LETTER:
            return _skip(piece, second, signed(LETTER))
        if joined & OTHER:
            return _punctuation_end(piece, second, family == O200K_FAMILY)
    return _spaces_end(piece, start, dialect)
