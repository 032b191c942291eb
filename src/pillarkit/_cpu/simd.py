"""A float32 vector type for kernels. LLVM lowers it to AVX-512, AVX2 or NEON.

A vector's width is a compile-time constant: `LANES` fills one register, a multiple of it fills several.
Offsets count elements from the start of a C-contiguous array of any rank.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from pillarkit._cpu.target import IS_ARM

CACHE_LINE = 16  # float32 values
INT32 = ir.IntType(32)


def aligned_empty(size: int) -> np.ndarray:
    """A float32 array that starts on a cache line, so that no vector straddles two."""
    block = np.empty(size + CACHE_LINE, np.float32)
    start = -block.ctypes.data // 4 % CACHE_LINE
    return block[start : start + size]


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.width))


# Emitters, for intrinsics here and elsewhere.


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call LLVM's intrinsic `name`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), args)


def emit_data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data


def _emit_address(builder: Any, data: Any, offset: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def emit_load(builder: Any, data: Any, offset: Any, width: int) -> Any:
    return builder.load(_emit_address(builder, data, offset, ir.VectorType(ir.FloatType(), width)), align=4)


def emit_store(builder: Any, data: Any, offset: Any, value: Any) -> None:
    builder.store(value, _emit_address(builder, data, offset, value.type), align=4)


def emit_splat(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, width), None), value, INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(INT32, width), None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, f"fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    # Each is one instruction on its own architecture. They differ only if `b` is NaN.
    if IS_ARM:
        return emit_call(builder, f"maxnum.v{a.type.count}f32", a.type, a, b)
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_store_bytes(builder: Any, data: Any, offset: Any, value: Any) -> None:
    """Store a byte for each lane: its value clipped to 0..127 and rounded, halves to even."""
    width = value.type.count
    zero, top, shifter = (value.type([number] * width) for number in (0.0, 127.0, 2.0**23))
    value = emit_maximum(builder, value, zero)
    value = builder.select(builder.fcmp_ordered("<", value, top), value, top)
    # Adding 2^23 leaves the rounded value in the lowest bits.
    bits = builder.bitcast(builder.fadd(value, shifter), ir.VectorType(INT32, width))
    emit_store(builder, data, offset, builder.trunc(bits, ir.VectorType(ir.IntType(8), width)))


def emit_prefetch(builder: Any, data: Any, offset: Any) -> None:
    """Ask for a line to be brought to the second-level cache. Any address is safe."""
    address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
    emit_call(builder, "prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))


# Intrinsics, for kernels.


def _holds_floats(array: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, offset: Any, width: Any) -> Any:
    if not (_holds_floats(array) and isinstance(width, types.IntegerLiteral)):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(builder, emit_data(context, builder, array, args[0]), args[1], width.literal_value)

    return Vector(width.literal_value)(array, types.intp, width), emit


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    if not _holds_floats(array):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(builder, emit_data(context, builder, array, args[0]), args[1], args[2])

    return types.void(array, types.intp, vector), emit


@intrinsic
def store_bytes(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """As `emit_store_bytes`. They fill a quarter as many elements as the vector has lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store_bytes(builder, emit_data(context, builder, array, args[0]), args[1], args[2])

    return types.void(array, types.intp, vector), emit


@intrinsic(prefer_literal=True)
def splat(typing: Any, value: Any, width: Any) -> Any:
    if not isinstance(width, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0], width.literal_value)

    return Vector(width.literal_value)(types.float32, width), emit


@intrinsic
def lane(typing: Any, vector: Any, number: Any) -> Any:
    return types.float32(vector, types.intp), lambda context, builder, signature, args: builder.extract_element(*args)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``, fused where the CPU can. `a` may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factor = args[0] if a == b else emit_splat(builder, args[0], b.width)
        return emit_fma(builder, factor, args[1], args[2])

    return b(b if a == b else types.float32, b, b), emit


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """The larger in each lane. A NaN in `a` is skipped."""
    return a(a, a), lambda context, builder, signature, args: emit_maximum(builder, *args)


@intrinsic
def any_at_least(typing: Any, vector: Any, limit: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        reached = builder.fcmp_ordered(">=", args[0], emit_splat(builder, args[1], vector.width))
        bits = ir.IntType(vector.width)
        return builder.icmp_unsigned("!=", builder.bitcast(reached, bits), bits(0))

    return types.boolean(vector, types.float32), emit


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda context, builder, signature, args: getattr(builder, instruction)(*args)

    @overload(python_operator, jit_options={"forceinline": True})
    def select(a: Any, b: Any) -> Any:
        def implementation(a: Any, b: Any) -> Any:
            return apply(a, b)

        return implementation if isinstance(a, Vector) and a == b else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
