r"""Turns a step's tree into a graph of the paths that a backtracking engine tries.

There are few kinds of node, and all else is spelled with them: `$` is `(?=\n?\Z)`, `\Z` is "no
character follows", and `x++` is `(?>x+)`. Each path ends at ACCEPT or FAIL.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ray_bpe.pretokenize.compiler import parser
from ray_bpe.pretokenize.compiler.parser import Group, Repeat, UnsupportedError
from ray_bpe.pretokenize.compiler.references import check_references
from ray_bpe.pretokenize.syntax import V0, V1, respelled

ACCEPT, FAIL = -1, -2
REPEATED = ""  # the set of the characters that equal the one before them
_MOST_NODES = 4000
_ANCHORS = {
    r"\A": r"(?<![\s\S])",
    r"\Z": r"(?![\s\S])",
    r"\z": r"\Z",
    "^": r"\A",
    "$": r"(?=\n?\Z)",
    r"\m": r"(?<!\w)(?=\w)",
    r"\M": r"(?<=\w)(?!\w)",
    r"\b": r"(?>\m|\M)",
    r"\B": r"(?!\b)",
}
_LINE_ANCHORS = {"^": r"(?<![^\n])", "$": r"(?![^\n])"}


class Take(NamedTuple):
    """Take a character of a set, or fail."""

    charset: int
    then: int


class Fork(NamedTuple):
    """Go on at `then` if that leads to ACCEPT, or else at `otherwise`."""

    then: int
    otherwise: int


class Ahead(NamedTuple):
    """Go on at `then` if a path from `test` leads to ACCEPT. There is no way back to the other."""

    test: int
    then: int
    otherwise: int


class Behind(NamedTuple):
    """Go on at `then` if the character before is in a set, or else at `otherwise`."""

    charset: int
    then: int
    otherwise: int


class Graph:
    """Nodes refer to each other, and to the sets, by their place in these lists."""

    def __init__(self, step: str) -> None:
        tree, sets = parser.parse_step(step)
        check_references(tree)
        self._version = V1 if sets.nests else V0
        self.nodes: list[Take | Fork | Ahead | Behind] = []
        self.charsets: list[str] = []  # each is a regex for one character, or REPEATED
        self.start = self._path(tree, "", ACCEPT)

    def _add(self, node: Take | Fork | Ahead | Behind) -> int:
        if len(self.nodes) == _MOST_NODES:
            raise UnsupportedError("too many states")
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _charset(self, node: parser.Node, flags: str) -> int:
        charset = f"{self._version}(?{flags}:{respelled(node.text)})"
        if isinstance(node, parser.Reference):
            if "i" in flags:
                raise UnsupportedError(f"{node.text!r} under the flag i")
            charset = REPEATED
        if charset not in self.charsets:
            self.charsets.append(charset)
        return self.charsets.index(charset)

    def _path(self, node: parser.Node, flags: str, then: int) -> int:
        """Add the nodes that match `node` and go on at `then`. Return the first of them."""
        if isinstance(node, parser.Anchor):
            anchors = _ANCHORS | _LINE_ANCHORS if "m" in flags else _ANCHORS
            return self._path(parser.parse(anchors[node.text], parser.FLAT_SETS), "", then)
        if isinstance(node, Group):
            return self._group(node, flags, then)
        if isinstance(node, Repeat) and node.mode == "+":
            return self._atomic(self._repeat(node, flags, ACCEPT), then)
        if isinstance(node, Repeat):
            return self._repeat(node, flags, then)
        return self._add(Take(self._charset(node, flags), then))

    def _group(self, group: Group, flags: str, then: int) -> int:
        opening = group.opening
        held, not_held = (FAIL, then) if opening.endswith("!") else (then, FAIL)
        if opening in parser.LOOKAHEADS:
            return self._add(Ahead(self._choice(group, flags, ACCEPT), held, not_held))
        if opening in parser.LOOKBEHINDS:
            for branch in group.branches:
                if len(branch) != 1 or not isinstance(branch[0], parser.Character | parser.Set):
                    raise UnsupportedError(f"the long lookbehind {group.text!r}")
                not_held = self._add(Behind(self._charset(branch[0], flags), held, not_held))
            return not_held
        if opening == "(?>":
            return self._atomic(self._choice(group, flags, ACCEPT), then)
        return self._choice(group, _changed(flags, opening) if ":" in opening else flags, then)

    def _choice(self, group: Group, flags: str, then: int) -> int:
        starts = []
        for branch in _with_flags(group, flags):
            start = then
            for node, its_flags in reversed(branch):
                start = self._path(node, its_flags, start)
            starts.append(start)
        return functools.reduce(lambda later, start: self._add(Fork(start, later)), starts[::-1])

    def _repeat(self, repeat: Repeat, flags: str, then: int) -> int:
        if parser.may_be_empty(repeat.body) and repeat.most != 1:
            raise UnsupportedError(f"{repeat.text!r}, which repeats what may be empty")

        def once_more(after: int) -> Fork:
            body = self._path(repeat.body, flags, after)
            return Fork(then, body) if repeat.mode == "?" else Fork(body, then)

        start = then
        if repeat.most is None:
            start = self._add(Fork(FAIL, FAIL))
            self.nodes[start] = once_more(start)
        for _ in range(repeat.least, repeat.most or 0):
            start = self._add(once_more(start))
        for _ in range(repeat.least):
            start = self._path(repeat.body, flags, start)
        return start

    def _atomic(self, body: int, then: int) -> int:
        """Copy a body that ends at ACCEPT, so that it goes on at `then` and never backtracks.

        Each fork of the copy asks the original which way it would go.
        """
        copies, uncopied = {ACCEPT: then, FAIL: FAIL}, []

        def copy_of(original: int) -> int:
            if original not in copies:
                copies[original] = self._add(self.nodes[original])
                uncopied.append(original)
            return copies[original]

        start = copy_of(body)
        while uncopied:
            node = self.nodes[original := uncopied.pop()]
            if isinstance(node, Fork):
                node = Ahead(node.then, *node)
            if not isinstance(node, Take):
                node = node._replace(otherwise=copy_of(node.otherwise))
            self.nodes[copies[original]] = node._replace(then=copy_of(node.then))
        return start


def _with_flags(group: Group, flags: str) -> Iterator[list[tuple[parser.Node, str]]]:
    """Pair each branch's nodes with their flags. A `(?i)` holds in the later branches too."""
    for branch in group.branches:
        nodes = []
        for node in branch:
            if isinstance(node, parser.Flags):
                flags = _changed(flags, node.text)
            else:
                nodes.append((node, flags))
        yield nodes


def _changed(flags: str, opening: str) -> str:
    on, _, off = opening[2:-1].partition("-")
    if not {*on, *off} <= {*"imsu"}:
        raise UnsupportedError(repr(opening))
    return "".join(sorted({*flags, *on} - {*off, "u"}))
