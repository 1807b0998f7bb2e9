r"""The machine that finds a step's pieces in two passes, with no backtracking: a bimachine.

A backtracking engine goes back when a path turns out to fail. Here a first pass reads the text
from its end, and gives each character a prospect: the set of paths that will succeed from there.
The second pass reads the prospects from the start, and always takes the right path at once. So any
lookahead is free, and the time is linear. With `\s+(?!\S)|\s|\w+`:

    text        a  _  _  _  b
    prospect    w  S  S  s  w     S: `\s+(?!\S)` can take this blank    s: only `\s` can
    starts      1  1  0  1  1

The first pass reads classes of code points, whose members the step cannot tell apart.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import regex
from numpy.typing import NDArray

from ray_bpe.jit import Bytes, Int64s
from ray_bpe.pretokenize.classes import CODE_POINTS, runs_of
from ray_bpe.pretokenize.compiler.graph import REPEATED
from ray_bpe.pretokenize.compiler.parser import UnsupportedError

State = TypeVar("State", bound=Hashable)
Input = TypeVar("Input")
Output = TypeVar("Output", bound=Hashable)

_MOST_STATES, _MOST_OUTPUTS = 1024, 2048


class Classes(NamedTuple):
    """The code points from `starts[i]` up to the next start belong to the class `numbers[i]`.

    Only where repeats matter do they go on past CODE_POINTS: see `references`.
    """

    starts: Int64s
    numbers: Int64s

    def of(self, code_points: Int64s) -> Int64s:
        return self.numbers[np.searchsorted(self.starts, code_points, "right") - 1]

    @property
    def has_repeats(self) -> bool:
        return bool(self.starts[-1] >= CODE_POINTS)

    def with_repeats(self) -> "Classes":
        if self.has_repeats:
            return self
        return Classes(np.append(self.starts, self.starts + CODE_POINTS), np.tile(self.numbers, 2))

    def by_code_point(self) -> Bytes:
        end = CODE_POINTS * (1 + self.has_repeats)
        return np.repeat(self.numbers.astype(np.uint8), np.diff(self.starts, append=end))


def common_classes(groupings: Sequence[Classes]) -> tuple[Classes, Int64s]:
    """Divide the code points as all the groupings do. Row c holds class c's number in each."""
    if any(grouping.has_repeats for grouping in groupings):
        groupings = [grouping.with_repeats() for grouping in groupings]
    starts = np.unique(np.concatenate([grouping.starts for grouping in groupings]))
    numbers, rows = distinct_rows(np.column_stack([each.of(starts) for each in groupings]))
    return Classes(starts, numbers), rows


def distinct_rows(table: NDArray[np.int64]) -> tuple[Int64s, Int64s]:
    """Number the distinct rows in order of appearance. Return each row's number, and those rows."""
    known: dict[bytes, int] = {}
    numbers = np.array([known.setdefault(row.tobytes(), len(known)) for row in table])
    return numbers, table[np.unique(numbers, return_index=True)[1]]


@functools.lru_cache(maxsize=1024)
def members_of(charset: str) -> Classes:
    """Ask `regex` what an expression for one character matches. Its members are class 1."""
    if charset == REPEATED:
        return Classes(np.array([0, CODE_POINTS]), np.arange(2))
    try:
        edges = np.array([0, *(edge for run in runs_of(charset) for edge in run)])
    except regex.error:
        raise UnsupportedError("a set whose end is unclear") from None
    starts = edges[edges < CODE_POINTS]
    return Classes(starts, np.arange(len(starts)) % 2)


class Pass(NamedTuple):
    """Both tables have a row for each state and a column for each input. State 0 is the first."""

    next: Int64s
    output: Int64s


