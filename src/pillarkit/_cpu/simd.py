"""Loads, stores and arithmetic on float32 vectors.

Offsets count elements from the start of a C-contiguous array of any rank.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pillarkit._cpu.emit import emit_data, emit_fma, emit_load, emit_maximum, emit_splat, emit_store, emit_store_bytes
from pillarkit._cpu.vector import Lanes

CACHE_LINE = 16  # float32 values


def _holds_floats(array: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, offset: Any, width: Any) -> Any:
    if not (_holds_floats(array) and isinstance(width, types.IntegerLiteral)):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(builder, emit_data(context, builder, array, args[0]), args[1], width.literal_value)

    return Lanes(types.float32, width.literal_value)(array, types.intp, width), emit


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

    return Lanes(types.float32, width.literal_value)(types.float32, width), emit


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
