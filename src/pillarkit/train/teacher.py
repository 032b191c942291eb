"""Labels from a trained model, which may know only the view ahead."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pillarkit import ops
from pillarkit._files import write_atomically
from pillarkit.detections import Detections
from pillarkit.io.kitti import as_field, read_boxes
from pillarkit.io.labels import LidarLabels
from pillarkit.train.geometry import turn_boxes, turn_points

Teacher = Callable[[np.ndarray], Detections]

_TURNS = 8
_SHOWN, _TRUSTED = math.radians(60), math.radians(45)  # either side of straight ahead; so each box is in two turns
_LEAST_POINTS = 1000
_SAME_OBJECT = 0.3  # IoU


def stored_labels(path: Path, teacher: Teacher, read: Callable[[], np.ndarray], *, mirrors: bool) -> LidarLabels:
    """`label_scan`'s result, kept in the label file `path` so that a resumed run need not work it out again."""
    if not path.is_file():
        found = label_scan(teacher, read(), mirrors=mirrors)
        rows = zip(found.boxes.tolist(), found.names.tolist(), found.scores.tolist(), strict=True)
        lines = (f"{' '.join(f'{v:.4f}' for v in box)} {as_field(name)} {score:.4f}\n" for box, name, score in rows)
        write_atomically(path, "".join(lines))
    return read_boxes(path)


def label_scan(teacher: Teacher, points: np.ndarray, *, mirrors: bool) -> LidarLabels:
    """Show the teacher each side of a scan as if it lay ahead, and average what the views agree on.

    A view that misses an object counts as a score of 0 for it.
    """
    boxes, scores, names = [np.empty((0, 7))], [np.empty(0)], [np.empty(0, str)]
    for mirror in (False, True) if mirrors else (False,):
        for angle in np.arange(_TURNS) * (2 * math.pi / _TURNS):
            view = turn_points(points, angle, mirror)
            view = view[np.abs(np.arctan2(view[:, 1], view[:, 0])) < _SHOWN]
            if len(view) >= _LEAST_POINTS:
                found = teacher(view)
                ahead = np.abs(np.arctan2(found.boxes[:, 1], found.boxes[:, 0])) < _TRUSTED
                boxes.append(turn_boxes(found.boxes[ahead], angle if mirror else -angle, mirror))
                scores.append(found.scores[ahead])
                names.append(found.names[ahead])
    return _fuse(np.concatenate(boxes), np.concatenate(scores), np.concatenate(names), views=4 if mirrors else 2)


def _fuse(boxes: np.ndarray, scores: np.ndarray, names: np.ndarray, views: int) -> LidarLabels:
    best = ops.nms(boxes, scores, 0.05)
    weights = ((ops.iou_bev(boxes[best], boxes) > _SAME_OBJECT) & (names[best, None] == names)) * scores
    totals = weights.sum(axis=1)
    fused = weights @ boxes / totals[:, None]
    # Views often disagree on front and back, which must not spoil the axis.
    axis = np.angle(weights @ np.exp(2j * boxes[:, 6])) / 2
    backwards = (weights * np.cos(boxes[:, 6] - axis[:, None])).sum(axis=1) < 0
    fused[:, 6] = axis + math.pi * backwards
    return LidarLabels(fused, names[best], np.minimum(totals / views, 1))