class Machine(NamedTuple):
    classes: Classes
    backward: Pass  # reads classes from the end of a piece, and writes prospects
    forward: Pass  # reads prospects, and writes 1 where a new piece starts

    def minimised(self) -> "Machine":
        """Merge the states, prospects and classes that make no difference."""
        prospects, forward = _smallest(self.forward)
        classes, backward = _smallest(Pass(self.backward.next, prospects[self.backward.output]))
        fewer = Classes(self.classes.starts, classes[self.classes.numbers])
        return Machine(fewer, backward, forward)

    def cuts(self) -> NDArray[np.bool_]:
        """Item [a, b] says that any text may be cut between characters of the classes a and b.

        That takes three things, whatever comes before and after. The backward pass leaves `a` as
        it would at the end of a text. The forward pass then writes the same for `a`. And it treats
        `b` as it would at the start of a text.
        """
        backward, forward = self.backward, self.forward
        starts_anew = (forward.output == 1) & (forward.next == forward.next[0])
        then_anew = np.array([starts_anew[states].all(axis=0) for states in forward.next.T])
        writes = distinct_rows(forward.output.T)[0]
        rows = []
        for states, prospects in zip(backward.next.T, backward.output.T, strict=True):
            as_at_end = (states == states[0]) & (writes[prospects] == writes[prospects[0]])
            after_b = backward.next
            is_cut = as_at_end[after_b] & then_anew[prospects[after_b], backward.output]
            rows.append(is_cut.all(axis=0))
        return np.array(rows)


def explore(
    first: State, inputs: Sequence[Input], move: Callable[[State, Input], tuple[State, Output]]
) -> tuple[Pass, list[Output]]:
    """Tabulate `move` for every state that it reaches. The list numbers the outputs."""
    states, numbers, table = [first], {first: 0}, []
    outputs: dict[Output, int] = {}
    for state in states:
        for item in inputs:
            after, output = move(state, item)
            if after not in numbers:
                numbers[after] = len(states)
                states.append(after)
            table.append((numbers[after], outputs.setdefault(output, len(outputs))))
        if len(states) > _MOST_STATES or len(outputs) > _MOST_OUTPUTS:
            raise UnsupportedError("too many states")
    return Pass(*np.array(table).T.reshape(2, len(states), len(inputs))), list(outputs)


def explore_forward(
    first: State, prospects: Sequence[Input], move: Callable[[State, Input], tuple[State, bool]]
) -> Pass:
    """Do as `explore` does, but keep the outputs themselves."""
    forward, starts = explore(first, prospects, move)
    return Pass(forward.next, np.array(starts, np.int64)[forward.output])


def _smallest(tables: Pass) -> tuple[Int64s, Pass]:
    """Merge states by Moore's method, then equal columns. Return each input's new number too."""
    groups = distinct_rows(tables.output)[0]
    while True:
        finer = distinct_rows(np.column_stack([groups, groups[tables.next]]))[0]
        if np.array_equal(finer, groups):
            break
        groups = finer
    kept = np.unique(groups, return_index=True)[1]
    inputs, columns = distinct_rows(np.vstack([groups[tables.next[kept]], tables.output[kept]]).T)
    return inputs, Pass(*np.vsplit(columns.T, 2))


class _Both(NamedTuple):
    """A backward state, or a prospect, of both steps."""

    first: int
    second: tuple[int, ...]  # by the first step's forward state


def fold(first: Machine, second: Machine) -> Machine:
    """Make one machine of two, so that a sequence of steps costs no more than one.

    The second step sees a text's end wherever the first ends a piece. The backward pass cannot know
    those places, which depend on the first step's forward state. So it carries the second step's
    state for each forward state that the first might have, and the forward pass picks the true one.
    """
    classes, rows = common_classes([first.classes, second.classes])

    def move_backward(after: _Both, pair: list[int]) -> tuple[_Both, _Both]:
        state, prospect = (int(table[after.first, pair[0]]) for table in first.backward)
        seen = [after.second[forward] for forward in first.forward.next[:, prospect].tolist()]
        states, prospects = (table[seen, pair[1]] for table in second.backward)
        states[first.forward.output[:, prospect] == 1] = 0
        return _Both(state, tuple(states.tolist())), _Both(prospect, tuple(prospects.tolist()))

    def move_forward(state: tuple[int, int], prospect: _Both) -> tuple[tuple[int, int], bool]:
        outer = state[0], prospect.first
        inner = 0 if first.forward.output[outer] else state[1], prospect.second[state[0]]
        after = int(first.forward.next[outer]), int(second.forward.next[inner])
        return after, bool(second.forward.output[inner])

    at_end = _Both(0, (0,) * len(first.forward.next))
    backward, prospects = explore(at_end, rows.tolist(), move_backward)
    return Machine(classes, backward, explore_forward((0, 0), prospects, move_forward)).minimised()
