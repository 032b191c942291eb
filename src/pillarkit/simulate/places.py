"""Where things stand: a street or a room around a sensor at x = y = 0."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pillarkit.simulate import things
from pillarkit.simulate.solids import Solid, Thing

_KERB = 0.12


class Placed(NamedTuple):
    thing: Thing
    x: float
    y: float
    yaw: float = 0.0
    z: float = 0.0  # above the road


class _Plan:
    """Things whose footprints keep clear of each other and of the sensor."""

    def __init__(self, sensor_clearance: tuple[float, float]) -> None:
        self.placed: list[Placed] = []
        self._taken = [(0.0, 0.0, *sensor_clearance)]

    def add(self, thing: Thing, x: float, y: float, yaw: float = 0.0, z: float = 0.0) -> None:
        cos, sin = abs(math.cos(yaw)), abs(math.sin(yaw))
        length, width = thing.size[0] / 2 + 0.15, thing.size[1] / 2 + 0.1
        half_x, half_y = cos * length + sin * width, sin * length + cos * width
        if all(abs(x - a) > half_x + c or abs(y - b) > half_y + d for a, b, c, d in self._taken):
            self._taken.append((x, y, half_x, half_y))
            self.placed.append(Placed(thing, x, y, yaw, z))

    def add_slab(self, x: float, y: float, size: tuple[float, float, float], z: float = 0.0) -> None:
        """Walls and pavements, which others may touch."""
        self.placed.append(Placed(Thing([Solid((0, 0, size[2] / 2), size)], size), x, y, 0.0, z))


def street(rng: Generator, reach: float) -> list[Placed]:
    """A road along x with a crossing, traffic, parked cars, pavements and houses. Road users stay within `reach`."""
    plan = _Plan((3.0, 1.2))
    crossing = rng.uniform(0.35, 0.7) * reach * rng.choice((-1, 1))
    for side, lane, kerb in ((-1, 0.0, -rng.uniform(4.6, 5.4)), (1, 3.4, rng.uniform(7.6, 8.6))):
        heading, pavement = (0.0 if side < 0 else math.pi), rng.uniform(3, 6)
        for start, stop in ((-80.0, crossing - 5), (crossing + 5, 80.0)):
            plan.add_slab((start + stop) / 2, kerb + side * 15, (stop - start, 30, _KERB))
            _add_houses(plan, rng, start + 2, stop - 2, kerb + side * pavement, side)
        for x in rng.uniform(-reach, reach, 3):
            plan.add(_vehicle(rng), x, lane + rng.normal(0, 0.2), heading + rng.normal(0, 0.03))
        across = side * rng.uniform(7, 16)
        plan.add(_vehicle(rng), crossing + side * 2, across, side * math.pi / 2 + rng.normal(0, 0.15))
        for x in rng.uniform(-0.6, 0.6, 2) * reach:
            plan.add(things.cyclist(rng), x, kerb - side * 2.8, heading + rng.normal(0, 0.08))
        for x in rng.uniform(-reach, reach, 7):
            if abs(x - crossing) > 7:
                plan.add(_vehicle(rng), x, kerb - side * 1.15, heading + rng.normal(0, 0.04))
        for x in rng.uniform(-0.6, 0.6, 4) * reach:
            y, ground = kerb + side * rng.uniform(0.5, pavement - 1), _KERB if abs(x - crossing) > 5 else 0.0
            plan.add(things.pedestrian(rng), x, y, rng.uniform(-math.pi, math.pi), ground)
        for x in rng.uniform(-60, 60, 18):
            make = things.SCENERY[rng.integers(len(things.SCENERY))]
            y = kerb + side * (0.6 if make in (things.pole, things.tree) else pavement - 0.8)
            if abs(x - crossing) > 7:
                plan.add(make(rng), x, y, rng.normal(0, 0.05), _KERB)
    return plan.placed


def _vehicle(rng: Generator) -> Thing:
    return (things.car, things.van, things.truck)[rng.choice(3, p=(0.85, 0.11, 0.04))](rng)


def _add_houses(plan: _Plan, rng: Generator, start: float, stop: float, front: float, side: int) -> None:
    while (length := min(rng.uniform(8, 22), stop - start)) > 3:
        depth = rng.uniform(8, 14)
        y = front + side * (depth / 2 + rng.exponential(2.5))
        plan.add_slab(start + length / 2, y, (length, depth, rng.uniform(5, 14)))
        start += length + rng.exponential(3)


def room(rng: Generator, reach: float) -> list[Placed]:
    """Four walls, a ceiling and furniture, from a cupboard of an office to a hall."""
    plan = _Plan((0.3, 0.3))
    sides = np.minimum(np.exp(rng.uniform(math.log(2.5), math.log(16), 2)), reach)
    low = -sides * rng.uniform(0.2, 0.8, 2)
    (x, y), (length, width), height = low + sides / 2, sides, rng.uniform(2.6, 4)
    plan.add_slab(x, y, (length, width, 0.1), height)
    for side in (-1, 1):
        plan.add_slab(x + side * (length / 2 + 0.1), y, (0.2, width, height))
        plan.add_slab(x, y + side * (width / 2 + 0.1), (length, 0.2, height))
    for x, y in rng.uniform(low, low + sides, (int(4 + length * width / 4), 2)):
        make = things.table if rng.random() < 0.5 else things.block
        plan.add(make(rng), x, y, rng.integers(2) * math.pi / 2)
    return plan.placed


PLACES = {"street": street, "room": room}
