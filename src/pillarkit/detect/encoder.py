"""The pillar encoder on the CPU: it turns points into one feature vector for each pillar."""

from dataclasses import dataclass

import numpy as np

from pillarkit._cpu import encode
from pillarkit._cpu.blocks import aligned_floats, allocate
from pillarkit._cpu.encode_layers import STRIP, Layers, encode_layers, feature_columns, make_scratch
from pillarkit._cpu.target import LANES
from pillarkit._cpu.threads import run_shares
from pillarkit._cpu.voxelize import bin_points
from pillarkit.core.checks import read_only
from pillarkit.core.cloud import MAX_POINTS
from pillarkit.core.features import DISTANCE, FROM_MEAN, LEADING_NORM, NEAR_HEIGHT, RAW, feature_table
from pillarkit.core.grid import Dropped
from pillarkit.model import Encoder, PillarGrid

_PILLARS_PER_THREAD = 100 * encode.BLOCK  # narrower vectors take longer over a pillar
_PILLAR_COST = 3  # a pillar's own work, counted in points
_CACHED_BYTES = 3 << 20  # the points of a larger scan are fetched ahead


@dataclass(frozen=True, eq=False)
class Pillars:
    """An encoded scan, with pillars in order of first appearance.

    Attributes:
        features: float32 ``[V, C]``.
        coords: int32 ``[V, 3]``, the cell as z, y, x.
        counts: int32 ``[V]``, the points that each pillar kept.
        dropped: How many points were left out, and why.
    """

    features: np.ndarray
    coords: np.ndarray
    counts: np.ndarray
    dropped: Dropped


