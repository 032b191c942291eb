"""Quantizes a model for the sparse engine, and chooses the layers that stay in float."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pillarkit.core.checks import check_fraction
from pillarkit.core.cloud import Points
from pillarkit.core.files import StrPath
from pillarkit.detect import Detector, Pillars, Sensor
from pillarkit.engine import SparseEngine
from pillarkit.engine.graph import read_heads
from pillarkit.engine.heads import last_convolution, layers_near_candidates
from pillarkit.engine.layers import Convolution, Layer, in_order
from pillarkit.model import Model
from pillarkit.quantization.calibration import measure_layers
from pillarkit.quantization.scans import no_points_in_range, with_sweeps
from pillarkit.quantization.second_stage import quantize_second_stage
from pillarkit.quantization.writer import can_be_integer, write_model

FLOAT_SHARE = 0.3
_TRIAL_SCANS = 8  # for measuring a layer's error
_TRIAL_CELLS = 100  # the highest-scoring cells of each scan
_ANY_LOGIT = float(np.finfo(np.float32).min)
_BOX_WEIGHT = 10  # an error of 0.1 in a box term counts as much as an error of 1 in a logit
_NOTICEABLE = 0.03  # a layer stays in float if its share of the error is this much, and more than its share of the work


@dataclass(frozen=True)
class Quantized:
    """A quantized model, its first stage's int8 and float convolutions, and the float ones' share of the work."""

    model: Model
    integer_layers: int
    float_layers: int
    float_share: float


def quantize(
    model: Model | StrPath | None,
    scans: Iterable[Points],
    *,
    float_share: float | None = None,
    sensor: Sensor | None = None,
) -> Quantized:
    """Quantize a model's networks to 8-bit weights and 7-bit activations. The encoder stays in float.

    Args:
        model: As for `Detector`. Its graph must be one that the sparse engine runs.
        scans: Some 20 to 100 scans like those that the model will meet, with objects in them.
        float_share: How much of the first stage's work may stay in float, for the layers that lose most by quantizing.
            By default it is 0.3, or 0 if a second stage will correct the boxes.
        sensor: As for `Detector`.
    """
    if float_share is not None:
        float_share = check_fraction("float_share", float_share)
    detector = Detector(model, backend="cpu", sensor=sensor)
    source = detector.model
    if source.is_quantized:
        raise ValueError("model must be in float32, got one that is quantized already")
    if float_share is None:
        float_share = 0 if source.description.refinement else FLOAT_SHARE
    score_outputs, box_outputs = read_heads(source)
    # These are copies, since a head's convolution may also be read by another layer or head.
    heads = tuple(replace(last_convolution(parts)) for parts in score_outputs + box_outputs)
    layers = in_order(heads)
    clouds = list(with_sweeps(detector, scans))
    encoded = [pillars for pillars in map(detector.encode, clouds) if len(pillars.coords)]
    if not encoded:
        raise no_points_in_range(source)

    ranges, cells = measure_layers(heads, encoded)
    (radii,) = layers_near_candidates(heads[: len(score_outputs)], [heads[len(score_outputs) :]])
    for layer, radius in radii.items():
        cells[layer] = min(cells[layer], _TRIAL_CELLS * (2 * radius + 1) ** 2)
    work: dict[Layer, float] = {layer: _work(layer, cells[layer]) for layer in layers if isinstance(layer, Convolution)}
    total = max(sum(work.values()), 1)
    integer: list[Layer] = [layer for layer in work if can_be_integer(layer)]

    # The heads are all int8 or all float. Otherwise the map that they read would be stored, and not fused into them.
    groups = [[layer] for layer in integer if layer not in heads] + [[head for head in heads if head in integer]]
    costs = [sum(work[layer] for layer in group) / total for group in groups]
    if float_share:
        error_of = _error_measure(source, encoded[:: math.ceil(len(encoded) / _TRIAL_SCANS)], detector.threads)
        errors = [error_of(write_model(source, heads, ranges, group)) for group in groups]
        sensitive = {layer for number in _most_sensitive(errors, costs, float_share) for layer in groups[number]}
        integer = [layer for layer in integer if layer not in sensitive]

    in_float = [cost for layer, cost in work.items() if layer not in integer]
    quantized = write_model(source, heads, ranges, integer)
    if source.description.refinement:
        quantized = quantized.replace(refinement=quantize_second_stage(detector, clouds))
    return Quantized(quantized, len(integer), len(in_float), sum(in_float) / total)


def _work(layer: Convolution, cells: float) -> float:
    return cells * sum(weight.size for weight in layer.weights) / len(layer.taps[0].phases) ** 2


def _most_sensitive(errors: list[float], costs: list[float], budget: float) -> list[int]:
    shares, chosen = np.array(errors) / max(sum(errors), 1e-30), []
    for number in np.argsort(np.array(costs) / np.maximum(shares, 1e-30), kind="stable").tolist():
        if shares[number] >= max(costs[number], _NOTICEABLE) and costs[number] <= budget:
            chosen.append(number)
            budget -= costs[number]
    return chosen


def _error_measure(model: Model, scans: Sequence[Pillars], threads: int) -> Callable[[Model], float]:
    """Return a function that gives a model's squared error in scores and boxes, where `model` scores highest."""
    box_channels = model.description.head.box_channels(len(model.description.classes))
    reference, trials = SparseEngine(model), []
    for scan in scans:
        with reference.run(scan.features, scan.coords, threads) as heads:
            cells, logits = heads.candidates(_ANY_LOGIT)
        best = np.sort(np.argsort(logits.max(axis=1))[-_TRIAL_CELLS:])
        scores = np.exp(-np.logaddexp(0, -logits[best].max(axis=1).astype(float)))
        trials.append((scan, cells[best], logits[best].argmax(axis=1), np.sqrt(scores)))

    def weighted_outputs(engine: SparseEngine) -> np.ndarray:
        found = []
        for scan, cells, channels, weights in trials:
            with engine.run(scan.features, scan.coords, threads) as heads:
                logits = np.take_along_axis(heads.logits(cells), channels[:, None], axis=1)
                terms = np.take_along_axis(heads.regression(cells), box_channels[channels], axis=1)
            found.append(np.hstack([logits, _BOX_WEIGHT * terms]) * weights[:, None])
        return np.concatenate(found)

    expected = weighted_outputs(reference)
    return lambda candidate: float(np.square(weighted_outputs(SparseEngine(candidate)) - expected).sum())
