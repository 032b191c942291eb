import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pillarkit import ops
from tests.ops import reference


@given(
    seed=st.integers(0, 2**32 - 1),
    threshold=st.sampled_from([0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.95, 1]),
    extent=st.sampled_from([0.3, 5, 60]),
    size_spread=st.sampled_from([0, 0.5, 3]),
    classes=st.sampled_from([None, 3]),
    origin=st.sampled_from([0, -5e6]),
)
def test_matches_the_greedy_loop(seed, threshold, extent, size_spread, classes, origin):
    rng = np.random.default_rng(seed)
    boxes = reference.random_boxes(rng, 100, extent, float)
    boxes[:, 3:5] *= np.exp(rng.normal(0, size_spread, (100, 2)))
    boxes = np.repeat(boxes, 4, axis=0)
    boxes[:, [0, 1, 3, 4]] += rng.uniform(0, 0.3, (400, 4)) ** 2 * boxes[:, [3, 4, 3, 4]]
    boxes[:, :2] += origin
    scores = rng.random(400).round(seed % 2 * 8 + 1)
    labels = classes and rng.integers(-1, classes, 400)
    expected = reference.greedy(ops.iou_bev(boxes, boxes), scores, threshold, labels)
    assert ops.nms(boxes, scores, threshold, labels=labels).tolist() == expected
    assert ops.nms(boxes, scores, threshold, labels=labels, max_boxes=7).tolist() == expected[:7]


@given(
    seed=st.integers(0, 2**32 - 1),
    threshold=st.sampled_from([0, 1e-4, 0.05, 0.5, 0.9]),
    slenderness=st.sampled_from([1, 30, 3000]),
    turns=st.sampled_from([0, 0.02, 3, 1e9]),
    scale=st.sampled_from([1e-20, 1, 1e20]),
    count=st.integers(300, 700),
)
def test_slivers_at_any_heading_and_scale(seed, threshold, slenderness, turns, scale, count):
    rng = np.random.default_rng(seed)
    boxes = np.ones((count, 7))
    boxes[:, :2], boxes[:, 6] = rng.normal(0, 10, (count, 2)), rng.choice([0, 0.7]) + rng.normal(0, turns, count)
    boxes[:, 3:5] = (5, 5 / slenderness)
    near = boxes[rng.integers(0, count, count // 2)]
    near[:, [0, 1, 3, 6]] += rng.normal(0, 0.3 / slenderness, (len(near), 4))
    near[::2] = near[::2, [0, 1, 2, 4, 3, 5, 6]] + [0, 0, 0, 0, 0, 0, np.pi / 2]
    boxes[: len(near)], scores = near, rng.random(count)
    boxes[:, :6] *= scale
    expected = reference.greedy(ops.iou_bev(boxes, boxes), scores, threshold, None)
    assert ops.nms(boxes, scores, threshold).tolist() == expected


def test_a_cap_looks_past_any_number_of_suppressed_boxes():
    boxes = np.ones((5000, 7))
    boxes[-2:, 0] = 10, 20
    assert ops.nms(boxes, -np.arange(5000), 0.5, max_boxes=2).tolist() == [0, 4998]


@pytest.mark.parametrize(("shift", "threshold"), [(1, 0.6), (2, 1 / 3), (4, 0), (3, 1 / 7)])
def test_an_iou_equal_to_the_threshold_does_not_suppress(shift, threshold):
    boxes = [[0, 0, 0, 4, 2, 1, 0], [shift, 0, 0, 4, 2, 1, 0]]
    assert ops.nms(boxes, [1, 1], threshold).tolist() == [0, 1]
    boxes[1][0] -= 1e-9
    assert ops.nms(boxes, [1, 1], threshold).tolist() == [0]


def test_empty_input_and_boxes_without_area():
    kept = ops.nms(np.empty((0, 7)), [], 0.5, labels=[])
    assert (kept.shape, kept.dtype) == ((0,), np.int64)
    assert ops.nms(np.zeros((3, 7)), [1, np.inf, -np.inf], 0).tolist() == [1, 0, 2]
    assert ops.nms(np.ones((3, 7)), [1, 2, 3], 0, max_boxes=0).tolist() == []


@pytest.mark.parametrize(("scale", "threshold"), [(1, 0.01), (1, 0.7), (100, 0.5)])
def test_every_kitti_anchor(scale, threshold):
    rng = np.random.default_rng(0)
    y, x, size, turn = np.indices((248, 216, 3, 2)).reshape(4, -1)
    sizes = np.array([[3.9, 1.6, 1.56], [0.8, 0.6, 1.73], [1.76, 0.6, 1.73]])[size] * scale
    boxes = np.column_stack([x * 0.32, y * 0.32, 0 * x, sizes, turn * 1.57])
    scores = rng.random(len(boxes))
    kept = ops.nms(boxes, scores, threshold)
    sample = np.concatenate([rng.choice(len(boxes), 50), rng.choice(kept, 50)])
    beaten = (ops.iou_bev(boxes[sample], boxes[kept]) > threshold + 1e-12) & (scores[kept] > scores[sample, None])
    assert (beaten.any(axis=1) != np.isin(sample, kept)).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"boxes": -np.ones((2, 7))}, ValueError, "no negative side"),
        ({"scores": [1, np.nan]}, ValueError, "score 1 is"),
        ({"scores": [1]}, ValueError, r"scores must have shape \(2,\)"),
        ({"labels": [0.5, 1]}, TypeError, "labels must hold integers"),
        ({"iou_threshold": 1.5}, ValueError, "iou_threshold must be from 0 to 1"),
        ({"max_boxes": -1}, ValueError, "max_boxes must be from 0"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        ops.nms(**{"boxes": np.ones((2, 7)), "scores": [1, 2], "iou_threshold": 0.5} | change)
