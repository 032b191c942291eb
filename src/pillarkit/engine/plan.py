"""Turns layers into the tables that the kernels run. `kernels/layout.py` describes the tables."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pillarkit._cpu.blocks import untouched_zeros
from pillarkit._cpu.target import IS_ARM, LANES
from pillarkit.engine.background import Kinds, background_kinds
from pillarkit.engine.heads import layers_near_candidates
from pillarkit.engine.kernels import layout
from pillarkit.engine.kernels.compute import tile_scratch
from pillarkit.engine.kernels.layout import DEPTH_RUN, GROUP, MARGIN, MAX_BLOCK, PANEL, ROWS, WIDE_PANEL
from pillarkit.engine.kernels.schemes import LARGEST_SUM, PRODUCTS, SCHEMES
from pillarkit.engine.layers import Convolution, Input, Layer, Parts, Rounded, Sum, UpperBound, in_order, refuse_layer
from pillarkit.engine.weights import WeightPacker, pad_channels, padded

# Work in one task. Where the weights fit the second-level cache, few tiles keep their products there too. Where
# they do not, each task streams them from memory, and many tiles share that cost.
_CACHED_WEIGHT_BYTES = 600_000
_FEW_TILES, _MANY_TILES, _PROJECTED_CELLS = 4 * ROWS, 10 * ROWS, 16 * ROWS


class Branch(NamedTuple):
    """Steps that run only near candidates. The last ones are `terms`, which sum to `columns` of the box outputs."""

    steps: slice
    terms: slice
    columns: range


class ExecutionPlan:
    """The steps of one network on one grid: the canvas, the body, the score terms, then each branch of box outputs.

    With `bounds`, those take the place of the score terms, which become `exact_scores` and run only at candidates.

    Attributes:
        constants: The start of every arena. Its backgrounds are still to be computed, at the cells in `examples`.
        background_cells: The part of `Tables.background` that is not all zero.
        background_peak: An upper bound on the class logits of an empty scan.
        examples: For each step, the first row of its background and one cell for each row of it.
    """

    def __init__(self, score_terms: Parts, branches: Sequence[Parts], bounds: Parts | None = None) -> None:
        if bounds:
            score_terms, branches = bounds, [tuple(replace(term) for term in score_terms), *branches]
        terms, near = sum(branches, score_terms), layers_near_candidates(score_terms, branches)
        radii = {layer: radius for own in near for layer, radius in own.items()}
        layers = [layer for layer in step_order(terms) if layer not in radii]
        self.score_steps = slice(len(layers) - len(score_terms), len(layers))
        self.score_channels = score_terms[0].channels
        self.box_channels = -self.score_channels if bounds else 0
        self.branches: list[Branch] = []
        for own_terms, own in zip(branches, near, strict=True):
            stop, columns = len(layers) + len(own), range(self.box_channels, self.box_channels + own_terms[0].channels)
            self.branches.append(Branch(slice(len(layers), stop), slice(stop - len(own_terms), stop), columns))
            self.box_channels = columns.stop
            layers += own
        self.exact_scores = self.branches.pop(0) if bounds else None
        self.steps = np.zeros(len(layers), layout.STEP)
        self.item_count, self.span_count, self.scratch_size, self.most_pieces = 0, 0, GROUP, 1
        self.background_peak = math.inf
        self.examples: list[tuple[int, np.ndarray]] = []

        self._step = dict(zip(layers, self.steps, strict=True))
        self._packer = WeightPacker()
        self._reads: list[tuple[int, ...]] = []
        self._phases: list[int] = []
        self._biases: list[tuple[int, np.ndarray]] = []
        self._constant_size = max(padded(layer.channels) for layer in layers)  # the row of zeros
        starts = np.cumsum([0, *(math.prod(side + 2 * MARGIN for side in layer.shape) for layer in layers)])
        self._background = untouched_zeros(starts[-1], np.int32)
        self.background_cells = slice(starts[1], starts[self.score_steps.stop])

        kinds = background_kinds(layers[: self.score_steps.stop])
        # Pillars reach nearly every cell of a deep head, so large tiles waste little there.
        deep_head = {layer for term in score_terms for layer in (term, *term.sources) if any(radii.values())}
        for layer, start in zip(layers, starts, strict=False):
            self._add_map(layer, start, kinds.get(layer))
            self._add_step(layer, at_candidates=layer in radii, large_tiles=layer in deep_head)
            self._step[layer]["radius"] = radii.get(layer, 0)
        read_later = {source for layer in radii for source in layer.sources if source not in radii}
        self.rows = self._share_rows(layers, kept={*terms, *read_later})
        reads, phases = np.array(self._reads, layout.READ), np.array(self._phases, np.int64)
        self.tables = layout.Tables(self.steps, phases, reads, self._packer.pack(), self._background)
        self.constants = np.zeros(self._constant_size, np.float32)
        for offset, bias in self._biases:
            self.constants[offset : offset + len(bias)] = bias
        del self._step

    def _reserve_constants(self, size: int) -> int:
        self._constant_size += size
        return self._constant_size - size

    def _add_bias(self, layer: Layer) -> int:
        values = [layer.bias]
        if isinstance(layer, Input) and layer.scales is not None:
            values.append(layer.scales)
        elif isinstance(layer, Convolution) and layer.weight_scales is not None:
            values.append(layer.weight_scales * (layer.sources[0].byte_scale or 1))
        return self._add_constants(*values)

    def _add_constants(self, *rows: np.ndarray) -> int:
        constants = pad_channels(np.array(rows)).reshape(-1)
        self._biases.append((self._reserve_constants(len(constants)), constants))
        return self._biases[-1][0]

    def _add_map(self, layer: Layer, start: int, kinds: tuple[Kinds, ...] | None) -> None:
        step, (height, width), channels = self._step[layer], layer.shape, padded(layer.channels)
        step["height"], step["width"], step["channels"] = height, width, channels
        packed = layer.byte_scale is not None and not (isinstance(layer, Convolution) and layer.projection)
        row_size = padded(channels // 4) if packed else channels
        step["packed"], step["row_size"] = packed, row_size
        step["map"] = start + MARGIN * (width + 2 * MARGIN) + MARGIN
        cells = np.ndarray((height + 2 * MARGIN, width + 2 * MARGIN), np.int32, self._background[start:])
        if kinds and layer.sources:
            rows, columns = kinds
            examples = (rows.examples[:, None] * width + columns.examples).reshape(-1)
            first = self._reserve_constants(len(examples) * row_size) // GROUP
            kind = rows.of_position[:, None] * len(columns.examples) + columns.of_position
            cells[MARGIN:-MARGIN, MARGIN:-MARGIN] = first + kind * (row_size // GROUP)
            self.examples.append((first, examples))
        step["span"], self.span_count = self.span_count + MARGIN, self.span_count + len(cells)

    def _add_step(self, layer: Layer, at_candidates: bool, large_tiles: bool) -> None:
        step, period = self._step[layer], len(layer.taps[0].phases)
        step["block"], step["period"], step["step"] = MAX_BLOCK, period, layer.taps[0].step
        step["bias"], step["floor"] = self._add_bias(layer), 0 if layer.relu else -np.inf
        match layer:
            case Input():
                step["kind"] = layout.INPUT_STEP
            case Sum():
                step["kind"] = layout.ROUND if isinstance(layer, Rounded) else layout.SUM
                self._add_reads(layer, with_weights=True)
            case UpperBound():
                self._add_bound(layer)
            case Convolution():
                if at_candidates or (scheme := _choose_scheme(layer, large_tiles)) is None:
                    self._add_direct(layer)
                else:
                    self._add_tiled(layer, scheme)
            case _:
                refuse_layer(layer)

    def _add_reads(self, layer: Sum | Convolution, with_weights: bool) -> None:
        """List the source cells that each phase of the layer reads, and reserve room to list its work."""
        step, period = self._step[layer], len(layer.taps[0].phases)
        step["source_pitch"] = layer.sources[0].shape[1] + 2 * MARGIN
        step["first_item"], step["capacity"] = self.item_count, math.prod(-(-side // period) for side in layer.shape)
        self.item_count += int(step["capacity"]) * period**2
        step["first_phase"] = len(self._phases)
        for row_taps, column_taps in itertools.product(layer.taps[0].phases, layer.taps[1].phases):
            self._phases.append(len(self._reads))
            reads = list(itertools.product(row_taps, column_taps, range(len(layer.sources))))
            weights = [0] * len(reads)
            if isinstance(layer, Sum):
                weights = [self._packer.add_vector(scales) for scales in layer.scales]
            elif with_weights:
                matrices = [layer.weights[number][y, x] for (_, y), (_, x), number in reads]
                if _is_integer(layer):
                    weights[0] = self._packer.add_bytes(matrices)
                else:
                    panel = WIDE_PANEL if step["skips_inputs"] else PANEL
                    weights = [self._packer.add_matrix(matrix, panel) for matrix in matrices]
            for ((dy, _), (dx, _), number), offset in zip(reads, weights, strict=True):
                source = self._step[layer.sources[number]]
                cells = source["map"] + dy * step["source_pitch"] + dx
                self._reads.append((cells, source["span"] + dy, dx, source["channels"], offset))
        self._phases.append(len(self._reads))

    def _add_direct(self, layer: Convolution) -> None:
        step = self._step[layer]
        step["kind"], step["skips_inputs"] = layout.DIRECT, _skips_inputs(layer)
        self._add_reads(layer, with_weights=True)
        if _is_integer(layer):
            depths = [padded(source.channels) for source in layer.sources]
            step["kind"], step["depth"] = layout.INTEGER, math.gcd(*depths)
            taps = math.prod(max(map(len, taps.phases)) for taps in layer.taps)
            self.most_pieces = max(self.most_pieces, taps * sum(depths) // math.gcd(*depths))
        if layer.projection:
            matrix, packed = layer.projection.weights[0][0, 0], layer.byte_scale is not None
            step["block"], step["hidden"], step["packed_hidden"] = _PROJECTED_CELLS, padded(len(layer.bias)), packed
            step["projection"] = self._packer.add_bytes([matrix]) if packed else self._packer.add_matrix(matrix)
            step["projection_bias"] = self._add_bias(layer.projection)
            self.scratch_size = max(self.scratch_size, int(step["block"] * step["hidden"]))
        else:
            step["skips_zeros"] = any(isinstance(source, Input) for source in layer.sources)

    def _add_bound(self, layer: UpperBound) -> None:
        assert layer.projection is not None
        assert layer.weight_scales is not None
        step, projection = self._step[layer], layer.projection
        self._add_reads(layer, with_weights=True)
        step["kind"], step["block"] = layout.BOUND, _PROJECTED_CELLS
        step["depth"], step["hidden"] = map(padded, layer.weights[0].shape[2:])
        step["bias"] = self._add_constants(np.zeros_like(layer.bias), layer.weight_scales, layer.bias)
        step["projection"] = self._packer.add_matrix(projection.weights[0][0, 0])
        step["projection_bias"] = self._add_constants(projection.bias, layer.gains)
        self.scratch_size = max(self.scratch_size, int(step["block"] * step["hidden"]))

    def _add_tiled(self, layer: Convolution, scheme: int) -> None:
        step, sources = self._step[layer], [self._step[source] for source in layer.sources]
        self._add_reads(layer, with_weights=False)
        depth = int(sum(source["channels"] for source in sources))
        step["kind"], step["scheme"], step["depth"] = layout.TILED, scheme, depth
        step["integer"] = SCHEMES[scheme].integer
        step["corner"] = min(layer.taps[0].offsets) * step["source_pitch"] + min(layer.taps[1].offsets)
        step["first_source"], step["sources"] = len(self._reads), len(sources)
        self._reads += [(source["map"], source["span"], 0, source["channels"], 0) for source in sources]
        step["weights"] = self._packer.add_tiled(layer.weights, SCHEMES[scheme])
        cached = (4 >> step["integer"]) * PRODUCTS[scheme] * depth * step["channels"] <= _CACHED_WEIGHT_BYTES
        step["block"] = _FEW_TILES if cached else _MANY_TILES
        scratch = tile_scratch(PRODUCTS[scheme], int(step["block"]), depth, int(step["channels"]))
        self.scratch_size = max(self.scratch_size, scratch)

    def _share_rows(self, layers: list[Layer], kept: set[Layer]) -> int:
        """Reserve arena rows for every cell of each map, and reuse the rows of maps that are no longer read."""
        last_reader = {source: layer for layer in layers for source in layer.sources}
        sizes: list[int] = []
        free: list[int] = []
        slots = {}
        for layer in layers:
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            slot = slots[layer] = free.pop()
            sizes[slot] = max(sizes[slot], math.prod(layer.shape) * int(self._step[layer]["row_size"]) // GROUP)
            done = dict.fromkeys(
                source for source in layer.sources if last_reader[source] is layer and source not in kept
            )
            free += [slots[source] for source in done]
        starts = np.cumsum([self._constant_size // GROUP, *sizes])
        if starts[-1] >= 2**31:
            raise ValueError(
                f"the network's maps must fit in 128 GiB, but need {starts[-1] / 2**24:,.0f} on this range"
            )
        self.steps["first_row"] = [starts[slots[layer]] for layer in layers]
        self.steps["first_active"] = starts[0]
        return int(starts[-1])


def step_order(terms: Parts) -> list[Layer]:
    return [layer for layer in in_order(terms) if layer not in terms] + list(terms)


def _is_integer(layer: Convolution) -> bool:
    return layer.weight_scales is not None


def _skips_inputs(layer: Convolution) -> bool:
    """Decide whether to use `multiply_nonzero`. It needs one load for each multiply-add, too many for ARM."""
    return (
        not IS_ARM
        and not _is_integer(layer)
        and padded(len(layer.bias)) % WIDE_PANEL == 0
        and all(source.relu and padded(source.channels) % DEPTH_RUN == 0 for source in layer.sources)
    )


def _suits_integer_tiles(layer: Convolution) -> bool:
    """Check that no sum overflows in an integer scheme, and that the inputs fill whole 16-bit vectors."""
    weights = np.concatenate(layer.weights, axis=2)
    largest = 127 * max(weights.clip(0).sum(axis=(0, 1, 2)).max(), (-weights).clip(0).sum(axis=(0, 1, 2)).max())
    return largest <= LARGEST_SUM and all(padded(source.channels) % (2 * LANES) == 0 for source in layer.sources)


def _choose_scheme(layer: Convolution, large_tiles: bool) -> int | None:
    """Choose the layer's Winograd scheme, if one is faster. On the canvas, skipping empty cells saves more."""
    if all(isinstance(source, Input) for source in layer.sources):
        return None
    integer = _is_integer(layer)
    weights = padded(len(layer.bias)) * sum(padded(source.channels) for source in layer.sources)
    for number, scheme in enumerate(SCHEMES):
        pays = weights >= scheme.min_weights or (large_tiles and not integer)
        if scheme.integer == integer and all(map(scheme.fits, layer.taps)) and pays:
            return None if integer and not _suits_integer_tiles(layer) else number
    return None
