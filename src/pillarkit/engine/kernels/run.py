"""The entry points: place the pillars, run steps on any number of threads, and read the heads."""

import numpy as np

from pillarkit._cpu.jit import kernel
from pillarkit._cpu.simd import load, lowest_bit, splat, store, true_bits
from pillarkit.engine.kernels.atomics import increment, wait_for
from pillarkit.engine.kernels.bounds import bound_cells, round_cells
from pillarkit.engine.kernels.compute import (
    TaskMemory,
    add_cells,
    convolve_bytes,
    convolve_cells,
    convolve_tiles,
    project,
    store_group,
)
from pillarkit.engine.kernels.layout import (
    BOUND,
    DIRECT,
    EMPTY_SPAN,
    GROUP,
    HIGH,
    INPUT_STEP,
    INTEGER,
    LOW,
    MARGIN,
    ROUND,
    ROWS,
    SUM,
    TILED,
    ScanMemory,
    Tables,
    ThreadMemory,
)
from pillarkit.engine.kernels.reach import RUN, choose_work, larger_rows, widen_span

COUNTER_SPACING = 8  # each counter has a cache line of its own


@kernel
def place_pillars(
    steps: np.ndarray,
    features: np.ndarray,
    coords: np.ndarray,
    stale: np.ndarray,
    arena: np.ndarray,
    index: np.ndarray,
    spans: np.ndarray,
    scratch: int,
) -> None:
    """Remove the previous scan's pillars, at `stale`, from the canvas, and place the new ones."""
    canvas, channels = steps[0], features.shape[1]
    pitch = canvas.width + 2 * MARGIN
    for pillar in range(len(stale)):
        index[canvas.map + stale[pillar, 1] * pitch + stale[pillar, 2]] = 0
    for y in range(canvas.span, canvas.span + canvas.height):
        spans[y, LOW], spans[y, HIGH] = EMPTY_SPAN
    for pillar in range(len(coords)):
        row = canvas.first_row * GROUP + pillar * canvas.row_size
        index[canvas.map + coords[pillar, 1] * pitch + coords[pillar, 2]] = row // GROUP
        widen_span(spans, canvas.span + coords[pillar, 1], coords[pillar, 2], coords[pillar, 2] + 1)
        for channel in range(0, canvas.channels, GROUP):
            if channel + GROUP <= channels:
                values = load(features, pillar * channels + channel, GROUP)
            else:
                for lane in range(GROUP):
                    arena[scratch + lane] = features[pillar, channel + lane] if channel + lane < channels else 0
                values = load(arena, scratch, GROUP)
            if canvas.packed:
                values = values * load(arena, canvas.bias + canvas.channels + channel, GROUP)
            store_group(arena, row, channel, values, canvas.packed)


