"""How maps and weights are rounded to integers, for accelerators and for the sparse engine alike.

Most of a map is background, where each channel holds one constant. An error in that is the same in every cell, and adds
up in the next layer where others cancel. So steps make the constant a whole number, and biases take up what is left.
"""

import math
from collections.abc import Sequence

import numpy as np

LARGEST_WEIGHT = 127
_QUIET = 0.25  # of the median peak: room for a channel that the calibration scans hardly woke


def channel_steps(peaks: np.ndarray, background: np.ndarray, top: int, headroom: float = 1) -> np.ndarray:
    """What one code stands for in each channel, of the codes 0 to `top`. No channel's peak is clipped."""
    usual = np.median(peaks[peaks > 0]) if peaks.any() else 1.0
    steps = np.maximum(peaks, _QUIET * usual).astype(np.float64) * headroom / top
    codes = background / steps
    return np.where(codes * headroom >= 1, background / np.maximum(np.floor(codes), 1), steps)


def round_weights(weight: np.ndarray, periods: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """``[rows, columns, inputs, outputs]`` as whole numbers, and a scale for each output.

    Neighbouring cells are alike, so the taps that meet in one output cell keep their sum. `periods` are the strides
    of a transposed convolution, and otherwise ones.
    """
    largest = np.abs(weight).max(axis=(0, 1, 2))
    scales = np.where(largest > 1e-30, largest / LARGEST_WEIGHT, 1).astype(np.float32)
    values = (weight / scales).astype(float).round(3)  # so that the largest weight is whole, and stays the largest
    for y, x in np.ndindex(*np.minimum(periods, weight.shape[:2])):
        phase = values[y :: periods[0], x :: periods[1]]
        phase[:] = _round_keeping_sums(phase.reshape(-1, *phase.shape[2:])).reshape(phase.shape)
    return values, scales


def background_response(background: np.ndarray, weight: np.ndarray, periods: Sequence[int]) -> np.ndarray:
    """What `weight` adds to each output over the `background`, on average."""
    return background @ weight.sum(axis=(0, 1)) / math.prod(periods)


def _round_keeping_sums(values: np.ndarray) -> np.ndarray:
    """Round down, then up again those with the largest fractions until the first axis has its own rounded sum."""
    low = np.floor(values)
    ranks = (low - values).argsort(axis=0).argsort(axis=0)
    return low + (ranks < (values - low).sum(axis=0).round())
