"""Reduce point features by voxel, with no cap on points or voxels."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pillarkit._cpu import dynamic_scatter as kernels
from pillarkit._cpu.groups import MAX, MEAN, SUM
from pillarkit.core.checks import as_array, check_choice
from pillarkit.ops._arguments import MAX_ROWS, as_features

Reduction = Literal["max", "mean", "sum"]
REDUCTIONS = {"max": MAX, "mean": MEAN, "sum": SUM}


class VoxelFeatures(NamedTuple):
    """What `dynamic_scatter` returns.

    Attributes:
        features: [V, C], in the type of the input.
        coords: [V, D], in the type of the input, sorted lexicographically.
        point_voxel: int32 [N]: each point's row in the other two, or -1.
    """

    features: np.ndarray
    coords: np.ndarray
    point_voxel: np.ndarray


def dynamic_scatter(features: ArrayLike, coords: ArrayLike, reduce: Reduction = "max") -> VoxelFeatures:
    """Reduce the features of the points that share coordinates.

    Args:
        features: [N, C], float32, float16 (computed in float32) or float64.
        coords: Integers [N, D], such as (z, y, x) or (batch, z, y, x). Rows that hold a negative are left out.
        reduce: "max" (which skips NaN), "mean" or "sum". Sums run in input order.

    >>> dynamic_scatter([[1.0], [2.0], [4.0], [8.0]], [[0, 5], [0, 3], [0, 5], [-1, -1]], "sum").features.tolist()
    [[2.0], [5.0]]
    """
    check_choice("reduce", reduce, REDUCTIONS)
    given = np.asarray(coords)
    checked = as_coords(given)
    features = as_features(features, len(checked))
    record, firsts, point_voxel = kernels.group(checked)
    return VoxelFeatures(kernels.forward(record, features, REDUCTIONS[reduce]), given.take(firsts, 0), point_voxel)


def dynamic_scatter_backward(
    grad: ArrayLike, features: ArrayLike, coords: ArrayLike, reduce: Reduction = "max"
) -> np.ndarray:
    """Compute the gradient [N, C] of `features` from the gradient `grad` [V, C] of the reduced features.

    For "max" it goes to the earliest point that attains the maximum.
    """
    check_choice("reduce", reduce, REDUCTIONS)
    coords = as_coords(coords)
    features = as_features(features, len(coords))
    record, firsts, _ = kernels.group(coords)
    grad = as_array("grad", grad, features.dtype, (len(firsts), features.shape[1]))
    return kernels.backward(record, features, REDUCTIONS[reduce], grad)


def as_coords(coords: ArrayLike) -> np.ndarray:
    array = np.asarray(coords)
    if array.ndim and len(array) > MAX_ROWS:
        raise ValueError(f"coords must have at most {MAX_ROWS:,} rows, got {len(array):,}")
    return as_array("coords", array, np.int32 if array.dtype == np.int32 else np.int64, ("N", "D"))
