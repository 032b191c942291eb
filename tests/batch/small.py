"""A small model and a few scans for it."""

import functools

from pillarkit.bench.standard_model import standard_model
from pillarkit.model import PillarGrid
from pillarkit.simulate import simulate_scan


@functools.cache
def scan(seed):
    return simulate_scan(seed, beams=16, columns=500).points


@functools.cache
def small_model(seed=0):
    grid = PillarGrid(pillar_size=(0.32, 0.32), point_range=(-20.48, -10.24, -3, 20.48, 10.24, 1))
    return standard_model(scan(seed), widths=(16, 16, 32), grid=grid)


def write_scans(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        scan(seed).tofile(folder / f"{number:06d}.bin")
    return folder


def contents(folder):
    """Every file but the journal, by relative name."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".pillarkit-journal")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
