"""An ONNX graph as a torch module, and back."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from pillarkit.model.graphs import attributes
from pillarkit.model.shapes import network_input

BATCH_NORM_MOMENTUM = 0.02

Options = dict[str, Any]

# Which inputs of an operator are learned. Its other constants are statistics, shapes or scales.
_LEARNED = {
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "BatchNormalization": (1, 2),
    "Gemm": (1, 2),
    "PRelu": (1,),
    "Add": (0, 1),
}


class Network(nn.Module):
    """A module that computes what an ONNX graph with one input does, for a batch of any size.

    Weights and biases are parameters, and batch norms follow `train` and `eval`. It starts in eval mode.

    Raises:
        ValueError: The graph has an operator that is not supported. The message lists those that are.

    Example:
        >>> from pillarkit.model import Model
        >>> maps = Network(Model.load("model.onnx").network)(canvas)  # doctest: +SKIP
        >>> maps["cls"], maps["box"], maps["dir"]  # doctest: +SKIP
    """

    def __init__(self, network: onnx.ModelProto) -> None:
        super().__init__()
        self._source = network.SerializeToString()
        graph = network.graph
        self._input = network_input(network).name
        self.outputs = tuple(value.name for value in graph.output)
        constants = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes: list[tuple[str, list[str], str, Options]] = []
        for node in graph.node:
            options = attributes(node)
            if node.op_type == "Constant" and "value" in options:
                constants[node.output[0]] = options["value"]
            elif node.domain in ("", "ai.onnx") and node.op_type in _OPERATORS and len(node.output) == 1:
                self._nodes.append((node.op_type, list(node.input), node.output[0], options))
            else:
                raise ValueError(
                    f"the network has a {node.op_type} node, which cannot be run with torch here; "
                    f"those that can are {', '.join(sorted(_OPERATORS))}"
                )
        learned = {
            name for kind, inputs, _, _ in self._nodes for i, name in enumerate(inputs) if i in _LEARNED.get(kind, ())
        }
        # ONNX names may hold dots, which torch's may not.
        self._attributes = {name: f"tensor{number}" for number, name in enumerate(constants)}
        for name, constant in constants.items():
            tensor = torch.from_numpy(numpy_helper.to_array(constant).copy())
            if name in learned and tensor.is_floating_point():
                self.register_parameter(self._attributes[name], nn.Parameter(tensor))
            else:
                self.register_buffer(self._attributes[name], tensor)
        self._last_reader = {name: number for number, node in enumerate(self._nodes) for name in node[1]}
        # These operators do not need their own result for its gradient.
        readers = Counter(name for node in self._nodes for name in node[1])
        made = {output for kind, _, output, _ in self._nodes if kind in ("BatchNormalization", "Conv")}
        self._overwritable = {name for name in made if readers[name] == 1}
        self.eval()

    def forward(self, canvas: Tensor, outputs: Sequence[str] | None = None) -> dict[str, Tensor]:
        """The values named `outputs`, by default the graph's own. Nodes that they do not need are skipped."""
        wanted = self.outputs if outputs is None else outputs
        needed = set(wanted)
        for _, inputs, output, _ in reversed(self._nodes):
            if output in needed:
                needed.update(inputs)
        values = {name: getattr(self, attribute) for name, attribute in self._attributes.items()}
        values |= {self._input: canvas, "": None}
        for number, (kind, inputs, output, options) in enumerate(self._nodes):
            if output in needed and kind == "Relu" and inputs[0] in self._overwritable and inputs[0] not in wanted:
                values[output] = values[inputs[0]].relu_()
            elif output in needed:
                extra = {"training": self.training} if kind == "BatchNormalization" else {}
                values[output] = _OPERATORS[kind](options | extra, *(values[name] for name in inputs))
            for name in inputs:
                if name and self._last_reader[name] == number and name not in wanted:
                    values.pop(name, None)
        return {name: values[name] for name in wanted}

    def pointwise_head(self, output: str) -> tuple[str, Tensor, Tensor | None] | None:
        """The input's name, the weight ``[outputs, inputs]`` and the bias, if a 1x1 convolution makes `output`."""
        for kind, inputs, name, options in self._nodes:
            if name == output and kind == "Conv" and all(name in self._attributes for name in inputs[1:]):
                weight, *bias = (getattr(self, self._attributes[name]) for name in inputs[1:])
                plain = {*options.get("strides", [1]), options.get("group", 1), *weight.shape[2:]} == {1}
                if plain and not any(options.get("pads", ())):
                    return inputs[0], weight.flatten(1), bias[0] if bias else None
        return None

    def hidden_weights(self) -> list[nn.Parameter]:
        """The weight matrices and kernels of all layers but those that make an output."""
        names = {
            inputs[1]: None
            for kind, inputs, output, _ in self._nodes
            if kind in ("Conv", "ConvTranspose", "Gemm")
            and output not in self.outputs
            and inputs[1] in self._attributes
        }
        return [getattr(self, self._attributes[name]) for name in names]

    def output_weights(self) -> dict[Tensor, str]:
        """The kernels of the convolutions that make an output, each with the name of its input."""
        return {
            getattr(self, self._attributes[inputs[1]]): inputs[0]
            for kind, inputs, output, _ in self._nodes
            if kind in ("Conv", "ConvTranspose") and output in self.outputs and inputs[1] in self._attributes
        }

    def to_onnx(self) -> onnx.ModelProto:
        """The graph that this was made from, with the present weights."""
        network = onnx.load_model_from_string(self._source)
        tensors = [(tensor.name, tensor) for tensor in network.graph.initializer]
        tensors += [(node.output[0], node.attribute[0].t) for node in network.graph.node if node.op_type == "Constant"]
        for name, tensor in tensors:
            value = getattr(self, self._attributes[name]).detach().cpu().contiguous().numpy()
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
        return network


