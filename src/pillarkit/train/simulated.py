"""Simulated objects and places, for what a small dataset lacks: rare classes, other sensors and rooms."""

from collections.abc import Callable, Mapping

import numpy as np

from pillarkit.simulate import simulate_scan, things
from pillarkit.simulate.solids import Lidar, Thing
from pillarkit.train.paste import LEAST_POINTS, Cutout, cut_out
from pillarkit.train.sample import IGNORED, SCENERY, Survey

# Beams, columns and elevation of common sensors.
_SENSORS = (
    (64, 1920, (-24.8, 2.0)),
    (16, 1800, (-15.0, 15.0)),
    (32, 1080, (-30.7, 10.7)),
    (64, 2650, (-17.6, 2.4)),
    (128, 1024, (-22.5, 22.5)),
    (128, 1800, (-25.0, 15.0)),
)
# How many of each a scan is offered.
_OFFERED = {"Car": 2.0, "Van": 1.4, "Truck": 2.2, "Pedestrian": 4.0, "Cyclist": 2.5}
_OFFERED_SCENERY = 4.0


def simulated_cutouts(
    labels: Mapping[str, int], fields: int, count: int, rng: np.random.Generator
) -> list[tuple[list[Cutout], float]]:
    """Groups for a `Bank`, with `count` cutouts for each that a scan is offered."""
    dense = Lidar(128, 2000, (-25.0, 24.0))
    lidars = [Lidar(80, 2000, (-27.0, 2.6)), dense]

    def scenery(rng: np.random.Generator) -> Thing:
        return things.SCENERY[rng.integers(len(things.SCENERY))](rng)

    def group(make: Callable[[np.random.Generator], Thing], label: int, offered: float) -> tuple[list[Cutout], float]:
        cutouts = (_scan_thing(make(rng), label, lidars, fields, rng) for _ in range(round(count * offered)))
        return [cutout for cutout in cutouts if len(cutout.points) >= LEAST_POINTS], offered

    groups = [group(things.ROAD_USERS[name], labels[name], share) for name, share in _OFFERED.items() if name in labels]
    return [*groups, group(scenery, SCENERY, _OFFERED_SCENERY)]


def _scan_thing(thing: Thing, label: int, lidars: list[Lidar], fields: int, rng: np.random.Generator) -> Cutout:
    usual = rng.random() < 0.65
    lidar, height = (lidars[0], rng.normal(1.73, 0.1)) if usual else (lidars[1], rng.uniform(0.3, 2.5))
    distance = thing.size[0] / 2 + rng.triangular(3, 12, 60 if thing.size[0] > 3 else 45)
    place, yaw = (distance, rng.uniform(-1, 1), -height), rng.uniform(-np.pi, np.pi)
    hits = lidar.cast(thing, place, yaw, rng)
    points = np.zeros((len(hits.rays), max(fields, 4) + 1), np.float32)
    points[:, :3] = lidar.directions[hits.rays] * rng.normal(hits.distances, rng.uniform(0.01, 0.035))[:, None]
    points[:, :3] += rng.normal(0, 0.008, (len(points), 3))
    points[:, 3], points[:, -1] = hits.reflectances, hits.rays // lidar.columns
    points = points[rng.random(len(points)) < rng.uniform(0.75, 1)][:, [*range(fields), -1]]
    return cut_out(points, np.array([place[0], place[1], thing.size[2] / 2 - height, *thing.size, yaw]), label)


def simulated_survey(seed: int, labels: Mapping[str, int], fields: int, ground_z: float) -> Survey:
    """A street, or for one seed in four a room, seen by any sensor from any height."""
    rng = np.random.default_rng(seed)
    indoors = seed % 4 == 0
    beams, columns, elevation = _SENSORS[rng.integers(len(_SENSORS))]
    height = rng.uniform(0.3, 1.8 if indoors else 2.5)
    place = "room" if indoors else "street"
    scene = simulate_scan(seed, beams=beams, columns=columns, elevation=elevation, height=height, place=place)
    points = np.pad(scene.points, ((0, 0), (0, max(fields - 4, 0))))[:, :fields]
    # Indoors the floor is often out of sight, so the detector may misjudge its height.
    lift = ground_z + height + indoors * rng.uniform(-0.8, 0.8)
    return Survey(points, scene.boxes, np.array([labels.get(name, IGNORED) for name in scene.names], int), lift)
