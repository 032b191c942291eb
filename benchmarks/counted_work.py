"""Count the work of the bundled model in int8 on the article's 32,000 points, and print it as JSON.

`cortex_a55` runs this in a process of its own, since no kernel can run in that one.
"""

import json
import math

import numpy as np

import pillarkit as pk
from benchmarks.scans import full_scans, thinned
from benchmarks.timing import median_ms
from pillarkit.detect import refiner
from pillarkit.engine.graph import read_heads
from pillarkit.engine.heads import last_convolution
from pillarkit.engine.layers import Convolution
from pillarkit.engine.weights import padded
from pillarkit.quantization import quantize
from pillarkit.quantization.calibration import measure_layers


def product(layer: Convolution, cells: float, in_bytes: bool) -> dict:
    taps = math.prod(len(own.phases[0]) for own in layer.taps)
    depth = taps * sum(padded(source.channels) for source in layer.sources)
    return {"cells": cells, "depth": depth, "width": padded(layer.channels), "pieces": taps, "bytes": in_bytes}


def count() -> dict:
    scans, source = [thinned(scan, 32_000) for scan in full_scans()], pk.Detector(threads=1)
    encoded = list(map(source.encode, scans))
    (scores,), _ = read_heads(source.model)
    _, cells = measure_layers((last_convolution(scores),), encoded)
    products = [product(layer, count, True) for layer, count in cells.items() if isinstance(layer, Convolution)]
    # The engine gives each map that the head reads a term of its own, on that map's cells.
    head = list(cells)[-1]
    products[-1:] = [products[-1] | {"cells": cells[own], "depth": padded(own.channels)} for own in head.sources]
    # A sum reads two maps, one of which is first rounded to bytes for its other reader.
    summed = sum(
        2 * count * padded(layer.channels)
        for layer, count in cells.items()
        if len(layer.sources) == 2 and layer is not head
    )

    detector = pk.Detector(quantize(source.model, scans, float_share=0).model, threads=1)
    chain, seen = detector._pipeline._decoding._refiner._chain, []
    describe = refiner.describe
    refiner.describe = lambda *arguments: seen.append(describe(*arguments)) or seen[-1]
    stages = np.median([[list(detector(scan).timings.values()) for scan in scans] for _ in range(9)], axis=0).mean(
        axis=0
    )
    regions = float(np.mean([len(maps) for maps in seen[-3:]]))
    second = [
        product(layer, regions * math.prod(layer.shape), layer.weight_scales is not None)
        | {"pieces": len(layer.weights[0])}
        for layer in chain._layers
        if isinstance(layer, Convolution)
    ]
    chain_ms = np.mean([median_ms(lambda maps=maps: chain(maps, 1), samples=9) for maps in seen[-3:]])
    fitted = [detector._fit(scan, None).points for scan in scans]
    encoder_ms = np.mean([median_ms(lambda own=own: detector._encoder(own, 1), samples=9) for own in fitted])
    return {
        "points": float(np.mean([own.counts.sum() for own in encoded])),
        "pillars": float(np.mean([len(own.counts) for own in encoded])),
        "channels": source.model.description.encoder.channels,
        "regions": regions,
        "first": products,
        "summed": summed,
        "second": second,
        "rest_ms": float(stages[-1] - stages[1] - chain_ms - encoder_ms),
    }


if __name__ == "__main__":
    print(json.dumps(count()))
