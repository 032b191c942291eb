"""Reading each format beside its library alone: python -m benchmarks.reading [NAME...]"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import laspy
import numpy as np
import pypcd4
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader
from trimesh.exchange.ply import load_ply

import pillarkit as pk
from benchmarks.timing import SHARED, print_table, side_by_side, versus
from tests.io import writers

FIELDS = ("x", "y", "z", "intensity")
SIZES = (200, 20_000, 120_000, 1_200_000)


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
    ".bin": ("NumPy", lambda path: np.fromfile(path, np.float32).reshape(-1, 4)),
    ".npy": ("NumPy", np.load),
    ".pcd": ("pypcd4", lambda path: pypcd4.PointCloud.from_path(path).numpy(FIELDS)),
    ".ply": ("trimesh", with_trimesh),
    ".las": ("laspy", with_laspy),
    ".laz": ("laspy", with_laspy),
    ".csv": ("NumPy", lambda path: np.loadtxt(path, np.float32, delimiter=",", skiprows=1)),
    ".xyz": ("NumPy", lambda path: np.loadtxt(path, np.float32)),
}
FILES = {
    "kitti.bin": "`.bin`",
    "array.npy": "NPY",
    "binary.pcd": "PCD, binary",
    "mixed.pcd": "PCD, binary, mixed types",
    "compressed.pcd": "PCD, compressed",
    "ascii.pcd": "PCD, ASCII",
    "little.ply": "PLY, binary",
    "big.ply": "PLY, big-endian doubles",
    "ascii.ply": "PLY, ASCII",
    "plain.las": "LAS",
    "old.laz": "LAZ 1.2",
    "layered.laz": "LAZ 1.4",
    "header.csv": "CSV",
    "bare.xyz": "XYZ",
}
RECORDINGS = {"ros1": ("ROS 1 bag", "rosbags"), "ros2_sqlite": ("ROS 2 bag", "rosbags"), "mcap": ("MCAP, zstd", "mcap")}


def read_recording(path: Path) -> list[np.ndarray]:
    if path.suffix == ".mcap":
        with path.open("rb") as file:
            contents = (message.data for _, _, message in make_reader(file, validate_crcs=True).iter_messages())
            return [with_rosbags(TYPES.deserialize_cdr(content, writers.CLOUD_TYPE)) for content in contents]
    with AnyReader([path]) as reader:
        return [with_rosbags(reader.deserialize(content, each.msgtype)) for each, _, content in reader.messages()]


def compare(ours: Callable[[], object], library: Callable[[], object], scans: int = 1) -> str:
    times = side_by_side(ours, library)
    return versus(*(taken / scans for taken in times))


def cells(folder: Path, points: np.ndarray, wanted: Callable[[str], bool]) -> Iterator[tuple[tuple[str, str], str]]:
    for name, title in FILES.items():
        if wanted(name):
            (path := folder / name).write_bytes(writers.FILES[name](points))
            library_name, library = LIBRARIES[path.suffix]
            np.testing.assert_allclose(pk.read(path).points[:, :4], library(path), atol=1e-4)
            yield (title, library_name), compare(partial(pk.read, path), partial(library, path))
    for dtype in (writers.XYZI, writers.VELODYNE, writers.OUSTER) if wanted("PointCloud2") else ():
        content = writers.serialize(writers.as_records(points, dtype))
        library = lambda content=content: with_rosbags(TYPES.deserialize_cdr(content, writers.CLOUD_TYPE))  # noqa: E731
        np.testing.assert_array_equal(pk.from_pointcloud2(content).points[:, :4], library())
        title = f"PointCloud2, {dtype.itemsize} bytes a point"
        yield (title, "rosbags"), compare(partial(pk.from_pointcloud2, content), library)
    for kind in filter(wanted, RECORDINGS):
        count = min(max(2, 1_200_000 // len(points)), 100)
        path = writers.recording(kind, folder / kind, [writers.as_records(points, writers.VELODYNE)] * count)
        np.testing.assert_array_equal(pk.read(path, index=1).points[:, :4], read_recording(path)[1])
        yield RECORDINGS[kind], compare(lambda path=path: list(pk.frames(path)), partial(read_recording, path), count)


def rows(names: list[str]) -> list[tuple[str, ...]]:
    scan, table = pk.read(SHARED / "data/kitti/full_scans/000001.bin").points, defaultdict(list)
    for size in SIZES:
        points = (
            scan[np.linspace(0, len(scan) - 1, size).astype(int)] if size < len(scan) else np.resize(scan, (size, 4))
        )
        with tempfile.TemporaryDirectory() as folder:
            for row, cell in cells(Path(folder), points, lambda name: any(part in name for part in names or [""])):
                table[row].append(cell)
    return [(*row, *times) for row, times in table.items()]


if __name__ == "__main__":
    print_table(("Format", "Library", *(f"{size:,} points" for size in SIZES)), rows(sys.argv[1:]))
