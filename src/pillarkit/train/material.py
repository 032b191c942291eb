"""Everything that examples are drawn from: labelled scans, model-labelled scans, simulated places, and cutouts."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from pillarkit import ops
from pillarkit.detect import Detector, Sensor
from pillarkit.detect.sensor import fit_scan
from pillarkit.io.labels import LidarLabels
from pillarkit.simulate.things import ROAD_USERS
from pillarkit.train.build import GROUND_Z, Plan
from pillarkit.train.dataset import Frame, list_scans
from pillarkit.train.options import Options, Reporter
from pillarkit.train.paste import Bank, Cutout, cut_out_objects
from pillarkit.train.sample import IGNORED, Survey
from pillarkit.train.simulated import simulated_cutouts, simulated_survey
from pillarkit.train.teacher import stored_labels

MAX_CACHED_POINTS = 60_000_000  # about 1.5 GB; scans beyond it are read again each time they are drawn
MAX_CUTOUTS = 20_000  # of each class
_SURE, _POSSIBLE, _MISSED = 0.5, 0.22, 0.42  # a teacher's scores: a label, no background, and an overlooked object
_TALL = 1.15  # times the usual height
_PLENTY, _PLENTY_BESIDE_SIMULATED = 100, 800  # cutouts of a class
_MODEL_LABELLED_SHARE, _SIMULATED_SHARE = 0.33, 0.1
_SIMULATED_PLACES, _SIMULATED_CUTOUTS = 80, 900


@dataclass(eq=False)
class Source:
    """A scan to draw. `background` says, for each class, how surely what is not labelled is none of it."""

    load: Callable[[], Survey]
    weight: float
    background: np.ndarray
    simulated: bool = False
    cached: Survey | None = None

    def survey(self) -> Survey:
        return self.cached or self.load()


class Material:
    """Reads every scan once, so that a bad file stops the run before it starts."""

    def __init__(
        self, plan: Plan, frames: list[Frame], options: Options, out: Path, reporter: Reporter, steps: int
    ) -> None:
        self._plan, self._options, self._reporter = plan, options, reporter
        description, preset = plan.model.description, plan.preset
        self.ground_z = GROUND_Z if description.sensor.ground_z is None else description.sensor.ground_z
        sure = np.ones(len(description.classes), np.float32)
        if options.teacher is None:
            loads = [partial(_survey, plan, options, frame, plan.labels_of(frame.labels.names)) for frame in frames]
            pools = [(1.0, [Source(load, frame.weight, sure) for load, frame in zip(loads, frames, strict=True)])]
        else:
            pools = list(self._taught(frames, Path(options.teacher), out, sure))
        rng = np.random.default_rng(options.seed)
        # A brief run would spend longer on simulating than on learning.
        groups, places = self._simulated(min(steps / 3000, 1), rng)
        pools.append((_SIMULATED_SHARE, [Source(load, 1.0, sure, simulated=True) for load in places]))

        self.sources = [source for _, sources in pools for source in sources]
        chances = np.concatenate(
            [share * _shares([source.weight for source in sources]) for share, sources in pools if sources]
        )
        self._cumulative = np.cumsum(_shares(chances))
        real = self._read_all(chances, rng)
        # A few objects pasted often would be learned by heart. Simulated ones, if there are any, can take their place.
        plenty = _PLENTY_BESIDE_SIMULATED if groups else _PLENTY
        groups += [(cutouts, preset.pasted * min(len(cutouts) / plenty, 1)) for cutouts in real]
        self.bank = Bank(groups, reshape=preset.robust)
        self._reporter = Reporter()  # spawned workers get a pickle of this, and a terminal cannot be pickled

    def draw(self, rng: np.random.Generator) -> Source:
        return self.sources[min(int(self._cumulative.searchsorted(rng.random())), len(self.sources) - 1)]

    def _simulated(
        self, effort: float, rng: np.random.Generator
    ) -> tuple[list[tuple[list[Cutout], float]], list[Callable[[], Survey]]]:
        """Groups of cutouts, and places. There are none for a class such as poles, which scenery would contradict."""
        description, first = self._plan.model.description, self._options.seed + 10**6
        labels = {name: label for name in ROAD_USERS if (label := self._plan.labels_of([name])[0]) >= 0}
        if not (self._plan.preset.robust and self._options.simulate) or len({*labels.values()}) < len(self._plan.sizes):
            return [], []
        self._reporter.progress("Simulating", 0)
        fields, seeds = len(description.encoder.point_fields), range(round(effort * _SIMULATED_PLACES) + 2)
        groups = simulated_cutouts(labels, fields, round(effort * _SIMULATED_CUTOUTS) + 10, rng)
        return groups, [partial(simulated_survey, first + seed, labels, fields, self.ground_z) for seed in seeds]

    def _read_all(self, chances: np.ndarray, rng: np.random.Generator) -> list[list[Cutout]]:
        cutouts: list[list[Cutout]] = [[] for _ in self._plan.sizes]
        points = 0
        for done, number in enumerate(rng.permutation(len(self.sources)), 1):
            source = self.sources[number]
            survey = source.load()
            points += len(survey.sample.points)
            source.cached = survey if points <= MAX_CACHED_POINTS or source.simulated else None
            for cutout in () if source.simulated else cut_out_objects(survey.sample, chances[number]):
                if len(cutouts[cutout.label]) < MAX_CUTOUTS:
                    cutouts[cutout.label].append(cutout)
            self._reporter.progress("Reading scans", done / len(self.sources))
        return cutouts

    def _taught(
        self, frames: list[Frame], path: Path, out: Path, sure: np.ndarray
    ) -> Iterator[tuple[float, list[Source]]]:
        """The labelled frames, less what their labels overlooked, and then the unlabelled scans."""
        plan, options = self._plan, self._options
        teacher = Detector(path, sensor=Sensor(intensity_max=options.intensity_max))
        if unknown := set(options.teacher_classes or ()) - set(teacher.classes):
            raise ValueError(f"teacher classes must be among {', '.join(teacher.classes)}, got {min(unknown)!r}")
        trusted = list(options.teacher_classes or teacher.classes)
        scans = {} if options.unlabelled is None else list_scans(Path(options.unlabelled))
        if options.unlabelled is not None and not scans:
            raise ValueError(f"{options.unlabelled}: expected unlabelled scans, found none")
        folder = out / f"model-labels-{zlib.crc32(path.read_bytes()):08x}"

        def ask(frame: Frame, kind: str, done: int) -> LidarLabels:
            self._reporter.progress("Labelling", done / (len(frames) + len(scans)))
            file = folder / kind / f"{frame.name}.txt"
            return stored_labels(file, teacher, lambda: frame.read().points, mirrors=kind == "unlabelled")

        sources = []
        for done, frame in enumerate(frames, 1):
            found, known = ask(frame, "labelled", done), frame.labels
            extra = found.boxes[np.isin(found.names, trusted) & (found.scores >= _MISSED)]
            extra = extra[~ops.iou_bev(extra, known.boxes).any(axis=1)]
            labels = np.concatenate([plan.labels_of(known.names), np.full(len(extra), IGNORED)])
            load = partial(_survey, plan, options, frame, labels, np.concatenate([known.boxes, extra]))
            sources.append(Source(load, frame.weight, sure))
        yield 1 - _MODEL_LABELLED_SHARE - _SIMULATED_SHARE, sources

        sources, background = [], np.zeros_like(sure)
        for names, sureness in ((teacher.classes, 0.5), (trusted, 1.0)):
            background[[label for label in plan.labels_of(names) if label >= 0]] = sureness
        for done, (name, scan) in enumerate(scans.items(), len(frames) + 1):
            frame = Frame(name, scan, frames[0].labels)
            found = ask(frame, "unlabelled", done)
            is_trusted = np.isin(found.names, trusted)
            labels = np.where(is_trusted & (found.scores >= _SURE), plan.labels_of(found.names), IGNORED)
            kept = found.scores >= np.where(is_trusted, _POSSIBLE, _MISSED)
            # A teacher that knows only cars is unsure of vans and trucks, which must not become background.
            usual = plan.sizes[plan.labels_of(found.names).clip(0), 2]
            kept |= is_trusted & (found.boxes[:, 5] > _TALL * usual)
            load = partial(_survey, plan, options, frame, labels[kept], found.boxes[kept])
            sources.append(Source(load, 3 + float((labels >= 0).sum()), background))
        yield _MODEL_LABELLED_SHARE, sources


def _survey(plan: Plan, options: Options, frame: Frame, labels: np.ndarray, boxes: np.ndarray | None = None) -> Survey:
    """The scan as the detector would hand it to the network."""
    description, cloud = plan.model.description, frame.read()
    try:
        scan = fit_scan(cloud, description, Sensor(intensity_max=options.intensity_max))
    except ValueError as error:
        raise ValueError(f"{frame.scan}: {error}") from None
    boxes = (frame.labels.boxes if boxes is None else boxes) - np.pad(scan.origin, (0, 4))
    return Survey(scan.points[:, : len(description.encoder.point_fields)], boxes, labels, 0.0)


def _shares(weights: list[float] | np.ndarray) -> np.ndarray:
    return np.divide(weights, np.sum(weights))
