"""Operators on NumPy arrays. Boxes are ``[x, y, z, dx, dy, dz, yaw]`` with z at the centre."""

from pillarkit.ops.box_layouts import box_corners, boxes_from_camera, boxes_to_camera, convert_boxes
from pillarkit.ops.iou import iou_3d, iou_bev
from pillarkit.ops.nms import nms

__all__ = [
    "box_corners",
    "boxes_from_camera",
    "boxes_to_camera",
    "convert_boxes",
    "iou_3d",
    "iou_bev",
    "nms",
]
