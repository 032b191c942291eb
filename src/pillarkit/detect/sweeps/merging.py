"""Merging a scan with those before it, and completing a scan that comes alone."""

import collections
import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pillarkit.core.checks import read_only
from pillarkit.core.cloud import Cloud, Points, as_cloud
from pillarkit.core.fields import field_columns, holds_ring_numbers
from pillarkit.core.notes import Note
from pillarkit.core.sensor import METRES, Sensor, check_position
from pillarkit.detect.sweeps import kernels
from pillarkit.model import Description, PillarGrid, Sweeps

LAG = "time_lag"
MAX_GAP = 1.05  # seconds; after a longer pause between two scans, a new drive begins
_KEY_LAG, _MAX_LAG = 0.02, 30.0  # seconds; time lags start near 0, and a column with larger values is something else
_SAMPLE = 2000
_NOTHING_NEAR = read_only(np.array([[0, 0, 0, 1]] * 2, np.float32))


class _Sweep(NamedTuple):
    points: np.ndarray  # with the model's fields, and without the points near the sensor
    pose: np.ndarray  # from `points` to the fixed frame
    time: float


class SweepBuffer:
    """Merges each scan of a drive with those before it. Make one with `Detector.sweep_buffer`, for one thread.

    Attributes:
        depth: How many earlier scans the model uses. If it is 0, `add` returns every scan as it is.
    """

    def __init__(self, description: Description, sensor: Sensor, origin: ArrayLike | None = None) -> None:
        self._description, self._sensor = description, sensor
        self._origin = None if origin is None else check_position(origin)
        self.depth = description.sweeps.count - 1 if description.sweeps else 0
        self._earlier: collections.deque[_Sweep] = collections.deque(maxlen=self.depth)  # the latest first
        self._kind: tuple = ()

    def clear(self) -> None:
        """Forget the earlier scans, as at the start of another drive."""
        self._earlier.clear()

    def add(self, scan: Points) -> Points:
        """Return the next scan with the earlier ones in its frame, as a Cloud with the field ``time_lag``.

        A scan without a pose or a time, the first of a drive, and one that has ``time_lag`` are returned as they are.
        A drive ends where time does not advance, pauses for over a second, or the sensor or its fields change.
        """
        rules = self._description.sweeps
        if not (rules and self.depth and isinstance(scan, Cloud)) or scan.pose is None or scan.time is None:
            return scan
        cloud = as_cloud(scan)
        columns = _find_columns(cloud, self._description)
        if columns[LAG] >= 0:
            return scan
        time, kind = float(scan.time), (tuple(columns), cloud.frame_id, cloud.fixed_frame, cloud.intensity_max)
        if self._earlier and not (kind == self._kind and 0 < time - self._earlier[0].time <= MAX_GAP):
            self.clear()
        pose = scan.pose.copy()
        pose[:3, 3] += pose[:3, :3] @ cloud.origin
        earlier = list(self._earlier)
        trimmed = _trim(cloud, columns, _near_test(cloud, rules, self._sensor, self._origin))
        self._earlier.appendleft(_Sweep(trimmed, pose, time))
        self._kind = kind
        if not earlier:
            return scan
        if rules.padding == "oldest":
            earlier += earlier[-1:] * (self.depth - len(earlier))
        points, start = _start_merge(cloud, columns, sum(len(sweep.points) for sweep in earlier))
        matrices = np.linalg.solve(pose, np.array([sweep.pose for sweep in earlier])).swapaxes(1, 2)
        lag_column = list(columns).index(LAG)
        for sweep, matrix in zip(earlier, np.ascontiguousarray(matrices, np.float32), strict=True):
            kernels.move_rows(sweep.points, matrix, lag_column, np.float32(time - sweep.time), points[start:])
            start += len(sweep.points)
        return dataclasses.replace(cloud, points=points, fields=tuple(columns))


def complete_scan(
    cloud: Cloud, description: Description, sensor: Sensor, position: np.ndarray
) -> tuple[Cloud, Note | None]:
    """Return a cloud with the field ``time_lag``, if the model takes sweeps. A single sweep also gets a note.

    A cloud that has the field is finished. Any other gets what the model's framework gives the first scan of a drive.
    `position` is the sensor's, in the coordinates of ``cloud.points``.
    """
    if (rules := description.sweeps) is None:
        return cloud, None
    load_kernels()
    columns = _find_columns(cloud, description)
    if columns[LAG] >= 0:
        if cloud.fields:
            return cloud, None
        names = {column: name for name, column in columns.items()}
        fields = tuple(names.get(column, f"column{column}") for column in range(cloud.points.shape[1]))
        return dataclasses.replace(cloud, fields=fields), None
    copies = 0 if rules.padding == "none" else rules.count - 1
    trimmed = _trim(cloud, columns, _near_test(cloud, rules, sensor, position + cloud.origin)) if copies else None
    if trimmed is not None and description.grid.max_points is None:
        trimmed = trimmed[_in_trimmed_pillars(trimmed, description.grid, rules)]
    points, start = _start_merge(cloud, columns, 0 if trimmed is None else copies * len(trimmed))
    if trimmed is not None:
        points[start:].reshape(copies, *trimmed.shape)[:] = trimmed
    completed = dataclasses.replace(cloud, points=points, fields=tuple(columns))
    return completed, _single_sweep_note(cloud, description, rules) if rules.count > 1 else None


