"""Writes the function through which Python calls a kernel, in LLVM IR.

It is a built-in function of the METH_FASTCALL kind. It checks and unpacks the arguments, runs the
kernel without the GIL, and packs the result. It needs nothing of Numba when it runs. The Python
objects that it uses are in its `self`, a tuple that `loader.py` lays out.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, typeof, types
from numba.core import cgutils

from ray_bpe.jit.loader import (
    FIRST_EXPECTED,
    NDARRAY,
    NUMPY_BOOL,
    RAISE_PICKLED,
    REFUSE,
    Array,
    Parameter,
)

_I32, _I64, _DOUBLE, _OBJECT = ir.IntType(32), ir.IntType(64), ir.DoubleType(), cgutils.voidptr_t
_HEAD = ir.ArrayType(_OBJECT, object.__basicsize__ // 8)  # its last item is the object's type
_TUPLE_HEAD = ir.ArrayType(_OBJECT, tuple.__basicsize__ // 8)
_TUPLE = ir.LiteralStructType([_TUPLE_HEAD, ir.ArrayType(_OBJECT, 0)])
# NumPy's PyArrayObject, whose layout is part of its ABI.
_ARRAY = ir.LiteralStructType(
    [_HEAD, _OBJECT, _I32, _I64.as_pointer(), _OBJECT, _OBJECT, _OBJECT, _I32]
)
_DATA, _DIMENSIONS, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(1, 8)
_CONTIGUOUS, _WRITABLE = 0x1, 0x400
_EQUALS = 2  # Py_EQ


def numba_type(parameter: Parameter) -> Any:
    kind = parameter.kind
    if isinstance(kind, Array):
        return types.Array(from_dtype(np.dtype(kind.dtype)), 1, "C", readonly=not kind.is_written)
    if issubclass(kind, tuple):
        return types.BaseTuple.from_types([numba_type(field) for field in parameter.fields], kind)
    return typeof(kind())


def entry_module(name: str, parameters: tuple[Parameter, ...], kernel: Any) -> ir.Module:
    """Return a module that defines the function `name`. `kernel` is Numba's `CompileResult`."""
    module = kernel.target_context.create_module(name)
    prototype = ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT.as_pointer(), _I64])
    _Entry(kernel, ir.Function(module, prototype, name)).write(parameters)
    return module


class _Writer:
    def __init__(self, function: ir.Function) -> None:
        self.function, self.builder = function, ir.IRBuilder(function.append_basic_block())

    def call(self, returns: ir.Type, name: str, *args: Any, fixed: int | None = None) -> Any:
        """Call Python's C API. A function of many arguments has `fixed` named ones."""
        prototype = ir.FunctionType(returns, [arg.type for arg in args[:fixed]], bool(fixed))
        function = cgutils.get_or_insert_function(self.builder.module, prototype, name)
        return self.builder.call(function, args)

    def field(self, value: Any, layout: ir.Type, *path: int) -> Any:
        typed = self.builder.bitcast(value, layout.as_pointer())
        return self.builder.load(cgutils.gep_inbounds(self.builder, typed, 0, *path))

    def equal(self, first: Any, second: Any) -> Any:
        return self.builder.icmp_unsigned("==", first, second)

    def is_instance(self, value: Any, kind: Any) -> Any:
        actual = self.field(value, _HEAD, _HEAD.count - 1)
        return self.equal(self.call(_I32, "PyType_IsSubtype", actual, kind), _I32(1))


def _array_check(module: ir.Module) -> ir.Function:
    """Define `fits(value, ndarray, dtype, flags)`. Calling it keeps the entry quick to compile."""
    prototype = ir.FunctionType(cgutils.bool_t, [_OBJECT, _OBJECT, _OBJECT, _I32])
    writer = _Writer(ir.Function(module, prototype, "fits"))
    writer.function.attributes.add("noinline")
    builder, (value, ndarray, dtype, flags) = writer.builder, writer.function.args
    with builder.if_then(builder.not_(writer.is_instance(value, ndarray))):
        builder.ret(cgutils.false_bit)
    actual = writer.field(value, _ARRAY, _DTYPE)
    same_dtype = writer.call(_I32, "PyObject_RichCompareBool", actual, dtype, _I32(_EQUALS))
    is_flat = writer.equal(writer.field(value, _ARRAY, _DIMENSIONS), _I32(1))
    has_flags = writer.equal(builder.and_(writer.field(value, _ARRAY, _FLAGS), flags), flags)
    builder.ret(builder.and_(writer.equal(same_dtype, _I32(1)), builder.and_(is_flat, has_flags)))
    return writer.function


