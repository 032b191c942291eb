"""Greedy non-maximum suppression against a hashed grid of the boxes kept so far.

Kept boxes are filed in levels by size and slenderness, each level on a grid that suits it. A candidate visits only
the levels whose shapes could pass the threshold with it, so a few huge boxes do not slow the small ones.
"""

import math
from typing import Any

import numpy as np

from pillarkit._cpu.iou import COS, HALF_X, HALF_Y, SIN, Footprint, X, Y, shared_area
from pillarkit._cpu.jit import inline, kernel, subroutine

_RADIUS, _AREA = 6, 7  # a kept box's row, after its footprint
_NEXT_IN_BUCKET, _NEXT_IN_LEVEL, _LABEL, _LEVEL = range(4)  # its links; boxes count from 1, and 0 ends a list
_COUNT, _LATEST, _MAX_RADIUS, _MAX_WIDTH, _MIN_AREA, _MAX_AREA, _CELLS_PER_METRE, _USED = range(8)  # a level's row
_SIZES, _ASPECTS = 48, 8  # powers of two; the outermost levels take whatever lies beyond
_LEVELS = _SIZES * _ASPECTS
_SLACK = 1 + 1e-9  # shortcuts must not decide a pair that rounding could


@inline
def _cell(position: float, cells_per_metre: float) -> int:
    return int(min(max(position * cells_per_metre + 2.0**40, 0.0), 2.0**41))


@inline
def _bucket(x: int, y: int, level: int, label: int, buckets: int) -> int:
    mixed = x * 0x2545F4914F6CDD1D + y * 0x61C8864680B583EB + (level + label * _LEVELS) * 0x369DEA0F31A53F85
    return (mixed >> 32) & (buckets - 1)


@inline
def _reach(radius: float, other: float, spread: float) -> float:
    """The furthest that two centres can be apart with an IoU above the threshold."""
    return min(radius + other, max(radius, other) * spread)


@inline
def _footprint(row: np.ndarray) -> Footprint:
    return row[X], row[Y], row[HALF_X], row[HALF_Y], row[COS], row[SIN]


@inline
def _hull_overlap(a: Footprint, b: Footprint, cos: float, sin: float) -> float:
    """The area that b shares with a's bounding box in b's frame: a cheap limit on what they share."""
    x, y = a[X] - b[X], a[Y] - b[Y]
    along = b[HALF_X] + a[HALF_X] * cos + a[HALF_Y] * sin - abs(x * b[COS] + y * b[SIN])
    across = b[HALF_Y] + a[HALF_X] * sin + a[HALF_Y] * cos - abs(y * b[COS] - x * b[SIN])
    return min(max(along, 0.0), 2 * b[HALF_X]) * min(max(across, 0.0), 2 * b[HALF_Y])


@subroutine
def _share_more_than(a: Footprint, b: Footprint, area: float) -> bool:
    cos, sin = abs(a[COS] * b[COS] + a[SIN] * b[SIN]), abs(a[SIN] * b[COS] - a[COS] * b[SIN])
    # Each box lies in a strip along either of its axes, and crossing strips share a parallelogram.
    possible = (
        (4 * _SLACK * min(a[HALF_X] * b[HALF_X], a[HALF_Y] * b[HALF_Y]) > area * sin)
        & (4 * _SLACK * min(a[HALF_X] * b[HALF_Y], a[HALF_Y] * b[HALF_X]) > area * cos)
        & (_SLACK * min(_hull_overlap(a, b, cos, sin), _hull_overlap(b, a, cos, sin)) > area)
    )
    return possible and shared_area(a, b) > area * (1 + 1e-15)  # an IoU of exactly the threshold stays


@inline
def _list_suppresses(entry: int, link: int, level: int, query: Any, kept: np.ndarray, links: np.ndarray) -> bool:
    box, label, threshold, spread = query
    fraction = threshold / (1 + threshold)
    while entry:
        other = kept[entry]
        x, y, reach = other[X] - box[X], other[Y] - box[Y], _reach(box[_RADIUS], other[_RADIUS], spread)
        least_area = (box[_AREA] + other[_AREA]) * fraction
        if (
            (x * x + y * y <= reach * reach)
            & (min(box[_AREA], other[_AREA]) > least_area)
            & (links[entry, _LABEL] == label)
            & (links[entry, _LEVEL] == level)
        ) and _share_more_than(_footprint(box), _footprint(other), least_area):
            return True
        entry = links[entry, link]
    return False


