"""A whole run: from a dataset's folder, or from the simulator alone, to a model file."""

import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from pillarkit.core.files import StrPath, write_atomically
from pillarkit.core.notes import InputError, Note
from pillarkit.evaluation import Report
from pillarkit.io.label_lines import format_lidar_lines
from pillarkit.io.labels import LidarLabels
from pillarkit.model import Model
from pillarkit.simulate import varied_scan
from pillarkit.train.batches import Batches
from pillarkit.train.dataset import Frame, all_labels, levelled, open_dataset, read_frames, weigh_by_drive
from pillarkit.train.first_stage import FirstStage
from pillarkit.train.loop import Stage, Trainable, fit
from pillarkit.train.machine import open_machine
from pillarkit.train.options import Options, Reporter
from pillarkit.train.pool import TrainingPool
from pillarkit.train.resuming import checkpoint_path, set_up_run
from pillarkit.train.second_stage import RegionBatches, SecondStage, new_refinement
from pillarkit.train.setup import Setup
from pillarkit.train.validation import Validator, losses_of_ap

MODEL_NAME = "model.onnx"
_MIN_STEPS, _SIMULATED_STEPS = 2000, 200_000  # the default lengths: at least, and without a dataset
_STEPS_A_MINUTE = 500  # a guess, for runs that are timed
_FINE_TUNING_RATE, _NEW_HEAD_RATE = 0.12, 0.5
_REFINE_SHARE = 0.3
_SAMPLE_SCANS = 20  # simulated ones to validate on, or training scans that stand in for a missing validation set


class Length(NamedTuple):
    """The length of a stage. It ends at whichever comes first."""

    steps: int | None
    minutes: float | None

    @property
    def likely_steps(self) -> int:
        return self.steps or math.ceil((self.minutes or 0) * _STEPS_A_MINUTE)


def train(
    dataset: StrPath | None, out: StrPath, options: Options | None = None, reporter: Reporter | None = None
) -> Model:
    """Train a detector and write it to ``out/model.onnx``. Called again with the same arguments, it resumes.

    Args:
        dataset: A folder of scans and labels, or None to train on the simulator alone.
        out: The folder for the model and the checkpoints.
        reporter: Receives the progress. By default nothing is reported.

    Raises:
        ValueError: A file is malformed (the message gives its line), or `out` holds another run.

    Example:
        >>> model = train("kitti", "run", Options(preset="standard", minutes=60))  # doctest: +SKIP
    """
    options, out = options or Options(), Path(out)
    warnings: list[str] = []
    frames, held = _open_frames(dataset, options, out, warnings.append)
    labels = all_labels(frames or held)
    setup, settings = set_up_run(labels, frames, options, out, warnings.append)
    size, refine = options.batch_size or setup.preset.batch_size, _wants_second_stage(setup, options)
    out.mkdir(parents=True, exist_ok=True)

    with open_machine(options) as machine:
        reporter = reporter if reporter and machine.rank == 0 else Reporter()
        for note in (_summary(setup, labels, len(frames), len(held)), *warnings):
            reporter.note(note)
        steps = setup.preset.passes * len(frames) // (size * machine.processes) if frames else _SIMULATED_STEPS
        lengths, pool = _lengths(options, max(steps, _MIN_STEPS)), TrainingPool(setup, frames, options, out, reporter)
        checked = held or frames[:: math.ceil(len(frames) / _SAMPLE_SCANS)]
        publisher = _Publisher(Validator(setup, checked, options.level_sensor), out / MODEL_NAME, reporter, bool(held))
        if machine.rank == 0 and setup.is_known.any() and not setup.is_stand_in:
            publisher.score_start()

        def run(name: str, module: Trainable, batches: Dataset, length: Length, fresh: bool) -> Model:
            # A short run from nothing gets much further with larger steps.
            usual = min(max((8000 / length.likely_steps) ** 0.3, 1), 2.5)
            if not fresh:
                usual = _FINE_TUNING_RATE if setup.is_known.any() else _NEW_HEAD_RATE
            path = checkpoint_path(out, name)
            stage = Stage(f"{name.title()} stage", module, batches, *length, options.rate or usual, path, settings)
            return fit(stage, machine, reporter, publisher.publish)

        model, seed = setup.model if refine else setup.model.replace(refinement=None), (options.seed, machine.rank)
        if options.steps != 0:
            batches = Batches(setup, pool, size, seed)
            first = FirstStage(model, batches.canvas, batches.objective, fresh=setup.fresh)
            model = run("first", first, batches, lengths[0], setup.fresh)
        if refine:
            is_new = model.description.refinement is None
            if is_new:
                model = model.replace(refinement=new_refinement(len(setup.sizes), options.seed))
            model = run("second", SecondStage(model), RegionBatches(setup, model, pool, size, seed), lengths[1], is_new)
        return publisher.finish() or model


