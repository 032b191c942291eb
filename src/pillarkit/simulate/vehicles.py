"""Cars, vans, trucks and buses of random proportions."""

import math
from random import Random
from typing import NamedTuple

from pillarkit.simulate.solids import BOX, CUSHION, WHEEL, Solid, Thing, Triple, rod, standing

Span = tuple[float, float]


class _Style(NamedTuple):
    """Ranges in metres. `nose` and `tail` lie before and behind the cabin, whose ends lean in by the two slopes."""

    length: Span
    width: Span
    height: Span
    nose: Span
    tail: Span
    front_slope: Span
    back_slope: Span


_CITY_CAR = _Style((2.7, 3.7), (1.48, 1.63), (1.4, 1.6), (0.45, 0.75), (0.02, 0.08), (0.55, 0.8), (0.12, 0.35))
_HATCHBACK = _Style((3.55, 4.3), (1.55, 1.74), (1.38, 1.56), (0.75, 1.05), (0.04, 0.14), (0.7, 0.95), (0.3, 0.6))
_ESTATE = _Style((4.1, 4.75), (1.6, 1.8), (1.4, 1.56), (0.95, 1.25), (0.04, 0.12), (0.7, 0.95), (0.3, 0.55))
_SALOON = _Style((4.2, 5.0), (1.66, 1.9), (1.36, 1.52), (1.0, 1.35), (0.4, 0.75), (0.75, 1.0), (0.6, 0.95))
_COUPE = _Style((3.9, 4.7), (1.68, 1.9), (1.22, 1.4), (1.1, 1.5), (0.25, 0.6), (0.75, 1.0), (0.7, 1.15))
_PEOPLE_CARRIER = _Style((3.9, 5.1), (1.65, 1.98), (1.58, 1.85), (0.6, 0.95), (0.03, 0.1), (0.8, 1.15), (0.15, 0.4))
_OFF_ROADER = _Style((4.15, 5.2), (1.75, 2.03), (1.58, 1.92), (1.0, 1.3), (0.03, 0.14), (0.5, 0.9), (0.15, 0.6))
_PICKUP = _Style((5.0, 6.0), (1.8, 2.08), (1.7, 2.0), (1.15, 1.45), (1.6, 2.05), (0.55, 0.8), (0.05, 0.15))
_VAN = _Style((4.3, 6.0), (1.7, 2.06), (1.8, 2.6), (0.35, 0.9), (0.01, 0.04), (0.55, 0.95), (0.03, 0.15))
_MICROVAN = _Style((3.4, 4.5), (1.48, 1.7), (1.75, 2.0), (0.15, 0.55), (0.01, 0.04), (0.45, 0.7), (0.05, 0.15))


def small_car(rng: Random) -> Thing:
    """Make a car of the kinds that are common in Europe."""
    styles = (_CITY_CAR, _HATCHBACK, _ESTATE, _SALOON, _COUPE, _PEOPLE_CARRIER, _OFF_ROADER)
    return _car(rng, rng.choices(styles, (13, 42, 19, 12, 3, 7, 4))[0], "Car", rng.betavariate(1.6, 2.4))


def large_car(rng: Random) -> Thing:
    """Make a car of the kinds that are common in America and China."""
    styles = (_HATCHBACK, _SALOON, _COUPE, _PEOPLE_CARRIER, _OFF_ROADER, _PICKUP)
    return _car(rng, rng.choices(styles, (8, 38, 4, 8, 33, 9))[0], "Car", rng.betavariate(2.6, 1.8), slack=0.1)


def van(rng: Random) -> Thing:
    return _car(rng, _VAN if rng.random() < 0.8 else _MICROVAN, "Van", rng.random())


def _paint(rng: Random) -> float:
    """Draw a reflectance. Black and metallic paints send very little light back."""
    return math.exp(rng.uniform(math.log(0.006), math.log(0.05))) if rng.random() < 0.3 else rng.uniform(0.05, 0.6)