def has_time_lag(cloud: Cloud, description: Description) -> bool:
    """Tell whether a cloud is a finished input for a model that takes sweeps."""
    return _find_columns(cloud, description)[LAG] >= 0


@functools.cache
def load_kernels() -> None:
    """Run both kernels once, so that the second scan of a drive waits for no compiler."""
    points = _trim(Cloud(np.ones((1, 3), np.float32)), {"x": 0, "y": 1, "z": 2, LAG: -1}, _NOTHING_NEAR)
    kernels.move_rows(points, np.eye(4, dtype=np.float32), 3, np.float32(0), points.copy())


def _single_sweep_note(cloud: Cloud, description: Description, rules: Sweeps) -> Note:
    harm = "its boxes are less accurate"
    if description.head.has_velocities:
        harm += " and their velocities are not reliable"
    finding = f"This model takes {rules.count} sweeps, but got one, so {harm}."
    if cloud.pose is not None and cloud.time is not None:
        remedy = "That is so for the first scan of a drive; Detector.stream merges each later one with those before it."
        return Note("first-sweep", finding, remedy, sweeps=rules.count)
    remedy = "Give Detector.stream the scans of a drive, each with its pose and time, or give points with a time_lag."
    return Note("single-sweep", finding, remedy, sweeps=rules.count)


def _find_columns(cloud: Cloud, description: Description) -> dict[str, int]:
    """Return the column of each of the model's fields that the cloud has. That of an absent time lag is -1."""
    wanted, points = description.encoder.point_fields, cloud.points
    if cloud.fields:
        found = dict(zip(wanted, field_columns(cloud.fields, points, wanted), strict=True))
    else:
        # The fourth column is intensity even if the model has no use for it, unless it clearly holds time lags.
        is_bare = points.shape[1] == len(wanted) and _holds_lags(points[:, wanted.index(LAG)], description.sweeps)
        order = wanted if "intensity" in wanted or is_bare else (*wanted[:3], "intensity", *wanted[3:])
        found = {name: order.index(name) if order.index(name) < points.shape[1] else None for name in wanted}
        rules = description.sweeps if points.shape[1] > len(order) else None  # a wider array has another layout
        if (column := found[LAG]) is not None and not _holds_lags(points[:, column], rules):
            found[LAG] = None
    return {
        name: -1 if column is None else column for name, column in found.items() if column is not None or name == LAG
    }


def _holds_lags(column: np.ndarray, by_sweep: Sweeps | None = None) -> bool:
    """Tell whether a column can be time lags. With `by_sweep`, it must also have just a value for each sweep."""
    sample = column[:: len(column) // _SAMPLE | 1]
    sample = sample[np.isfinite(sample)]
    if len(sample) and (holds_ring_numbers(column) or abs(sample.min()) > _KEY_LAG or sample.max() > _MAX_LAG):
        return False
    return by_sweep is None or 1 < len(np.unique(sample)) <= 2 * by_sweep.count


def _near_test(cloud: Cloud, rules: Sweeps, sensor: Sensor, position: np.ndarray | None) -> np.ndarray:
    """Return the argument `near` of `kernels.gather_rows`. `position` is the sensor's, if the caller stated it."""
    if not np.all(rules.near):
        return _NOTHING_NEAR
    if position is None:
        position = np.zeros(3) if cloud.viewpoint is None else cloud.viewpoint[:3, 3]
    axes = sensor.rotation[:2] * METRES[cloud.units or sensor.units] / np.reshape(rules.near, (-1, 1))
    return read_only(np.column_stack([axes, axes @ (cloud.origin - position)]).astype(np.float32, order="C"))


def _trim(cloud: Cloud, columns: dict[str, int], near: np.ndarray) -> np.ndarray:
    out = np.empty((len(cloud), len(columns)), np.float32)
    return out[: kernels.gather_rows(read_only(cloud.points), np.array(list(columns.values())), near, out)]


def _in_trimmed_pillars(points: np.ndarray, grid: PillarGrid, rules: Sweeps) -> np.ndarray:
    """Tell which points lie in a pillar that may have lost some of its points to `Sweeps.near`.

    Only those need copies if pillars have no limit. Copying all of a pillar's points changes no mean and no maximum.
    """
    (low, size), near = grid.cells().bounds[:2, :2], np.float32(np.broadcast_to(rules.near, 2))
    first, last = np.floor((-near - low) / size), np.floor((near - low) / size)
    x, y = (np.floor((points[:, axis] - low[axis]) / size[axis]) for axis in (0, 1))
    return (x >= first[0]) & (x <= last[0]) & (y >= first[1]) & (y <= last[1])


def _start_merge(cloud: Cloud, columns: dict[str, int], more: int) -> tuple[np.ndarray, int]:
    """Return an array that starts with all of the cloud's points and has room for `more`, and where that room is."""
    points = np.empty((len(cloud) + more, len(columns)), np.float32)
    return points, kernels.gather_rows(read_only(cloud.points), np.array(list(columns.values())), _NOTHING_NEAR, points)
