"""The two kinds of step that bound the class logits. `engine/screening.py` derives the bound."""

from typing import Any

import numpy as np

from pillarkit._cpu.jit import subroutine
from pillarkit._cpu.simd import fma, largest_lane, load, maximum, splat, store, store_bytes, sum_of_lanes
from pillarkit.engine.kernels.compute import NO_FLOOR, TaskMemory
from pillarkit.engine.kernels.layout import GROUP, SOURCE_PLACE, TARGET
from pillarkit.engine.kernels.product import INPUT, RESULT, START, multiply, multiply_bytes

# A rounded cell starts with its scale and a bound on the error of what is computed from it. Its bytes follow.
_SCALE, _ERROR, _BYTES = 0, 1, GROUP
_SHIFTER = np.float32(2**23)  # adding and subtracting it rounds to a whole number


@subroutine
def round_cells(read: Any, items: np.ndarray, memory: TaskMemory) -> None:
    """Store cells that are not negative as bytes, each with a scale of its own."""
    weights, arena, index, _ = memory
    for item in range(len(items)):
        source, target = index[read.map + items[item, SOURCE_PLACE]] * GROUP, items[item, TARGET] * GROUP
        peaks = splat(1e-20, GROUP)
        for channel in range(0, read.depth, GROUP):
            peaks = maximum(load(arena, source + channel, GROUP), peaks)
        scale = largest_lane(peaks) / np.float32(127)
        errors = squares = splat(0, GROUP)
        for channel in range(0, read.depth, GROUP):
            levels = load(arena, source + channel, GROUP) * (np.float32(1) / scale)
            whole = levels + _SHIFTER - _SHIFTER
            store_bytes(arena, target + _BYTES + channel // 4, whole)
            errors, squares = fma(levels - whole, levels - whole, errors), fma(whole, whole, squares)
        by_input = np.sqrt(sum_of_lanes(errors)) * weights[read.weights]
        by_weights = np.sqrt(sum_of_lanes(squares)) * weights[read.weights + 1]
        arena[target + _SCALE], arena[target + _ERROR] = scale, scale * (by_input + by_weights)


@subroutine
def bound_cells(step: Any, read: Any, items: np.ndarray, memory: TaskMemory) -> None:
    """Convolve rounded cells, project the result, and add its largest error.

    At `step.bias` lie zeros, the scales and the bias; at `step.projection_bias` the bias and each logit's gain.
    """
    weights, arena, index, (scratch, table, byte_table) = memory
    count, hidden, floor = len(items), step.hidden, splat(step.floor, GROUP)
    for item in range(count):
        byte_table[2 * item] = scratch + item * hidden
        byte_table[2 * item + 1] = index[read.map + items[item, SOURCE_PLACE]] * GROUP + _BYTES
    multiply_bytes(
        arena, byte_table, count, 1, step.depth // 4, weights, read.weights, hidden, step.bias, NO_FLOOR, False
    )
    for item in range(count):
        values, source, result = byte_table[2 * item], byte_table[2 * item + 1] - _BYTES, items[item, TARGET] * GROUP
        scale, error = arena[source + _SCALE], arena[source + _ERROR]
        for channel in range(0, hidden, GROUP):
            bias = load(arena, step.bias + 2 * hidden + channel, GROUP)
            store(arena, values + channel, maximum(floor, fma(scale, load(arena, values + channel, GROUP), bias)))
        for channel in range(0, step.channels, GROUP):
            gains = load(arena, step.projection_bias + step.channels + channel, GROUP)
            store(arena, result + channel, fma(error, gains, load(arena, step.projection_bias + channel, GROUP)))
        table[item, INPUT], table[item, START], table[item, RESULT] = values, result, result
    multiply(arena, table, count, weights, step.projection, hidden, step.channels, NO_FLOOR)
