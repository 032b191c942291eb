"""Layers back to an ONNX graph, with QuantizeLinear and DequantizeLinear around the integer convolutions.

A map that is quantized is first rescaled, channel by channel, so that each channel spans 0 to 127, and its readers'
weights undo that. Thus no channel drowns another, every map has the scale 1, and any maps can be concatenated.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from pillarkit.engine.layers import Canvas, Convolution, Layer, Parts, Sum, in_order
from pillarkit.export.rounding import background_response, channel_steps, round_weights
from pillarkit.model import Model
from pillarkit.model.graphs import GraphBuilder
from pillarkit.model.shapes import network_input
from pillarkit.quantization.calibration import Activity

_TOP = 127
_HEADROOM = 1.4  # over the usual peak: it is objects that make a channel peak, so little may be clipped
_ONE, _ZERO = np.array(1, np.float32), np.array(0, np.int8)


class _Value(NamedTuple):
    name: str
    unit: np.ndarray  # what 1 stands for in each channel
    background: np.ndarray


def can_be_integer(layer: Layer) -> bool:
    return isinstance(layer, Convolution) and all(source.relu or isinstance(source, Canvas) for source in layer.sources)


def write_model(model: Model, heads: Parts, activity: Mapping[Layer, Activity], integer: Collection[Layer]) -> Model:
    """`model` with the network `heads`, in which the convolutions in `integer` are quantized."""
    description, canvas = model.description, network_input(model.network).name
    output_names = dict(zip(heads, description.head.outputs, strict=True))
    quantized = {source for layer in integer for source in layer.sources}
    graph = GraphBuilder()
    floats: dict[Layer, _Value] = {}
    rounded: dict[Layer, _Value] = {}

    for number, layer in enumerate(in_order(heads)):
        name, ones = output_names.get(layer, f"layer{number}"), np.ones(layer.channels)
        seen = activity[layer]
        unit = channel_steps(seen.peaks, seen.background, _TOP, _HEADROOM) if layer in quantized else ones
        inputs = [(rounded if layer in integer else floats)[source] for source in layer.sources]
        if isinstance(layer, Convolution):
            value = _write_convolution(graph, name, layer, inputs, unit, layer in integer)
        elif isinstance(layer, Sum):
            value = _write_sum(graph, name, layer, inputs, unit)
        else:
            value = canvas
        if layer.relu:
            value = graph.node("Relu", [value], f"{name}.relu")
        floats[layer] = _Value(value, ones if isinstance(layer, Canvas) else unit, seen.background)
        if layer in quantized:
            # The encoder is left as it is, so the canvas alone has a scale for each channel.
            by_channel: list = [unit.astype(np.float32), np.zeros(len(unit), np.int8)]
            scale = by_channel if isinstance(layer, Canvas) else [_ONE, _ZERO]
            value = graph.node("QuantizeLinear", [value, *scale], f"{name}.int8")
            value = graph.node("DequantizeLinear", [value, _ONE, _ZERO], f"{name}.rounded")
            rounded[layer] = _Value(value, unit, seen.background)

    network = graph.model(canvas, description.encoder.channels, description.output_channels)
    network.metadata_props.extend(model.network.metadata_props)
    return Model.assemble(network, **dict(description))


def _write_convolution(
    graph: GraphBuilder, name: str, layer: Convolution, inputs: list[_Value], unit: np.ndarray, integer: bool
) -> str:
    names, units, backgrounds = zip(*inputs, strict=True)
    source = names[0] if len(names) == 1 else graph.node("Concat", list(names), f"{name}.input", axis=1)
    weight = np.concatenate(layer.weights, axis=2) * (np.concatenate(units)[:, None] / unit).astype(np.float32)
    bias, transposed = layer.bias / unit, layer.operator == "ConvTranspose"
    order = (2, 3, 0, 1) if transposed else (3, 2, 0, 1)
    operand: str | np.ndarray = weight.transpose(order)
    if integer:
        periods, background = (
            [len(taps.phases) for taps in layer.taps],
            np.concatenate(backgrounds) / np.concatenate(units),
        )
        values, scales = round_weights(weight, periods)
        bias = bias + background_response(background, weight, periods)
        bias = bias - background_response(np.rint(background), values * scales, periods)
        stored: list = [values.astype(np.int8).transpose(order), scales, np.zeros(len(scales), np.int8)]
        operand = graph.node("DequantizeLinear", stored, f"{name}.weight", axis=int(transposed))
    return graph.node(layer.operator, [source, operand, bias.astype(np.float32)], name, **layer.attributes)


def _write_sum(graph: GraphBuilder, name: str, layer: Sum, inputs: list[_Value], unit: np.ndarray) -> str:
    total, zeros = "", np.zeros(layer.channels)
    for number, ((source, source_unit, _), scale) in enumerate(zip(inputs, layer.scales, strict=True)):
        norm = (scale * source_unit / unit, zeros if number else layer.bias / unit, zeros, zeros + 1)
        term = graph.node(
            "BatchNormalization", [source, *(row.astype(np.float32) for row in norm)], f"{name}.{number}", epsilon=0.0
        )
        total = graph.node("Add", [total, term], f"{name}.{number}.sum") if number else term
    return total
