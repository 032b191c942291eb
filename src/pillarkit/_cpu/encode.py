"""The pillar encoder of one linear layer. It reads the binned points directly, so the padded tensor is never built."""

from typing import Any

import numpy as np

from pillarkit._cpu.decorate import cell_centre
from pillarkit._cpu.jit import inline, kernel, subroutine
from pillarkit._cpu.simd import fma, full_like, lane, load, load_part, maximum, prefetch, splat, store, zeros_in
from pillarkit._cpu.target import LANES
from pillarkit.core.features import HEIGHT_STEP
from pillarkit.core.kernel_inputs import BIAS, CENTRE, FLOOR, MEAN, PADDED_FLOOR, POINT

BLOCK = 4 * LANES  # the most channels at a time: four independent chains hide the latency of a multiply-add

# A row of `shared` holds a pillar's centre, the reciprocal of its point count, and the sum of its points' offsets.
SHARED, _RECIPROCAL, _TOTAL = 8, 3, 4
_CHUNK = 48  # pillars, whose rows stay in the first-level cache from pass to pass


@subroutine
def fetch_points(points: np.ndarray, last: np.ndarray, previous: np.ndarray, cursors: np.ndarray) -> None:
    """Bring the points of some pillars into the cache. Their lists are walked in turns, so that the misses overlap."""
    walking = len(last)
    for pillar in range(walking):
        cursors[pillar] = last[pillar]
    while walking:
        count, walking = walking, 0
        for number in range(count):
            point = np.uint32(cursors[number])
            prefetch(points, np.intp(point) * points.shape[1])
            prefetch(points, (np.intp(point) + 1) * points.shape[1] - 1)  # a row may lie across two lines
            cursors[np.uintp(walking)] = earlier = previous[point]
            walking += earlier >= 0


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
    cursors: np.ndarray,
    registers: tuple[int, ...],
    terms: np.ndarray,
    fourth: int,
    bands: tuple[np.ndarray, int] | None,
    shared: np.ndarray,
    out: np.ndarray,
) -> None:
    """Encode pillars with one layer whose input features are linear in the point.

    Only the point's own terms are computed inside the maximum. The terms that a pillar's points share are added
    once. `terms` is ``[blocks, rows, width]``, and `registers` has an item for each register of that width.
    There are always weights for a fourth field, which is read from the column `fourth`; they may be 0.
    `shared` is scratch memory of shape ``[pillars, SHARED]``.
    `cursors` is scratch memory for `fetch_points`, with a number for each pillar, or empty to do without it.

    The weighted sum of the height bands is piecewise linear in z. `bands` holds its value and its slope at each
    multiple of HEIGHT_STEP, as ``[blocks, steps, 2, width]`` with zeros at both ends, and the number of the first step.
    """
    zero = zeros_in(registers)
    for first in range(start, stop, _CHUNK):
        chunk = range(np.uintp(first), np.uintp(min(first + _CHUNK, stop)))
        if len(cursors):
            fetch_points(points, last[first : min(first + _CHUNK, stop)], previous, cursors[first:])
        for pillar in chunk:
            shared[pillar, 0], shared[pillar, 1], shared[pillar, 2] = cell_centre(coords, pillar, bounds)
            shared[pillar, _RECIPROCAL] = np.float32(1) / np.float32(counts[pillar])
        for block in range(len(terms)):
            # Two passes, each with its weights in registers. A constant 4 lets LLVM drop the loop over fields.
            lists, fields = (points, last, previous, fourth), terms.shape[1] - POINT
            if fields == 4:
                _maximum_over_points(zero, chunk, lists, 4, terms[block], bands, shared, out, block)
            else:
                _maximum_over_points(zero, chunk, lists, fields, terms[block], bands, shared, out, block)
            _add_shared(zero, chunk, counts, max_points, terms[block], shared, out, block * terms.shape[2])


@inline
def _row(zero: Any, terms: np.ndarray, row: int) -> Any:
    return load_part(zero, terms, row * terms.shape[1], None)


@inline
def _add_bands(value: Any, z: np.float32, bands: tuple[np.ndarray, int], block: int) -> Any:
    table, first_step = bands
    position = z / np.float32(HEIGHT_STEP) - np.float32(first_step)
    position = min(max(position, np.float32(0)), np.float32(table.shape[1] - 1))  # binned points are finite
    step = np.int32(position)
    row = (block * table.shape[1] + step) * 2 * table.shape[3]
    slope = load_part(value, table, row + table.shape[3], None)
    return fma(position - np.float32(step), slope, value + load_part(value, table, row, None))


@inline
def _maximum_over_points(
    zero: Any,
    chunk: range,
    lists: tuple,
    fields: int,
    terms: np.ndarray,
    bands: Any,
    shared: np.ndarray,
    out: np.ndarray,
    block: int,
) -> None:
    points, last, previous, fourth = lists
    by_x, by_y, by_z, by_fourth = (
        _row(zero, terms, POINT),
        _row(zero, terms, POINT + 1),
        _row(zero, terms, POINT + 2),
        _row(zero, terms, POINT + 3),
    )
    for pillar in chunk:
        own = np.intp(pillar) * SHARED
        centre, total, best, point = load(shared, own, 3), splat(0, 3), full_like(zero, -np.inf), last[pillar]
        while point >= 0:
            row = np.uint32(point)
            # Relative to the centre, the terms are small and do not cancel.
            offset = load(points, np.intp(row) * points.shape[1], 3) - centre
            total = total + offset
            value = fma(lane(offset, 0), by_x, by_fourth * points[row, np.uintp(fourth)])
            value = fma(lane(offset, 2), by_z, fma(lane(offset, 1), by_y, value))
            for field in range(4, fields):
                value = fma(points[row, field], _row(zero, terms, POINT + field), value)
            if bands is not None:
                value = _add_bands(value, points[row, 2], bands, block)
            best, point = maximum(value, best), previous[row]
        store(shared, own + _TOTAL, total)
        store(out, np.intp(pillar) * out.shape[1] + block * terms.shape[1], best)


@inline
def _add_shared(
    zero: Any,
    chunk: range,
    counts: np.ndarray,
    max_points: int,
    terms: np.ndarray,
    shared: np.ndarray,
    out: np.ndarray,
    channel: int,
) -> None:
    by_centre = _row(zero, terms, CENTRE), _row(zero, terms, CENTRE + 1)
    by_mean = _row(zero, terms, MEAN), _row(zero, terms, MEAN + 1), _row(zero, terms, MEAN + 2)
    for pillar in chunk:
        own, place = np.intp(pillar) * SHARED, np.intp(pillar) * out.shape[1] + channel
        centre = load(shared, own, 4)
        mean = load(shared, own + _TOTAL, 3) * splat(lane(centre, _RECIPROCAL), 3)
        value = load_part(zero, out, place, None) + _row(zero, terms, BIAS)
        value = fma(lane(centre, 1), by_centre[1], fma(lane(centre, 0), by_centre[0], value))
        value = fma(lane(mean, 2), by_mean[2], fma(lane(mean, 1), by_mean[1], fma(lane(mean, 0), by_mean[0], value)))
        store(out, place, maximum(value, _row(zero, terms, PADDED_FLOOR if counts[pillar] < max_points else FLOOR)))
