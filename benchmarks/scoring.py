"""`pillarkit eval` on KITTI's validation split, beside the figures and the time recorded for OpenPCDet's scorer.

python -m benchmarks.scoring
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import SHARED, median_ms, print_table
from pillarkit.evaluation import evaluate, evaluate_frames
from pillarkit.io.kitti import LidarLabels

PEER = SHARED / "peers/kitti_eval"


def largest_gaps(ours: dict, theirs: dict) -> np.ndarray:
    return np.abs(
        [
            np.subtract(ours[recall][name][overlap][metric], values)
            for recall in ("R11", "R40")
            for name, overlaps in theirs[recall].items()
            for overlap, metrics in overlaps.items()
            for metric, values in metrics.items()
        ]
    )


def crowded_frames(frames: int, objects: int, copies: int) -> tuple[list[LidarLabels], list[LidarLabels]]:
    rng, labels, detections = np.random.default_rng(0), [], []
    for _ in range(frames):
        boxes, names = np.tile([0, 0, 0, 4, 2, 1.5, 0], (objects, 1)), rng.choice(["Car", "Van", "Bus"], objects)
        boxes[:, :2] = rng.uniform(-75, 75, (objects, 2))
        guesses = boxes.repeat(copies, axis=0) + rng.normal(0, 0.1, (objects * copies, 7))
        labels.append(LidarLabels(boxes, names, np.ones(objects)))
        detections.append(LidarLabels(guesses, names.repeat(copies), rng.random(len(guesses))))
    return labels, detections


def main(folder: Path) -> None:
    for name in "label_2", "detections":
        with tarfile.open(PEER / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    inputs = folder / "label_2", folder / "detections"
    command = [sys.executable, "-m", "pillarkit", "eval", *inputs, "--ids", PEER / "ids.txt", "--json"]

    def run(*options: object) -> bytes:
        environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}
        return subprocess.run([*command, *options], env=environment, capture_output=True, check=True).stdout

    first = median_ms(run, samples=1, warmups=0)
    expected = json.loads((PEER / "expected.json").read_text())
    gaps = largest_gaps(json.loads(run()), expected)
    print(f"{(gaps <= 0.01).sum()} of {gaps.size} figures are within 0.01 of OpenPCDet's; largest gap {gaps.max():.2g}")
    crowd = crowded_frames(1000, 60, 3)
    timings = {
        "The command, first run ever": first,
        "The command": median_ms(run, samples=5, warmups=0),
        "The command with --plot": median_ms(lambda: run("--plot", folder / "curves.png"), samples=3, warmups=0),
        "evaluate(), reading the files": median_ms(lambda: evaluate(*inputs), samples=3, warmups=1),
        "OpenPCDet, without reading (recorded earlier)": expected["seconds"]["wall"] * 1e3,
        "LiDAR mode: 60,000 labels, 180,000 detections": median_ms(
            lambda: evaluate_frames(*crowd), samples=3, warmups=0
        ),
    }
    print_table(["What", "Seconds"], [(name, taken / 1e3) for name, taken in timings.items()])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
