"""Classes of characters, as tables with one byte of flags for each code point.

The flags come from `regex`, so that every scanner follows the same version of Unicode.
"""

import functools
import hashlib
from collections.abc import Mapping

import numpy as np

from ray_bpe.jit import Bytes
from ray_bpe.jit.cache import cached_bytes

CODE_POINTS = 0x110000

# The mask scanner's flags. A character is exactly one of the first four. UPPER and LOWER are the
# overlapping sets of `o200k`: caseless letters and marks are in both, and a mark is also OTHER.
LETTER, NUMBER, SPACE, OTHER, NEWLINE, UPPER, LOWER = (1 << bit for bit in range(7))
MARK = OTHER | UPPER | LOWER

_MEMBERS = {
    LETTER: r"\p{L}",
    NUMBER: r"\p{N}",
    SPACE: r"\s",
    NEWLINE: r"[\r\n]",
    UPPER: r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    LOWER: r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
}


@functools.cache
def class_table(simple_spaces: bool = False) -> Bytes:
    """Return flags by code point. With `simple_spaces`, whitespace is only `[\\t\\n\\f\\r ]`."""
    import regex

    # Building takes longer than training on a small corpus, so it is kept beside the kernels.
    table = np.frombuffer(cached_bytes(f"classes-{regex.__version__}", _flags), np.uint8).copy()
    if simple_spaces:
        table[table == SPACE] = OTHER
        table[list(b"\t\f ")] = SPACE
    return table


@functools.cache
def unicode_digest(simple_spaces: bool) -> str:
    """Name the Unicode version in effect, since a new letter changes the counts."""
    return hashlib.sha256(class_table(simple_spaces).data).hexdigest()[:16]


def runs_of(charset: str) -> list[tuple[int, int]]:
    """Return the ranges of code points that a regex for one character matches."""
    import regex

    return [run.span() for run in regex.finditer(charset + "+", _every_character())]


@functools.cache
def _every_character() -> str:
    return np.arange(CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def flag_table(members: Mapping[int, str]) -> Bytes:
    """Give each flag to the code points that its regex matches."""
    table = np.zeros(CODE_POINTS, np.uint8)
    for flag, charset in members.items():
        for start, end in runs_of(charset):
            table[start:end] |= flag
    return table


def _flags() -> bytes:
    table = flag_table(_MEMBERS)
    table[table & (LETTER | NUMBER | SPACE) == 0] |= OTHER
    return table.tobytes()
