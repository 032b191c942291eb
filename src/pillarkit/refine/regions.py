"""The inputs of the second stage's network, and the meaning of its outputs.

Functions that take a `library`, numpy or torch, serve the CPU, the GPU and training alike. They accept any leading
axes, and make no tensor from Python values, which a CUDA graph could not capture.
"""

import math
from typing import Any

import numpy as np

from pillarkit._cpu.jit import kernel
from pillarkit.core.cloud import MAX_POINTS
from pillarkit.model import Refinement
from pillarkit.ops import roiaware_pool3d

# The outputs are seven box terms, then these two logits.
SCORE, FLIP, OUTPUTS = 7, 8, 9
_SMALLEST_SIDE = 0.1  # metres; an int8 network takes a smaller box to have this size
_TERM_UNIT, _LARGEST_TERM, _LARGEST_LOGIT = 0.1, 2, 30


def input_channels(refinement: Refinement, classes: int) -> int:
    """Count the inputs: four for each height cell, three log sizes, a one-hot class, and a constant 1."""
    return 4 * refinement.cells[2] + 3 + classes + 1


def without_negative_values(refinement: Refinement, classes: int) -> np.ndarray:
    """Return an invertible matrix that the network's input can be multiplied by to leave no value below 0."""
    matrix, sizes = np.eye(input_channels(refinement, classes), dtype=np.float32), 4 * refinement.cells[2]
    for occupied in range(0, sizes, 4):
        matrix[occupied, occupied + 1 : occupied + 4] = 1  # offsets run from -1 to 1
    matrix[-1, sizes : sizes + 3] = -math.log(_SMALLEST_SIDE)
    return matrix


def describe(
    refinement: Refinement, points: np.ndarray, boxes: np.ndarray, labels: np.ndarray, classes: int
) -> np.ndarray:
    """Compute the network's input, float32 ``[R, cells along, cells across, channels]``, in each proposal's frame.

    An occupied cell holds a 1 and the offset of its points' mean from its centre, which keeps detail within the cell.
    """
    boxes = np.asarray(boxes, np.float32)
    regions = regions_of(refinement, boxes)
    means = roiaware_pool3d(regions, points, points, refinement.cells, MAX_POINTS, "avg")
    out = np.zeros((*means.shape[:3], input_channels(refinement, classes)), np.float32)
    _describe_cells(means, regions, proposal_channels(boxes, labels[:, None] == np.arange(classes)), out)
    return out


def regions_of(refinement: Refinement, proposals: Any, library: Any = np) -> Any:
    """Return the enlarged boxes whose points the network sees."""
    return library.concatenate(
        [proposals[..., :3], _region_sizes(refinement, proposals, library), proposals[..., 6:]], -1
    )


def proposal_channels(proposals: Any, is_class: Any, library: Any = np) -> Any:
    """Return the last input channels, which are the same in every cell. `is_class` is bool ``[..., classes]``."""
    sizes = library.log(proposals[..., 3:6].clip(min=1e-3))
    return library.concatenate([sizes, is_class, library.ones_like(sizes[..., :1])], -1)


def encode_corrections(
    refinement: Refinement, proposals: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the seven regression targets from `proposals` to `boxes`, and whether each heading must be flipped."""
    shifts = turned(boxes[:, :3] - proposals[:, :3], -proposals[:, 6])
    turn = boxes[:, 6] - proposals[:, 6]
    terms = [shifts * 2 / _region_sizes(refinement, proposals, np), np.log(boxes[:, 3:6] / proposals[:, 3:6])]
    return np.column_stack([*terms, (turn + math.pi / 2) % math.pi - math.pi / 2]) / _TERM_UNIT, np.cos(turn) < 0


def term_units(refinement: Refinement, proposals: np.ndarray) -> np.ndarray:
    """Return ``[R, 6]`` factors from the first terms to a shift in a proposal's sides, and to log size ratios."""
    shifts = _region_sizes(refinement, proposals, np) / (2 * proposals[:, 3:6])
    return _TERM_UNIT * np.column_stack([shifts, np.ones_like(shifts)])


def apply_corrections(refinement: Refinement, proposals: Any, outputs: Any, library: Any = np) -> Any:
    """Apply the network's `outputs` to `proposals`, and return the corrected boxes."""
    terms = library.nan_to_num(outputs[..., :7] * _TERM_UNIT).clip(-_LARGEST_TERM, _LARGEST_TERM)
    shifts = turned(terms[..., :3] * _region_sizes(refinement, proposals, library) / 2, proposals[..., 6], library)
    sizes = proposals[..., 3:6] * library.exp(terms[..., 3:6])
    yaws = proposals[..., 6:] + terms[..., 6:]
    yaws = library.where(outputs[..., FLIP, None] > 0, yaws + math.pi, yaws)
    return library.concatenate([proposals[..., :3] + shifts, sizes, (yaws + math.pi) % math.tau - math.pi], -1)


def final_scores(refinement: Refinement, proposal_scores: Any, outputs: Any, library: Any = np) -> Any:
    """Return the weighted geometric mean of the two stages' scores."""
    second = 1 / (1 + library.exp(-library.nan_to_num(outputs[..., SCORE]).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)))
    return proposal_scores ** (1 - refinement.score_weight) * second**refinement.score_weight


def turned(vectors: Any, angles: Any, library: Any = np) -> Any:
    """Rotate vectors ``[..., 3]`` about z, from +x towards +y."""
    x, y, cos, sin = vectors[..., 0], vectors[..., 1], library.cos(angles), library.sin(angles)
    return library.stack([x * cos - y * sin, x * sin + y * cos, vectors[..., 2]], -1)


def _region_sizes(refinement: Refinement, proposals: Any, library: Any) -> Any:
    grown = proposals[..., 3:6] * refinement.growth
    return library.stack([grown[..., axis] + margin for axis, margin in enumerate(refinement.margin)], -1)


@kernel
def _describe_cells(means: np.ndarray, regions: np.ndarray, constants: np.ndarray, out: np.ndarray) -> None:
    """Fill the zeroed `out`. Pooling leaves the mean of an empty cell at exactly 0."""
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
