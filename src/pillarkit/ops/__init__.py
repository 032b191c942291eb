"""Operators on NumPy arrays. Boxes are ``[x, y, z, dx, dy, dz, yaw]`` with z at the centre."""

from pillarkit.ops.box_layouts import box_corners, boxes_from_camera, boxes_to_camera, convert_boxes
from pillarkit.ops.decorate import decorate
from pillarkit.ops.iou import iou_3d, iou_bev
from pillarkit.ops.nms import nms
from pillarkit.ops.points_in_boxes import points_in_boxes
from pillarkit.ops.scatter import scatter
from pillarkit.ops.voxelize import Voxels, voxelize

__all__ = [
    "Voxels",
    "box_corners",
    "boxes_from_camera",
    "boxes_to_camera",
    "convert_boxes",
    "decorate",
    "iou_3d",
    "iou_bev",
    "nms",
    "points_in_boxes",
    "scatter",
    "voxelize",
]