def _padded(options: Options, x: Tensor, kernel: Sequence[int], fill: float = 0.0) -> tuple[Tensor, list[int]]:
    """Torch pads both ends of an axis alike, so any other padding is applied here."""
    pads, mode = list(options.get("pads", [0] * 4)), options.get("auto_pad", b"NOTSET")
    if mode.startswith(b"SAME"):
        for axis, (stride, dilation) in enumerate(
            zip(*(options.get(key, (1, 1)) for key in ("strides", "dilations")), strict=True)
        ):
            side = x.shape[2 + axis]
            total = max((math.ceil(side / stride) - 1) * stride + (kernel[axis] - 1) * dilation + 1 - side, 0)
            pads[axis] = (total + (mode == b"SAME_LOWER")) // 2
            pads[axis + 2] = total - pads[axis]
    if pads[:2] == pads[2:]:
        return x, pads[:2]
    return functional.pad(x, (pads[1], pads[3], pads[0], pads[2]), value=fill), [0, 0]


def _conv(options: Options, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, padding = _padded(options, x, weight.shape[2:])
    strides, dilations = options.get("strides", 1), options.get("dilations", 1)
    return functional.conv2d(x, weight, bias, strides, padding, dilations, options.get("group", 1))


def _conv_transpose(options: Options, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _require("output_shape" not in options and not options.get("auto_pad", b"").startswith(b"SAME"), "ConvTranspose")
    top, left, bottom, right = options.get("pads", [0] * 4)
    even = (top, left) == (bottom, right)
    strides, extra, dilations = options.get("strides", 1), options.get("output_padding", 0), options.get("dilations", 1)
    padding = (top, left) if even else 0
    y = functional.conv_transpose2d(x, weight, bias, strides, padding, extra, options.get("group", 1), dilations)
    return y if even else functional.pad(y, (-left, -right, -top, -bottom))


def _batch_norm(options: Options, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    epsilon = options.get("epsilon", 1e-5)
    return functional.batch_norm(x, mean, variance, gamma, beta, options["training"], BATCH_NORM_MOMENTUM, epsilon)


def _gemm(options: Options, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _require(not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1, "Gemm")
    return functional.linear(x, weight if options.get("transB") else weight.T, bias)


def _max_pool(options: Options, x: Tensor) -> Tensor:
    x, padding = _padded(options, x, options["kernel_shape"], -math.inf)
    strides, dilations = options.get("strides", 1), options.get("dilations", 1)
    return functional.max_pool2d(
        x, options["kernel_shape"], strides, padding, dilations, bool(options.get("ceil_mode"))
    )


def _average_pool(options: Options, x: Tensor) -> Tensor:
    padded, padding = _padded(options, x, options["kernel_shape"])
    ceil, with_padding = bool(options.get("ceil_mode")), bool(options.get("count_include_pad"))
    _require(padded is x or with_padding, "AveragePool")
    return functional.avg_pool2d(
        padded, options["kernel_shape"], options.get("strides", 1), padding, ceil, with_padding
    )


def _resize(options: Options, x: Tensor, _: Any = None, scales: Tensor | None = None, sizes: Any = None) -> Tensor:
    mode, rule = options.get("mode", b"nearest"), options.get("coordinate_transformation_mode", b"half_pixel")
    factors = scales.tolist()[2:] if scales is not None and sizes is None else []
    _require(len(factors) == 2 and all(factor == int(factor) for factor in factors), "Resize")
    centred = rule in (b"half_pixel", b"pytorch_half_pixel")
    if mode == b"linear" and (centred or rule == b"align_corners"):
        return functional.interpolate(x, scale_factor=factors, mode="bilinear", align_corners=not centred)
    floors = options.get("nearest_mode") == b"floor"
    _require(mode == b"nearest" and (rule == b"asymmetric" if floors else centred), "Resize")
    return functional.interpolate(x, scale_factor=factors)


def _pad(options: Options, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Any = None) -> Tensor:
    _require(options.get("mode", b"constant") == b"constant" and axes is None, "Pad")
    widths = pads.reshape(2, -1).T.flip(0).flatten().tolist()
    return functional.pad(x, widths, value=0.0 if value is None else float(value))


def _along_axis(options: Options, x: Tensor, values: Tensor) -> Tensor:
    return values.float().reshape(-1, *[1] * (x.ndim - 1 - options.get("axis", 1) % x.ndim)) if x.ndim else values


def _quantize(options: Options, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """The integers stay floats, and gradients pass the rounding."""
    limits = torch.iinfo(torch.uint8 if zero is None else zero.dtype)
    steps = x / _along_axis(options, x, scale)
    steps = steps + (steps.round() - steps).detach()
    return (steps if zero is None else steps + _along_axis(options, x, zero)).clamp(limits.min, limits.max)


def _dequantize(options: Options, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return (x if zero is None else x - _along_axis(options, x, zero)) * _along_axis(options, x, scale)


def _require(condition: bool, kind: str) -> None:
    if not condition:
        raise ValueError(f"the network has a {kind} node with options that cannot be run with torch here")


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda _, a, b: a + b,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Clip": lambda options, x, low=None, high=None: x.clamp(
        float(options.get("min", -np.inf) if low is None else low),
        float(options.get("max", np.inf) if high is None else high),
    ),
    "Concat": lambda options, *parts: torch.cat(parts, options["axis"]),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DequantizeLinear": _dequantize,
    "Flatten": lambda options, x: x.reshape(math.prod(x.shape[: options.get("axis", 1)]), -1),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda _, x: x.mean((2, 3), keepdim=True),
    "HardSwish": lambda _, x: functional.hardswish(x),
    "Identity": lambda _, x: x,
    "LeakyRelu": lambda options, x: functional.leaky_relu(x, options.get("alpha", 0.01)),
    "MaxPool": _max_pool,
    "Mul": lambda _, a, b: a * b,
    "PRelu": lambda _, x, slope: torch.where(x < 0, x * slope, x),
    "Pad": _pad,
    "QuantizeLinear": _quantize,
    "Relu": lambda _, x: x.relu(),
    "Resize": _resize,
    "Sigmoid": lambda _, x: x.sigmoid(),
    "Sub": lambda _, a, b: a - b,
    "Tanh": lambda _, x: x.tanh(),
}
