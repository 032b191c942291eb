"""Upper bounds on the class logits, which cost half as much as the logits.

The last upsampling and the class projection run on every cell that a pillar reaches, but matter only where a score
can pass. So the upsampling first runs in int8, with the largest error that this can cause added to the result. The
float32 layers then run only where that bound passes, and the candidates are exactly those of the float32 network.

For a cell's input ``x = rounded + e`` and weights ``W = rounded + D``, the hidden values are wrong by at most
``|e| |W| + |rounded x| |D|`` in the Euclidean and spectral norms. A ReLU makes no error larger, and the projection
multiplies it by at most the norm of each logit's weights. All norms are taken with the columns of W scaled alike.
"""

from dataclasses import replace

import numpy as np

from pillarkit._cpu.target import DOT
from pillarkit.engine.kernels.filters import transform_filters
from pillarkit.engine.kernels.layout import GROUP
from pillarkit.engine.layers import Convolution, Layer, Parts, Rounded, UpperBound
from pillarkit.engine.weights import pad_channels, padded

PAYS = DOT in ("vnni", "sdot")  # other byte products are no faster than float ones that skip zeros
_MIN_WEIGHTS = 64 * 128  # input times hidden channels; a smaller layer saves less than the second pass costs
_SQUARINGS = 2
# For the rounding of float32 itself, in both passes: a share of the input's norm, and a constant in logits.
_FLOAT_ERROR, _LOGIT_MARGIN = 1e-4, 1e-2


def upper_bounds(score_terms: Parts) -> Parts | None:
    """Return terms whose sum is at least that of `score_terms`, or None if they would be no faster."""
    bounds = tuple(_bound(term) if isinstance(term, Convolution) and _gains(term) else term for term in score_terms)
    return None if bounds == score_terms else bounds


def _gains(term: Convolution) -> bool:
    if not PAYS or term.projection is None or term.weight_scales is not None or len(term.sources) > 1:
        return False
    weight = term.weights[0]
    return term.sources[0].relu and weight[0, 0].size >= _MIN_WEIGHTS and bool(np.isfinite(weight).all())


def _bound(term: Convolution) -> Layer:
    assert term.projection is not None
    (source,), (weight,) = term.sources, term.weights
    scales = np.abs(weight).max(axis=(0, 1, 2)).clip(min=1e-20) / 127
    whole = np.rint(weight / scales)
    lengths = np.sqrt(np.square(weight / scales).sum(axis=2).mean(axis=(0, 1))).clip(min=1) * scales
    of_weights, of_errors = (_spectral_norm(values / lengths) for values in (weight, weight - whole * scales))
    rounded = Rounded(
        shape=source.shape,
        sources=(source,),
        bias=np.zeros(GROUP + padded(source.channels) // 4, np.float32),
        scales=(np.array([of_weights, of_errors + _FLOAT_ERROR * of_weights], np.float32),),
    )
    projection = term.projection
    return UpperBound(
        shape=term.shape,
        sources=(rounded,),
        taps=term.taps,
        relu=term.relu,
        bias=term.bias,
        weights=(whole,),
        weight_scales=scales,
        projection=replace(projection, bias=projection.bias + np.float32(_LOGIT_MARGIN)),
        gains=np.sqrt(np.square(projection.weights[0][0, 0] * lengths[:, None]).sum(axis=0)),
    )


def _spectral_norm(weight: np.ndarray) -> float:
    """Return an upper bound on the spectral norm of every tap's matrix, from the trace of a power of its square."""
    norms = []
    for matrix in pad_channels(weight.reshape(-1, *weight.shape[2:]), 2):
        size = float(np.sqrt(np.square(matrix).sum())) or 1.0
        power = (matrix / size).astype(np.float32)
        for _ in range(1 + _SQUARINGS):
            square = np.empty((power.shape[1],) * 2, np.float32)
            transform_filters(np.ascontiguousarray(power.T), np.ascontiguousarray(power), square)
            power = square
        norms.append(size * float(np.square(power, dtype=np.float64).sum()) ** (1 / 2 ** (2 + _SQUARINGS)))
    return 1.01 * max(norms)
