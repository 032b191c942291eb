"""Start-up time, memory and scaling, each in a process of its own: python -m benchmarks.footprint"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pillarkit as pk
from benchmarks.scans import full_scans, typical_scan
from benchmarks.timing import SHARED, median_ms, print_table
from pillarkit.bench.standard_model import standard_model

SCANS = SHARED / "data/kitti/val/velodyne"
PEAKS = """
import itertools, pathlib, re, sys, pillarkit as pk
detector, paths = pk.Detector(sys.argv[1]), sorted(pathlib.Path(sys.argv[2]).glob("*.bin"))
for number, path in zip(range(1, 1001), itertools.cycle(paths)):
    detector(pk.read(path))
    if number in (100, 1000):
        print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6)
"""


def command_seconds(folder: Path, *options: object) -> float:
    command = [sys.executable, "-m", "pillarkit", "detect", SCANS / "000008.bin", "--picture", *options]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    start = time.perf_counter()
    subprocess.run(command, env=environment, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def rows(folder: Path):
    model = folder / "standard.onnx"
    standard_model(typical_scan()).save(model)
    yield "`pillarkit detect scan.bin --picture`, first run ever", f"{command_seconds(folder):.1f} s"
    for name, options in (("bundled", ()), ("standard", ("--model", model))):
        seconds = statistics.median(command_seconds(folder, *options) for _ in range(3))
        yield f"The same later, {name} model", f"{seconds:.2f} s"

    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    peaks = subprocess.run(
        [sys.executable, "-c", PEAKS, model, SCANS], env=environment, check=True, capture_output=True
    )
    yield (
        "Peak memory, standard model, after 100 and 1,000 scans",
        "{:.0f} and {:.0f} MB".format(*map(float, peaks.stdout.split())),
    )

    detector, scan, rng = pk.Detector(model), full_scans()[0], np.random.default_rng(0)
    for count in (125_000, 500_000, 2_000_000):
        points = np.resize(scan, (count, 4)) + rng.normal(0, (0.02, 0.02, 0.02, 0), (count, 4)).astype(np.float32)
        encode, whole = (
            median_ms(lambda call=call, points=points: call(points), samples=5) for call in (detector.encode, detector)
        )
        yield f"Standard model, {count:,} points: encoding, and all", f"{encode:.1f} and {whole:.0f} ms"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table(("What", "Measured"), rows(Path(scratch)))
