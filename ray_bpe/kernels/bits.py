"""Casts, masks and counts of bits, for compiled code."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ray_bpe.jit import inline, intrinsic

# Casts. Indexing with `unsigned(i)` spares the check for a negative index in the hottest loops.
signed: Any = np.int64

unsigned: Any = np.uint64

# Bit i of a mask speaks of item i of a stride.
STRIDE = 64

Mask = np.uint64

NONE, ONE = np.uint64(0), np.uint64(1)


class _OnFirstUse:
    """Stands for a module of Numba's, which only a process that compiles needs."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


types, cgutils = _OnFirstUse("numba.types"), _OnFirstUse("numba.core.cgutils")


def _bit_count(emit: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def count_bits(_: Any, mask: Any) -> Any:
        return types.int64(types.uint64), lambda _, builder, __, args: emit(builder, args[0])

    return intrinsic(count_bits)


# Both counts of zeros are 64 for an empty mask.
trailing_zeros = _bit_count(lambda builder, mask: builder.cttz(mask, cgutils.false_bit))

leading_zeros = _bit_count(lambda builder, mask: builder.ctlz(mask, cgutils.false_bit))

count_ones = _bit_count(lambda builder, mask: builder.ctpop(mask))


@inline
def bits_below(bit: int) -> Mask:
    return (ONE << bit) - ONE if bit < STRIDE else ~NONE


@inline
def either_is_zero(first: int, second: int) -> bool:
    """This takes one test. LLVM would turn any plainer spelling into two branches."""
    return bool(leading_zeros(unsigned(first)) | leading_zeros(unsigned(second)) >= 64)
