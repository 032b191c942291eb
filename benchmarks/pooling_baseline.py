"""RoI-aware pooling as the plain point-by-point algorithm, compiled: the baseline that the operator's RFC improves on.

Every box tests every point, a dense table lists each cell's points, and pooling walks it one channel at a time.
"""

import math

import numba
import numpy as np


@numba.njit(cache=True)
def _fill_table(rois, points, table):
    _, cells_x, cells_y, cells_z, slots = table.shape
    half = np.float32(0.5)
    for box in range(len(rois)):
        x, y, z, dx, dy, dz, yaw = rois[box]
        for point in range(len(points)):
            up = points[point, 2] - z
            if abs(up) > dz * half:
                continue
            cos, sin = np.float32(math.cos(np.float64(yaw))), np.float32(math.sin(np.float64(yaw)))
            east, north = points[point, 0] - x, points[point, 1] - y
            along, across = east * cos + north * sin, north * cos - east * sin
            if abs(along) < dx * half and abs(across) < dy * half:
                i = min(int((along + dx * half) * (np.float32(cells_x) / dx)), cells_x - 1)
                j = min(int((across + dy * half) * (np.float32(cells_y) / dy)), cells_y - 1)
                k = min(int((up + dz * half) * (np.float32(cells_z) / dz)), cells_z - 1)
                cell = table[box, i, j, k]
                if cell[0] < slots - 1:
                    cell[0] += 1
                    cell[cell[0]] = point


@numba.njit(cache=True)
def _pool(table, features, average, pooled, argmax):
    for cell in range(len(table)):
        count = table[cell, 0]
        for channel in range(features.shape[1]):
            total, best, winner = np.float32(0), np.float32(-np.inf), -1
            for slot in range(1, count + 1):
                value = features[table[cell, slot], channel]
                if average:
                    total += value
                elif value > best:
                    best, winner = value, table[cell, slot]
            if not average:
                argmax[cell, channel] = winner
            if count:
                pooled[cell, channel] = total / np.float32(count) if average else best


@numba.njit(cache=True)
def _spread(table, argmax, grad, average, total):
    for cell in range(len(table)):
        for channel in range(grad.shape[1]):
            if average:
                for slot in range(1, table[cell, 0] + 1):
                    total[table[cell, slot], channel] += grad[cell, channel] / np.float32(table[cell, 0])
            elif argmax[cell, channel] >= 0:
                total[argmax[cell, channel], channel] += grad[cell, channel]


def pool(rois, points, features, out_size, slots, mode):
    """The pooled features, a function for their gradient, and the table."""
    table = np.zeros((len(rois), out_size, out_size, out_size, slots), np.int32)
    _fill_table(rois, points, table)
    cells = table.reshape(-1, slots)
    pooled = np.zeros((len(cells), features.shape[1]), np.float32)
    argmax = np.zeros(pooled.shape, np.int32)
    _pool(cells, features.astype(np.float32, copy=False), mode == "avg", pooled, argmax)

    def backward(grad):
        total = np.zeros(features.shape, np.float32)
        _spread(cells, argmax, grad.astype(np.float32, copy=False).reshape(argmax.shape), mode == "avg", total)
        return total.astype(features.dtype, copy=False)

    return pooled.astype(features.dtype, copy=False).reshape(*table.shape[:4], -1), backward, cells
