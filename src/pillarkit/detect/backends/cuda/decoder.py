"""From head maps to boxes, by the rules of `detect.decoder`."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pillarkit._cpu.decode import LARGEST_LOG_SIZE
from pillarkit._triton import decode as kernels
from pillarkit._triton.iou import describe
from pillarkit._triton.jit import blocks, launch
from pillarkit._triton.nms import rank_scores, suppress
from pillarkit.detect.decoder import least_logit
from pillarkit.model import Description, Selection


class Rows(NamedTuple):
    """Each frame's boxes [frames, N, 7], scores and labels. A row with a negative score holds no box."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


class AnchorDecoder:
    def __init__(self, description: Description, selection: Selection, sides: tuple[int, int], device: torch.device):
        """`sides` are the rows and columns of the head's maps."""
        head = self._head = description.head
        self._selection, self._classes = selection, len(description.classes)
        (first, steps), boxes = description.anchor_lattice(*sides), head.anchor_boxes()
        boxes[:, :2] = first
        anchors = np.column_stack([boxes, np.hypot(boxes[:, 3], boxes[:, 4])])
        least = float(np.float32(least_logit(selection.score_threshold)))
        settings = *steps, head.direction_offset, least, selection.score_threshold, LARGEST_LOG_SIZE
        self._constants = [torch.tensor(np.array(values), device=device) for values in (anchors, settings)]

    def __call__(self, maps: dict[str, Tensor]) -> Rows:
        """The survivors of NMS, from maps with channels last."""
        head, selection = self._head, self._selection
        logits = maps[head.class_output]
        frames, rows, columns, _ = logits.shape
        best = logits.view(frames, -1, self._classes).nan_to_num(-math.inf, math.inf, -math.inf).amax(2)
        chosen = rank_scores(best)[:, : selection.max_candidates].int().sort(stable=True).values.contiguous()
        size = chosen.shape[1] * (self._classes if selection.per_class else 1)
        boxes, scores = (logits.new_empty(frames, size, *rest, dtype=torch.float32) for rest in ([7], []))
        found = Rows(boxes, scores, chosen.new_empty(frames, size))
        launch(
            kernels.decode,
            (blocks(size, kernels.BLOCK), frames),
            *(*found, chosen, logits, maps[head.box_output], maps.get(head.direction_output or "")),
            *(*self._constants, size, rows * columns, columns),
            ANCHORS=len(head.anchors),
            CLASSES=self._classes,
            PER_CLASS=selection.per_class,
            BLOCK=kernels.BLOCK,
        )
        return survivors(found, selection)


def survivors(found: Rows, selection: Selection) -> Rows:
    """What NMS leaves, best first."""
    limit = min(selection.max_boxes, found.scores.shape[1])
    kept, counts = suppress(
        describe(found.boxes),
        found.labels if selection.per_class else None,
        selection.nms_threshold,
        rank_scores(found.scores),
        (found.scores >= 0).sum(1, dtype=torch.int32),
        limit,
    )
    unused = torch.arange(limit, device=kept.device) >= counts[:, None]
    boxes = found.boxes.gather(1, kept[..., None].expand(-1, -1, 7))
    return Rows(boxes, found.scores.gather(1, kept).masked_fill_(unused, -1), found.labels.gather(1, kept))
