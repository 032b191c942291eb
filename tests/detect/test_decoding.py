"""Decoding and selection against a loop over every anchor."""

import math

import numpy as np
import onnxruntime
import pytest

import pillarkit as pk
from pillarkit.model import Head, PillarGrid, Selection
from tests.detect.test_detector import assert_same_objects
from tests.networks import ANCHORS, CLASSES, pointpillars, scattered_points


def reference(model, pillars):
    head, selection = model.description.head, model.description.selection
    canvas = pk.ops.scatter(pillars.features, pillars.coords, (40, 56))[None]
    session = onnxruntime.InferenceSession(model.network.SerializeToString())
    logits, terms, directions = (output[0] for output in session.run(["cls", "box", "dir"], {"canvas": canvas}))
    x0, y0, x1, y1 = np.add((0, -10, 28, 10), head.anchor_margin)
    anchors = []
    for row, column, number in np.ndindex(20, 28, len(ANCHORS)):
        if head.placement == "corners":
            x, y = x0 + column * (x1 - x0) / 27, y0 + row * (y1 - y0) / 19
        else:
            x, y = x0 + (column + 0.5) * (x1 - x0) / 28, y0 + (row + 0.5) * (y1 - y0) / 20
        anchor, t = ANCHORS[number], terms[7 * number : 7 * number + 7, row, column].astype(float)
        yaw = anchor.yaw + t[6] - head.direction_offset
        yaw += head.direction_offset - math.floor(yaw / math.pi) * math.pi
        yaw += math.pi * directions[2 * number : 2 * number + 2, row, column].argmax()
        diagonal = math.hypot(*anchor.size[:2])
        box = [
            x + t[0] * diagonal,
            y + t[1] * diagonal,
            anchor.z + t[2] * anchor.size[2],
            *anchor.size * np.exp(t[3:6]),
            yaw,
        ]
        anchors.append((1 / (1 + np.exp(-logits[3 * number : 3 * number + 3, row, column])), box))

    anchors = sorted(anchors, key=lambda anchor: -anchor[0].max())[: selection.max_candidates]
    candidates = [
        (scores[label], label, box)
        for scores, box in anchors
        for label in (range(3) if selection.per_class else [scores.argmax()])
        if scores[label] > selection.score_threshold
    ]
    kept = []
    for score, label, box in sorted(candidates, key=lambda candidate: -candidate[0]):
        rivals = [other for _, other_label, other in kept if other_label == label or not selection.per_class]
        if not rivals or pk.ops.iou_bev([box], rivals).max() <= selection.nms_threshold:
            kept.append((score, label, box))
    scores, labels, boxes = zip(*kept[: selection.max_boxes], strict=True)
    return np.array(boxes), scores, [CLASSES[label] for label in labels]


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
@pytest.mark.parametrize(
    ("head", "selection"),
    [
        ({"placement": "corners"}, {}),
        ({"placement": "centers", "direction_offset": -math.pi / 2}, {"per_class": True, "max_candidates": 40}),
        ({"placement": "corners", "anchor_margin": (0, 0, 1.28, 0)}, {"max_boxes": 3, "nms_threshold": 0.3}),
    ],
)
def test_equals_the_loop(backend, head, selection):
    model = pointpillars().model(head=Head(anchors=ANCHORS, **head), selection=Selection(**selection))
    detector, points = pk.Detector(model, backend=backend), scattered_points(3)
    assert_same_objects(detector(points), *reference(model, detector.encode(points)), tolerance=1e-4)


@pytest.mark.parametrize("threshold", [0, 0.1])
def test_every_anchor_above_the_threshold_gives_a_bounded_result(threshold):
    grid = PillarGrid(pillar_size=(0.16, 0.16), point_range=(0, -39.68, -3, 69.12, 39.68, 1))
    found = pk.Detector(pointpillars(class_bias=5).model(grid=grid), score_threshold=threshold)(scattered_points(0))
    assert 0 < len(found) <= 500
    assert np.isfinite(found.boxes).all()
