"""The pillar encoder as a module to train."""

import torch
from torch import Tensor, nn

from pillarkit.model import Encoder
from pillarkit.model.networks import NORM_EPSILON
from pillarkit.torch.encoder import run_layers, with_floor
from pillarkit.torch.network import BATCH_NORM_MOMENTUM
from pillarkit.train.linear_maximum import LANES, LinearMaximum

_STATISTICS_SAMPLE = 8192  # points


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

        def maxima(values: Tensor) -> Tensor:
            index = pillars[:, None].expand_as(values)
            return values.new_zeros(len(full), values.shape[1]).scatter_reduce(0, index, values, "amax")

        layers = self._layers(features if self.training and len(features) > 1 else None)
        weight, bias = layers[0]
        if len(layers) == 1 and features.device.type == "cpu" and len(bias) % LANES == 0:
            best, padding = LinearMaximum.apply(weight, features, pillars, len(full)) + bias, bias
        else:
            best, padding = run_layers(layers, features, pillars, full, maxima)
        if self.floor is not None and not any(self._encoder.padding_floor or ()):
            return best.relu()  # the same as a floor of zeros, and quicker
        return with_floor(best, padding if self.floor is None else self.floor, full)

    def _layers(self, features: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """Weights and biases. The norm uses the statistics of `features`, or without them its running ones."""
        return [self._first_layer(features), *list(zip(self.weights, self.biases, strict=True))[1:]]

    def _first_layer(self, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """The layer is linear, so its outputs' statistics follow from its inputs', and the norm folds into it."""
        weight, bias, mean, covariance = self.weights[0], self.biases[0], self.mean, self.covariance
        if not self._fresh:
            return weight, bias
        if features is not None:
            some = features[:: len(features) // _STATISTICS_SAMPLE + 1]
            mean, covariance = some.mean(0), some.T.cov(correction=0).reshape(self.covariance.shape)
            self.mean.lerp_(mean, BATCH_NORM_MOMENTUM)
            self.covariance.lerp_(covariance, BATCH_NORM_MOMENTUM)
        # Offsets within a pillar are centimetres and coordinates tens of metres; all should start with a say.
        weight = weight * (covariance.diagonal() + 1e-3).rsqrt()
        weight = weight * (self.gamma * (((weight @ covariance) * weight).sum(1) + NORM_EPSILON).rsqrt())[:, None]
        return weight, bias - weight @ mean

    def export(self) -> Encoder:
        return self._encoder.replace(layers=[{"weight": w.tolist(), "bias": b.tolist()} for w, b in self._layers(None)])
