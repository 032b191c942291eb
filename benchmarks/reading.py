"""Reading each format beside its library alone, and `detect` over many scans beside the detector in memory.

python -m benchmarks.reading [formats [NAME...] | many [folder,bag [MODEL]]]
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import laspy
import numpy as np
import pypcd4
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader
from trimesh.exchange.ply import load_ply

import pillarkit as pk
from benchmarks.timing import SHARED, print_table
from pillarkit.batch import Job
from tests.io import writers

FIELDS = ("x", "y", "z", "intensity")
SIZES = (20_000, 120_000, 1_200_000)
SCANS = 1000


def side_by_side(*calls: Callable[[], object], seconds: float = 0.15) -> list[float]:
    """Median milliseconds, taking turns so that all meet the same machine."""
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < end:
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) * 1e3 for taken in times]


def with_laspy(path: Path) -> np.ndarray:
    cloud = laspy.read(path)
    return np.column_stack([cloud.x, cloud.y, cloud.z, cloud.intensity])


def with_trimesh(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        loaded = load_ply(file)
    intensity = loaded["metadata"]["_ply_raw"]["vertex"]["data"]["scalar_Intensity"]
    return np.column_stack([loaded["vertices"], intensity]).astype(np.float32, copy=False)


def with_rosbags(message) -> np.ndarray:
    """rosbags stops at the message, so the fields are stacked as its users do it."""
    layout = {field.name: ("f4", field.offset) for field in message.fields[:4]}
    names, offsets = list(layout), [offset for _, offset in layout.values()]
    records = message.data.view(
        {"names": names, "formats": ["f4"] * 4, "offsets": offsets, "itemsize": message.point_step}
    )
    return np.column_stack([records[name] for name in FIELDS])


TYPES = writers.types_of(ros1=False)
LIBRARIES = {
    ".bin": lambda path: np.fromfile(path, np.float32).reshape(-1, 4),
    ".npy": np.load,
    ".pcd": lambda path: pypcd4.PointCloud.from_path(path).numpy(FIELDS),
    ".ply": with_trimesh,
    ".las": with_laspy,
    ".laz": with_laspy,
    ".csv": lambda path: np.loadtxt(path, np.float32, delimiter=",", skiprows=1),
    ".xyz": lambda path: np.loadtxt(path, np.float32),
}


def read_recording(path: Path) -> list[np.ndarray]:
    if path.suffix == ".mcap":
        with path.open("rb") as file:
            contents = (message.data for _, _, message in make_reader(file, validate_crcs=True).iter_messages())
            return [with_rosbags(TYPES.deserialize_cdr(content, writers.CLOUD_TYPE)) for content in contents]
    with AnyReader([path]) as reader:
        return [with_rosbags(reader.deserialize(content, each.msgtype)) for each, _, content in reader.messages()]


def file_rows(folder: Path, points: np.ndarray, wanted: Callable[[str], bool]) -> Iterator[tuple]:
    for name, write in writers.FILES.items():
        if wanted(name) and "message" not in name:
            (path := folder / name).write_bytes(write(points))
            library = functools.partial(LIBRARIES[path.suffix], path)
            np.testing.assert_allclose(pk.read(path).points[:, :4], library(), atol=1e-4)
            ours, theirs, copy = side_by_side(functools.partial(pk.read, path), library, path.read_bytes)
            yield (
                name,
                f"{len(points):,}",
                ours,
                theirs,
                ours / theirs,
                ours / copy if name in ("binary.pcd", "mixed.pcd") else "",
            )


def ros_rows(folder: Path, points: np.ndarray, wanted: Callable[[str], bool]) -> Iterator[tuple]:
    for name, dtype in (("xyzi", writers.XYZI), ("velodyne", writers.VELODYNE), ("ouster", writers.OUSTER)):
        if wanted(name := f"PointCloud2 {name}"):
            content = writers.serialize(writers.as_records(points, dtype))
            library = lambda content=content: with_rosbags(TYPES.deserialize_cdr(content, writers.CLOUD_TYPE))  # noqa: E731
            np.testing.assert_array_equal(pk.from_pointcloud2(content).points[:, :4], library())
            calls = (functools.partial(pk.from_pointcloud2, content), library, functools.partial(bytearray, content))
            ours, theirs, copy = side_by_side(*calls)
            yield name, f"{len(points):,}", ours, theirs, ours / theirs, ours / copy
    for kind in filter(wanted, ("ros1", "ros2_sqlite", "mcap")):
        count = max(2, 1_200_000 // len(points))
        path = writers.recording(kind, folder / kind, [writers.as_records(points, writers.VELODYNE)] * count)
        np.testing.assert_array_equal(pk.read(path, index=1).points[:, :4], read_recording(path)[1])
        ours, theirs = side_by_side(lambda path=path: list(pk.frames(path)), functools.partial(read_recording, path))
        yield f"{kind}, a scan", f"{len(points):,}", ours / count, theirs / count, ours / theirs, ""


def formats(*names: str) -> None:
    def wanted(name: str) -> bool:
        return not names or any(part in name for part in names)

    def rows() -> Iterator[tuple]:
        scan = pk.read(SHARED / "data/kitti/full_scans/000001.bin").points
        for size in SIZES:
            points = (
                scan[np.linspace(0, len(scan) - 1, size).astype(int)]
                if size < len(scan)
                else np.resize(scan, (size, 4))
            )
            with tempfile.TemporaryDirectory() as folder:
                yield from file_rows(Path(folder), points, wanted)
                yield from ros_rows(Path(folder), points, wanted)

    print_table(("Format", "Points", "pillarkit, ms", "Library, ms", "Ratio", "Ratio to a copy"), rows())


def many(kinds: str = "folder,bag", model: str | None = None) -> None:
    detector = pk.Detector(model)
    scans = [cloud.points for cloud in pk.frames(SHARED / "data/kitti/val/velodyne")]
    scans = [scans[number % len(scans)] for number in range(SCANS)]

    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def rows(folder: Path) -> Iterator[tuple]:
        (folder / "scans").mkdir()
        for number, scan in enumerate(scans):
            scan.tofile(folder / f"scans/{number:06d}.bin")
        bag = writers.recording(
            "ros1", folder / "drive", (writers.as_records(scan, writers.VELODYNE) for scan in scans)
        )
        for name in kinds.split(","):
            source = {"folder": folder / "scans", "bag": bag}[name]
            alone = timed(lambda: [len(detector(scan)) for scan in scans])
            job = timed(lambda source=source, name=name: sum(1 for _ in Job(detector, source, folder / name).run()))
            command = [sys.executable, "-m", "pillarkit", "detect", source, "-o", folder / f"{name}-command"]
            command += ["-m", model] if model else []
            whole = timed(functools.partial(subprocess.run, command, check=True, capture_output=True))
            yield name, SCANS / alone, SCANS / job, f"{alone / job:.0%}", SCANS / whole, f"{alone / whole:.0%}"

    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ("Input", "In memory, scans/s", "Job", "Share", "Command, with start-up", "Share"), rows(Path(folder))
        )


if __name__ == "__main__":
    for part in [{"formats": formats, "many": many}[sys.argv[1]]] if sys.argv[1:] else [formats, many]:
        part(*sys.argv[2:])
