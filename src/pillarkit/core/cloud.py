"""A point cloud, and how any array of points becomes one."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from pillarkit.core.checks import as_array
from pillarkit.core.fields import TIMESTAMP_NAMES, standard_fields
from pillarkit.core.grid import FAR
from pillarkit.core.notes import Note
from pillarkit.core.sensor import Sensor

MAX_POINTS = 2**31 - 1
_BLOCK = 8192  # points whose columns are filled together, so that their rows stay in the cache
_SAMPLE = 255  # points that decide where a cloud lies
_LARGEST_COORDINATE = 1e11  # a map's coordinates in millimetres stay below this


@dataclass(frozen=True, eq=False)
class Cloud:
    """One scan.

    Attributes:
        points: float32 ``[N, >=3]``: x, y, z, then intensity if there is one, then any other fields.
        fields: The name of each column; empty if they came with none.
        intensity_max: The top of the intensity scale, where the format states it.
        origin: float64 ``[3]``. ``points[:, :3] + origin`` are the coordinates as given. It is zero unless those
            were too large for float32, as map coordinates are.
        name: The file's name without its suffixes.
        time: Seconds, on the recording's clock.
        time_ns: The same in whole nanoseconds, for which a float is too coarse.
        frame_id: The coordinate frame that a ROS message names.
        pose: ``[4, 4]``, from the points' frame to a fixed one such as odom, or None.
        fixed_frame: The name of that frame, if it is known.
        mount: The sensor's angles and height, if a recording's TF states them. They fill in what a `Sensor` does not.
        notes: Why the scan has no pose, if it should have one. They are handed on to its detections.
        viewpoint: ``[4, 4]``, the sensor's pose in the points' frame, if the file puts it away from the origin.
        units: The unit of x, y and z, such as ``"ft"``, if the file states one. It takes the place of a `Sensor`'s.
        timestamp_origin: Add this to the points' own timestamps to get them as given, in the file's unit. It is zero
            unless they were too large for float32, as Unix times are.
    """

    points: np.ndarray
    fields: tuple[str, ...] = ()
    intensity_max: float | None = None
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))
    name: str = ""
    time: float | None = None
    time_ns: int | None = None
    frame_id: str = ""
    pose: np.ndarray | None = None
    viewpoint: np.ndarray | None = None
    units: str | None = None
    timestamp_origin: float = 0
    fixed_frame: str = ""
    mount: Sensor | None = None
    notes: tuple[Note, ...] = ()

    def __post_init__(self) -> None:
        for name in ("pose", "viewpoint"):
            if (given := getattr(self, name)) is not None:
                matrix = as_array(name, given, np.float64, (4, 4))
                if not np.isfinite(matrix).all() or math.dist(matrix[3].tolist(), (0, 0, 0, 1)) > 1e-6:
                    raise ValueError(f"{name} must be finite, with a last row of 0, 0, 0, 1, got {matrix.tolist()}")
                object.__setattr__(self, name, matrix)

    def __len__(self) -> int:
        return len(self.points)


Points = Cloud | ArrayLike


def as_cloud(points: Points, origin: np.ndarray | None = None) -> Cloud:
    """Check `points` and make them float32 relative to `origin`. The default origin keeps their precision."""
    if isinstance(points, Cloud):
        cloud = points
    elif isinstance(points, str | os.PathLike):
        raise ValueError(f"points must be a Cloud or an array, got the path {points}; open it with pillarkit.read")
    else:
        array = np.asarray(points)
        cloud = Cloud(array) if array.dtype.names is None else from_records(array)
    values = np.asarray(cloud.points)
    if values.ndim != 2 or values.shape[1] < 3 or len(values) > MAX_POINTS:
        raise ValueError(f"points must have shape (N, 3 or more), with N up to {MAX_POINTS:,}, got {values.shape}")
    if cloud.fields and len(cloud.fields) != values.shape[1]:
        raise ValueError(f"fields must name the {values.shape[1]} columns of points, got {list(cloud.fields)}")
    if origin is None:
        origin = cloud.origin + distant_middle(values) if values.dtype.kind == "f" else cloud.origin
    if origin is not cloud.origin and (shift := cloud.origin - origin).any():
        given = as_array("points", values, np.float64, ("N", "F"))
        with np.errstate(over="ignore", invalid="ignore"):
            values = given.astype(np.float32)
            for axis in range(3):
                np.add(given[:, axis], shift[axis], out=values[:, axis], casting="same_kind")
    return replace(cloud, points=as_array("points", values, np.float32, ("N", "F")), origin=origin)


def distant_middle(points: np.ndarray) -> np.ndarray | float:
    """Return the middle of a float64 cloud in whole metres if it is far from the origin, and otherwise 0."""
    if points.dtype.itemsize <= 4:
        return 0.0
    sample = points[:: len(points) // _SAMPLE + 1, :3]
    if np.abs(sample).max(initial=0) <= FAR:
        return 0.0
    # Organised clouds mark a missing return with NaN or zeros.
    sample = sample[(np.abs(sample) < _LARGEST_COORDINATE).all(axis=1) & sample.any(axis=1)]
    if len(sample) == 0:
        return 0.0
    middle = np.round(np.median(sample, axis=0)).astype(np.float64)
    return middle if np.abs(middle).max() > FAR else 0.0


def from_records(records: np.ndarray) -> Cloud:
    """Make a cloud of a structured array. The cloud may share the array's memory."""
    records = records.reshape(-1)
    names = records.dtype.names or ()
    if records.flags.c_contiguous and records.dtype == np.dtype([(name, np.float32) for name in names]):
        fields = standard_fields(names)
        if tuple(fields.values()) == names:
            return Cloud(records.view(np.float32).reshape(-1, len(fields)), tuple(fields))
    return from_columns({name: records[name] for name in names})


