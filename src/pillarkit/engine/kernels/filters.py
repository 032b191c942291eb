"""Winograd's filter transform, done once when a model is loaded.

It is no BLAS product, since the last digits of those depend on the thread count, and their threads spin for a while
afterwards and hold up the first scans.
"""

import numpy as np

from pillarkit._cpu.jit import kernel
from pillarkit._cpu.simd import fma, load, splat, store
from pillarkit.engine.kernels.layout import GROUP


@kernel
def transform_filters(transform: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
    """``out = transform @ taps``, whose rows are whole groups."""
    size = taps.shape[1]
    for product in range(len(transform)):
        for first in range(0, size, GROUP):
            total = splat(0, GROUP)
            for tap in range(len(taps)):
                total = fma(transform[product, tap], load(taps, tap * size + first, GROUP), total)
            store(out, product * size + first, total)