def _car(rng: Random, style: _Style, name: str, bulk: float, slack: float = 0.0) -> Thing:
    """`bulk`, from 0 to 1, is where the car's sides lie in the style's ranges.

    `slack` widens and lengthens the label, as most data sets other than KITTI draw theirs.
    """
    u = rng.uniform
    length, width, height = (
        low + (high - low) * min(max(bulk + rng.gauss(0, spread), 0), 1)
        for (low, high), spread in zip(style[:3], (0.1, 0.15, 0.25), strict=True)
    )
    nose, tail, front_slope, back_slope = (u(*span) for span in style[3:])
    floor, waist = u(0.15, 0.24) + 0.2 * min(max(height - 1.5, 0), 0.5), min(height * u(0.61, 0.69), 1.3)
    bumper, paint = waist - u(0.15, 0.32), _paint(rng)
    rounding = (u(0.8, 0.96), u(0.5, 0.68), u(0.25, 0.45)) if name == "Car" else (u(0.7, 0.88), 0.6, 0.25)
    cabin, middle, rise, lean = length - nose - tail, (tail - nose) / 2, height - waist, u(0.13, 0.24)
    if name == "Van":
        lean /= 2
    slopes, roof = (front_slope, back_slope, lean), max(cabin - front_slope - back_slope, 0.8)
    roof_x, glass = middle + (back_slope - front_slope) / 2, rng.triangular(0.03, 0.9, 0.2)
    shoulder = standing(0, 0, bumper - 0.02, (length - 0.08, width - 0.03, waist - bumper + 0.02), rounding)
    windows = standing(middle, 0, waist, (cabin, width - 0.12, rise - 0.04), (0.85, 0.55, 0.3), opacity=glass)
    panels = [
        standing(0, 0, floor, (length, width, bumper - floor), rounding, bumps=0.012),
        shoulder._replace(slopes=(nose * u(0.5, 1), u(0.02, 0.15), 0.04)),
        windows._replace(slopes=slopes),
        standing(roof_x, 0, height - 0.13, (roof + 0.3, width - 2 * lean - 0.04, 0.13), (0.85, 0.75, 0.65)),
    ]
    if name == "Van" and rng.random() < 0.65:  # no windows behind the cab
        load = standing(middle - 0.7, 0, waist, (cabin - 1.4, width - 0.06, rise), (0.6, 0.68, 0.55))
        panels.append(load._replace(slopes=(0.1, back_slope, lean)))
    for side in (-1, 1):
        low, high = side * (width / 2 - 0.12), side * (width / 2 - lean - 0.08)
        for bottom, top, thickness in (
            (middle + cabin / 2 - 0.12, roof_x + roof / 2, 0.08),
            (roof_x, roof_x - 0.05, 0.11),
            (middle - cabin / 2 + 0.15, roof_x - roof / 2 + 0.05, u(0.12, 0.26)),
        ):
            panels.append(rod((bottom, low, waist), (top, high, height - 0.12), thickness))
        mirror = (middle + cabin / 2 - 0.5, side * (width / 2 + 0.04), waist + 0.07)
        panels.append(Solid(mirror, (0.1, 0.2, 0.13), CUSHION))
    solids = [solid._replace(reflectance=paint) for solid in panels]
    if style is _PICKUP and rng.random() < 0.6:  # an open bed, whose far wall shows
        solids[1] = solids[1]._replace(
            center=(tail / 2, *shoulder.center[1:]), size=(length - tail, *shoulder.size[1:])
        )
        walls = [(tail / 2 - length / 2, y * (width / 2 - 0.08), tail, 0.12) for y in (-1, 1)]
        for x, y, along, across in (*walls, (0.08 - length / 2, 0, 0.1, width - 0.1)):
            solids.append(standing(x, y, bumper, (along, across, waist - bumper + 0.05), reflectance=paint))
    for x in (roof_x + 0.1, roof_x - 0.75):  # seats, and whoever sits in them
        size = (0.3, width - 0.55, min(rise - 0.15, 0.42))
        solids.append(standing(x, 0, waist - 0.05, size, CUSHION, opacity=u(0.2, 0.6), reflectance=0.08, depth=0.08))
    # Lamps and number plates shine back from cars whose paint gives nothing.
    for end, z in ((-1, bumper - 0.1), (1, bumper - 0.25)):
        solids.append(standing(end * (length / 2 - 0.1), 0, z, (0.2, u(0.5, 1.1), 0.14), reflectance=0.9))
    if rng.random() < 0.06:  # a roof box, a rack or a taxi's sign
        solids.append(standing(roof_x, 0, height, (u(0.2, 1.8), u(0.4, 0.9), u(0.1, 0.35)), CUSHION))
    solids += _wheels((0.31 * length, -0.3 * length), width + 0.02, u(0.56, 0.66) + 0.15 * (height > 1.65))
    return Thing(solids, (length + 0.04 + slack, width + 0.03 + slack, height + 0.02), name)


