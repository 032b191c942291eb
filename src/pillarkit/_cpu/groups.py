"""Reduces the feature rows of each group in a stream of records from `hits.py`, and computes the gradient.

Channels are processed in blocks that stay in registers: four vectors at a time, then one, then a masked remainder.

A record that is kept for the gradient of a maximum may have more values after its points: the argmax in each channel
of each crowded group. The argmax of the other groups is computed again in the backward pass.
"""

from typing import Any

import numpy as np

from pillarkit._cpu.blocks import allocate, zeros
from pillarkit._cpu.hits import BOX, GROUPS, HEADER, LENGTH
from pillarkit._cpu.jit import inline, kernel, subroutine
from pillarkit._cpu.simd import (
    CACHE_LINE,
    HAS_FLOAT16,
    count_true,
    fill_zeros,
    full_like,
    lane,
    load,
    load_part,
    prefetch,
    store,
    store_part,
    where,
    zeros_for,
)
from pillarkit._cpu.target import LANES
from pillarkit._cpu.threads import run_range
from pillarkit.core.checks import read_only

MAX, MEAN, SUM = range(3)
_WIDE = 4 * LANES
_CROWDED, _PACKED = 4, LANES  # group sizes from which the argmax is kept, and from which it is scattered
_SLAB = 64  # the fewest channels that a thread takes in the backward pass
_REUSE = 64  # a slab of channels is copied if each point is in this many boxes


def as_stored(array: np.ndarray) -> np.ndarray:
    """View `array` in the type that kernels take it in. `simd.py` explains the 16-bit types."""
    if array.dtype != np.float16:
        return array
    return array.view(np.uint16) if HAS_FLOAT16 else array.astype(np.float32)


