"""A kernel reads every right argument as Python would, and refuses every wrong one."""

import sys
import threading
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytest

from ray_bpe.jit import Bytes, Int64s, MutInt64s, inline, kernel
from ray_bpe.jit.loader import Array

POINT = np.dtype([("x", "i8"), ("y", "i4")])


class Inner(NamedTuple):
    data: Bytes
    scale: float


class Outer(NamedTuple):
    points: Annotated[Any, Array(POINT)]
    inner: Inner


class Swapped(NamedTuple):
    inner: Inner
    points: Any


@inline
def plus(first: int, second: int = 100) -> int:
    return first + second


@kernel
def mixed(outer: Outer, given: Int64s, written: MutInt64s, number: int, flag: bool) -> Any:
    if number == 13:
        raise ValueError("unlucky")
    written[0] = plus(given[-1]) + plus(outer.points[1].y, second=len(given))
    return number, (not flag, outer.inner.data[0] * outer.inner.scale), np.uint64(number)


@kernel
def count_up(state: MutInt64s, steps: int) -> None:
    for step in range(steps):
        state[step % len(state)] = step


def arguments(**changed):
    inner = Inner(np.frombuffer(b"\xff", np.uint8), 0.5)
    outer = Outer(np.array([(1, 2), (3, -4)], POINT), inner)
    right = {"outer": outer, "given": np.arange(5), "written": np.zeros(1, np.int64)}
    return right | {"number": -1, "flag": True} | changed


def test_arguments_and_results_keep_their_values():
    given = arguments()
    result = mixed(*given.values())
    assert result == (-1, (False, 127.5), 2**64 - 1) and result[1][0] is False
    assert given["written"][0] == 104 + 1
    assert mixed(**arguments(number=np.int32(7), flag=np.False_)) == (7, (True, 127.5), 7)
    assert mixed(**arguments(given=np.arange(5, dtype=np.longlong), number=-(2**63)))[0] == -(2**63)


OUTER = arguments()["outer"]
WRONG = [
    ("given", np.arange(5, dtype=np.int32)),
    ("given", np.arange(5, dtype=np.uint64)),
    ("given", np.arange(5, dtype=">i8")),
    ("given", np.arange(6)[::2]),
    ("given", np.arange(6)[::-1]),
    ("given", np.arange(6).reshape(2, 3)),
    ("given", np.array(5)),
    ("given", [1, 2]),
    ("given", None),
    ("written", np.frombuffer(bytes(8), np.int64)),
    ("number", 1.0),
    ("number", 2**63),
    ("number", "1"),
    ("flag", None),
    ("flag", np.ones(1)),
    ("outer", tuple(OUTER)),
    ("outer", Swapped(*OUTER)),
    ("outer", tuple.__new__(Outer, OUTER[:1])),
    ("outer.points", OUTER._replace(points=np.zeros(2, [("y", "i8"), ("x", "i4")]))),
    ("outer.inner.data", OUTER._replace(inner=Inner(b"bytes", 0.5))),
    ("outer.inner.scale", OUTER._replace(inner=OUTER.inner._replace(scale=None))),
]


@pytest.mark.parametrize(("name", "value"), WRONG)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(TypeError, match=f"for `{name}`"):
        mixed(*arguments(**{name.partition(".")[0]: value}).values())


@pytest.mark.parametrize("count", [0, 4, 6])
def test_a_wrong_number_of_arguments_is_refused(count):
    with pytest.raises(TypeError, match="takes 5 arguments"):
        mixed(*[*arguments().values(), 0][:count])


def test_a_kernels_error_arrives_and_no_call_leaks_a_reference():
    given = arguments()
    watched = [given["outer"], given["given"], POINT]
    mixed(**given)
    before = list(map(sys.getrefcount, watched))
    for _ in range(10):
        mixed(**given)
        with pytest.raises(ValueError, match="unlucky"):
            mixed(**given | {"number": 13})
        with pytest.raises(TypeError):
            mixed(**given | {"flag": given["given"]})
    assert list(map(sys.getrefcount, watched)) == before


def test_python_runs_while_a_kernel_does():
    state, steps, seen = np.zeros(1, np.int64), 50_000_000, set()
    (thread := threading.Thread(target=count_up, args=(state, steps))).start()
    while thread.is_alive():
        seen.add(0 < state[0] < steps - 1)
    assert True in seen


PRINT = print  # Ray Data replaces the built-in one


def test_a_kernel_that_needs_numbas_runtime_is_refused():
    @kernel
    def prints(number: int) -> None:
        PRINT(number)

    with pytest.raises(TypeError, match="only Numba's runtime has"):
        prints(1)
