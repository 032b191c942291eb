"""Points and 3D boxes over time, for the Rerun viewer."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import Self

from pillarkit.core.checks import import_extra
from pillarkit.core.cloud import Points, as_cloud
from pillarkit.core.detections import Detections
from pillarkit.core.files import StrPath, draft_of
from pillarkit.core.notes import Note
from pillarkit.core.sensor import Sensor
from pillarkit.io.labels import LidarLabels
from pillarkit.viz.birds_eye import ARROW_COLOUR, HEIGHT_PALETTE, LABEL_COLOUR, class_colour, height_levels
from pillarkit.viz.scene import level_scene


class RerunRecording:
    """Saves to an ``.rrd`` file when it is closed or, without a path, opens the viewer.

    The scene is level and in metres. Map coordinates are shown relative to the first scan.

    Example:
        >>> with RerunRecording("drive.rrd") as recording:  # doctest: +SKIP
        ...     for cloud in pk.frames("drive.mcap"):
        ...         recording.log(cloud, detector(cloud))
    """

    def __init__(self, path: StrPath | None = None, *, sensor: Sensor | None = None) -> None:
        self._rerun = rerun = import_extra("rerun", "rerun", "Rerun")
        self._sensor, self._count = sensor or Sensor(), 0
        self._origin: np.ndarray | None = None
        self._stream = rerun.RecordingStream("pillarkit")
        with contextlib.ExitStack() as stack:
            try:
                self._stream.spawn() if path is None else self._stream.save(stack.enter_context(draft_of(path)))
            except RuntimeError as error:
                raise OSError(
                    Note("no-viewer", f"Rerun could not start ({error})", "save a recording instead")
                ) from None
            stack.callback(self._stream.disconnect)
            stack.callback(self._stream.flush)
            self._stack = stack.pop_all()
        self._stream.log("/", rerun.ViewCoordinates.FLU, static=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def close(self) -> None:
        """Finish the recording, and save it if it has a path. Leaving a ``with`` block does this too."""
        self._stack.close()

    def log(
        self, points: Points, found: Detections, *, labels: LidarLabels | None = None, trails: Sequence[np.ndarray] = ()
    ) -> None:
        """Add the next scan, on the timeline ``scan`` and, if it has a time, on ``time``."""
        cloud = as_cloud(points, self._origin)
        self._origin = cloud.origin
        self._stream.reset_time()
        self._stream.set_time("scan", sequence=self._count)
        self._count += 1
        if cloud.time is not None:
            self._stream.set_time("time", timestamp=np.datetime64(cloud.time_ns or round(cloud.time * 1e9), "ns"))
        xyz, boxes, label_boxes, _, velocities, trails = level_scene(
            cloud, found, labels, self._sensor, cloud.origin, trails
        )
        self._stream.log("points", self._rerun.Points3D(xyz, colors=HEIGHT_PALETTE[height_levels(xyz)]))
        names = found.names.tolist()
        texts = [f"{name} {score:.2f}" for name, score in zip(names, found.scores, strict=True)]
        colours = [class_colour(name) for name in names]
        if found.ids is not None:
            texts = [f"{name} #{each}" for name, each in zip(names, found.ids, strict=True)]
            self._stream.log(
                "trails", self._rerun.LineStrips3D(trails, colors=np.array(colours, np.uint8).reshape(-1, 3))
            )
        if found.velocities is not None:
            moving = velocities.any(axis=1)
            arrows = self._rerun.Arrows3D(origins=boxes[moving, :3], vectors=velocities[moving], colors=ARROW_COLOUR)
            self._stream.log("velocities", arrows)
        self._log_boxes("detections", boxes, texts, colours)
        names = [] if labels is None else labels.names.tolist()
        self._log_boxes("labels", label_boxes, names, [LABEL_COLOUR] * len(names))

    def _log_boxes(self, entity: str, boxes: np.ndarray, texts: list[str], colours: list[tuple[int, int, int]]) -> None:
        if len(boxes) == 0:  # or the last scan's would stay
            self._stream.log(entity, self._rerun.Clear(recursive=False))
            return
        turns = np.zeros((len(boxes), 4))
        turns[:, 2], turns[:, 3] = np.sin(boxes[:, 6] / 2), np.cos(boxes[:, 6] / 2)
        shapes = self._rerun.Boxes3D(
            centers=boxes[:, :3],
            sizes=boxes[:, 3:6],
            quaternions=turns,
            labels=texts,
            colors=np.array(colours, np.uint8),
        )
        self._stream.log(entity, shapes)
