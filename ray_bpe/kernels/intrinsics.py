"""The machine operations that Numba lacks, in portable LLVM IR.

Only compiled code can call them. LLVM lowers the vectors to whatever the CPU has. Loads and stores
obey `NUMBA_BOUNDSCHECK`.
"""

from typing import Any

from llvmlite import ir

from ray_bpe.jit import Bytes, Int32s, MutBytes, MutInt32s, inline, intrinsic
from ray_bpe.kernels.bits import STRIDE, cgutils, types

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_COPY_WIDTH = 32
SPARE_INT32S = 2 * _COPY_WIDTH // 4
LEAST_BITS = 5
LEAST_WIDTH = 1 << LEAST_BITS


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, to: Any) -> Any:
    """Return a pointer to a value of type `to` that starts at `array[index]`."""
    view = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        items = max(1, context.get_abi_sizeof(to) * 8 // array_type.dtype.bitwidth)
        for edge in (index, builder.add(index, _I64(items - 1))):
            cgutils.do_boundscheck(context, builder, edge, view.nitems)
    return builder.bitcast(builder.gep(view.data, [index]), to.as_pointer())


def _splat(builder: Any, vector: Any, value: Any) -> Any:
    item = builder.trunc(value, vector.element)
    first = builder.insert_element(vector(ir.Undefined), item, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, vector.count)(None))


@intrinsic
def range_mask(_: Any, data: Any, start: Any, low: Any, high: Any) -> Any:
    """Bit i says whether `low <= data[start + i] <= high`, for one stride."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(data.dtype.bitwidth), STRIDE)
        items = builder.load(_address(context, builder, data, args[0], args[1], vector), align=1)
        above_low = builder.sub(items, _splat(builder, vector, args[2]))
        width = _splat(builder, vector, builder.sub(args[3], args[2]))
        return builder.bitcast(builder.icmp_unsigned("<=", above_low, width), _I64)

    return types.uint64(data, types.int64, types.int64, types.int64), generate


@intrinsic
def sealed(_: Any, mask: Any) -> Any:
    """Return a mask unchanged. A `range_mask` needs this where two branches or turns meet, since
    LLVM would otherwise carry it as 64 separate bits.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", args, side_effect=False)

    return types.uint64(types.uint64), generate


@intrinsic
def least(_: Any, data: Any, start: Any, count: Any) -> Any:
    """Return the least `item << LEAST_BITS | i` of `count` int32s, of which item i is one.

    It always reads LEAST_WIDTH items, and looks no further. With none, it gives the greatest int32.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_I32, LEAST_WIDTH)
        items = builder.load(_address(context, builder, data, args[0], args[1], vector), align=1)
        lanes, greatest = vector(list(range(LEAST_WIDTH))), vector([2**31 - 1] * LEAST_WIDTH)
        numbered = builder.or_(builder.shl(items, vector([LEAST_BITS] * LEAST_WIDTH)), lanes)
        wanted = builder.icmp_signed("<", lanes, _splat(builder, vector, args[2]))
        name = f"llvm.vector.reduce.smin.v{LEAST_WIDTH}i32"
        prototype = ir.FunctionType(_I32, [vector])
        function = cgutils.get_or_insert_function(builder.module, prototype, name)
        found = builder.call(function, [builder.select(wanted, numbered, greatest)])
        return builder.sext(found, _I64)

    return types.int64(data, types.int64, types.int64), generate


@intrinsic
def load_int64(_: Any, data: Any, start: Any) -> Any:
    """Read the eight bytes at `data[start]` as a little-endian integer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, data, args[0], args[1], _I64), align=1)

    return types.int64(data, types.int64), generate


@intrinsic
def load_uint16(_: Any, data: Any, start: Any) -> Any:
    """Do as `load_int64` does, with two bytes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, data, args[0], args[1], ir.IntType(16))
        return builder.load(address, align=1)

    return types.uint16(data, types.int64), generate


@intrinsic
def _copy_vector(_: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_I8, _COPY_WIDTH)
        items = builder.load(_address(context, builder, source, args[2], args[3], vector), align=1)
        builder.store(items, _address(context, builder, target, args[0], args[1], vector), align=1)

    return types.void(target, types.int64, source, types.int64), generate


@intrinsic
def put_eight(_: Any, target: Any, to: Any, source: Any, start: Any, addend: Any) -> Any:
    """Write `addend + source[start + i]` to `target[to + i]`, for eight bytes and eight int64s."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow, wide = ir.VectorType(_I8, 8), ir.VectorType(_I64, 8)
        items = builder.load(_address(context, builder, source, args[2], args[3], narrow), align=1)
        sums = builder.add(builder.zext(items, wide), _splat(builder, wide, args[4]))
        builder.store(sums, _address(context, builder, target, args[0], args[1], wide), align=1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate


def _call_prefetch(builder: Any, address: Any) -> None:
    prototype = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
    for_reading, keep_close, as_data = _I32(0), _I32(3), _I32(1)
    builder.call(function, [address, for_reading, keep_close, as_data])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring `array[index]` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _call_prefetch(builder, _address(context, builder, array, args[0], args[1], _I8))

    return types.void(array, types.int64), generate


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    """Start to bring memory outside any array into the cache. No address can make this fail."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _call_prefetch(builder, builder.inttoptr(args[0], _I8.as_pointer()))

    return types.void(types.int64), generate


@inline
def copy_bytes(target: MutBytes, to: int, source: Bytes, start: int, length: int) -> int:
    """Append to `target` at `to` and return the new end. Bytes past that end may be overwritten.

    Most runs are short, so one wide move saves a loop whose exit the CPU would mispredict.
    """
    padded = length + _COPY_WIDTH
    if to + padded <= len(target) and start + padded <= len(source):
        _copy_vector(target, to, source, start)
        done = _COPY_WIDTH
        while done < length:
            _copy_vector(target, to + done, source, start + done)
            done += _COPY_WIDTH
    else:
        done = 0
        while done < length:
            target[to + done] = source[start + done]
            done += 1
    return to + length


@inline
def same_bytes(first: Bytes, first_start: int, second: Bytes, start: int, length: int) -> bool:
    done = 0
    while done + 8 <= length:
        if load_int64(first, first_start + done) != load_int64(second, start + done):
            return False
        done += 8
    if length >= 8:
        last = length - 8
        return bool(load_int64(first, first_start + last) == load_int64(second, start + last))
    while done < length and first[first_start + done] == second[start + done]:
        done += 1
    return done == length


@inline
def copy_stride(target: MutBytes, to: int, source: Bytes, start: int) -> None:
    """Copy STRIDE bytes, for which both arrays must have room."""
    _copy_vector(target, to, source, start)
    _copy_vector(target, to + _COPY_WIDTH, source, start + _COPY_WIDTH)


@inline
def copy_int32s(target: MutInt32s, to: int, source: Int32s, start: int, count: int) -> int:
    """Append as `copy_bytes` does. Both arrays must have SPARE_INT32S more than are copied."""
    done, half = 0, SPARE_INT32S // 2
    while True:
        _copy_vector(target, to + done, source, start + done)
        _copy_vector(target, to + done + half, source, start + done + half)
        done += SPARE_INT32S
        if done >= count:
            return to + count
