"""The real scans that the benchmarks run on."""

import numpy as np

import pillarkit as pk
from benchmarks.timing import SHARED

KITTI_SIZE, KITTI_RANGE = (0.16, 0.16, 4), (0, -39.68, -3, 69.12, 39.68, 1)


def _read(folder: str) -> list[np.ndarray]:
    return [pk.read(path).points for path in sorted((SHARED / "data/kitti" / folder).glob("*.bin"))]


def camera_view_scans() -> list[np.ndarray]:
    return _read("val/velodyne")


def full_scans() -> list[np.ndarray]:
    return _read("full_scans")


def typical_scan() -> np.ndarray:
    """The camera-view scan with the median number of pillars."""
    scans = sorted(camera_view_scans(), key=lambda points: len(pk.ops.voxelize(points, KITTI_SIZE, KITTI_RANGE).counts))
    return scans[len(scans) // 2]
