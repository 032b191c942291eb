"""Kernels that go over points: sampling a scan, sorting the sample into cells, and moving the whole scan."""

import numpy as np

from pillarkit._cpu.jit import inline, kernel

SIDE = 64  # cells along x and y, centred on the sensor
CELL = 1.5  # metres
ON_SURFACE = 0.1  # metres
ROOF_LIFT = 1000.0  # metres; takes a roof's points out of any model's range
_FARTHEST = 1e7  # metres; a coordinate past this is corrupt
_OWN_BODY = 1.0  # metres; nearer returns come from the sensor's mount


@inline
def scramble(number: int, count: int) -> int:
    """Map a counter to a fixed, random-looking index below `count`."""
    bits = (number + 1) * 0x9E3779B1 & 0xFFFFFFFF
    bits = (bits ^ bits >> 15) * 0x2C1B3C6D & 0xFFFFFFFF
    return (bits ^ bits >> 13) * count >> 32


@kernel
def take_sample(points: np.ndarray, sample: np.ndarray) -> int:
    """Copy x, y and z of evenly spread valid points to the columns of ``[3, M]`` `sample`, and return how many."""
    size, count = min(sample.shape[1], len(points)), 0
    step = len(points) / max(size, 1)
    for number in range(size):
        # A fixed step could meet the same few beams every time.
        point = min(int(number * step) + scramble(number, int(step)), len(points) - 1)
        sample[0, number], sample[1, number], sample[2, number] = points[point, 0], points[point, 1], points[point, 2]
    for number in range(size):
        x, y, z = sample[0, number], sample[1, number], sample[2, number]
        sample[0, count], sample[1, count], sample[2, count] = x, y, z
        count += 0 < abs(x) + abs(y) + abs(z) < _FARTHEST  # drivers write zeros or NaN for a missing return
    return count


@kernel
def move_sample(sample: np.ndarray, matrix: np.ndarray, moved: np.ndarray) -> None:
    """Apply a ``[3, 4]`` transform to the first columns of `sample`, as many as `moved` has."""
    for axis in range(3):
        a, b, c, shift = matrix[axis, 0], matrix[axis, 1], matrix[axis, 2], matrix[axis, 3]
        for point in range(moved.shape[1]):
            moved[axis, point] = a * sample[0, point] + b * sample[1, point] + c * sample[2, point] + shift


@kernel
def heights_above(xyz: np.ndarray, surface: np.ndarray, heights: np.ndarray) -> None:
    """Write the height above `surface` of each column of `xyz`."""
    for point in range(len(heights)):
        heights[point] = xyz[2, point]
    for row in range(len(surface)):
        a, b, c, low, high = surface[row, 0], surface[row, 1], surface[row, 2], surface[row, 3], surface[row, 4]
        for point in range(len(heights)):
            heights[point] -= min(max(a * xyz[0, point] + b * xyz[1, point] + c, low), high)


@kernel
def number_cells(sample: np.ndarray, numbers: np.ndarray, cells: np.ndarray) -> int:
    """Number the occupied cells from 1, write each point's number to `cells`, and return the count plus one.

    Number 0 stands for outside the grid. `numbers` is ``SIDE * SIDE`` zeros.
    """
    half, count = np.float32(SIDE * CELL / 2 - 0.01), 1
    for point in range(len(cells)):
        x, y = sample[0, point], sample[1, point]
        cells[point] = 0
        if abs(x) < half and abs(y) < half and x * x + y * y > _OWN_BODY**2:
            cell = int((y + half) * np.float32(1 / CELL)) * SIDE + int((x + half) * np.float32(1 / CELL))
            is_new = numbers[cell] == 0
            numbers[cell] += is_new * count
            count += is_new
            cells[point] = numbers[cell]
    return count


@kernel
def lowest_points(cells: np.ndarray, heights: np.ndarray, above: float, least: np.ndarray, chosen: np.ndarray) -> None:
    """Find in each cell the lowest point that is higher than `above`: its height in `least`, its index in `chosen`."""
    for cell in range(len(least)):
        least[cell], chosen[cell] = np.inf, 0
    for point in range(len(cells)):
        cell, height = cells[point], heights[point]
        is_lower = (height > above) & (height < least[cell])
        least[cell] = height if is_lower else least[cell]
        chosen[cell] = point if is_lower else chosen[cell]


@kernel
def count_layers(cells: np.ndarray, heights: np.ndarray, counts: np.ndarray) -> None:
    """Count each cell's points in the zeroed ``[6, cells]`` `counts`, by their height above a surface.

    The rows are: far below, just below, on the surface, just above, far above, and too near to it to tell.
    """
    for point in range(len(cells)):
        height = heights[point]
        layer = (height > -2) + (height > -0.3) + (height > 0.2) + (height > 1.8)
        is_unclear = (layer == 2) & (abs(height) > ON_SURFACE)
        counts[layer + 3 * is_unclear, cells[point]] += 1


@kernel
def sum_layers(counts: np.ndarray) -> tuple[int, int, int, int, int, int, int, int]:
    """Sum the result of `count_layers` over the grid, as the fields of `ground.Support`."""
    # The sums are floats, which are not vectorised. LLVM 22 aborts when it vectorises these as integers for ARM.
    on = bare = bare_cells = above = below = just_below = standing = covered = 0.0
    for cell in range(1, counts.shape[1]):
        under, level, over = counts[0, cell] + counts[1, cell], counts[2, cell], counts[3, cell]
        is_bare = (level > 0) & (over + counts[1, cell] == 0)
        on, bare, bare_cells = on + level, bare + is_bare * level, bare_cells + is_bare
        above, below, just_below = above + over + counts[4, cell], below + under, just_below + counts[1, cell]
        standing, covered = standing + (level > 0) * over, covered + (level > 0) * under
    return int(on), int(bare), int(bare_cells), int(above), int(below), int(just_below), int(standing), int(covered)


@kernel
def move_points(
    points: np.ndarray, matrix: np.ndarray, ground: np.ndarray, roof: np.ndarray, blocks: np.ndarray, moved: np.ndarray
) -> None:
    """Apply a ``[3, 4]`` transform, subtract the surface `ground` from z, and lift away what is above the plane `roof`.

    `moved` has the shape of `points`, and gets their other columns unchanged. `blocks` is ``[3, 3, B]`` scratch, which
    holds each axis as a row so that the arithmetic runs on vectors.
    """
    given, level, heights = blocks[0], blocks[1], blocks[2, 0]
    roof_x, roof_y, roof_z = roof[0], roof[1], roof[2]
    for start in range(0, len(points), len(heights)):
        rows, moved_rows = points[start : start + len(heights)], moved[start : start + len(heights)]
        for point in range(len(rows)):
            given[0, point], given[1, point], given[2, point] = rows[point, 0], rows[point, 1], rows[point, 2]
        move_sample(given, matrix, level)
        heights_above(level, ground, heights)
        for point in range(len(heights)):
            is_roof = level[2, point] > roof_x * level[0, point] + roof_y * level[1, point] + roof_z
            heights[point] += np.float32(ROOF_LIFT if is_roof else 0)
        for point in range(len(rows)):
            moved_rows[point, 0], moved_rows[point, 1] = level[0, point], level[1, point]
            moved_rows[point, 2] = heights[point]
        for column in range(3, points.shape[1]):
            for point in range(len(rows)):
                moved_rows[point, column] = rows[point, column]
