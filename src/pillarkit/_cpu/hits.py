"""Finds which points lie in which cell of which box. Pooling and points-in-boxes are built on this.

A coarse map of the boxes first drops most points. The boxes are then split recursively by position, and each half keeps
only the points within its bounds. So a box is tested against nearby points only. Compaction keeps the points in input
order throughout.

The result is a stream of int32 records, one for each box, in no particular order:
``box, length, groups, cell * groups, count * groups, point * sum(counts)``. A group is an occupied cell.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pillarkit._cpu.blocks import allocate
from pillarkit._cpu.jit import inline, kernel, subroutine
from pillarkit._cpu.simd import count_true, fill_zeros, full_like, load, store, store_compacted, truncate, where
from pillarkit._cpu.target import LANES
from pillarkit.core.kernel_inputs import Cells

BOX, LENGTH, GROUPS, HEADER = range(4)
_BATCH = 1 << 17  # values of records in one batch, few enough to stay in the CPU cache
_LEAF_BOXES, _LEAF_POINTS = 3, 4 * LANES  # with fewer, filtering costs more than it saves
_DEPTH = 64
_SAMPLE = 64  # points
_MAP_SIDE = 66  # cells of the map of where boxes are, with a border of empty ones


@inline
def _pad(xyz: np.ndarray, end: int) -> None:
    """Fill the last vector of a run of points with NaN, which is inside no box."""
    store(xyz, end, full_like(load(xyz, 0, LANES), np.nan))


@inline
def _after(end: int) -> int:
    """Return the first aligned position after a run of points and its padding."""
    return (end + 2 * LANES - 1) & -LANES


@subroutine
def _prepare_boxes(boxes: np.ndarray, first: int, margin: float, epsilon: float, shapes: np.ndarray) -> None:
    """Compute each box's centre, cosine and sine, and bounds that allow for rounding in the inside test."""
    for i in range(len(shapes)):
        box = boxes[first + i]
        x, y, length, width = np.float64(box[0]), np.float64(box[1]), np.float64(box[3]), np.float64(box[4])
        cos, sin = math.cos(np.float64(box[6])), math.sin(np.float64(box[6]))
        slack = 2 * margin + (length + width + margin) * 8 * epsilon
        reach_x = (length * abs(cos) + width * abs(sin)) / 2 + slack + abs(x) * 2 * epsilon
        reach_y = (length * abs(sin) + width * abs(cos)) / 2 + slack + abs(y) * 2 * epsilon
        if not ((length > 0) & (width > 0) & (box[5] > 0) & (abs(x + y + box[2] + box[5] + reach_x) < np.inf)):
            shapes[i, 0], shapes[i, 1], shapes[i, 2], shapes[i, 6] = 0, 0, np.inf, np.nan  # holds nothing
            continue
        shapes[i, 0], shapes[i, 1], shapes[i, 2], shapes[i, 3] = x, y, x - reach_x, y - reach_y
        shapes[i, 4], shapes[i, 5], shapes[i, 6], shapes[i, 7] = x + reach_x, y + reach_y, cos, sin


@subroutine
def _filter(xyz: np.ndarray, ids: np.ndarray, begin: int, end: int, bounds: Any) -> int:
    """Copy the points of a run that lie within `bounds` to just after it. Returns where the copy ends."""
    row, top = xyz.shape[1], _after(end)
    for i in range(begin, end, LANES):
        x, y = load(xyz, i, LANES), load(xyz, row + i, LANES)
        near = (x >= bounds[0]) & (y >= bounds[1]) & (x <= bounds[2]) & (y <= bounds[3])
        if count_true(near):
            store_compacted(xyz, top, x, near)
            store_compacted(xyz, row + top, y, near)
            store_compacted(xyz, 2 * row + top, load(xyz, 2 * row + i, LANES), near)
            store_compacted(ids, top, load(ids, i, LANES), near)
            top += count_true(near)
    _pad(xyz, top)
    return top


@inline
def _cell_along(position: Any, cells: int) -> Any:
    position = where(position > 0, position, 0)
    return truncate(where(position < cells - 1, position, cells - 1))


