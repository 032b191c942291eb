"""Finding the ground under the sensor."""

import numpy as np

from pillarkit._cpu.jit import kernel

SIDE = 24  # cells
_CELL = 2.0  # metres
_DEEPEST, _HIGHEST, _BIN = -8.0, 8.0, 0.1
BINS = round((_HIGHEST - _DEEPEST) / _BIN)
_LEAST_CELLS = 12
_LEAST_SUPPORT = 0.11  # of the near points must lie on the plane; in a cloud with no floor 4 to 8% do
_ON_PLANE = 0.1
_FULL_VOTE = 36.0  # square metres
_LEVELLING = 3.0  # square metres; holds a slope at 0 if the cells say little about it


@kernel
def ground_height(points: np.ndarray, stride: int, lowest: np.ndarray, votes: np.ndarray) -> float:
    """The z at x = y = 0 of a plane through the lowest points around, or NaN if they form none.

    Every `stride`-th point is read. `lowest` is ``[SIDE * SIDE, 4]`` scratch, and `votes` is `BINS` zeros.
    """
    half = SIDE * _CELL / 2
    for cell in range(SIDE * SIDE):
        lowest[cell, 2] = _HIGHEST
    for point in range(0, len(points), stride):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        # The nearest returns are the vehicle itself, or zeros for no return.
        if abs(x) < half and abs(y) < half and _DEEPEST < z < _HIGHEST and x * x + y * y > 1:
            cell = min(int((y + half) / _CELL), SIDE - 1) * SIDE + min(int((x + half) / _CELL), SIDE - 1)
            if z < lowest[cell, 2]:
                lowest[cell, 0], lowest[cell, 1], lowest[cell, 2] = x, y, z

    cells = 0
    for cell in range(SIDE * SIDE):
        x, y, z = lowest[cell, 0], lowest[cell, 1], lowest[cell, 2]
        if z < _HIGHEST:
            weight = 1 / (1 + (x * x + y * y) / 50) ** 2  # the ground nearby says most about that under the sensor
            lowest[cells, 0], lowest[cells, 1], lowest[cells, 2], lowest[cells, 3] = x, y, z, weight
            votes[min(int((z - _DEEPEST) / _BIN), BINS - 1)] += weight
            cells += 1
    height = most = slope_x = slope_y = 0.0
    for level in range(1, BINS - 1):
        count = votes[level - 1] + votes[level] + votes[level + 1]
        if count > most:
            height, most = _DEEPEST + (level + 0.5) * _BIN, count

    for band in (0.4, 0.35, 0.3, 0.2, 0.15):
        total = sum_x = sum_y = sum_z = xx = xy = yy = xz = yz = 0.0
        inliers = 0
        for cell in range(cells):
            x, y, z, weight = lowest[cell, 0], lowest[cell, 1], lowest[cell, 2], lowest[cell, 3]
            if abs(z - height - slope_x * x - slope_y * y) < band:
                inliers += 1
                total, sum_x, sum_y, sum_z = total + weight, sum_x + weight * x, sum_y + weight * y, sum_z + weight * z
                xx, xy, yy = xx + weight * x * x, xy + weight * x * y, yy + weight * y * y
                xz, yz = xz + weight * x * z, yz + weight * y * z
        if inliers < _LEAST_CELLS:
            return np.nan
        xx, yy = xx - sum_x * sum_x / total + _LEVELLING, yy - sum_y * sum_y / total + _LEVELLING
        xy, xz, yz = xy - sum_x * sum_y / total, xz - sum_x * sum_z / total, yz - sum_y * sum_z / total
        slope_x, slope_y = (xz * yy - yz * xy) / (xx * yy - xy * xy), (yz * xx - xz * xy) / (xx * yy - xy * xy)
        height = (sum_z - slope_x * sum_x - slope_y * sum_y) / total

    near = on_plane = np.float32(0)
    plane = (np.float32(height), np.float32(slope_x), np.float32(slope_y))
    for point in range(0, len(points), stride):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        if abs(x) < half and abs(y) < half and _DEEPEST < z < _HIGHEST:
            share = min(x * x + y * y, np.float32(_FULL_VOTE))  # a wall beside the sensor takes most of its rays
            above = z - plane[0] - plane[1] * x - plane[2] * y
            near += share
            on_plane += share * (abs(above) < np.float32(_ON_PLANE))
    return height if on_plane >= _LEAST_SUPPORT * near else np.nan
