"""`pillarkit eval`."""

import enum
import json
from pathlib import Path
from typing import Annotated

import typer

from pillarkit.cli.console import print_note
from pillarkit.cli.options import parse_names

_RULES_PANEL = "Rules"


class Mode(enum.StrEnum):
    auto = "auto"
    kitti = "kitti"
    lidar = "lidar"


def evaluate(
    label_dir: Annotated[
        Path, typer.Argument(help="Labels: KITTI's, or lines of x y z dx dy dz yaw class.", metavar="LABEL_DIR")
    ],
    detection_dir: Annotated[
        Path, typer.Argument(help="Results: such lines with a score, or detect's JSON or CSV.", metavar="DETECTION_DIR")
    ],
    ids: Annotated[
        Path | None, typer.Option(help="The frames to score, one a line.", show_default="all", metavar="FILE")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the precision-recall curves into this PNG.", metavar="FILE")
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(
            help="Such as Car,Van.",
            show_default="KITTI's three, or all that are labelled",
            rich_help_panel=_RULES_PANEL,
        ),
    ] = None,
    iou: Annotated[
        str | None,
        typer.Option(
            help="The overlap a match must exceed: 0.5, or Car=0.7,Cone=0.3.",
            show_default="0.7 for vehicles, otherwise 0.5",
            rich_help_panel=_RULES_PANEL,
        ),
    ] = None,
    mode: Annotated[
        Mode,
        typer.Option(
            help="kitti: the official rules. lidar: no camera, and every label counts.", rich_help_panel=_RULES_PANEL
        ),
    ] = Mode.auto,
) -> None:
    """Score detections against labels: KITTI's official AP, or AP without a camera.

    pillarkit eval kitti/label_2 results --ids val.txt --plot curves.png

    pillarkit eval yard/labels results --iou Forklift=0.6 --json
    """
    from pillarkit import evaluation

    if plot is not None and plot.suffix.lower() != ".png":
        raise ValueError(f"--plot must name a .png file, got {plot}")
    names = parse_names(classes)
    report = evaluation.evaluate(
        label_dir, detection_dir, ids=ids, classes=names, iou=_parse_limits(iou), mode=mode.value
    )
    print(json.dumps(report.to_dict()) if as_json else report.table())
    for note in report.notes:
        print_note(f"note: {note}")
    if plot is not None:
        from pillarkit.viz import save_picture

        save_picture(evaluation.plot_curves(report), plot)
        print_note(f"Drew {plot}")


def _parse_limits(text: str | None) -> float | dict[str, float] | None:
    try:
        if text is None or "=" not in text:
            return None if text is None else float(text)
        return {name.strip(): float(limit) for name, limit in (part.rsplit("=", 1) for part in parse_names(text) or ())}
    except ValueError:
        raise ValueError(f"--iou must be a number like 0.5, or pairs like Car=0.7,Cone=0.3, got {text!r}") from None
