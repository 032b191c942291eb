"""From a scan to a training example: whole and lightly moved, or as crops."""

import math

import numpy as np
from numpy.random import Generator

from pillarkit.train.geometry import turn_boxes, turn_points
from pillarkit.train.paste import Bank
from pillarkit.train.sample import IGNORED, Sample, Survey

TILE_CELLS = 80
_SECTOR = math.radians(100)
_FAR = 50.0  # metres
_EDGE = 0.05  # of a tile's side; an object whose centre is nearer to the edge is ignored


def vary_scan(
    survey: Survey, bank: Bank | None, rng: Generator, *, sector: bool, robust: bool
) -> tuple[Sample, np.ndarray]:
    """The scan with pasted objects and perhaps fewer beams, at the model's height, and places in it that hold things.

    With `sector`, only part of an all-round scan is used, as crops need no more.
    """
    sample, is_obstacle, free, busy = survey.sample, survey.is_obstacle, survey.free_spots, survey.busy_spots
    if sector and survey.all_round:
        # Aimed at things, or most sectors of a street would be house fronts.
        targets = sample.boxes[sample.labels >= 0]
        x, y = targets[rng.integers(len(targets)), :2] if len(targets) and rng.random() < 0.7 else rng.normal(size=2)
        start = (math.atan2(y, x) - rng.uniform(0.15, 0.85) * _SECTOR + math.pi) % (2 * math.pi) - math.pi
        first, last, wrapped = survey.azimuths.searchsorted(
            np.array([start, start + _SECTOR, start + _SECTOR - 2 * math.pi], np.float32)
        )
        points, is_obstacle = (np.concatenate([a[first:last], a[:wrapped]]) for a in (sample.points, is_obstacle))
        sample = Sample(points, sample.boxes, sample.labels)
        free, busy = (a[(np.arctan2(a[:, 1], a[:, 0]) - start) % (2 * math.pi) < _SECTOR] for a in (free, busy))
        seen = (np.arctan2(sample.boxes[:, 1], sample.boxes[:, 0]) - start + 0.4) % (2 * math.pi) < _SECTOR + 0.8
        sample = Sample(points, sample.boxes[seen], sample.labels[seen])
    if bank is not None:
        sample = bank.paste(sample, is_obstacle, free, rng)
    points, boxes = _thin(sample.points, rng) if robust else sample.points, sample.boxes
    if survey.lift:
        points, boxes = points.copy(), boxes.copy()
        points[:, 2] += survey.lift
        boxes[:, 2] += survey.lift
    return Sample(points, boxes, sample.labels), busy


def _thin(points: np.ndarray, rng: Generator) -> np.ndarray:
    """Sometimes as a sensor with fewer beams sees it, and sometimes with fewer points in each."""
    if len(points) and rng.random() < 0.25 and np.ptp(points[:, -1]) > 32:
        step = int(rng.choice((2, 2, 3, 4, 4)))
        points = points.compress(points[:, -1].astype(np.int32) % step == rng.integers(step), axis=0)
    if rng.random() < 0.25:
        points = points.compress(rng.random(len(points), np.float32) < rng.uniform(0.45, 1), axis=0)
    return points


def move_scan(sample: Sample, rng: Generator, all_round: bool) -> Sample:
    """The paper's flip, rotation and scaling. Points are shuffled, so that full pillars keep a random few."""
    limit = math.pi if all_round else math.pi / 4
    angle, mirror, scale = rng.uniform(-limit, limit), rng.random() < 0.5, rng.uniform(0.95, 1.05)
    points = turn_points(sample.points.take(rng.permutation(len(sample.points)), axis=0), angle, mirror)
    boxes = turn_boxes(sample.boxes, angle, mirror)
    points[:, :3] *= scale
    boxes[:, :6] *= scale
    return Sample(points, boxes, sample.labels)


def choose_centers(sample: Sample, busy: np.ndarray, count: int, side: float, rng: Generator) -> np.ndarray:
    """``[count, 2]``: mostly near objects, otherwise on other things, which is where false alarms come from."""
    objects = _mostly_near(sample.boxes[sample.labels >= 0, :2], rng.binomial(count, 0.7), rng)
    centers = np.concatenate([objects, _mostly_near(busy[:, :2], count - len(objects), rng)])
    return np.pad(centers, ((0, count - len(centers)), (0, 0))) + rng.uniform(-0.27, 0.27, (count, 2)) * side


def _mostly_near(places: np.ndarray, count: int, rng: Generator) -> np.ndarray:
    """Up to `count` different ones. A far crop costs as much as a near one and holds a few points."""
    rarity = 1 + (np.hypot(places[:, 0], places[:, 1]) / _FAR) ** 6
    return places[np.argsort(rng.exponential(rarity))[:count]]


def crop_tiles(sample: Sample, centers: np.ndarray, side: float, ground_z: float, rng: Generator) -> list[Sample]:
    """Squares about x = y = 0, each turned, mirrored, scaled, tilted and raised at random."""
    x, y = np.ascontiguousarray(sample.points[:, :2].T)
    tiles = []
    for center_x, center_y in centers.tolist():
        near = (np.abs(x - center_x) < 0.7 * side) & (np.abs(y - center_y) < 0.7 * side)
        points = sample.points.compress(near, axis=0)
        angle, mirror = rng.uniform(-math.pi, math.pi), rng.random() < 0.5
        scale, stretch = rng.uniform(0.95, 1.05), rng.uniform(0.96, 1.04)
        cos, sin, flip = scale * math.cos(angle), scale * math.sin(angle), -1 if mirror else 1
        # The farther from the sensor, the more the ground may have risen or fallen.
        tilt_x, tilt_y, rise = rng.normal(0, (0.018, 0.018, 0.18 + 0.011 * math.hypot(center_x, center_y)))
        matrix = np.eye(points.shape[1], dtype=np.float32)
        matrix[:3, :3] = [[cos, sin, tilt_x], [-flip * sin, flip * cos, tilt_y], [0, 0, scale * stretch]]
        shift = np.zeros(points.shape[1], np.float32)
        shift[:3] = (0, 0, ground_z + rise) - np.array([center_x, center_y, ground_z]) @ matrix[:3, :3]
        points = points @ matrix + shift
        points = points.compress(np.maximum(np.abs(points[:, 0]), np.abs(points[:, 1])) < side / 2 - 1e-3, axis=0)

        boxes = sample.boxes * np.array([1, 1, 1, scale, scale, scale * stretch, flip], np.float32)
        boxes[:, :3] = boxes[:, :3] @ matrix[:3, :3] + shift[:3]
        boxes[:, 6] += angle
        beyond = np.abs(boxes[:, :2]).max(axis=1) - side / 2
        labels = np.where((beyond > -_EDGE * side) & (sample.labels >= 0), IGNORED, sample.labels)
        touching = beyond < boxes[:, 3] / 2
        tiles.append(Sample(points, boxes[touching], labels[touching]))
    return tiles


def join_tiles(tiles: list[Sample], across: int, side: float) -> Sample:
    """One scan from x = y = 0 up, filled row by row. Side by side, crops see little of the network's padding."""
    for number, tile in enumerate(tiles):
        for array in (tile.points, tile.boxes):
            array[:, 0] += (number % across + 0.5) * side
            array[:, 1] += (number // across + 0.5) * side
    return Sample(*(np.concatenate([getattr(tile, name) for tile in tiles]) for name in ("points", "boxes", "labels")))
