r"""Backreferences that only repeat the character before, as in `(?<g>\S)\k<g>{7}`.

They need no memory. "Equal to the one before" is one more bit of a character, so that a repeated
character has a code point of its own: the usual one, plus CODE_POINTS.
"""

import re
from collections.abc import Iterator

from ray_bpe.pretokenize.compiler import parser
from ray_bpe.pretokenize.compiler.parser import Group, Node, Reference, Repeat, UnsupportedError

_CAPTURES = re.compile(r"\((?:\?P?<(\w+)>)?")
_Groups = frozenset[int]  # by `id`: those whose one character is the last that was taken


def name_of(group: Group) -> str | None:
    """Return the name of a group that captures, which may be empty."""
    found = _CAPTURES.fullmatch(group.opening)
    return found and (found[1] or "")


def groups_in(node: Node) -> Iterator[Group]:
    """Yield those that capture, in the order of their numbers."""
    if isinstance(node, Repeat):
        yield from groups_in(node.body)
    elif isinstance(node, Group):
        yield from [node] * (name_of(node) is not None)
        yield from (g for branch in node.branches for inner in branch for g in groups_in(inner))


def check_references(tree: Group) -> None:
    """Refuse a reference that may stand for anything but the character before it."""
    groups = list(groups_in(tree))
    names = [name for group in groups if (name := name_of(group))]
    targets = {str(number): id(group) for number, group in enumerate(groups, 1)}
    targets |= {name_of(group) or "": id(group) for group in groups}

    def after(node: Node, last: _Groups) -> _Groups:
        if isinstance(node, Reference):
            if targets.get(node.group) not in last or len(names) > len({*names}):
                raise UnsupportedError(f"{node.text!r}, which repeats more than the last character")
            return last
        if isinstance(node, Repeat):
            once = after(node.body, last)
            if node.most != 1 and not last <= once:
                after(node.body, last & once)  # which is all that later turns can count on
            return once if node.least else last & once
        if not isinstance(node, Group):
            return frozenset() if isinstance(node, parser.Character | parser.Set) else last
        ends = []
        for branch in node.branches:
            end = frozenset[int]() if node.opening in parser.LOOKBEHINDS else last
            for inner in branch:
                end = after(inner, end)
            ends.append(end)
        if parser.is_place(node):  # a group within it may have captured anew
            return last - set(map(id, groups_in(node)))
        return frozenset.intersection(*ends) | ({id(node)} if _is_one_character(node) else set())

    if re.search(r"\\[gk1-9]|\(\?P=", tree.text):
        after(tree, frozenset())


def _is_one_character(group: Group) -> bool:
    nodes = (branch[0] if len(branch) == 1 else None for branch in group.branches)
    return all(isinstance(node, parser.Character | parser.Set) for node in nodes)
