"""RoI point pooling, as in PointRCNN."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pillarkit._cpu.roipoint_pool3d import sample
from pillarkit.core.checks import as_array, check_int, check_output_size
from pillarkit.core.cloud import Points
from pillarkit.core.kernel_inputs import Cells
from pillarkit.ops._arguments import Origin, as_features, as_geometry, check_faces


class RoiPoints(NamedTuple):
    """What `roipoint_pool3d` returns.

    Attributes:
        pooled: [R, S, 3 + C]: x, y, z as given, then the features. Zeros for an empty box.
        empty: bool [R], whether each box holds no point.
        indices: int32 [R, S]: the point in each row, or -1.
    """

    pooled: np.ndarray
    empty: np.ndarray
    indices: np.ndarray


def roipoint_pool3d(
    rois: ArrayLike,
    points: Points,
    features: ArrayLike,
    num_points: int = 512,
    *,
    origin: Origin = "center",
    margin: float = 0.0,
) -> RoiPoints:
    """Gather the first `num_points` points in each box, repeating them in turn if there are fewer.

    `rois` [R, 7], `points` [P, 3], `origin` and `margin` are as in `points_in_boxes`, and `features` is [P, C].
    The rows hold coordinates, so they are float32, or float64 if any input is.

    >>> roipoint_pool3d([[0, 0, 0, 4, 2, 2, 0]], [[1, 0, 0], [9, 0, 0], [0, 0, 1]], [[5.0]] * 3, 3).indices.tolist()
    [[0, 2, 0]]
    """
    rois, points = as_geometry("rois", rois, points)
    features = as_features(features, len(points))
    features = as_array("features", features, np.result_type(points, features), features.shape)
    cells = Cells((1, 1, 1), check_int("num_points", num_points, 1), *check_faces(origin, margin))
    check_output_size("the pooled points", (len(rois), cells.max_points, 3 + features.shape[1]), features.itemsize)
    pooled, indices = sample(rois, points, features, cells)
    return RoiPoints(pooled, indices[:, 0] < 0, indices)
