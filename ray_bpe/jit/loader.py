"""Makes a Python function of a kernel's machine code, with llvmlite and without Numba.

What the function takes is read from the kernel's annotations, as `Parameter`s.
"""

import ctypes
import functools
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, NoReturn, get_args, get_origin, get_type_hints

import numpy as np

# The items of an entry function's `self`. The expected class or dtype of each parameter ends it.
NDARRAY, NUMPY_BOOL, REFUSE, RAISE_PICKLED, FIRST_EXPECTED = range(5)
_METH_FASTCALL = 0x80
_LOADING = threading.Lock()


class Array(NamedTuple):
    """Marks a contiguous array of one dimension: `Annotated[NDArray[...], Array(...)]`."""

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


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def load(code: bytes, symbol: str, name: str, parameters: tuple[Parameter, ...]) -> Any:
    """Return the function `symbol` of an object file, under `name`."""
    from llvmlite import binding as llvm

    numbered = list(in_order(parameters))

    def refuse(number: int, value: object) -> NoReturn:
        if number < 0:
            raise TypeError(f"{name}() takes {len(parameters)} arguments")
        raise TypeError(f"{name}() needs {_wanted(numbered[number])}, and got {_described(value)}")

    with _LOADING:
        engine = _engine()
        if not engine.get_function_address(symbol):
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
        method = _MethodDef(name.encode(), engine.get_function_address(symbol), _METH_FASTCALL)
    assert method.function
    expected = (parameter.expected for parameter in numbered)
    constants = (np.ndarray, np.bool_, refuse, _raise_pickled, *expected)
    return _new_function(_forever(method), constants, None)


_new_function: Callable[..., Any] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _engine() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    module = llvm.parse_assembly("", llvm.create_context())
    return _forever(llvm.create_mcjit_compiler(module, machine))


def _forever(value: Any) -> Any:
    """Keep an object even while the interpreter ends, when a thread may still be in a kernel."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _raise_pickled(pickled: bytes) -> NoReturn:
    kind, arguments, _place = pickle.loads(pickled)
    raise kind(*arguments or ())


def _wanted(parameter: Parameter) -> str:
    name, kind, _ = parameter
    if isinstance(kind, Array):
        writable = "writable, " * kind.is_written
        return f"a {writable}flat and contiguous array of {parameter.expected} for `{name}`"
    return f"{kind.__name__} for `{name}`"


def _described(value: object) -> str:
    if isinstance(value, np.ndarray):
        access = "writable" if value.flags.writeable else "read-only"
        return f"a {access} array of {value.dtype} with strides {value.strides}"
    return type(value).__name__