class _Entry(_Writer):
    def __init__(self, kernel: Any, function: ir.Function) -> None:
        super().__init__(function)
        self._kernel, self._context = kernel, kernel.target_context
        self._fits = _array_check(function.module)
        self._refusal = function.append_basic_block("refusal")
        with self.builder.goto_block(self._refusal):
            self._wrong_number = self.builder.phi(_I64)
            self._wrong_value = self.builder.phi(_OBJECT)
            self.call(ir.VoidType(), "PyErr_Clear")
            self._raise_by(REFUSE, "LO", self._wrong_number, self._wrong_value)
        self._number = -1  # of the parameter being read; -1 stands for the count of arguments

    def write(self, parameters: tuple[Parameter, ...]) -> None:
        builder, signature = self.builder, self._kernel.signature
        constants, given, count = self.function.args
        self._require(self.equal(count, _I64(len(parameters))), constants)
        arguments = [
            self._read(parameter, builder.load(builder.gep(given, [_I64(i)])))
            for i, parameter in enumerate(parameters)
        ]
        thread = self.call(_OBJECT, "PyEval_SaveThread")
        callee = self._context.declare_function(builder.module, self._kernel.fndesc)
        # Inlined here, a kernel of many arrays runs a tenth slower.
        status, result = self._context.call_conv.call_function(
            builder, callee, signature.return_type, signature.args, arguments, attrs=["noinline"]
        )
        self.call(ir.VoidType(), "PyEval_RestoreThread", thread)
        with builder.if_then(status.is_error, likely=False):
            error = builder.load(status.excinfoptr)
            start, size = builder.extract_value(error, 0), builder.extract_value(error, 1)
            pickled = self.call(
                _OBJECT, "PyBytes_FromStringAndSize", start, builder.sext(size, _I64)
            )
            self._raise_by(RAISE_PICKLED, "N", pickled)
        layout, values = self._packed(signature.return_type, result)
        builder.ret(self.call(_OBJECT, "Py_BuildValue", self._text(layout), *values, fixed=1))

    def _read(self, parameter: Parameter, value: Any) -> Any:
        self._number += 1
        kind, expected = parameter.kind, self._constant(FIRST_EXPECTED + self._number)
        if isinstance(kind, Array):
            return self._read_array(parameter, value, expected)
        if kind is bool:
            is_numpy = self.is_instance(value, self._constant(NUMPY_BOOL))
            self._require(self.builder.or_(self.is_instance(value, expected), is_numpy), value)
            return self.equal(self.call(_I32, "PyObject_IsTrue", value), _I32(1))
        if kind in (int, float):
            reader = (_I64, "PyLong_AsLongLong") if kind is int else (_DOUBLE, "PyFloat_AsDouble")
            number = self.call(*reader, value)
            self._require(self.equal(self.call(_OBJECT, "PyErr_Occurred"), _OBJECT(None)), value)
            return number
        self._require(self.is_instance(value, expected), value)
        size = self.call(_I64, "PyTuple_Size", value)
        self._require(self.equal(size, _I64(len(parameter.fields))), value)
        fields = [
            self._read(field, self.field(value, _TUPLE, 1, i))
            for i, field in enumerate(parameter.fields)
        ]
        return self._context.make_tuple(self.builder, numba_type(parameter), fields)

    def _read_array(self, parameter: Parameter, value: Any, dtype: Any) -> Any:
        builder, flags = self.builder, _I32(_CONTIGUOUS | parameter.kind.is_written * _WRITABLE)
        self._require(
            builder.call(self._fits, [value, self._constant(NDARRAY), dtype, flags]), value
        )
        length = builder.load(self.field(value, _ARRAY, _SHAPE))
        item_bytes = _I64(parameter.expected.itemsize)
        layout = self._context.get_value_type(numba_type(parameter))
        data = builder.bitcast(self.field(value, _ARRAY, _DATA), layout.elements[4])
        shape, strides = (cgutils.pack_array(builder, [each]) for each in (length, item_bytes))
        owners = [pointer(None) for pointer in layout.elements[:2]]
        return cgutils.pack_struct(builder, [*owners, length, item_bytes, data, shape, strides])

    def _packed(self, kind: Any, value: Any) -> tuple[str, list[Any]]:
        """Return the format and the arguments of `Py_BuildValue` for a result."""
        kind = types.unliteral(kind)
        if kind == types.none:
            return "", []
        if isinstance(kind, types.BaseAnonymousTuple):
            parts = list(map(self._packed, kind, cgutils.unpack_tuple(self.builder, value)))
            return f"({''.join(part[0] for part in parts)})", [v for p in parts for v in p[1]]
        if kind == types.boolean:
            return "N", [self.call(_OBJECT, "PyBool_FromLong", self.builder.zext(value, _I64))]
        if kind == types.float64:
            return "d", [value]
        if isinstance(kind, types.Integer):
            wide = self._context.cast(self.builder, value, kind, types.int64)
            return "L" if kind.signed else "K", [wide]
        raise TypeError(f"a kernel returns numbers or plain tuples of them, not {kind}")

    def _require(self, condition: Any, value: Any) -> None:
        self._wrong_number.add_incoming(_I64(self._number), self.builder.block)
        self._wrong_value.add_incoming(value, self.builder.block)
        rest = self.function.append_basic_block()
        self.builder.cbranch(condition, rest, self._refusal)
        self.builder.position_at_end(rest)

    def _raise_by(self, raiser: int, layout: str, *values: Any) -> None:
        arguments = self._constant(raiser), self._text(layout), *values
        self.builder.ret(self.call(_OBJECT, "PyObject_CallFunction", *arguments, fixed=2))

    def _constant(self, index: int) -> Any:
        return self.field(self.function.args[0], _TUPLE, 1, index)

    def _text(self, text: str) -> Any:
        return self._context.insert_const_string(self.builder.module, text)