def from_columns(columns: Mapping[str, np.ndarray]) -> Cloud:
    """Make a cloud of the columns that hold numbers. If a column has several values a point, the first is kept."""
    names = tuple(name for name, column in columns.items() if column.dtype.kind in "iuf" and all(column.shape[1:]))
    chosen = {name: _first_values(columns[source]) for name, source in standard_fields(names).items()}
    axes = [chosen[axis] for axis in "xyz"]
    origin = np.zeros(3)
    if any(axis.dtype.itemsize > 4 for axis in axes):
        origin += distant_middle(np.column_stack([axis[:: len(axis) // _SAMPLE + 1] for axis in axes]))
    timestamp_origin: float = 0
    if timestamp := next((name for name in TIMESTAMP_NAMES if name in chosen), None):
        chosen[timestamp], timestamp_origin = _relative_timestamps(chosen[timestamp])

    points = np.empty((len(axes[0]), len(chosen)), np.float32)
    copied = _copy_adjacent_floats(list(chosen.values()), points)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(points), _BLOCK):
            rows = slice(start, start + _BLOCK)
            for number, column in list(enumerate(chosen.values()))[copied:]:
                points[rows, number] = column[rows] - origin[number] if number < 3 and origin[number] else column[rows]
    # Sensors use the whole range of a byte, but only 8 to 16 bits of a wider type.
    intensity_max = 255.0 if "intensity" in chosen and chosen["intensity"].dtype == np.uint8 else None
    return Cloud(points, tuple(chosen), intensity_max, origin, timestamp_origin=timestamp_origin)


def _copy_adjacent_floats(columns: list[np.ndarray], points: np.ndarray) -> int:
    """Copy the first columns in one pass, as far as they are float32 that lie side by side. Return their number."""
    first, count = columns[0], 0
    for column in columns:
        if (column.dtype, column.strides, column.ctypes.data) != (
            points.dtype,
            first.strides,
            first.ctypes.data + 4 * count,
        ):
            break
        count += 1
    if count < 3:
        return 0
    together = np.lib.stride_tricks.as_strided(first, (len(first), count), (first.strides[0], 4))
    points[:, :count].view(f"V{4 * count}")[:] = together.view(f"V{4 * count}")
    return count


def _first_values(column: np.ndarray) -> np.ndarray:
    return column if column.ndim == 1 else _first_values(column[:, 0])


def _relative_timestamps(times: np.ndarray) -> tuple[np.ndarray, float]:
    """Count 64-bit timestamps from the earliest if they lie far from zero. Return them with the time subtracted."""
    if times.dtype.itemsize < 8:
        return times, 0
    times = np.array(times)  # a field of packed records is unaligned, which makes each pass over it slow
    if len(times) and (earliest := times.min()) > times.max() - earliest:  # the usual case: every point has a time
        return times - earliest, earliest.item()
    stamped = times[(times > 0) & (times < np.inf)]  # drivers give 0 or NaN to a missing return
    if len(stamped) == 0 or (earliest := stamped.min()) <= stamped.max() - earliest or (times < 0).any():
        return times, 0
    return np.where(times == 0, 0, times - earliest), earliest.item()
