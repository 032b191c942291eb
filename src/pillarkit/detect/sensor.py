"""Bringing a scan into the frame and the scales that a model was trained on."""

import math
import numbers
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pillarkit._checks import as_array, read_only
from pillarkit._cloud import Cloud, Points, as_cloud
from pillarkit._cpu import ground
from pillarkit._cpu.voxelize import LARGEST_VALUE
from pillarkit.model import Description

GROUND_TOLERANCE = 0.35  # metres; slopes and kerbs move the estimate by less
_GROUND_SAMPLE, _INTENSITY_SAMPLE = 1500, 200


@dataclass(frozen=True, kw_only=True)
class Sensor:
    """What you know of your sensor. What is None is taken from the file or estimated from each scan.

    Attributes:
        height: Metres from the ground up to z = 0 of the points.
        intensity_max: The top of the intensity scale, such as 255.
    """

    height: float | None = None
    intensity_max: float | None = None

    def __post_init__(self) -> None:
        for name, value, least in (("height", self.height, -math.inf), ("intensity_max", self.intensity_max, 0)):
            if value is not None and not (isinstance(value, numbers.Real) and least < value < math.inf):
                raise ValueError(f"{name} must be a finite{' positive' * (least == 0)} number, got {value!r}")


@dataclass(frozen=True, eq=False)
class FittedScan:
    """Points for the encoder. Adding `origin` to their x, y, z gives the caller's coordinates."""

    points: np.ndarray
    origin: np.ndarray
    notes: tuple[str, ...]
    cloud: Cloud


def estimate_ground(points: np.ndarray) -> float | None:
    """The z of the ground under x = y = 0, or None if the checked float32 `points` show no clear ground."""
    stride = len(points) // _GROUND_SAMPLE | 1  # odd, so as not to fall in step with the beams
    height = ground.ground_height(points, stride, np.empty((ground.SIDE**2, 4)), np.zeros(ground.BINS))
    return None if math.isnan(height) else height


def fit_scan(points: Points, description: Description, sensor: Sensor, position: ArrayLike | None = None) -> FittedScan:
    """`position` is the sensor's, in the points' coordinates. By default it is 0, unless those are a map's."""
    notes = []
    if position is not None:
        position = as_array("origin", position, np.float64, (3,))
        if not np.isfinite(position).all():
            raise ValueError(f"origin must be finite, got {position.tolist()}")
    cloud = as_cloud(points, position)
    if position is None and cloud.origin.any():
        cloud = as_cloud(cloud, cloud.origin + _guess_position(cloud.points, description))
        notes.append(
            f"These are map coordinates, so the sensor was taken to be at {np.round(cloud.origin, 1).tolist()}. "
            "If you know its position, give it as the origin."
        )
    values, origin = _model_columns(cloud, description.encoder.point_fields), cloud.origin

    if (trained := description.sensor.ground_z) is not None:
        found = estimate_ground(values) if sensor.height is None else -sensor.height
        if found is not None and abs(found - trained) > (GROUND_TOLERANCE if sensor.height is None else 0):
            values, origin = values.copy(), origin + np.array([0, 0, found - trained])
            values[:, 2] -= np.float32(found - trained)
            if sensor.height is None:
                notes.append(
                    f"The ground is at z = {found:.2f} m and the model was trained with it at {trained:.2f} m, so the "
                    "scan was shifted for detection. Boxes are in the scan's own frame."
                )
    values = _scale_intensity(values, description, sensor.intensity_max or cloud.intensity_max)
    return FittedScan(read_only(values), origin, tuple(notes), cloud)


def _model_columns(cloud: Cloud, wanted: tuple[str, ...]) -> np.ndarray:
    """The points with the model's fields first: by name if the cloud has names, otherwise as they come."""
    if cloud.fields[: len(wanted)] == wanted or (not cloud.fields and cloud.points.shape[1] >= len(wanted)):
        return cloud.points
    if not set(wanted) <= set(cloud.fields):
        found = f"the fields {', '.join(cloud.fields)}" if cloud.fields else f"{cloud.points.shape[1]} columns"
        raise ValueError(f"this model needs points with {', '.join(wanted)}, got {found}")
    return read_only(cloud.points.take([cloud.fields.index(name) for name in wanted], axis=1))


def _scale_intensity(points: np.ndarray, description: Description, scan_max: float | None) -> np.ndarray:
    fields, model_max = description.encoder.point_fields, description.sensor.intensity_max
    if model_max is None or "intensity" not in fields:
        return points
    column = fields.index("intensity")
    if scan_max is not None:
        points = points.copy()
        values = points[:, column]
        # Retroreflectors go far past the top of some scales. Corrupt values stay, for the encoder to drop and count.
        values[:] = np.where(np.abs(values) <= LARGEST_VALUE, values.clip(0, scan_max) * (model_max / scan_max), values)
        return points
    sample = points[:: len(points) // _INTENSITY_SAMPLE | 1]
    # A few stray values are no sign of another scale.
    if np.count_nonzero(sample[:, column] > 2 * model_max) > len(sample) // 10:
        limits = description.grid.point_range
        seen = sample[((sample[:, :3] >= limits[:3]) & (sample[:, :3] < limits[3:])).all(axis=1), column]
        high = seen[(seen > 2 * model_max) & (seen <= LARGEST_VALUE)]
        if len(high) > len(seen) // 10:
            raise ValueError(
                f"this model takes intensity from 0 to {model_max:g}, but the scan has values such as {high.max():g}; "
                "give the top of its scale with Sensor(intensity_max=...) or --intensity-max"
            )
    return points


def _guess_position(points: np.ndarray, description: Description) -> np.ndarray:
    """Start from the middle of the cloud, and move no more than it takes to bring most of it into the model's range."""
    sample = points[:: len(points) // _GROUND_SAMPLE | 1, :3]
    sample = sample[(np.abs(sample) < 1e5).all(axis=1)]
    if len(sample) == 0:
        return np.zeros(3)
    low, bottom, middle, high = np.percentile(sample, (0.5, 10, 50, 99.5), axis=0)
    limits = np.array(description.grid.point_range)
    least, most = high[:2] - limits[3:5], low[:2] - limits[:2]
    xy = np.clip(middle[:2], np.minimum(least, most), np.maximum(least, most))
    return np.array([*xy, bottom[2] - (description.sensor.ground_z or 0)])
