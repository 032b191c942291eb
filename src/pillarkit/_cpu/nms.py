"""Greedy non-maximum suppression against a hashed grid of the boxes kept so far.

Boxes are filed by size, each level on a grid that suits it, so a few huge boxes do not slow the small ones.
"""

import math

import numpy as np

from pillarkit._cpu.iou import COS, HALF_X, HALF_Y, SIN, Footprint, X, Y, shared_area
from pillarkit._cpu.jit import inline, kernel, subroutine

_RADIUS, _AREA = 6, 7  # a kept box's row, after its footprint
_NEXT_IN_BUCKET, _NEXT_IN_LEVEL, _LABEL, _LEVEL = range(4)  # its links; boxes count from 1, and 0 ends a list
_COUNT, _LATEST, _MAX_RADIUS, _MIN_AREA, _MAX_AREA, _CELLS_PER_METRE = range(6)  # a level's row
_LEVELS = 256  # one for each power of two in the radius
_SLACK = 1 + 1e-9  # shortcuts must not decide a pair that rounding could


@inline
def _cell(position: float, cells_per_metre: float) -> int:
    return int(min(max(position * cells_per_metre + 2.0**40, 0.0), 2.0**41))


@inline
def _bucket(x: int, y: int, level: int, label: int, buckets: int) -> int:
    return ((x * 0x2545F4914F6CDD1D + y * 0x61C8864680B583EB + (level + label * 256) * 0x369DEA0F31A53F85) >> 32) & (
        buckets - 1
    )


@inline
def _reach(radius: float, other: float, spread: float) -> float:
    """The furthest that two centres can be apart with an IoU above the threshold."""
    return min(radius + other, max(radius, other) * spread)


@subroutine
def _exceeds(box: Footprint, other: Footprint, least_area: float) -> bool:
    return shared_area(box, other) > least_area


@inline
def _list_suppresses(
    entry: int,
    link: int,
    level: int,
    label: int,
    threshold: float,
    spread: float,
    box: np.ndarray,
    kept: np.ndarray,
    links: np.ndarray,
) -> bool:
    while entry:
        offset_x, offset_y = kept[entry, X] - box[X], kept[entry, Y] - box[Y]
        reach = _reach(box[_RADIUS], kept[entry, _RADIUS], spread)
        least_area = (box[_AREA] + kept[entry, _AREA]) * threshold / (1 + threshold)
        if (
            (offset_x * offset_x + offset_y * offset_y <= reach * reach)
            & (min(box[_AREA], kept[entry, _AREA]) > least_area)
            & (links[entry, _LABEL] == label)
            & (links[entry, _LEVEL] == level)
        ):
            other = kept[entry]
            if _exceeds(
                (box[X], box[Y], box[HALF_X], box[HALF_Y], box[COS], box[SIN]),
                (other[X], other[Y], other[HALF_X], other[HALF_Y], other[COS], other[SIN]),
                least_area * (1 + 1e-15),  # an IoU of exactly the threshold stays
            ):
                return True
        entry = links[entry, link]
    return False


@inline
def _level_suppresses(
    level: int,
    label: int,
    threshold: float,
    spread: float,
    box: np.ndarray,
    kept: np.ndarray,
    links: np.ndarray,
    summary: np.ndarray,
    buckets: np.ndarray,
) -> bool:
    if summary[_MAX_AREA] * _SLACK <= box[_AREA] * threshold or box[_AREA] * _SLACK <= summary[_MIN_AREA] * threshold:
        return False
    reach, scale = _reach(box[_RADIUS], summary[_MAX_RADIUS], spread), summary[_CELLS_PER_METRE]
    left, right = _cell(box[X] - reach, scale), _cell(box[X] + reach, scale) + 1
    near, far = _cell(box[Y] - reach, scale), _cell(box[Y] + reach, scale) + 1
    if float(right - left) * (far - near) >= summary[_COUNT]:
        latest = int(summary[_LATEST])
        return _list_suppresses(latest, _NEXT_IN_LEVEL, level, label, threshold, spread, box, kept, links)
    for x in range(left, right):
        for y in range(near, far):
            first = buckets[_bucket(x, y, level, label, len(buckets))]
            if _list_suppresses(first, _NEXT_IN_BUCKET, level, label, threshold, spread, box, kept, links):
                return True
    return False


@kernel
def _select(
    boxes: np.ndarray,
    labels: np.ndarray,
    threshold: float,
    order: np.ndarray,
    kept: np.ndarray,
    links: np.ndarray,
    levels: np.ndarray,
    buckets: np.ndarray,
) -> int:
    # The intersection's centroid lies within radius * (unshared area / shared area) of each centre.
    spread = min((1 - threshold) / threshold, 2.0) * _SLACK + 1e-6
    count, lowest, highest = 0, _LEVELS, -1
    for rank in range(len(order)):
        if count + 1 == len(kept):
            break
        index = order[rank]
        label = labels[index] if len(labels) else 0
        box, length, width = kept[count + 1], boxes[index, 3], boxes[index, 4]
        box[X], box[Y], box[HALF_X], box[HALF_Y] = boxes[index, 0], boxes[index, 1], length / 2, width / 2
        box[COS], box[SIN] = math.cos(boxes[index, 6]), math.sin(boxes[index, 6])
        box[_RADIUS], box[_AREA] = math.sqrt(length * length + width * width) / 2, length * width
        for level in range(highest, lowest - 1, -1):
            if _level_suppresses(level, label, threshold, spread, box, kept, links, levels[level], buckets):
                break
        else:
            order[count] = index
            count += 1
            if box[_AREA] > 0:
                level = min(max(math.frexp(box[_RADIUS])[1] + _LEVELS // 2, 0), _LEVELS - 1)
                lowest, highest = min(lowest, level), max(highest, level)
                _file(count, level, label, spread, box, links[count], levels[level], buckets)
    return count


@inline
def _file(
    entry: int,
    level: int,
    label: int,
    spread: float,
    box: np.ndarray,
    links: np.ndarray,
    summary: np.ndarray,
    buckets: np.ndarray,
) -> None:
    if summary[_COUNT] == 0:
        summary[_MIN_AREA] = box[_AREA]
        summary[_CELLS_PER_METRE] = 1 / (2 * spread * box[_RADIUS])
    scale = summary[_CELLS_PER_METRE]
    bucket = _bucket(_cell(box[X], scale), _cell(box[Y], scale), level, label, len(buckets))
    links[_NEXT_IN_BUCKET], links[_NEXT_IN_LEVEL] = buckets[bucket], summary[_LATEST]
    links[_LABEL], links[_LEVEL] = label, level
    buckets[bucket] = summary[_LATEST] = entry
    summary[_COUNT] += 1
    summary[_MAX_RADIUS] = max(summary[_MAX_RADIUS], box[_RADIUS])
    summary[_MIN_AREA], summary[_MAX_AREA] = min(summary[_MIN_AREA], box[_AREA]), max(summary[_MAX_AREA], box[_AREA])


def suppress(boxes: np.ndarray, labels: np.ndarray, threshold: float, order: np.ndarray, limit: int) -> np.ndarray:
    """The first `limit` survivors of `order`, which is overwritten. Empty `labels` mean one class."""
    kept, links = np.empty((limit + 1, 8)), np.empty((limit + 1, 4), np.int64)
    levels, buckets = np.zeros((_LEVELS, 6)), np.zeros(2 << limit.bit_length(), np.int64)
    return order[: _select(boxes, labels, threshold, order, kept, links, levels, buckets)].copy()
