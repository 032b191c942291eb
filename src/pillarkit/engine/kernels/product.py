"""The matrix product at the heart of every convolution, blocked for the CPU's registers."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pillarkit._cpu.jit import subroutine
from pillarkit._cpu.simd import (
    CACHE_LINE,
    emit_data,
    emit_fma,
    emit_load,
    emit_maximum,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from pillarkit._cpu.target import LANES
from pillarkit.engine.kernels.layout import GROUP, PANEL, ROWS

# Columns of a table of arena offsets: a row's input, the values that its sums start from, and its result.
INPUT, START, RESULT = range(3)
_WIDTHS = range(math.gcd(PANEL, GROUP), PANEL + 1, GROUP)  # the last panel may be narrow


@subroutine
def multiply_panel(
    arena: np.ndarray,
    table: np.ndarray,
    count: int,
    shifts: tuple[int, int, int],
    weights: np.ndarray,
    panel: int,
    depth: int,
    width: int,
    floor: np.float32,
) -> None:
    """``result = max(start + input @ weights[depth, width], floor)`` for `count` rows, a multiple of ROWS.

    `shifts` is added to the three columns of `table`. A row may be repeated within its group of ROWS.
    """
    _multiply(arena, table, count, shifts, weights, panel, depth, width, floor)


@subroutine
def multiply(
    arena: np.ndarray,
    table: np.ndarray,
    count: int,
    weights: np.ndarray,
    matrix: int,
    depth: int,
    width: int,
    floor: np.float32,
) -> None:
    """As `multiply_panel`, for any `count` and a matrix of any `width`."""
    while count % ROWS:
        for column in range(3):
            table[count, column] = table[count - 1, column]
        count += 1
    for first in range(0, width, PANEL):
        panel_width = min(PANEL, width - first)
        multiply_panel(
            arena, table, count, (0, first, first), weights, matrix + first * depth, depth, panel_width, floor
        )


@intrinsic
def _multiply(
    typing: Any,
    arena: Any,
    table: Any,
    count: Any,
    shifts: Any,
    weights: Any,
    panel: Any,
    depth: Any,
    width: Any,
    floor: Any,
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arena_data, table_data, weight_data = (
            emit_data(context, builder, signature.args[n], args[n]) for n in (0, 1, 4)
        )
        bases = [builder.gep(arena_data, [shift]) for shift in cgutils.unpack_tuple(builder, args[3])]
        panel_data = builder.gep(weight_data, [args[5]])
        for own_width in _WIDTHS:
            with builder.if_then(builder.icmp_signed("==", args[7], args[7].type(own_width))):
                _emit_groups(builder, bases, table_data, args[2], panel_data, args[6], own_width, args[8])

    index = types.intp
    return types.void(arena, table, index, types.UniTuple(index, 3), weights, index, index, index, types.float32), emit


def _emit_groups(
    builder: Any, bases: list, table: Any, count: Any, panel: Any, depth: Any, width: int, floor: Any
) -> None:
    number = count.type
    columns = [number(column) for column in range(0, width, LANES)]
    sums = [[cgutils.alloca_once(builder, ir.VectorType(ir.FloatType(), LANES)) for _ in columns] for _ in range(ROWS)]
    next_panel = builder.gep(panel, [builder.mul(depth, number(width))])

    with cgutils.for_range(builder, builder.udiv(count, number(ROWS))) as group:
        entries = builder.gep(table, [builder.mul(group.index, number(3 * ROWS))])

        def rows(column: int) -> list:
            offsets = [builder.load(builder.gep(entries, [number(3 * row + column)])) for row in range(ROWS)]
            return [builder.gep(bases[column], [offset]) for offset in offsets]

        for start, row_sums in zip(rows(START), sums, strict=True):
            for column, total in zip(columns, row_sums, strict=True):
                builder.store(emit_load(builder, start, column, LANES), total)
        # Weights lie in the order of use, and mostly in main memory: each group fetches a part of the next panel.
        part = builder.urem(group.index, number(max(width // CACHE_LINE, 1)))
        ahead = builder.gep(next_panel, [builder.mul(builder.mul(part, depth), number(CACHE_LINE))])
        inputs = rows(INPUT)
        with cgutils.for_range(builder, depth) as loop:
            emit_prefetch(builder, ahead, builder.mul(loop.index, number(CACHE_LINE)))
            weight_row = builder.gep(panel, [builder.mul(loop.index, number(width))])
            factors = [emit_load(builder, weight_row, column, LANES) for column in columns]
            for source, row_sums in zip(inputs, sums, strict=True):
                value = emit_splat(builder, builder.load(builder.gep(source, [loop.index])), LANES)
                for factor, total in zip(factors, row_sums, strict=True):
                    builder.store(emit_fma(builder, value, factor, builder.load(total)), total)
        floors = emit_splat(builder, floor, LANES)
        for result, row_sums in zip(rows(RESULT), sums, strict=True):
            for column, total in zip(columns, row_sums, strict=True):
                emit_store(builder, result, column, emit_maximum(builder, floors, builder.load(total)))
