"""Convex solids, and where rays from the origin meet them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Triple = Sequence[float]

# Every solid is cut by the same 26 planes: the faces, edges and corners of a cube.
_NORMALS = np.array([normal for normal in itertools.product((-1.0, 0.0, 1.0), repeat=3) if any(normal)])
_AXES_USED = np.abs(_NORMALS).sum(axis=1)
_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_SLOPED = np.stack([_NORMALS[:, 0] > 0, _NORMALS[:, 0] < 0, _NORMALS[:, 1] != 0], axis=1)


class Solid(NamedTuple):
    """A box, an ellipsoid or something between, in its object's frame.

    Attributes:
        roundness: 0 is a box and 1 an ellipsoid.
        slopes: How far the front, the back and the sides lean in between the middle and the top, in metres.
        pitch: A turn about y.
        returns: The chance that a ray comes back from it and does not pass, as through glass or spokes.
        depth: How far rays go in on average, as into leaves.
    """

    center: Triple
    size: Triple
    roundness: float = 0.0
    slopes: Triple = (0.0, 0.0, 0.0)
    pitch: float = 0.0
    reflectance: float = 0.3
    returns: float = 1.0
    depth: float = 0.0


@dataclass(frozen=True, eq=False)
class Thing:
    """Solids that stand on z = 0 and face +x. `size` is the label's box; scenery has no `name`."""

    solids: Sequence[Solid]
    size: Triple
    name: str | None = None


class Hits(NamedTuple):
    rays: np.ndarray  # flat indices into [beams, columns]
    distances: np.ndarray
    reflectances: np.ndarray


class Lidar:
    """A spinning sensor at the origin. Beams run from the top down, and columns from +x towards +y."""

    def __init__(self, beams: int, columns: int, elevation: tuple[float, float]) -> None:
        self.columns = columns
        self._elevations = np.radians(np.linspace(elevation[1], elevation[0], beams))
        up, around = self._elevations[:, None], np.arange(columns) * (2 * math.pi / columns)
        axes = np.broadcast_arrays(np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up))
        self.directions = np.stack(axes, axis=-1).reshape(-1, 3).astype(np.float32)

    def cast(self, thing: Thing, place: Triple, yaw: float, rng: np.random.Generator) -> Hits:
        """The nearest return of each ray that meets `thing`, stood at `place` and turned by `yaw`."""
        hits = [self._cast_solid(solid, np.asarray(place), yaw, rng) for solid in thing.solids]
        rays, distances, reflectances = (np.concatenate(column) for column in zip(*hits, strict=True))
        order = np.lexsort((distances, rays))
        nearest = order[np.diff(rays[order], prepend=-1) > 0]
        return Hits(rays[nearest], distances[nearest], reflectances[nearest])

    def _cast_solid(self, solid: Solid, place: np.ndarray, yaw: float, rng: np.random.Generator) -> Hits:
        heading = np.array([[math.cos(yaw), -math.sin(yaw), 0], [math.sin(yaw), math.cos(yaw), 0], [0, 0, 1]])
        cos, sin = math.cos(solid.pitch), math.sin(solid.pitch)
        turn = heading @ np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])
        center, half = place + heading @ solid.center, np.asarray(solid.size) / 2
        front, back, side = solid.slopes
        rays = self._rays_towards(center + (_CORNERS * (half + np.array([max(front, back), side, 0]))) @ turn.T)

        normals = _NORMALS.copy()
        normals[:, 2] += _SLOPED @ (solid.slopes / half[[0, 0, 1]])
        normals = (normals / half) @ turn.T
        offsets = (_AXES_USED ** (1 - solid.roundness / 2) + normals @ center).astype(np.float32)
        speeds = normals.astype(np.float32) @ self.directions[rays].T
        with np.errstate(divide="ignore", invalid="ignore"):
            crossings = offsets[:, None] / speeds
        enter = np.where(speeds < 0, crossings, -np.inf).max(axis=0)
        leave = np.where(speeds < 0, np.inf, crossings).min(axis=0)
        if solid.depth:
            enter = enter + rng.exponential(solid.depth, len(rays)).astype(np.float32)
        hit = (enter > 0) & (enter < leave)
        if solid.returns < 1:
            hit &= rng.random(len(rays)) < solid.returns
        return Hits(rays[hit], enter[hit], np.full(hit.sum(), solid.reflectance, np.float32))

    def _rays_towards(self, corners: np.ndarray) -> np.ndarray:
        """A superset of the rays that pass between these corners."""
        flat = corners[:, 0] + 1j * corners[:, 1]
        middle = flat.mean()
        angles = np.angle(flat * np.conj(middle))
        step = 2 * math.pi / self.columns
        if np.ptp(angles) >= math.pi or middle == 0:
            columns = np.arange(self.columns)
        else:
            first, last = (np.angle(middle) + angles.min()) / step, (np.angle(middle) + angles.max()) / step
            columns = np.arange(math.ceil(first), math.floor(last) + 1) % self.columns
        near, far = max(abs(middle) - np.abs(flat - middle).max(), 0), np.abs(flat).max()
        low, high = corners[:, 2].min(), corners[:, 2].max()
        lowest, highest = math.atan2(low, near if low < 0 else far), math.atan2(high, near if high > 0 else far)
        beams = np.flatnonzero((self._elevations >= lowest) & (self._elevations <= highest))
        return (beams[:, None] * self.columns + columns).ravel()
