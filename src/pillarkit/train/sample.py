"""A scan with its labels, in the form that augmentation works on."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pillarkit import ops

IGNORED = -1  # the label of a box that is neither an object nor background
SCENERY = -2  # the label of a pasted thing that is background

_LEAST_POINTS = 4  # an object with fewer cannot be told from noise
_GROUND_CELL, _GROUND_REACH = 1.0, 80.0
_OBSTACLE_HEIGHT = 0.35
_BEAM_SPACING = math.radians(0.42)


@dataclass(frozen=True, eq=False)
class Sample:
    """Points and boxes with the sensor at the origin.

    Attributes:
        points: float32 ``[N, F + 1]``: the model's point fields, then the number of the beam.
        boxes: float32 ``[K, 7]``.
        labels: ``[K]``, an index into the classes, `IGNORED` or `SCENERY`.
    """

    points: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


class Survey:
    """What is worked out once for each scan: where the free ground and the obstacles are.

    Attributes:
        sample: The scan, with its points in order of azimuth.
        is_obstacle: For each point, whether it is well above the ground.
        free_spots, busy_spots: ``[S, 3]``, a place on each square metre that is bare, and on each that is not.
        lift: What to add to z for the ground to lie where the model expects it.
    """

    def __init__(self, points: np.ndarray, boxes: np.ndarray, labels: np.ndarray, lift: float = 0.0) -> None:
        points = points[np.isfinite(points).all(axis=1) & (np.abs(points[:, :3]) < 1e4).all(axis=1)]
        azimuths = np.arctan2(points[:, 1], points[:, 0])
        order = np.argsort(azimuths, kind="stable")
        points = np.column_stack([points, _beam_numbers(points, azimuths)]).astype(np.float32)[order]
        self.sample, self.azimuths, self.lift = Sample(points, boxes.astype(np.float32), labels), azimuths[order], lift

        side = round(2 * _GROUND_REACH / _GROUND_CELL)
        cell_xy = ((points[:, :2] + _GROUND_REACH) / _GROUND_CELL).astype(np.intp).clip(0, side - 1)
        cells = cell_xy[:, 0] * side + cell_xy[:, 1]
        lowest, highest = np.full(side * side, np.inf, np.float32), np.full(side * side, -np.inf, np.float32)
        np.minimum.at(lowest, cells, points[:, 2])
        np.maximum.at(highest, cells, points[:, 2])
        ground = np.pad(lowest.reshape(side, side), 2, mode="edge")
        for axis in (0, 1):
            ground = np.lib.stride_tricks.sliding_window_view(ground, 5, axis).min(axis=-1)
        ground = ground.ravel()
        self.is_obstacle = points[:, 2] > ground[cells] + _OBSTACLE_HEIGHT

        used, first = np.unique(cells, return_index=True)
        spots = np.column_stack([points[first, :2], lowest[used]])
        flat = highest[used] < ground[used] + _OBSTACLE_HEIGHT
        level = np.median(spots[flat, 2]) if flat.any() else 0.0
        free = spots[flat & (np.abs(spots[:, 2] - level) < 0.3 + 0.02 * np.hypot(spots[:, 0], spots[:, 1]))]
        self.free_spots = free[np.argsort(np.hypot(free[:, 0], free[:, 1]))]  # nearest first
        self.busy_spots = spots[~flat]

    @cached_property
    def all_round(self) -> bool:
        return len(self.azimuths) > 0 and bool(np.histogram(self.azimuths, 8, (-math.pi, math.pi))[0].all())


def count_points(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The points in each box, leaving out the ground at its foot."""
    raised = boxes.copy()
    raised[:, 2] += np.minimum(0.12, 0.1 * boxes[:, 5])
    return np.bincount(ops.points_in_boxes(points, raised, margin=0.05) + 1, minlength=len(boxes) + 1)[1:]


def visible_labels(sample: Sample) -> np.ndarray:
    """Its labels, with `IGNORED` for objects that too few points fell on."""
    seen = count_points(sample.points, sample.boxes) >= _LEAST_POINTS
    return np.where(seen | (sample.labels < 0), sample.labels, IGNORED)


def _beam_numbers(points: np.ndarray, azimuths: np.ndarray) -> np.ndarray:
    """From the order of the points if they are stored beam by beam, as KITTI's are; otherwise from their elevation."""
    turns = np.cumsum(np.diff(azimuths % (2 * math.pi), prepend=0) < -math.pi)
    if len(turns) and 8 <= turns[-1] <= 160:
        return turns
    return np.floor(np.arctan2(-points[:, 2], np.hypot(points[:, 0], points[:, 1])) / _BEAM_SPACING)
