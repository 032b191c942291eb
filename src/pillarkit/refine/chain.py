"""Runs a chain of convolutions over many small dense maps, using the engine's matrix products."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx

from pillarkit._cpu.blocks import aligned_floats
from pillarkit._cpu.threads import run_range
from pillarkit.engine.graph import read_graph
from pillarkit.engine.kernels.chains import PRODUCT, run_byte_products, run_products
from pillarkit.engine.kernels.layout import ROWS
from pillarkit.engine.layers import Convolution, Input, Layer, Sum, in_order
from pillarkit.engine.weights import WeightPacker, pad_channels, padded

_MAPS = ROWS  # maps in one batch, so that a layer with 1 x 1 outputs still fills the product's rows

_Product = tuple[Callable[..., None], np.ndarray, dict[str, float]]  # its kernel, its table and its PRODUCT fields


def read_chain(network: onnx.ModelProto, shape: tuple[int, int], channels: int) -> list[Layer]:
    """List the layers of a second stage's network, starting with its input."""
    source = Input(shape=shape, bias=np.zeros(channels, np.float32))
    layers = in_order(read_graph(network, source, [network.graph.output[0].name])[0])
    is_chain = [layer.sources for layer in layers[1:]] == [(layer,) for layer in layers[:-1]]
    if not is_chain or source.byte_scale or not all(map(_is_plain, layers[1:])):
        raise ValueError("the second stage's network must be a chain of plain convolutions")
    if layers[-1].shape != (1, 1):
        raise ValueError(f"the second stage's network must end in one cell, got {layers[-1].shape}")
    return layers


def _is_plain(layer: Layer) -> bool:
    if isinstance(layer, Sum):  # it may only round its source to bytes
        return layer.byte_scale is not None and not layer.bias.any()
    return all(len(taps.phases) == 1 and np.all(np.diff(taps.offsets) == 1) for taps in layer.taps)


class Chain:
    """Runs the layers of `read_chain` on maps ``[R, rows, columns, channels]``."""

    def __init__(self, layers: list[Layer]) -> None:
        self.outputs, self._layers = layers[-1].channels, layers
        # The arena holds each layer's constants, then each layer's maps inside a border of zeros.
        constants = [pad_channels(_constants(layer)).ravel() for layer in layers]
        self._constants, biases = np.concatenate(constants), np.cumsum([0, *map(len, constants)])
        self._border = max(-taps.offsets[0] for layer in layers for taps in layer.taps)
        self._shapes = [(_MAPS, *(side + 2 * self._border for side in own.shape), _row_size(own)) for own in layers]
        self._starts = np.cumsum([len(self._constants), *(padded(math.prod(shape)) for shape in self._shapes)])

        packer = WeightPacker()
        products = [own for number in range(1, len(layers)) for own in self._products(number, biases[number], packer)]
        self._runs = []
        for run, group in itertools.groupby(products, key=lambda product: product[0]):
            _, tables, fields = zip(*group, strict=True)
            records = np.array([tuple(own.get(name, 0) for name in PRODUCT.names or ()) for own in fields], PRODUCT)
            records["first"] = np.cumsum([0, *map(len, tables)])[:-1]
            self._runs.append((run, np.concatenate(tables).astype(np.int64), records))
        self._weights = packer.pack()
        self._idle: list[np.ndarray] = []

    def _offsets(self, number: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        cells = np.ix_(np.arange(_MAPS), rows + self._border, columns + self._border, np.arange(1))
        return self._starts[number] + np.ravel_multi_index(cells, self._shapes[number]).ravel()

    def _products(self, number: int, bias: int, packer: WeightPacker) -> Iterator[_Product]:
        """Yield a layer's products. The inputs of one row of its kernel lie side by side in the map."""
        layer, source = self._layers[number], self._layers[number - 1]
        (down, across), (rows, columns) = layer.taps, map(np.arange, layer.shape)
        results, left = self._offsets(number, rows, columns), columns * across.step + across.offsets[0]
        inputs = [self._offsets(number - 1, rows * down.step + offset, left) for offset in down.offsets]
        fields: dict[str, float] = {
            "cells": math.prod(layer.shape),
            "depth": len(across.offsets) * _row_size(source),
            "width": padded(layer.channels),
            "bias": bias,
            "floor": 0 if layer.relu else -np.inf,
        }
        if not isinstance(layer, Convolution):
            yield run_byte_products, np.column_stack([results, *inputs]).ravel(), fields
            return
        weight = pad_channels(layer.weights[0], 2)
        matrices = list(weight.reshape(len(weight), -1, weight.shape[3]))
        if layer.weight_scales is not None:
            fields |= {"matrix": packer.add_bytes(matrices), "pieces": len(inputs), "packed": bool(layer.byte_scale)}
            yield run_byte_products, np.column_stack([results, *inputs]).ravel(), fields
            return
        for row, matrix in enumerate(matrices):
            floor = fields["floor"] if row == len(matrices) - 1 else -np.inf
            table = np.column_stack([inputs[row], results if row else np.full_like(results, bias), results])
            yield run_products, table, fields | {"matrix": packer.add_matrix(matrix), "floor": floor}

    def __call__(self, maps: np.ndarray, threads: int) -> np.ndarray:
        out = np.empty((len(maps), self.outputs), np.float32)

        def run(start: int, stop: int) -> None:
            for first, count, arena in self._batches(maps, start, stop):
                out[first : first + count] = self._maps(arena, -1)[:count, 0, 0]

        run_range(run, len(maps), grain=3, threads=threads)
        return out

    def peaks(self, maps: np.ndarray) -> list[np.ndarray]:
        """Return the largest value in each channel of each layer of a float network, or 0."""
        peaks = [np.zeros(layer.channels, np.float32) for layer in self._layers]
        for _, count, arena in self._batches(maps, 0, len(maps)):
            for number, peak in enumerate(peaks):
                np.maximum(peak, self._maps(arena, number)[:count].max(axis=(0, 1, 2)), out=peak)
        return peaks

    def _maps(self, arena: np.ndarray, number: int) -> np.ndarray:
        layer, shape, border = self._layers[number], self._shapes[number], self._border
        maps = arena[self._starts[:-1][number] :][: math.prod(shape)].reshape(shape)
        return maps[:, border : border + layer.shape[0], border : border + layer.shape[1], : layer.channels]

    def _batches(self, maps: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """Run the network on one batch after another. Yield its first map, its size, and the arena with its results."""
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = aligned_floats(self._starts[-1])
            arena[: len(self._constants)], arena[len(self._constants) :] = self._constants, 0
        inputs = self._maps(arena, 0)
        for first in range(start, stop, _MAPS):
            count = min(_MAPS, stop - first)
            inputs[:count] = maps[first : first + count]
            for run, table, products in self._runs:
                run(arena, count, table, products, self._weights)
            yield first, count, arena
        self._idle.append(arena)


def _row_size(layer: Layer) -> int:
    return padded(layer.channels) // (4 if layer.byte_scale else 1)


def _constants(layer: Layer) -> np.ndarray:
    if isinstance(layer, Sum):
        return np.array(layer.scales, np.float32)
    if isinstance(layer, Convolution) and layer.weight_scales is not None:
        return np.array([layer.bias, layer.weight_scales * (layer.sources[0].byte_scale or 1)], np.float32)
    return layer.bias[None].astype(np.float32)
