"""The steps around a detector, on tiny, usual and tenfold inputs: python -m benchmarks.workflows"""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

import pillarkit as pk
import pillarkit.torch as pkt
from benchmarks.scans import cars
from benchmarks.timing import SHARED, brief_ms, median_ms, print_table, python
from pillarkit.detect.sweeps import SweepBuffer
from pillarkit.model import Model
from pillarkit.model.parts import Sweeps

OBJECTS, SCANS = (3, 50, 500), (2, 20, 200)


def three_sizes() -> list[np.ndarray]:
    """A few points of a Pandar64 scan, all of it, and ten turned copies."""
    scan = pk.read(min((SHARED / "data/other_sensors/val/pandar64/points").iterdir())).points
    return [scan[::500].copy(), scan, np.concatenate([turned(scan, 0, 1, 0.002 * step) for step in range(10)])]


def turned(points: np.ndarray, first: int, second: int, angle: float) -> np.ndarray:
    points, (cos, sin) = points.copy(), (np.cos(angle), np.sin(angle))
    points[:, [first, second]] = points[:, [first, second]] @ np.array([[cos, sin], [-sin, cos]], np.float32)
    return points


def timed(make_call, inputs) -> list[float]:
    calls = list(map(make_call, inputs))
    return [(call(), brief_ms(call))[1] for call in calls]


def scan_rows(clouds: list[np.ndarray]):
    detector = pk.Detector()
    for title, change in (
        ("an array", lambda points: points),
        ("a tensor", torch.from_numpy),
        ("a tilted sensor", lambda points: turned(points, 0, 2, 0.25)),
        ("float64 map coordinates", lambda points: points[:, :3] + np.array([4e5, 5e6, 100])),
    ):
        yield f"`Detector`, {title}", *timed(lambda points: lambda: detector(points), map(change, clouds))

    description = Model.load("bundled").description
    encoder = description.encoder.replace(point_fields=("x", "y", "z", "time_lag"))
    description = description.replace(encoder=encoder, sweeps=Sweeps(count=10))

    def merging(points: np.ndarray):
        sweeps, steps = SweepBuffer(description, pk.Sensor(), None), itertools.count()

        def add() -> None:
            sweeps.add(pk.Cloud(points, pose=np.eye(4), time=next(steps) / 20))

        median_ms(add, samples=10, warmups=0)
        return add

    yield "Merging ten such sweeps", *timed(merging, clouds)

    def convolving(points: np.ndarray):
        cells = pk.ops.voxelize(points, (0.05, 0.05, 0.1), (-75, -75, -3, 75, 75, 3), max_points=None).coords
        indices, layer = (
            torch.from_numpy(np.pad(cells, ((0, 0), (1, 0)))),
            pkt.SubMConv3d(16, 16, 3).requires_grad_(False),
        )
        features = torch.ones(len(cells), 16)
        return lambda: layer(pkt.SparseConvTensor(features, indices, (60, 3000, 3000), 1))

    yield "`SubMConv3d` of 16 channels on 5 cm voxels", *timed(convolving, clouds)


def object_rows():
    rng = np.random.default_rng(0)
    results = [
        pk.Detections(boxes=cars(count, count, rng), scores=np.full(count, 0.9), names=["Car"] * count)
        for count in OBJECTS
    ]

    def tracking(found: pk.Detections):
        tracker, steps = pk.Tracker(), itertools.count()
        return lambda: tracker.update(found, time=next(steps) / 10, pose=np.eye(4))

    yield "`Tracker.update`", *timed(tracking, results)
    yield "`Detections.transform`", *timed(lambda found: lambda: found.transform(np.eye(4)), results)
    yield "`Detections.to_json`", *timed(lambda found: found.to_json, results)
    yield "Iterating over `Detections`", *timed(lambda found: lambda: list(found), results)


def command_rows(folder: Path):
    drive = sorted((SHARED / "data/drives/kitti_0005/points").iterdir())
    scans = [pk.read(path).points for path in drive[:20]]
    for count in SCANS:
        (folder / str(count)).mkdir()
        for number in range(count):
            scans[abs((number + 19) % 38 - 19)].tofile(folder / f"{count}/{number:04}.bin")  # forwards, then backwards

    def run(command: str, count: int, out: str, *options: str) -> None:
        shutil.rmtree(folder / "out", ignore_errors=True)
        python("-m", "pillarkit", command, folder / str(count), "--out", folder / "out" / out, *options)

    run("track", SCANS[0], "tracks.csv")
    for title, command, *arguments in (
        ("`detect --format sustechpoints`", "detect", "labels", "--format", "sustechpoints"),
        ("`track`, to CSV", "track", "tracks.csv"),
        ("`track`, to MCAP with the points", "track", "tracks.mcap"),
        ("`track`, to a GIF", "track", "tracks.gif"),
    ):
        calls = (lambda count=count, own=(command, *arguments): run(own[0], count, *own[1:]) for count in SCANS)
        yield title, *(median_ms(call, samples=1, warmups=0) for call in calls)


if __name__ == "__main__":
    sizes = three_sizes()
    print_table(("Milliseconds", *(f"{len(points):,} points" for points in sizes)), scan_rows(sizes))
    print_table(("Milliseconds", *(f"{count} objects" for count in OBJECTS)), object_rows())
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            ("Milliseconds, with start-up", *(f"{count} scans" for count in SCANS)), command_rows(Path(scratch))
        )
