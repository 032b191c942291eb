import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from pillarkit import ops
from tests.ops import reference

BOX = np.array([[0, 0, 0, 4, 2, 2, 0]], np.float32)


def assert_matches(points, boxes, **options):
    expected = reference.membership(points, boxes, **options)
    assert_array_equal(ops.points_in_boxes(points, boxes, all_boxes=True, **options), expected, strict=True)
    first = np.column_stack([expected, np.ones(len(points), bool)]).argmax(axis=1).astype(np.int32)
    first[first == len(boxes)] = -1
    assert_array_equal(ops.points_in_boxes(points, boxes, **options), first, strict=True)
    return expected


@given(
    seed=st.integers(0, 2**32 - 1),
    points=st.sampled_from([0, 1, 17, 65, 1000, 5003]),
    boxes=st.sampled_from([0, 1, 2, 5, 70]),
    extent=st.sampled_from([1, 10, 50]),
    origin=st.sampled_from(["center", "bottom"]),
    margin=st.sampled_from([0, 0.7]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_matches_the_plain_test(seed, points, boxes, extent, origin, margin, dtype):
    rng = np.random.default_rng(seed)
    cloud = reference.random_points(rng, points, extent, dtype)
    assert_matches(cloud, reference.random_boxes(rng, boxes, extent, dtype), origin=origin, margin=margin)


def test_more_hits_than_one_batch_holds():
    rng = np.random.default_rng(0)
    assert assert_matches(reference.random_points(rng, 90_001, 3), reference.random_boxes(rng, 90, 3)).sum() > 600_000


@pytest.mark.parametrize("offset", [0, 70, 1e5])
def test_the_spatial_filter_loses_no_point_at_a_corner(offset):
    rng = np.random.default_rng(1)
    boxes = reference.random_boxes(rng, 200, 100)
    boxes[:, :2] += offset
    boxes[::2, 6] = 0
    corners = np.repeat(ops.box_corners(boxes).reshape(-1, 3), 8, axis=0)
    corners += np.spacing(corners) * rng.integers(-2, 3, corners.shape)
    assert assert_matches(corners, boxes).sum() > 200


def test_outliers_and_broken_rows_do_not_disturb_the_rest():
    rng = np.random.default_rng(2)
    points, boxes = reference.random_points(rng, 3000), reference.random_boxes(rng, 200)
    odd = [np.nan, np.inf, -np.inf, 1e30, -1e30, 0, -1]
    points[rng.choice(3000, 300), rng.choice(3, 300)] = rng.choice(odd, 300)
    boxes[rng.choice(200, 100), rng.choice(7, 100)] = rng.choice(odd, 100)
    boxes[:100:2, 0] = -(4.0 ** np.arange(50))
    assert assert_matches(points, boxes).any()
    assert not assert_matches(points, np.zeros((9, 7), np.float32)).any()


def test_faces_and_origins():
    points = [[0, 0, -0.5], [0, 0, 1.5], [0, 0, 1], [0, 0, -1], [0, 0, 0], [0, 0, 2], [2, 0, 0], [0, -1, 0]]
    assert ops.points_in_boxes(points, BOX).tolist() == [0, -1, 0, 0, 0, -1, -1, -1]
    assert ops.points_in_boxes(points, BOX, origin="bottom").tolist() == [-1, 0, 0, -1, 0, 0, -1, -1]
    assert ops.points_in_boxes(points, BOX, margin=1e-5).tolist() == [0, -1, 0, 0, 0, -1, 0, 0]


def test_map_coordinates_keep_their_precision():
    origin = np.array([5e6, -4e6, 0, 0, 0, 0, 0])
    points = np.array([[1.999, 0, 0], [2.001, 0, 0]]) + origin[:3]
    assert ops.points_in_boxes(points, BOX + origin).tolist() == [0, -1]


def test_any_array_layout():
    rng = np.random.default_rng(3)
    points, boxes = reference.random_points(rng, 500, 3), reference.random_boxes(rng, 5, 3)
    wide = np.column_stack([points, points[:, 0] * np.nan])
    structured = wide.view([(name, "f4") for name in "xyzi"])[:, 0]
    for variant in wide, wide[:, :3], np.asfortranarray(points), points.astype(">f4"), structured:
        assert_array_equal(ops.points_in_boxes(variant, boxes), ops.points_in_boxes(points, boxes))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": np.ones((4, 2))}, ValueError, r"points must have shape \(P, 3\).*got \(4, 2\)"),
        ({"boxes": np.ones(7)}, ValueError, r"boxes must have shape \(N, 7\)"),
        ({"points": np.ones((4, 3), complex)}, TypeError, "points must hold real numbers"),
        ({"origin": "top"}, ValueError, "origin must be one of 'center', 'bottom'"),
        ({"margin": -1}, ValueError, "margin must be finite and not negative"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        ops.points_in_boxes(**{"points": np.ones((4, 3)), "boxes": BOX} | change)
