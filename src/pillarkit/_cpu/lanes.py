"""Masked and 16-bit access, selection and compaction, for vectors of any number type.

A vector holds `LANES` values unless it is loaded like a wider one.
Offsets count elements from the start of a C-contiguous array of any rank.
Numba has no 16-bit floats, so a uint16 array stands for float16 and an int16 array for bfloat16.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pillarkit._cpu.emit import INT32, emit_call, emit_data, emit_prefetch, emit_splat, vector_suffix
from pillarkit._cpu.target import FEATURES, IS_ARM, LANES
from pillarkit._cpu.vector import Lanes, emit_broadcast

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
    """`width` zeros, of the type that the values of `array` are computed in."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    result = Lanes(_computed_as(array.dtype), width.literal_value)
    return result(array, width), lambda context, *_: ir.Constant(context.get_value_type(result), None)


@intrinsic
def full_like(typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane. An integer makes int32 lanes."""
    result = Lanes(types.int32 if isinstance(value, types.Integer) else like.dtype, like.width)
    return result(like, value), lambda context, builder, _, args: emit_broadcast(
        context, builder, args[1], value, result
    )


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args[0], args[1], LANES), align=1)

    return Lanes(array.dtype)(array, types.intp), emit


@intrinsic
def load_like(typing: Any, like: Any, array: Any, offset: Any, count: Any) -> Any:
    """A vector as wide as `like`. Only `count` values are read, unless that is None."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, array, args[1], args[2], like.width)
        if count == types.none:
            return _widen(builder, builder.load(address, align=1), array.dtype)
        stored = ir.VectorType(context.get_data_type(array.dtype), like.width)
        operands = address, INT32(1), _lanes_below(builder, args[3], like.width), ir.Constant(stored, None)
        return _widen(
            builder, emit_call(builder, f"masked.load.{vector_suffix(stored)}.p0", stored, *operands), array.dtype
        )

    return Lanes(_computed_as(array.dtype), like.width)(like, array, types.intp, count), emit


@intrinsic
def load_value(typing: Any, array: Any, offset: Any) -> Any:
    """One value, in the type that it is computed in."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_address(context, builder, array, args[0], args[1], 1), align=1)
        return builder.extract_element(_widen(builder, value, array.dtype), INT32(0))

    return _computed_as(array.dtype)(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Write the first `count` lanes, or all if that is None."""
    if vector.dtype != _computed_as(array.dtype):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, array, args[0], args[1], vector.width)
        value = _narrow(builder, args[2], array.dtype)
        if count == types.none:
            builder.store(value, address, align=1)
        else:
            mask = _lanes_below(builder, args[3], vector.width)
            emit_call(
                builder, f"masked.store.{vector_suffix(value.type)}.p0", ir.VoidType(), value, address, INT32(1), mask
            )

    return types.void(array, types.intp, vector, count), emit


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, emit_data(context, builder, array, args[0]), args[1], level=1)

    return types.void(array, types.intp), emit


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """`other` may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], args[1], emit_broadcast(context, builder, args[2], other, chosen))

    return chosen(mask, chosen, other), emit


@intrinsic
def truncate(typing: Any, vector: Any) -> Any:
    """To int32. Every lane must fit."""
    result = Lanes(types.int32, vector.width)
    return result(vector), lambda context, builder, _, args: builder.fptosi(args[0], context.get_value_type(result))


def _bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


@intrinsic
def count_true(typing: Any, mask: Any) -> Any:
    return types.int64(mask), lambda context, builder, signature, args: builder.ctpop(_bits(builder, args[0]))


@intrinsic
def true_bits(typing: Any, mask: Any) -> Any:
    """The mask as an integer, with the first lane in the lowest bit."""
    return types.int64(mask), lambda context, builder, signature, args: _bits(builder, args[0])


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set. There must be one."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def store_compacted(typing: Any, array: Any, offset: Any, vector: Any, mask: Any) -> Any:
    """Write the lanes that `mask` selects side by side. Arbitrary values follow, up to a whole vector."""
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
    """Look up a permutation, in a form that LLVM turns into one vpermd, or for 16 bytes one tbl or pshufb."""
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
