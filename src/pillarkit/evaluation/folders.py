"""Scoring a folder of results against a folder of labels."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from pillarkit._files import StrPath
from pillarkit.evaluation.choose import Limits, Mode, score
from pillarkit.evaluation.frames import stack
from pillarkit.evaluation.protocols import Objects
from pillarkit.evaluation.report import Report
from pillarkit.io._text import read_text
from pillarkit.io.kitti import Calibration, read_image_size, to_kitti
from pillarkit.io.labels import KittiLabels, LidarLabels, read_label_files


def evaluate(
    label_dir: StrPath,
    detection_dir: StrPath,
    *,
    ids: StrPath | Iterable[str | int] | None = None,
    classes: Sequence[str] | None = None,
    iou: Limits = None,
    mode: Mode = "auto",
) -> Report:
    """Score the result files in `detection_dir` against the label files of the same names in `label_dir`.

    An empty or missing result file means that nothing was found in that frame. LiDAR-frame results for KITTI's labels
    are converted with the ``calib`` folder beside `label_dir`. Read the report's `notes`: they explain low figures.

    Args:
        ids: The frames to score, or a file with one a line. By default, every labelled frame.
        classes: By default Car, Pedestrian and Cyclist for KITTI's own classes, otherwise all that are labelled.
        iou: The strict limit, for all classes or by name. By default 0.7 for vehicles and 0.5 for the rest.
        mode: "kitti" is the official protocol. "lidar" needs no camera and counts every label. "auto" takes the
            first if the files have image boxes.

    Raises:
        ValueError: A file is malformed (the message gives its line), or the folders do not belong together.
    """
    label_files = _list_files(label_dir, ".txt")
    if not label_files:
        hint = next((f"; try {path}" for name in ("label_2", "labels") if (path := Path(label_dir, name)).is_dir()), "")
        raise ValueError(f"{label_dir}: expected a .txt label file for each frame, found none{hint}")
    frames = sorted(label_files) if ids is None else _select(ids, label_files, label_dir)
    result_files = _list_files(detection_dir, ".txt")
    present = np.array([frame in result_files for frame in frames])
    if not present.any():
        found = f"such as {Path(min(result_files.values())).name}" if result_files else "none"
        raise ValueError(
            f"{detection_dir}: expected results named after the labels, like {frames[0]}.txt; found {found}"
        )

    labels = Objects(*read_label_files([label_files[frame] for frame in frames]))
    counts = np.zeros(len(frames), np.intp)
    table, counts[present] = read_label_files([result_files[frame] for frame in frames if frame in result_files])
    if len(labels.table) and len(table) and type(labels.table) is not type(table):
        if isinstance(table, KittiLabels):
            raise ValueError(
                f"{detection_dir}: expected results in the LiDAR's frame, like the labels, found KITTI's camera frame"
            )
        detections = _to_camera(table, counts, frames, Path(label_dir).absolute().parent)
    else:
        detections = Objects(table, counts)

    notes = []
    if not present.all():
        notes.append(
            f"No result file for {(~present).sum():,} of {len(frames):,} frames, such as {frames[present.argmin()]}: "
            "their labels count as missed. To score a part of the frames, list their ids."
        )
    if ids is None and (strays := result_files.keys() - label_files.keys()):
        notes.append(f"No label file for {len(strays):,} of the results, such as {min(strays)}: they were not scored.")
    return score(labels, detections, classes, iou, mode, notes)


def _list_files(folder: StrPath, suffix: str) -> dict[str, str]:
    """Paths by frame. Hidden files are other programs' leavings."""
    with os.scandir(folder) as entries:
        return {
            entry.name[: -len(suffix)]: entry.path
            for entry in entries
            if entry.name.lower().endswith(suffix) and not entry.name.startswith(".")
        }


def _select(ids: StrPath | Iterable[str | int], label_files: dict[str, str], label_dir: StrPath) -> list[str]:
    if isinstance(ids, str | os.PathLike):
        lines = enumerate(read_text(ids).splitlines(), 1)
        entries = [(f"{ids}, line {line}", text.partition("#")[0].strip()) for line, text in lines]
    else:
        entries = [("ids", str(frame)) for frame in ids]
    frames: dict[str, None] = {}
    for source, text in entries:
        frame = text if text in label_files else text.zfill(6)  # a number stands for KITTI's six digits
        if text and frame not in label_files:
            raise ValueError(f"{source}: expected the name of a frame with labels in {label_dir}, got {text[:80]!r}")
        if text:
            frames[frame] = None
    if not frames:
        raise ValueError(
            f"{ids if isinstance(ids, str | os.PathLike) else 'ids'}: expected frames to score, found none"
        )
    return list(frames)


def _to_camera(table: LidarLabels, counts: np.ndarray, frames: list[str], dataset: Path) -> Objects:
    results = []
    for frame, stop, count in zip(frames, counts.cumsum(), counts, strict=True):
        if count == 0:
            results.append(KittiLabels.empty())
            continue
        if not (path := dataset / "calib" / f"{frame}.txt").is_file():
            raise ValueError(
                f"the labels are in the camera's frame and the results in the LiDAR's, but {path} is missing"
            )
        rows = slice(stop - count, stop)
        camera = Calibration.read(path), read_image_size(dataset, frame)
        results.append(to_kitti(table.boxes[rows], table.scores[rows], table.names[rows], *camera))
    return stack("results", results)
