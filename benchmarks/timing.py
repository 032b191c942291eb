"""Timing and tables shared by the benchmarks."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

SHARED = Path(os.environ.get("PILLARKIT_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def median_ms(call: Callable[[], object], *, samples: int = 30, warmups: int = 3) -> float:
    for _ in range(warmups):
        call()
    times = []
    for _ in range(samples):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it is measured."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(_format(cell) for cell in row) + " |", flush=True)


def _format(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.3g}" if cell < 100 else f"{cell:,.0f}"
    return str(cell)
