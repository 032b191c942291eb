"""`pillarkit demo`."""

from pathlib import Path
from typing import Annotated

import typer

from pillarkit.cli import options
from pillarkit.cli.console import print_note
from pillarkit.cli.report import print_detections


def demo(
    out: Annotated[Path, typer.Option("--out", "-o", help="The picture to write.", metavar="FILE")] = Path(
        "pillarkit-demo.png"
    ),
    seed: Annotated[int, typer.Option(help="Another seed gives another street.", min=0)] = 0,
    model: options.ModelFile = None,
) -> None:
    """Detect objects in a simulated street and draw them. Needs no files."""
    from pillarkit import Detector
    from pillarkit.simulate import simulate_scan
    from pillarkit.viz import draw_birds_eye, save_picture

    detector, scene = Detector(model), simulate_scan(seed)
    detector(scene.points)  # so that the times shown are those of every later scan
    found = detector(scene.points)
    print_detections(f"A simulated 64-beam scan of a street with {len(scene.boxes)} road users", found)
    save_picture(draw_birds_eye(scene.points, found, title="Simulated street", extent=(-30, -20, 30, 20)), out)
    print_note(f"Drew {out}. For a scan of your own: pillarkit detect FILE --picture")
