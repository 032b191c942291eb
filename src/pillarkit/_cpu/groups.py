"""Reduce the feature rows of each group in a stream of `hits` records, and the gradient of that.

Channels go through in blocks that stay in registers: four vectors at a time, then one, then a masked rest.
"""

from typing import Any

import numpy as np

from pillarkit._cpu.hits import BOX, GROUPS, HEADER, LENGTH
from pillarkit._cpu.jit import inline, kernel
from pillarkit._cpu.lanes import HAS_FLOAT16, full_like, load_like, store, where, zeros_for
from pillarkit._cpu.target import LANES
from pillarkit._cpu.threads import run_range

MAX, MEAN, SUM = range(3)
_WIDE = 4 * LANES
_SLAB = 64  # the fewest channels that a thread takes in the backward pass


def as_stored(array: np.ndarray) -> np.ndarray:
    """`array` in the type that kernels know it by; see `lanes`."""
    if array.dtype != np.float16:
        return array
    return array.view(np.uint16) if HAS_FLOAT16 else array.astype(np.float32)


def from_stored(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype == np.uint16:
        return array.view(np.float16)
    return array if array.dtype == dtype else array.astype(dtype)


@inline
def unpack(records: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A record's cells, counts and points."""
    groups, body = records[at + GROUPS], records[at + HEADER : at + records[at + LENGTH]]
    return body[:groups], body[groups : 2 * groups], body[2 * groups :]


@inline
def _reduce(zero: Any, rest: Any, features: np.ndarray, channel: int, group: Any, mode: int, nothing: float) -> Any:
    points, first, last = group
    if mode == MAX:
        best = full_like(zero, -np.inf)
        for i in range(first, last):
            value = load_like(zero, features, points[np.uint64(i)] * features.shape[1] + channel, rest)
            best = where(value > best, value, best)
        return where(best > -np.inf, best, nothing)
    total = zero
    for i in range(first, last):
        total = total + load_like(zero, features, points[np.uint64(i)] * features.shape[1] + channel, rest)
    return total / (last - first) if mode == MEAN else total


@inline
def _winners(zero: Any, rest: Any, features: np.ndarray, channel: int, group: Any) -> Any:
    points, first, last = group
    best, winner = full_like(zero, -np.inf), full_like(zero, -1)
    for i in range(first, last):
        point = points[np.uint64(i)]
        value = load_like(zero, features, point * features.shape[1] + channel, rest)
        winner = where(value > best, full_like(zero, point), winner)
        best = where(value > best, value, best)
    return winner


@kernel
def reduce_groups(
    records: np.ndarray, features: np.ndarray, mode: int, nothing: float, clear: bool, out: np.ndarray
) -> None:
    """Write into `out` [boxes, cells * channels]. A maximum of only NaN and -inf is `nothing`."""
    wide, narrow, channels = zeros_for(features, _WIDE), zeros_for(features, LANES), features.shape[1]
    at = 0
    while at < len(records):
        cells, counts, points = unpack(records, at)
        box, last = out[records[at + BOX]], 0
        if clear and len(cells) * channels < len(box):
            for i in range(len(box)):
                box[i] = 0
        for index in range(len(cells)):
            group, row, channel = (points, last, last + counts[index]), cells[index] * channels, 0
            last = group[2]
            while channel + _WIDE <= channels:
                store(box, row + channel, _reduce(wide, None, features, channel, group, mode, nothing), None)
                channel += _WIDE
            while channel + LANES <= channels:
                store(box, row + channel, _reduce(narrow, None, features, channel, group, mode, nothing), None)
                channel += LANES
            rest = channels - channel
            if rest > 0:
                store(box, row + channel, _reduce(narrow, rest, features, channel, group, mode, nothing), rest)
        at += records[at + LENGTH]


@kernel
def write_argmax(records: np.ndarray, features: np.ndarray, out: np.ndarray) -> None:
    """Write the winning point of each occupied cell and channel into `out` [boxes, cells * channels]."""
    zero, channels = zeros_for(features, LANES), features.shape[1]
    at = 0
    while at < len(records):
        cells, counts, points = unpack(records, at)
        box, last = out[records[at + BOX]], 0
        for index in range(len(cells)):
            group = points, last, last + counts[index]
            last = group[2]
            for channel in range(0, channels, LANES):
                rest = channels - channel
                store(box, cells[index] * channels + channel, _winners(zero, rest, features, channel, group), rest)
        at += records[at + LENGTH]


@inline
def _spread(
    zero: Any, rest: Any, grad: Any, features: np.ndarray, channel: int, group: Any, mode: int, sums: np.ndarray
) -> None:
    points, first, last = group
    if mode == MAX:
        winner = _winners(zero, rest, features, channel, group)
        for i in range(first, last):
            point = points[np.uint64(i)]
            at = point * features.shape[1] + channel
            total = load_like(zero, sums, at, rest)
            store(sums, at, where(winner == point, total + grad, total), rest)
        return
    if mode == MEAN:
        grad = grad * (1 / (last - first))
    for i in range(first, last):
        at = points[np.uint64(i)] * features.shape[1] + channel
        store(sums, at, load_like(zero, sums, at, rest) + grad, rest)


@kernel
def _spread_slabs(
    start: int,
    stop: int,
    records: np.ndarray,
    starts: np.ndarray,
    features: np.ndarray,
    mode: int,
    grads: np.ndarray,
    sums: np.ndarray,
) -> None:
    wide, narrow, channels = zeros_for(features, _WIDE), zeros_for(features, LANES), features.shape[1]
    begin, end = start * _SLAB, min(stop * _SLAB, channels)
    for box in range(len(starts)):
        cells, counts, points = unpack(records, starts[box])
        last = 0
        for index in range(len(cells)):
            group, channel = (points, last, last + counts[index]), begin
            row, last = box * grads.shape[1] + cells[index] * channels, group[2]
            while channel + _WIDE <= end:
                _spread(wide, None, load_like(wide, grads, row + channel, None), features, channel, group, mode, sums)
                channel += _WIDE
            while channel < end:
                rest = end - channel
                grad = load_like(narrow, grads, row + channel, rest)
                _spread(narrow, rest, grad, features, channel, group, mode, sums)
                channel += LANES


@kernel
def _locate(records: np.ndarray, starts: np.ndarray) -> None:
    at = 0
    while at < len(records):
        starts[records[at + BOX]] = at
        at += records[at + LENGTH]


@kernel
def _narrow(sums: np.ndarray, out: np.ndarray) -> None:
    zero = zeros_for(sums, LANES)
    for at in range(0, sums.size, LANES):
        store(out, at, load_like(zero, sums, at, sums.size - at), sums.size - at)


def spread_gradient(records: np.ndarray, features: np.ndarray, mode: int, grads: np.ndarray) -> np.ndarray:
    """The gradient of `features`, given that of the output of `reduce_groups` and a record for every box.

    Threads share out channels, and each adds up boxes in their order, so the result never depends on the threads.
    """
    starts = np.empty(len(grads), np.int64)
    _locate(records, starts)
    sums = np.zeros(features.shape, np.float64 if features.dtype == np.float64 else np.float32)
    slabs = -(-features.shape[1] // _SLAB)
    run_range(_spread_slabs, slabs, records, starts, features, mode, grads, sums, grain=30_000 // (len(records) + 1))
    if sums.dtype == features.dtype:
        return sums
    out = np.empty(features.shape, features.dtype)
    _narrow(sums, out)
    return out
