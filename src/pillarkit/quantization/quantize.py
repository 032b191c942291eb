"""Calibrating, and choosing the layers that stay in float."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pillarkit._checks import check_fraction
from pillarkit._cloud import Points
from pillarkit._files import StrPath
from pillarkit.detect import Detector, Pillars, Sensor
from pillarkit.engine import SparseEngine
from pillarkit.engine.graph import read_heads
from pillarkit.engine.heads import last_convolution
from pillarkit.engine.layers import Convolution, Layer, in_order
from pillarkit.model import Model
from pillarkit.quantization.calibration import measure_activity
from pillarkit.quantization.writer import can_be_integer, write_model

_TRIAL_SCANS = 4  # for measuring a layer's error
_TRIAL_CELLS = 200  # the best of each scan
_SENSITIVE = 2.0  # a layer stays in float if its share of the error is this many times its share of the work...
_NOTICEABLE = 0.03  # ...and at least this


@dataclass(frozen=True)
class Quantized:
    """The new model, how many convolutions are of each kind, and the float ones' share of the multiply-adds."""

    model: Model
    integer_layers: int
    float_layers: int
    float_share: float


def quantize(
    model: Model | StrPath | None, scans: Iterable[Points], *, float_share: float = 0.05, sensor: Sensor | None = None
) -> Quantized:
    """Quantize a model's network to 8-bit weights and 7-bit activations. The encoder stays in float.

    Args:
        model: As for `Detector`. Its graph must be one that the sparse engine runs.
        scans: Some 20 to 100 scans like those that the model will meet, with objects in them.
        float_share: How much of the work may stay in float, for the layers that lose most by quantizing.
    """
    float_share = check_fraction("float_share", float_share)
    detector = Detector(model, backend="cpu", sensor=sensor)
    source = detector.model
    # Copies, since a head's convolution may also be read by another layer or head.
    heads = tuple(replace(last_convolution(parts)) for parts in read_heads(source))
    layers = in_order(heads)
    if any(layer.quantum for layer in layers):
        raise ValueError("model must be in float32, got one that is quantized already")
    encoded = [pillars for pillars in map(detector.encode, scans) if len(pillars.coords)]
    if not encoded:
        raise ValueError(f"scans must have points in the model's range {source.description.grid.point_range}, got none")

    activity = measure_activity(heads, encoded)
    work = {layer: _work(layer, activity[layer].cells) for layer in layers if isinstance(layer, Convolution)}
    for head in heads[1:]:
        work[head] *= min(_TRIAL_CELLS / max(activity[head].cells, 1), 1)  # they run at candidates only
    total = max(sum(work.values()), 1)
    integer: list[Layer] = [layer for layer in work if can_be_integer(layer)]

    error_of = _error_measure(source, encoded[:: math.ceil(len(encoded) / _TRIAL_SCANS)], detector.threads)
    whole_error = max(error_of(write_model(source, heads, activity, integer)), 1e-30)
    shares = {
        layer: (error_of(write_model(source, heads, activity, [layer])) / whole_error, cost / total)
        for layer, cost in work.items()
        if layer in integer and cost / total <= float_share
    }
    spent = 0.0
    for layer, (error, cost) in sorted(shares.items(), key=lambda item: item[1][1] / max(item[1][0], 1e-30)):
        if error >= max(_SENSITIVE * cost, _NOTICEABLE) and spent + cost <= float_share:
            integer.remove(layer)
            spent += cost

    in_float = [cost for layer, cost in work.items() if layer not in integer]
    return Quantized(write_model(source, heads, activity, integer), len(integer), len(in_float), sum(in_float) / total)


def _work(layer: Convolution, cells: float) -> float:
    return cells * sum(weight.size for weight in layer.weights) / len(layer.taps[0].phases) ** 2


def _error_measure(model: Model, scans: Sequence[Pillars], threads: int) -> Callable[[Model], float]:
    """The squared error of a model's heads against `model`'s, at the cells that `model` scores highest."""
    cells: list[np.ndarray] = []
    box_channels = 7 * len(model.description.head.anchors)

    def outputs(candidate: Model) -> np.ndarray:
        engine, rows = SparseEngine(candidate), []
        for number, scan in enumerate(scans):
            with engine.run(scan.features, scan.coords, threads) as heads:
                every_cell, logits = heads.candidates(float(np.finfo(np.float32).min))
                if number == len(cells):
                    cells.append(np.sort(np.argsort(logits.max(axis=1))[-_TRIAL_CELLS:]))
                # A box term is in anchor sizes: 0.1 of one costs as much as 1 in a logit.
                boxes = 10 * heads.regression(every_cell[cells[number]])[:, :box_channels]
                rows.append(
                    np.hstack([logits[cells[number]].max(axis=1, keepdims=True), boxes / math.sqrt(box_channels)])
                )
        return np.concatenate(rows)

    expected = outputs(model)
    return lambda candidate: float(np.square(outputs(candidate) - expected).sum())
