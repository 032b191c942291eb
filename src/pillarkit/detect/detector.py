"""The detector: points in, boxes out."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pillarkit._cpu.threads import MAX_THREADS, get_num_threads
from pillarkit.core.checks import check_fraction, check_int, import_extra, read_only
from pillarkit.core.cloud import Cloud, Points
from pillarkit.core.detections import Detections
from pillarkit.core.files import StrPath
from pillarkit.core.sensor import Sensor
from pillarkit.detect.backends import BackendSpec
from pillarkit.detect.backends.protocol import Runtime
from pillarkit.detect.encoder import PillarEncoder, Pillars
from pillarkit.detect.fitting import FittedScan, fit_scan
from pillarkit.detect.pipeline import HostPipeline, Pipeline
from pillarkit.detect.report import Reporter
from pillarkit.detect.stream import Steps, finish, stream
from pillarkit.detect.sweeps import SweepBuffer
from pillarkit.model import Model
from pillarkit.model.file import ScoreThreshold, as_model


class Detector:
    """Finds objects in LiDAR scans.

    One detector may be shared by threads and pickled. It may be used after a fork, unless it is on a GPU.

    Args:
        model: A model file, a `Model`, or the name ``"bundled"`` (the default) or ``"permissive"``.
        threads: How many threads work on one scan. By default `get_num_threads()`. Results do not depend on it.
        backend: ``"cpu"`` is the sparse engine and ``"onnxruntime"`` runs the network densely. ``"auto"`` takes the
            first unless the graph has an operator that only the second runs. ``"rknn"`` runs `network` on a Rockchip
            NPU, and ``"cuda"`` runs everything on an NVIDIA GPU. Any other `Runtime` may be given as an object.
        provider: An ONNX Runtime execution provider, such as ``"cuda"`` or ``"openvino"``. A missing one is an error.
        network: The ``.rknn`` file that was converted from this model.
        backend_options: For the provider, or for the backend ``"rknn"``. For ``"cuda"``: ``dtype`` (``"float32"`` or
            ``"float16"``), ``device`` and ``graph``.
        point_range: Low x, y, z, high x, y, z, or the same without z. It replaces the model's range.
        score_threshold: Replaces the model's thresholds: one number, a mapping by class name, or ``"low"`` to keep
            the low scores that AP and trackers need.
        nms_threshold, max_boxes: Replace the model's values.
        max_pillars: Use only this many pillars, the first to appear. By default all are used.
        sensor: The sensor's mount, axes, units and intensity scale, if you know them.
        refine: Whether to run the second stage. By default it runs if the model has one.

    Example:
        >>> found = Detector()(pk.read("scan.bin"))  # doctest: +SKIP
        >>> found.boxes[found.names == "Car"]  # doctest: +SKIP
    """

    def __init__(
        self,
        model: Model | StrPath | None = None,
        *,
        threads: int | None = None,
        backend: str | Runtime = "auto",
        provider: str | None = None,
        network: StrPath | None = None,
        backend_options: Mapping[str, object] | None = None,
        point_range: ArrayLike | None = None,
        score_threshold: ScoreThreshold | None = None,
        nms_threshold: float | None = None,
        max_boxes: int | None = None,
        max_pillars: int | None = None,
        sensor: Sensor | None = None,
        refine: bool | None = None,
    ) -> None:
        self._threads = None if threads is None else check_int("threads", threads, 1, MAX_THREADS)
        self._max_pillars = None if max_pillars is None else check_int("max_pillars", max_pillars, 1)
        if not isinstance(sensor, Sensor | None):
            raise TypeError(f"sensor must be a Sensor, got {sensor!r}")
        self.sensor = sensor or Sensor()
        self._spec = BackendSpec(backend, provider, network, backend_options)
        model = as_model(model, point_range)
        if score_threshold is not None:
            model = model.with_score_threshold(score_threshold)
        limits: dict[str, float] = {}
        if nms_threshold is not None:
            limits["nms_threshold"] = check_fraction("nms_threshold", nms_threshold)
        if max_boxes is not None:
            limits["max_boxes"] = check_int("max_boxes", max_boxes, 1)
        if limits:
            model = model.replace(selection=model.description.selection.replace(**limits))
        self.model, self.classes = model, model.description.classes
        self._refine = model.description.refinement is not None if refine is None else bool(refine)
        self._reporter = Reporter(model.description)
        staged = model.replace(selection=self._reporter.stage_selection)
        self._pipeline = _open_pipeline(staged, self._spec, self._max_pillars, self._refine)
        self.backend = self._pipeline.name
        # Load the kernels and try the network now, so that the first scan is as quick as the rest.
        self(np.empty((0, len(model.description.encoder.point_fields)), np.float32))

    @property
    def threads(self) -> int:
        """How many threads work on one scan."""
        return self._threads or get_num_threads()

    @property
    def options(self) -> dict[str, Any]:
        """``Detector(self.model, **self.options)`` is an equal detector. Range and thresholds are in `model`."""
        return {
            "threads": self._threads,
            **vars(self._spec),
            "max_pillars": self._max_pillars,
            "sensor": self.sensor,
            "refine": self._refine,
        }

    def __call__(self, points: Points, *, origin: ArrayLike | None = None) -> Detections:
        """Detect the objects in one scan.

        Args:
            points: A Cloud, or ``[N, >=3]`` in metres with x forward, y left and z up, then the model's other fields.
                Any real dtype, memory order or structured array will do; it is never changed.
                Rows that are not finite are dropped and counted.
            origin: Where the sensor was, if not at (0, 0, 0). For float64 map coordinates it is estimated if not given.
        """
        return finish(self._detect_one(points, origin))

    def batch(self, scans: Iterable[Points], *, origin: ArrayLike | None = None) -> list[Detections]:
        """Return the `Detections` of each scan. The backend ``"cuda"`` runs up to eight scans at once."""
        if isinstance(scans, str | Cloud) or getattr(scans, "ndim", 3) < 3:
            raise TypeError(f"scans must be an iterable of scans, got a single {type(scans).__name__}")
        found: list[Detections] = []
        remaining = iter(scans)
        while chunk := finish(self._detect(itertools.islice(remaining, self._pipeline.batch_size), origin)):
            found += chunk
        return found

    def stream(
        self,
        scans: Iterable[Points | StrPath],
        *,
        origin: ArrayLike | None = None,
        ahead: int = 4,
        keep_going: bool = False,
    ) -> Generator[Any, None, None]:
        """Yield the `Detections` of each scan, in order, while later scans are read and detected on other threads.

        An error is raised when its scan's turn comes. Leaving the loop, or closing the generator, ends the threads.
        A model that takes several sweeps gets each Cloud merged with those before it, by their poses and times.

        Args:
            scans: Clouds, arrays or paths. It is iterated on another thread, and may reuse one buffer.
            origin: As for a call.
            ahead: The most scans taken from `scans` and not yet yielded.
            keep_going: Yield a scan's exception in place of its detections. One from `scans` itself is still raised.
        """
        sweeps = self.sweep_buffer(origin=origin)
        return stream(
            scans,
            lambda scan: self._detect_one(sweeps.add(scan), origin),
            handovers=self._pipeline.handovers,
            ahead=check_int("ahead", ahead, 1),
            keep_going=keep_going,
        )

    def sweep_buffer(self, *, origin: ArrayLike | None = None) -> SweepBuffer:
        """Return a buffer that merges a drive's scans as `stream` does, for a loop or a callback of your own.

        Example:
            >>> sweeps = detector.sweep_buffer()  # doctest: +SKIP
            >>> results = [detector(sweeps.add(cloud)) for cloud in pk.frames("drive.mcap")]  # doctest: +SKIP
        """
        return SweepBuffer(self.model.description, self.sensor, origin)

    def encode(self, points: Points, *, origin: ArrayLike | None = None) -> Pillars:
        """Run only the pillar encoder, on the CPU. The result has the features that the network gets."""
        return self._encoder(self._fit(points, origin).points, self.threads)

    @functools.cached_property
    def _encoder(self) -> PillarEncoder:
        return PillarEncoder(self.model.description.encoder, self.model.description.grid, self._max_pillars)

    def _detect_one(self, points: Points, origin: ArrayLike | None) -> Steps:
        (found,) = yield from self._detect([points], origin)
        return found

    def _detect(self, scans: Iterable[Points], origin: ArrayLike | None) -> Generator[None, None, list[Detections]]:
        """Detect in one batch of scans. It yields wherever the pipeline does."""
        fitted, fitting_times = [], []
        for points in scans:
            start = time.perf_counter()
            fitted.append(self._fit(points, origin))
            fitting_times.append((time.perf_counter() - start) * 1e3)
        if not fitted:
            return []
        results = yield from self._pipeline.run([scan.points for scan in fitted], self.threads)
        for result, milliseconds in zip(results, fitting_times, strict=True):
            result.timings["encode"] += milliseconds
        return list(map(self._reporter, fitted, results))

    def _fit(self, points: Points, origin: ArrayLike | None) -> FittedScan:
        scan = fit_scan(self._pipeline.to_host(points), self.model.description, self.sensor, origin)
        if (encoder := self.model.description.encoder).transforms:
            return dataclasses.replace(scan, points=read_only(encoder.transform_points(scan.points)))
        return scan

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Detector, **self.options), (self.model,)


def _open_pipeline(model: Model, spec: BackendSpec, max_pillars: int | None, refine: bool) -> Pipeline:
    if spec.name != "cuda":
        return HostPipeline(model, spec, max_pillars, refine)
    import_extra("torch", "torch", "the backend 'cuda'")
    from pillarkit.detect.cuda.pipeline import open_cuda_pipeline

    return open_cuda_pipeline(model, spec, max_pillars, refine)
