"""Helpers that emit LLVM IR, from which the intrinsics are built."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from pillarkit._cpu.target import IS_ARM

INT32 = ir.IntType(32)


def vector_suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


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
    return emit_call(builder, f"fmuladd.{vector_suffix(a.type)}", a.type, a, b, c)


def emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    # Each is one instruction on its own architecture. They differ only if `b` is NaN.
    if IS_ARM:
        return emit_call(builder, f"maxnum.{vector_suffix(a.type)}", a.type, a, b)
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_store_bytes(builder: Any, data: Any, offset: Any, value: Any) -> None:
    """Store one byte for each lane: its value, clipped to 0..127 and rounded with ties to even."""
    width = value.type.count
    if IS_ARM:  # these saturate, and turn NaN into 0
        words, narrow = (ir.VectorType(ir.IntType(bits), width) for bits in (32, 8))
        whole = emit_call(builder, f"roundeven.{vector_suffix(value.type)}", value.type, value)
        whole = emit_call(builder, f"fptosi.sat.v{width}i32.{vector_suffix(value.type)}", words, whole)
        for name, limit in (("smin", 127), ("smax", 0)):
            whole = emit_call(builder, f"{name}.v{width}i32", words, whole, words([limit] * width))
        emit_store(builder, data, offset, builder.trunc(whole, narrow))
        return
    zero, top, shifter = (value.type([number] * width) for number in (0.0, 127.0, 2.0**23))
    value = emit_maximum(builder, value, zero)
    value = builder.select(builder.fcmp_ordered("<", value, top), value, top)
    # Adding 2^23 leaves the rounded value in the lowest bits.
    bits = builder.bitcast(builder.fadd(value, shifter), ir.VectorType(INT32, width))
    emit_store(builder, data, offset, builder.trunc(bits, ir.VectorType(ir.IntType(8), width)))


def emit_prefetch(builder: Any, data: Any, offset: Any, level: int) -> None:
    """Prefetch a line into the CPU cache of the given `level`. Any address is safe."""
    address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
    emit_call(builder, "prefetch.p0", ir.VoidType(), address, INT32(0), INT32(4 - level), INT32(1))
