"""The vector functions of kernels: loads, stores, arithmetic, selection and compaction.

`vector.py` defines the vector type and its operators. Offsets count elements from the start of a C-contiguous array of
any rank. Numba has no 16-bit floats, so a uint16 array stands for float16 and an int16 array for bfloat16. Such values
are widened to float32 when they are loaded, and rounded when they are stored.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pillarkit._cpu.emit import (
    INT32,
    emit_call,
    emit_data,
    emit_fma,
    emit_maximum,
    emit_prefetch,
    emit_splat,
    emit_store_bytes,
    vector_suffix,
)
from pillarkit._cpu.target import FEATURES, IS_ARM, LANES
from pillarkit._cpu.vector import Lanes, emit_broadcast

CACHE_LINE = 16  # float32 values
HAS_FLOAT16 = IS_ARM or "f16c" in FEATURES  # without it LLVM calls a library function that is not there
_HAS_COMPRESS = "avx512f" in FEATURES and binding.llvm_version_info >= (20,)


def _constant(element: Any, values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(element, len(values)), values)


def _lanes_below(builder: Any, count: Any, width: int) -> Any:
    count = builder.select(builder.icmp_signed("<", count, count.type(width)), count, count.type(width))
    limit = emit_splat(builder, builder.trunc(count, INT32), width)
    return builder.icmp_signed("<", _constant(INT32, range(width)), limit)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, width: int) -> Any:
    first = builder.gep(emit_data(context, builder, array_type, array), [offset])
    return builder.bitcast(first, ir.VectorType(context.get_data_type(array_type.dtype), width).as_pointer())


def _computed_as(dtype: Any) -> Any:
    return types.float32 if dtype.bitwidth == 16 else dtype


def _widen(builder: Any, value: Any, dtype: Any) -> Any:
    width = value.type.count
    floats = ir.VectorType(ir.FloatType(), width)
    if dtype == types.uint16:
        return builder.fpext(builder.bitcast(value, ir.VectorType(ir.HalfType(), width)), floats)
    if dtype == types.int16:
        bits = builder.zext(value, ir.VectorType(INT32, width))
        return builder.bitcast(builder.shl(bits, _constant(INT32, [16] * width)), floats)
    return value


def _narrow(builder: Any, value: Any, dtype: Any) -> Any:
    width = value.type.count
    halves = ir.VectorType(ir.IntType(16), width)
    if dtype == types.uint16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), width)), halves)
    if dtype == types.int16:
        shift, one, bias, nan = (_constant(INT32, [number] * width) for number in (16, 1, 0x7FFF, 0x7FC0))
        bits = builder.bitcast(value, shift.type)
        to_even = builder.add(builder.and_(builder.lshr(bits, shift), one), bias)
        rounded = builder.lshr(builder.add(bits, to_even), shift)
        return builder.trunc(builder.select(builder.fcmp_ordered("==", value, value), rounded, nan), halves)
    return value


@intrinsic(prefer_literal=True)
def zeros_for(typing: Any, array: Any, width: Any) -> Any:
    """Make a vector of `width` zeros, of the type that the values of `array` are computed in."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    result = Lanes(_computed_as(array.dtype), width.literal_value)
    return result(array, width), lambda context, *_: ir.Constant(context.get_value_type(result), None)


@intrinsic
def zeros_in(typing: Any, registers: Any) -> Any:
    """Make a float32 vector of zeros that fills one register for each item of a tuple.

    A tuple's length is part of its type, so this lets a kernel's caller choose the width.
    """
    result = Lanes(types.float32, len(registers) * LANES)
    return result(registers), lambda context, *_: ir.Constant(context.get_value_type(result), None)


@intrinsic
def full_like(typing: Any, like: Any, value: Any) -> Any:
    """Make a vector as wide as `like` with `value` in every lane. An integer gives int32 lanes."""
    result = Lanes(types.int32 if isinstance(value, types.Integer) else like.dtype, like.width)
    return result(like, value), lambda context, builder, _, args: emit_broadcast(
        context, builder, args[1], value, result
    )


