"""Filling areas of a layout with people, parked vehicles, plants and furniture."""

import math
from collections.abc import Iterator, Mapping
from random import Random

from pillarkit.simulate import people, scenery, structures, vehicles
from pillarkit.simulate.layout import Layout, Maker

Mix = Mapping[Maker, float]  # how often each kind of thing is drawn
Area = tuple[float, float, float, float]  # low x, low y, high x, high y

FURNITURE: Mix = {
    scenery.pole: 5,
    scenery.post: 3,
    scenery.cabinet: 3,
    scenery.clutter: 2.5,
    scenery.tree: 2,
    scenery.bush: 2,
    people.parked_two_wheeler: 1.5,
    scenery.seating: 1,
    scenery.bulky: 0.7,
}
PLANTS: Mix = {
    scenery.bush: 10,
    scenery.tree: 5,
    scenery.clutter: 1,
    scenery.pole: 0.7,
    scenery.bulky: 0.6,
    scenery.post: 0.5,
}
INDOORS: Mix = {scenery.clutter: 4, scenery.cabinet: 4, scenery.seating: 4, scenery.post: 0.5, scenery.bulky: 0.4}


def draw(rng: Random, mix: Mix) -> Maker:
    return rng.choices(list(mix), list(mix.values()))[0]


def random_fleet(rng: Random) -> Mix:
    """Choose the vehicles of one place. Cars are small in some countries and large in others."""
    large, heavy = rng.choice((0.05, 0.3, 0.8, 0.95, 0.95)), rng.choice((0.02, 0.05, 0.1, 0.3))
    return {
        vehicles.small_car: 1 - large,
        vehicles.large_car: large,
        vehicles.van: rng.uniform(0.04, 0.16),
        vehicles.truck: heavy,
        vehicles.bus: heavy * rng.uniform(0.1, 0.6),
    }


def spaced(rng: Random, start: float, stop: float, mean_gap: float) -> Iterator[float]:
    """Yield positions with random gaps."""
    while (start := start + rng.expovariate(1 / mean_gap)) < stop:
        yield start


def stretches(rng: Random, start: float, stop: float, shortest: float, longest: float) -> Iterator[tuple[float, float]]:
    """Cut a span into pieces of random length."""
    while stop - start > 2:
        end = min(start + rng.uniform(shortest, longest), stop)
        yield start, end
        start = end


def _spots(rng: Random, area: Area, density: float) -> Iterator[tuple[float, float]]:
    low_x, low_y, high_x, high_y = area
    if high_y > low_y and density > 0:
        for x in spaced(rng, low_x, high_x, 1 / (density * (high_y - low_y))):
            yield x, rng.uniform(low_y, high_y)


def scatter(layout: Layout, mix: Mix, area: Area, density: float) -> None:
    """Place about `density` things on each square metre, most of them square to the axes."""
    rng = layout.rng
    for x, y in _spots(rng, area, density):
        yaw = rng.uniform(0, math.tau) if rng.random() < 0.4 else rng.randrange(4) * math.pi / 2
        layout.add(draw(rng, mix), x, y, yaw, crowd=mix is PLANTS)


def add_people(layout: Layout, area: Area, density: float) -> None:
    """Place people alone, in pairs side by side, and in groups."""
    rng = layout.rng
    for x, y in _spots(rng, area, density):
        yaw = rng.uniform(0, math.tau) if rng.random() < 0.5 else rng.choice((0, math.pi)) + rng.gauss(0, 0.15)
        count = rng.choices((1, 2, 3, 6), (62, 26, 8, 4))[0]
        for _ in range(count):
            layout.add(people.pedestrian, x, y, yaw + rng.gauss(0, 0.15 if count < 3 else 1))
            way = yaw + math.pi / 2 + rng.gauss(0, 0.35 if count < 3 else 1.5)
            gap = rng.uniform(0.52, 1.1)
            x, y = x + gap * math.cos(way), y + gap * math.sin(way)


def add_queue(layout: Layout, fleet: Mix, start: float, stop: float, y: float, yaw: float, mean_gap: float) -> None:
    """Place vehicles nose to tail along x, in a lane or at a kerb."""
    rng, x = layout.rng, start + layout.rng.expovariate(1 / mean_gap)
    while x < stop:
        make = draw(rng, fleet)
        half = 5.5 if make in (vehicles.truck, vehicles.bus) else 2.2
        if layout.add(make, x + half, y + rng.gauss(0, 0.17), yaw + rng.gauss(0, 0.025)):
            x += half + layout.things[-1].size[0] / 2
        x += 0.5 + rng.expovariate(1 / mean_gap)


def add_bays(layout: Layout, fleet: Mix, start: float, stop: float, y: float, filled: float) -> None:
    """Park cars side by side along x, square to it or at an angle."""
    rng = layout.rng
    angle = math.pi / 2 + rng.choice((0, 0, 0, 0.5, -0.5, 0.75))
    cars, pitch = {make: share for make, share in fleet.items() if make is not vehicles.bus}, rng.uniform(2.4, 2.9)
    cars[vehicles.truck] = 0.01
    for number in range(int((stop - start) * math.sin(angle) / pitch)):
        if rng.random() < filled:
            x, yaw = start + (number + 0.5) * pitch / math.sin(angle), angle + math.pi * (rng.random() < 0.3)
            spot = x + rng.gauss(0, 0.1), y + rng.gauss(0, 0.25), yaw + rng.gauss(0, 0.03)
            layout.add(draw(rng, cars), *spot, crowd=angle != math.pi / 2)


def add_two_wheelers(layout: Layout, start: float, stop: float, y: float) -> None:
    """Park a row of bicycles and scooters."""
    rng, angle = layout.rng, layout.rng.choice((0, 0, 0.5, -0.5)) + math.pi / 2
    while (start := start + rng.uniform(0.6, 1.2)) < stop:
        layout.add(people.parked_two_wheeler, start, y + rng.gauss(0, 0.15), angle + rng.gauss(0, 0.15), crowd=True)


def add_roof(layout: Layout, area: Area, height: float, spacing: float | None) -> None:
    """Cover an area, on columns that are `spacing` apart, and often with beams."""
    rng, (low_x, low_y, high_x, high_y) = layout.rng, area
    width, middle = high_y - low_y, (low_y + high_y) / 2
    layout.block((low_x + high_x) / 2, middle, height, (high_x - low_x, width, rng.uniform(0.2, 1.5)))
    if spacing is None:
        return
    column, beam = layout.pick(structures.column), rng.choice((0, rng.uniform(0.1, 0.5)))
    for x in (low_x + 0.3 + spacing * number for number in range(int((high_x - low_x) / spacing) + 1)):
        if beam:
            layout.block(x, middle, max(height - beam, 2.05), (0.4, width, beam))
        for y in (low_y + 0.3 + 8 * number for number in range(int(width / 8) + 1)):
            if layout.claim(
                x - column.size[0] / 2, y - column.size[1] / 2, x + column.size[0] / 2, y + column.size[1] / 2
            ):
                layout.put(column, x, y, z=-0.3, scales=(1, 1, height + 0.4), upright=True)
