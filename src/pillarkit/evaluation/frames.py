"""Scoring results that are in memory."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from pillarkit.core.checks import as_array, check_shape
from pillarkit.core.notes import Note
from pillarkit.evaluation.protocols import Objects
from pillarkit.evaluation.report import Report
from pillarkit.evaluation.scoring import Limits, Mode, score
from pillarkit.io.calibration import Calibration, ImageSize
from pillarkit.io.kitti import to_kitti, to_lidar
from pillarkit.io.label_types import KittiLabels, Labels, LidarLabels, Renamer, columns_of
from pillarkit.ops.iou import as_valid_boxes


class Boxes(Protocol):
    """LiDAR-frame boxes [N, 7] with their scores and names, such as a detector's result or `LidarLabels`."""

    @property
    def boxes(self) -> Any: ...
    @property
    def scores(self) -> Any: ...
    @property
    def names(self) -> Any: ...


def evaluate_frames(
    labels: Iterable[KittiLabels | Boxes],
    detections: Iterable[KittiLabels | Boxes],
    *,
    calibrations: Sequence[Calibration] | None = None,
    image_sizes: Sequence[ImageSize] | None = None,
    classes: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    iou: Limits = None,
    mode: Mode = "auto",
) -> Report:
    """Score detections against labels, given as lists with one entry for each frame.

    Args:
        labels: What `pillarkit.io.kitti.read_labels` returns, or anything with `boxes`, `scores` and `names`.
        detections: A detector's results, or again what `read_labels` returns.
        calibrations: Each frame's; needed to score LiDAR-frame detections against KITTI's labels.
        image_sizes: Each frame's (width, height), if not that of its calibration.
        classes, rename, iou, mode: As for `evaluate`.

    >>> frame = LidarLabels(np.array([[9, 0, 0, 2.5, 1.2, 2, 0]]), np.array(["Forklift"]), np.array([0.8]))
    >>> evaluate_frames([frame], [frame]).ap("Forklift")
    100.0
    """
    truth = [_checked(f"labels[{index}]", frame) for index, frame in enumerate(labels)]
    found = [_checked(f"detections[{index}]", frame) for index, frame in enumerate(detections)]
    for name, entries in ("detections", found), ("calibrations", calibrations), ("image_sizes", image_sizes):
        if entries is not None and len(entries) != len(truth):
            raise ValueError(f"{name} must have an entry for each of the {len(truth)} frames, got {len(entries)}")
    if (kind_of(truth), kind_of(found)) == (KittiLabels, LidarLabels):
        if calibrations is None:
            raise ValueError(
                "labels are KITTI's, in the camera's frame, and detections in the LiDAR's: pass calibrations"
            )
        if image_sizes is not None:
            pairs = zip(calibrations, image_sizes, strict=True)
            calibrations = [dataclasses.replace(camera, image_size=size) for camera, size in pairs]
        truth, found = in_one_frame(truth, found, calibrations)
    elif (kind_of(truth), kind_of(found)) == (LidarLabels, KittiLabels):
        raise ValueError("labels are in the LiDAR's frame, so detections must be too, but they are KITTI results")
    return score_frames(truth, found, classes, rename, iou, mode, ())


def kind_of(frames: Sequence[Labels]) -> type[Labels] | None:
    """Return the type of the first frame that has objects."""
    return next((type(frame) for frame in frames if len(frame)), None)


def in_one_frame(
    labels: Sequence[Labels], detections: Sequence[Labels], cameras: Sequence[Calibration | None]
) -> tuple[list[Labels], list[Labels]]:
    """Bring camera-frame labels and LiDAR-frame detections into one frame.

    It is the camera's, and unseen detections are dropped, unless the labels have no image boxes and lie all round.
    """
    table = _stack("labels", labels).table
    assert isinstance(table, KittiLabels)
    if not table.has_image_boxes and table.surround_camera:
        return [
            to_lidar(each, camera) if camera and isinstance(each, KittiLabels) else each
            for each, camera in zip(labels, cameras, strict=True)
        ], list(detections)
    return list(labels), [
        to_kitti(each.boxes, each.scores, each.names, camera, tilt=each.tilt)
        if camera and isinstance(each, LidarLabels)
        else each
        for each, camera in zip(detections, cameras, strict=True)
    ]


def score_frames(
    labels: Sequence[Labels],
    detections: Sequence[Labels],
    classes: Sequence[str] | None,
    rename: Mapping[str, str] | None,
    iou: Limits,
    mode: Mode,
    notes: Sequence[Note],
) -> Report:
    """Score labels and detections that are in the same coordinate frame."""
    renamer = Renamer(rename)
    pairs = [_levelled(renamer(truth), renamer(found)) for truth, found in zip(labels, detections, strict=True)]
    if unmatched := renamer.unmatched():
        notes = [*notes, Note("rename-unmatched", unmatched)]
    truth, found = _stack("labels", [pair[0] for pair in pairs]), _stack("detections", [pair[1] for pair in pairs])
    return score(truth, found, classes, iou, mode, notes)


def _levelled(labels: Labels, found: Labels) -> tuple[Labels, Labels]:
    """Rotate the boxes of a tilted scan so that they are upright, as IoU takes them. Their yaws stay as they are."""
    if not (isinstance(labels, LidarLabels) and isinstance(found, LidarLabels)):
        return labels, found
    if (tilt := labels.tilt if found.tilt is None else found.tilt) is None:
        return labels, found
    level_labels, level_found = (
        LidarLabels(np.hstack([each.boxes[:, :3] @ tilt, each.boxes[:, 3:]]), each.names, each.scores)
        for each in (labels, found)
    )
    return level_labels, level_found


def _stack(name: str, frames: Sequence[Labels]) -> Objects:
    filled = [frame for frame in frames if len(frame)] or [KittiLabels.empty()]
    kind = type(filled[0])
    if any(type(frame) is not kind for frame in filled):
        raise ValueError(f"{name} must all be in KITTI's layout or all in the LiDAR's frame, got some of each")
    columns = map(np.concatenate, zip(*map(columns_of, filled), strict=True))
    return Objects(kind(*columns), np.array([len(frame) for frame in frames], np.intp))


def _checked(name: str, frame: KittiLabels | Boxes) -> KittiLabels | LidarLabels:
    if isinstance(frame, KittiLabels):
        return frame
    if not all(hasattr(frame, field) for field in ("boxes", "scores", "names")):
        raise TypeError(f"{name} must be KittiLabels or have boxes, scores and names, got {type(frame).__name__}")
    boxes, names = as_valid_boxes(f"{name}.boxes", frame.boxes), np.asarray(frame.names, str)
    scores = as_array(f"{name}.scores", frame.scores, np.float64, (len(boxes),))
    check_shape(f"{name}.names", names.shape, (len(boxes),))
    if not np.isfinite(scores).all():
        raise ValueError(f"{name}.scores must be finite, got {scores[~np.isfinite(scores)][0]}")
    return LidarLabels(boxes, names, scores, getattr(frame, "tilt", None))
