"""Randomly proportioned road users and scenery."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from pillarkit.simulate.solids import Solid, Thing, Triple

_LABEL_MARGIN = 0.06  # people draw boxes a little larger than the object


def car(rng: Generator) -> Thing:
    """A saloon, hatchback, estate or off-roader."""
    length = float(np.clip(rng.normal(4.0, 0.4), 3.0, 5.0))
    width, height = 1.6 + 0.12 * (length - 4) + rng.normal(0, 0.06), rng.triangular(1.35, 1.45, 1.8)
    boot = rng.uniform(0.1, 0.17) if length > 3.9 and rng.random() < 0.5 else 0.02
    back_slope = rng.uniform(0.25, 0.4) if boot > 0.02 else rng.uniform(0.1, 0.25)
    return _vehicle(rng, "Car", (length, width, height), rng.uniform(0.2, 0.27), boot, back_slope, glazed=True)


def van(rng: Generator) -> Thing:
    length = rng.uniform(4.4, 6.0)
    size = (length, rng.uniform(1.75, 2.05), 1.85 + 0.4 * (length - 4.4) + rng.uniform(-0.05, 0.25))
    return _vehicle(rng, "Van", size, rng.uniform(0.1, 0.16), 0.01, rng.uniform(0.02, 0.08), rng.random() < 0.5)


def _vehicle(
    rng: Generator, name: str, size: Triple, bonnet: float, boot: float, back_slope: float, glazed: bool
) -> Thing:
    length, width, height = size
    floor, waist = rng.uniform(0.17, 0.28), min(height * rng.uniform(0.58, 0.66), 1.25)
    paint, shine = rng.uniform(0.05, 0.6), rng.triangular(0.55, 1, 1)
    front_slope, nose = rng.uniform(0.3, 0.45), bonnet * length
    cabin = (1 - bonnet - boot) * length - front_slope - back_slope
    middle = (boot - 0.5) * length + back_slope + cabin / 2
    rise, glass = height - waist, rng.uniform(0.15, 0.7) if glazed else shine
    roof = (cabin - front_slope - back_slope + 0.1, width - 0.36, 0.12)
    solids = [
        Solid((-nose / 2, 0, (floor + waist) / 2), (length - nose, width, waist - floor), 0.2, returns=shine),
        Solid((length / 2 - nose, 0, (floor + waist) / 2 - 0.04), (2 * nose, width, waist - floor - 0.08), 0.4),
        Solid(
            (middle, 0, waist + rise / 2 - 0.04),
            (cabin, width - 0.22, rise + 0.04),
            0.15,
            (front_slope, back_slope, 0.09),
            returns=glass,
        ),
        Solid((middle + (back_slope - front_slope) / 2, 0, height - 0.06), roof, 0.25, returns=shine),
        Solid((middle - 0.1, 0, waist + 0.1), (cabin * 0.55, width - 0.5, 0.4), 0.5, returns=0.5),  # seats
    ]
    solids = [solid._replace(reflectance=paint) for solid in solids]
    solids += _wheels((0.31 * length, -0.3 * length), width, rng.uniform(0.58, 0.7))
    return Thing(solids, (length + _LABEL_MARGIN, width + _LABEL_MARGIN, height), name)


def truck(rng: Generator) -> Thing:
    """A lorry with a box or a low bed, or a bus."""
    length, width = rng.triangular(5.8, 7.5, 13), rng.uniform(2.15, 2.6)
    height, paint = rng.uniform(2.7, 3.7), rng.uniform(0.1, 0.7)
    if length > 9 and rng.random() < 0.5:
        solids = [
            Solid((0, 0, 0.85), (length, width, 1.1), 0.04),
            Solid((0, 0, height / 2 + 0.5), (length - 0.1, width - 0.05, height - 1.8), 0.04, returns=0.5),
            Solid((0, 0, height - 0.2), (length - 0.1, width - 0.05, 0.4), 0.1),
        ]
    else:
        cab, bed = rng.uniform(1.6, 2.2), rng.uniform(0.8, 1.2)
        top, cab_top = (height, rng.uniform(2.3, height)) if rng.random() < 0.75 else (bed + 0.8, height)
        solids = [
            Solid(((length - cab) / 2, 0, cab_top / 2 + 0.2), (cab - 0.1, width - 0.1, cab_top - 0.4), 0.15),
            Solid((-cab / 2 - 0.1, 0, (top + bed) / 2), (length - cab - 0.2, width, top - bed)),
            Solid((0, 0, bed / 2 + 0.2), (length - 0.3, width * rng.uniform(0.4, 0.9), bed - 0.4), depth=0.15),
        ]
    solids = [solid._replace(reflectance=paint) for solid in solids]
    solids += _wheels((length / 2 - 1.3, -0.27 * length), width, rng.uniform(0.8, 1.05))
    return Thing(solids, (length + _LABEL_MARGIN, width + _LABEL_MARGIN, height), "Truck")


def _wheels(axles: Triple, width: float, diameter: float) -> list[Solid]:
    return [
        Solid((x, side * (width / 2 - 0.12), diameter / 2), (diameter, 0.24, diameter), 0.8, reflectance=0.08)
        for x in axles
        for side in (-1, 1)
    ]


def pedestrian(rng: Generator) -> Thing:
    height = float(np.clip(rng.normal(1.73, 0.11), 1.2, 2.0)) if rng.random() < 0.95 else rng.uniform(1.15, 1.5)
    girth, stride = rng.uniform(0.9, 1.3) * height / 1.75, rng.uniform(0, 0.38) * rng.choice((-1, 1))
    hip, shoulder, lean = 0.5 * height, 0.83 * height, rng.uniform(-0.02, 0.08)
    solids = _upper_body((0, 0, hip), (lean, 0, shoulder), height, girth)
    for side in (-1, 1):
        knee = (0.55 * side * stride + 0.04, side * 0.1, hip / 2)
        hand = (
            -0.6 * side * stride + rng.uniform(0, 0.12),
            side * rng.uniform(0.22, 0.28),
            hip * rng.uniform(0.9, 1.2),
        )
        solids.append(_limb((0, side * 0.09, hip + 0.05), knee, 0.18 * girth))
        solids.append(_limb(knee, (side * stride, side * 0.1, 0), 0.13 * girth))
        solids.append(_limb((lean, side * 0.22, shoulder), hand, 0.1 * girth))
    if rng.random() < 0.3:  # a rucksack or a bag
        place = (-0.2, 0, 0.68 * height) if rng.random() < 0.5 else (0, rng.choice((-0.28, 0.28)), 0.4 * height)
        solids.append(Solid(place, (0.26, 0.22, 0.4), 0.6))
    size = (0.58 + 1.2 * abs(stride) + rng.uniform(0, 0.12), 0.52 * girth + rng.uniform(0.02, 0.14), height + 0.03)
    return Thing(solids, size, "Pedestrian")


def cyclist(rng: Generator) -> Thing:
    length, height, girth = rng.normal(1.74, 0.1), rng.normal(1.72, 0.08), rng.uniform(0.9, 1.25)
    saddle, shoulder = (-0.22, 0, 0.55 * height), (rng.uniform(-0.12, 0.2), 0, height - 0.29)
    crank, spokes = rng.uniform(0, 2 * math.pi), rng.uniform(0.25, 0.6)
    solids = _upper_body(saddle, shoulder, height, girth)
    for side in (-1, 1):
        pedal = (-0.08 + side * 0.17 * math.cos(crank), side * 0.15, 0.3 + side * 0.17 * math.sin(crank))
        knee = (0.12 + 0.1 * side * math.sin(crank), side * 0.16, pedal[2] + 0.43)
        solids += [
            Solid((side * (length / 2 - 0.35), 0, 0.35), (0.7, 0.07, 0.7), 1, returns=spokes),
            _limb((saddle[0], side * 0.1, saddle[2]), knee, 0.17 * girth),
            _limb(knee, pedal, 0.12 * girth),
            _limb((shoulder[0], side * 0.2, shoulder[2]), (0.42, side * 0.25, 1.02), 0.09 * girth),
        ]
    solids += [_limb((-0.08, 0, 0.3), (0.42, 0, 0.9), 0.06), _limb((0.54, 0, 0.35), (0.4, 0, 1.02), 0.06)]
    if rng.random() < 0.4:  # a basket or panniers
        solids.append(Solid((-0.6, 0, rng.uniform(0.6, 0.85)), (0.36, 0.34, 0.26), 0.3))
    return Thing(solids, (length + _LABEL_MARGIN, rng.uniform(0.55, 0.72), height + 0.03), "Cyclist")


def _upper_body(hip: Triple, shoulder: Triple, height: float, girth: float) -> list[Solid]:
    torso = _limb(hip, shoulder, 0.26 * girth)
    return [
        torso._replace(size=(0.26 * girth, 0.38 * girth, torso.size[2] + 0.06)),
        Solid((shoulder[0] + 0.03, 0, height - 0.13), (0.2, 0.17, 0.26), 0.9),
    ]


def _limb(start: Triple, end: Triple, thickness: float) -> Solid:
    center = [(a + b) / 2 for a, b in zip(start, end, strict=True)]
    along, up = end[0] - start[0], end[2] - start[2]
    return Solid(center, (thickness, thickness, math.hypot(along, up) + 0.06), 0.55, pitch=math.atan2(along, up))


def pole(rng: Generator) -> Thing:
    """A bollard, a sign or a lamp post."""
    height, thickness = rng.choice((1.0, 2.4, 3.0, 7.0)) * rng.uniform(0.8, 1.2), rng.uniform(0.06, 0.25)
    solids = [Solid((0, 0, height / 2), (thickness, thickness, height), 0.2, reflectance=0.4)]
    if 1.5 < height < 4:
        solids.append(Solid((0, 0, height - 0.3), (0.05, *rng.uniform(0.3, 0.8, 2)), 0.4, reflectance=0.95))
    return Thing(solids, (0.5, 0.8, height))


def tree(rng: Generator) -> Thing:
    trunk, crown, thickness = rng.uniform(1.8, 3.2), rng.uniform(2.5, 6), rng.uniform(0.18, 0.6)
    solids = [
        Solid((0, 0, trunk * 0.6), (thickness, thickness, trunk * 1.2), 0.3, pitch=rng.normal(0, 0.05)),
        Solid((0, 0, trunk + crown * 0.45), (crown, crown, crown), 1, depth=rng.uniform(0.3, 1.2)),
    ]
    return Thing(solids, (0.8, 0.8, trunk + crown))


def bush(rng: Generator) -> Thing:
    """A shrub or a length of hedge."""
    length, width, height = rng.uniform(0.6, 5), rng.uniform(0.6, 2), rng.uniform(0.6, 2.2)
    leaves = rng.uniform(0.05, 0.35)
    solids = [Solid((0, 0, height * 0.4), (length, width, height), rng.uniform(0.2, 1), depth=leaves)]
    for x in rng.uniform(-0.4, 0.4, rng.integers(3)) * length:
        solids.append(Solid((x, 0, height * 0.6), (width, width, height * 0.8), 1, depth=leaves))
    return Thing(solids, (length, width, height))


def block(rng: Generator) -> Thing:
    """A bin, a cabinet, a bench or a low wall."""
    size = (rng.uniform(0.4, 3.5), rng.uniform(0.25, 1.1), rng.uniform(0.5, 2.0))
    return Thing([Solid((0, 0, size[2] / 2), size, rng.uniform(0, 0.1), reflectance=rng.uniform(0.1, 0.6))], size)


def table(rng: Generator) -> Thing:
    """A desk with things on and around it."""
    length, width = rng.uniform(1, 4), rng.uniform(0.6, 1.8)
    solids = [Solid((0, 0, 0.73), (length, width, 0.06))]
    solids += [Solid((side * (length / 2 - 0.05), 0, 0.35), (0.05, width, 0.7), returns=0.5) for side in (-1, 1)]
    for x, y, z in rng.uniform((-length / 2, -width / 2, 0.3), (length / 2, width / 2, 1.1), (rng.integers(7), 3)):
        solids.append(Solid((x, y, z), rng.uniform(0.1, 0.6, 3).tolist(), rng.uniform(0, 0.5)))
    return Thing(solids, (length, width, 1.4))


ROAD_USERS: dict[str, Callable[[Generator], Thing]] = {
    "Car": car,
    "Van": van,
    "Truck": truck,
    "Pedestrian": pedestrian,
    "Cyclist": cyclist,
}
SCENERY = (pole, tree, bush, block)
