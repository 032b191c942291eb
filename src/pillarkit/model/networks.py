"""The networks that pillarkit builds itself, as ONNX graphs with seeded weights.

A training checkpoint knows each weight by its place in the graph, so the layers and their order must not change.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from pillarkit.model.graphs import GraphBuilder

NORM_EPSILON = 1e-3
STANDARD_WIDTHS = (64, 128, 256)
_PRIOR = 0.01  # every class score starts here, as the focal loss needs


class NetworkBuilder:
    """Appends layers, each with a batch norm and a ReLU. Maps are known by name, and the first is `source`.

    The values are those to start training from. For others, override the methods named ``initial_``.
    """

    def __init__(self, channels: int, seed: int, source: str = "bev") -> None:
        self.source, self.rng = source, np.random.default_rng(seed)
        self._graph, self._channels = GraphBuilder(), {source: channels}

    def conv(self, source: str, channels: int, stride: int = 1, repeat: int = 1) -> str:
        """3x3 convolutions. Only the first has the stride."""
        for _ in range(repeat):
            weight = self.initial_weight((channels, self._channels[source], 3, 3), 9 * self._channels[source])
            source, stride = self._layer("Conv", source, weight, channels, stride, pad=1), 1
        return source

    def dense(self, source: str, channels: int, shape: tuple[int, int] = (1, 1)) -> str:
        """A fully connected layer over a map of `shape`."""
        inputs = self._channels[source]
        weight = self.initial_weight((channels, inputs, *shape), inputs * math.prod(shape))
        return self._layer("Conv", source, weight, channels, stride=1)

    def up(self, source: str, channels: int, stride: int, plus: str | None = None) -> str:
        """A transposed convolution. The map `plus` is added before the ReLU."""
        weight = self.initial_weight((self._channels[source], channels, stride, stride), self._channels[source])
        return self._layer("ConvTranspose", source, weight, channels, stride, plus=plus)

    def concat(self, *sources: str) -> str:
        return self._node("Concat", list(sources), sum(self._channels[name] for name in sources), axis=1)

    def heads(self, source: str, outputs: Mapping[str, int]) -> onnx.ModelProto:
        """End with plain 1x1 convolutions that have these names and channels."""
        for name, channels in outputs.items():
            weight, bias = self.initial_head(name, (channels, self._channels[source], 1, 1))
            self._node("Conv", [source, weight, bias], channels, name, kernel_shape=[1, 1])
        return self._graph.model(self.source, self._channels[self.source], dict(outputs))

    def initial_weight(self, shape: tuple[int, ...], fan_in: int) -> np.ndarray:
        return self.rng.normal(0, math.sqrt(2 / fan_in), shape)

    def initial_norm(self, operator: str, weight: np.ndarray, stride: int) -> tuple[np.ndarray, ...]:
        """Gamma, beta, mean and variance for the norm after this convolution."""
        channels = weight.shape[operator == "ConvTranspose"]
        return np.ones(channels), np.zeros(channels), np.zeros(channels), np.ones(channels)

    def initial_head(self, name: str, shape: tuple[int, ...]) -> list[np.ndarray]:
        return head_weights(self.rng, shape, is_class=name == "cls")

    def _layer(
        self,
        operator: str,
        source: str,
        weight: np.ndarray,
        channels: int,
        stride: int,
        pad: int = 0,
        plus: str | None = None,
    ) -> str:
        options: dict[str, Any] = {"kernel_shape": weight.shape[2:], "strides": [stride] * 2, "pads": [pad] * 4}
        product = self._node(operator, [source, weight], channels, **options)
        norm = self.initial_norm(operator, weight, stride)
        normed = self._node("BatchNormalization", [product, *norm], channels, epsilon=NORM_EPSILON)
        return self._node("Relu", [self._node("Add", [normed, plus], channels) if plus else normed], channels)

    def _node(self, operator: str, inputs: list[Any], channels: int, name: str = "", **attributes: Any) -> str:
        name = name or f"{operator.lower()}{len(self._graph.nodes)}"
        self._channels[name] = channels
        operands = [value if isinstance(value, str) else value.astype(np.float32) for value in inputs]
        return self._graph.node(operator, operands, name, **attributes)


def head_weights(rng: np.random.Generator, shape: tuple[int, ...], *, is_class: bool) -> list[np.ndarray]:
    """The weight and the bias of an untrained head."""
    return [rng.normal(0, 0.001, shape), np.full(shape[0], math.log(_PRIOR / (1 - _PRIOR)) if is_class else 0.0)]


def standard_backbone(graph: NetworkBuilder, widths: tuple[int, int, int] = STANDARD_WIDTHS) -> str:
    """The PointPillars paper's: three blocks, each brought back to half the canvas's size."""
    source, branches = graph.source, []
    for block, (channels, layers) in enumerate(zip(widths, (4, 6, 6), strict=True)):
        source = graph.conv(source, channels, stride=2, repeat=layers)
        branches.append(graph.up(source, 2 * widths[0], stride=2**block))
    return graph.concat(*branches)


def compact_backbone(graph: NetworkBuilder) -> str:
    """A small U-Net, in widths and layers that the sparse engine runs best."""
    fine = graph.conv(graph.source, 32, stride=2, repeat=2)
    middle = graph.conv(fine, 64, stride=2, repeat=3)
    coarse = graph.conv(middle, 128, stride=2, repeat=3)
    # Pillars reach the most cells after the coarse level, so the way up is kept short and narrow.
    joined = graph.conv(graph.up(coarse, 64, 2, plus=middle), 64)
    return graph.concat(fine, graph.up(joined, 32, 2))


def refinement_network(channels: int, shape: tuple[int, int], outputs: int, seed: int) -> onnx.ModelProto:
    """The second stage's: from a proposal's map of `shape` to one cell."""
    graph = NetworkBuilder(channels, seed)
    source = graph.conv(graph.conv(graph.conv(graph.source, 32), 64, stride=2, repeat=2), 64, stride=2)
    source = graph.dense(source, 192, (math.ceil(shape[0] / 4), math.ceil(shape[1] / 4)))
    return graph.heads(graph.dense(source, 192), {"corrections": outputs})
