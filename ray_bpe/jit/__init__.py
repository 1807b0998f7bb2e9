"""The decorators of compiled code, and the array types that it takes.

Compiled code never allocates. Python owners allocate, grow, validate and raise, which lets every
loop run without reference counting and without the GIL. Numba is imported only to compile.

With RAY_BPE_JIT=numba the decorators are Numba's own, and the rest of this package stays idle. That
is the oracle for our compiler, and works if Numba's private parts change. Each process then
compiles afresh, since Numba's cache would miss an edit to a function that a kernel calls.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ray_bpe.errors import ConfigError
from ray_bpe.jit.kernel_code import Kernel
from ray_bpe.jit.loader import Array

P = ParamSpec("P")
R = TypeVar("R")

# The plain types accept read-only arrays too, which is how Ray and Arrow hand them over.
Bytes = Annotated[NDArray[np.uint8], Array(np.uint8)]
Int32s = Annotated[NDArray[np.int32], Array(np.int32)]
Int64s = Annotated[NDArray[np.int64], Array(np.int64)]
MutBytes = Annotated[NDArray[np.uint8], Array(np.uint8, is_written=True)]
MutInt32s = Annotated[NDArray[np.int32], Array(np.int32, is_written=True)]
MutInt64s = Annotated[NDArray[np.int64], Array(np.int64, is_written=True)]

_BACK_END = os.environ.get("RAY_BPE_JIT")
if _BACK_END == "numba":
    import numba.extending
elif _BACK_END:
    raise ConfigError(f"RAY_BPE_JIT is {_BACK_END!r}: set it to numba, or unset it")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Make a loop that Python calls. It has one signature, read from its annotations."""
    if _BACK_END:
        return cast(Callable[P, R], numba.njit(function, nogil=True, error_model="numpy"))
    compiled = Kernel(function)
    entry: Any = None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal entry
        if entry is None:
            entry = compiled.load()
        if kwargs:
            args = inspect.signature(function).bind(*args, **kwargs).args
        return entry(*args)

    return call


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Make a named part of a kernel. It is inlined, and only compiled code can call it."""
    if _BACK_END:
        return cast(Callable[P, R], numba.njit(function, forceinline=True, error_model="numpy"))
    return cast(Callable[P, R], _Part(function, is_intrinsic=False))


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """Make a part that is written in LLVM IR, in the form of `numba.extending.intrinsic`."""
    return numba.extending.intrinsic(define) if _BACK_END else _Part(define, is_intrinsic=True)


class _Part:
    def __init__(self, function: Callable[..., Any], is_intrinsic: bool) -> None:
        self.__wrapped__, self._is_intrinsic = function, is_intrinsic

    def __call__(self, *_: Any) -> Any:
        raise TypeError(f"only compiled code can call {self.__wrapped__.__name__}")

    @property
    def _numba_type_(self) -> Any:
        """Numba asks this of a global that it does not know."""
        from ray_bpe.jit.compiler import type_of_inline, type_of_intrinsic

        return (type_of_intrinsic if self._is_intrinsic else type_of_inline)(self.__wrapped__)
