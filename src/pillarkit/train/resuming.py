"""What must stay the same when a run resumes, and how the runs of earlier releases resume."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pillarkit.core.files import StrPath
from pillarkit.io.labels import LidarLabels
from pillarkit.model import Anchor, Model
from pillarkit.model.file import model_path
from pillarkit.model.networks import NetworkBuilder
from pillarkit.train.checkpoint import stored_settings
from pillarkit.train.dataset import Frame
from pillarkit.train.options import Options
from pillarkit.train.presets import PLAIN_FEATURES, PRESETS
from pillarkit.train.setup import Setup, make_setup
from pillarkit.train.single_scans import teachable

STAGES = ("first", "second")
# Models that were shipped under these names, by the checksums of their files. They all have `_earlier_backbone`.
_RELEASE_0_2 = "checksum d5857a99"
_EARLIER_MODELS = {_RELEASE_0_2: "bundled", "checksum 2e4153e6": "bundled", "checksum 6e3fdffb": "permissive"}
_ANCHORS_0_2 = (((4.55, 1.7, 1.6), -1.73 + 1.6 / 2), ((1.26, 0.58, 1.72), -1.73 + 1.72 / 2))  # sizes and heights


def checkpoint_path(out: Path, stage: str) -> Path:
    return out / f"{stage}-stage.pt"


def set_up_run(
    labels: LidarLabels, frames: list[Frame], options: Options, out: Path, warn: Callable[[str], None]
) -> tuple[Setup, dict[str, Any]]:
    """Give the run's setup, and the settings that its checkpoints must have."""
    stored = next(filter(None, (stored_settings(checkpoint_path(out, stage)) for stage in STAGES)), None)
    height_bands, short_decoder = (
        stored is None or stored.get(key, False) for key in ("height bands", "short decoder")
    )
    start, start_checksum = None, _identity(options.start_from, stored and stored["starting model"])
    is_stand_in = start_checksum != _model_checksum(options.start_from) and checkpoint_path(out, "first").exists()
    if options.start_from is not None:
        start = Model.load(options.start_from)
        start = _stand_in(start, is_release_0_2=start_checksum == _RELEASE_0_2) if is_stand_in else start
        if options.steps != 0 and not start.is_quantized:
            start = teachable(start, frames, warn)
    bundled = PRESETS["bundled"]
    bundled = bundled if height_bands else dataclasses.replace(bundled, features=PLAIN_FEATURES)
    bundled = bundled if short_decoder else dataclasses.replace(bundled, backbone=_earlier_backbone)
    setup = make_setup(labels, options, start, PRESETS | {"bundled": bundled})
    setup = dataclasses.replace(setup, is_stand_in=is_stand_in)
    description, sensor = setup.model.description, options.sensor
    stated = dataclasses.asdict(sensor) if sensor else {}
    settings = {
        "preset": options.preset or ("bundled" if setup.fresh else None),
        "starting model": start_checksum,
        "classes": list(description.classes),
        "labels": f"{len(labels):,} boxes, {_checksum([labels.boxes.round(2).tobytes()])}",
        "classes of the labels": _checksum([setup.labels_of(labels.names).astype("<i8").tobytes()]),
        "scans": f"{len(frames):,} files, {_checksum(frame.scan.read_bytes() for frame in frames)}",
        "sensor options": {
            name: str(value) for name, value in stated.items() if value != getattr(type(sensor)(), name)
        },
        "intensity scale": options.intensity_max,
        "teacher": _identity(options.teacher, stored and stored.get("teacher")),
        "unlabelled scans": options.unlabelled and _checksum(map(Path.read_bytes, _files_in(options.unlabelled))),
        "range": list(description.grid.point_range),
        "seed": options.seed,
        "height bands": height_bands,
        "short decoder": short_decoder,
    }
    return setup, settings


def _identity(model: StrPath | None, stored: Any) -> str | None:
    """Give a model's checksum, or the `stored` one if that is of a model which this shipped one has replaced."""
    checksum = _model_checksum(model)
    return stored if stored in _EARLIER_MODELS and checksum == _model_checksum(_EARLIER_MODELS[stored]) else checksum


def _earlier_backbone(graph: NetworkBuilder) -> str:
    fine = graph.conv(graph.source, 32, stride=2, repeat=2)
    middle = graph.conv(fine, 64, stride=2, repeat=3)
    coarse = graph.conv(middle, 128, stride=2, repeat=3)
    joined = graph.conv(graph.concat(middle, graph.up(coarse, 64, 2)), 64, repeat=2)
    return graph.concat(fine, graph.up(joined, 64, 2))


def _stand_in(model: Model, *, is_release_0_2: bool) -> Model:
    """Give a shipped model the shapes of the one that it replaced. The checkpoint has all the weights."""
    graph = NetworkBuilder(model.description.encoder.channels, seed=0)
    network = graph.heads(_earlier_backbone(graph), model.description.output_channels)
    model = Model.assemble(network, **dict(model.description))
    if not is_release_0_2:
        return model
    encoder, head = model.description.encoder, model.description.head
    (layer,) = encoder.layers
    layer = layer.replace(weight=[row[: len(PLAIN_FEATURES)] for row in layer.weight])
    anchors = [Anchor(size=size, z=z, yaw=yaw) for size, z in _ANCHORS_0_2 for yaw in (0, math.pi / 2)]
    return model.replace(
        encoder=encoder.replace(features=PLAIN_FEATURES, layers=[layer]), head=head.replace(anchors=anchors)
    )


def _files_in(folder: StrPath) -> list[Path]:
    return sorted(path for path in Path(folder).iterdir() if path.is_file())


def _model_checksum(model: StrPath | None) -> str | None:
    return None if model is None else _checksum([model_path(model).read_bytes()])


def _checksum(parts: Iterable[bytes]) -> str:
    total = 0
    for part in parts:
        total = zlib.crc32(part, total)
    return f"checksum {total:08x}"