class _Publisher:
    """Validates models and writes them, each with the score thresholds that suit it."""

    def __init__(self, validator: Validator, path: Path, reporter: Reporter, is_held_out: bool) -> None:
        self._validator, self._path, self._reporter, self._is_held_out = validator, path, reporter, is_held_out
        self._has_labels = any(len(frame.labels) for frame in validator.frames)
        self._model: Model | None = None
        self._knows_start = False
        self._reports: list[Report] = []

    def score_start(self) -> None:
        self._knows_start = True
        self._validate("Starting model", 0, self._validator.setup.model)

    def publish(self, task: str, step: int, model: Model) -> None:
        model.save(self._path)  # before anything else can go wrong
        self._model = self._validate(task, step, model)
        self._model.save(self._path)

    def finish(self) -> Model | None:
        """Say if training made the model worse, and give the last one written. Only rank 0 has written any."""
        if self._knows_start and self._reports:
            for name, (old, new) in losses_of_ap(self._reports[0], self._reports[-1]).items():
                finding = f"Training made the model worse on {name}: its 3D AP fell from {old:.1f} to {new:.1f}."
                remedy = "Check the labels, add scans, or train with a lower rate."
                self._reporter.note(Note("worse-than-start", finding, remedy, name=name, before=old, after=new))
        return self._model

    def _validate(self, task: str, step: int, model: Model) -> Model:
        if not self._has_labels:
            return model
        found = self._validator.detect(model)
        self._reports.append(self._validator.score(found))
        self._reporter.validation(task if self._is_held_out else f"{task}, on training scans", step, self._reports[-1])
        return self._validator.with_thresholds(model, found)


def _open_frames(
    dataset: StrPath | None, options: Options, out: Path, warn: Callable[[str], None]
) -> tuple[list[Frame], list[Frame]]:
    """Give the frames to train on and those to validate on."""
    val = None if options.val is None else Path(options.val)
    if dataset is None:
        given = [name for name in ("val", "rename", "drives", "teacher") if getattr(options, name) is not None]
        if given:
            raise InputError(Note("needs-dataset", f"{given[0]} needs a dataset, but only the simulator is used"))
        return [], read_frames(_write_simulated_scans(out / "simulated-val"))
    splits = open_dataset(Path(dataset), val, rename=options.rename, warn=warn)
    frames, held = (levelled(each, options.sensor) for each in splits)
    return frames if options.drives is None else weigh_by_drive(frames, Path(options.drives)), held


def _write_simulated_scans(folder: Path) -> Path:
    """Write a small dataset. Training never draws seeds as small as these."""
    for seed in range(_SAMPLE_SCANS):
        scene, points = varied_scan(seed), io.BytesIO()
        np.save(points, scene.points)
        write_atomically(folder / "points" / f"{seed:02}.npy", points.getvalue())
        write_atomically(folder / "labels" / f"{seed:02}.txt", format_lidar_lines(scene.boxes, scene.names.tolist()))
    return folder


def _wants_second_stage(setup: Setup, options: Options) -> bool:
    refine = options.refine
    if refine is None:
        implied = setup.model.description.refinement or options.refine_steps or options.refine_minutes
        refine = bool(implied) or (not setup.is_known.all() and setup.preset.refine)
    if options.steps == 0 and not refine:
        raise ValueError("with 0 steps only the second stage is trained, so ask for it with refine")
    return refine


def _lengths(options: Options, default_steps: int) -> tuple[Length, Length]:
    """Give each stage's length. Unless told otherwise, the second takes a share of what the first is given."""
    steps, minutes = options.steps, options.minutes
    if steps is None and minutes is None:
        steps = default_steps
    first = Length(steps, minutes)
    if options.refine_steps or options.refine_minutes:
        return first, Length(options.refine_steps, options.refine_minutes)
    if steps == 0:
        return Length(0, None), Length(None, minutes) if minutes else Length(default_steps, None)
    return first, Length(steps and math.ceil(steps * _REFINE_SHARE), minutes and minutes * _REFINE_SHARE)


def _summary(setup: Setup, labels: LidarLabels, training: int, held: int) -> str:
    description, numbers = setup.model.description, setup.labels_of(labels.names)
    counts = ", ".join(f"{(numbers == number).sum():,} {name}" for number, name in enumerate(description.classes))
    data = f"{training:,} scans with {counts}" if training else "simulated scans"
    sentences = [f"Training on {data}; validating on {held:,}."]
    if rest := ", ".join(np.unique(labels.names[numbers < 0]).tolist()):
        sentences.append(f"Not taught: {rest}.")
    if description.licence:
        sentences.append(f"The new weights keep the starting model's licence: {description.licence}")
    return " ".join(sentences)
