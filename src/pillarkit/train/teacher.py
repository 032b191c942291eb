"""Labels from a trained model, which may know only the view ahead."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from pillarkit import ops
from pillarkit.core.cloud import Cloud
from pillarkit.core.detections import Detections
from pillarkit.core.files import write_atomically
from pillarkit.detect import Detector
from pillarkit.io.kitti import as_field, read_boxes
from pillarkit.io.labels import LidarLabels
from pillarkit.io.sources import naming
from pillarkit.model.file import model_path
from pillarkit.train.dataset import Frame, levelled, list_scans
from pillarkit.train.geometry import turn_boxes, turn_points
from pillarkit.train.options import Options, Reporter
from pillarkit.train.sample import IGNORED, VEHICLE_LENGTH
from pillarkit.train.setup import Setup
from pillarkit.train.sources import Source, SourceMaker

Teacher = Callable[[Cloud], Detections]

_TURNS = 8
_SHOWN, _TRUSTED = math.radians(60), math.radians(45)  # either side of straight ahead; so each box is in two turns
_MIN_POINTS = 1000
_SAME_OBJECT = 0.3  # IoU
_SURE, _POSSIBLE, _MISSED = 0.5, 0.22, 0.42  # scores: a label, no background, and an overlooked object
_MISSED_IF_SMALL = 0.7  # the posts and bushes that a teacher takes for people are the best background to learn from
_TALL = 1.15  # times the usual height


def taught_sources(
    setup: Setup, frames: list[Frame], options: Options, out: Path, reporter: Reporter, make_source: SourceMaker
) -> tuple[list[Source], list[Source]]:
    """Give the sources of the labelled frames, with overlooked objects ignored, and of the unlabelled scans."""
    assert options.teacher is not None
    teacher = Detector(options.teacher, score_threshold="low", sensor=make_source.sensor)
    if unknown := set(options.teacher_classes or ()) - set(teacher.classes):
        raise ValueError(f"teacher classes must be among {', '.join(teacher.classes)}, got {min(unknown)!r}")
    trusted = [as_field(name) for name in options.teacher_classes or teacher.classes]  # as the stored labels spell them
    scans = {} if options.unlabelled is None else list_scans(Path(options.unlabelled))
    if options.unlabelled is not None and not scans:
        raise ValueError(f"{options.unlabelled}: expected unlabelled scans, found none")
    folder = out / f"model-labels-{zlib.crc32(model_path(options.teacher).read_bytes()):08x}"

    def ask(frame: Frame, kind: str, done: int) -> LidarLabels:
        reporter.progress("Labelling", done / (len(frames) + len(scans)))
        return _stored_labels(folder / kind / f"{frame.name}.txt", teacher, frame, mirrors=kind == "unlabelled")

    labelled = []
    for done, frame in enumerate(frames, 1):
        found, known = ask(frame, "labelled", done), frame.labels
        least = np.where(found.boxes[:, 3] > VEHICLE_LENGTH, _MISSED, _MISSED_IF_SMALL)
        extra = found.boxes[np.isin(found.names, trusted) & (found.scores >= least)]
        extra = extra[~ops.iou_bev(extra, known.boxes).any(axis=1)]
        labels = np.concatenate([setup.labels_of(known.names), np.full(len(extra), IGNORED)])
        labelled.append(make_source(frame, np.concatenate([known.boxes, extra]), labels))

    # Where the teacher finds nothing there is none of a class, as surely as it knows that class.
    unlabelled, background = [], np.zeros(len(setup.sizes), np.float32)
    for names, sureness in ((teacher.classes, 0.5), (trusted, 1.0)):
        background[[label for label in setup.labels_of(names) if label >= 0]] = sureness
    for done, (name, scan) in enumerate(scans.items(), len(frames) + 1):
        frame = Frame(name, scan, LidarLabels(np.empty((0, 7)), np.empty(0, str), np.empty(0)))
        (frame,) = levelled([frame], options.sensor)
        boxes, labels = _as_training_labels(ask(frame, "unlabelled", done), trusted, setup)
        unlabelled.append(make_source(replace(frame, weight=3 + float((labels >= 0).sum())), boxes, labels, background))
    return labelled, unlabelled


def _as_training_labels(found: LidarLabels, trusted: list[str], setup: Setup) -> tuple[np.ndarray, np.ndarray]:
    """Give the boxes that are not background, and their labels: a class if the teacher is sure, or `IGNORED`."""
    is_trusted, numbers = np.isin(found.names, trusted), setup.labels_of(found.names)
    labels = np.where(is_trusted & (found.scores >= _SURE), numbers, IGNORED)
    kept = found.scores >= np.where(is_trusted, _POSSIBLE, _MISSED)
    # A teacher that knows only cars is unsure of vans and trucks, which must not become background.
    kept |= is_trusted & (found.boxes[:, 5] > _TALL * setup.sizes[numbers.clip(0), 2])
    return found.boxes[kept], labels[kept]


def _stored_labels(path: Path, teacher: Teacher, frame: Frame, *, mirrors: bool) -> LidarLabels:
    """Label a scan and store the result at `path`, or read what an earlier run stored there."""
    if not path.is_file():
        cloud = frame.read()
        with naming(frame.scan):
            found = label_scan(teacher, cloud, mirrors=mirrors)
        rows = zip(found.boxes.tolist(), found.names.tolist(), found.scores.tolist(), strict=True)
        lines = (f"{' '.join(f'{v:.4f}' for v in box)} {as_field(name)} {score:.4f}\n" for box, name, score in rows)
        write_atomically(path, "".join(lines))
    return read_boxes(path)


def label_scan(teacher: Teacher, cloud: Cloud, *, mirrors: bool) -> LidarLabels:
    """Show the teacher each side of a scan as if it lay ahead, and average what the views agree on.

    A view that misses an object counts as a score of 0 for it. A scan in map coordinates turns about its `origin`.
    """
    boxes, scores, names = [np.empty((0, 7))], [np.empty(0)], [np.empty(0, str)]
    for mirror in (False, True) if mirrors else (False,):
        for angle in np.arange(_TURNS) * (2 * math.pi / _TURNS):
            view = turn_points(cloud.points, angle, mirror)
            view = view[np.abs(np.arctan2(view[:, 1], view[:, 0])) < _SHOWN]
            if len(view) >= _MIN_POINTS:
                found = teacher(Cloud(view, cloud.fields, cloud.intensity_max))
                ahead = np.abs(np.arctan2(found.boxes[:, 1], found.boxes[:, 0])) < _TRUSTED
                boxes.append(turn_boxes(found.boxes[ahead], angle if mirror else -angle, mirror))
                scores.append(found.scores[ahead])
                names.append(found.names[ahead])
    placed = np.concatenate(boxes) + np.pad(cloud.origin, (0, 4))
    return _fuse(placed, np.concatenate(scores), np.concatenate(names), views=4 if mirrors else 2)


def _fuse(boxes: np.ndarray, scores: np.ndarray, names: np.ndarray, views: int) -> LidarLabels:
    best = ops.nms(boxes, scores, 0.05)
    weights = ((ops.iou_bev(boxes[best], boxes) > _SAME_OBJECT) & (names[best, None] == names)) * scores
    totals = weights.sum(axis=1)
    fused = weights @ boxes / totals[:, None]
    # Views often disagree on front and back, which must not spoil the axis.
    axis = np.angle(weights @ np.exp(2j * boxes[:, 6])) / 2
    backwards = (weights * np.cos(boxes[:, 6] - axis[:, None])).sum(axis=1) < 0
    fused[:, 6] = axis + math.pi * backwards
    return LidarLabels(fused, names[best], np.minimum(totals / views, 1))
