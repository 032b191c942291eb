"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

MODEL_PANEL, SENSOR_PANEL = "Model", "Sensor"

ModelFile = Annotated[
    Path | None, typer.Option("--model", "-m", help="A model file.", show_default="the bundled model", metavar="FILE")
]
Threads = Annotated[
    int | None, typer.Option(help="Threads for one scan.", show_default="every core", rich_help_panel=MODEL_PANEL)
]
Backend = Annotated[str, typer.Option(help="auto, cpu or onnxruntime.", rich_help_panel=MODEL_PANEL)]
PointRange = Annotated[
    str | None,
    typer.Option(
        "--range",
        help="Metres to search, as --range=X0,Y0,X1,Y1 or X0,Y0,Z0,X1,Y1,Z1.",
        show_default="the model's",
        rich_help_panel=MODEL_PANEL,
    ),
]


def parse_numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(number) for number in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"{option} must be numbers parted by commas, got {text!r}") from None
