"""What to build and how to train it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from pillarkit.io.labels import KITTI_CLASSES
from pillarkit.model import PillarGrid, Selection
from pillarkit.model.networks import NetworkBuilder, compact_backbone, standard_backbone
from pillarkit.model.presets import openpcdet_kitti


@dataclass(frozen=True)
class Preset:
    """A network, and the recipe that suits it.

    Attributes:
        classes: Those trained when the labels are KITTI's and the user names none.
        aliases: The class that a label is taught as, if it is not a class itself.
        paper: Whether anchors, matching and losses are the paper's. Otherwise classes of like size share anchors,
            anchors are matched by distance from the centre, and scores learn the box's IoU.
        tiles: If not 0, this many crops of a scan, each turned at random, are used in place of the whole.
            That wastes no time on empty ground, but needs an encoder without absolute x and y.
        robust: Whether to vary beams, height and tilt, reshape pasted objects, and add simulated objects and places.
        pasted: How many objects of each class to try to paste into a scan.
        passes: The default length of training, in passes over the scans.
    """

    grid: PillarGrid
    point_fields: tuple[str, ...]
    features: tuple[str, ...] | str
    channels: int
    backbone: Callable[[NetworkBuilder], str]
    classes: tuple[str, ...] = KITTI_CLASSES
    aliases: Mapping[str, str] = field(default_factory=dict)
    selection: Selection = field(default_factory=Selection)
    paper: bool = True
    tiles: int = 0
    robust: bool = False
    pasted: int = 15
    batch_size: int = 4
    passes: int = 80
    refine: bool = False
    max_pillars: int = 16_000


_STANDARD = Preset(
    grid=openpcdet_kitti()["grid"],
    point_fields=("x", "y", "z", "intensity"),
    features="openpcdet",
    channels=64,
    backbone=standard_backbone,
)

PRESETS = {
    "bundled": Preset(
        grid=PillarGrid(pillar_size=(0.2, 0.2), point_range=(-76.8, -76.8, -3.8, 76.8, 76.8, 1.4), max_points=1024),
        point_fields=("x", "y", "z"),
        features=("z", "x-mean", "y-mean", "z-mean", "x-center", "y-center"),
        channels=32,
        backbone=compact_backbone,
        classes=("Car", "Pedestrian", "Cyclist", "Truck"),
        aliases={"Van": "Car", "Person_sitting": "Pedestrian", "Tram": "Truck"},
        selection=Selection(score_threshold=0.15, nms_threshold=0.05, skip_own_vehicle=True),
        paper=False,
        tiles=5,
        robust=True,
        pasted=13,
        batch_size=5,
        passes=200,
        refine=True,
        max_pillars=2**30,
    ),
    "standard": _STANDARD,
    "article": replace(
        _STANDARD,
        grid=PillarGrid(pillar_size=(0.16, 0.16), point_range=(0, -40.96, -math.inf, 81.92, 40.96, math.inf)),
        features="paper",
        max_pillars=8000,
    ),
}
