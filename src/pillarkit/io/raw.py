"""Headerless float32 ``.bin`` files, as KITTI, nuScenes and Waymo's converters write them."""

from pathlib import Path

import numpy as np

from pillarkit._checks import check_int
from pillarkit._cloud import Cloud
from pillarkit._features import AXES

_COLUMN_COUNTS = np.arange(3, 9)
_WINDOW = 840  # values: a whole number of points for every count above
_WINDOWS = 4


def read_raw(path: Path, columns: int | None) -> Cloud:
    size = path.stat().st_size
    values = np.fromfile(path, "<f4", size // 4).astype(np.float32, copy=False)
    windows = values[: len(values) // _WINDOW * _WINDOW].reshape(-1, _WINDOW)
    sample = windows[len(windows) // (2 * _WINDOWS) :: len(windows) // _WINDOWS + 1].ravel() if len(windows) else values
    if columns is None:
        columns = _count_columns(sample, usual=5 if path.name.lower().endswith(".pcd.bin") else 4)
    columns = check_int("columns", columns, 3, 1024)
    if (
        not _are_coordinates(sample[: len(sample) // columns * columns].reshape(-1, columns)[:, :3])
        and not _WINDOW % columns
    ):
        raise ValueError("expected float32 points with no header, but the values are not coordinates in metres")
    if size % (4 * columns):
        raise ValueError(
            f"expected whole points of {columns} float32 values, but {size:,} bytes is {size // (4 * columns):,} "
            f"points and {size % (4 * columns)} bytes over; the file is cut short or needs its columns stated"
        )
    return _name_columns(values.reshape(-1, columns))


def _count_columns(sample: np.ndarray, usual: int) -> int:
    """The period of the values. Cut at the right one, columns differ from each other; cut wrongly, they are mixed.

    The file's size cannot tell: a quarter of all 5-column files also divide into 4 columns.
    """
    if len(sample) < 4 * _COLUMN_COUNTS[-1]:
        return usual
    with np.errstate(invalid="ignore"):
        clean = np.nan_to_num(sample, posinf=0, neginf=0)
    # The sign and the rough size of a value, which no outlier can dominate.
    traits = np.stack([np.sign(clean), np.log(np.abs(clean).clip(0.01, 300)), clean == np.round(clean)])
    traits = (traits - traits.mean(axis=1, keepdims=True)) / (traits.std(axis=1, keepdims=True) + 1e-6)
    explained = {}
    for count in _COLUMN_COUNTS.tolist():
        rows = len(sample) // count
        means = np.ones(rows, np.float32) @ traits[:, : rows * count].reshape(len(traits), rows, count) / rows
        explained[count] = (means**2).mean() - 3 / rows  # less what chance gives, with room to spare
    best = max(explained.values())
    if best < 0.02:
        return usual
    # A multiple of the period explains as much, so take the least.
    return min(count for count, share in explained.items() if share >= 0.9 * best)


def _are_coordinates(values: np.ndarray) -> bool:
    """Text, integers, float64 and headers come out as huge or tiny floats. NaN and 0 are missing returns."""
    with np.errstate(invalid="ignore"):
        size = np.abs(values)
        absurd = np.isfinite(size) & ((size > 1e8) | ((size < 1e-18) & (size > 0)))
    return absurd.sum() <= 0.05 * values.size + 1


def _name_columns(points: np.ndarray) -> Cloud:
    columns, sample = points.shape[1], points[:: len(points) // 500 | 1]
    if columns <= 4:
        return Cloud(points, (*AXES, "intensity")[:columns])
    extra = sample[:, 3:5]
    if columns == 5 and (extra == np.clip(np.round(extra), 0, 255)).all() and extra[:, 0].max() > 1:
        return Cloud(points, (*AXES, "intensity", "ring"), intensity_max=255.0)  # nuScenes
    # Waymo's intensity is a reflectance that retroreflectors take to 100,000 and more. Converters name what follows
    # differently, so the columns keep no names.
    waymo = columns == 6 and np.median(extra[:, 0]) < 1 and ((extra[:, 1] >= 0) & (extra[:, 1] <= 2)).all()
    return Cloud(points, intensity_max=1.0 if waymo else None)
