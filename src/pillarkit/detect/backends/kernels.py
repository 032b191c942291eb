"""Pillar features into a runtime's own number type, and onto a channels-first canvas."""

import numpy as np

from pillarkit._cpu.jit import kernel

_SMALLEST_NORMAL_HALF = 113 << 23  # these are the bits of float32 values
_LARGEST_HALF = 0x477FE000
_EXPONENT_SHIFT = 112 << 23


@kernel
def quantize(values: np.ndarray, scale: np.float32, most: np.float32, zero_point: np.int32, codes: np.ndarray) -> None:
    """As QuantizeLinear, for values that are not negative: at most `most` steps above the zero point."""
    for index in range(len(values)):
        steps = values[index] / scale
        codes[index] = np.int32(np.rint(steps if steps < most else most)) + zero_point


@kernel
def to_halves(values: np.ndarray, bits: np.ndarray, halves: np.ndarray) -> None:
    """The bits of the nearest finite float16, for values that are not negative. `bits` is their int32 view."""
    for index in range(len(values)):
        word = min(bits[index], np.int32(_LARGEST_HALF))
        normal = np.int32(word - _EXPONENT_SHIFT + 0xFFF + ((word >> 13) & 1)) >> 13
        tiny = np.int32(np.rint(min(values[index], np.float32(1)) * np.float32(2**24)))
        halves[index] = np.int32(normal) if word >= _SMALLEST_NORMAL_HALF else tiny


@kernel
def rewrite_planes(
    features: np.ndarray, order: np.ndarray, cells: np.ndarray, blank: np.ndarray, stale: np.ndarray, planes: np.ndarray
) -> None:
    """Put ``blank[channel]`` at `stale`, then ``features[order]`` at `cells`.

    Both lists ascend and a plane is finished before the next, so that each cache line is fetched once.
    """
    for channel in range(len(planes)):
        plane, empty = planes[channel], blank[channel]
        for index in range(len(stale)):
            plane[np.uintp(stale[index])] = empty
        for index in range(len(cells)):
            plane[np.uintp(cells[index])] = features[np.uintp(order[index]), channel]
