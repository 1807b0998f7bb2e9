r"""Decides in which of the two syntaxes of `regex` a step is read.

They differ inside sets: V1 has nested sets and the operators `&&`, `--`, `||` and `~~`, which are
plain characters to V0. A step is read as V0 unless it has a nested set or `&&`, as Kimi's and
BLOOM's do. It is then read as V1 without full case folding, unless it says `(?V0)` or only V0 can
read it, like `[[\]]`. Version 1 of the stored formats meant V0.

Hugging Face's spellings `\k<name>` and `\x{0F0B}` are read too. To `regex` they would be errors.
"""

import re
from typing import TYPE_CHECKING

from ray_bpe.errors import ConfigError

if TYPE_CHECKING:
    import regex

V0, V1 = "(?V0)", "(?V1-f)"

_ESCAPE_OR_POSIX_CLASS = re.compile(r"\\.|(?<=.)\[:\^?\w+:\](?=.*\])", re.DOTALL)
_FLAT_SET = re.compile(r"\[\^?+(.[^\]]*)", re.DOTALL)
_V1_IN_A_SET = re.compile(r"\[|&&")
_CLASS_AND_DASHES = re.compile(r"(?:\\[pP]\{[^}]*\}|\\[dsw])--(?!$)", re.IGNORECASE)
_VERSION_FLAG = re.compile(r"\(\?[a-zA-Z]*V[01]")
_FOREIGN_ESCAPE = re.compile(r"\\(?:k(<\w+>)|x\{([0-9A-Fa-f]{1,8})\}|.)", re.DOTALL)


def respelled(pattern: str) -> str:
    """Give Hugging Face's escapes the spellings that `regex` knows."""

    def escape(found: re.Match[str]) -> str:
        return rf"\g{found[1]}" if found[1] else rf"\U{found[2]:0>8}" if found[2] else found[0]

    return _FOREIGN_ESCAPE.sub(escape, pattern)


def needs_v1(pattern: str) -> bool:
    """Say whether the step is read as V1, and `regex.compile` alone might read it otherwise."""
    plain = _ESCAPE_OR_POSIX_CLASS.sub("_", pattern)
    if _VERSION_FLAG.search(plain) or not any(map(_V1_IN_A_SET.search, _FLAT_SET.findall(plain))):
        return False
    import regex

    try:
        regex.compile(V1 + respelled(pattern))
    except regex.error:
        return False
    return True


def has_idle_difference(pattern: str) -> bool:
    r"""Say whether a set such as `[\w--\d]` looks like a difference, and is read as a union."""
    looks_so = any(map(_CLASS_AND_DASHES.search, _FLAT_SET.findall(pattern)))
    return looks_so and not _VERSION_FLAG.search(pattern) and not needs_v1(pattern)


def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    """Give a step to the `regex` library, or say what is wrong with it."""
    import regex

    if r"\K" in re.findall(r"\\.", pattern):
        raise ConfigError(r"with \K, a pattern's matches may never advance: use a lookbehind")
    try:
        return regex.compile(V1 * needs_v1(pattern) + respelled(pattern))
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise ConfigError(f"the pattern {pattern!r} is not a regular expression: {error}") from None
