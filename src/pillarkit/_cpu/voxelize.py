"""Assigns points to voxels, which are numbered in order of first appearance."""

import threading
from typing import NamedTuple

import numpy as np

from pillarkit._cpu.jit import inline, kernel
from pillarkit._cpu.simd import fill_zeros, load, store
from pillarkit._cpu.target import LANES
from pillarkit._cpu.threads import run_range
from pillarkit.core.grid import MAX_SIDE, Dropped, Grid
from pillarkit.core.kernel_inputs import LARGEST_VALUE

MAX_DENSE_CELLS = 2**23  # larger grids are hashed, so that memory follows the points

# Rows of `keys`: each point's cell as z, y, x, then its slot in the table or why it has none.
_SLOT, _LARGEST_SLOT = 3, 2**31 - 1
_OUTSIDE, _INVALID = np.int32(-1), np.int32(-2)
_POINTS_PER_THREAD = 500 * LANES**2  # 8,000 on a small ARM core, 128,000 with AVX-512
_POINTS_AT_ONCE = 2**17  # their keys stay in the cache
_WIDEST = 6  # longer rows are first cut to four values
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class Bins(NamedTuple):
    """Voxel ``v`` holds the points ``last[v]``, ``previous[last[v]]`` and so on until -1, ``counts[v]`` in all."""

    coords: np.ndarray  # int32 [V, 3]: z, y, x
    counts: np.ndarray  # int32 [V]
    last: np.ndarray  # int32 [V]
    previous: np.ndarray  # int32 [N]
    point_voxel: np.ndarray  # int32 [N], or -1; set even if the voxel was full
    dropped: Dropped


class _Tables(threading.local):
    # Cell to voxel number, all -1 between calls: clearing what a scan touched is cheaper than making a new one.
    idle: np.ndarray | None = None


_tables = _Tables()


def bin_points(
    points: np.ndarray,
    grid: Grid,
    max_points: int,
    max_voxels: int,
    checked_columns: int = 3,
    threads: int | None = None,
) -> Bins:
    """Bin float32 ``[N, F]`` points. A bad value in the first `checked_columns` makes a point invalid."""
    count, cells = len(points), grid.cells
    capacity = min(count, max_voxels, cells)
    hash_bits = min((2 * capacity + 1).bit_length(), 31) if cells > MAX_DENSE_CELLS else 0
    slots = 1 << hash_bits if hash_bits else cells
    table, _tables.idle = _tables.idle, None
    if table is None or len(table) < slots:
        table = np.full(slots, -1, np.int32)

    coords = np.empty((capacity, 3), np.int32)
    per_voxel = np.empty((3, capacity + 1), np.int32)
    per_point = np.empty((2, count), np.int32)
    tally = 0, 0, 0, 0, 0
    for start in range(0, max(count, 1), _POINTS_AT_ONCE):
        part = points[start : start + _POINTS_AT_ONCE]
        keys = np.empty((4, len(part)), np.int32)
        spare = np.empty(keys.size if part.shape[1] > _WIDEST else 0, np.float32)
        arguments = (part.reshape(-1), part.shape[1], checked_columns, grid.bounds, spare, keys)
        run_range(_locate, len(part), *arguments, grain=_POINTS_PER_THREAD, threads=threads)
        tally = _assign(keys, start, hash_bits, table, max_points, coords, per_voxel, per_point, tally)
    voxels, *dropped = tally
    if len(table) <= MAX_DENSE_CELLS:
        _tables.idle = table
    return Bins(
        coords[:voxels], per_voxel[0, :voxels], per_voxel[1, :voxels], per_point[0], per_point[1], Dropped(*dropped)
    )


@inline
def _locate_rows(
    start: int,
    stop: int,
    values: np.ndarray,
    columns: int,
    checked: int,
    bounds: np.ndarray,
    keys: np.ndarray,
) -> None:
    low_x, low_y, low_z = bounds[0, 0], bounds[0, 1], bounds[0, 2]
    size_x, size_y, size_z = bounds[1, 0], bounds[1, 1], bounds[1, 2]
    side_x, side_y, side_z = bounds[2, 0], bounds[2, 1], bounds[2, 2]
    least = bounds[4, 0]
    for point in range(start, stop):
        row = point * columns
        x = (values[np.uintp(row)] - low_x) / size_x
        y = (values[np.uintp(row + 1)] - low_y) / size_y
        z = (values[np.uintp(row + 2)] - low_z) / size_z
        valid = True
        for column in range(columns):
            valid &= (abs(values[np.uintp(row + column)]) <= LARGEST_VALUE) | (column >= max(checked, 3))
        # Tested as floats, in a form that NaN fails: cast to an integer, NaN is 0 on ARM.
        inside = valid & (x >= least) & (x < side_x) & (y >= least) & (y < side_y) & (z >= least) & (z < side_z)
        keys[0, np.uintp(point)] = np.int32(z) if inside else (_OUTSIDE if valid else _INVALID)
        keys[1, np.uintp(point)], keys[2, np.uintp(point)] = np.int32(y), np.int32(x)


