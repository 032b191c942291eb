"""Timing and tables shared by the benchmarks."""

import os
import statistics
import subprocess
import sys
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


def brief_ms(call: Callable[[], object], seconds: float = 0.2) -> float:
    """For calls of any length: up to 100 samples in that time after a warm-up, or the first call if it is longer."""
    first = median_ms(call, samples=1, warmups=0)
    samples = min(100, int(seconds * 1e3 / first))
    return median_ms(call, samples=samples, warmups=0) if samples else first


def side_by_side(*calls: Callable[[], object], seconds: float = 0.15, rounds: int = 3) -> list[float]:
    """Median milliseconds over at least that time and those rounds, taking turns so that all meet the same machine."""
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while len(times[0]) < rounds or time.perf_counter() < end:
        for call, taken in zip(calls, times, strict=True):
            taken.append(median_ms(call, samples=1, warmups=0))
    return [statistics.median(taken) for taken in times]


def python(*arguments: object, **variables: object) -> bytes:
    """The output of a new interpreter, with these environment variables added."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr.decode()}")
    return done.stdout


def versus(ours: float, theirs: float) -> str:
    """Our time, and in brackets theirs over ours."""
    ratio = theirs / ours
    return f"{_format(ours)} ({ratio:,.{2 if ratio < 2 else 1 if ratio < 100 else 0}f}x)"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it is measured."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(_format(cell) for cell in row) + " |", flush=True)


def _format(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.3g}" if cell < 99.95 else f"{cell:,.0f}"
    return str(cell)