@inline
def _level_suppresses(
    level: int, summary: np.ndarray, query: Any, kept: np.ndarray, links: np.ndarray, buckets: np.ndarray
) -> bool:
    box, label, threshold, spread = query
    # Two boxes share at most either's area, or the width of one times the diagonal of the other.
    by_sides = min(4 * min(box[HALF_X], box[HALF_Y]) * summary[_MAX_RADIUS], 2 * summary[_MAX_WIDTH] * box[_RADIUS])
    if min(by_sides, box[_AREA], summary[_MAX_AREA]) * _SLACK <= max(box[_AREA], summary[_MIN_AREA]) * threshold:
        return False
    reach, scale = _reach(box[_RADIUS], summary[_MAX_RADIUS], spread), summary[_CELLS_PER_METRE]
    left, right = _cell(box[X] - reach, scale), _cell(box[X] + reach, scale) + 1
    near, far = _cell(box[Y] - reach, scale), _cell(box[Y] + reach, scale) + 1
    if 2.0 * (right - left) * (far - near) >= summary[_COUNT]:
        return _list_suppresses(int(summary[_LATEST]), _NEXT_IN_LEVEL, level, query, kept, links)
    for x in range(left, right):
        for y in range(near, far):
            first = np.int64(buckets[_bucket(x, y, level, label, len(buckets))])
            if _list_suppresses(first, _NEXT_IN_BUCKET, level, query, kept, links):
                return True
    return False


@inline
def _level_of(length: float, width: float) -> int:
    long, short = math.frexp(max(length, width))[1], math.frexp(min(length, width))[1]
    return min(max(long + _SIZES // 2, 0), _SIZES - 1) * _ASPECTS + min(max(long - short, 0), _ASPECTS - 1)


@inline
def _file(entry: int, level: int, summary: np.ndarray, query: Any, links: np.ndarray, buckets: np.ndarray) -> None:
    box, label, _, spread = query
    if summary[_COUNT] == 0:
        summary[_MIN_AREA], summary[_CELLS_PER_METRE] = box[_AREA], 1 / (spread * box[_RADIUS])
    scale = summary[_CELLS_PER_METRE]
    bucket = _bucket(_cell(box[X], scale), _cell(box[Y], scale), level, label, len(buckets))
    links[_NEXT_IN_BUCKET], links[_NEXT_IN_LEVEL] = buckets[bucket], summary[_LATEST]
    links[_LABEL], links[_LEVEL] = label, level
    buckets[bucket] = summary[_LATEST] = entry
    summary[_COUNT] += 1
    summary[_MAX_RADIUS] = max(summary[_MAX_RADIUS], box[_RADIUS])
    summary[_MAX_WIDTH] = max(summary[_MAX_WIDTH], 2 * min(box[HALF_X], box[HALF_Y]))
    summary[_MIN_AREA], summary[_MAX_AREA] = min(summary[_MIN_AREA], box[_AREA]), max(summary[_MAX_AREA], box[_AREA])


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
    count, in_use, used = 0, levels[:, _USED], 0
    for rank in range(len(order)):
        if count + 1 == len(kept):
            break
        index = order[rank]
        box, length, width = kept[count + 1], boxes[index, 3], boxes[index, 4]
        box[X], box[Y], box[HALF_X], box[HALF_Y] = boxes[index, 0], boxes[index, 1], length / 2, width / 2
        box[COS], box[SIN] = math.cos(boxes[index, 6]), math.sin(boxes[index, 6])
        box[_RADIUS], box[_AREA] = math.sqrt(length * length + width * width) / 2, length * width
        query, own = (box, labels[index] if len(labels) else 0, threshold, spread), _level_of(length, width)
        for turn in range(-1, used):  # its own level first, as the likeliest to suppress it
            level = own if turn < 0 else int(in_use[turn])
            if (turn < 0 or level != own) and _level_suppresses(level, levels[level], query, kept, links, buckets):
                break
        else:
            order[count] = index
            count += 1
            if box[_AREA] > 0:
                if levels[own, _COUNT] == 0:
                    in_use[used] = own
                    used += 1
                _file(count, own, levels[own], query, links[count], buckets)
    return count


def suppress(boxes: np.ndarray, labels: np.ndarray, threshold: float, order: np.ndarray, limit: int) -> np.ndarray:
    """The first `limit` survivors of `order`, which is overwritten. Empty `labels` mean one class."""
    kept, links = np.empty((limit + 1, 8)), np.empty((limit + 1, 4), np.int64)
    levels, buckets = np.zeros((_LEVELS, 8)), np.zeros(2 << limit.bit_length(), np.int32)
    return order[: _select(boxes, labels, threshold, order, kept, links, levels, buckets)].copy()