def from_stored(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype == np.uint16:
        return array.view(np.float16)
    return array if array.dtype == dtype else array.astype(dtype)


def computed_type(features: np.ndarray) -> type:
    return np.float64 if features.dtype == np.float64 else np.float32


@inline
def unpack(records: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cells, the counts and the points of the record that starts at `at`."""
    groups, body = records[at + GROUPS], records[at + HEADER : at + records[at + LENGTH]]
    return body[:groups], body[groups : 2 * groups], body[2 * groups :]


@inline
def _reduce(zero: Any, rest: Any, features: np.ndarray, channel: int, group: Any, mode: int, nothing: float) -> Any:
    points, first, last = group
    if mode == MAX:
        best = full_like(zero, -np.inf)
        for i in range(first, last):
            value = load_part(zero, features, points[np.uint64(i)] * features.shape[1] + channel, rest)
            best = where(value > best, value, best)
        return where(best > -np.inf, best, nothing)
    total = zero
    for i in range(first, last):
        total = total + load_part(zero, features, points[np.uint64(i)] * features.shape[1] + channel, rest)
    return total / (last - first) if mode == MEAN else total


@inline
def _maximum(zero: Any, rest: Any, features: np.ndarray, channel: int, group: Any) -> tuple[Any, Any]:
    """Return the largest value in each channel, and the point that has it."""
    points, first, last = group
    best, winner = full_like(zero, -np.inf), full_like(zero, -1)
    for i in range(first, last):
        point = points[np.uint64(i)]
        value = load_part(zero, features, point * features.shape[1] + channel, rest)
        winner = where(value > best, full_like(zero, point), winner)
        best = where(value > best, value, best)
    return best, winner


@kernel
def reduce_groups(
    records: np.ndarray, features: np.ndarray, mode: int, nothing: float, clear: bool, out: np.ndarray
) -> None:
    """Reduce each group into `out` [boxes, cells * channels]. The maximum of only NaN and -inf is `nothing`."""
    wide, narrow, channels = zeros_for(features, _WIDE), zeros_for(features, LANES), features.shape[1]
    at = 0
    while at < len(records):
        cells, counts, points = unpack(records, at)
        box, last = out[records[at + BOX]], 0
        if clear and len(cells) * channels < len(box):
            fill_zeros(box)
        for index in range(len(cells)):
            group, row, channel = (points, last, last + counts[index]), cells[index] * channels, 0
            last = group[2]
            while channel + _WIDE <= channels:
                store(box, row + channel, _reduce(wide, None, features, channel, group, mode, nothing))
                channel += _WIDE
            while channel + LANES <= channels:
                store(box, row + channel, _reduce(narrow, None, features, channel, group, mode, nothing))
                channel += LANES
            rest = channels - channel
            if rest > 0:
                store_part(box, row + channel, _reduce(narrow, rest, features, channel, group, mode, nothing), rest)
        at += records[at + LENGTH]


@inline
def _store_maximum(
    zero: Any, rest: Any, features: np.ndarray, channel: int, group: Any, values: Any, winners: Any
) -> None:
    best, winner = _maximum(zero, rest, features, channel, group)
    store_part(values[0], values[1] + channel, where(best > -np.inf, best, 0.0), rest)
    store_part(winners[0], winners[1] + channel, winner, rest)


@kernel
def _reduce_keeping_argmax(
    records: np.ndarray, features: np.ndarray, clear: bool, out: np.ndarray, noted: np.ndarray
) -> int:
    wide, narrow, channels = zeros_for(features, _WIDE), zeros_for(features, LANES), features.shape[1]
    at = used = 0
    while at < len(records):
        cells, counts, points = unpack(records, at)
        box, last, copy = out[records[at + BOX]], 0, noted[used:]
        if clear and len(cells) * channels < len(box):
            fill_zeros(box)
        record = records[at : at + records[at + LENGTH]]
        for i in range(len(record)):
            copy[i] = record[i]
        length = len(record)
        for index in range(len(cells)):
            group, values, channel = (points, last, last + counts[index]), (box, cells[index] * channels), 0
            last = group[2]
            while channel + _WIDE <= channels:
                _store_maximum(wide, None, features, channel, group, values, (copy, length))
                channel += _WIDE
            while channel + LANES <= channels:
                _store_maximum(narrow, None, features, channel, group, values, (copy, length))
                channel += LANES
            if channel < channels:
                _store_maximum(narrow, channels - channel, features, channel, group, values, (copy, length))
            length += channels * (counts[index] >= _CROWDED)
        copy[LENGTH] = length
        at, used = at + len(record), used + length
    return used


@kernel
def _count_crowded(records: np.ndarray) -> int:
    at = crowded = 0
    while at < len(records):
        counts = unpack(records, at)[1]
        for index in range(len(counts)):
            crowded += counts[index] >= _CROWDED
        at += records[at + LENGTH]
    return crowded


def reduce_and_keep(records: np.ndarray, features: np.ndarray, mode: int, clear: bool, out: np.ndarray) -> np.ndarray:
    """Run `reduce_groups` with a `nothing` of 0, and return the records that `spread_gradient` needs."""
    winners = _count_crowded(records) * features.shape[1] if mode == MAX else 0
    # Where the winners far outnumber the points, new memory for them costs more than finding them again.
    if not 0 < winners < min(2 * len(records), 2**31 - len(records)):
        reduce_groups(records, features, mode, 0.0, clear, out)
        return records.copy()
    noted = np.empty(len(records) + winners + features.shape[1], np.int32)
    return noted[: _reduce_keeping_argmax(records, features, clear, out, noted)]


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
                store_part(
                    box, cells[index] * channels + channel, _maximum(zero, rest, features, channel, group)[1], rest
                )
        at += records[at + LENGTH]


@inline
def _spread(
    zero: Any, rest: Any, grad: Any, features: np.ndarray, channel: int, group: Any, rule: Any, sums: np.ndarray
) -> None:
    """Add a group's gradient to its points. `rule` is the mode, and the offset of the kept argmax or 0."""
    (points, first, last), (mode, noted) = group, rule
    if mode == MAX:
        if noted:
            winner = load_part(zero, points, noted + channel, rest)
        else:
            winner = _maximum(zero, rest, features, channel, group)[1]
        for i in range(first, last):
            point = points[np.uint64(i)]
            at = point * features.shape[1] + channel
            total = load_part(zero, sums, at, rest)
            store_part(sums, at, where(winner == point, total + grad, total), rest)
        return
    if mode == MEAN:
        grad = grad * (1 / (last - first))
    for i in range(first, last):
        at = points[np.uint64(i)] * features.shape[1] + channel
        store_part(sums, at, load_part(zero, sums, at, rest) + grad, rest)


@inline
def _scatter_to_winners(
    winners: np.ndarray, grads: np.ndarray, row: int, begin: int, end: int, sums: np.ndarray
) -> None:
    for channel in range(begin, end):
        point = winners[np.uintp(channel)]
        if point >= 0:
            at = np.uintp(point), np.uintp(channel)
            sums[at] = sums[at] + lane(load(grads, row + channel, 1), 0)


@subroutine
def _all_can_win(features: np.ndarray) -> bool:
    zero, winning = zeros_for(features, LANES), 0
    for at in range(0, features.size, LANES):
        winning += count_true(load_part(zero, features, at, features.size - at) > -np.inf)
    return winning == features.size + -features.size % LANES


@kernel
def _spread_channels(
    begin: int,
    end: int,
    records: np.ndarray,
    starts: np.ndarray,
    features: np.ndarray,
    mode: int,
    grads: np.ndarray,
    channels: int,
    skipped: int,
    sums: np.ndarray,
) -> None:
    """Add up the gradient of the channels from `begin` to `end`.

    `features` and `sums` may hold only some of the `channels` of `grads`: those after the first `skipped`.
    """
    wide, narrow = zeros_for(features, _WIDE), zeros_for(features, LANES)
    # If no feature is NaN or -inf, a point alone in its cell wins every channel, and its features need not be read.
    groups = 0
    for start in starts:
        groups += records[start + GROUPS]
    lone_mode = SUM if mode != MAX or (2 * groups > len(features) and _all_can_win(features)) else MAX
    for box in range(len(starts)):
        cells, counts, points = unpack(records, starts[box])
        following = min(box + 1, len(starts) - 1)
        upcoming, last = unpack(records, starts[following])[0], 0
        winners = 0
        for index in range(len(cells) if mode == MAX else 0):
            winners += counts[index]
        for index in range(len(cells)):
            # Occupied cells are too scattered for the CPU to foresee, so the next box's are fetched meanwhile.
            ahead = following * grads.shape[1] + (upcoming[index] if index < len(upcoming) else 0) * channels + skipped
            group, channel = (points, last, last + counts[index]), begin
            row, last = box * grads.shape[1] + cells[index] * channels + skipped, group[2]
            noted = (winners + skipped) * ((mode == MAX) & (counts[index] >= _CROWDED) & (winners < len(points)))
            winners += channels * (noted > 0)
            if noted and counts[index] >= _PACKED:
                _scatter_to_winners(points[noted:], grads, row, begin, end, sums)
                continue
            rule = lone_mode if counts[index] == 1 else mode, noted
            while channel + _WIDE <= end:
                for offset in range(0, _WIDE, CACHE_LINE):
                    prefetch(grads, ahead + channel + offset)
                _spread(wide, None, load_part(wide, grads, row + channel, None), features, channel, group, rule, sums)
                channel += _WIDE
            while channel < end:
                rest = end - channel
                prefetch(grads, ahead + channel)
                grad = load_part(narrow, grads, row + channel, rest)
                _spread(narrow, rest, grad, features, channel, group, rule, sums)
                channel += LANES


@kernel
def _locate(records: np.ndarray, starts: np.ndarray) -> None:
    at = 0
    while at < len(records):
        starts[records[at + BOX]] = at
        at += records[at + LENGTH]


@kernel
def _narrow(sums: np.ndarray, out: np.ndarray) -> None:
    zero, rest = zeros_for(sums, LANES), sums.size % LANES
    for at in range(0, sums.size - rest, LANES):
        store(out, at, load(sums, at, LANES))
    store_part(out, sums.size - rest, load_part(zero, sums, sums.size - rest, rest), rest)


def spread_gradient(records: np.ndarray, features: np.ndarray, mode: int, grads: np.ndarray) -> np.ndarray:
    """Compute the gradient of `features` from that of the output of `reduce_groups`. Every box needs a record.

    Each thread takes some channels and adds up the boxes in order, so the result does not depend on the thread
    count.
    """
    starts = np.empty(len(grads), np.int64)
    _locate(records, starts)
    count, channels = features.shape
    sums = zeros(features.shape, computed_type(features))

    def in_place(start: int, stop: int) -> None:
        begin, end = start * _SLAB, min(stop * _SLAB, channels)
        _spread_channels(begin, end, records, starts, features, mode, grads, channels, 0, sums)

    def through_copies(start: int, stop: int) -> None:
        for begin in range(start * _SLAB, stop * _SLAB, _SLAB):
            columns = slice(begin, min(begin + _SLAB, channels))
            width = columns.stop - begin
            slab, slab_sums = allocate((count, width), features.dtype)[0], zeros((count, width), sums.dtype)
            slab[:] = features[:, columns]
            _spread_channels(0, width, records, starts, read_only(slab), mode, grads, channels, begin, slab_sums)
            sums[:, columns] = slab_sums

    # Where points are in many boxes, it pays to copy out a slab of channels that stays in the cache.
    share = through_copies if len(records) > _REUSE * count else in_place
    run_range(share, -(-channels // _SLAB), grain=30_000 // (len(records) + 1))
    if sums.dtype == features.dtype:
        return sums
    out = allocate(features.shape, features.dtype)[0]
    _narrow(sums, out)
    return out
