"""Untrained bird's-eye networks, as ONNX graphs."""

import math
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OPSET, _IR_VERSION = 13, 8
_PRIOR = 0.01  # every class score starts here, as the focal loss needs


class GraphBuilder:
    """Appends layers with seeded weights. Values are known by name, and the input is ``"bev"``."""

    def __init__(self, channels: int, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._channels = {"bev": channels}
        self._nodes: list[onnx.NodeProto] = []
        self._tensors: list[onnx.TensorProto] = []
        self._outputs: list[str] = []

    def conv(self, source: str, channels: int, stride: int = 1, repeat: int = 1) -> str:
        """3x3 convolutions, each with a batch norm and a ReLU. Only the first has the stride."""
        for _ in range(repeat):
            weight = self._random((channels, self._channels[source], 3, 3), 9 * self._channels[source])
            options = {"kernel_shape": [3, 3], "strides": [stride] * 2, "pads": [1] * 4}
            source, stride = self._norm_relu(self._node("Conv", [source], [weight], channels, options)), 1
        return source

    def dense(self, source: str, channels: int, shape: tuple[int, int] = (1, 1)) -> str:
        """A fully connected layer over a map of `shape`."""
        weight = self._random((channels, self._channels[source], *shape), self._channels[source] * math.prod(shape))
        return self._norm_relu(self._node("Conv", [source], [weight], channels, {"kernel_shape": list(shape)}))

    def up(self, source: str, channels: int, stride: int) -> str:
        weight = self._random((self._channels[source], channels, stride, stride), self._channels[source])
        options = {"kernel_shape": [stride] * 2, "strides": [stride] * 2}
        return self._norm_relu(self._node("ConvTranspose", [source], [weight], channels, options))

    def concat(self, *sources: str) -> str:
        return self._node("Concat", list(sources), [], sum(self._channels[name] for name in sources), {"axis": 1})

    def heads(self, source: str, outputs: Mapping[str, int], *, classes_first: bool = True) -> onnx.ModelProto:
        """End with 1x1 convolutions that have these names and channels."""
        for number, (name, channels) in enumerate(outputs.items()):
            weights = head_weights(
                self._rng, (channels, self._channels[source], 1, 1), is_class=classes_first and number == 0
            )
            self._node("Conv", [source], weights, channels, {"kernel_shape": [1, 1]}, name)
        maps = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, self._channels[name], None, None])
            for name in ("bev", *outputs)
        ]
        graph = helper.make_graph(self._nodes, "pillarkit", maps[:1], maps[1:], self._tensors)
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="pillarkit")

    def _random(self, shape: tuple[int, ...], fan_in: int) -> np.ndarray:
        return self._rng.normal(0, math.sqrt(2 / fan_in), shape)

    def _norm_relu(self, source: str) -> str:
        channels = self._channels[source]
        ones, zeros = np.ones(channels), np.zeros(channels)
        normed = self._node("BatchNormalization", [source], [ones, zeros, zeros, ones], channels, {"epsilon": 1e-3})
        return self._node("Relu", [normed], [], channels, {})

    def _node(
        self, kind: str, sources: list[str], constants: list[np.ndarray], channels: int, options: dict, name: str = ""
    ) -> str:
        name = name or f"{kind.lower()}{len(self._nodes)}"
        tensors = [numpy_helper.from_array(v.astype(np.float32), f"{name}.{i}") for i, v in enumerate(constants)]
        self._nodes.append(helper.make_node(kind, sources + [t.name for t in tensors], [name], name, **options))
        self._tensors += tensors
        self._channels[name] = channels
        return name


def head_weights(rng: np.random.Generator, shape: tuple[int, ...], *, is_class: bool) -> list[np.ndarray]:
    return [rng.normal(0, 0.001, shape), np.full(shape[0], math.log(_PRIOR / (1 - _PRIOR)) if is_class else 0.0)]


def standard_backbone(graph: GraphBuilder) -> str:
    """The PointPillars paper's: three blocks, each brought back to half the canvas's size."""
    source, branches = "bev", []
    for channels, layers, stride in ((64, 4, 1), (128, 6, 2), (256, 6, 4)):
        source = graph.conv(source, channels, stride=2, repeat=layers)
        branches.append(graph.up(source, 128, stride))
    return graph.concat(*branches)


def compact_backbone(graph: GraphBuilder) -> str:
    """A small U-Net, in widths and layers that the sparse engine runs best."""
    fine = graph.conv("bev", 32, stride=2, repeat=2)
    middle = graph.conv(fine, 64, stride=2, repeat=3)
    coarse = graph.conv(middle, 128, stride=2, repeat=3)
    joined = graph.conv(graph.concat(middle, graph.up(coarse, 64, 2)), 64, repeat=2)
    return graph.concat(fine, graph.up(joined, 64, 2))


def refinement_network(channels: int, shape: tuple[int, int], outputs: int, seed: int) -> onnx.ModelProto:
    """The second stage's: from a proposal's map of `shape` to one cell."""
    graph = GraphBuilder(channels, seed)
    source = graph.conv(graph.conv(graph.conv("bev", 32), 64, stride=2, repeat=2), 64, stride=2)
    source = graph.dense(source, 192, (math.ceil(shape[0] / 4), math.ceil(shape[1] / 4)))
    return graph.heads(graph.dense(source, 192), {"corrections": outputs}, classes_first=False)
