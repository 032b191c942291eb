"""The interfaces of a runtime, which users may implement, and of a backend."""

import math
import numbers
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from pillarkit.core.checks import check_int
from pillarkit.model.heads.decoding import HeadMaps

_DTYPES = ("float32", "float16", "int8", "uint8", "int16", "uint16")


@dataclass(frozen=True, kw_only=True)
class TensorFormat:
    """How a runtime stores a map.

    Attributes:
        channels_last: ``[1, rows, columns, channels]`` and not ``[1, channels, rows, columns]``.
        dtype: float32, float16, or an integer type of 8 or 16 bits.
        scale, zero_point: For integers, a stored ``q`` stands for ``(q - zero_point) * scale``.
    """

    channels_last: bool = False
    dtype: DTypeLike = np.float32
    scale: float | None = None
    zero_point: int = 0

    def __post_init__(self) -> None:
        dtype = np.dtype(self.dtype)
        if dtype.name not in _DTYPES or not dtype.isnative:
            raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, got {dtype}")
        if dtype.kind == "f":
            if self.scale is not None or self.zero_point:
                raise ValueError(f"scale and zero_point are for integers, got them with {dtype}")
        elif not (isinstance(self.scale, numbers.Real) and 1e-30 < self.scale < math.inf):
            raise ValueError(f"scale must be a positive number for {dtype}, got {self.scale!r}")
        else:
            check_int("zero_point", self.zero_point, np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)

    def shape(self, channels: int, rows: int, columns: int) -> tuple[int, int, int, int]:
        """Return the shape that a map of this size has in this format."""
        return (1, rows, columns, channels) if self.channels_last else (1, channels, rows, columns)


class Runtime(Protocol):
    """Anything that runs the bird's-eye network: ``Detector(model, backend=runtime)``. Only `run` is required.

    It may also have:
        input_format: The canvas's `TensorFormat`. By default float32 with channels first.
        output_formats: One `TensorFormat` for each output, with the same default.
        allocate(shape, dtype): Return a C-contiguous array over memory that the device reads, to be scattered into.
            It is called once for each scan that is in flight at a time, perhaps while `run` is busy, and the
            arrays are used again and again.
        concurrent: True if `run` may be called from several threads at once, and the outputs for a canvas last until
            that canvas is run again. Otherwise calls take turns, and the outputs need only last until the next.
    """

    def run(self, canvas: np.ndarray) -> Sequence[np.ndarray]:
        """Return the maps in the order of ``model.description.head.outputs``. Leave `canvas` unchanged."""


class Backend(Protocol):
    def run(self, features: np.ndarray, coords: np.ndarray, threads: int) -> AbstractContextManager[HeadMaps]:
        """Take encoded pillars. Entering the block, on any thread, runs the network. The maps are valid inside it."""
