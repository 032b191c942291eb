"""The training pool: labelled scans, model-labelled scans, the simulator, and the ground-truth database."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pillarkit.core.notes import InputError, Note
from pillarkit.train import augment
from pillarkit.train.database import GroundTruthDatabase, ObjectSample, cut_out_objects
from pillarkit.train.dataset import Frame
from pillarkit.train.options import Options, Reporter
from pillarkit.train.sample import Sample, count_points
from pillarkit.train.setup import Setup
from pillarkit.train.simulated import SIMULATED_CLASSES, cast_into, simulated_sample
from pillarkit.train.sources import SourceMaker
from pillarkit.train.teacher import taught_sources

MAX_CACHED_POINTS = 60_000_000  # about 1.5 GB; scans beyond it are read again each time they are drawn
MAX_OBJECT_SAMPLES = 20_000  # of each class
# A few objects that are pasted often would be learned by heart, so a class with fewer than this is pasted less.
_PLENTY, _PLENTY_BESIDE_SIMULATED = 100, 800
_MODEL_LABELLED_SHARE = 0.25  # of the real scans that are drawn
_SIMULATED_ROWS = 3  # of crops from one simulated scan, which takes longer to make than a real one
_MIN_USABLE_LABELS = 0.1


class Drawn(NamedTuple):
    """An augmented scan, its `Source.background`, and how many rows of crops to cut from it."""

    sample: Sample
    background: np.ndarray
    rows: int = 1


class TrainingPool:
    """Reads every scan once, so that a bad file stops the run before it starts. Workers get a pickle of it."""

    def __init__(self, setup: Setup, frames: list[Frame], options: Options, out: Path, reporter: Reporter) -> None:
        self._description, self._preset, self._ground_z = setup.model.description, setup.preset, setup.ground_z
        make_source = SourceMaker(self._description, options.level_sensor)
        if options.teacher is None:
            groups = [(1.0, [make_source(f, f.labels.boxes, setup.labels_of(f.labels.names)) for f in frames])]
        else:
            labelled, unlabelled = taught_sources(setup, frames, options, out, reporter, make_source)
            groups = [(1 - _MODEL_LABELLED_SHARE, labelled), (_MODEL_LABELLED_SHARE, unlabelled)]
        self.sources = [source for _, sources in groups for source in sources]
        chances = np.concatenate([share * _shares([source.weight for source in sources]) for share, sources in groups])
        self._cumulative = np.cumsum(_shares(chances))

        # Simulated scenery would contradict a class that the simulator does not know, such as poles.
        self._simulated = {name: label for name in SIMULATED_CLASSES if (label := setup.labels_of([name])[0]) >= 0}
        if not (self._preset.robust and options.simulate) or len({*self._simulated.values()}) < len(setup.sizes):
            self._simulated = {}
        if not (frames or self._simulated):
            raise ValueError(
                "training on the simulator alone needs the bundled preset's network, simulation switched on, and "
                f"classes among {', '.join(SIMULATED_CLASSES)}"
            )
        share = (options.simulated_share if self._simulated else 0.0) if frames else 1.0
        self._simulated_chance = share / (share + (1 - share) * _SIMULATED_ROWS)

        objects = self._read_all(chances, reporter, np.random.default_rng(options.seed))
        plenty = _PLENTY_BESIDE_SIMULATED if self._simulated else _PLENTY
        offered = [(group, self._preset.pasted * min(len(group) / plenty, 1)) for group in objects]
        self._database = GroundTruthDatabase(offered, reshape=self._preset.robust)

    def draw(self, rng: np.random.Generator) -> Drawn:
        """Draw a scan. A real one gets pasted and simulated objects, and may lose beams."""
        if rng.random() < self._simulated_chance:
            sample = simulated_sample(self._simulated, len(self._description.encoder.point_fields), self._ground_z, rng)
            return Drawn(sample, np.ones(len(self._description.classes), np.float32), _SIMULATED_ROWS)
        source = self.sources[min(int(self._cumulative.searchsorted(rng.random())), len(self.sources) - 1)]
        whole = source.prepared()
        scan = augment.choose_sector(whole, rng) if self._preset.crop_cells else whole
        # What is added hides the real scan, so some scans get little or nothing.
        simulated, pasted = rng.uniform(-0.2, 1, 2).clip(0) if self._preset.robust else (0, 1)
        if self._simulated:
            scan = cast_into(scan, self._simulated, simulated, rng)
        sample = self._database.paste(scan, pasted, rng)
        if self._preset.robust:
            sample = augment.thin_scan(sample, rng, drop_beams=whole.has_many_beams)
        return Drawn(sample, source.background)

    def _read_all(self, chances: np.ndarray, reporter: Reporter, rng: np.random.Generator) -> list[list[ObjectSample]]:
        """Keep what fits in memory, and return each class's objects. The order is random, since both have a limit."""
        objects: list[list[ObjectSample]] = [[] for _ in self._description.classes]
        low, high = np.reshape(self._description.grid.point_range, (2, 3))
        points = labels = in_range = with_points = 0
        for done, number in enumerate(rng.permutation(len(self.sources)), 1):
            source = self.sources[number]
            scan = source.load()
            points += len(scan.sample.points)
            source.cached = scan if points <= MAX_CACHED_POINTS else None
            for item in cut_out_objects(scan.sample, chances[number]):
                if len(objects[item.label]) < MAX_OBJECT_SAMPLES:
                    objects[item.label].append(item)
            boxes = scan.sample.boxes[scan.sample.labels >= 0]
            labels += len(boxes)
            in_range += int(((boxes[:, :3] >= low) & (boxes[:, :3] <= high)).all(axis=1).sum())
            with_points += int(np.count_nonzero(count_points(scan.sample.points, boxes)))
            reporter.progress("Reading scans", done / len(self.sources))
        _check_usable(labels, in_range, with_points, self._description.grid.point_range)
        return objects


def _check_usable(labels: int, in_range: int, with_points: int, point_range: tuple[float, ...]) -> None:
    if with_points < _MIN_USABLE_LABELS * labels:
        raise ValueError(
            f"expected the labels to lie on their scans' points, but only {with_points:,} of {labels:,} hold any; "
            "check that labels and scans have the same frame, units and names"
        )
    if in_range < _MIN_USABLE_LABELS * labels:
        finding = f"expected labels in the model's range {point_range}, but only {in_range:,} of {labels:,} are"
        raise InputError(Note("labels-out-of-range", finding, "check the sensor's units and axes, or give point_range"))


def _shares(weights: list[float] | np.ndarray) -> np.ndarray:
    return np.divide(weights, np.sum(weights))
