"""The options of a training run, and its progress callback."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pillarkit.core.checks import check_choice, check_fraction, check_int
from pillarkit.core.files import StrPath
from pillarkit.core.sensor import Sensor
from pillarkit.evaluation import Report
from pillarkit.train.presets import PRESETS


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `pillarkit train`. None means the preset's value or the data's.

    Attributes:
        preset, start_from: The network to train from nothing, or the model to fine-tune. Give one at most.
        classes, rename: The classes to train, and new names for the labels' classes.
        point_range: The range of the model, as for `Detector`.
        sensor, intensity_max: The sensor of the dataset's scans, and the top of its intensity scale.
        val: A folder of scans and labels to validate on, in place of some of the dataset's.
        drives: A table of each scan's drive. Scans of long drives are shown less often.
        teacher, teacher_classes, unlabelled: A model, the classes that it is trusted with, and scans for it to label.
        steps, minutes: The length of the first stage's training. It ends at whichever comes first.
        refine, refine_steps, refine_minutes: Whether to train a second stage, and for how long.
        batch_size, rate: Scans or rows of crops in a step, and a factor on the learning rate.
        simulate, simulated_share: Whether to add simulated objects and scans, and the share of those scans.
        crop_size: The side of a crop in metres.
        seed, device, precision, workers: The seed, torch's device, the number type, and processes that make batches.
    """

    preset: str | None = None
    start_from: StrPath | None = None
    classes: Sequence[str] | None = None
    rename: Mapping[str, str] | None = None
    point_range: Sequence[float] | None = None
    sensor: Sensor | None = None
    intensity_max: float | None = None
    val: StrPath | None = None
    drives: StrPath | None = None
    teacher: StrPath | None = None
    teacher_classes: Sequence[str] | None = None
    unlabelled: StrPath | None = None
    steps: int | None = None
    minutes: float | None = None
    refine: bool | None = None
    refine_steps: int | None = None
    refine_minutes: float | None = None
    batch_size: int | None = None
    rate: float | None = None
    simulate: bool = True
    simulated_share: float = 0.3
    crop_size: float | None = None
    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.preset is not None:
            check_choice("preset", self.preset, PRESETS)
            if self.start_from is not None:
                raise ValueError("give a preset or a model to start from, not both: the model fixes the network")
        check_choice("precision", self.precision, ("auto", "float32", "bfloat16"))
        check_fraction("simulated_share", self.simulated_share)
        for name, least in (("steps", 0), ("refine_steps", 1), ("batch_size", 1), ("seed", 0), ("workers", 0)):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), least)
        for name in ("minutes", "refine_minutes", "rate", "intensity_max", "crop_size"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, got {value}")
        for name in ("classes", "teacher_classes"):
            if (value := getattr(self, name)) is not None and (isinstance(value, str) or not value):
                raise ValueError(f"{name} must be a list of names, got {value!r}")
        if self.teacher is None and (self.unlabelled is not None or self.teacher_classes is not None):
            raise ValueError("unlabelled scans and teacher classes need a teacher, a model file to label them with")
        if not isinstance(self.sensor, Sensor | None):
            raise TypeError(f"sensor must be a Sensor, got {self.sensor!r}")
        if self.steps == 0 and self.start_from is None:
            raise ValueError("steps must be at least 1, unless there is a model to start from")

    @property
    def level_sensor(self) -> Sensor:
        """The sensor of the dataset's frames, which are level and in metres."""
        given = self.sensor or Sensor()
        level = replace(given, axes="flu", rpy_degrees=given.rpy_degrees and (0, 0, 0), units="m")
        return replace(level, intensity_max=self.intensity_max or given.intensity_max)


class Reporter:
    """The progress callback of a run. Under torchrun it is called on rank 0 only. This base class does nothing."""

    def note(self, text: str) -> None:
        """Report a summary or a warning."""

    def progress(
        self, task: str, done: float, step: int | None = None, losses: Mapping[str, float] | None = None
    ) -> None:
        """Report that the share `done` of a task, from 0 to 1, is finished."""

    def validation(self, task: str, step: int, report: Report) -> None:
        """Report the AP of the model as it is after `step`."""
