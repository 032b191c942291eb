"""A one-layer encoder's forward and backward passes on the CPU, as kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pillarkit._cpu.jit import inline, kernel
from pillarkit._cpu.simd import fma, load, maximum, splat, store, true_bits, where

LANES = 16  # the channels must be a multiple of this


class LinearMaximum(torch.autograd.Function):
    """Each pillar's maximum of ``weight @ point``, without storing the products."""

    @staticmethod
    def forward(context: Any, weight: Tensor, features: Tensor, pillars: Tensor, count: int) -> Tensor:
        weight, best = weight.detach().T.contiguous(), torch.full((count, len(weight)), -torch.inf)
        _maxima(features.numpy(), pillars.numpy(), weight.numpy(), best.numpy())
        context.save_for_backward(features, pillars, weight, best)
        return best

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, pillars, weight, best = (tensor.detach().numpy() for tensor in context.saved_tensors)
        result = np.zeros_like(weight)
        _weight_gradient(
            features, pillars, weight, best, gradient.clone(memory_format=torch.contiguous_format).numpy(), result
        )
        return torch.from_numpy(result).T, None, None, None


@inline
def _products(features: np.ndarray, point: int, weight: np.ndarray, channel: int) -> Any:
    total = splat(np.float32(0), LANES)
    for term in range(len(weight)):
        total = fma(features[point, term], load(weight, term * weight.shape[1] + channel, LANES), total)
    return total


@kernel
def _maxima(features: np.ndarray, pillars: np.ndarray, weight: np.ndarray, best: np.ndarray) -> None:
    channels = weight.shape[1]
    for point in range(len(features)):
        for channel in range(0, channels, LANES):
            at = pillars[point] * channels + channel
            store(best, at, maximum(_products(features, point, weight, channel), load(best, at, LANES)))


@kernel
def _weight_gradient(
    features: np.ndarray,
    pillars: np.ndarray,
    weight: np.ndarray,
    best: np.ndarray,
    gradient: np.ndarray,
    out: np.ndarray,
) -> None:
    """The first point to reach a maximum uses up its `gradient`."""
    channels = weight.shape[1]
    for point in range(len(features)):
        for channel in range(0, channels, LANES):
            at = pillars[point] * channels + channel
            left = load(gradient, at, LANES)
            share = where(_products(features, point, weight, channel) >= load(best, at, LANES), left, 0)
            if not true_bits(share * share > 0):  # most points of a crowded pillar reach no maximum
                continue
            store(gradient, at, left - share)
            for term in range(len(weight)):
                row = term * channels + channel
                store(out, row, fma(features[point, term], share, load(out, row, LANES)))