@intrinsic(prefer_literal=True)
def splat(typing: Any, value: Any, width: Any) -> Any:
    """Make a float32 vector with `value` in each of its `width` lanes."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    result = Lanes(types.float32, width.literal_value)
    return result(types.float32, width), lambda context, builder, _, args: emit_splat(builder, args[0], result.width)


def _emit_read(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, width: int, count: Any) -> Any:
    address, dtype = _address(context, builder, array_type, array, offset, width), array_type.dtype
    if count is None:
        return _widen(builder, builder.load(address, align=dtype.bitwidth // 8), dtype)
    stored = ir.VectorType(context.get_data_type(dtype), width)
    operands = address, INT32(1), _lanes_below(builder, count, width), ir.Constant(stored, None)
    return _widen(builder, emit_call(builder, f"masked.load.{vector_suffix(stored)}.p0", stored, *operands), dtype)


def _emit_write(context: Any, builder: Any, signature: Any, args: Any) -> None:
    array, _, vector, *count = signature.args
    address = _address(context, builder, array, args[0], args[1], vector.width)
    value = _narrow(builder, args[2], array.dtype)
    if count in ([], [types.none]):
        builder.store(value, address, align=array.dtype.bitwidth // 8)
    else:
        operands = value, address, INT32(1), _lanes_below(builder, args[3], vector.width)
        emit_call(builder, f"masked.store.{vector_suffix(value.type)}.p0", ir.VoidType(), *operands)


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, offset: Any, width: Any) -> Any:
    """Read a vector of `width` values."""
    if array.layout != "C" or not isinstance(width, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_read(context, builder, array, args[0], args[1], width.literal_value, None)

    return Lanes(_computed_as(array.dtype), width.literal_value)(array, types.intp, width), emit


@intrinsic
def load_part(typing: Any, like: Any, array: Any, offset: Any, count: Any) -> Any:
    """Read `count` values into a vector as wide as `like`, and zero the other lanes. A count of None reads all."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        limit = None if count == types.none else args[3]
        return _emit_read(context, builder, array, args[1], args[2], like.width, limit)

    return Lanes(_computed_as(array.dtype), like.width)(like, array, types.intp, count), emit


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a whole vector."""
    if array.layout != "C" or vector.dtype != _computed_as(array.dtype):
        return None
    return types.void(array, types.intp, vector), _emit_write


@intrinsic
def store_part(typing: Any, array: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Write the first `count` lanes of a vector. A count of None writes all."""
    if vector.dtype != _computed_as(array.dtype):
        return None
    return types.void(array, types.intp, vector, count), _emit_write


@intrinsic
def store_bytes(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write each lane as one byte, rounded and clipped to 0..127. Four bytes take the place of one float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store_bytes(builder, emit_data(context, builder, array, args[0]), args[1], args[2])

    return types.void(array, types.intp, vector), emit


@intrinsic
def lane(typing: Any, vector: Any, number: Any) -> Any:
    """Return one value of a vector."""
    return vector.dtype(vector, types.intp), lambda context, builder, signature, args: builder.extract_element(*args)


@intrinsic
def sum_of_lanes(typing: Any, vector: Any) -> Any:
    """Add up a float vector's values. Its width must be a power of two."""
    return vector.dtype(vector), lambda context, builder, _, args: _emit_fold(builder, args[0], ir.IRBuilder.fadd)


@intrinsic
def largest_lane(typing: Any, vector: Any) -> Any:
    """Return the largest value of a float vector that has no NaN. Its width must be a power of two."""
    return vector.dtype(vector), lambda context, builder, _, args: _emit_fold(builder, args[0], emit_maximum)


def _emit_fold(builder: Any, vector: Any, combine: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        low, high = (builder.shuffle_vector(vector, vector, _constant(INT32, range(at, at + half))) for at in (0, half))
        vector = combine(builder, low, high)
    return builder.extract_element(vector, INT32(0))


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute ``a * b + c``, fused where the CPU can. `a` may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_fma(builder, emit_broadcast(context, builder, args[0], a, b), args[1], args[2])

    return b(a, b, b), emit


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """Take the larger value in each lane. A NaN in `a` is skipped."""
    return a(a, a), lambda context, builder, signature, args: emit_maximum(builder, *args)


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, emit_data(context, builder, array, args[0]), args[1], level=1)

    return types.void(array, types.intp), emit


@intrinsic
def fill_zeros(typing: Any, array: Any) -> Any:
    """Zero a contiguous array with memset. LLVM's one round of optimisation would not find it in a loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        own = context.make_array(array)(context, builder, args[0])
        cgutils.memset(builder, own.data, builder.mul(own.nitems, own.itemsize), 0)

    return (types.void(array), emit) if array.layout == "C" else None


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """Take `chosen` in the lanes where `mask` is true, and `other` elsewhere. `other` may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], args[1], emit_broadcast(context, builder, args[2], other, chosen))

    return chosen(mask, chosen, other), emit


