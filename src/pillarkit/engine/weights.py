"""Packs weights in the order in which the matrix product reads them."""

from collections.abc import Callable

import numpy as np

from pillarkit._cpu.blocks import aligned_floats
from pillarkit.engine.kernels.filters import transform_filters
from pillarkit.engine.kernels.layout import GROUP, PANEL
from pillarkit.engine.kernels.schemes import Scheme


def padded(channels: int) -> int:
    return -(-channels // GROUP) * GROUP


def pad_channels(array: np.ndarray, axes: int = 1) -> np.ndarray:
    """Pad the last `axes` axes with zeros, to whole groups."""
    extra = [(0, 0)] * (array.ndim - axes) + [(0, -side % GROUP) for side in array.shape[-axes:]]
    return np.pad(array, extra) if any(after for _, after in extra) else array


class WeightPacker:
    """Collects weights and returns their offsets. One array is filled at the end, so no second copy is held."""

    def __init__(self) -> None:
        self._size = 0
        self._fills: list[tuple[slice, Callable[[np.ndarray], object]]] = []

    def _reserve(self, size: int, fill: Callable[[np.ndarray], object]) -> int:
        start, self._size = self._size, self._size + size
        self._fills.append((slice(start, self._size), fill))
        return start

    def add_vector(self, values: np.ndarray) -> int:
        return self._reserve(padded(len(values)), lambda out: np.copyto(out, pad_channels(values)))

    def add_matrix(self, matrix: np.ndarray, panel: int = PANEL) -> int:
        """Add a matrix ``[inputs, outputs]``, stored as one panel ``[inputs, panel]`` after another."""
        return self._add_panels(pad_channels(matrix, 2)[None], np.float32, panel)

    def add_bytes(self, matrices: list[np.ndarray]) -> int:
        """Add integer matrices, stacked along their inputs."""
        matrix = np.concatenate([pad_channels(matrix, 2) for matrix in matrices]).astype(np.int8)
        return self._add_panels(matrix[None], np.int8, PANEL)

    def add_tiled(self, weights: tuple[np.ndarray, ...], scheme: Scheme) -> int:
        """Add a convolution's Winograd filters: for each panel, one matrix ``[inputs, PANEL]`` for each product."""
        parts = [pad_channels(weight, 2) for weight in weights]
        kernels = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)  # a copy would be held until `pack`
        transform = np.kron(scheme.filter, scheme.filter).astype(np.float32)
        matrices = kernels.reshape(-1, *kernels.shape[2:])
        return self._add_panels(matrices, np.int16 if scheme.integer else np.float32, PANEL, transform)

    def _add_panels(self, matrices: np.ndarray, dtype: type, panel: int, transform: np.ndarray | None = None) -> int:
        """Add matrices as panels. Integer weights of neighbouring inputs share the memory of one float32."""
        count, sharing = len(matrices if transform is None else transform), 4 // np.dtype(dtype).itemsize
        depth, width = matrices.shape[1] // sharing, matrices.shape[2]

        def fill(out: np.ndarray) -> None:
            for first in range(0, width, panel):
                shared = matrices[:, :, first : first + panel].reshape(len(matrices), depth, sharing, -1)
                values = shared.swapaxes(2, 3).reshape(len(matrices), -1)
                stored: np.ndarray = out[first * count * depth :].view(dtype)
                target = stored[: count * values.shape[1]].reshape(count, -1)
                if transform is not None:
                    taps, values = np.array(values, np.float32, order="C"), np.empty(target.shape, np.float32)
                    transform_filters(transform, taps, values)
                target[:] = values

        return self._reserve(count * depth * width, fill)

    def pack(self) -> np.ndarray:
        weights = aligned_floats(self._size)
        while self._fills:
            span, fill = self._fills.pop()
            fill(weights[span])
        return weights
