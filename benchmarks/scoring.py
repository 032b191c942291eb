"""`pillarkit eval` on KITTI's validation split, beside the figures and the time recorded for OpenPCDet's scorer.

python -m benchmarks.scoring
"""

import json
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import SHARED, brief_ms, median_ms, print_table, python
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
    command = ["-m", "pillarkit", "eval", *inputs, "--ids", PEER / "ids.txt", "--json"]

    def run(*options: object) -> bytes:
        return python(*command, *options, NUMBA_CACHE_DIR=folder / "cache")

    first = median_ms(run, samples=1, warmups=0)
    expected = json.loads((PEER / "expected.json").read_text())
    gaps = largest_gaps(json.loads(run()), expected)
    assert gaps.max() <= 0.01, gaps.max()
    timings = {
        "The command, first run ever": first,
        "The command": median_ms(run, samples=5, warmups=0),
        "The command with `--plot`": median_ms(lambda: run("--plot", folder / "curves.png"), samples=3, warmups=0),
        "`evaluate()`, including reading the 7,538 files": median_ms(lambda: evaluate(*inputs), samples=3, warmups=1),
        "OpenPCDet's scorer on one EPYC core, without reading or compiling (a recorded time)": expected["seconds"][
            "wall"
        ]
        * 1e3,
    }
    for frames in 10, 1000, 10_000:
        score = partial(evaluate_frames, *crowded_frames(frames, 60, 3))
        timings[f"LiDAR mode in memory: {frames * 60:,} labels, {frames * 180:,} detections"] = brief_ms(score, 2)
    print_table(["What", "Seconds"], [(name, taken / 1e3) for name, taken in timings.items()])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
