"""Turning points and boxes about the z axis."""

import math

import numpy as np


def turn_points(points: np.ndarray, angle: float, mirror: bool = False) -> np.ndarray:
    """A copy with y negated if `mirror`, then turned from +x towards +y. Further columns are kept."""
    cos, sin, side = math.cos(angle), math.sin(angle), -1 if mirror else 1
    turned = points.copy()
    x, y = points[:, 0], points[:, 1]
    turned[:, 0], turned[:, 1] = cos * x - side * sin * y, sin * x + side * cos * y
    return turned


def turn_boxes(boxes: np.ndarray, angle: float, mirror: bool = False) -> np.ndarray:
    turned = turn_points(boxes, angle, mirror)
    turned[:, 6] = angle + (-boxes[:, 6] if mirror else boxes[:, 6])
    return turned
