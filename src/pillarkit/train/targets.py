"""Which anchors learn which box."""

import math
from typing import NamedTuple

import numpy as np

from pillarkit import ops
from pillarkit.model import Description
from pillarkit.train.sample import IGNORED

VEHICLE_LENGTH = 2.5
# The paper's IoU limits for a match and for background: for cars, and for pedestrians and cyclists.
_VEHICLE_LIMITS, _SMALL_LIMITS = (0.6, 0.45), (0.5, 0.35)
_NEAR_YAW = math.radians(55)


class Targets(NamedTuple):
    """Anchors are numbered ``(row * columns + column) * anchors + a``. All that are not listed are background."""

    positives: np.ndarray  # int64 [P]
    anchors: np.ndarray  # float32 [P, 7]
    boxes: np.ndarray  # float32 [P, 7]
    labels: np.ndarray  # int64 [P]
    weights: np.ndarray  # float32 [P]
    ignored: np.ndarray  # int64 [I]; may repeat, and may include positives


class _Matches(NamedTuple):
    """A row for each pair of a box and an anchor near it."""

    owners: np.ndarray  # the box
    numbers: np.ndarray  # the anchor
    merits: np.ndarray  # an anchor that matches several boxes learns the one of greatest merit
    matched: np.ndarray
    unsure: np.ndarray  # too near to be background


class AnchorGrid:
    """The anchors of a head whose maps have `rows` and `columns`. Every cell has the same few `kinds` of anchor."""

    def __init__(self, description: Description, rows: int, columns: int) -> None:
        self.shape = np.array([columns, rows])
        self.first, self.step = description.anchor_lattice(rows, columns)
        self.kinds = description.head.anchor_boxes().astype(np.float32)
        self.count = rows * columns * len(self.kinds)

    def boxes(self, numbers: np.ndarray) -> np.ndarray:
        cells, kinds = np.divmod(numbers, len(self.kinds))
        boxes = self.kinds[kinds]
        boxes[:, :2] = self.first + np.column_stack(np.divmod(cells, self.shape[0])[::-1]) * self.step
        return boxes

    def cells_near(self, boxes: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, ...]:
        """Pairs of a box and a cell in a square about it, and the cell's offset in the box's frame, as complex."""
        low = np.ceil((boxes[:, :2] - radii[:, None] - self.first) / self.step).clip(0, self.shape).astype(np.intp)
        high = np.floor((boxes[:, :2] + radii[:, None] - self.first) / self.step + 1).clip(0, self.shape)
        sides = high.astype(np.intp) - low
        counts = sides.prod(axis=1)
        owners = np.arange(len(boxes)).repeat(counts)
        rows, columns = np.divmod(np.arange(len(owners)) - (counts.cumsum() - counts)[owners], sides[owners, 0])
        rows, columns = rows + low[owners, 1], columns + low[owners, 0]
        places = complex(*self.first) + columns * self.step[0] + 1j * rows * self.step[1]
        offsets = (places - (boxes[:, 0] + 1j * boxes[:, 1])[owners]) * np.exp(-1j * boxes[:, 6])[owners]
        return owners, rows * self.shape[0] + columns, offsets

    def kinds_of_size(self, sizes: np.ndarray) -> np.ndarray:
        """bool ``[len(sizes), anchors]``: the anchors of the size nearest to each."""
        distances = np.abs(np.log(sizes[:, None] / self.kinds[:, 3:6])).sum(axis=2)
        return distances <= distances.min(axis=1, keepdims=True) + 1e-6


def assign(grid: AnchorGrid, boxes: np.ndarray, labels: np.ndarray, class_kinds: np.ndarray, paper: bool) -> Targets:
    """Match by IoU as the `paper` does, or by distance. `class_kinds` says which anchors each class may use."""
    vague = boxes[labels == IGNORED]
    owners, cells, offsets = grid.cells_near(vague, np.hypot(vague[:, 3], vague[:, 4]) / 2 + 0.4)
    inside = (np.abs(offsets.real) < vague[owners, 3] / 2 + 0.4) & (np.abs(offsets.imag) < vague[owners, 4] / 2 + 0.4)
    covered = (cells[inside, None] * len(grid.kinds) + np.arange(len(grid.kinds))).ravel()

    boxes, labels = boxes[labels >= 0], labels[labels >= 0]
    match = _match_by_iou if paper else _match_by_distance
    owners, numbers, merits, matched, unsure = match(grid, boxes, class_kinds[labels])
    best_first = np.flatnonzero(matched)[np.argsort(-merits[matched], kind="stable")]
    positives, first = np.unique(numbers[best_first], return_index=True)
    owners, anchors = owners[best_first[first]], grid.boxes(positives)
    weights = np.ones(len(owners))
    if not paper:
        # An anchor that lies across its box matters little, and a small object nearly as much as a large one.
        weights[np.abs(np.cos(boxes[owners, 6] - anchors[:, 6])) < math.cos(_NEAR_YAW)] = 0.2
        weights /= np.bincount(owners, weights)[owners] ** 0.7
    ignored = np.concatenate([covered, numbers[unsure]])
    return Targets(positives, anchors, boxes[owners], labels[owners], weights.astype(np.float32), ignored)


def _pairs(grid: AnchorGrid, boxes: np.ndarray, kinds: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, ...]:
    """`cells_near`, with the number of each anchor that the box may use in place of the cell."""
    owners, cells, offsets = grid.cells_near(boxes, radii)
    pairs, kind = np.nonzero(kinds[owners])
    return owners[pairs], cells[pairs] * len(grid.kinds) + kind, offsets[pairs]


def _match_by_iou(grid: AnchorGrid, boxes: np.ndarray, kinds: np.ndarray) -> _Matches:
    """Boxes are turned to the nearest axis first. Each also takes its best anchors, however poor."""
    lengths = (kinds * grid.kinds[:, 3:5].max(axis=1)).max(axis=1)
    owners, numbers, _ = _pairs(grid, boxes, kinds, (boxes[:, 3:5].max(axis=1) + lengths) / 2 + grid.step.max())
    square, anchors = boxes[owners], grid.boxes(numbers)
    for array in (square, anchors):
        array[:, 6] = np.round(array[:, 6] / (math.pi / 2)) * (math.pi / 2)
    overlaps = ops.iou_bev(square, anchors, aligned=True)
    best = np.zeros(len(boxes), overlaps.dtype)
    np.maximum.at(best, owners, overlaps)
    match, background = np.where(lengths[owners, None] > VEHICLE_LENGTH, _VEHICLE_LIMITS, _SMALL_LIMITS).T
    matched = (overlaps >= match) | ((overlaps >= best[owners] - 1e-6) & (overlaps > 0))
    return _Matches(owners, numbers, overlaps, matched, overlaps >= background)


def _match_by_distance(grid: AnchorGrid, boxes: np.ndarray, kinds: np.ndarray) -> _Matches:
    """Unlike IoU with upright anchors, this treats every heading alike."""
    radii = np.maximum(np.minimum(0.22 * np.sqrt(boxes[:, 3] * boxes[:, 4]), 1), 0.8 * grid.step.max())
    along = np.maximum(radii, 0.25 * (boxes[:, 3] - 3))  # the middle of a lorry is hard to tell from one end
    owners, numbers, offsets = _pairs(grid, boxes, kinds, 1.5 * along)
    distances = np.hypot(offsets.real / along[owners], offsets.imag / radii[owners])
    return _Matches(owners, numbers, -distances, distances <= 1, distances <= 1.5)
