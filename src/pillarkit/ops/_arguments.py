"""Argument checks that several box operators share."""

import math
import numbers
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from pillarkit._checks import as_array, check_choice

Origin = Literal["center", "bottom"]
MAX_OUTPUT_BYTES = 2**38
MAX_ROWS = 2**29  # of points or boxes: kernels hold indices into a few copies of them as int32


def check_output_size(what: str, shape: tuple[int, ...], itemsize: int) -> None:
    size = math.prod(shape) * itemsize
    if size > MAX_OUTPUT_BYTES:
        raise ValueError(
            f"{what} must take at most {MAX_OUTPUT_BYTES >> 30} GiB, but shape {shape} needs {size >> 30:,} GiB"
        )


def check_faces(origin: Any, margin: Any) -> tuple[bool, float]:
    """Whether z is a box's bottom, and the margin."""
    check_choice("origin", origin, ("center", "bottom"))
    if not isinstance(margin, float | numbers.Real):
        raise TypeError(f"margin must be a number, got {margin!r}")
    if not 0 <= float(margin) < math.inf:
        raise ValueError(f"margin must be finite and not negative, got {margin}")
    return origin == "bottom", float(margin)


def check_points_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[1] < 3:
        raise ValueError(f"points must have shape (P, 3), or more columns after x, y, z, got {tuple(shape)}")


def as_geometry(name: str, boxes: ArrayLike, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Boxes and points in one type: float64 if either is, so that map coordinates keep their precision."""
    boxes, points = np.asarray(boxes), np.asarray(points)
    if points.dtype.names and {"x", "y", "z"} <= set(points.dtype.names):
        points = np.stack([points["x"], points["y"], points["z"]], axis=-1)
    check_points_shape(points.shape)
    if max(len(points), boxes.size // 7) > MAX_ROWS:
        raise ValueError(f"points and {name} must have at most {MAX_ROWS:,} rows, got {points.shape}, {boxes.shape}")
    dtype = np.float64 if np.float64 in (boxes.dtype.type, points.dtype.type) else np.float32
    return as_array(name, boxes, dtype, ("N", 7)), as_array("points", points, dtype, points.shape)