@intrinsic
def truncate(typing: Any, vector: Any) -> Any:
    """Convert to int32, rounding towards zero. Every value must fit."""
    result = Lanes(types.int32, vector.width)
    return result(vector), lambda context, builder, _, args: builder.fptosi(args[0], context.get_value_type(result))


def _bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


@intrinsic
def count_true(typing: Any, mask: Any) -> Any:
    return types.int64(mask), lambda context, builder, signature, args: builder.ctpop(_bits(builder, args[0]))


@intrinsic
def true_bits(typing: Any, mask: Any) -> Any:
    """Return the mask as an integer, with the first lane in the lowest bit."""
    return types.int64(mask), lambda context, builder, signature, args: _bits(builder, args[0])


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Return the position of the lowest bit that is set. There must be one."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def store_compacted(typing: Any, array: Any, offset: Any, vector: Any, mask: Any) -> Any:
    """Write the lanes that `mask` selects next to each other. Arbitrary values fill the rest of the vector."""
    if vector.dtype != array.dtype:
        return None
    register = min(4 * LANES, 64 if _HAS_COMPRESS else 32)
    width = register * 8 // vector.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        offset = args[1]
        for first in range(0, vector.width, width):
            part = _constant(INT32, range(first, first + width))
            value, chosen = (builder.shuffle_vector(whole, whole, part) for whole in args[2:])
            if register == 64:
                # Passing the value through avoids the zeroing form's false dependency on AMD.
                name = f"experimental.vector.compress.{vector_suffix(value.type)}"
                value = emit_call(builder, name, value.type, value, chosen, value)
            else:
                value = _compact_by_table(builder, value, chosen, register)
            builder.store(value, _address(context, builder, array, args[0], offset, width), align=1)
            offset = builder.add(offset, builder.ctpop(_bits(builder, chosen)))

    return types.void(array, types.intp, vector, mask), emit


def _compact_by_table(builder: Any, value: Any, mask: Any, register: int) -> Any:
    """Compact with a table of permutations. LLVM turns this into one vpermd, tbl or pshufb."""
    units = ir.VectorType(INT32, 8) if register == 32 else ir.VectorType(ir.IntType(8), 16)
    width = value.type.count
    parts = units.count // width
    rows = (sorted(range(width), key=lambda lane: not bits >> lane & 1) for bits in range(1 << width))
    entries = bytearray(lane * parts + part for row in rows for lane in row for part in range(parts))
    name = f"compaction_{width}_{parts}"
    table = builder.module.globals.get(name) or cgutils.global_constant(
        builder.module, name, cgutils.make_bytearray(entries)
    )
    rows_start = builder.bitcast(table, ir.VectorType(ir.IntType(8), units.count).as_pointer())
    row = builder.zext(builder.load(builder.gep(rows_start, [_bits(builder, mask)]), align=1), units)
    result = source = builder.bitcast(value, units)
    for lane in map(INT32, range(units.count)):
        picked = builder.extract_element(source, builder.extract_element(row, lane))
        result = builder.insert_element(result, picked, lane)
    return builder.bitcast(result, value.type)
