"""Computes the features of each point, which are the input of the pillar encoder."""

import numpy as np

from pillarkit._cpu.jit import inline, kernel
from pillarkit._cpu.simd import fill_zeros
from pillarkit.core.features import DISTANCE, FROM_CENTER, FROM_MEAN, HEIGHT_STEP, LEADING_NORM, NEAR_HEIGHT

Point = tuple[np.float32, np.float32, np.float32]


@inline
def cell_centre(coords: np.ndarray, voxel: int, bounds: np.ndarray) -> Point:
    return (
        np.float32(coords[voxel, 2]) * bounds[1, 0] + bounds[3, 0],
        np.float32(coords[voxel, 1]) * bounds[1, 1] + bounds[3, 1],
        np.float32(coords[voxel, 0]) * bounds[1, 2] + bounds[3, 2],
    )


@inline
def decorate_rows(points: np.ndarray, count: int, centre: Point, table: np.ndarray, out: np.ndarray) -> None:
    """Write the features of one pillar's first `count` points, as `table` lists them."""
    sum_x = sum_y = sum_z = np.float32(0)
    for row in range(count):
        sum_x, sum_y, sum_z = sum_x + points[row, 0], sum_y + points[row, 1], sum_z + points[row, 2]
    mean = (sum_x / np.float32(count), sum_y / np.float32(count), sum_z / np.float32(count))
    for channel in range(len(table)):
        kind, column = table[channel, 0], np.uintp(table[channel, 1])
        if kind in (DISTANCE, LEADING_NORM):
            for row in range(count):
                if kind == DISTANCE:
                    x, y, z = points[row, 0], points[row, 1], points[row, 2]
                else:
                    x, y, z = out[row, 0], out[row, 1], out[row, 2]
                out[row, channel] = np.sqrt(x * x + y * y + z * z)
        elif kind == NEAR_HEIGHT:
            for row in range(count):
                distance = abs(points[row, 2] / np.float32(HEIGHT_STEP) - np.float32(table[channel, 1]))
                out[row, channel] = 0 if distance >= 1 else np.float32(1) - distance
        else:
            offset = mean[column] if kind == FROM_MEAN else centre[column] if kind == FROM_CENTER else np.float32(0)
            for row in range(count):
                out[row, channel] = points[row, column] - offset


@kernel
def decorate_voxels(
    start: int,
    stop: int,
    voxels: np.ndarray,
    coords: np.ndarray,
    counts: np.ndarray,
    bounds: np.ndarray,
    table: np.ndarray,
    out: np.ndarray,
) -> None:
    for voxel in range(start, stop):
        rows = out[voxel]
        fill_zeros(rows)
        decorate_rows(voxels[voxel], counts[voxel], cell_centre(coords, voxel, bounds), table, rows)