def _wheels(axles: Triple, width: float, diameter: float) -> list[Solid]:
    return [
        standing(x, side * (width / 2 - 0.12), 0, (diameter, 0.24, diameter), WHEEL, reflectance=0.08, bumps=0.015)
        for x in axles
        for side in (-1, 1)
    ]


def truck(rng: Random) -> Thing:
    """Make a small, heavy or articulated truck that carries a box, a tank, a tipper or an open load."""
    u, kind = rng.uniform, rng.choices(("mini", "light", "heavy", "articulated"), (20, 35, 28, 17))[0]
    if kind == "mini":
        length, width, height, cab_height, bed = u(4.1, 5.6), u(1.65, 2.05), u(2.1, 2.8), u(1.8, 2.1), u(0.65, 0.85)
    elif kind == "light":
        length, width, height, cab_height, bed = u(4.9, 7.2), u(1.85, 2.3), u(2.3, 3.3), u(1.95, 2.4), u(0.7, 1.0)
    else:
        length = u(7, 11) if kind == "heavy" else u(13, 18.5)
        width, height, cab_height, bed = u(2.35, 2.6), u(3.1, 4.1), u(2.6, 3.6), u(1.0, 1.3)
    cab, bonnet, paint = u(1.4, 2.2), u(0.7, 1.4) * (rng.random() < 0.3 and length > 5.5), max(_paint(rng), 0.03)
    cab_x, cab_width, sill = (length - cab) / 2 - bonnet, width - u(0.05, 0.3), cab_height * u(0.55, 0.62)
    screen = standing(cab_x, 0, sill, (cab, cab_width, cab_height - sill - 0.2), (0.7, 0.7, 0.1), opacity=u(0.2, 0.8))
    solids = [
        standing(cab_x + bonnet / 2, 0, 0.35, (cab + bonnet, cab_width, sill - 0.35), (0.75, 0.72, 0.2), bumps=0.02),
        screen._replace(slopes=(u(0.1, 0.5), 0, 0.07)),
        standing(cab_x - cab * 0.33, 0, sill, (cab * 0.33, cab_width - 0.05, cab_height - sill)),
        standing(cab_x - 0.15, 0, cab_height - 0.28, (cab - 0.3, cab_width - 0.12, 0.28), CUSHION),
    ]
    solids = [solid._replace(reflectance=paint) for solid in solids]
    body = length - cab - bonnet - (u(0.5, 1.1) if kind == "articulated" else u(0.08, 0.3))
    body_x, load, shine = (
        (body - length) / 2,
        rng.choices(("box", "tank", "tipper", "open"), (62, 7, 13, 18))[0],
        u(0.1, 0.7),
    )
    if load == "box":
        solids.append(standing(body_x, 0, bed, (body, width, height - bed), reflectance=shine, bumps=u(0, 0.02)))
    elif load == "tank":
        height = bed + width * u(0.7, 0.95)
        solids.append(standing(body_x, 0, bed, (body, width, height - bed), (0.45, 1, 1), reflectance=shine))
    else:
        sides = u(0.9, 1.7) if load == "tipper" else u(0.15, 0.6)
        solids.append(standing(body_x, 0, bed, (body, width, sides), reflectance=shine, bumps=0.03))
        height = bed + sides
        for _ in range(rng.randrange(5) if load == "open" else 0):
            size = (u(0.6, body / 2), u(0.6, width), u(0.4, 1.7))
            solids.append(
                standing(body_x + u(-0.25, 0.25) * body, 0, bed, size, rng.choice((BOX, CUSHION)), bumps=0.05)
            )
            height = max(height, bed + size[2])
    chassis = (length - 0.5, width * u(0.4, 0.95), bed - 0.4)
    solids.append(standing(0, 0, 0.4, chassis, depth=u(0.05, 0.3), opacity=u(0.5, 1), reflectance=0.1, bumps=0.1))
    solids.append(standing(0.08 - length / 2, 0, 0.42, (0.1, width - 0.15, 0.14), reflectance=0.8))
    solids += [Solid((cab_x + cab / 2 - 0.4, y * (width / 2 + 0.1), sill + 0.3), (0.1, 0.2, 0.35)) for y in (-1, 1)]
    rear_axles = {"heavy": rng.choice(((-0.25,), (-0.2, -0.34))), "articulated": (0.2, -0.25, -0.33)}
    axles = rear_axles.get(kind, (-0.27,))
    solids += _wheels((length / 2 - 1.2, *(length * share for share in axles)), width, bed - 0.1)
    return Thing(solids, (length + 0.1, width + 0.1, max(height, cab_height) + 0.04), "Truck")


