"""Reads a regular expression as a tree, for the compiler and for `formats.dialects`.

The tree gives structure and keeps each node's text. What an escape or a set means is left to the
reader, since that depends on the regex engine.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ray_bpe.pretokenize.syntax import V0, V1, needs_v1

LOOKAHEADS, LOOKBEHINDS = ("(?=", "(?!"), ("(?<=", "(?<!")
_NAME = r"[A-Za-z0-9 &_.-]*"
_PROPERTY = rf"\^?{_NAME}(?:[:=](?! *[}}:]){_NAME}(?:/{_NAME})?)?"
_ESCAPE = (
    rf"\\(?:[pP](?:\{{{_PROPERTY}\}}|[CLMNPSZ])|[xN]\{{[A-Za-z0-9 -]*\}}"
    r"|x\w\w|u\w{4}|U\w{8}|0[0-7]{0,2}|.)"
)
_CHARACTER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_POSIX_CLASS = re.compile(rf"\[:{_PROPERTY}:\]")
_ANCHOR = re.compile(r"[$^]|\\[AZzbBmM]")
_FLAGS = re.compile(r"\(\?[a-zA-Z]*(?:-[a-zA-Z]+)?(?<!\?)\)")
_OPENING = re.compile(r"\((?:\?(?:<?[=!]|>|P?<\w+>|[a-zA-Z]*(?:-[a-zA-Z]+)?:)|(?![?*]))")
_QUANTIFIER = re.compile(r"([?*+]|\{(?!\})([0-9]{0,9})(?:,([0-9]{0,9}))?\})([?+]?)")
_SHORT_QUANTIFIERS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_REFERENCE = re.compile(r"\\[gk]<(\w+)>|\(\?P=(\w+)\)|\\([1-9])(?![0-9])")
# These are other references to groups, fuzzy matching, and the like.
_NO_CHARACTER = re.compile(r"\\[1-9gGKLRXkN]$|\\[pP]$|[?*+\\]$")
_FUZZY = re.compile(r"\{(?:[0-9,]|[deis][^a-zA-Z])")
_CLASS_ESCAPE = re.compile(r"\\[pPsSdDwWh]|\[.")
_DEEPEST = 50


class UnsupportedError(Exception):
    """A step is beyond what is understood here. The argument completes "the pattern has ..."."""


class SetSyntax(NamedTuple):
    """Regex engines differ in what is special inside square brackets."""

    nests: bool
    operators: tuple[str, ...]


FLAT_SETS = SetSyntax(False, ())
V1_SETS = SetSyntax(True, ("&&", "--", "||", "~~"))
ONIGURUMA_SETS = SetSyntax(True, ("&&",))


@dataclass(frozen=True)
class Node:
    text: str


class Character(Node):
    r"""Matches one character: it is a literal, a dot or an escape such as `\p{L}`."""


class Anchor(Node):
    r"""Matches a place, as `$` and `\b` do."""


class Flags(Node):
    """Sets flags for the rest of its group, as `(?i)` does."""


@dataclass(frozen=True)
class Reference(Node):
    r"""Matches what a group has matched, as `\k<g>` and `\1` do."""

    group: str  # its name or number


@dataclass(frozen=True)
class Set(Node):
    negated: bool
    members: "tuple[str | Set, ...]"  # literals, escapes, the dashes of ranges, and operators


@dataclass(frozen=True)
class Group(Node):
    opening: str  # such as "(?i:", or "" for the whole pattern
    branches: tuple[tuple[Node, ...], ...]


@dataclass(frozen=True)
class Repeat(Node):
    body: Node
    least: int
    most: int | None  # None for no limit
    times: str  # how the two were written, such as "+" or "{1,3}"
    mode: str  # "" is greedy, "?" is lazy and "+" is possessive


def parse_step(step: str) -> tuple[Group, SetSyntax]:
    """Read a step in the syntax in which `compile_pattern` reads it."""
    sets = V1_SETS if step.startswith(V1) or needs_v1(step) else FLAT_SETS
    return parse(step.removeprefix(V1 if sets.nests else V0), sets), sets


def parse(pattern: str, sets: SetSyntax) -> Group:
    return _Parser(pattern, sets).whole()


def may_be_empty(node: Node) -> bool:
    if isinstance(node, Repeat):
        return node.least == 0 or may_be_empty(node.body)
    if isinstance(node, Group) and not is_place(node):
        return any(all(map(may_be_empty, branch)) for branch in node.branches)
    return not isinstance(node, Character | Set | Reference)


def is_place(node: Node) -> bool:
    """Say whether the node is an anchor or a lookaround."""
    is_lookaround = isinstance(node, Group) and node.opening in LOOKAHEADS + LOOKBEHINDS
    return is_lookaround or isinstance(node, Anchor)


def is_class(member: "str | Set") -> bool:
    """Say whether a set's member stands for many characters, and so cannot bound a range."""
    return isinstance(member, Set) or bool(_CLASS_ESCAPE.match(member))


