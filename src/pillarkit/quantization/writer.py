"""Writes layers back to an ONNX graph, with QuantizeLinear and DequantizeLinear around the integer convolutions.

Each channel of a quantized map is first rescaled to span 0 to 127, and the weights that read it undo that. So every
channel uses the whole range, every map has the scale 1, and any maps can be concatenated.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from pillarkit.engine.layers import Convolution, Input, Layer, Parts, Sum, in_order, refuse_layer
from pillarkit.model import Model
from pillarkit.model.graphs import GraphBuilder
from pillarkit.model.shapes import network_input
from pillarkit.quantization.rounding import ChannelRanges, round_convolution

_TOP = 127
_HEADROOM = 1.4  # times the usual peak; peaks come from objects, so little may be clipped
_ONE, _ZERO = np.array(1, np.float32), np.array(0, np.int8)


class _Value(NamedTuple):
    name: str
    scales: np.ndarray  # for each channel, the real value that a stored 1 stands for
    background: np.ndarray


def can_be_integer(layer: Layer) -> bool:
    return isinstance(layer, Convolution) and all(source.relu or isinstance(source, Input) for source in layer.sources)


def write_model(model: Model, heads: Parts, ranges: Mapping[Layer, ChannelRanges], integer: Collection[Layer]) -> Model:
    """Return `model` with the network that ends in `heads`, and with the convolutions in `integer` quantized."""
    names = dict(zip(heads, model.description.head.outputs, strict=True))
    network = write_network(network_input(model.network).name, names, ranges, integer)
    network.metadata_props.extend(model.network.metadata_props)
    return Model.assemble(network, **dict(model.description))


def write_network(
    canvas: str, output_names: Mapping[Layer, str], ranges: Mapping[Layer, ChannelRanges], integer: Collection[Layer]
) -> onnx.ModelProto:
    """Write the graph from the input `canvas` to the layers of `output_names`."""
    layers = in_order(tuple(output_names))
    quantized = {source for layer in integer for source in layer.sources}
    graph = GraphBuilder()
    floats: dict[Layer, _Value] = {}
    rounded: dict[Layer, _Value] = {}

    for number, layer in enumerate(layers):
        name, ones = output_names.get(layer, f"layer{number}"), np.ones(layer.channels)
        background = ranges[layer].background
        scales = ranges[layer].scales(_TOP, _HEADROOM) if layer in quantized else ones
        inputs = [(rounded if layer in integer else floats)[source] for source in layer.sources]
        match layer:
            case Input():
                value = canvas
            case Convolution():
                value = _write_convolution(graph, name, layer, inputs, scales, layer in integer)
            case Sum():
                value = _write_sum(graph, name, layer, inputs, scales)
            case _:
                refuse_layer(layer)
        if layer.relu:
            value = graph.node("Relu", [value], f"{name}.relu")
        floats[layer] = _Value(value, ones if isinstance(layer, Input) else scales, background)
        if layer in quantized:
            # The encoder is left as it is, so the canvas alone has a scale for each channel.
            by_channel: list = [scales.astype(np.float32), np.zeros(len(scales), np.int8)]
            operands = by_channel if isinstance(layer, Input) else [_ONE, _ZERO]
            value = graph.node("QuantizeLinear", [value, *operands], f"{name}.int8")
            value = graph.node("DequantizeLinear", [value, _ONE, _ZERO], f"{name}.rounded")
            rounded[layer] = _Value(value, scales, background)

    return graph.model(canvas, layers[0].channels, {name: layer.channels for layer, name in output_names.items()})


def _write_convolution(
    graph: GraphBuilder, name: str, layer: Convolution, inputs: list[_Value], scales: np.ndarray, integer: bool
) -> str:
    names, input_scales, backgrounds = zip(*inputs, strict=True)
    source = names[0] if len(names) == 1 else graph.node("Concat", list(names), f"{name}.input", axis=1)
    weight = np.concatenate(layer.weights, axis=2) * (np.concatenate(input_scales)[:, None] / scales).astype(np.float32)
    bias, transposed = layer.bias / scales, layer.options.transposed
    order = (2, 3, 0, 1) if transposed else (3, 2, 0, 1)
    operand: str | np.ndarray = weight.transpose(order)
    if integer:
        levels = np.concatenate(backgrounds) / np.concatenate(input_scales)
        values, weight_scales, bias = round_convolution(weight, bias, layer.options.periods, levels, np.rint(levels))
        stored: list = [values.astype(np.int8).transpose(order), weight_scales, np.zeros(len(bias), np.int8)]
        operand = graph.node("DequantizeLinear", stored, f"{name}.weight", axis=int(transposed))
    attributes = layer.options.to_attributes(weight.shape[:2])
    return graph.node(layer.options.operator, [source, operand, bias.astype(np.float32)], name, **attributes)


def _write_sum(graph: GraphBuilder, name: str, layer: Sum, inputs: list[_Value], scales: np.ndarray) -> str:
    total, zeros = "", np.zeros(layer.channels)
    for number, ((source, source_scales, _), factors) in enumerate(zip(inputs, layer.scales, strict=True)):
        norm = (factors * source_scales / scales, zeros if number else layer.bias / scales, zeros, zeros + 1)
        term = graph.node(
            "BatchNormalization", [source, *(row.astype(np.float32) for row in norm)], f"{name}.{number}", epsilon=0.0
        )
        total = graph.node("Add", [total, term], f"{name}.{number}.sum") if number else term
    return total
