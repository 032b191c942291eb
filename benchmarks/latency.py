"""The slow scans, with and without another busy process, and the work that cannot be shared among threads.

python -m benchmarks.latency [tail] [serial]
"""

import contextlib
import subprocess
import sys
import time

import numba
import numpy as np

import pillarkit as pk
from benchmarks.scans import camera_view_scans, full_scans, typical_scan
from benchmarks.timing import SHARED, median_ms, print_table
from pillarkit.bench.peers import PEERS
from pillarkit.bench.standard_model import standard_model
from pillarkit.engine import SparseEngine
from pillarkit.engine.kernels import reach

CALLS, CORES = 300, 4


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def spread(call, scans, calls: int) -> str:
    times = np.array([median_ms(lambda n=n: call(scans[n % len(scans)]), samples=1, warmups=0) for n in range(calls)])
    return f"{times.mean():.1f} / {np.percentile(times, 99):.1f} / {times.max():.1f}"


def tail_rows():
    sensors = [pk.read(min(folder.iterdir())) for folder in sorted(SHARED.glob("data/other_sensors/val/*/points"))]
    standard, near = pk.Detector(standard_model(typical_scan())), camera_view_scans()
    pillars = standard.encode(near[0])
    peer = PEERS["openvino"](
        standard.model, pk.ops.scatter(pillars.features, pillars.coords, (496, 432))[None], standard.threads
    )
    for title, call, scans, calls in (
        ("Bundled, 3 full KITTI scans", pk.Detector(), full_scans(), CALLS),
        ("Bundled, a scan of each of 9 sensors", pk.Detector(), sensors, CALLS // 2),
        ("Standard, 48 camera-view scans", standard, near, CALLS // 2),
        ("Its network alone on OpenVINO", lambda _: peer(), near[:2], CALLS // 20),
    ):
        spread(call, scans, len(scans))
        alone = spread(call, scans, calls)
        with busy_process():
            yield title, alone, spread(call, scans, calls)


@numba.njit
def plan_step(number, tables, memory, no_cells):
    reach.choose_work(tables.steps[number], tables, memory, no_cells, False)


def serial_row(model, scans) -> list:
    """Time each step on one thread. One thread chooses the next step's cells while the others compute this one's."""
    detector = pk.Detector(model, threads=1)
    engine, totals = SparseEngine(detector.model), []
    for scan in scans:
        pillars = detector.encode(scan)
        with engine.run(pillars.features, pillars.coords, 1) as work:
            place = median_ms(
                lambda work=work, own=pillars: work._place(own.features, own.coords), samples=3, warmups=1
            )
            steps = []
            for number in range(1, work._plan.score_steps.stop):
                arguments = number, work._plan.tables, work._memory, np.empty(0, np.int64)
                plan = median_ms(lambda arguments=arguments: plan_step(*arguments), samples=3, warmups=1)
                start = time.perf_counter()
                work._run(number, number + 1, None, 1)
                steps.append((plan, (time.perf_counter() - start) * 1e3 - plan))
        plans, computes = np.array(steps).T
        waits = (plans[1:] - computes[:-1] / (CORES - 1)).clip(0).sum()
        totals.append((place + np.sum(steps), plans.sum(), place + plans[0] + waits))
    network, planning, serial = np.mean(totals, axis=0).tolist()
    return [network, f"{planning / network:.1%}", f"{serial / network:.1%}"]


def serial_rows():
    near = camera_view_scans()[::8]
    yield "Bundled, full scans", *serial_row(None, full_scans())
    yield "Bundled, camera view", *serial_row(None, near)
    yield "Standard, camera view", *serial_row(standard_model(typical_scan()), near)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["tail", "serial"]
    if "tail" in parts:
        print_table(("Mean / 99th percentile / slowest, ms", "Alone", "Beside a busy process"), tail_rows())
    if "serial" in parts:
        print_table(("Network on one thread", "ms", "Planning", f"Serial with {CORES} threads"), serial_rows())
