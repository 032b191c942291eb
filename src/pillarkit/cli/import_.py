"""`pillarkit import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pillarkit.cli.console import print_note, printable
from pillarkit.cli.options import parse_names

if TYPE_CHECKING:
    from pillarkit import Model

_RARE, _SENSOR = "When asked for", "The sensor that the model was trained on"


def import_(
    checkpoint: Annotated[Path, typer.Argument(help="A .pth checkpoint, or an .onnx file.", metavar="CHECKPOINT")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model file to write.", metavar="FILE")],
    config: Annotated[
        list[Path] | None,
        typer.Option(
            "--config", "-c", help="The configuration it was trained with. Repeat for Autoware.", metavar="FILE"
        ),
    ] = None,
    encoder: Annotated[
        Path | None, typer.Option(help="A bare network's pillar encoder: .npz or .onnx.", metavar="FILE")
    ] = None,
    framework: Annotated[
        str | None,
        typer.Option(
            help="openpcdet, mmdet3d-0.x, mmdet3d-1.x or zhulf.", show_default="recognised", rich_help_panel=_RARE
        ),
    ] = None,
    classes: Annotated[
        str | None, typer.Option(help="Class names, separated by commas.", rich_help_panel=_RARE)
    ] = None,
    point_fields: Annotated[
        str | None, typer.Option(help="Names of the columns, such as x,y,z,intensity,ring.", rich_help_panel=_RARE)
    ] = None,
    ground_z: Annotated[float | None, typer.Option(help="The z of the ground.", rich_help_panel=_SENSOR)] = None,
    intensity_max: Annotated[
        float | None, typer.Option(help="The top of the intensity scale.", rich_help_panel=_SENSOR)
    ] = None,
    no_sensor: Annotated[
        bool, typer.Option("--no-sensor", help="Assume nothing, so never adapt a scan.", rich_help_panel=_SENSOR)
    ] = False,
    licence: Annotated[str | None, typer.Option(help="The weights' licence, to record in the model file.")] = None,
    credit: Annotated[str | None, typer.Option(help="The attribution that this licence asks for.")] = None,
) -> None:
    """Make a model file from a pillar model of OpenPCDet, mmdetection3d or zhulf0804, or from an ONNX network.

    pillarkit import checkpoint_epoch_80.pth --config cfgs/kitti_models/pointpillar.yaml -o model.onnx

    pillarkit import epoch_80.pth -o model.onnx

    pillarkit import pts_backbone_neck_head_centerpoint.onnx -o model.onnx

    pillarkit import end2end.onnx --config centerpoint_pillar02_second_secfpn.py -o model.onnx

    pillarkit import network.onnx --encoder encoder.npz --config pointpillar.yaml -o model.onnx
    """
    from pillarkit.importers import import_model
    from pillarkit.model import TrainedSensor

    if any(source and out.exists() and out.samefile(source) for source in (checkpoint, *(config or ()), encoder)):
        raise ValueError(f"{out}: the model file would overwrite an input; give another --out")
    if credit and not licence:
        raise ValueError("--credit needs --licence")
    model = import_model(
        checkpoint,
        config,
        encoder=encoder,
        framework=framework,
        classes=parse_names(classes),
        point_fields=parse_names(point_fields),
        sensor=TrainedSensor() if no_sensor else None,
    )
    stated = {"ground_z": ground_z, "intensity_max": intensity_max}
    sensor = dict(model.description.sensor) | {name: value for name, value in stated.items() if value is not None}
    model = model.replace(sensor=sensor, licence=licence and {"name": licence, "credit": credit or ""})
    model.save(out)
    print(model.network.doc_string)
    for name, text in _summary(model).items():
        print(f"  {name:<9}{printable(text)}")
    if "intensity" in model.description.encoder.features and not (model.description.sensor.intensity_max or no_sensor):
        print_note("The intensity scale of the training scans is unknown. To have scans checked, give --intensity-max.")
    print_note(f"Wrote {out}. Try it: pillarkit detect SCAN --model {out}")


def _summary(model: "Model") -> dict[str, str]:
    description = model.description
    grid, selection, sensor = description.grid, description.selection, description.sensor
    (columns, rows, _), (width, depth) = grid.cells().shape, grid.pillar_size
    limits = (f"{axis} {grid.point_range[n]:g} to {grid.point_range[n + 3]:g}" for n, axis in enumerate("xyz"))
    known = [f"ground at z = {sensor.ground_z:g}"] if sensor.ground_z is not None else []
    known += [f"intensity 0 to {sensor.intensity_max:g}"] if sensor.intensity_max is not None else []
    fields, transforms = description.encoder.point_fields, description.encoder.transforms
    head, tasks = description.head, getattr(description.head, "tasks", ())
    scope = "within classes" if selection.per_class else "within tasks" if len(tasks) > 1 else "across classes"
    by_distance = any(task.nms_radius is not None for task in tasks)
    nms = f"circle NMS {scope}" if by_distance else f"NMS at {selection.nms_threshold:g} {scope}"
    kind = f"{head.kind} head with velocities" if head.has_velocities else f"{head.kind} head"
    return {
        "classes": ", ".join(description.classes),
        "range": ", ".join(limits),
        "pillars": f"{columns} x {rows} of {width:g} x {depth:g} m, {grid.max_points or 'any number of'} points each",
        "points": ", ".join(f"{transforms[name]}({name})" if name in transforms else name for name in fields),
        "sweeps": str(description.sweeps.count if description.sweeps else 1),
        "features": ", ".join(description.encoder.features),
        "boxes": f"{kind}, score from {min(description.score_thresholds.values()):g}, {nms}",
        "sensor": ", ".join(known) or "unknown, so scans are used as they come",
        "licence": str(description.licence or "not recorded"),
    }
