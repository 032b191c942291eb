"""From head maps to boxes: candidates, anchors, and suppression."""

import math
from typing import NamedTuple

import numpy as np

from pillarkit._cpu.decode import decode
from pillarkit.detect.backends.protocol import Heads
from pillarkit.detect.fitting import FittedScan
from pillarkit.model import Description
from pillarkit.ops import nms


class Boxes(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def least_logit(score_threshold: float) -> float:
    """A little under the threshold's logit: the test that counts is on the score."""
    threshold = min(score_threshold, 1 - 1e-6)
    least = math.log(threshold / (1 - threshold)) - 1e-3 if threshold else -math.inf
    return max(least, float(np.finfo(np.float32).min))


class Decoder:
    def __init__(self, description: Description) -> None:
        self._description, self._selection = description, description.selection
        self._least_logit = least_logit(self._selection.score_threshold)
        self._lattices: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}

    def candidates(self, heads: Heads) -> Boxes:
        """The boxes that pass the score threshold, in anchor order."""
        selection, classes = self._selection, len(self._description.classes)
        anchors, steps = self._lattice(heads.shape)
        cells, logits = heads.candidates(self._least_logit)
        logits = np.ascontiguousarray(logits, np.float32).reshape(-1, classes)
        best = np.fmax.reduce(np.ascontiguousarray(logits.T))
        chosen = _largest(best, np.flatnonzero(best >= self._least_logit), selection.max_candidates)
        needed = np.zeros(len(cells), np.bool_)
        needed[chosen // len(anchors)] = True
        cells = cells[needed]
        regression = np.ascontiguousarray(heads.regression(cells), np.float32)

        most = len(chosen) * (classes if selection.per_class else 1)
        found = Boxes(np.empty((most, 7), np.float32), np.empty(most, np.float32), np.empty(most, np.intp))
        placing = (anchors, heads.shape[1], steps, self._description.head.direction_offset)
        rules = (np.float32(selection.score_threshold), selection.per_class)
        return _take(found, slice(decode(chosen, cells, logits, regression, *placing, *rules, *found)))

    def _lattice(self, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The anchors of the first cell of head maps of this shape, and the steps from cell to cell."""
        if shape not in self._lattices:
            anchors = self._description.head.anchor_boxes()
            anchors[:, :2], steps = self._description.anchor_lattice(*shape)
            self._lattices[shape] = anchors, steps
        return self._lattices[shape]

    def suppress(self, found: Boxes) -> Boxes:
        """The survivors of NMS, best first."""
        selection = self._selection
        labels = found.labels if selection.per_class else None
        return _take(
            found, nms(found.boxes, found.scores, selection.nms_threshold, labels=labels, max_boxes=selection.max_boxes)
        )


def reported(found: Boxes, scan: FittedScan, description: Description) -> Boxes:
    """If the model asks for it, without the boxes that the sensor stands on: one that sees its roof finds a car."""
    if not description.selection.skip_own_vehicle or scan.position_guessed:  # a guess may lie inside any car
        return found
    x, y, _, length, width, _, yaw = found.boxes.T
    cos, sin = np.cos(yaw), np.sin(yaw)
    return _take(found, (np.abs(x * cos + y * sin) > length / 2) | (np.abs(y * cos - x * sin) > width / 2))


def _take(found: Boxes, rows: np.ndarray | slice) -> Boxes:
    return Boxes(*(column[rows] for column in found))


def _largest(values: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    """The `count` of the indices `among` with the largest values, ascending. The lower index wins a tie."""
    if len(among) <= count:
        return among
    values = values[among]
    least = np.partition(values, -count)[-count]
    keep = values > least
    keep[np.flatnonzero(values == least)[: count - keep.sum()]] = True
    return among[keep]
