"""Detections as a table for people."""

import math
from typing import TYPE_CHECKING

from pillarkit.cli.console import print_table, printable

if TYPE_CHECKING:
    from pillarkit.detect import Detections

_CAUSES = ("invalid", "out of range", "over the pillar cap", "in full pillars")


def print_detections(title: str, found: "Detections") -> None:
    print(f"{printable(title)}: {len(found)} object{'s' * (len(found) != 1)} in {found.timings['total']:.1f} ms")
    if len(found):
        rows = (
            (name, f"{score:.2f}", *(f"{value:.2f}" for value in box[:6]), f"{math.degrees(box[6]):.0f}")
            for name, score, box in zip(found.names.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
        )
        print_table(("class", "score", "x", "y", "z", "length", "width", "height", "yaw (deg)"), rows)
    dropped = ", ".join(f"{count:,} {cause}" for count, cause in zip(found.dropped, _CAUSES, strict=True) if count)
    print(f"  {found.points:,} points in {found.pillars:,} pillars" + (f"; left out: {dropped}" if dropped else ""))
    print("  " + ", ".join(f"{stage} {taken:.1f} ms" for stage, taken in found.timings.items() if stage != "total"))
