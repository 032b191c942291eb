"""The pillar encoder, straight from binned points: the padded tensor never exists."""

import numpy as np

from pillarkit._cpu.decorate import cell_centre, decorate_rows
from pillarkit._cpu.jit import inline, kernel
from pillarkit._cpu.simd import fma, load, maximum, splat, store
from pillarkit._cpu.target import LANES

BLOCK = 4 * LANES  # channels at a time: four independent chains hide the latency of a multiply-add

# Rows of a linear encoder's `terms`: what multiplies each quantity, then the two lower limits of the output.
MEAN, CENTRE, BIAS, FLOOR, PADDED_FLOOR, POINT = 0, 3, 6, 7, 8, 9


@kernel
def encode_linear(
    start: int,
    stop: int,
    points: np.ndarray,
    coords: np.ndarray,
    counts: np.ndarray,
    last: np.ndarray,
    previous: np.ndarray,
    bounds: np.ndarray,
    max_points: int,
    terms: np.ndarray,
    out: np.ndarray,
) -> None:
    """One layer over linear features. Only the point's own terms lie inside the maximum; the rest is added once."""
    width = out.shape[1]
    fields = len(terms) - POINT
    fourth = np.uintp(3 if fields > 3 else 0)
    for block in range(0, width, BLOCK):
        weight_x = load(terms, POINT * width + block, BLOCK)
        weight_y = load(terms, (POINT + 1) * width + block, BLOCK)
        weight_z = load(terms, (POINT + 2) * width + block, BLOCK)
        weight_fourth = load(terms, (POINT + 3) * width + block, BLOCK) if fields > 3 else splat(0, BLOCK)
        for pillar in range(start, stop):
            centre_x, centre_y, centre_z = cell_centre(coords, pillar, bounds)
            count, point = counts[pillar], np.uint32(last[pillar])
            sum_x = sum_y = sum_z = np.float32(0)
            best = splat(-np.inf, BLOCK)
            for _ in range(count):
                # Relative to the centre, the terms are small and do not cancel.
                x, y, z = points[point, 0] - centre_x, points[point, 1] - centre_y, points[point, 2] - centre_z
                sum_x, sum_y, sum_z = sum_x + x, sum_y + y, sum_z + z
                value = fma(z, weight_z, fma(y, weight_y, splat(x, BLOCK) * weight_x))
                value = fma(points[point, fourth], weight_fourth, value)
                for field in range(4, fields):
                    value = fma(points[point, field], load(terms, (POINT + field) * width + block, BLOCK), value)
                best = maximum(value, best)
                point = np.uint32(previous[point])
            share = np.float32(1) / np.float32(count)
            shared = load(terms, BIAS * width + block, BLOCK)
            shared = fma(centre_x, load(terms, CENTRE * width + block, BLOCK), shared)
            shared = fma(centre_y, load(terms, (CENTRE + 1) * width + block, BLOCK), shared)
            shared = fma(centre_z, load(terms, (CENTRE + 2) * width + block, BLOCK), shared)
            best = fma(sum_x * share, load(terms, MEAN * width + block, BLOCK), best)
            best = fma(sum_y * share, load(terms, (MEAN + 1) * width + block, BLOCK), best)
            best = fma(sum_z * share, load(terms, (MEAN + 2) * width + block, BLOCK), best)
            floor = load(terms, (PADDED_FLOOR if count < max_points else FLOOR) * width + block, BLOCK)
            store(out, pillar * width + block, maximum(best + shared, floor))


@inline
def _add_product(total: object, values: np.ndarray, count: int, weights: np.ndarray, offset: int) -> object:
    width = weights.shape[2]
    for index in range(count):
        total = fma(values[index], load(weights, offset + index * width, BLOCK), total)
    return total


@kernel
def encode_layers(
    start: int,
    stop: int,
    points: np.ndarray,
    coords: np.ndarray,
    counts: np.ndarray,
    last: np.ndarray,
    previous: np.ndarray,
    bounds: np.ndarray,
    max_points: int,
    table: np.ndarray,
    weights: np.ndarray,
    widths: np.ndarray,
    floor: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Any features and any number of layers, one pillar at a time.

    ``weights[layer]`` holds the bias, then a row for each input; `widths` the inputs of the first layer, then each
    layer's outputs. `scratch` is ``[2, most points + 2, width]``; its last row holds a layer's maximum.
    `floor` limits the feature of a pillar that is not full; if it is empty, a slot of zeros is encoded instead.
    """
    layers, stride = len(weights), scratch.shape[2]
    peak = scratch.shape[1] - 1
    for pillar in range(start, stop):
        count, point = np.intp(counts[pillar]), last[pillar]
        for row in range(count - 1, -1, -1):
            for column in range(min(points.shape[1], stride)):
                scratch[1, row, column] = points[point, column]
            point = previous[point]
        decorate_rows(scratch[1], count, cell_centre(coords, pillar, bounds), table, scratch[0])
        for channel in range(widths[0]):
            scratch[0, count, channel] = 0
        padded = count < max_points
        for layer in range(layers):
            source, target = scratch[layer % 2], scratch[1 - layer % 2]
            inputs, final = widths[layer], layer == layers - 1
            floored = final and len(floor) > 0
            for block in range(0, widths[layer + 1], BLOCK):
                bias = layer * weights[0].size + block
                shared = load(weights, bias, BLOCK)
                if layer:
                    shared = _add_product(shared, source[peak], inputs, weights, bias + (1 + inputs) * weights.shape[2])
                best = load(floor, block, BLOCK) if floored and padded else splat(0, BLOCK)
                for row in range(count + (padded and not floored)):
                    value = _add_product(shared, source[row], inputs, weights, bias + weights.shape[2])
                    store(target, row * stride + block, maximum(value, splat(0, BLOCK)))
                    best = maximum(value, best)
                if final:
                    store(out, pillar * out.shape[1] + block, best)
                else:
                    store(target, peak * stride + block, best)
