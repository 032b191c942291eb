"""What the second stage's network sees of a proposal, and what its outputs mean."""

import math

import numpy as np

from pillarkit._cpu.jit import kernel
from pillarkit.model import Refinement
from pillarkit.ops import roiaware_pool3d

# The outputs are seven box terms, then these two logits.
SCORE, FLIP, OUTPUTS = 7, 8, 9
TERM_UNIT = 0.1
_EVERY_POINT = 2**31 - 1


def input_channels(refinement: Refinement, classes: int) -> int:
    """Four for each height, the proposal's three log sizes, a flag for each class, and a one."""
    return 4 * refinement.cells[2] + 3 + classes + 1


def describe(
    refinement: Refinement, points: np.ndarray, boxes: np.ndarray, labels: np.ndarray, classes: int
) -> np.ndarray:
    """float32 ``[R, cells along, cells across, channels]``, all in each proposal's own frame.

    A cell with points gives a one and their mean's offset from its middle, which keeps detail finer than the cells.
    """
    regions = np.array(boxes, np.float32)
    regions[:, 3:6] = _region_sizes(refinement, boxes)
    means = roiaware_pool3d(regions, points, points, refinement.cells, _EVERY_POINT, "avg")
    out = np.zeros((*means.shape[:3], input_channels(refinement, classes)), np.float32)
    constants = np.column_stack([np.log(np.maximum(boxes[:, 3:6], 1e-3)), np.eye(classes)[labels], np.ones(len(boxes))])
    _describe_cells(means, regions, constants.astype(np.float32), out)
    return out


def encode_corrections(
    refinement: Refinement, proposals: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The seven terms that turn `proposals` into `boxes`, and whether each must then be turned round."""
    shift = ((boxes[:, 0] - proposals[:, 0]) + 1j * (boxes[:, 1] - proposals[:, 1])) * np.exp(-1j * proposals[:, 6])
    shifts = np.column_stack([shift.real, shift.imag, boxes[:, 2] - proposals[:, 2]])
    turn = boxes[:, 6] - proposals[:, 6]
    terms = [shifts * 2 / _region_sizes(refinement, proposals), np.log(boxes[:, 3:6] / proposals[:, 3:6])]
    return np.column_stack([*terms, (turn + math.pi / 2) % math.pi - math.pi / 2]) / TERM_UNIT, np.cos(turn) < 0


def apply_corrections(refinement: Refinement, proposals: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    terms = np.nan_to_num(outputs[:, :7] * TERM_UNIT).clip(-2, 2)
    shifts = terms[:, :3] * _region_sizes(refinement, proposals) / 2
    shift = (shifts[:, 0] + 1j * shifts[:, 1]) * np.exp(1j * proposals[:, 6])
    centers = proposals[:, :3] + np.column_stack([shift.real, shift.imag, shifts[:, 2]])
    yaws = proposals[:, 6] + terms[:, 6] + math.pi * (outputs[:, FLIP] > 0)
    sizes = proposals[:, 3:6] * np.exp(terms[:, 3:6])
    return np.column_stack([centers, sizes, (yaws + math.pi) % math.tau - math.pi]).astype(np.float32)


def _region_sizes(refinement: Refinement, boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 3:6] * refinement.growth + refinement.margin


@kernel
def _describe_cells(means: np.ndarray, regions: np.ndarray, constants: np.ndarray, out: np.ndarray) -> None:
    count, along, across, up, _ = means.shape
    for region in range(count):
        cos, sin = math.cos(regions[region, 6]), math.sin(regions[region, 6])
        for i in range(along):
            for j in range(across):
                for channel in range(constants.shape[1]):
                    out[region, i, j, 4 * up + channel] = constants[region, channel]
                for k in range(up):
                    x, y, z = means[region, i, j, k, 0], means[region, i, j, k, 1], means[region, i, j, k, 2]
                    if x == 0 and y == 0 and z == 0:
                        continue
                    x, y, z = x - regions[region, 0], y - regions[region, 1], z - regions[region, 2]
                    out[region, i, j, 4 * k] = 1
                    out[region, i, j, 4 * k + 1] = (
                        ((cos * x + sin * y) / regions[region, 3] * 2 + 1) * along - 2 * i - 1
                    )
                    out[region, i, j, 4 * k + 2] = (
                        ((cos * y - sin * x) / regions[region, 4] * 2 + 1) * across - 2 * j - 1
                    )
                    out[region, i, j, 4 * k + 3] = (z / regions[region, 5] * 2 + 1) * up - 2 * k - 1