@subroutine
def _find_inside(
    xyz: np.ndarray, ids: np.ndarray, begin: int, end: int, box: np.ndarray, turn: Any, rules: Any, found: np.ndarray
) -> int:
    """List the points of a run that are inside `box`, and in a second row their cells. Returns how many."""
    cells_x, cells_y, cells_z, _, from_bottom, margin = rules
    row, count, zero = xyz.shape[1], 0, full_like(load(xyz, 0, LANES), 0.0)
    half_x, half_y = (zero + box[3]) * 0.5, (zero + box[4]) * 0.5
    floor = zero + (0.0 if from_bottom else -0.5 * box[5])
    ceiling = floor + box[5]
    scale_x, scale_y, scale_z = (zero + cells_x) / box[3], (zero + cells_y) / box[4], (zero + cells_z) / box[5]
    for i in range(begin, end, LANES):
        x, y, up = (
            load(xyz, i, LANES) - box[0],
            load(xyz, row + i, LANES) - box[1],
            load(xyz, 2 * row + i, LANES) - box[2],
        )
        along, across = x * turn[0] + y * turn[1], y * turn[0] - x * turn[1]
        inside = (abs(along) < half_x + margin) & (abs(across) < half_y + margin) & (up >= floor) & (up <= ceiling)
        if count_true(inside) == 0:
            continue
        cell = _cell_along((along + half_x) * scale_x, cells_x) * cells_y
        cell = (cell + _cell_along((across + half_y) * scale_y, cells_y)) * cells_z
        cell = cell + _cell_along((up - floor) * scale_z, cells_z)
        store_compacted(found, count, load(ids, i, LANES), inside)
        store_compacted(found, found.shape[1] + count, cell, inside)
        count += count_true(inside)
    return count


@subroutine
def _group(found: np.ndarray, count: int, max_points: int, tally: np.ndarray, record: np.ndarray) -> None:
    """Counting sort of the found points by cell, visiting occupied cells only. `tally` is zero before and after."""
    groups = np.uint64(0)
    cells = record[HEADER:]
    if len(tally) == 1:
        groups, count = np.uint64(count > 0), min(count, max_points)
        cells[0], cells[1] = 0, count
        points = cells[2:]
        for i in range(count):
            points[i] = found[0, i]
        record[GROUPS], record[LENGTH] = groups, HEADER + 2 * groups + count
        return
    for i in range(count):
        cell = np.uint32(found[1, i])
        rank = tally[cell]
        found[2, i], tally[cell], cells[groups] = rank, rank + 1, cell
        groups += np.uint64(rank == 0)
    counts, kept = cells[groups:], 0
    for group in range(np.int64(groups)):
        cell = np.uint32(cells[group])
        counts[group] = size = min(tally[cell], max_points)
        tally[cell] = kept
        kept += size
    points = counts[groups:]
    for i in range(count):
        rank = found[2, i]
        points[np.uint64(tally[np.uint32(found[1, i])] + rank if rank < max_points else kept)] = found[0, i]
    for group in range(np.int64(groups)):
        tally[np.uint32(cells[group])] = 0
    record[GROUPS], record[LENGTH] = groups, HEADER + 2 * np.int64(groups) + kept


@subroutine
def _enclose(shapes: np.ndarray, order: np.ndarray) -> Any:
    """Return the bounds of some boxes, the axis and position at which to split them, and whether a split helps."""
    low_x = low_y = left = near = smallest = np.inf
    high_x = high_y = right = far = -np.inf
    for i in range(len(order)):
        shape = shapes[order[i]]
        if shape[2] == np.inf:
            continue
        low_x, low_y = min(low_x, shape[0]), min(low_y, shape[1])
        high_x, high_y = max(high_x, shape[0]), max(high_y, shape[1])
        left, near, right, far = min(left, shape[2]), min(near, shape[3]), max(right, shape[4]), max(far, shape[5])
        smallest = min(smallest, shape[4] - shape[2], shape[5] - shape[3])
    if high_x - low_x > high_y - low_y:
        return (left, near, right, far), 0, (low_x + high_x) / 2, high_x - low_x > smallest
    return (left, near, right, far), 1, (low_y + high_y) / 2, high_y - low_y > smallest


@inline
def _map_cell(position: float, low: float, scale: float, side: int) -> int:
    cell = (position - low) * scale + 1
    cell = cell if cell > 0 else 0.0
    return int(cell if cell < side - 1 else side - 1.0)


@inline
def _is_covered(points: np.ndarray, point: int, mapping: Any, covered: np.ndarray) -> int:
    left, near, scale_x, scale_y, side = mapping
    x, y = _map_cell(points[point, 0], left, scale_x, side), _map_cell(points[point, 1], near, scale_y, side)
    return covered[np.uintp(y * side + x)]


