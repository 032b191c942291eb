"""Layers back to an ONNX graph, with QuantizeLinear and DequantizeLinear around the integer convolutions.

A map that is quantized is first rescaled, channel by channel, so that each channel spans 0 to 127, and its readers'
weights undo that. Thus no channel drowns another, every map has the scale 1, and any maps can be concatenated.
Most of a map is background, where a rounding error would be the same in every cell and add up. So the scales make the
background a whole number, and the biases take up what error is left in it.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from pillarkit.engine.layers import Canvas, Convolution, Layer, Parts, Sum, in_order
from pillarkit.model import Model
from pillarkit.model.graphs import GraphBuilder
from pillarkit.model.shapes import network_input
from pillarkit.quantization.calibration import Activity

_TOP = 127
_QUIET = 0.25  # of the median peak: room for a channel that the calibration scans hardly woke
_CARRIED = 0.75  # of a rounding error; about the correlation of neighbouring cells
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
        unit = _unit(activity[layer]) if layer in quantized else ones
        inputs = [(rounded if layer in integer else floats)[source] for source in layer.sources]
        if isinstance(layer, Convolution):
            value = _write_convolution(graph, name, layer, inputs, unit, layer in integer)
        elif isinstance(layer, Sum):
            value = _write_sum(graph, name, layer, inputs, unit)
        else:
            value = canvas
        if layer.relu:
            value = graph.node("Relu", [value], f"{name}.relu")
        floats[layer] = _Value(value, ones if isinstance(layer, Canvas) else unit, activity[layer].background)
        if layer in quantized:
            # The encoder is left as it is, so the canvas alone has a scale for each channel.
            by_channel: list = [unit.astype(np.float32), np.zeros(len(unit), np.int8)]
            scale = by_channel if isinstance(layer, Canvas) else [_ONE, _ZERO]
            value = graph.node("QuantizeLinear", [value, *scale], f"{name}.int8")
            value = graph.node("DequantizeLinear", [value, _ONE, _ZERO], f"{name}.rounded")
            rounded[layer] = _Value(value, unit, activity[layer].background)

    network = graph.model(canvas, description.encoder.channels, description.output_channels)
    network.metadata_props.extend(model.network.metadata_props)
    return Model.assemble(network, **dict(description))


def _unit(activity: Activity) -> np.ndarray:
    peaks, background = activity.peaks, activity.background
    usual = np.median(peaks[peaks > 0]) if peaks.any() else 1.0
    unit = np.maximum(peaks, _QUIET * usual).astype(np.float64) / _TOP
    steps = np.floor(background / unit)
    return np.where(steps >= 2, background / np.maximum(steps, 1), unit)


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
        largest = np.abs(weight).max(axis=(0, 1, 2))
        scales = np.where(largest > 1e-30, largest / _TOP, 1).astype(np.float32)
        values = _round_weights(weight / scales, len(layer.taps[0].phases))
        background = np.concatenate(backgrounds) / np.concatenate(units)
        error = background @ weight.sum(axis=(0, 1)) - np.rint(background) @ values.sum(axis=(0, 1)) * scales
        bias = bias + error / len(layer.taps[0].phases) ** 2
        stored: list = [values.astype(np.int8).transpose(order), scales, np.zeros(len(scales), np.int8)]
        operand = graph.node("DequantizeLinear", stored, f"{name}.weight", axis=int(transposed))
    return graph.node(layer.operator, [source, operand, bias.astype(np.float32)], name, **layer.attributes)


def _round_weights(weight: np.ndarray, period: int) -> np.ndarray:
    """Neighbouring cells are alike, so each tap's rounding error is passed to the next tap of its phase."""
    values = np.empty_like(weight)
    for phase_y, phase_x in np.ndindex(period, period):
        carried = np.zeros_like(weight[0, 0])
        columns = range(phase_x, weight.shape[1], period)
        for number, y in enumerate(range(phase_y, weight.shape[0], period)):
            for x in reversed(columns) if number % 2 else columns:
                wanted = weight[y, x] + _CARRIED * carried
                values[y, x] = np.rint(wanted).clip(-_TOP, _TOP)
                carried = wanted - values[y, x]
    return values


def _write_sum(graph: GraphBuilder, name: str, layer: Sum, inputs: list[_Value], unit: np.ndarray) -> str:
    total, zeros = "", np.zeros(layer.channels)
    for number, ((source, source_unit, _), scale) in enumerate(zip(inputs, layer.scales, strict=True)):
        norm = (scale * source_unit / unit, zeros if number else layer.bias / unit, zeros, zeros + 1)
        term = graph.node(
            "BatchNormalization", [source, *(row.astype(np.float32) for row in norm)], f"{name}.{number}", epsilon=0.0
        )
        total = graph.node("Add", [total, term], f"{name}.{number}.sum") if number else term
    return total
