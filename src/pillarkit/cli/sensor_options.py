"""The options that describe a sensor and its files, for `detect` and `inspect`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from pillarkit.cli.options import SENSOR_PANEL, parse_numbers

if TYPE_CHECKING:
    from pillarkit import Sensor


def _option(text: str, default: str | bool = False, metavar: str | None = None) -> Any:
    return typer.Option(help=text, show_default=default, metavar=metavar, rich_help_panel=SENSOR_PANEL)


Topic = Annotated[str | None, _option("The PointCloud2 topic of recordings.", "the only one")]
Height = Annotated[float | None, _option("Metres from the ground up to the points' origin.", "estimated")]
Axes = Annotated[str, _option("Where x, y and z point: forward, back, left, right, up or down.", True)]
Rpy = Annotated[str | None, _option("The mount's roll, pitch and yaw; a positive pitch looks down.", metavar="R,P,Y")]
Units = Annotated[str, _option("m, cm, mm, ft or in.", True)]
IntensityMax = Annotated[float | None, _option("The top of the intensity scale, such as 255.")]
IntensityFill = Annotated[float | None, _option("One intensity for all points, from 0 to 1, if they have none.")]
Origin = Annotated[str | None, _option("The sensor's position, for map coordinates.", metavar="X,Y,Z")]
Columns = Annotated[int | None, _option("Values a point in .bin files.", "counted")]


def make_sensor(
    height: float | None, axes: str, rpy: str | None, units: str, top: float | None, fill: float | None
) -> "Sensor":
    from pillarkit._sensor import Sensor

    angles: Any = parse_numbers("--rpy-degrees", rpy) or (0, 0, 0)
    return Sensor(height=height, axes=axes, rpy_degrees=angles, units=units, intensity_max=top, intensity_fill=fill)
