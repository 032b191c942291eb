"""`pillarkit inspect`."""

import dataclasses
import json
import math
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pillarkit.cli import options
from pillarkit.cli.console import print_table, printable
from pillarkit.cli.remedies import with_flags
from pillarkit.cli.sensor_options import SensorOptions, with_sensor_options

if TYPE_CHECKING:
    from pillarkit import Cloud, Model
    from pillarkit.detect.inspection import Inspection


@with_sensor_options
def inspect(
    source: Annotated[
        Path, typer.Argument(help="A scan, a recording, a folder, a model file or bundled.", metavar="INPUT")
    ],
    model: options.ModelFile = None,
    index: Annotated[int, typer.Option(help="Which scan of a recording or a folder.", min=0)] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each scan or model.")] = False,
    point_range: options.PointRange = None,
    *,
    given: SensorOptions,
) -> None:
    """Show what a scan holds and what to do where it does not suit the model, or describe a model file.

    pillarkit inspect drive.mcap

    pillarkit inspect scan.pcd --model model.onnx
    """
    from pillarkit.model.file import as_model, model_path

    if not source.is_dir() and model_path(source).suffix.lower() == ".onnx":
        _print_model(source, as_json)
        return
    sensor = given.sensor
    scans = list(_read_samples(source, index, given.topic, given.columns, quiet=as_json))

    from pillarkit.detect.inspection import inspect_scan

    loaded = as_model(model, options.parse_numbers("--range", point_range) or None)
    for chosen, cloud in scans:
        facts = inspect_scan(cloud, loaded.description, sensor, given.position)
        if as_json:
            about = {"scan": cloud.name, "topic": chosen, "time": cloud.time, "frame_id": cloud.frame_id}
            advice = {"advice": [*map(with_flags, facts.advice)], "advice_codes": [note.code for note in facts.advice]}
            print(json.dumps(about | dataclasses.asdict(facts) | advice))
        else:
            _print_scan(f"{cloud.name} on {chosen}" if chosen else cloud.name, cloud, facts, loaded)


def _read_samples(
    source: Path, index: int, topic: str | None, columns: int | None, *, quiet: bool
) -> Iterator[tuple[str | None, "Cloud"]]:
    """Read one scan, or one for each cloud topic of a recording."""
    from pillarkit.io.bags import Recording
    from pillarkit.io.sources import is_recording, list_inputs, naming, read

    inputs, topics = list_inputs(source), [topic]
    if len(inputs) > 1 and not quiet:
        print(f"{printable(str(source))}: {len(inputs):,} scans or recordings\n")
    if len(inputs) == 1 and is_recording(inputs[0]):
        with naming(source), Recording(inputs[0]) as recording:
            every = topic is None and recording.cloud_topics
            topics = [*recording.cloud_topics] if every else [recording.choose_topic(topic)]
            if not quiet:
                rows = [(name, kind, f"{count:,}") for (name, kind), count in sorted(recording.topics.items())]
                print(printable(str(source)))
                print_table(("topic", "type", "messages"), rows, text_columns=2)
                if len(topics) > 1:
                    print("Choose one of its cloud topics for detection with --topic.")
                print()
    for chosen in topics:
        yield chosen, read(source, columns=columns, topic=chosen, index=index)


