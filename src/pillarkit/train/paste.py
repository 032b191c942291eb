"""Pasting objects into scans: on free ground, facing the sensor as they did, and casting shadows."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pillarkit import ops
from pillarkit.train.sample import Sample, count_points

LEAST_POINTS = 8
_MARGIN = 0.12  # mirrors and limbs stick out of labels
_COLUMNS, _ROWS = 1200, 160  # of the depth image, which spans 90 degrees of elevation
_TRIES = 4  # places for each cutout
_BEHIND = 0.6  # metres; nearer than this, two points in one pixel are one surface


class Cutout(NamedTuple):
    """An object's points relative to the middle of its box's floor, with x along its heading."""

    points: np.ndarray
    size: np.ndarray
    distance: float
    aspect: float  # its yaw, less the direction in which the sensor saw it
    label: int
    weight: float = 1.0


def cut_out(points: np.ndarray, box: np.ndarray, label: int, weight: float = 1.0) -> Cutout:
    local = points.copy()
    flat = ((points[:, 0] - box[0]) + 1j * (points[:, 1] - box[1])) * np.exp(-1j * box[6])
    local[:, 0], local[:, 1], local[:, 2] = flat.real, flat.imag, points[:, 2] - (box[2] - box[5] / 2)
    return Cutout(local, box[3:6], math.hypot(box[0], box[1]), box[6] - math.atan2(box[1], box[0]), label, weight)


def cut_out_objects(sample: Sample, weight: float) -> Iterable[Cutout]:
    raised = sample.boxes.copy()
    raised[:, 2] += np.minimum(0.06, 0.05 * raised[:, 5])
    owners = ops.points_in_boxes(sample.points, raised, margin=_MARGIN)
    enough = count_points(sample.points, sample.boxes) >= LEAST_POINTS
    for row in np.flatnonzero((sample.labels >= 0) & enough):
        yield cut_out(sample.points[owners == row], sample.boxes[row], sample.labels[row], weight)


class Bank:
    """Groups of cutouts, each with the mean number that a scan is offered. `reshape` stretches and hides some."""

    def __init__(self, groups: Sequence[tuple[Sequence[Cutout], float]], reshape: bool) -> None:
        groups = [(cutouts, share) for cutouts, share in groups if cutouts and share]
        self._cutouts = [cutout for cutouts, _ in groups for cutout in cutouts]
        weights = [np.array([cutout.weight for cutout in cutouts]) for cutouts, _ in groups]
        chances = [weight * share / weight.sum() for weight, (_, share) in zip(weights, groups, strict=True)]
        self._cumulative = np.cumsum(np.concatenate([[0], *chances]))
        self._reshape = reshape

    def paste(self, sample: Sample, is_obstacle: np.ndarray, spots: np.ndarray, rng: np.random.Generator) -> Sample:
        """`sample` with more objects. `spots` ``[S, 3]`` are free ground, nearest first."""
        total = self._cumulative[-1]
        if not len(spots) or not total:
            return sample
        picks = np.searchsorted(self._cumulative, rng.uniform(0, total, math.ceil(total)), side="right") - 1
        cutouts = [self._cutouts[pick] for pick in picks]
        boxes, scales = self._place(cutouts, spots, rng)

        obstacles = sample.points.compress(is_obstacle, axis=0)
        crowded = np.tril(ops.iou_bev(boxes, np.concatenate([sample.boxes, boxes])), len(sample.boxes) - 1).any(axis=1)
        kept = np.flatnonzero(~crowded & (count_points(obstacles, boxes) <= 3))
        if not len(kept):
            return sample
        cutouts, boxes = [cutouts[row] for row in kept], boxes[kept]
        added = self._points(cutouts, boxes, scales[kept], rng)

        # What is pasted hides the scan, and both obstacles and other pasted things hide it.
        old_pixels, old_depths = _project(sample.points)
        pixels, depths = _project(added)
        nearest = np.full(_COLUMNS * _ROWS, np.inf, np.float32)
        np.minimum.at(nearest, pixels, depths)
        old = sample.points.compress(old_depths < nearest.take(old_pixels) + _BEHIND, axis=0)
        nearest += 2  # an object's own far side must survive, where glass let it be seen
        np.minimum.at(nearest, old_pixels.compress(is_obstacle), old_depths.compress(is_obstacle))
        added = added.compress(depths < nearest.take(pixels) + _BEHIND, axis=0)
        labels = np.concatenate([sample.labels, [cutout.label for cutout in cutouts]])
        return Sample(np.concatenate([old, added]), np.concatenate([sample.boxes, boxes]), labels)

    def _place(self, cutouts: list[Cutout], spots: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Boxes about as far away as the cutouts were, or farther, and the scales to them. y's sign mirrors."""
        count = len(cutouts)
        distances, aspects = np.array([(cutout.distance, cutout.aspect) for cutout in cutouts]).T
        farthest = np.where(rng.random(count) < 0.4 * self._reshape, 2.5, 1.15)
        first, last = np.searchsorted(np.hypot(spots[:, 0], spots[:, 1]), [0.85 * distances, farthest * distances])
        places = spots[rng.integers(first, np.maximum(last, first + 1), (_TRIES, count)).clip(max=len(spots) - 1)]
        sides = rng.choice((-1, 1), (_TRIES, count))
        yaws = np.arctan2(places[..., 1], places[..., 0]) + sides * aspects
        # Most things stand along or across the road, which a network can use if what is pasted does so too.
        askew = (yaws + math.pi / 4) % (math.pi / 2) - math.pi / 4
        aligned = rng.random(count) < 0.8
        best = np.abs(askew).argmin(axis=0) * aligned, np.arange(count)
        places, sides = places[best], sides[best]
        yaws = yaws[best] - aligned * askew[best].clip(-0.15, 0.15) + rng.normal(0, 0.03, count)
        scales = np.ones((count, 3))
        if self._reshape:
            scales = rng.uniform(0.95, 1.05, (count, 1)) * rng.uniform(
                (0.92, 0.96, 0.94), (1.08, 1.04, 1.06), (count, 3)
            )
        sizes = np.array([cutout.size for cutout in cutouts]) * scales
        heights = places[:, 2] + sizes[:, 2] / 2 + rng.normal(0, 0.04, count)
        scales[:, 1] *= sides
        return np.column_stack([places[:, :2], heights, sizes, yaws]).astype(np.float32), scales

    def _points(
        self, cutouts: list[Cutout], boxes: np.ndarray, scales: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """The cutouts' points in their `boxes`, thinned for the distance and perhaps partly hidden."""
        count, lengths = len(cutouts), np.array([len(cutout.points) for cutout in cutouts])

        def per_point(*values: np.ndarray) -> np.ndarray:
            return np.array(values, np.float32).repeat(lengths, axis=1)

        # Farther away, fewer beams meet it, and fewer points of each.
        density = np.minimum(np.array([cutout.distance for cutout in cutouts]) / np.hypot(boxes[:, 0], boxes[:, 1]), 1)
        returns = np.where(rng.random(count) < 0.25 * self._reshape, rng.uniform(0.3, 1, count), 1)  # dark paint
        density, phase, chance = per_point(density, rng.random(count), density * returns)

        # As if something stood in front: a wall hides all below a height, and a corner all to one side of a ray.
        behind_wall, behind_corner = rng.random((2, count)) < np.array([[0.15], [0.22]]) * self._reshape
        aspects, sides = boxes[:, 6] - np.arctan2(boxes[:, 1], boxes[:, 0]), rng.choice((-1, 1), count)
        breadths = boxes[:, 3] * np.abs(np.sin(aspects)) + boxes[:, 4] * np.abs(np.cos(aspects))
        wall, corner, side_x, side_y = per_point(
            np.where(behind_wall, boxes[:, 5] * rng.uniform(0.2, 0.65, count), -np.inf),
            np.where(behind_corner, breadths * rng.uniform(-0.3, 0.2, count), -np.inf),
            sides * np.sin(aspects),
            sides * np.cos(aspects),
        )

        points = np.concatenate([cutout.points for cutout in cutouts])
        scale_x, scale_y, scale_z = per_point(*scales.T)
        along, across = points[:, 0] * scale_x, points[:, 1] * scale_y
        seen = (points[:, 2] > wall) & (along * side_x + across * side_y > corner)
        x, y, floor = per_point(boxes[:, 0], boxes[:, 1], boxes[:, 2] - boxes[:, 5] / 2)
        cos, sin = per_point(np.cos(boxes[:, 6]), np.sin(boxes[:, 6]))
        points[:, 0], points[:, 1] = x + cos * along - sin * across, y + sin * along + cos * across
        points[:, 2] = floor + points[:, 2] * scale_z
        beams = points[:, -1] * density + phase
        points[:, -1] = np.floor(beams)
        seen &= (beams - points[:, -1] < density) & (rng.random(len(points), np.float32) < chance)
        return points.compress(seen, axis=0)


def _project(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each point's pixel in the depth image, and its distance along the ground."""
    x, y, z = np.ascontiguousarray(points[:, :3].T)
    depths = np.sqrt(x * x + y * y)
    columns = ((np.arctan2(y, x) + math.pi) * (_COLUMNS / (2 * math.pi + 1e-4))).astype(np.int32)
    rows = (np.arctan2(z, depths) * (_ROWS / (math.pi / 2)) + _ROWS / 2).astype(np.int32).clip(0, _ROWS - 1)
    return (rows * _COLUMNS + columns).astype(np.intp), depths
