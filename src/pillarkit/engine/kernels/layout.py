"""The memory that a plan runs in.

Maps are never stored densely. The `arena` holds one row of channels for each cell that was computed, and a map is a
grid in `index` that gives each cell's row. A row number times GROUP is its offset in the arena. The arena starts with
a row of zeros, which is the padding and the empty canvas; biases and backgrounds follow, then from `first_active` on
the rows of the current scan. So a cell is active exactly if its number is at least `first_active`.
For each row of each map, `spans` bounds the columns that may be active, so that the rest is never looked at.
"""

from typing import NamedTuple

import numpy as np

from pillarkit._cpu.simd import CACHE_LINE
from pillarkit._cpu.target import LANES, UNIT

GROUP = CACHE_LINE  # channels are padded to a multiple of this
MARGIN = 12  # cells around each map in `index`, for padding and for tiles that hang over the edge

# A product keeps ROWS x PANEL results in registers, which leaves room for a row of weights and one input.
ROWS = 6
PANEL = LANES * (4 if UNIT.registers == 32 else 2)
# A product that skips zero inputs keeps one row of WIDE_PANEL results, and takes DEPTH_RUN inputs at a time.
WIDE_PANEL, DEPTH_RUN = 8 * LANES, 64
MAX_BLOCK = 192  # cells or tiles in one task

LOW, HIGH = 0, 1  # columns of `spans`; HIGH is one past the end
EMPTY_SPAN = (2**30, -(2**30))

# The kinds of step; 0 is a step that was never filled in.
INPUT_STEP, SUM, DIRECT, TILED, INTEGER, ROUND, BOUND = range(1, 8)

STEP = np.dtype(
    [
        ("kind", "i8"),
        ("scheme", "i8"),  # TILED: its index in SCHEMES
        ("integer", "i8"),  # TILED: whether the scheme works on integers
        ("block", "i8"),  # the most cells or tiles that one task takes
        ("height", "i8"),
        ("width", "i8"),
        ("map", "i8"),  # where cell (0, 0) of the output lies in `index`
        ("span", "i8"),  # where row 0 of the output lies in `spans`
        ("first_row", "i8"),  # the arena row of the output's first active cell
        ("channels", "i8"),  # padded, as are all widths here
        ("packed", "i8"),  # whether the output is stored as bytes
        ("row_size", "i8"),  # in the arena's elements
        ("first_active", "i8"),
        ("radius", "i8"),  # in a run on given cells, the step also computes those up to this far from them
        # Geometry, as in Taps. Sources have one shape, and `source_pitch` cells from row to row.
        ("step", "i8"),
        ("period", "i8"),
        ("source_pitch", "i8"),
        ("corner", "i8"),  # TILED: the first cell that a tile reads, relative to its own place
        # `reads[phases[first_phase + phase] : phases[first_phase + phase + 1]]` are the reads of a phase.
        ("first_phase", "i8"),
        ("first_source", "i8"),  # sources, as reads with no offset
        ("sources", "i8"),
        ("depth", "i8"),  # TILED, BOUND: the input channels. INTEGER: the GCD of the sources' channel counts
        ("skips_zeros", "i8"),  # DIRECT: whether most reads find the row of zeros
        ("skips_inputs", "i8"),  # DIRECT: whether its product looks for zeros within rows
        ("weights", "i8"),  # TILED: the offset of the transformed weights
        ("bias", "i8"),  # scales follow it for integer convolutions, and for a packed INPUT_STEP
        ("hidden", "i8"),  # channels before the projection, if there is one
        ("packed_hidden", "i8"),
        ("projection", "i8"),
        ("projection_bias", "i8"),
        # Each phase lists its work at `items[first_item + phase * capacity :]`, and counts it in `counts`.
        ("first_item", "i8"),
        ("capacity", "i8"),
        ("floor", "f4"),  # 0 for a ReLU, otherwise minus infinity
    ],
    align=True,
)

READ = np.dtype(
    [
        ("map", "i8"),  # the source's `map` plus the tap's offset
        ("span", "i8"),  # the source's `span` plus the tap's rows
        ("shift", "i8"),  # the tap's columns
        ("depth", "i8"),
        ("weights", "i8"),
    ]
)

# Columns of `items`: the place to add to a read's `map`, and the output's row or, for a tile, its place in `index`.
SOURCE_PLACE, TARGET = 0, 1


class Tables(NamedTuple):
    """What a plan fixes when a model is loaded. Kernels only read it."""

    steps: np.ndarray  # of STEP
    phases: np.ndarray  # where each phase's reads start
    reads: np.ndarray  # of READ
    weights: np.ndarray
    background: np.ndarray  # `index` for an empty scan


class ScanMemory(NamedTuple):
    """What the threads that run one scan share."""

    arena: np.ndarray
    maps: np.ndarray  # called `index` in the kernels
    spans: np.ndarray
    items: np.ndarray  # the cells or tiles that each phase has to compute
    counts: np.ndarray  # how many of them there are
    counters: np.ndarray  # for each step: the tasks that are done, then those claimed from each thread's share


class ThreadMemory(NamedTuple):
    """The scratch memory of one thread."""

    scratch: int  # an offset in the arena
    table: np.ndarray  # for each row of a product, the offsets of its input, start values and result
    offsets: np.ndarray