class PillarEncoder:
    """An `Encoder`'s weights, laid out for the kernels."""

    def __init__(self, encoder: Encoder, grid: PillarGrid, max_pillars: int | None = None) -> None:
        self._grid, self._max_points, self._max_pillars = grid.cells(), grid.point_limit, max_pillars or MAX_POINTS
        self._slots = grid.slots
        self._fields, self._channels = len(encoder.point_fields), encoder.channels
        self._table = feature_table(encoder.features, encoder.point_fields)
        self._linear = is_linear(encoder, self._table[self._table[:, 0] != NEAR_HEIGHT])
        if self._linear:
            terms = linear_terms(encoder, self._table, self._grid.bounds[3, 2])
            registers = (0,) * (terms.shape[2] // LANES)
            self._terms = (registers, terms, min(self._fields, 4) - 1, _band_table(encoder, self._table))
        else:
            self._layers = _lay_out(encoder, self._table)

    def __call__(self, points: np.ndarray, threads: int) -> Pillars:
        """Encode checked float32 points whose first columns are the encoder's `point_fields`."""
        points = read_only(points)
        bins = bin_points(points, self._grid, self._max_points, self._max_pillars, self._fields, threads)
        counts, width = bins.counts, _whole_blocks(self._channels, None if self._linear else STRIP)
        out, _ = allocate((len(counts), width), np.float32)
        is_large = points.nbytes > _CACHED_BYTES
        cursors = np.empty(len(counts) if is_large else 0, np.int32)
        binned = (points, bins.coords, counts, bins.last, bins.previous, self._grid.bounds, self._slots, cursors)
        shared = np.empty((len(counts) if self._linear else 0, encode.SHARED), np.float32)

        def encode_share(share: int) -> None:
            start, stop = ends[share : share + 2]
            if self._linear:
                encode.encode_linear(start, stop, *binned, *self._terms, shared, out)
            else:
                scratch = make_scratch(self._layers, int(counts[start:stop].max(initial=0)))
                encode_layers(start, stop, *binned, self._layers, scratch, out)

        shares = min(max(len(counts) * (1 if self._linear else 8) // _PILLARS_PER_THREAD, 1), threads)
        ends = _share_ends(counts, shares, by_points=is_large or not self._linear)
        run_shares(encode_share, shares)
        return Pillars(np.ascontiguousarray(out[:, : self._channels]), bins.coords, counts, bins.dropped)


def _share_ends(counts: np.ndarray, shares: int, by_points: bool) -> list[int]:
    """Divide the pillars among threads. In merged sweeps, the first pillars hold most of the points."""
    if shares == 1 or not by_points:
        return [len(counts) * share // shares for share in range(shares + 1)]
    work = np.cumsum(counts + _PILLAR_COST, dtype=np.int64)
    return np.searchsorted(work, work[-1] * np.arange(shares + 1) // shares, side="right").tolist()


def _block(channels: int) -> int:
    """Choose how many channels the linear encoder computes at a time."""
    return encode.BLOCK // 2 if channels <= encode.BLOCK // 2 else encode.BLOCK


def _whole_blocks(channels: int, block: int | None = None) -> int:
    block = block or _block(channels)
    return -(-channels // block) * block


def _aligned_zeros(*shape: int) -> np.ndarray:
    array = aligned_floats(*shape)
    array.fill(0)
    return array


def is_linear(encoder: Encoder, table: np.ndarray) -> bool:
    return len(encoder.layers) == 1 and not np.isin(table[:, 0], (DISTANCE, LEADING_NORM, NEAR_HEIGHT)).any()


def linear_terms(encoder: Encoder, table: np.ndarray, centre_z: float) -> np.ndarray:
    """Regroup the layer's weights by three inputs: point minus centre, mean minus centre, and the centre."""
    weight, bias = np.array(encoder.layers[0].weight), np.array(encoder.layers[0].bias)
    padded = np.zeros((encode.POINT + max(len(encoder.point_fields), 4), _whole_blocks(len(bias))))
    terms = padded[:, : len(bias)]
    terms[encode.BIAS] = bias
    terms[encode.PADDED_FLOOR] = np.maximum(encoder.padding_floor or bias, 0)
    for (kind, column), weights in zip(table, weight.T, strict=True):
        if kind == NEAR_HEIGHT:
            continue
        terms[encode.POINT + column] += weights
        if kind == FROM_MEAN:
            terms[encode.MEAN + column] -= weights
        elif kind == RAW and column < 2:
            terms[encode.CENTRE + column] += weights
        elif kind == RAW and column == 2:
            terms[encode.BIAS] += weights * centre_z  # the same for every pillar
    width = _block(len(bias))
    blocks = _aligned_zeros(padded.shape[1] // width, len(padded), width)
    blocks[:] = padded.reshape(len(padded), -1, width).swapaxes(0, 1)
    return blocks


def _band_table(encoder: Encoder, table: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Tabulate the weighted sum of the height bands for `encode_linear`. Return None if there are no bands."""
    is_band = table[:, 0] == NEAR_HEIGHT
    if not is_band.any():
        return None
    steps, weights = table[is_band, 1], np.array(encoder.layers[0].weight).T[is_band]
    first_step = int(steps.min()) - 1
    values = np.zeros((steps.max() + 2 - first_step, _whole_blocks(encoder.channels)))
    np.add.at(values[:, : encoder.channels], steps - first_step, weights)
    rows = np.stack([values, np.diff(values, axis=0, append=0)], axis=1)
    width = _block(encoder.channels)
    blocks = aligned_floats(values.shape[1] // width, len(values), 2, width)
    blocks[:] = rows.reshape(len(values), 2, -1, width).transpose(2, 0, 1, 3)
    return blocks, first_step


def _lay_out(encoder: Encoder, table: np.ndarray) -> Layers:
    widths = np.array([len(encoder.point_fields), *(len(layer.bias) for layer in encoder.layers)])
    floor = np.maximum(np.array(encoder.padding_floor or (), np.float32), 0)
    most_inputs = max(len(layer.weight[0]) for layer in encoder.layers)
    weights = _aligned_zeros(len(encoder.layers), 1 + most_inputs, _whole_blocks(widths[1:].max(), STRIP))
    for rows, layer in zip(weights, encoder.layers, strict=True):
        rows[0, : len(layer.bias)] = layer.bias
        rows[1 : 1 + len(layer.weight[0]), : len(layer.bias)] = np.array(layer.weight).T
    return Layers(table, feature_columns(table, widths[0]), weights, widths, np.pad(floor, (0, -len(floor) % STRIP)))
