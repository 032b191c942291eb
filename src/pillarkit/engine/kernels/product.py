"""The matrix product that every convolution uses, blocked for the CPU's registers.

Its three forms share one inner loop. They take floats, bytes or 16-bit integers. Integers are packed into the memory
of float32 arrays.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pillarkit._cpu.emit import (
    emit_data,
    emit_fma,
    emit_load,
    emit_maximum,
    emit_prefetch,
    emit_splat,
    emit_store,
    emit_store_bytes,
)
from pillarkit._cpu.jit import subroutine
from pillarkit._cpu.simd import CACHE_LINE
from pillarkit._cpu.target import DOT, IS_ARM, LANES, UNIT
from pillarkit.engine.kernels.dot import SUMS, emit_dot, emit_pair_dot
from pillarkit.engine.kernels.layout import GROUP, PANEL, ROWS

# Columns of a table of arena offsets: a row's input, the values that its sums start from, and its result.
INPUT, START, RESULT = range(3)

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(64)
_PANEL_INDICES = (types.UniTuple(types.intp, 3), types.UniTuple(types.intp, 4))  # shifts and sizes
_STRIP = math.gcd(PANEL, GROUP)
_WIDTHS = range(_STRIP, PANEL + 1, GROUP)  # the last panel may be narrow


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
    """Compute ``max(start + input @ weights[depth, width], floor)`` for `count` rows, a multiple of ROWS.

    `shifts` is added to the three columns of `table`. A row may be repeated within its group of ROWS.
    """
    _float_groups(arena, table, weights, shifts, (count // ROWS, panel, depth, width), floor)


@subroutine
def multiply_pairs(
    arena: np.ndarray,
    table: np.ndarray,
    count: int,
    shifts: tuple[int, int, int],
    weights: np.ndarray,
    panel: int,
    depth: int,
    width: int,
) -> None:
    """Multiply `depth` pairs of 16-bit integers into 32-bit sums, as `multiply_panel` with no start or floor."""
    _pair_groups(arena, table, weights, shifts, (count // ROWS, panel, depth, width))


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
    """Compute the same as `multiply_panel` for any `count` and a matrix of any `width`."""
    while count % ROWS:
        for column in range(3):
            table[count, column] = table[count - 1, column]
        count += 1
    for first in range(0, width, PANEL):
        panel = matrix + first * depth
        multiply_panel(arena, table, count, (0, first, first), weights, panel, depth, min(PANEL, width - first), floor)


@subroutine
def multiply_bytes(
    arena: np.ndarray,
    table: np.ndarray,
    count: int,
    pieces: int,
    depth: int,
    weights: np.ndarray,
    matrix: int,
    width: int,
    bias: int,
    floor: np.float32,
    packed: bool,
) -> None:
    """Compute ``max(input @ weights * scales + bias, floor)`` with integer sums. Store bytes if `packed`.

    The flat `table` has for each row its result, then the `pieces` of its input, each of `depth` times four bytes.
    The scales follow the bias in the arena.
    """
    for entry in range(count * (1 + pieces), (count + ROWS - 1) // ROWS * ROWS * (1 + pieces)):
        table[entry] = table[entry - 1 - pieces]
    for first in range(0, width, PANEL):
        sizes = ((count + ROWS - 1) // ROWS, matrix + first * depth * pieces, depth, min(PANEL, width - first), pieces)
        _byte_groups(
            arena,
            table,
            weights,
            (first // 4 if packed else first, bias + first, bias + width + first),
            sizes,
            floor,
            packed,
        )


@intrinsic
def _float_groups(typing: Any, arena: Any, table: Any, weights: Any, shifts: Any, sizes: Any, floor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        floors = emit_splat(builder, args[5], LANES)
        for result, column, total in _emit_panel(context, builder, signature, args, _FLOATS, emit_fma):
            emit_store(builder, result, _INDEX(column), emit_maximum(builder, floors, total))

    return types.void(arena, table, weights, *_PANEL_INDICES, types.float32), emit


@intrinsic
def _pair_groups(typing: Any, arena: Any, table: Any, weights: Any, shifts: Any, sizes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for result, column, total in _emit_panel(context, builder, signature, args, SUMS, emit_pair_dot):
            emit_store(builder, result, _INDEX(column), total)

    return types.void(arena, table, weights, *_PANEL_INDICES), emit


def _emit_panel(
    context: Any, builder: Any, signature: Any, args: Any, sum_type: Any, step: Callable[..., Any]
) -> Iterator[tuple[Any, int, Any]]:
    """Emit the product of one panel and yield its sums, which the caller stores. Integer sums start from zero."""
    bases, entries, packed_weights = _emit_arrays(context, builder, signature, args)
    groups, offset, depth, width = cgutils.unpack_tuple(builder, args[4])
    panel = builder.gep(packed_weights, [offset])
    for block, group in emit_blocks(builder, sum_type, width, groups):
        rows = block.table_rows(entries, group, _INDEX(3))
        if sum_type == SUMS:
            block.start(lambda row, column: SUMS(None))
        else:
            starts = block.addresses(bases[START], rows, _INDEX(START))
            block.start(lambda row, column, starts=starts: emit_load(builder, starts[row], column, LANES))
        ahead = block.next_weights(panel, depth, group)
        block.accumulate(step, block.addresses(bases[INPUT], rows, _INDEX(INPUT)), panel, depth, ahead)
        yield from block.totals(block.addresses(bases[RESULT], rows, _INDEX(RESULT)))


@intrinsic
def _byte_groups(
    typing: Any, arena: Any, table: Any, weights: Any, shifts: Any, sizes: Any, floor: Any, packed: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (results, bias, scales), entries, packed_weights = _emit_arrays(context, builder, signature, args)
        groups, offset, depth, width, pieces = cgutils.unpack_tuple(builder, args[4])
        values, panel = emit_data(context, builder, arena, args[0]), builder.gep(packed_weights, [offset])
        floors = emit_splat(builder, args[5], _STRIP)
        for block, group in emit_blocks(builder, SUMS, width, groups):
            rows = block.table_rows(entries, group, builder.add(pieces, _INDEX(1)))
            block.start(lambda row, column: SUMS(None))
            with cgutils.for_range(builder, pieces) as piece:
                own_weights = builder.gep(panel, [builder.mul(builder.mul(piece.index, depth), width)])
                block.accumulate(
                    emit_dot, block.addresses(values, rows, builder.add(piece.index, _INDEX(1))), own_weights, depth
                )
            targets = block.addresses(results, rows, _INDEX(0))
            for column in range(0, block.width, _STRIP):
                # Whole strips, with their factors loaded first, leave an in-order core other work while it waits.
                factors = [emit_load(builder, data, _INDEX(column), _STRIP) for data in (scales, bias)]
                floats = [builder.sitofp(total, floors.type) for total in block.strip_totals(column)]
                results_of = list(zip(targets, (emit_fma(builder, row, *factors) for row in floats), strict=True))
                with builder.if_else(args[6]) as (as_bytes, as_floats):
                    with as_bytes:
                        for result, row in results_of:
                            emit_store_bytes(builder, result, _INDEX(column // 4), row)
                    with as_floats:
                        for result, row in results_of:
                            emit_store(builder, result, _INDEX(column), emit_maximum(builder, floors, row))

    indices = (types.UniTuple(types.intp, 3), types.UniTuple(types.intp, 5))
    return types.void(arena, table, weights, *indices, types.float32, types.boolean), emit


def _emit_arrays(context: Any, builder: Any, signature: Any, args: Any) -> tuple[list, Any, Any]:
    """Return pointers to the arena at each of the shifts, to the table, and to the weights."""
    arena, table, weights = (emit_data(context, builder, signature.args[n], args[n]) for n in range(3))
    return [builder.gep(arena, [shift]) for shift in cgutils.unpack_tuple(builder, args[3])], table, weights


def emit_blocks(builder: Any, sum_type: Any, width: Any, groups: Any) -> Iterator[tuple["_Block", Any]]:
    """Emit a loop over the groups of rows for each width that a panel can have, and yield inside its body."""
    if IS_ARM:
        # For in-order cores LLVM would unroll the inner loop until its sums no longer fit the registers.
        builder.function.attributes.add("optsize")
        builder.function.attributes.add("noinline")
    for own_width in _WIDTHS:
        with (
            builder.if_then(builder.icmp_signed("==", width, _INDEX(own_width))),
            cgutils.for_range(builder, groups) as loop,
        ):
            yield _Block(builder, sum_type, own_width), loop.index


class _Block:
    """Emits the work on ROWS x `width` sums, which LLVM keeps in registers."""

    def __init__(self, builder: Any, sum_type: Any, width: int) -> None:
        self._builder, self.width, self._columns = builder, width, range(0, width, LANES)
        self._sums = [[cgutils.alloca_once(builder, sum_type) for _ in self._columns] for _ in range(ROWS)]

    def table_rows(self, table: Any, group: Any, row_length: Any) -> list:
        builder = self._builder
        first = builder.mul(group, _INDEX(ROWS))
        return [builder.gep(table, [builder.mul(builder.add(first, _INDEX(row)), row_length)]) for row in range(ROWS)]

    def addresses(self, base: Any, table_rows: list, column: Any) -> list:
        builder = self._builder
        return [builder.gep(base, [builder.load(builder.gep(row, [column]))]) for row in table_rows]

    def next_weights(self, panel: Any, depth: Any, group: Any) -> Any:
        """Return the part of the next panel that this group prefetches. Weights are stored in order of use."""
        builder = self._builder
        part = builder.mul(builder.urem(group, _INDEX(max(self.width // CACHE_LINE, 1))), _INDEX(CACHE_LINE))
        return builder.gep(panel, [builder.mul(builder.add(part, _INDEX(self.width)), depth)])

    def start(self, value: Callable[..., Any]) -> None:
        for row, sums in enumerate(self._sums):
            for column, total in zip(self._columns, sums, strict=True):
                self._builder.store(value(row, _INDEX(column)), total)

    def accumulate(self, step: Callable[..., Any], inputs: list, panel: Any, depth: Any, ahead: Any = None) -> None:
        builder = self._builder
        if DOT == "sdot" and step is emit_dot:
            self._accumulate_by_lane(inputs, panel, depth)
            return
        rows = list(zip(inputs, self._sums, strict=True))
        # AVX2's byte product needs one more register than a whole block leaves free, so it takes the rows in halves.
        is_cramped = step is emit_dot and DOT == "pairs" and UNIT.registers == 16
        for part in (rows[: ROWS // 2], rows[ROWS // 2 :]) if is_cramped else (rows,):
            with cgutils.for_range(builder, depth) as loop:
                if ahead is not None:
                    emit_prefetch(builder, ahead, builder.mul(loop.index, _INDEX(CACHE_LINE)), level=2)
                weight_row = builder.gep(panel, [builder.mul(loop.index, _INDEX(self.width))])
                factors = [emit_load(builder, weight_row, _INDEX(column), LANES) for column in self._columns]
                for source, sums in part:
                    value = emit_splat(builder, builder.load(builder.gep(source, [loop.index])), LANES)
                    for factor, total in zip(factors, sums, strict=True):
                        builder.store(step(builder, value, factor, builder.load(total)), total)

    def _accumulate_by_lane(self, inputs: list, panel: Any, depth: Any) -> None:
        """Load a whole register of each input. SDOT can take any lane of it, which saves an instruction for each."""
        builder = self._builder
        with cgutils.for_range_slice(builder, _INDEX(0), depth, _INDEX(LANES)) as (first, _):
            words = [builder.bitcast(emit_load(builder, source, first, LANES), SUMS) for source in inputs]
            weight_rows = builder.gep(panel, [builder.mul(first, _INDEX(self.width))])
            for lane, (place, column) in itertools.product(range(LANES), enumerate(self._columns)):
                factor = emit_load(builder, weight_rows, _INDEX(lane * self.width + column), LANES)
                for own, sums in zip(words, self._sums, strict=True):
                    value = builder.shuffle_vector(own, own, SUMS([lane] * LANES))
                    builder.store(emit_dot(builder, value, factor, builder.load(sums[place])), sums[place])

    def strip_totals(self, column: int) -> Iterator[Any]:
        """Yield each row's _STRIP sums from `column` on, as one vector."""
        builder = self._builder
        for sums in self._sums:
            parts = [builder.load(total) for total in sums[column // LANES : (column + _STRIP) // LANES]]
            while len(parts) > 1:
                lanes = 2 * parts[0].type.count
                both = ir.VectorType(ir.IntType(32), lanes)(list(range(lanes)))
                parts = [builder.shuffle_vector(*pair, both) for pair in zip(parts[::2], parts[1::2], strict=True)]
            yield parts[0]

    def totals(self, results: list) -> Iterator[tuple[Any, int, Any]]:
        for result, sums in zip(results, self._sums, strict=True):
            for column, total in zip(self._columns, sums, strict=True):
                yield result, column, self._builder.load(total)