@subroutine
def _take_near(
    points: np.ndarray, shapes: np.ndarray, bounds: Any, covered: np.ndarray, xyz: np.ndarray, ids: np.ndarray
) -> int:
    """Copy the points, without those that a coarse map shows to be far from every box. Returns how many."""
    side = min(4 + int(np.sqrt(8 * len(points) / len(shapes))), _MAP_SIDE)  # so that marking costs less than copying
    left, near, scale_x, scale_y = bounds[0], bounds[1], 0.0, 0.0
    if 0 < bounds[2] - left < np.inf and 0 < bounds[3] - near < np.inf:
        scale_x, scale_y = (side - 2.5) / (bounds[2] - left), (side - 2.5) / (bounds[3] - near)
    else:
        left = near = 0.0
    fill_zeros(covered[: side * side])
    for box in range(len(shapes)):
        shape = shapes[box]
        if shape[2] < np.inf:
            low, high = _map_cell(shape[2], left, scale_x, side), _map_cell(shape[4], left, scale_x, side)
            for y in range(_map_cell(shape[3], near, scale_y, side), _map_cell(shape[5], near, scale_y, side) + 1):
                for cell in range(y * side + low, y * side + high + 1):
                    covered[np.uintp(cell)] = 1
    mapping, kept = (left, near, scale_x, scale_y, side), 0
    for i in range(0, len(points), len(points) // _SAMPLE + 1):
        kept += _is_covered(points, i, mapping, covered)
    if 3 * kept > _SAMPLE:  # too few would be dropped to pay for the test
        for i in range(len(points)):
            xyz[0, i], xyz[1, i], xyz[2, i], ids[i] = points[i, 0], points[i, 1], points[i, 2], i
        return len(points)
    count = np.uintp(0)
    for i in range(len(points)):
        xyz[0, count], xyz[1, count], xyz[2, count], ids[count] = points[i, 0], points[i, 1], points[i, 2], i
        count += np.uintp(_is_covered(points, i, mapping, covered))
    return int(np.intp(count))


@kernel
def _search(
    boxes: np.ndarray,
    first: int,
    done: int,
    points: np.ndarray,
    rules: Any,
    shapes: np.ndarray,
    xyz: np.ndarray,
    found: np.ndarray,
    work: np.ndarray,
    records: np.ndarray,
) -> tuple[int, int]:
    """Write records until `records` is full. Return the number of boxes done so far and of values written."""
    total, row = len(shapes), xyz.shape[1]
    ids, order, work = work[:row], work[row : row + total], work[row + total :]
    stack, size, work = work[: 3 * _DEPTH], work[3 * _DEPTH :], work[3 * _DEPTH + 1 :]
    covered, tally = work[: _MAP_SIDE**2], work[_MAP_SIDE**2 :]
    if done == 0:
        _prepare_boxes(boxes, first, rules[5], 2.0**-23 if xyz.itemsize == 4 else 2.0**-52, shapes)
        for i in range(total):
            order[i] = i
        fill_zeros(tally)
        size[0] = _take_near(points, shapes, _enclose(shapes, order)[0], covered, xyz, ids)
        _pad(xyz, size[0])
    stack[0], stack[1], stack[2] = total, 0, size[0]
    depth, used = 3, 0
    while depth:
        depth -= 3
        stop, begin, end = np.int64(stack[depth]), np.int64(stack[depth + 1]), np.int64(stack[depth + 2])
        if stop - done > 1 and end - begin > _LEAF_POINTS:
            bounds, axis, middle, scattered = _enclose(shapes, order[done:stop])
            top = _filter(xyz, ids, begin, end, bounds)
            if 4 * (top - end) <= 3 * (end - begin):  # so all nested runs fit in four times the first
                begin, end = _after(end), top
            if stop - done > _LEAF_BOXES and depth + 6 <= len(stack) and scattered:
                split = done
                for i in range(done, stop):
                    index = order[i]
                    order[i], order[split] = order[split], index
                    split += shapes[index, axis] < middle
                if done < split < stop:
                    stack[depth], stack[depth + 1], stack[depth + 2] = stop, begin, end
                    stack[depth + 3], stack[depth + 4], stack[depth + 5] = split, begin, end
                    depth += 6
                    continue
        while done < stop:
            index = order[done]
            count = _find_inside(
                xyz, ids, begin, end, boxes[first + index], (shapes[index, 6], shapes[index, 7]), rules, found
            )
            if used + HEADER + 2 * min(count, len(tally)) + count + 2 > len(records):
                return done, used
            records[used + BOX] = first + index
            _group(found, count, rules[3], tally, records[used:])
            used += records[used + LENGTH]
            done += 1
    return done, used


def search(boxes: np.ndarray, start: int, stop: int, points: np.ndarray, cells: Cells) -> Iterator[np.ndarray]:
    """Yield the records of ``boxes[start:stop]`` in batches. Each batch overwrites the last."""
    total, size, cell_count = stop - start, len(points), math.prod(cells.shape)
    row = (4 * size + 8 * LANES) & -LANES
    shapes, xyz = np.empty((total, 8)), allocate((3, row), points.dtype)[0]
    found = np.empty((3, size + LANES), np.int32)
    work = allocate((row + total + 3 * _DEPTH + 1 + _MAP_SIDE**2 + cell_count,), np.int32)[0]
    longest = HEADER + 2 * min(size, cell_count) + size + 2
    records = np.empty(min(total * longest, longest + _BATCH), np.int32)
    rules = (*cells.shape, cells.max_points, cells.from_bottom, cells.margin)
    done = 0
    while done < total:
        done, used = _search(boxes, start, done, points, rules, shapes, xyz, found, work, records)
        yield records[:used]
