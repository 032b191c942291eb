"""Choosing a step's work: its active cells get rows, and are listed by phase or covered with tiles."""

from typing import Any

import numpy as np

from pillarkit._cpu.jit import inline, subroutine
from pillarkit.engine.kernels.layout import GROUP, MARGIN, SOURCE_PLACE, TARGET, TILED
from pillarkit.engine.kernels.schemes import TILE_SIDES


@inline
def _copy(source: np.ndarray, start: int, target: np.ndarray, target_start: int, count: int) -> None:
    for cell in range(count):
        target[np.uintp(target_start + cell)] = source[np.uintp(start + cell)]


@inline
def _raise_line(line: np.ndarray, index: np.ndarray, start: int, count: int) -> None:
    for cell in range(count):
        line[np.uintp(cell)] = max(line[np.uintp(cell)], index[np.uintp(start + cell)])


@inline
def _clear_line(line: np.ndarray, count: int) -> None:
    for cell in range(count):
        line[np.uintp(cell)] = 0


@subroutine
def choose_work(
    step: Any,
    phases: np.ndarray,
    reads: np.ndarray,
    background: np.ndarray,
    index: np.ndarray,
    items: np.ndarray,
    counts: np.ndarray,
    line: np.ndarray,
    cells: np.ndarray,
    use_cells: bool,
) -> None:
    """Activate the cells that read an active cell or, with `use_cells`, those in `cells` (y * width + x)."""
    period, pitch, stride = step.period, step.width + 2 * MARGIN, step.step
    first_active, row_size, row = step.first_active, step.row_size // GROUP, step.first_row
    _copy(background, step.map, index, step.map, step.height * pitch)
    for phase in range(period * period):
        counts[step.first_phase + phase] = 0

    if use_cells:
        for cell in cells:
            y, x = cell // step.width, cell % step.width
            phase = y % period * period + x % period
            item = step.first_item + phase * step.capacity + counts[step.first_phase + phase]
            items[item, SOURCE_PLACE] = (y // period * step.source_pitch + x // period) * stride
            items[item, TARGET] = index[step.map + y * pitch + x] = row
            counts[step.first_phase + phase] += 1
            row += row_size
    else:
        for phase in range(period * period):
            phase_y, phase_x = phase // period, phase % period
            columns = (step.width - phase_x + period - 1) // period
            span = (columns - 1) * stride + 1
            item = first_item = step.first_item + phase * step.capacity
            for y in range(phase_y, step.height, period):
                place, target = y // period * stride * step.source_pitch, step.map + y * pitch + phase_x
                _clear_line(line, span)
                for number in range(phases[step.first_phase + phase], phases[step.first_phase + phase + 1]):
                    _raise_line(line, index, reads[number].map + place, span)
                for column in range(columns):
                    if line[np.uintp(column * stride)] >= first_active:
                        items[np.uintp(item), SOURCE_PLACE] = place + column * stride
                        items[np.uintp(item), TARGET] = index[np.uintp(target + column * period)] = row
                        item += 1
                        row += row_size
            counts[step.first_phase + phase] = item - first_item

    if step.kind == TILED:
        for phase in range(period * period):
            counts[step.first_phase + phase] = 0
        # Tiles lie in strips, and each starts at the first active column that is not yet covered.
        side, item = TILE_SIDES[step.scheme], step.first_item
        for y in range(0, step.height, side):
            _clear_line(line, step.width)
            for below in range(side):
                _raise_line(line, index, step.map + (y + below) * pitch, step.width)
            x = 0
            while x < step.width:
                if line[np.uintp(x)] < first_active:
                    x += 1
                    continue
                x -= x % period
                items[item, SOURCE_PLACE] = (y // period * step.source_pitch + x // period) * stride
                items[item, TARGET] = step.map + y * pitch + x
                item += 1
                x += side
        counts[step.first_phase] = item - step.first_item
