"""Quantizes the second stage's network, on the regions of the first stage's proposals."""

from collections.abc import Iterator, Sequence

import numpy as np

from pillarkit.core.checks import read_only
from pillarkit.core.cloud import Points
from pillarkit.detect import Detector
from pillarkit.detect.backends import BackendSpec
from pillarkit.detect.fitting import fit_scan
from pillarkit.detect.pipeline import HostPipeline
from pillarkit.detect.refiner import proposal_rules
from pillarkit.detect.stream import finish
from pillarkit.engine.layers import Convolution, Layer
from pillarkit.model import Refinement
from pillarkit.quantization.rounding import ChannelRanges
from pillarkit.quantization.writer import write_network
from pillarkit.refine.chain import Chain, read_chain
from pillarkit.refine.regions import describe, input_channels, without_negative_values

_MIN_REGIONS = 50  # with fewer, the ranges would clip other objects, so the network stays in float


def quantize_second_stage(detector: Detector, scans: Sequence[Points]) -> Refinement:
    """Return the second stage with its convolutions in int8, except the last two, which cost little."""
    refinement, classes = proposal_rules(detector.model.description)[0], len(detector.classes)
    layers = read_chain(refinement.graph(), refinement.cells[:2], input_channels(refinement, classes))
    convolutions = [layer for layer in layers if isinstance(layer, Convolution)]
    if len(convolutions) < len(layers) - 1 or len(convolutions) < 3:
        return refinement

    # Bytes hold no negative values, so a new first layer adds to those inputs, and the next takes that away again.
    source, first, matrix = layers[0], convolutions[0], without_negative_values(refinement, classes)
    lift = Convolution(
        shape=source.shape, sources=(source,), weights=(matrix[None, None],), bias=source.bias, relu=True
    )
    first.sources, first.weights = (lift,), ((np.linalg.inv(matrix) @ first.weights[0]).astype(np.float32),)
    layers.insert(1, lift)

    chain = Chain(layers)
    measured = [(len(maps), chain.peaks(maps)) for maps in _regions(detector, scans)]
    if sum(count for count, _ in measured) < _MIN_REGIONS:
        return refinement
    ranges: dict[Layer, ChannelRanges] = {}
    for layer, *peaks in zip(layers, *(own for _, own in measured), strict=True):
        ranges[layer] = ChannelRanges(np.quantile(peaks, 0.9, axis=0), np.zeros(layer.channels))
    # A class or a size that calibration did not meet must still fit.
    ranges[lift] = ranges[lift]._replace(peaks=np.maximum(ranges[lift].peaks, np.abs(matrix).sum(axis=0)))
    integer = [layer for layer in convolutions[:-2] if layer.sources[0].relu]
    return refinement.with_graph(write_network("regions", {layers[-1]: "corrections"}, ranges, integer))


def _regions(detector: Detector, scans: Sequence[Points]) -> Iterator[np.ndarray]:
    """Yield the second stage's input for each scan that has proposals, down to the lowest score worth reporting."""
    description = detector.model.description
    refinement, selection = proposal_rules(description)
    first_stage = detector.model.replace(selection=selection, refinement=None)
    pipeline = HostPipeline(first_stage, BackendSpec(), None, refine=False)
    for scan in scans:
        points = read_only(description.encoder.transform_points(fit_scan(scan, description, detector.sensor).points))
        found = finish(pipeline.run([points], detector.threads))[0].found
        if len(found.boxes):
            yield describe(refinement, points, found.boxes, found.labels, len(description.classes))
