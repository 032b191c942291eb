import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pillarkit import ops
from tests.ops import reference


def flat(x, y, dx, dy, yaw):
    return np.array([[x, y, 0, dx, dy, 1, yaw]], float)


@pytest.mark.parametrize("metric", ["iou", "iof", "intersection"])
@pytest.mark.parametrize("extent", [1, 30])
@pytest.mark.parametrize("iou", [ops.iou_bev, ops.iou_3d])
def test_matches_polygon_clipping(iou, extent, metric):
    rng = np.random.default_rng(extent)
    a, b = reference.random_boxes(rng, 13, extent, float), reference.random_boxes(rng, 301, extent, float)
    expected = reference.overlaps(a, b, iou is ops.iou_3d, metric)
    assert expected.any()
    assert_allclose(iou(a, b, metric=metric), expected, atol=1e-12)
    assert_array_equal(iou(a, b, metric=metric) == 0, expected == 0)
    assert_allclose(iou(a, b[:13], aligned=True, metric=metric), expected.diagonal(), atol=1e-12)


def test_boxes_on_a_lattice_with_shared_edges_and_corners():
    rng = np.random.default_rng(0)
    boxes = rng.integers(1, 5, (200, 7)).astype(float)
    turns = rng.integers(-4, 5, 200)
    boxes[:, 6] = turns * np.pi / 2
    half = np.where(turns[:, None] % 2, boxes[:, [4, 3]], boxes[:, [3, 4]]) / 2
    low, high = boxes[:, :2] - half, boxes[:, :2] + half
    expected = (np.minimum(high[:, None], high) - np.maximum(low[:, None], low)).clip(0).prod(-1)
    found = ops.iou_bev(boxes, boxes, metric="intersection")
    assert_allclose(found, expected, atol=1e-12)
    assert_array_equal(found == 0, expected == 0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "box", [(-49.3915, 17.5002, 6.41644, 2.78625, 3.13511), (0, 0, 2, 2, np.pi / 4), (70, 30, 4, 1e-7, 0.3)]
)
def test_a_box_with_itself(box, dtype):
    box = flat(*box).astype(dtype)
    assert 1 - 1e-12 <= ops.iou_bev(box, box).item() <= 1
    assert 1 - 1e-12 <= ops.iou_3d(box, box).item() <= 1
    assert ops.nms(np.repeat(box, 2, axis=0), [1, 1], 0.99).tolist() == [0]


@pytest.mark.parametrize("nudge", [1e-3, 1e-6, 1e-9])
def test_near_identical_boxes_far_from_the_origin(nudge):
    rng = np.random.default_rng(1)
    origin = np.array([4e6, -6e6, 100, 0, 0, 0, 0])
    a = reference.random_boxes(rng, 30, dtype=float) + origin
    b = a + rng.normal(0, nudge, a.shape)
    found = ops.iou_3d(a, b, aligned=True)
    assert_allclose(found, reference.overlaps(a - origin, b - origin, True).diagonal(), atol=1e-11)
    assert (found <= 1).all()


def test_slivers_and_zero_sizes():
    sliver = flat(0, 0, 4, 1e-7, 0.5)
    assert_allclose(ops.iou_bev(sliver, flat(0, 0, 4, 1e-7, 0.5 + np.pi / 2)), 1e-14 / (8e-7 - 1e-14), rtol=1e-6)
    assert_allclose(ops.iou_bev(sliver, flat(0, 0, 9, 9, 0), metric="iof"), 1, rtol=1e-6)
    empty = np.concatenate([flat(0, 0, 0, 0, 0), flat(0, 0, 2, 0, 1), flat(0, 0, 0, 2, 0)])
    assert not ops.iou_bev(empty, np.concatenate([empty, flat(0, 0, 2, 2, 0)])).any()


def test_any_finite_boxes_score_from_0_to_1():
    rng = np.random.default_rng(2)
    boxes = 10.0 ** rng.choice([-300, -40, -7, 0, 0.5, 7, 38], (400, 7)) * rng.choice([0, 1, 1, 3], (400, 7))
    for scores in ops.iou_bev(boxes, boxes), ops.iou_3d(boxes, boxes), ops.iou_3d(boxes, boxes, metric="iof"):
        assert ((scores >= 0) & (scores <= 1)).all()


def test_result_types_and_empty_inputs():
    boxes = reference.random_boxes(np.random.default_rng(0), 3)
    assert ops.iou_bev(boxes, boxes).dtype == np.float32
    assert ops.iou_bev(boxes, boxes.astype(">f8")).dtype == np.float64
    assert ops.iou_bev(boxes[:0], boxes).shape == (0, 3)
    assert ops.iou_3d(boxes, boxes[:0]).shape == (3, 0)
    assert ops.iou_3d(boxes[:0], boxes[:0], aligned=True).shape == (0,)


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (flat(0, 0, -1, 1, 0), {}, "b must be finite, with no negative side, but row 0"),
        (flat(np.nan, 0, 1, 1, 0), {}, "b must be finite"),
        (flat(0, 0, np.inf, 1, 0), {}, "b must be finite"),
        (np.ones((2, 5)), {}, r"b must have shape \(N, 7\), got \(2, 5\)"),
        (np.ones((2, 7)), {"aligned": True}, "equally many rows"),
        (np.ones((2, 7)), {"metric": "giou"}, "metric must be one of"),
    ],
)
def test_bad_input(b, options, message):
    with pytest.raises(ValueError, match=message):
        ops.iou_bev(flat(0, 0, 1, 1, 0), b, **options)
