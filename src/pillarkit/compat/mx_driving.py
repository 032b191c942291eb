"""Drop-ins for Ascend DrivingSDK's ``mx_driving``."""

from torch import Tensor

import pillarkit.torch as pkt
from pillarkit.compat._adapters import SIDE_MARGIN, batched_points_in_boxes, batched_roipoint_pool, mode_name
from pillarkit.ops.roiaware_pool3d import OutSize

__all__ = ["points_in_box", "points_in_boxes_all", "roiaware_pool3d", "roipoint_pool3d"]


def roiaware_pool3d(
    rois: Tensor, pts: Tensor, pts_feature: Tensor, out_size: OutSize, max_pts_per_voxel: int, mode: int
) -> Tensor:
    """Pooled features [R, x, y, z, C]. z is the bottom of a box; `mode` is 0 for max and 1 for avg."""
    return pkt.roiaware_pool3d(rois, pts, pts_feature, out_size, max_pts_per_voxel, mode_name(mode), "bottom")


def roipoint_pool3d(
    num_sampled_points: int, points: Tensor, point_features: Tensor, boxes3d: Tensor
) -> tuple[Tensor, Tensor]:
    """Points and features [B, T, S, 3 + C], and int32 empty flags [B, T]. z is the bottom of a box."""
    return batched_roipoint_pool(points, point_features, boxes3d, num_sampled_points, origin="bottom")


def points_in_box(boxes: Tensor, pts: Tensor) -> Tensor:
    """int32 [B, P]: each point's first box, or -1. z is the centre of a box, and its faces count as inside."""
    return batched_points_in_boxes(pts, boxes, margin=SIDE_MARGIN)


def points_in_boxes_all(boxes: Tensor, pts: Tensor) -> Tensor:
    """int32 [B, P, T]: 1 where a box holds a point. z is the bottom of a box."""
    return batched_points_in_boxes(pts, boxes, all_boxes=True, origin="bottom")
