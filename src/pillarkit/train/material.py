"""Everything that examples are drawn from: labelled scans, model-labelled scans, simulated places, and cutouts."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from pillarkit.simulate.things import ROAD_USERS
from pillarkit.train.dataset import Frame
from pillarkit.train.options import Options, Reporter
from pillarkit.train.paste import Bank, Cutout, cut_out_objects
from pillarkit.train.plan import GROUND_Z, Plan
from pillarkit.train.sample import Survey
from pillarkit.train.simulated import simulated_cutouts, simulated_survey
from pillarkit.train.sources import Source, SourceMaker
from pillarkit.train.teacher import taught_sources

MAX_CACHED_POINTS = 60_000_000  # about 1.5 GB; scans beyond it are read again each time they are drawn
MAX_CUTOUTS = 20_000  # of each class
_PLENTY, _PLENTY_BESIDE_SIMULATED = 100, 800  # cutouts of a class
_MODEL_LABELLED_SHARE, _SIMULATED_SHARE = 0.33, 0.1
_SIMULATED_PLACES, _SIMULATED_CUTOUTS = 80, 900


class Material:
    """Reads every scan once, so that a bad file stops the run before it starts. Workers get a pickle of it."""

    def __init__(
        self, plan: Plan, frames: list[Frame], options: Options, out: Path, reporter: Reporter, steps: int
    ) -> None:
        description, preset = plan.model.description, plan.preset
        self.ground_z = GROUND_Z if description.sensor.ground_z is None else description.sensor.ground_z
        make_source = SourceMaker(description, options.level_sensor)
        # Each pool of sources comes with its share of the draws.
        if options.teacher is None:
            pools = [
                (1.0, [make_source(frame, frame.labels.boxes, plan.labels_of(frame.labels.names)) for frame in frames])
            ]
        else:
            labelled, unlabelled = taught_sources(plan, frames, options, out, reporter, make_source)
            pools = [(1 - _MODEL_LABELLED_SHARE - _SIMULATED_SHARE, labelled), (_MODEL_LABELLED_SHARE, unlabelled)]
        rng = np.random.default_rng(options.seed)
        # A brief run would spend longer on simulating than on learning.
        groups, places = self._simulated(plan, options, reporter, min(steps / 3000, 1), rng)
        sure = np.ones(len(description.classes), np.float32)
        pools.append((_SIMULATED_SHARE, [Source(load, 1.0, sure, simulated=True) for load in places]))

        self.sources = [source for _, sources in pools for source in sources]
        chances = np.concatenate(
            [share * _shares([source.weight for source in sources]) for share, sources in pools if sources]
        )
        self._cumulative = np.cumsum(_shares(chances))
        real = self._read_all(len(description.classes), chances, reporter, rng)
        # A few objects pasted often would be learned by heart. Simulated ones, if there are any, can take their place.
        plenty = _PLENTY_BESIDE_SIMULATED if groups else _PLENTY
        groups += [(cutouts, preset.pasted * min(len(cutouts) / plenty, 1)) for cutouts in real]
        self.bank = Bank(groups, reshape=preset.robust)

    def draw(self, rng: np.random.Generator) -> Source:
        return self.sources[min(int(self._cumulative.searchsorted(rng.random())), len(self.sources) - 1)]

    def _simulated(
        self, plan: Plan, options: Options, reporter: Reporter, effort: float, rng: np.random.Generator
    ) -> tuple[list[tuple[list[Cutout], float]], list[Callable[[], Survey]]]:
        """Groups of cutouts, and places. There are none for a class such as poles, which scenery would contradict."""
        description, first = plan.model.description, options.seed + 10**6
        labels = {name: label for name in ROAD_USERS if (label := plan.labels_of([name])[0]) >= 0}
        if not (plan.preset.robust and options.simulate) or len({*labels.values()}) < len(plan.sizes):
            return [], []
        reporter.progress("Simulating", 0)
        fields, seeds = len(description.encoder.point_fields), range(round(effort * _SIMULATED_PLACES) + 2)
        groups = simulated_cutouts(labels, fields, round(effort * _SIMULATED_CUTOUTS) + 10, rng)
        return groups, [partial(simulated_survey, first + seed, labels, fields, self.ground_z) for seed in seeds]

    def _read_all(
        self, classes: int, chances: np.ndarray, reporter: Reporter, rng: np.random.Generator
    ) -> list[list[Cutout]]:
        """Keep what fits in memory, and return each class's cutouts. The order is random, since both have a limit."""
        cutouts: list[list[Cutout]] = [[] for _ in range(classes)]
        points = 0
        for done, number in enumerate(rng.permutation(len(self.sources)), 1):
            source = self.sources[number]
            survey = source.load()
            points += len(survey.sample.points)
            source.cached = survey if points <= MAX_CACHED_POINTS or source.simulated else None
            for cutout in () if source.simulated else cut_out_objects(survey.sample, chances[number]):
                if len(cutouts[cutout.label]) < MAX_CUTOUTS:
                    cutouts[cutout.label].append(cutout)
            reporter.progress("Reading scans", done / len(self.sources))
        return cutouts


def _shares(weights: list[float] | np.ndarray) -> np.ndarray:
    return np.divide(weights, np.sum(weights))
