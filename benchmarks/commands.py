"""Imports and commands, each in a new process: python -m benchmarks.commands [start|detect [SCANS...]|others]"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import pillarkit as pk
from benchmarks.scans import camera_view_scans
from benchmarks.timing import SHARED, median_ms, print_table, python, side_by_side, versus
from pillarkit.model import BUNDLED_MODEL
from tests.io import writers

SCANS = SHARED / "data/kitti/val/velodyne"
LIBRARIES = "import numba, onnx, pydantic"
MOST_PEER_RUNS = 100
NETWORK_ALONE = """
import sys, numpy as np, onnxruntime
threads, count, *shape = map(int, sys.argv[2:])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
canvas = {session.get_inputs()[0].name: np.zeros(shape, np.float32)}
for _ in range(count):
    session.run(None, canvas)
"""


def start(_: Path) -> None:
    def rows():
        for title, code, peer, their_code in (
            ("`import pillarkit`", "import pillarkit", "starting Python (a floor)", "pass"),
            (
                "and reading a scan",
                f"import pillarkit as pk; pk.read({str(SCANS / '000008.bin')!r})",
                "`import numpy` (a floor)",
                "import numpy",
            ),
            (
                "and calling an operator",
                "import pillarkit as pk; pk.ops.nms([[1.0] * 7], [1], 0.5)",
                "`import numba` (a floor)",
                "import numba",
            ),
            ("and making a `Detector`", "import pillarkit as pk; pk.Detector()", f"`{LIBRARIES}` (a floor)", LIBRARIES),
            ("`import pillarkit.torch`", "import pillarkit.torch", "`import torch` (a floor)", "import torch"),
        ):
            python("-c", code)
            ours, theirs = side_by_side(partial(python, "-c", code), partial(python, "-c", their_code))
            yield title, ours, peer, theirs

    print_table(("In a new process", "ms", "Beside", "Its ms"), rows())


def command(folder: Path, *arguments: object) -> None:
    shutil.rmtree(folder / "out", ignore_errors=True)  # or it would resume
    python("-m", "pillarkit", *arguments)


def detect(folder: Path, *counts: str) -> None:
    detector, recorded = pk.Detector(), camera_view_scans()
    description = detector.model.description
    shape = 1, description.encoder.channels, *description.grid.canvas_shape
    command(folder, "detect", SCANS / "000008.bin")

    def row(count: int):
        scans, source = [recorded[number % len(recorded)] for number in range(count)], folder / str(count)
        source.mkdir()
        for number, scan in enumerate(scans):
            scan.tofile(source / f"{number:06d}.bin")
        bag = writers.recording(
            "ros1", folder / f"{count}-drive", (writers.as_records(s, writers.VELODYNE) for s in scans)
        )
        calls = [partial(command, folder, "detect", each, "--out", folder / "out") for each in (source, bag)]
        calls.append(lambda: [len(detector(scan)) for scan in scans])
        if count <= MOST_PEER_RUNS:
            calls.append(partial(python, "-c", NETWORK_ALONE, BUNDLED_MODEL, detector.threads, count, *shape))
        files, messages, in_memory, *peer = (taken / 1e3 for taken in side_by_side(*calls, seconds=4, rounds=1))
        return f"{count:,}", versus(files, *peer) if peer else files, messages, in_memory, *(peer or [""])

    header = (
        "Scans",
        "`detect` on a folder, s",
        "On a ROS 1 bag",
        "A `Detector` in memory",
        "ONNX Runtime, network alone",
    )
    print_table(header, map(row, map(int, counts or (1, 10, 100, 1000))))


def others(folder: Path) -> None:
    out, checkpoint = folder / "out", SHARED / "peers/models/mmdet3d_kitti/epoch_1.pth"
    commands = {
        "`--help`": ("--help",),
        "`demo`": ("demo", "--out", out / "demo.png"),
        "`inspect`, one scan": ("inspect", SCANS / "000008.bin"),
        "`import`, a small checkpoint": ("import", checkpoint, "-o", out / "model.onnx"),
        "`export`, the bundled model": ("export", "--target", "generic", "-o", out),
        "`quantize`, the same on a folder of 48 scans": ("quantize", "--calibrate", SCANS, "-o", out / "model.onnx"),
    }
    rows = (
        (title, median_ms(partial(command, folder, *words), samples=1, warmups=1) / 1e3)
        for title, words in commands.items()
    )
    print_table(("Command", "Seconds"), rows)


if __name__ == "__main__":
    parts = {"start": start, "detect": detect, "others": others}
    for name in sys.argv[1:2] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), *sys.argv[2:])
