import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pillarkit import ops
from tests.ops import reference


@pytest.mark.parametrize("origin", ["center", "bottom"])
@pytest.mark.parametrize(("channels", "dtype"), [(0, np.float32), (37, np.float32), (2, np.float16), (2, np.float64)])
def test_takes_the_first_points_in_turn(channels, dtype, origin):
    rois, points, features = reference.pooling_inputs(0, 40, 600, channels, dtype, extent=8)
    inside = reference.membership(points, rois, origin)
    assert inside.sum(0).min() == 0
    assert inside.sum(0).max() > 16
    indices = np.array([np.resize(np.flatnonzero(box), 16) if box.any() else [-1] * 16 for box in inside.T])
    rows = np.pad(np.hstack([points, features]), ((0, 1), (0, 0)))
    found = ops.roipoint_pool3d(rois, points, features, 16, origin=origin)
    assert_array_equal(found.indices, indices)
    assert_array_equal(found.pooled, rows[indices], strict=True)
    assert_array_equal(found.empty, ~inside.any(axis=0), strict=True)


def test_empty_and_bad_input():
    assert ops.roipoint_pool3d(*reference.pooling_inputs(0, boxes=0)).pooled.shape == (0, 512, 8)
    assert ops.roipoint_pool3d(*reference.pooling_inputs(0, points=0)).empty.all()
    with pytest.raises(ValueError, match="num_points must be from 1"):
        ops.roipoint_pool3d(*reference.pooling_inputs(0), 0)