def _print_scan(title: str, cloud: "Cloud", facts: "Inspection", model: "Model") -> None:
    rows = {"points": f"{facts.points:,}"}
    if facts.invalid:
        rows["points"] += f", of which {facts.invalid:,} are no return"
    rows["fields"] = ", ".join(facts.fields)
    if cloud.time is not None:
        rows["time"] = f"{cloud.time:.6f}"
        if cloud.frame_id:
            rows["time"] += f", in the frame {cloud.frame_id}"
    if mount := cloud.mount:
        angles = mount.rpy_degrees and "roll, pitch and yaw {:.1f}, {:.1f}, {:.1f} degrees".format(*mount.rpy_degrees)
        stated = filter(None, [angles or "", f"{mount.height:.2f} m above the ground" if mount.height else ""])
        rows["mount"] = f"the recording's TF states {', and '.join(stated)}"
    if facts.low and facts.high:
        rows["extent"] = _spans([*facts.low, *facts.high], ".1f")
        rows["beams"] = "not evident" if facts.beams is None else f"{facts.beams} seen"
        if facts.elevation:
            rows["beams"] += "; elevation {:.1f} to {:.1f} degrees".format(*facts.elevation)
        rows["ground"] = "not found" if facts.tilt is None else "found"
        if facts.height is not None:
            rows["ground"] = f"at z = {round(-facts.height, 2) + 0.0:.2f} m"
        if facts.tilt is not None:
            rows["ground"] += f", {facts.tilt:.1f} degrees from level"
        if (trained := model.description.sensor.ground_z) is not None:
            rows["ground"] += f"; the model was trained with it at {trained:.2f} m"
        rows["intensity"] = "{0:g} to {2:g}, median {1:g}".format(*facts.intensity) if facts.intensity else "none"
        if facts.intensity_max:
            rows["intensity"] += f", on a scale to {facts.intensity_max:g}"
        rows["intensity"] += f"; the model {_intensity_need(model)}"
        rows["in range"] = f"{facts.in_range:.0%} of the points; {_spans(model.description.grid.point_range, 'g')}"
    if model.description.licence:
        rows["licence"] = f"of the model's weights: {model.description.licence.name}"
    _print_facts(title, rows)
    width = max(shutil.get_terminal_size((120, 24)).columns, 40)
    for advice in [*map(with_flags, facts.advice)] or ["The scan suits the model as it is."]:
        print(
            textwrap.fill(printable(advice), width, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        )
    print()


def _print_model(path: Path, as_json: bool) -> None:
    from pillarkit import Model

    model = Model.load(path)
    description = model.description
    grid, selection, ground = description.grid, description.selection, description.sensor.ground_z
    weights = sum(math.prod(tensor.dims) for tensor in model.network.graph.initializer)
    if as_json:
        facts: dict[str, Any] = {"classes": description.classes, "point_fields": description.encoder.point_fields}
        for part in (grid, selection, description.sensor):
            facts |= part.model_dump(mode="json")
        facts["score_thresholds"] = dict(description.score_thresholds)
        facts["licence"] = description.licence.model_dump(mode="json") if description.licence else None
        print(json.dumps(facts | {"weights": weights, "second_stage": description.refinement is not None}))
        return
    columns, rows = grid.cells().shape[:2]
    _print_facts(
        str(path),
        {
            "classes": ", ".join(description.classes),
            "fields": ", ".join(description.encoder.point_fields),
            "range": _spans(grid.point_range, "g"),
            "pillars": "{:g} x {:g} m".format(*grid.pillar_size)
            + f", {columns} x {rows}, {grid.max_points or 'any number of'} points each",
            "ground": "not recorded, so no scan is shifted or levelled"
            if ground is None
            else f"trained at z = {ground:.2f} m",
            "intensity": _intensity_need(model),
            "network": f"{weights:,} weights" + ("" if description.refinement is None else ", and a second stage"),
            "boxes": f"up to {selection.max_boxes}, NMS at {selection.nms_threshold:g}",
            "scores": "from " + ", ".join(f"{low:g} for {name}" for name, low in description.score_thresholds.items()),
            "licence": str(description.licence or "not recorded"),
        },
    )


def _intensity_need(model: "Model") -> str:
    if "intensity" not in model.description.encoder.point_fields:
        return "needs none"
    from pillarkit.detect.intensity import model_scale

    if (top := model_scale(model.description)) is None:
        return "needs it, on a scale that it does not record"
    return f"takes 0 to {top:g}" if model.description.sensor.intensity_max else "takes 0 to 1, as its weights show"


def _spans(limits: Any, style: str) -> str:
    return ", ".join(f"{axis} {limits[at]:{style}} to {limits[at + 3]:{style}}" for at, axis in enumerate("xyz"))


def _print_facts(title: str, rows: dict[str, str]) -> None:
    print(printable(title))
    for name, text in rows.items():
        print(f"  {name:<10} {printable(text)}")
