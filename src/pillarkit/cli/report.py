"""Detections and lists of scans, printed for people."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pillarkit.cli.console import print_table, printable

if TYPE_CHECKING:
    from pillarkit.detect import Detections

_CAUSES = ("invalid", "out of range", "over the pillar cap", "in full pillars")
_MAX_RUNS = 12


def print_detections(title: str, found: "Detections") -> None:
    objects = "1 object" if len(found) == 1 else f"{len(found)} objects"
    print(f"{printable(title)}: {objects} in {found.timings['total']:.1f} ms")
    if len(found):
        header = ("class", "score", "x", "y", "z", "length", "width", "height", "yaw (deg)")
        rows = (
            (
                each.name,
                *(f"{value:.2f}" for value in (each.score, *each.box[:6])),
                f"{math.degrees(each.box[6]):.0f}",
                *(() if each.velocity is None else (f"{value:.1f}" for value in each.velocity)),
            )
            for each in found
        )
        print_table(header if found.velocities is None else (*header, "vx (m/s)", "vy"), rows)
    dropped = ", ".join(f"{count:,} {cause}" for count, cause in zip(found.dropped, _CAUSES, strict=True) if count)
    print(f"  {found.points:,} points in {found.pillars:,} pillars" + (f"; left out: {dropped}" if dropped else ""))
    if found.own_vehicle_boxes:
        print(f"  boxes left out as the sensor's own vehicle: {found.own_vehicle_boxes}")
    if found.tilt is not None:
        angle = math.degrees(math.acos(min(found.tilt[2, 2], 1)))
        print(f"  the boxes stand on the ground, which is tilted by {angle:.1f} degrees in this frame")
    print("  " + ", ".join(f"{stage} {taken:.1f} ms" for stage, taken in found.timings.items() if stage != "total"))


class ScanList:
    """Counts some of a job's scans, and names them as runs such as ``000003 to 000017``."""

    def __init__(self) -> None:
        self.count = 0
        self._runs: list[tuple[str, str]] = []
        self._listed = 0
        self._next_number = -1

    def add(self, number: int, name: str) -> None:
        """`number` is the scan's place in the job."""
        self.count += 1
        if number == self._next_number:
            self._runs[-1] = (self._runs[-1][0], name)
        elif len(self._runs) < _MAX_RUNS:
            self._runs.append((name, name))
        else:
            return
        self._listed += 1
        self._next_number = number + 1

    def __str__(self) -> str:
        runs = ", ".join(first if first == last else f"{first} to {last}" for first, last in self._runs)
        return runs if self._listed == self.count else f"{runs} and {self.count - self._listed:,} more"


@contextlib.contextmanager
def progress_bar(total: int, done: int = 0, *, wanted: bool) -> Iterator[Callable[[], None]]:
    """Show a progress bar, and give the function that advances it. It is not `wanted` among printed results."""
    if not (wanted and total > 1 and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), "scans", progress.TimeRemainingColumn())
    with progress.Progress(
        *columns, console=Console(stderr=True, soft_wrap=True), refresh_per_second=2, redirect_stdout=False
    ) as bar:
        scans = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(scans)
