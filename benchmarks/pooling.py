"""RoI-aware pooling beside the plain algorithm and the memory floor.

python -m benchmarks.pooling [parta2] [matrix] [large] [--threads N]
"""

import argparse
import itertools
import tracemalloc

import numpy as np
import torch

import pillarkit as pk
import pillarkit.torch as pkt
from benchmarks import pooling_baseline
from benchmarks.scans import cars_on
from benchmarks.timing import SHARED, brief_ms, median_ms, print_table, versus

SLOTS = 128
GATHER_BYTES = 1 << 18  # the floor gathers into a buffer that stays in the cache


def timed(call):
    return median_ms(call, samples=100, warmups=50)


def fill_ms(like):
    buffer = np.ones(like.nbytes, np.uint8)  # bytes, for which NumPy calls memset
    return brief_ms(lambda: buffer.fill(0))


def gather_ms(features, table):
    kept = table[:, 1:][np.arange(1, table.shape[1]) <= table[:, :1]].astype(np.intp)
    rows = np.ones((GATHER_BYTES // features[0].nbytes, features.shape[1]), features.dtype)
    parts = [(part, rows[: len(part)]) for part in np.split(kept, range(len(rows), len(kept), len(rows)))]
    return brief_ms(lambda: [features.take(part, 0, out, "clip") for part, out in parts])


def read_scan(path):
    return np.fromfile(path, np.float32).reshape(-1, 4)[:, :3]


def parta2_row(inputs):
    """Kept points, then the times of one scan."""
    tensors = *map(torch.from_numpy, inputs[:2]), torch.from_numpy(inputs[2]).requires_grad_()
    expected, _, table = pooling_baseline.pool(*inputs, 12, SLOTS, "max")
    baseline = median_ms(lambda: pooling_baseline.pool(*inputs, 12, SLOTS, "max"), samples=3, warmups=0)
    np.testing.assert_array_equal(pk.ops.roiaware_pool3d(*inputs, 12), expected)
    tracemalloc.start()
    pooled, backward = pk.ops.roiaware_pool3d_vjp(*inputs, 12)
    extra = (tracemalloc.get_traced_memory()[1] - pooled.nbytes) / 1e6
    tracemalloc.stop()
    buffer = np.ones(pooled.nbytes, np.uint8)
    fill, ours = timed(lambda: buffer.fill(0)), timed(lambda: pk.ops.roiaware_pool3d(*inputs, 12))
    recorded, back = timed(lambda: pkt.roiaware_pool3d(*tensors, 12)), timed(lambda: backward(pooled))
    return table[:, 0].sum(), baseline, fill, ours, ours / fill, recorded, recorded / fill, back, extra


def parta2_rows():
    rng, rows = np.random.default_rng(0), []
    for path in sorted(SHARED.glob("data/kitti/val/velodyne/*.bin")):
        if len(scan := read_scan(path)) >= 16_000:
            chosen = rng.choice(len(scan), 16_000, replace=False)
            points = scan[chosen if len(rows) % 2 else np.sort(chosen)]  # shuffled, as in training, or in scan order
            features = rng.normal(size=(16_000, 16)).astype(np.float32)
            rows.append(parta2_row((cars_on(points, 128, rng), points, features)))
    for name, quantile in ("least", 0), ("median", 0.5), ("90th percentile", 0.9), ("most", 1):
        yield f"{name} of {len(rows)}", *np.quantile(rows, quantile, axis=0)


def compare(rois, points, features, out_size, mode):
    """Output size, kept points, then for each direction the baseline, ours beside it, and ours over the floor."""
    arguments = rois, points, features, out_size, SLOTS, mode
    expected, plain_backward, table = pooling_baseline.pool(*arguments)
    pooled, backward = pk.ops.roiaware_pool3d_vjp(*arguments)
    np.testing.assert_array_equal(pk.ops.roiaware_pool3d(*arguments), expected)
    np.testing.assert_allclose(backward(pooled), plain_backward(pooled), rtol=2e-3, atol=1e-3)
    gather = gather_ms(features, table)
    row = [pooled.nbytes / 1e6, f"{table[:, 0].sum():,}"]
    for plain, ours, filled in (
        (lambda: pooling_baseline.pool(*arguments), lambda: pk.ops.roiaware_pool3d(*arguments), pooled),
        (lambda: plain_backward(pooled), lambda: backward(pooled), features),
    ):
        plain_ms, our_ms, floor = brief_ms(plain), timed(ours), fill_ms(filled) + gather
        row += [plain_ms, versus(our_ms, plain_ms), our_ms / floor]
    both = (
        brief_ms(lambda pool=pool: pool(*arguments)[1](pooled))
        for pool in (pk.ops.roiaware_pool3d_vjp, pooling_baseline.pool)
    )
    row.append(versus(*both))
    return row


def matrix_inputs(density, boxes, channels, dtype):
    rng = np.random.default_rng(20260702)
    # Dense boxes overlap and hold about 60% of the points each; sparse ones hold about eight.
    spread, extent = ((0.5, 0.5, 0.1), (2, 2, 1)) if density == "dense" else ((16, 16, 0.1), (18, 18, 1))
    centres, sizes = rng.uniform(-1, 1, (boxes, 3)) * spread, rng.uniform(0.9, 1.1, (boxes, 3)) * (4, 2.5, 2)
    rois = np.column_stack([centres, sizes, rng.uniform(-np.pi, np.pi, boxes)]).astype(np.float32)
    points = (rng.uniform(-1, 1, (1024, 3)) * extent).astype(np.float32)
    return rois, points, rng.normal(size=(1024, channels)).astype(dtype)


def matrix_rows(options):
    for mode, dtype, density, boxes, channels in itertools.product(
        options.modes, options.dtypes, ("sparse", "dense"), options.boxes, options.channels
    ):
        rois, points, features = matrix_inputs(density, boxes, channels, dtype)
        yield mode, dtype, density, boxes, channels, *compare(rois, points, features, 4, mode)


def large_rows():
    rng = np.random.default_rng(0)
    points = np.concatenate([read_scan(path) for path in sorted(SHARED.glob("data/kitti/full_scans/*.bin"))])[:200_000]
    for mode, (boxes, channels, cells) in itertools.product(("max", "avg"), [(512, 16, 12), (1024, 64, 4)]):
        features = rng.normal(size=(len(points), channels)).astype(np.float32)
        yield mode, boxes, channels, cells, *compare(cars_on(points, boxes, rng), points, features, cells, mode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["parta2", "matrix", "large"])
    parser.add_argument("--threads", type=int, default=1, help="ours only: the baseline and the floor use one")
    parser.add_argument("--modes", nargs="+", default=["max", "avg"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16"])
    parser.add_argument("--boxes", nargs="+", type=int, default=[1, 64, 1024])
    parser.add_argument("--channels", nargs="+", type=int, default=[64, 512])
    options = parser.parse_args()
    pk.set_num_threads(options.threads)
    compared = ["output MB", "kept points", "forward: baseline", "ours", "/ floor", "backward: baseline", "ours"]
    compared += ["/ floor", "both, ours"]
    ratios = ["zero-fill", "NumPy", "NumPy / fill", "torch", "torch / fill"]
    tables = {
        "parta2": (["scans", "kept points", "baseline", *ratios, "backward", "extra MB"], parta2_rows()),
        "matrix": (["mode", "type", "cells", "boxes", "channels", *compared], matrix_rows(options)),
        "large": (["mode", "boxes", "channels", "cells a side", *compared], large_rows()),
    }
    print(f"Milliseconds, on {options.threads} thread(s)")
    for name in options.tables:
        print_table(*tables[name])


if __name__ == "__main__":
    main()