@kernel
def _locate(
    start: int,
    stop: int,
    values: np.ndarray,
    columns: int,
    checked: int,
    bounds: np.ndarray,
    spare: np.ndarray,
    keys: np.ndarray,
) -> None:
    if columns > _WIDEST:
        for point in range(start, stop):
            store(spare, point * 4, load(values, point * columns, 4))
            for column in range(4, checked):
                if not abs(values[point * columns + column]) <= LARGEST_VALUE:
                    spare[point * 4] = np.nan
        values, columns = spare, 4
    # With a constant row length, LLVM turns the loop into vector loads and shuffles.
    if columns == 3:
        _locate_rows(start, stop, values, 3, checked, bounds, keys)
    elif columns == 4:
        _locate_rows(start, stop, values, 4, checked, bounds, keys)
    elif columns == 5:
        _locate_rows(start, stop, values, 5, checked, bounds, keys)
    else:
        _locate_rows(start, stop, values, _WIDEST, checked, bounds, keys)
    width, height = np.int32(bounds[2, 0]), np.int32(bounds[2, 1])
    for point in range(np.uintp(start), np.uintp(stop)):
        z = keys[0, point]
        slot = np.int32(((z * height + keys[1, point]) * width + keys[2, point]) & _LARGEST_SLOT)
        # This is `z if z < 0 else slot`, which LLVM would make a branch that NEON cannot vectorise.
        keys[_SLOT, point] = min(z, np.int32(0)) | (slot & ~(z >> 31))


@inline
def _lies_in(keys: np.ndarray, point: int, cell: np.ndarray) -> bool:
    return keys[0, point] == cell[0] and keys[1, point] == cell[1] and keys[2, point] == cell[2]


@inline
def _assign_points(
    keys: np.ndarray,
    start: int,
    hash_bits: int,
    table: np.ndarray,
    max_points: int,
    coords: np.ndarray,
    per_voxel: np.ndarray,
    per_point: np.ndarray,
    tally: tuple[int, int, int, int, int],
) -> tuple[int, int, int, int, int]:
    # A voxel's mark is its first point until this call ends, and from then on its slot.
    counts, last, marks, slots = per_voxel[0], per_voxel[1], per_voxel[2], keys[_SLOT]
    previous, point_voxel = per_point[0, start:], per_point[1, start:]
    voxels, invalid, outside, over_voxels, over_points = tally
    for row in range(np.uintp(voxels), np.uintp(min(voxels + len(slots), len(counts)))):
        counts[row], last[row] = 0, -1
    for point in range(len(slots)):
        slot = np.intp(slots[point])
        if slot < 0:
            invalid += slot == _INVALID
            outside += slot == _OUTSIDE
            point_voxel[point] = -1
            continue
        if hash_bits:
            z, y, x = keys[0, point], keys[1, point], keys[2, point]
            slot = np.intp((np.uint64((z * MAX_SIDE + y) * MAX_SIDE + x) * _SPREAD) >> np.uint64(64 - hash_bits))
            while table[slot] >= 0 and not _lies_in(keys, point, coords[table[slot]]):
                slot = (slot + 1) & ((1 << hash_bits) - 1)
            slots[point] = slot
            if voxels < len(coords):
                coords[voxels, 0], coords[voxels, 1], coords[voxels, 2] = z, y, x
        # Whether a point opens a voxel cannot be predicted, so the next free row is written either way.
        voxel = min(np.uint32(table[np.uintp(slot)]), np.uint32(voxels))
        if voxel == len(coords):
            over_voxels += 1
            point_voxel[point] = -1
            continue
        marks[np.uintp(voxels)] = point
        voxels += voxel == voxels
        table[np.uintp(slot)] = point_voxel[point] = voxel
        if counts[voxel] < max_points:
            counts[voxel] += 1
            previous[point], last[voxel] = last[voxel], start + point
        else:
            over_points += 1
    for row in range(np.uintp(tally[0]), np.uintp(voxels)):
        opener = np.uint32(marks[row])
        slot, z, y, x = slots[opener], keys[0, opener], keys[1, opener], keys[2, opener]
        marks[row], coords[row, 0], coords[row, 1], coords[row, 2] = slot, z, y, x
    if len(slots) == len(previous):
        for row in range(voxels):
            table[np.uint32(marks[row])] = -1
    return voxels, invalid, outside, over_voxels, over_points


@kernel
def _assign(
    keys: np.ndarray,
    start: int,
    hash_bits: int,
    table: np.ndarray,
    max_points: int,
    coords: np.ndarray,
    per_voxel: np.ndarray,
    per_point: np.ndarray,
    tally: tuple[int, int, int, int, int],
) -> tuple[int, int, int, int, int]:
    """Assign the points from `start` on to voxels. `tally` is the voxel count, then the counts of `Dropped`."""
    if hash_bits:
        return _assign_points(keys, start, hash_bits, table, max_points, coords, per_voxel, per_point, tally)
    # A separate copy of the loop can use the registers that hashing would take.
    return _assign_points(keys, start, np.int64(0), table, max_points, coords, per_voxel, per_point, tally)


@kernel
def fill_voxels(
    start: int,
    stop: int,
    points: np.ndarray,
    counts: np.ndarray,
    last: np.ndarray,
    previous: np.ndarray,
    voxels: np.ndarray,
) -> None:
    slots, columns = voxels.shape[1:]
    flat = voxels.flat
    for voxel in range(start, stop):
        first_row = voxel * slots
        fill_zeros(voxels[voxel])
        point = np.uint32(last[voxel])
        for row in range(first_row + counts[voxel] - 1, first_row - 1, -1):
            if columns == 4:
                store(voxels, row * 4, load(points, np.intp(point) * 4, 4))
            elif columns > 4:
                for column in range(0, columns, 4):
                    at = min(column, columns - 4)
                    store(voxels, row * columns + at, load(points, np.intp(point) * columns + at, 4))
            else:
                for column in range(columns):
                    flat[np.uintp(row * columns + column)] = points[point, column]
            point = np.uint32(previous[point])
