"""The scans and boxes that the benchmarks run on."""

import numpy as np

import pillarkit as pk
from benchmarks.timing import SHARED

KITTI_SIZE, KITTI_RANGE = (0.16, 0.16, 4), (0, -39.68, -3, 69.12, 39.68, 1)
ALL_ROUND = (-69.12, -69.12, -3, 69.12, 69.12, 1)
CAR = np.array([3.9, 1.6, 1.56])


def _read(folder: str) -> list[np.ndarray]:
    return [pk.read(path).points for path in sorted((SHARED / "data/kitti" / folder).glob("*.bin"))]


def camera_view_scans() -> list[np.ndarray]:
    return _read("val/velodyne")


def full_scans() -> list[np.ndarray]:
    return _read("full_scans")


def thinned(points: np.ndarray, count: int) -> np.ndarray:
    return points[np.linspace(0, len(points) - 1, count).astype(int)]


def three_sizes() -> list[np.ndarray]:
    """A tiny cloud, a full scan, and ten turned copies of it."""
    scan = full_scans()[1]
    turns = [np.array([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]], np.float32) for a in np.arange(10) * 0.02]
    return [scan[::600].copy(), scan, np.concatenate([np.hstack([scan[:, :2] @ turn, scan[:, 2:]]) for turn in turns])]


def cars(count: int, objects: int, rng: np.random.Generator) -> np.ndarray:
    """Boxes over KITTI's range, as jittered copies of `objects` cars."""
    centres, yaws = rng.uniform((0, -40, -1), (70, 40, -0.8), (objects, 3)), rng.uniform(-np.pi, np.pi, objects)
    originals = np.column_stack([centres, np.tile(CAR, (objects, 1)), yaws])
    jitter = rng.normal(0, (0.3, 0.3, 0.05, 0.2, 0.1, 0.1, 0.1), (count, 7))
    return (originals[np.arange(count) % objects] + jitter).astype(np.float32)


def cars_on(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Car-sized boxes on the ground, each at a point above it: many overlap, as proposals do."""
    raised = points[(points[:, 2] > -1.4) & (points[:, 2] < 0), :3]
    centres = raised[rng.choice(len(raised), count)] * (1, 1, 0) + (0, 0, -0.9)
    sizes = CAR * rng.uniform(0.9, 1.1, (count, 3))
    return np.column_stack([centres, sizes, rng.uniform(-np.pi, np.pi, count)]).astype(np.float32)


def typical_scan() -> np.ndarray:
    """The camera-view scan with the median number of pillars."""
    scans = sorted(camera_view_scans(), key=lambda points: len(pk.ops.voxelize(points, KITTI_SIZE, KITTI_RANGE).counts))
    return scans[len(scans) // 2]