@kernel
def run_steps(
    first: int,
    stop: int,
    cells: np.ndarray,
    use_cells: bool,
    thread: int,
    threads: int,
    tables: Tables,
    memory: ScanMemory,
    private: ThreadMemory,
) -> None:
    """Run ``steps[first:stop]``. Every thread calls this, with its own `thread` and `private`, and claims tasks.

    A thread waits only for tasks that another has begun, so a thread may start late or not at all. A step's first
    task chooses the work of the next step. Results do not depend on how cells are divided into tasks.
    """
    steps, phases, reads, counts, counters = tables.steps, tables.phases, tables.reads, memory.counts, memory.counters
    task_memory = TaskMemory(tables.weights, memory.arena, memory.maps, private)
    for number in range(first - 1, stop):
        step = steps[number]
        computes = number >= first and step.kind != INPUT_STEP
        most = 0
        phase_count = step.period * step.period if computes and step.kind != TILED else int(computes)
        for phase in range(phase_count):
            most = max(most, counts[step.first_phase + phase])
        blocks = (most + step.block - 1) // step.block
        if phase_count == 1:
            blocks = min((blocks + threads - 1) // threads * threads, (most + ROWS - 1) // ROWS)
        tasks = 1 + blocks * phase_count

        done, helped = number * (counters.shape[1] * COUNTER_SPACING), 0
        while helped < threads:
            # A thread's own tasks cover the same part of the map in every step, so their input is in its cache.
            owner = (thread + helped) % threads
            first_own = 1 + (tasks - 1) * owner // threads if owner else 0
            task = first_own + increment(counters, done + (1 + owner) * COUNTER_SPACING)
            if task > (tasks - 1) * (owner + 1) // threads:
                helped += 1
                continue
            if task > 0:
                block, phase = divmod(task - 1, phase_count)
                count = counts[step.first_phase + phase]
                groups, listed = (count + ROWS - 1) // ROWS, step.first_item + phase * step.capacity
                begin, end = groups * block // blocks * ROWS, min(groups * (block + 1) // blocks * ROWS, count)
                own = memory.items[listed + begin : listed + end]
                own_reads = reads[phases[step.first_phase + phase] : phases[step.first_phase + phase + 1]]
                if step.kind == SUM:
                    add_cells(step, own_reads, own, task_memory)
                elif step.kind == DIRECT:
                    convolve_cells(step, own_reads, own, task_memory)
                elif step.kind == INTEGER:
                    convolve_bytes(step, own_reads, own, task_memory)
                elif step.kind == TILED:
                    sources = reads[step.first_source : step.first_source + step.sources]
                    convolve_tiles(step, sources, own, task_memory)
                elif step.kind == ROUND:
                    round_cells(own_reads[0], own, task_memory)
                if step.kind == BOUND:
                    bound_cells(step, own_reads[0], own, task_memory)
                elif step.hidden:
                    project(step, own, task_memory)
            elif number + 1 < stop:
                choose_work(steps[number + 1], tables, memory, cells, use_cells)
            increment(counters, done)
        wait_for(counters, done, tasks)


@kernel
def mark_cells(
    start: int,
    stop: int,
    terms: np.ndarray,
    arena: np.ndarray,
    index: np.ndarray,
    spans: np.ndarray,
    everywhere: bool,
    padding: np.ndarray,
    limit: float,
    marks: np.ndarray,
) -> None:
    """Mark the cells of rows `start` to `stop` where the terms' sum, plus `padding`, reaches `limit` in a channel.

    The background is looked at only if `everywhere`. `marks` starts all false.
    """
    width, channels = terms[0].width, terms[0].channels
    for y in range(start, stop):
        low, high = (0, width) if everywhere else EMPTY_SPAN
        for term in range(len(terms)):
            low, high = min(low, spans[terms[term].span + y, LOW]), max(high, spans[terms[term].span + y, HIGH])
        for first in range(low, high, RUN):
            start = y * (width + 2 * MARGIN) + first
            rows = load(index, terms[0].map + start, RUN)
            for term in range(1, len(terms)):
                rows = larger_rows(index, terms[term].map + start, rows)
            wanted = (-1 if everywhere else true_bits(rows >= terms[0].first_active)) & (
                1 << min(high - first, RUN)
            ) - 1
            while wanted:
                offset, reached = lowest_bit(wanted), False
                wanted &= wanted - 1
                for channel in range(0, channels, GROUP):
                    total = load(padding, channel, GROUP)
                    for term in range(len(terms)):
                        row = index[np.uintp(terms[term].map + start + offset)]
                        total = total + load(arena, row * GROUP + channel, GROUP)
                    reached |= true_bits(total >= limit) != 0
                marks[y, first + offset] = reached


@kernel
def sum_terms(terms: np.ndarray, arena: np.ndarray, index: np.ndarray, cells: np.ndarray, out: np.ndarray) -> None:
    width, channels = terms[0].width, terms[0].channels
    for number, cell in enumerate(cells):
        place = cell // width * (width + 2 * MARGIN) + cell % width
        for channel in range(0, channels, GROUP):
            total = splat(0, GROUP)
            for term in range(len(terms)):
                total = total + load(arena, index[terms[term].map + place] * GROUP + channel, GROUP)
            store(out, number * channels + channel, total)
