"""This module reads what a kernel takes from its annotations, without importing Numba."""

import functools
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np


class Array(NamedTuple):
    """This marks a contiguous array of one dimension: `Annotated[NDArray[...], Array(...)]`."""

    dtype: Any
    is_written: bool = False


class Parameter(NamedTuple):
    name: str  # a field has a dotted one, such as `table.slots`
    kind: Any  # an Array, int, float, bool, or the class of a NamedTuple
    fields: tuple["Parameter", ...]

    @property
    def expected(self) -> Any:
        """The dtype of an array, or else the class."""
        return np.dtype(self.kind.dtype) if isinstance(self.kind, Array) else self.kind


def parameters_of(function: Callable[..., Any], prefix: str = "") -> tuple[Parameter, ...]:
    """Return the parameters of a function, or the fields of a NamedTuple."""
    return tuple(_parameter(prefix + name, hint) for name, hint in _hints(function).items())


def in_order(parameters: tuple[Parameter, ...]) -> Iterator[Parameter]:
    """Yield each parameter and then its fields. Compiled code numbers them in this order."""
    for parameter in parameters:
        yield parameter
        yield from in_order(parameter.fields)


@functools.cache
def _hints(annotated: Any) -> dict[str, Any]:
    hints = get_type_hints(annotated, include_extras=True)
    return {name: hint for name, hint in hints.items() if name != "return"}


def _parameter(name: str, hint: Any) -> Parameter:
    if get_origin(hint) is Annotated:
        return Parameter(name, get_args(hint)[1], ())
    if hint in (int, float, bool):
        return Parameter(name, hint, ())
    if not hasattr(hint, "_fields"):
        raise TypeError(f"a kernel takes arrays, numbers and NamedTuples, but {name} is {hint}")
    return Parameter(name, hint, parameters_of(hint, f"{name}."))
