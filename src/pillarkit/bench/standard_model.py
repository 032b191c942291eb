"""The standard benchmark model: OpenPCDet's KITTI PointPillars with seeded weights.

Its boxes mean nothing, but it costs what trained weights cost: its batch norms are calibrated on a scan, and its class
bias lets as many anchors through.
"""

import math

import numpy as np

from pillarkit import ops
from pillarkit.model import Encoder, EncoderLayer, Model, PillarGrid
from pillarkit.model.graphs import GraphBuilder
from pillarkit.model.presets import openpcdet_kitti

_EPS = 1e-3
_CANDIDATES = 300


def standard_model(
    points: np.ndarray, *, widths: tuple[int, int, int] = (64, 128, 256), grid: PillarGrid | None = None
) -> Model:
    """Calibrated on `points`, ``[N, 4]``. Other `widths` or another `grid` give a model of the same build."""
    parts = openpcdet_kitti()
    grid = parts["grid"] = grid or parts["grid"]
    builder = _Builder()
    encoder, canvas = _encoder(builder.rng, points, grid, widths[0])

    name, values, branches = "canvas", canvas, []
    for block, (width, units) in enumerate(zip(widths, (4, 6, 6), strict=True)):
        for unit in range(units):
            name, values = builder.convolution(name, values, width, stride=1 if unit else 2)
        branches.append(builder.upsampling(name, values, 2 * widths[0], stride=2**block))
    joined = builder.node("Concat", [name for name, _ in branches], axis=1)

    channels = {"cls": 18, "box": 42, "dir": 12}
    for head, count in channels.items():
        weight = builder.weight((count, 6 * widths[0], 1, 1), 6 * widths[0] * (100 if head == "box" else 1))
        bias = np.zeros(count)
        if head == "cls":
            logits = sum(
                values @ part.T
                for (_, values), part in zip(branches, np.split(weight[:, :, 0, 0], 3, axis=1), strict=True)
            )
            best = np.sort(np.reshape(logits, (-1, 3)).max(axis=1))
            bias += math.log(0.1 / 0.9) - best[-_CANDIDATES - 1 : -_CANDIDATES + 1].mean()
        builder.node("Conv", [joined, weight, bias], output=head)

    return Model.assemble(builder.graph.model("canvas", widths[0], channels), encoder=encoder, **parts)


def _encoder(rng: np.random.Generator, points: np.ndarray, grid: PillarGrid, width: int) -> tuple[Encoder, np.ndarray]:
    cells = grid.cells()
    binned = ops.voxelize(points[:, :4], cells.voxel_size, cells.point_range, grid.max_points)
    features = ops.decorate(
        binned.voxels, binned.coords, binned.counts, cells.voxel_size, cells.point_range, layout="openpcdet"
    )
    weight = rng.normal(size=(width, 10)).astype(np.float32)
    hidden = features @ weight.T
    gamma, beta = rng.uniform(0.5, 1.5, width), rng.normal(0, 0.1, width)
    mean, variance = hidden.mean((0, 1)), hidden.var((0, 1))
    layer = EncoderLayer.with_batch_norm(weight, gamma=gamma, beta=beta, mean=mean, variance=variance, eps=_EPS)
    pillars = np.maximum((hidden.max(axis=1) - mean) / np.sqrt(variance + _EPS) * gamma + beta, 0).astype(np.float32)
    canvas = ops.scatter(pillars, binned.coords, cells.shape[1::-1], channels_last=True)
    return Encoder(features="openpcdet", layers=(layer,)), canvas


class _Builder:
    """Adds nodes, and computes their ``[rows, columns, channels]`` values as it goes to calibrate the next."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.graph = GraphBuilder()

    def weight(self, shape: tuple[int, ...], inputs: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) / math.sqrt(inputs)

    def node(self, operator: str, inputs: list[str | np.ndarray], output: str = "", **attributes: object) -> str:
        operands = [value if isinstance(value, str) else value.astype(np.float32) for value in inputs]
        return self.graph.node(operator, operands, output or f"{operator}_{len(self.graph.nodes)}", **attributes)

    def convolution(self, name: str, values: np.ndarray, width: int, stride: int) -> tuple[str, np.ndarray]:
        rows, columns, channels = values.shape
        weight, padded = self.weight((width, channels, 3, 3), 9 * channels), np.pad(values, ((1, 1), (1, 1), (0, 0)))
        taps = weight.transpose(2, 3, 1, 0).copy()
        result = sum(
            np.tensordot(padded[y : y + rows : stride, x : x + columns : stride], taps[y, x], 1)
            for y, x in np.ndindex(3, 3)
        )
        return self._normalise(
            self.node("Conv", [name, weight], pads=[1] * 4, strides=[stride] * 2), np.asarray(result)
        )

    def upsampling(self, name: str, values: np.ndarray, width: int, stride: int) -> tuple[str, np.ndarray]:
        rows, columns, channels = values.shape
        weight = self.weight((channels, width, stride, stride), channels)
        result = (
            np.tensordot(values, weight, 1).transpose(0, 3, 1, 4, 2).reshape(rows * stride, columns * stride, width)
        )
        return self._normalise(self.node("ConvTranspose", [name, weight], strides=[stride] * 2), result)

    def _normalise(self, name: str, values: np.ndarray) -> tuple[str, np.ndarray]:
        width: int = values.shape[2]
        gamma, beta = self.rng.uniform(0.5, 1.5, (width,)), self.rng.normal(0, 0.1, (width,))
        mean, variance = values.mean((0, 1)), values.var((0, 1))
        name = self.node("BatchNormalization", [name, gamma, beta, mean, variance], epsilon=_EPS)
        scale = gamma / np.sqrt(variance + _EPS)
        values *= scale.astype(np.float32)
        values += (beta - mean * scale).astype(np.float32)
        return self.node("Relu", [name]), np.maximum(values, 0, out=values)
