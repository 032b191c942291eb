"""From the chosen anchors of head maps to boxes and scores, in float64."""

import math

import numpy as np

from pillarkit._cpu.jit import inline, kernel

LARGEST_LOG_SIZE = 20.0  # keeps a wild box finite


@kernel
def decode(
    chosen: np.ndarray,
    cells: np.ndarray,
    logits: np.ndarray,
    regression: np.ndarray,
    anchors: np.ndarray,
    columns: int,
    steps: np.ndarray,
    direction_offset: float,
    threshold: np.float32,
    per_class: bool,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
) -> int:
    """Write a candidate for each of the `chosen` rows of `logits`, or for each of their classes, and return how many.

    Those that fail the threshold or are not finite are left out. `cells` and `regression` have a row for each cell that
    holds a chosen anchor. `anchors` are the boxes of the map's first cell, and `steps` lead from cell to cell.
    """
    count, row, per_cell, classes = 0, -1, len(anchors), logits.shape[1]
    for place, number in enumerate(chosen):
        row += place == 0 or number // per_cell != chosen[place - 1] // per_cell
        best = 0
        for label in range(1, classes):
            if logits[number, label] > logits[number, best] or math.isnan(logits[number, label]):
                best = label
        for label in range(classes):
            score = np.float32(1 / (1 + math.exp(-np.float64(logits[number, label]))))
            if score > threshold if per_class else label == best and score >= threshold:
                y, x = divmod(cells[row], columns)
                shift, own = (x * steps[0], y * steps[1]), number % per_cell
                scores[count], labels[count] = score, label
                count += _decode_box(regression[row], own, anchors, shift, direction_offset, boxes[count])
    return count


@inline
def _decode_box(
    terms: np.ndarray, own: int, anchors: np.ndarray, shift: tuple[float, float], offset: float, box: np.ndarray
) -> bool:
    """`terms` are a cell's box channels, then any direction channels. Returns whether the box is finite."""
    anchor, first, direction = anchors[own], 7 * own, 7 * len(anchors) + 2 * own
    diagonal = math.sqrt(anchor[3] * anchor[3] + anchor[4] * anchor[4])
    for axis in range(2):
        box[axis] = anchor[axis] + shift[axis] + terms[first + axis] * diagonal
    box[2] = anchor[2] + terms[first + 2] * anchor[5]
    for axis in range(3, 6):
        term = np.float64(terms[first + axis])
        box[axis] = anchor[axis] * math.exp(LARGEST_LOG_SIZE if term > LARGEST_LOG_SIZE else term)
    yaw = anchor[6] + terms[first + 6]
    if direction < len(terms):
        yaw = (yaw - offset) % math.pi + offset + math.pi * (terms[direction + 1] > terms[direction])
    box[6] = (yaw + math.pi) % (2 * math.pi) - math.pi
    finite = True
    for value in box:
        finite &= math.isfinite(value)
    return finite
