"""A point cloud, and how any array of points becomes one."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from pillarkit._checks import as_array
from pillarkit._features import AXES
from pillarkit._grid import FAR

MAX_POINTS = 2**31 - 1
INTENSITY_NAMES = ("intensity", "i", "reflectance", "reflectivity", "remission", "scalar_intensity")
_SAMPLE = 255  # points that decide where a cloud lies
_LARGEST_COORDINATE = 1e9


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
    """

    points: np.ndarray
    fields: tuple[str, ...] = ()
    intensity_max: float | None = None
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))
    name: str = ""
    time: float | None = None

    def __len__(self) -> int:
        return len(self.points)


Points = Cloud | ArrayLike


def as_cloud(points: Points, origin: np.ndarray | None = None) -> Cloud:
    """Check `points` and make them float32 relative to `origin`, by default wherever keeps their precision."""
    cloud = points if isinstance(points, Cloud) else _from_fields(np.asarray(points))
    values = np.asarray(cloud.points)
    if values.ndim != 2 or values.shape[1] < 3 or len(values) > MAX_POINTS:
        raise ValueError(f"points must have shape (N, 3 or more), with N up to {MAX_POINTS:,}, got {values.shape}")
    if cloud.fields and len(cloud.fields) != values.shape[1]:
        raise ValueError(f"fields must name the {values.shape[1]} columns of points, got {list(cloud.fields)}")
    if origin is None:
        origin = cloud.origin + _distant_middle(values) if values.dtype.kind == "f" else cloud.origin
    if origin is not cloud.origin and (shift := cloud.origin - origin).any():
        values = as_array("points", values, np.float64, ("N", "F")).copy()
        values[:, :3] += shift
    values = as_array("points", values, np.float32, ("N", "F"))
    return Cloud(values, cloud.fields, cloud.intensity_max, origin, cloud.name, cloud.time)


def _distant_middle(points: np.ndarray) -> np.ndarray | float:
    """The middle of a float64 cloud in whole metres, if that is far from the origin; otherwise 0."""
    if points.dtype.itemsize <= 4:
        return 0.0
    sample = points[:: len(points) // _SAMPLE + 1, :3]
    # Organised clouds mark a missing return with NaN or zeros.
    sample = sample[(np.abs(sample) < _LARGEST_COORDINATE).all(axis=1) & sample.any(axis=1)]
    if len(sample) == 0:
        return 0.0
    middle = np.round(np.median(sample, axis=0)).astype(np.float64)
    return middle if np.abs(middle).max() > FAR else 0.0


def _from_fields(array: np.ndarray) -> Cloud:
    if array.dtype.names is None:
        return Cloud(array)
    columns = {name.lower(): array[name].reshape(-1) for name in array.dtype.names if _is_number(array.dtype[name])}
    if not all(axis in columns for axis in AXES):
        raise ValueError(f"a structured array of points needs the fields x, y and z, got {list(array.dtype.names)}")
    if intensity := next((name for name in INTENSITY_NAMES if name in columns), None):
        columns["intensity"] = columns.pop(intensity)
    fields: tuple[str, ...] = (*AXES, "intensity") if intensity else AXES
    fields += tuple(name for name in columns if name not in fields)
    values = np.empty((array.size, len(fields)), np.result_type(np.float32, *(columns[axis] for axis in AXES)))
    with np.errstate(over="ignore", invalid="ignore"):
        for column, name in enumerate(fields):
            values[:, column] = columns[name]
    return Cloud(values, fields)


def _is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "iuf"
