"""From head maps to boxes: candidates, anchors, and suppression."""

import math
from typing import NamedTuple

import numpy as np

from pillarkit.detect.backends.protocol import Heads
from pillarkit.model import Description
from pillarkit.ops import nms

LARGEST_LOG_SIZE = 20.0  # keeps a wild box finite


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
        self._head, self._selection, self._classes = description.head, description.selection, len(description.classes)
        self._anchors = np.array([(0, 0, anchor.z, *anchor.size, anchor.yaw) for anchor in self._head.anchors])
        limits = np.array(description.grid.point_range)[[0, 1, 3, 4]] + self._head.anchor_margin
        self._low, self._span = limits[:2], limits[2:] - limits[:2]
        self._least_logit = least_logit(self._selection.score_threshold)

    def candidates(self, heads: Heads) -> Boxes:
        """The boxes that pass the score threshold, in anchor order."""
        per_cell, selection = len(self._anchors), self._selection
        cells, logits = heads.candidates(self._least_logit)
        logits = logits.reshape(-1, self._classes)
        best = np.fmax.reduce(np.ascontiguousarray(logits.T))
        chosen = _largest(best, np.flatnonzero(best >= self._least_logit), selection.max_candidates)
        logits = logits[chosen]
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-logits))
        if selection.per_class:
            rows, labels = np.nonzero(scores > selection.score_threshold)
        else:
            rows = np.flatnonzero(scores.max(axis=1) >= selection.score_threshold)
            labels = logits[rows].argmax(axis=1)

        cell_numbers, anchors = np.divmod(chosen[rows], per_cell)
        needed, place = np.unique(cell_numbers, return_inverse=True)
        regression = heads.regression(cells[needed])
        terms = regression[place[:, None], 7 * anchors[:, None] + np.arange(7)]
        boxes = self._decode(terms, anchors, cells[cell_numbers], heads.shape)
        if self._head.direction_output is not None:
            first = 7 * per_cell + 2 * anchors
            backwards = regression[place, first + 1] > regression[place, first]
            offset = self._head.direction_offset
            boxes[:, 6] = (boxes[:, 6] - offset) % math.pi + offset + math.pi * backwards
        boxes[:, 6] = (boxes[:, 6] + math.pi) % math.tau - math.pi
        found = Boxes(boxes.astype(np.float32), scores[rows, labels], labels)
        return found if np.isfinite(found.boxes).all() else _take(found, np.isfinite(found.boxes).all(axis=1))

    def _decode(self, terms: np.ndarray, anchors: np.ndarray, cells: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        boxes, sides = self._anchors[anchors], np.array(shape[::-1])
        positions = np.column_stack(np.divmod(cells, shape[1])[::-1])
        fractions = (
            (positions + 0.5) / sides if self._head.placement == "centers" else positions / np.maximum(sides - 1, 1)
        )
        boxes[:, :2] = self._low + fractions * self._span + terms[:, :2] * np.hypot(boxes[:, 3:4], boxes[:, 4:5])
        boxes[:, 2] += terms[:, 2] * boxes[:, 5]
        boxes[:, 3:6] *= np.exp(np.minimum(terms[:, 3:6], LARGEST_LOG_SIZE))
        boxes[:, 6] += terms[:, 6]
        return boxes

    def suppress(self, found: Boxes) -> Boxes:
        """The survivors of NMS, best first."""
        selection = self._selection
        labels = found.labels if selection.per_class else None
        return _take(
            found, nms(found.boxes, found.scores, selection.nms_threshold, labels=labels, max_boxes=selection.max_boxes)
        )


def away_from_sensor(found: Boxes) -> Boxes:
    """Without the boxes whose footprint holds x = y = 0: a sensor that sees its own roof finds a car there."""
    x, y, _, length, width, _, yaw = found.boxes.T
    cos, sin = np.cos(yaw), np.sin(yaw)
    return _take(found, (np.abs(x * cos + y * sin) > length / 2) | (np.abs(y * cos - x * sin) > width / 2))


def _take(found: Boxes, rows: np.ndarray) -> Boxes:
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
