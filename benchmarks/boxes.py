"""IoU, NMS and points in boxes beside mmcv's CPU operators, if mmcv is installed. Those use one thread.

python -m benchmarks.boxes [--threads N]
"""

import argparse
import functools
import importlib.util

import numpy as np
import torch

import pillarkit as pk
import pillarkit.torch as pkt
from benchmarks.pooling import CAR, cars_on, read_scan, timed_briefly
from benchmarks.timing import SHARED, median_ms, print_table
from pillarkit.compat import mmcv as drop_in

FLAT = [0, 1, 3, 4, 6]


def cars(count, objects, rng):
    """Boxes over KITTI's range, as jittered copies of `objects` cars."""
    centres, yaws = rng.uniform((0, -40, -1), (70, 40, -0.8), (objects, 3)), rng.uniform(-np.pi, np.pi, objects)
    originals = np.column_stack([centres, np.tile(CAR, (objects, 1)), yaws])
    jitter = rng.normal(0, (0.3, 0.3, 0.05, 0.2, 0.1, 0.1, 0.1), (count, 7))
    return (originals[np.arange(count) % objects] + jitter).astype(np.float32)


def jobs():
    """A label, our NumPy call, and mmcv's function name with its arguments."""
    rng = np.random.default_rng(0)
    for count, kind, objects in (
        (1000, "scattered", 1000),
        (1000, "clustered", 20),
        (1000, "one pile", 1),
        (100, "clustered", 5),
    ):
        boxes = cars(count, objects, rng)
        flat = torch.from_numpy(boxes[:, FLAT].copy())
        ours = functools.partial(pk.ops.iou_bev, boxes, boxes)
        yield f"IoU, {count:,} x {count:,}, {kind}", ours, "box_iou_rotated", (flat, flat)
    for count, kind, objects in (4096, "scattered", 4096), (4096, "clustered", 40), (300, "clustered", 15):
        boxes, scores = cars(count, objects, rng), rng.permutation(count).astype(np.float32) / count
        for threshold in 0.01, 0.7:
            arguments = torch.from_numpy(boxes[:, FLAT].copy()), torch.from_numpy(scores), threshold
            ours = functools.partial(pk.ops.nms, boxes, scores, threshold)
            yield f"NMS at {threshold}, {count:,}, {kind}", ours, "nms_rotated", arguments
    points = read_scan(SHARED / "data/kitti/full_scans/000008.bin")[:120_000].copy()
    near = points[np.hypot(points[:, 0], points[:, 1]) < 8]
    for kind, boxes in ("scattered", cars(100, 100, rng)), ("clustered", cars_on(near, 100, rng)):
        boxes = pk.ops.convert_boxes(boxes, "center", "bottom")
        arguments = torch.from_numpy(points)[None], torch.from_numpy(boxes)[None]
        ours = functools.partial(pk.ops.points_in_boxes, points, boxes, all_boxes=True, origin="bottom")
        yield f"{len(points):,} points in 100 boxes, {kind}", ours, "points_in_boxes_cpu", arguments


def disagreement(name, ours, theirs):
    """mmcv computes in float32, so a few results at a threshold or a face may differ."""
    if name == "nms_rotated":
        return len(np.setxor1d(ours, theirs[1])) / len(ours)
    return np.mean(abs(ours - theirs.numpy().reshape(ours.shape)) > 1e-3) * (ours.size / np.count_nonzero(ours))


def rows(peer):
    for label, ours, name, arguments in jobs():
        ours_ms, drop_in_ms = median_ms(ours), median_ms(functools.partial(getattr(drop_in, name), *arguments))
        if peer is None:
            yield label, "-", ours_ms, "-", drop_in_ms, "-"
            continue
        theirs = functools.partial(getattr(peer, name), *arguments)
        assert disagreement(name, ours(), theirs()) < 1e-3, label
        their_ms = timed_briefly(theirs)
        yield label, their_ms, ours_ms, their_ms / ours_ms, drop_in_ms, their_ms / drop_in_ms


def anchor_rows():
    rng = np.random.default_rng(0)
    y, x, size, turn = np.indices((248, 216, 3, 2)).reshape(4, -1)
    sizes, scores = np.array([CAR, [0.8, 0.6, 1.73], [1.76, 0.6, 1.73]])[size], rng.random(len(x))
    for label, scale, noise in ("as they are", 1, 0), ("100 times the size", 100, 0), ("random shapes", 1, 1):
        shapes = sizes * scale * np.exp(rng.normal(0, noise, sizes.shape))
        boxes = np.column_stack([x * 0.32, y * 0.32, 0 * x, shapes, turn * 1.57 + rng.normal(0, noise, len(x))])
        yield label, *(timed_briefly(functools.partial(pk.ops.nms, boxes, scores, limit)) for limit in (0.01, 0.5, 0.9))


def other_rows():
    """Operators that mmcv has for CUDA only, beside what one would write in PyTorch."""
    rng = np.random.default_rng(0)
    points = torch.from_numpy(read_scan(SHARED / "data/kitti/full_scans/000008.bin").copy())
    features = torch.randn(len(points), 64)
    coords = pkt.voxelize(points, (0.16, 0.16, 4), (-69.12, -69.12, -3, 69.12, 69.12, 1), None).point_coords
    rois = torch.from_numpy(cars_on(points.numpy(), 128, rng))

    def scatter_in_torch():
        kept = coords[:, 0] >= 0
        cells, rows = (coords[kept, 1] * 1024 + coords[kept, 2]).unique(return_inverse=True)
        return torch.full((len(cells), 64), -torch.inf).scatter_reduce_(
            0, rows[:, None].expand(-1, 64), features[kept], "amax"
        )

    def gather_in_torch():
        x, y, z = (points[:, axis] - rois[:, axis, None] for axis in range(3))
        cos, sin, half = rois[:, 6:].cos(), rois[:, 6:].sin(), rois[:, 3:6, None] / 2
        inside = (
            ((x * cos + y * sin).abs() < half[:, 0])
            & ((y * cos - x * sin).abs() < half[:, 1])
            & (z.abs() <= half[:, 2])
        )
        counts = inside.sum(1, keepdim=True)
        places = counts.cumsum(0) - counts + torch.arange(512) % counts
        return torch.cat([points, features], 1)[inside.nonzero()[places, 1]]

    for label, theirs, ours in (
        ("dynamic scatter, max", scatter_in_torch, lambda: pkt.dynamic_scatter(features, coords).features),
        ("RoI point pooling, 128 x 512", gather_in_torch, lambda: pkt.roipoint_pool3d(rois, points, features).pooled),
    ):
        assert torch.equal(ours(), theirs()), label
        their_ms, ours_ms = timed_briefly(theirs), median_ms(ours)
        yield label, their_ms, ours_ms, their_ms / ours_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    pk.set_num_threads(threads)
    torch.set_num_threads(threads)
    peer = importlib.import_module("mmcv.ops") if importlib.util.find_spec("mmcv") else None
    print(f"Milliseconds, on {threads} thread(s)")
    print_table(["job", "mmcv", "NumPy", "mmcv / NumPy", "drop-in", "mmcv / drop-in"], rows(peer))
    print_table(["full scan, 64 channels", "plain PyTorch", "pillarkit.torch", "ratio"], other_rows())
    print_table(["NMS of 321,408 anchors", "at 0.01", "at 0.5", "at 0.9"], anchor_rows())


if __name__ == "__main__":
    main()
