"""Chooses the work of a step. Its active cells get arena rows, and are listed by phase or covered with tiles."""

from typing import Any

import numpy as np

from pillarkit._cpu.jit import inline, subroutine
from pillarkit._cpu.simd import load, lowest_bit, true_bits, where
from pillarkit.engine.kernels.layout import (
    EMPTY_SPAN,
    GROUP,
    HIGH,
    LOW,
    MARGIN,
    SOURCE_PLACE,
    TARGET,
    TILED,
    ScanMemory,
    Tables,
)
from pillarkit.engine.kernels.schemes import TILE_SIDES

RUN = 16  # cells that are looked at together; it is less than two margins, so a run may start at any cell


@inline
def widen_span(spans: np.ndarray, row: int, low: int, high: int) -> None:
    spans[row, LOW], spans[row, HIGH] = min(spans[row, LOW], low), max(spans[row, HIGH], high)


@inline
def larger_rows(index: np.ndarray, place: int, rows: Any) -> Any:
    """Return the larger of `rows` and the row numbers of the next RUN cells. Active cells have the largest."""
    own = load(index, place, RUN)
    return where(own > rows, own, rows)


@subroutine
def choose_work(step: Any, tables: Tables, memory: ScanMemory, cells: np.ndarray, use_cells: bool) -> None:
    """Activate the cells that read an active cell or, with `use_cells`, those near `cells` (y * width + x)."""
    index, spans = memory.maps, memory.spans
    for y in range(step.height):
        start = step.map + y * (step.width + 2 * MARGIN)
        for cell in range(start + spans[step.span + y, LOW], start + spans[step.span + y, HIGH]):
            index[np.uintp(cell)] = tables.background[np.uintp(cell)]
        spans[step.span + y, LOW], spans[step.span + y, HIGH] = EMPTY_SPAN
    if use_cells:
        _activate_cells(step, cells, memory)
    else:
        _activate_reached(step, tables.phases, tables.reads, memory)
    if step.kind == TILED:
        memory.counts[step.first_phase] = _lay_tiles(step, index, spans, memory.items)


@inline
def _activate_cells(step: Any, cells: np.ndarray, memory: ScanMemory) -> None:
    index, spans, items, counts = memory.maps, memory.spans, memory.items, memory.counts
    period, radius, row = step.period, step.radius, step.first_row
    for phase in range(period * period):
        counts[step.first_phase + phase] = 0
    for cell in cells:
        middle_y, middle_x = cell // step.width, cell % step.width
        low, high = max(middle_x - radius, 0), min(middle_x + radius + 1, step.width)
        for y in range(max(middle_y - radius, 0), min(middle_y + radius + 1, step.height)):
            widen_span(spans, step.span + y, low, high)
            for x in range(low, high):
                place = step.map + y * (step.width + 2 * MARGIN) + x
                if index[place] >= step.first_active:
                    continue
                phase = y % period * period + x % period
                item = step.first_item + phase * step.capacity + counts[step.first_phase + phase]
                items[item, SOURCE_PLACE] = (y // period * step.source_pitch + x // period) * step.step
                items[item, TARGET] = index[place] = row
                counts[step.first_phase + phase] += 1
                row += step.row_size // GROUP


@inline
def _activate_reached(step: Any, phases: np.ndarray, reads: np.ndarray, memory: ScanMemory) -> None:
    index, spans, items, counts = memory.maps, memory.spans, memory.items, memory.counts
    period, stride, first_active = step.period, step.step, step.first_active
    row, row_size = step.first_row, step.row_size // GROUP
    run_columns = strided_bits = 0
    reciprocal = -(-256 // stride)  # to divide a multiple of the stride in a run by it
    for bit in range(0, RUN, stride):
        run_columns, strided_bits = run_columns + 1, strided_bits | 1 << bit
    for phase in range(period * period):
        phase_y, phase_x = phase // period, phase % period
        own_reads = range(phases[step.first_phase + phase], phases[step.first_phase + phase + 1])
        item = first_item = step.first_item + phase * step.capacity
        for y in range(phase_y, step.height, period):
            source_y = y // period * stride
            low, high = EMPTY_SPAN
            for number in own_reads:
                read = reads[number]
                low = min(low, spans[read.span + source_y, LOW] - read.shift)
                high = max(high, spans[read.span + source_y, HIGH] - read.shift)
            first = (max(low, 0) + stride - 1) // stride
            stop = min((high + stride - 1) // stride, (step.width - phase_x + period - 1) // period)
            if first >= stop:
                continue
            place, target = source_y * step.source_pitch, step.map + y * (step.width + 2 * MARGIN) + phase_x
            for column in range(first, stop, run_columns):
                start = place + column * stride
                rows = load(index, reads[own_reads.start].map + start, RUN)
                for number in range(own_reads.start + 1, own_reads.stop):
                    rows = larger_rows(index, reads[number].map + start, rows)
                reached = (
                    true_bits(rows >= first_active) & strided_bits & ((1 << min((stop - column) * stride, RUN)) - 1)
                )
                while reached:
                    offset = lowest_bit(reached)
                    reached &= reached - 1
                    cell = target + (column + (offset * reciprocal >> 8)) * period
                    items[np.uintp(item), SOURCE_PLACE] = start + offset
                    items[np.uintp(item), TARGET] = index[np.uintp(cell)] = row
                    item += 1
                    row += row_size
            widen_span(spans, step.span + y, first * period + phase_x, (stop - 1) * period + phase_x + 1)
        counts[step.first_phase + phase] = item - first_item


@inline
def _lay_tiles(step: Any, index: np.ndarray, spans: np.ndarray, items: np.ndarray) -> int:
    """Cover the active cells with strips of tiles, each from the first uncovered column. Return the tile count."""
    side, period, pitch, item = TILE_SIDES[step.scheme], step.period, step.width + 2 * MARGIN, step.first_item
    for y in range(0, step.height, side):
        x, stop = EMPTY_SPAN
        for row in range(step.span + y, step.span + y + side):
            x, stop = min(x, spans[row, LOW]), max(stop, spans[row, HIGH])
        while x < stop:
            rows = load(index, step.map + y * pitch + x, RUN)
            for below in range(1, side):
                rows = larger_rows(index, step.map + (y + below) * pitch + x, rows)
            active = true_bits(rows >= step.first_active)
            if not active:
                x += RUN
                continue
            x += lowest_bit(active)
            x -= x % period
            items[item, SOURCE_PLACE] = (y // period * step.source_pitch + x // period) * step.step
            items[item, TARGET] = step.map + y * pitch + x
            item += 1
            x += side
    return item - step.first_item