def bus(rng: Random) -> Thing:
    """Make a minibus, a city bus, a coach, a double-decker or a tram, which all count as trucks."""
    u = rng.uniform
    length = rng.choices((u(6.3, 8.5), u(9, 13), u(14, 18.5)), (22, 68, 10))[0]
    width, height = (u(2.05, 2.35), u(2.6, 3.0)) if length < 9 else (u(2.4, 2.6), rng.triangular(2.9, 4.3, 3.1))
    floor, sill, paint, glass = u(0.22, 0.45), u(1.1, 1.7), u(0.08, 0.6), u(0.15, 0.9)
    bonnet, rounding, eaves = u(0.8, 1.4) * (rng.random() < 0.2), (u(0.6, 0.9), 0.5, 0.1), min(sill + 1.2, height - 0.3)
    cabin, middle = length - bonnet, -bonnet / 2
    windows = standing(middle, 0, sill, (cabin, width - 0.03, eaves - sill), rounding, opacity=glass, reflectance=0.06)
    solids = [
        standing(0, 0, floor, (length, width, sill - floor), rounding, reflectance=paint, bumps=0.008),
        windows._replace(slopes=(u(0.05, 0.4), 0.05, 0.04)),
        standing(
            middle - 0.1, 0, eaves, (cabin - 0.3, width - 0.08, height - eaves), (0.6, 0.7, 0.5), reflectance=paint
        ),
        standing(middle, 0, sill, (cabin - 1, width - 0.4, 0.6), depth=0.8, reflectance=0.15),  # seats and passengers
        standing(0.2 - length / 2, 0, sill, (0.35, width - 0.1, eaves - sill), opacity=u(0.4, 1), reflectance=paint),
    ]
    pillars = round(cabin / 1.5)
    for x in (middle + (cabin - 0.7) * (number / pillars - 0.5) for number in range(pillars + 1)):
        solids += [standing(x, y * (width / 2 - 0.05), sill, (0.14, 0.1, eaves - sill)) for y in (-1, 1)]
    solids += _wheels((0.3 * length, -0.24 * length), width, 0.95)
    return Thing(solids, (length + 0.1, width + 0.1, height + 0.04), "Truck")
