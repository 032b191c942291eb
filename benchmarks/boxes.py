"""IoU, NMS and points in boxes beside mmcv's CPU operators, and NMS at its hardest, all on one thread.

python -m benchmarks.boxes mmcv|nms
"""

import functools
import sys

import numpy as np
import torch

import pillarkit as pk
from benchmarks.scans import CAR, cars, cars_on, full_scans
from benchmarks.timing import brief_ms, median_ms, print_table
from pillarkit.compat import mmcv as drop_in

FLAT = [0, 1, 3, 4, 6]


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
    points = full_scans()[2][:120_000, :3].copy()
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


def mmcv_rows():
    from mmcv import ops as peer

    for label, ours, name, arguments in jobs():
        ours_ms, drop_in_ms = median_ms(ours), median_ms(functools.partial(getattr(drop_in, name), *arguments))
        theirs = functools.partial(getattr(peer, name), *arguments)
        assert disagreement(name, ours(), theirs()) < 1e-3, label
        their_ms = brief_ms(theirs)
        yield label, their_ms, ours_ms, their_ms / ours_ms, drop_in_ms, their_ms / drop_in_ms


def nms_rows():
    rng = np.random.default_rng(0)
    y, x, size, turn = np.indices((248, 216, 3, 2)).reshape(4, -1)
    sizes, scores = np.array([CAR, [0.8, 0.6, 1.73], [1.76, 0.6, 1.73]])[size], rng.random(len(x))
    for label, shapes, noise in (
        ("as they are", sizes, 0),
        ("100 times the size", 100 * sizes, 0),
        ("random shapes", sizes * np.exp(rng.normal(0, 1, sizes.shape)), 1),
        ("slivers of 50 m by 2 cm", np.tile([50, 0.02, 1], (len(x), 1)), 1),
    ):
        boxes = np.column_stack([x * 0.32, y * 0.32, 0 * x, shapes, turn * 1.57 + rng.normal(0, noise, len(x))])
        yield label, *(brief_ms(functools.partial(pk.ops.nms, boxes, scores, limit)) for limit in (0.01, 0.5, 0.9))


if __name__ == "__main__":
    pk.set_num_threads(1)
    torch.set_num_threads(1)
    pk.ops.nms(np.ones((2, 7)), [1, 2], 0.5)  # a long call is timed only once
    if sys.argv[1:] == ["mmcv"]:
        print_table(["job", "mmcv", "NumPy", "mmcv / NumPy", "drop-in", "mmcv / drop-in"], mmcv_rows())
    else:
        print_table(["NMS of 321,408 anchors", "at 0.01", "at 0.5", "at 0.9"], nms_rows())
