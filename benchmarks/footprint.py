"""Start-up time, memory and scaling, each in a process of its own: python -m benchmarks.footprint"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import pillarkit as pk
from benchmarks.scans import full_scans, typical_scan
from benchmarks.timing import SHARED, median_ms, print_table, python
from pillarkit.bench.standard_model import standard_model

SCANS = SHARED / "data/kitti/val/velodyne"
PEAKS = """
import itertools, pathlib, re, sys, pillarkit as pk
detector, paths = pk.Detector(sys.argv[1]), sorted(pathlib.Path(sys.argv[2]).glob("*.bin"))
for number, path in zip(range(1, 401), itertools.cycle(paths)):
    detector(pk.read(path))
    if number in (100, 400):
        print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6)
"""


def command_seconds(folder: Path, *options: object, samples: int = 3) -> float:
    def run() -> None:
        shutil.rmtree(folder / "out", ignore_errors=True)  # or it would resume
        command = ["-m", "pillarkit", "detect", SCANS / "000008.bin", "--picture", "--out", folder / "out", *options]
        python(*command, NUMBA_CACHE_DIR=folder / "kernels")

    return median_ms(run, samples=samples, warmups=0) / 1e3


def rows(folder: Path):
    model = folder / "standard.onnx"
    standard_model(typical_scan()).save(model)
    yield "`pillarkit detect scan.bin --picture`, first run ever", f"{command_seconds(folder, samples=1):.1f} s"
    for name, options in (("bundled", ()), ("standard", ("--model", model))):
        seconds = command_seconds(folder, *options)
        yield f"The same later, {name} model", f"{seconds:.2f} s"

    for name, file in (("bundled", "bundled"), ("standard", model)):
        peaks = python("-c", PEAKS, file, SCANS, NUMBA_CACHE_DIR=folder / "kernels")
        yield (
            f"Peak memory, {name} model, after 100 and 400 scans",
            "{:.0f} and {:.0f} MB".format(*map(float, peaks.split())),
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
