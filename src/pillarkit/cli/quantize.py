"""`pillarkit quantize`."""

from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from pillarkit.cli.console import print_note
from pillarkit.cli.sensor_options import SensorOptions, with_sensor_options


@with_sensor_options
def quantize(
    calibrate: Annotated[
        list[Path],
        typer.Option(help="Your scans: a folder, a recording or a quoted glob. May repeat.", metavar="SCANS"),
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model file to write.", metavar="FILE")],
    model: Annotated[
        Path | None, typer.Argument(help="A model file.", show_default="the bundled model", metavar="MODEL")
    ] = None,
    scans: Annotated[int, typer.Option(help="How many of them to use, spread evenly.")] = 32,
    float_share: Annotated[
        float | None,
        typer.Option(
            help="The share of the work that may stay in float.", show_default="0.3, or 0 with a second stage"
        ),
    ] = None,
    *,
    given: SensorOptions,
) -> None:
    """Make an int8 model for the CPU, and report how well its boxes agree with the float model's.

    pillarkit quantize model.onnx --calibrate scans/ -o model-int8.onnx
    """
    from pillarkit import Detector, quantization
    from pillarkit.quantization.agreement import compare_boxes
    from pillarkit.quantization.scans import load_scans

    if out.exists() and any(path.exists() and out.samefile(path) for path in filter(None, [model, *calibrate])):
        raise ValueError(f"--out must be a new file, since quantizing cannot be undone, got the input {out}")
    sensor = given.sensor
    clouds = load_scans(given.read(calibrate), scans, detector=Detector(model, sensor=sensor))
    print_note("Calibrating on 1 scan ..." if len(clouds) == 1 else f"Calibrating on {len(clouds)} scans ...")
    result = quantization.quantize(model, clouds, float_share=float_share, sensor=sensor)
    result.model.save(out)

    before, after = (list(map(Detector(source, sensor=sensor), clouds)) for source in (model, out))
    float_ms, integer_ms = (median(found.timings["total"] for found in run) for run in (before, after))
    print(
        f"{result.integer_layers} convolutions are in int8, "
        f"and {result.float_layers} ({result.float_share:.0%} of the work) in float."
    )
    if (refinement := result.model.description.refinement) is not None:
        print(f"The second stage is in {'int8' if refinement.is_quantized else 'float'}.")
    print(compare_boxes(before, after))
    print(f"A scan takes {integer_ms:.1f} ms here, against {float_ms:.1f} ms in float32.")
    if licence := result.model.description.licence:
        print(f"Licence of the weights: {licence}")
    print_note(f"Wrote {out}")
