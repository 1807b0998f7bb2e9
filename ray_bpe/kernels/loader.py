"""This module makes a Python function of a kernel's machine code, with llvmlite and no Numba."""

import ctypes
import functools
import pickle
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ray_bpe.kernels.signatures import Array, Parameter, in_order

# The items of an entry function's `self`. The expected class or dtype of each parameter ends it.
NDARRAY, NUMPY_BOOL, REFUSE, RAISE_PICKLED, FIRST_EXPECTED = range(5)
_METH_FASTCALL = 0x80
_LOADING = threading.Lock()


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
        parameter = numbered[number]
        raise TypeError(f"{name}() needs {_wanted(parameter)}, and got {_described(value)}")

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
    engine = llvm.create_mcjit_compiler(module, machine)
    return _forever(engine)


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
