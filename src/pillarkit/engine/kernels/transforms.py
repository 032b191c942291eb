"""Winograd's input and output transforms, emitted as vector code from each scheme's matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pillarkit._cpu.emit import emit_data, emit_fma, emit_load, emit_maximum, emit_splat, emit_store
from pillarkit._cpu.target import LANES
from pillarkit.engine.kernels.layout import GROUP
from pillarkit.engine.kernels.schemes import SCHEMES

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(64)


@intrinsic
def transform_input(
    typing: Any, scheme: Any, arena: Any, index: Any, corner: Any, pitch: Any, channels: Any, target: Any, stride: Any
) -> Any:
    """Transform the window at `corner` of `index`; product ``p`` goes to ``arena[target + p * stride :]``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values, cells = (emit_data(context, builder, signature.args[n], args[n]) for n in (1, 2))
        cells, products = builder.gep(cells, [args[3]]), builder.gep(values, [args[6]])

        def read(row: Any, column: Any, channel: Any) -> Any:
            offset = builder.mul(_emit_row_number(builder, cells, args[4], row, column), _INDEX(GROUP))
            return emit_load(builder, builder.gep(values, [channel]), offset, LANES)

        for side, matrix in _emit_cases(builder, args[0], [own.input for own in SCHEMES]):

            def write(row: Any, column: Any, channel: Any, value: Any, side: Any = side) -> None:
                offset = builder.mul(builder.add(builder.mul(row, side), column), args[7])
                emit_store(builder, builder.gep(products, [channel]), offset, value)

            _emit_transform(builder, matrix, args[5], read, write)

    return types.void(types.intp, arena, index, *[types.intp] * 5), emit


@intrinsic
def transform_output(
    typing: Any,
    scheme: Any,
    arena: Any,
    source: Any,
    stride: Any,
    channels: Any,
    targets: Any,
    shift: Any,
    bias: Any,
    floor: Any,
) -> Any:
    """From products at ``arena[source + p * stride :]`` to a tile's cells, at the offsets `targets` plus `shift`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values, offsets = (emit_data(context, builder, signature.args[n], args[n]) for n in (1, 5))
        products, results, biases = (builder.gep(values, [args[n]]) for n in (2, 6, 7))
        floors = emit_splat(builder, args[8], LANES)

        for side, matrix in _emit_cases(builder, args[0], [own.output for own in SCHEMES]):

            def read(row: Any, column: Any, channel: Any, size: int = matrix.shape[1]) -> Any:
                offset = builder.mul(builder.add(builder.mul(row, _INDEX(size)), column), args[3])
                return emit_load(builder, builder.gep(products, [channel]), offset, LANES)

            def write(row: Any, column: Any, channel: Any, value: Any, side: Any = side) -> None:
                offset = builder.load(builder.gep(offsets, [builder.add(builder.mul(row, side), column)]))
                value = emit_maximum(builder, floors, builder.fadd(value, emit_load(builder, biases, channel, LANES)))
                emit_store(builder, builder.gep(results, [channel]), offset, value)

            _emit_transform(builder, matrix, args[4], read, write)

    index = types.intp
    return types.void(index, arena, index, index, index, targets, index, index, types.float32), emit


def _emit_row_number(builder: Any, cells: Any, pitch: Any, row: Any, column: Any) -> Any:
    return builder.zext(builder.load(builder.gep(cells, [builder.add(builder.mul(row, pitch), column)])), _INDEX)


def _emit_cases(builder: Any, scheme: Any, matrices: list[np.ndarray]) -> Any:
    for number, matrix in enumerate(matrices):
        with builder.if_then(builder.icmp_signed("==", scheme, _INDEX(number))):
            yield _INDEX(len(matrix)), matrix


def _emit_transform(builder: Any, matrix: np.ndarray, channels: Any, read: Callable, write: Callable) -> None:
    """``matrix @ x @ matrix.T`` for each vector of channels."""
    outputs, inputs = matrix.shape
    half_done = cgutils.alloca_once(builder, _VECTOR, size=_INDEX(inputs * outputs))

    def slot(row: Any, column: Any) -> Any:
        return builder.gep(half_done, [builder.add(builder.mul(row, _INDEX(outputs)), column)])

    with cgutils.for_range_slice(builder, _INDEX(0), channels, _INDEX(LANES)) as (channel, _):
        with cgutils.for_range(builder, _INDEX(inputs)) as row:
            values = [read(row.index, _INDEX(column), channel) for column in range(inputs)]
            for column, value in enumerate(_emit_combinations(builder, matrix, values)):
                builder.store(value, slot(row.index, _INDEX(column)))
        with cgutils.for_range(builder, _INDEX(outputs)) as loop:
            values = [builder.load(slot(_INDEX(number), loop.index)) for number in range(inputs)]
            for number, value in enumerate(_emit_combinations(builder, matrix, values)):
                write(_INDEX(number), loop.index, channel, value)


def _emit_combinations(builder: Any, matrix: np.ndarray, values: list) -> list:
    results = []
    for row in matrix:
        terms = sorted(
            ((float(np.float32(factor)), value) for factor, value in zip(row, values, strict=True) if factor),
            key=lambda term: term[0] != 1,
        )
        factor, total = terms[0]
        if factor != 1:
            total = builder.fmul(total, _VECTOR([factor] * LANES))
        for factor, value in terms[1:]:
            if abs(factor) == 1:
                total = builder.fadd(total, value) if factor > 0 else builder.fsub(total, value)
            else:
                total = emit_fma(builder, _VECTOR([factor] * LANES), value, total)
        results.append(total)
    return results