class _Parser:
    def __init__(self, pattern: str, sets: SetSyntax) -> None:
        self._pattern, self._sets, self._position = pattern, sets, 0

    def whole(self) -> Group:
        branches = self._branches(0)
        if self._position < len(self._pattern):
            raise UnsupportedError("')'")
        return Group(self._pattern, "", branches)

    def _sees(self, *texts: str) -> bool:
        return self._pattern.startswith(texts, self._position)

    def _skip(self, *texts: str) -> str:
        """Pass the first of the texts that comes next, and return it. Return "" if none does."""
        found = next(filter(self._sees, texts), "")
        self._position += len(found)
        return found

    def _take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if match := token.match(self._pattern, self._position):
            self._position = match.end()
        return match

    def _since(self, start: int) -> str:
        return self._pattern[start : self._position]

    def _branches(self, depth: int) -> tuple[tuple[Node, ...], ...]:
        branches: list[list[Node]] = [[]]
        while self._position < len(self._pattern) and not self._sees(")"):
            if self._skip("|"):
                branches.append([])
            else:
                branches[-1].append(self._repeated(self._atom(depth)))
        return tuple(map(tuple, branches))

    def _atom(self, depth: int) -> Node:
        if depth > _DEEPEST:
            raise UnsupportedError(f"groups more than {_DEEPEST} deep")
        if anchor := self._take(_ANCHOR):
            return Anchor(anchor[0])
        if flags := self._take(_FLAGS):
            return Flags(flags[0])
        if reference := self._take(_REFERENCE):
            return Reference(reference[0], next(filter(None, reference.groups())))
        if self._sees("("):
            return self._group(depth)
        if self._sees("["):
            return self._set(depth)
        if braces := self._take(_QUANTIFIER) or self._take(_FUZZY):
            raise UnsupportedError(repr(braces[0]))
        text = self._character()
        if _NO_CHARACTER.match(text):
            raise UnsupportedError(repr(text))
        return Character(text)

    def _character(self) -> str:
        if not (character := self._take(_CHARACTER)):
            raise UnsupportedError("a '[' that is never closed")
        return character[0]

    def _group(self, depth: int) -> Group:
        start = self._position
        if not (opening := self._take(_OPENING)):
            shown = 5 if self._sees("(?V") else 3
            raise UnsupportedError(repr(self._pattern[start : start + shown]))
        branches = self._branches(depth + 1)
        if not self._skip(")"):
            raise UnsupportedError("a '(' that is never closed")
        return Group(self._since(start), opening[0], branches)

    def _repeated(self, atom: Node) -> Node:
        if not (quantifier := self._take(_QUANTIFIER)):
            return atom
        if isinstance(atom, Flags):
            raise UnsupportedError(repr(atom.text + quantifier[0]))
        times, low, high, mode = quantifier.groups()
        high = low if high is None else high
        least, most = _SHORT_QUANTIFIERS.get(times) or (int(low or 0), int(high) if high else None)
        return Repeat(atom.text + quantifier[0], atom, least, most, times, mode)

    def _set(self, depth: int) -> Set:
        """A `]` is a plain member where one must come: at the start, and after an operator."""
        start = self._position
        negated = self._skip("[^", "[") == "[^"
        members = self._range(depth)
        while not self._skip("]"):
            if operator := self._skip(*self._sets.operators):
                members.append(operator)
            members += self._range(depth)
        return Set(self._since(start), negated, tuple(members))

    def _range(self, depth: int) -> list[str | Set]:
        """Read one member, or the three of a range."""
        first = self._member(depth)
        if is_class(first) or self._sees("-]", *self._sets.operators) or not self._skip("-"):
            return [first]
        return [first, "-", self._member(depth)]

    def _member(self, depth: int) -> str | Set:
        if posix_class := self._take(_POSIX_CLASS):
            return posix_class[0]
        if not (self._sets.nests and self._sees("[")):
            return self._character()
        if depth > _DEEPEST:
            raise UnsupportedError(f"sets more than {_DEEPEST} deep")
        return self._set(depth + 1)
