import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pillarkit import ops
from tests.ops import reference

LIDAR_TO_CAMERA = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.2], [1, 0, 0, -0.3], [0, 0, 0, 1]])
SAME_BOX = {
    "center": [10, 2, -1, 4, 2, 1.5, 0.5, 77],
    "bottom": [10, 2, -1.75, 4, 2, 1.5, 0.5, 77],
    "legacy": [10, 2, -1.75, 2, 4, 1.5, -0.5 - np.pi / 2, 77],
}


@pytest.mark.parametrize(("source", "target"), list(itertools.product(SAME_BOX, repeat=2)))
def test_every_pair_of_layouts(source, target):
    boxes = np.array([[SAME_BOX[source]]], np.float32)
    converted = ops.convert_boxes(boxes, source, target)
    assert_allclose(converted, np.array([[SAME_BOX[target]]], np.float32), atol=1e-6, strict=True)
    assert not np.shares_memory(converted, boxes)


def test_camera_boxes_have_the_same_corners():
    boxes = reference.random_boxes(np.random.default_rng(0), 50, dtype=float)
    camera = ops.boxes_to_camera(boxes, LIDAR_TO_CAMERA)
    x, y, z, length, height, width, turn = camera.T
    top_front_left = (
        x + length / 2 * np.cos(turn) + width / 2 * np.sin(turn),
        y - height,
        z - length / 2 * np.sin(turn) + width / 2 * np.cos(turn),
    )
    moved = ops.box_corners(boxes)[:, 4] @ LIDAR_TO_CAMERA[:3, :3].T + LIDAR_TO_CAMERA[:3, 3]
    assert_allclose(moved.T, top_front_left, atol=1e-12)
    assert (abs(turn) <= np.pi).all()
    back = ops.boxes_from_camera(camera, LIDAR_TO_CAMERA)
    assert_allclose(ops.box_corners(back), ops.box_corners(boxes), atol=1e-12)


def test_empty_and_bad_input():
    assert ops.boxes_to_camera(np.empty((0, 7)), LIDAR_TO_CAMERA).shape == (0, 7)
    with pytest.raises(ValueError, match=r"boxes must have shape \(\.\.\., 7\), got \(2, 5\)"):
        ops.convert_boxes(np.ones((2, 5)), "center", "bottom")
    with pytest.raises(ValueError, match="target must be one of"):
        ops.convert_boxes(np.ones(7), "center", "camera")
    with pytest.raises(ValueError, match="last row of 0 0 0 1"):
        ops.boxes_from_camera(np.ones(7), LIDAR_TO_CAMERA.T)
