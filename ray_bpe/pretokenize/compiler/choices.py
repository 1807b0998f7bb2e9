"""Builds a step's machine, by making each choice in its graph for every prospect.

Sets of nodes and of charsets are integers here, with a bit for each member.
"""

import functools
from typing import NamedTuple

import numpy as np

from ray_bpe.pretokenize.classes import CODE_POINTS
from ray_bpe.pretokenize.compiler.graph import ACCEPT, FAIL, Ahead, Behind, Fork, Graph, Take
from ray_bpe.pretokenize.compiler.machine import (
    Machine,
    common_classes,
    explore,
    explore_forward,
    members_of,
)
from ray_bpe.pretokenize.compiler.parser import UnsupportedError

# Besides the nodes of the graph, the forward pass can stand at these two.
_AT_START, _SKIPPING = -3, -4
_SURROGATES = (0xD800, 0xE000)


class _Prospect(NamedTuple):
    viable: int  # the `Take` nodes that take this character and then reach ACCEPT
    trace: int  # the charsets of lookbehinds that hold this character


class Choices:
    def __init__(self, step: str) -> None:
        graph = Graph(step)
        self._nodes, self._start = graph.nodes, graph.start
        self._takes = {i: node for i, node in enumerate(graph.nodes) if isinstance(node, Take)}
        self._follow = functools.lru_cache(maxsize=1 << 16)(self._follow_uncached)
        self._succeeding = functools.cache(self._succeeding_uncached)
        self._classes, rows = common_classes(list(map(members_of, graph.charsets or ["."])))
        behind = {node.charset for node in graph.nodes if isinstance(node, Behind)}
        # A class's best prospect is the one that it has if all that follows succeeds.
        best = [
            _Prospect(
                sum(1 << i for i, take in self._takes.items() if holds[take.charset]),
                sum(1 << charset for charset in behind if holds[charset]),
            )
            for holds in rows.tolist()
        ]
        self._backward, self._prospects = explore(0, best, self._move_backward)

    def machine(self) -> Machine:
        forward = explore_forward((_AT_START, 0), self._prospects, self._move_forward)
        return Machine(self._classes, self._backward, forward).minimised()

    def skipped_character(self) -> str | None:
        """Return a character at which the step finds no match in some text, if there is one."""
        traces = {0, *(prospect.trace for prospect in self._prospects)}
        fails = np.array(
            [
                any(self._follow(self._start, viable, trace, True) == FAIL for trace in traces)
                for viable, _ in self._prospects
            ]
        )
        points = np.union1d(self._classes.starts, [ord(" "), _SURROGATES[1]])
        points = points[(points < _SURROGATES[0]) | (points >= _SURROGATES[1])]
        points = points[points < CODE_POINTS]  # no match starts with a reference
        skipped = points[fails[self._backward.output[:, self._classes.of(points)]].any(axis=0)]
        return min(map(chr, skipped), key=lambda found: not found.isprintable(), default=None)

    def _follow_uncached(self, at: int, viable: int, trace: int, must_take: bool) -> int:
        """Walk the first path that succeeds, up to the node that takes the next character.

        Return that node, or ACCEPT or FAIL. `trace` belongs to the character before.
        """
        while at >= 0:
            match self._nodes[at]:
                case Take():
                    return at if viable >> at & 1 else FAIL
                case Fork(then, otherwise):
                    if (end := self._follow(then, viable, trace, must_take)) != FAIL:
                        return end
                    at = otherwise
                case Ahead(test, then, otherwise):
                    at = otherwise if self._follow(test, viable, trace, False) == FAIL else then
                case Behind(charset, then, otherwise):
                    at = then if trace >> charset & 1 else otherwise
        return FAIL if must_take else at

    def _succeeding_uncached(self, viable: int, trace: int) -> int:
        """Return the `Take` nodes that reach ACCEPT once they have taken their character."""
        ends = {i: self._follow(take.then, viable, trace, False) for i, take in self._takes.items()}
        return sum(1 << i for i, end in ends.items() if end != FAIL)

    def _move_backward(self, viable_after: int, best: _Prospect) -> tuple[int, _Prospect]:
        viable = best.viable & self._succeeding(viable_after, best.trace)
        return viable, _Prospect(viable, best.trace)

    def _move_forward(
        self, state: tuple[int, int], prospect: _Prospect
    ) -> tuple[tuple[int, int], bool]:
        """Go on with the match, or else look for the next one as `finditer` does.

        An empty match ends the skipped text, and the search then wants a longer one in its place.
        """
        at, trace = state
        taker = self._follow(at, prospect.viable, trace, False) if at >= 0 else ACCEPT
        is_start = taker < 0
        if at == _SKIPPING:
            is_start = self._follow(self._start, prospect.viable, trace, False) != FAIL
        if taker < 0:
            taker = self._follow(self._start, prospect.viable, trace, True)
        return (self._takes[taker].then if taker >= 0 else _SKIPPING, prospect.trace), is_start


def machine_of(step: str) -> Machine:
    try:
        return Choices(step).machine()
    except RecursionError:
        raise UnsupportedError("too many states") from None
