"""From an ONNX graph to layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from pillarkit.engine.folding import fold
from pillarkit.engine.kernels.layout import MARGIN
from pillarkit.engine.layers import Canvas, Convolution, Layer, Parts, Sum, Taps, in_order, joined, split_inputs
from pillarkit.model import Model
from pillarkit.model.graphs import attributes, needed_nodes
from pillarkit.model.shapes import network_input


class UnsupportedGraphError(ValueError):
    """The graph has something that the sparse engine does not run."""


def read_heads(model: Model) -> list[Parts]:
    rows, columns = model.description.grid.canvas_shape
    canvas = Canvas(shape=(rows, columns), bias=np.zeros(model.description.encoder.channels, np.float32))
    return read_graph(model.network, canvas, model.description.head.outputs)


def read_graph(network: onnx.ModelProto, canvas: Canvas, outputs: Sequence[str]) -> list[Parts]:
    """The values named `outputs`, as layers over `canvas`."""
    reader = _Reader(network, canvas)
    for node in needed_nodes(network.graph.node, outputs):
        try:
            reader.read(node)
        except UnsupportedGraphError as error:
            name = f" {node.name!r}" if node.name else ""
            raise UnsupportedGraphError(f"the sparse engine does not run {node.op_type}{name}{error}") from None
    heads = fold([reader.map(name) for name in outputs])
    ends = tuple(part for parts in heads for part in parts)
    float_readers = (layer for layer in in_order(ends) if getattr(layer, "weight_scales", None) is None)
    if any(source.quantum for source in (*ends, *(source for layer in float_readers for source in layer.sources))):
        raise UnsupportedGraphError("the sparse engine reads quantized maps only with quantized convolutions")
    return heads


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedGraphError(otherwise and f" with {otherwise}")


class _Reader:
    def __init__(self, network: onnx.ModelProto, canvas: Layer) -> None:
        self._constants = {tensor.name: tensor for tensor in network.graph.initializer}
        self._maps: dict[str, Parts] = {network_input(network).name: (canvas,)}
        self._weight_scales: dict[str, tuple[np.ndarray, int]] = {}  # and the axis that they run along
        self._rounded: dict[str, Parts] = {}  # between QuantizeLinear and DequantizeLinear

    def map(self, name: str) -> Parts:
        _require(name in self._maps, f"{name!r}, which does not come from the canvas")
        return self._maps[name]

    def _constant(self, name: str, integers: bool = False) -> np.ndarray:
        _require(name in self._constants, f"{name!r}, which is not a constant")
        values = numpy_helper.to_array(self._constants[name]).astype(np.float32, copy=False)
        _require(name not in self._weight_scales or integers, f"the quantized {name!r}")
        return values

    def read(self, node: onnx.NodeProto) -> None:
        _require(node.domain in ("", "ai.onnx") and len(node.output) == 1, "")
        options = attributes(node)
        inputs, output = list(node.input), node.output[0]
        match node.op_type:
            case "Constant":
                _require("value" in options, "anything but a tensor")
                self._constants[output] = options["value"]
            case "Identity" if inputs[0] in self._constants and inputs[0] not in self._weight_scales:
                self._constants[output] = self._constants[inputs[0]]
            case "Identity":
                self._maps[output] = self.map(inputs[0])
            case "Conv" | "ConvTranspose":
                self._maps[output] = (self._convolution(inputs, options, node.op_type == "ConvTranspose"),)
            case "BatchNormalization":
                self._maps[output] = self._batch_norm(inputs, options)
            case "Relu":
                self._maps[output] = tuple(_sum([part], relu=True) for part in self.map(inputs[0]))
            case "Concat":
                _require(options["axis"] in (1, -3), "an axis other than the channels")
                self._maps[output] = tuple(part for name in inputs for part in self.map(name))
            case "Add":
                self._maps[output] = self._add(inputs)
            case "QuantizeLinear":
                self._rounded[output] = self._quantize(inputs, options)
            case "DequantizeLinear":
                self._dequantize(inputs, options, output)
            case _:
                _require(False, "")

    def _scales(self, inputs: list[str], options: dict[str, Any]) -> np.ndarray:
        signed = (
            len(inputs) == 3
            and inputs[2] in self._constants
            and self._constants[inputs[2]].data_type == onnx.TensorProto.INT8
        )
        _require(
            signed and not self._constant(inputs[2]).any() and not options.get("block_size"),
            "anything but symmetric int8",
        )
        scales = self._constant(inputs[1]).reshape(-1)
        _require((scales > 0).all(), "scales that are not positive")
        return scales

    def _quantize(self, inputs: list[str], options: dict[str, Any]) -> Parts:
        scales, parts = self._scales(inputs, options), self.map(inputs[0])
        _require(len(scales) == 1 or options.get("axis", 1) in (1, -3), "an axis other than the channels")
        _require(all(part.relu or isinstance(part, Canvas) for part in parts), "an input that can be negative")
        return _affine(parts, 1 / scales, np.zeros(1))

    def _dequantize(self, inputs: list[str], options: dict[str, Any], output: str) -> None:
        scales = self._scales(inputs, options)
        if inputs[0] in self._constants:
            self._constants[output], self._weight_scales[output] = (
                self._constants[inputs[0]],
                (scales, options.get("axis", 1)),
            )
            return
        _require(inputs[0] in self._rounded and len(scales) == 1, "more than one scale for a map")
        self._maps[output] = self._rounded[inputs[0]]
        for part in self._maps[output]:
            _require(part.quantum in (None, scales[0]), "two scales for one map")
            part.quantum = float(scales[0])

    def _convolution(self, inputs: list[str], options: dict[str, Any], transposed: bool) -> Convolution:
        parts, weight = self.map(inputs[0]), self._constant(inputs[1], integers=True)
        strides, dilations = options.get("strides", [1, 1]), options.get("dilations", [1, 1])
        pads, extra = options.get("pads", [0] * 4), options.get("output_padding", [0, 0])
        _require(weight.ndim == 4 and options.get("group", 1) == 1, "groups")
        _require(options.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID"), "automatic padding")
        _require("output_shape" not in options, "output_shape")
        _require(strides[0] == strides[1], "unequal strides")
        weight = weight.transpose(2, 3, 0, 1) if transposed else weight.transpose(2, 3, 1, 0)
        bias = self._constant(inputs[2]) if inputs[2:] and inputs[2] else np.zeros(weight.shape[3], np.float32)
        if weight.shape[2] != sum(part.channels for part in parts) or bias.shape != weight.shape[3:]:
            raise ValueError(f"the network is not valid: the weight {inputs[1]!r} does not fit its input or its bias")
        weight_scales = None
        if inputs[1] in self._weight_scales:
            scales, axis = self._weight_scales[inputs[1]]
            _require(len(scales) == 1 or (axis % 4, len(scales)) == (transposed, len(bias)), "weight scales by input")
            _require(parts[0].quantum and len({part.quantum for part in parts}) == 1, "inputs that share no one scale")
            weight_scales = np.broadcast_to(scales, bias.shape)

        taps, shape = [], []
        for axis, side in enumerate(parts[0].shape):
            kernel, stride, dilation, before, after = (
                weight.shape[axis], strides[axis], dilations[axis], pads[axis], pads[axis + 2],
            )  # fmt: skip
            if transposed:
                _require(dilation == 1 and kernel >= stride, "dilation, or a kernel smaller than its stride")
                taps.append(Taps.of_transposed(kernel, stride, before))
                shape.append((side - 1) * stride + kernel + extra[axis] - before - after)
            else:
                taps.append(Taps.of_convolution(kernel, stride, before, dilation))
                shape.append((side + before + after - (kernel - 1) * dilation - 1) // stride + 1)
            farthest = (shape[-1] - 1) // len(taps[-1].phases) * taps[-1].step + max(taps[-1].offsets)
            _require(shape[-1] > 0, "a kernel larger than its input")
            _require(max(-min(taps[-1].offsets), farthest + 1 - side) <= MARGIN // 2, f"padding over {MARGIN // 2}")
        return Convolution(
            shape=(shape[0], shape[1]),
            sources=parts,
            taps=(taps[0], taps[1]),
            weights=split_inputs(weight, parts),
            weight_scales=weight_scales,
            bias=bias,
            operator="ConvTranspose" if transposed else "Conv",
            attributes=options,
        )

    def _batch_norm(self, inputs: list[str], options: dict[str, Any]) -> Parts:
        _require(not options.get("training_mode"), "training mode")
        gamma, beta, mean, variance = (self._constant(name).astype(np.float64) for name in inputs[1:])
        scale = gamma / np.sqrt(variance + options.get("epsilon", 1e-5))
        return _affine(self.map(inputs[0]), scale, beta - mean * scale)

    def _add(self, inputs: list[str]) -> Parts:
        first, second = sorted(inputs, key=lambda name: name in self._constants)
        left = self.map(first)
        if second in self._constants:
            shift = self._constant(second)
            _require(shift.size == 1 or shift.shape[-3:] == (shift.size, 1, 1), "a constant that varies over the map")
            return _affine(left, np.ones(1), shift.reshape(-1))
        right = self.map(second)
        if [part.channels for part in left] != [part.channels for part in right]:
            left, right = (parts if len(parts) == 1 else (joined(parts),) for parts in (left, right))
        _require((left[0].shape, left[0].channels) == (right[0].shape, right[0].channels), "broadcasting")
        return tuple(_sum(pair) for pair in zip(left, right, strict=True))


def _sum(sources: Sequence[Layer], relu: bool = False) -> Sum:
    ones = np.ones(sources[0].channels, np.float32)
    return Sum(shape=sources[0].shape, sources=tuple(sources), scales=(ones,) * len(sources), bias=0 * ones, relu=relu)


def _affine(parts: Parts, scale: np.ndarray, shift: np.ndarray) -> Parts:
    ends = np.cumsum([part.channels for part in parts])
    _require(len(scale) in (1, ends[-1]) and len(shift) in (1, ends[-1]), "broadcasting")
    scales, shifts = (np.split(np.broadcast_to(row, ends[-1]).astype(np.float32), ends[:-1]) for row in (scale, shift))
    return tuple(
        Sum(shape=part.shape, sources=(part,), scales=(own_scale,), bias=own_shift)
        for part, own_scale, own_shift in zip(parts, scales, shifts, strict=True)
    )
