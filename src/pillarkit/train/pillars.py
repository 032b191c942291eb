"""The pillar encoder in torch, on a flat list of points: no padded tensor is made."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor, nn

from pillarkit._cpu.jit import inline, kernel
from pillarkit._cpu.simd import fma, load, maximum, splat, store
from pillarkit._cpu.voxelize import bin_points
from pillarkit._features import DISTANCE, FROM_CENTER, FROM_MEAN, RAW, feature_table
from pillarkit.model import Description, Encoder

_LANES = 16
_EPSILON, _MOMENTUM = 1e-3, 0.02


class PillarPoints(NamedTuple):
    features: np.ndarray  # float32 [N, K]
    pillars: np.ndarray  # int64 [N], each point's pillar
    cells: np.ndarray  # int64 [V], row * columns + column
    full: np.ndarray  # bool [V]


def gather_pillars(points: np.ndarray, description: Description, max_pillars: int) -> PillarPoints:
    """The encoder's inputs for the points that detection would keep."""
    grid, limit = description.grid.cells(), description.grid.max_points
    bins = bin_points(points, grid, limit, max_pillars)
    kept = bins.point_voxel >= 0
    if bins.dropped.over_point_cap:
        order = np.argsort(bins.point_voxel, kind="stable")
        ordered = bins.point_voxel[order]
        kept[order[limit:][ordered[limit:] == ordered[:-limit]]] = False
    columns, pillars = points.compress(kept, axis=0).T, bins.point_voxel.compress(kept).astype(np.intp)

    table = feature_table(description.encoder.features, description.encoder.point_fields)
    features = np.empty((len(pillars), len(table)), np.float32)
    for channel, (kind, column) in enumerate(table.tolist()):
        if kind == RAW:
            features[:, channel] = columns[column]
        elif kind == FROM_MEAN:
            means = np.bincount(pillars, columns[column], len(bins.counts)) / bins.counts
            features[:, channel] = columns[column] - means.astype(np.float32).take(pillars)
        elif kind == FROM_CENTER:
            centers = bins.coords[:, 2 - column].astype(np.float32) * grid.bounds[1, column] + grid.bounds[3, column]
            features[:, channel] = columns[column] - centers.take(pillars)
        else:
            features[:, channel] = np.linalg.norm(columns[:3].T if kind == DISTANCE else features[:, :3], axis=1)
    cells = bins.coords[:, 1].astype(np.intp) * grid.shape[0] + bins.coords[:, 2]
    return PillarPoints(features, pillars, cells, bins.counts == limit)


class TrainableEncoder(nn.Module):
    """An `Encoder` as a module. A `fresh` one has a batch norm in its first layer, which `export` folds away."""

    def __init__(self, encoder: Encoder, fresh: bool) -> None:
        super().__init__()
        self._encoder, self._fresh = encoder, fresh
        self.weights = nn.ParameterList(torch.tensor(layer.weight) for layer in encoder.layers)
        self.biases = nn.ParameterList(torch.tensor(layer.bias) for layer in encoder.layers)
        inputs = len(encoder.features)
        self.gamma = nn.Parameter(torch.ones(len(encoder.layers[0].bias)), requires_grad=fresh)
        self.mean: Tensor
        self.covariance: Tensor
        self.floor: Tensor | None
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("covariance", torch.eye(inputs))
        self.register_buffer("floor", None if encoder.padding_floor is None else torch.tensor(encoder.padding_floor))

    def forward(self, features: Tensor, pillars: Tensor, full: Tensor) -> Tensor:
        """``[V, channels]`` from the first, second and last field of `PillarPoints`."""
        weight, bias = self._first_layer(features if self.training and len(features) > 1 else None)
        if len(self.weights) == 1 and features.device.type == "cpu" and len(bias) % _LANES == 0:
            best, padding = _LinearMaximum.apply(weight, features, pillars, len(full)) + bias, bias
        else:
            best, padding = self._layers(weight, bias, features, pillars, full)
        floor = padding if self.floor is None else self.floor
        if self.floor is not None and not any(self._encoder.padding_floor or ()):
            return best.relu()
        return torch.maximum(best, floor.relu() * ~full[:, None])

    def _layers(
        self, weight: Tensor, bias: Tensor, features: Tensor, pillars: Tensor, full: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each pillar's maximum over its points, and what a slot of padding gives."""
        values, padding = nn.functional.linear(features, weight, bias).relu(), bias.relu().expand(len(full), -1)

        def maxima(values: Tensor) -> Tensor:
            index = pillars[:, None].expand_as(values)
            return values.new_zeros(len(full), values.shape[1]).scatter_reduce(0, index, values, "amax")

        for layer in list(zip(self.weights, self.biases, strict=True))[1:]:
            best = torch.maximum(maxima(values), padding * ~full[:, None])
            values = nn.functional.linear(torch.cat([values, best[pillars]], 1), *layer).relu()
            padding = nn.functional.linear(torch.cat([padding, best], 1), *layer).relu()
        return maxima(values), padding

    def _first_layer(self, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """The layer is linear, so its outputs' statistics follow from its inputs', and the norm folds into it."""
        weight, bias, mean, covariance = self.weights[0], self.biases[0], self.mean, self.covariance
        if not self._fresh:
            return weight, bias
        if features is not None:
            some = features[:: len(features) // 8192 + 1]
            mean, covariance = some.mean(0), some.T.cov(correction=0).reshape(self.covariance.shape)
            self.mean.lerp_(mean, _MOMENTUM)
            self.covariance.lerp_(covariance, _MOMENTUM)
        # Offsets within a pillar are centimetres and coordinates tens of metres; all should start with a say.
        weight = weight * (covariance.diagonal() + 1e-3).rsqrt()
        weight = weight * (self.gamma * (((weight @ covariance) * weight).sum(1) + _EPSILON).rsqrt())[:, None]
        return weight, bias - weight @ mean

    def export(self) -> Encoder:
        layers = [self._first_layer(None), *list(zip(self.weights, self.biases, strict=True))[1:]]
        return self._encoder.replace(layers=[{"weight": w.tolist(), "bias": b.tolist()} for w, b in layers])


class _LinearMaximum(torch.autograd.Function):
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


@intrinsic
def _where_reached(typing: Any, values: Any, limits: Any, amounts: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", args[0], args[1]), args[2], args[2].type(None))

    return values(values, values, values), emit


@inline
def _products(features: np.ndarray, point: int, weight: np.ndarray, channel: int) -> Any:
    total = splat(np.float32(0), _LANES)
    for term in range(len(weight)):
        total = fma(features[point, term], load(weight, term * weight.shape[1] + channel, _LANES), total)
    return total


@kernel
def _maxima(features: np.ndarray, pillars: np.ndarray, weight: np.ndarray, best: np.ndarray) -> None:
    channels = weight.shape[1]
    for point in range(len(features)):
        for channel in range(0, channels, _LANES):
            at = pillars[point] * channels + channel
            store(best, at, maximum(_products(features, point, weight, channel), load(best, at, _LANES)))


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
        for channel in range(0, channels, _LANES):
            at = pillars[point] * channels + channel
            left = load(gradient, at, _LANES)
            share = _where_reached(_products(features, point, weight, channel), load(best, at, _LANES), left)
            store(gradient, at, left - share)
            for term in range(len(weight)):
                row = term * channels + channel
                store(out, row, fma(features[point, term], share, load(out, row, _LANES)))
