"""Correcting the first stage's boxes and scores."""

import numpy as np

from pillarkit._cpu.voxelize import LARGEST_VALUE
from pillarkit.core.notes import InputError, Note
from pillarkit.model import Description, Refinement, Selection
from pillarkit.model.heads.decoding import Boxes
from pillarkit.refine.chain import Chain, read_chain
from pillarkit.refine.regions import OUTPUTS, apply_corrections, describe, final_scores, input_channels


def proposal_rules(description: Description) -> tuple[Refinement, Selection]:
    """Return the second stage, and the looser selection by which the first stage makes its proposals."""
    if description.refinement is None:
        raise InputError(Note("no-second-stage", "refine needs a model with a second stage"))
    refinement, selection = description.refinement, description.selection
    return refinement, selection.replace(
        score_threshold=min(selection.score_threshold, refinement.proposal_threshold),
        nms_threshold=max(selection.nms_threshold, refinement.proposal_overlap),
        max_boxes=max(selection.max_boxes, refinement.proposals),
    )


class Refiner:
    """Runs the second stage on the CPU. The model's score threshold applies to the final scores."""

    def __init__(self, description: Description) -> None:
        refinement, _ = proposal_rules(description)
        self._refinement, self._selection = refinement, description.selection
        self._classes, self._fields = len(description.classes), len(description.encoder.point_fields)
        channels = input_channels(refinement, self._classes)
        self._chain = Chain(read_chain(refinement.graph(), refinement.cells[:2], channels))
        if self._chain.outputs != OUTPUTS:
            raise ValueError(f"the second stage's network must have {OUTPUTS} outputs, got {self._chain.outputs}")
        self._decoder = description.decoder()
        # Load the kernels now, so that the first scan is as quick as the rest.
        self(np.ones((1, 3), np.float32), Boxes(np.ones((1, 7), np.float32), np.ones(1), np.zeros(1, np.intp)), 1)

    def __call__(self, points: np.ndarray, proposals: Boxes, threads: int, *, any_invalid: bool = False) -> Boxes:
        """Return the corrected boxes after a second NMS, best first."""
        if any_invalid and self._fields > 3:  # the encoder dropped these rows, whose x, y and z may be fine
            points = points[(np.abs(points[:, : self._fields]) <= LARGEST_VALUE).all(axis=1)]
        refinement = self._refinement
        outputs = self._chain(describe(refinement, points, proposals.boxes, proposals.labels, self._classes), threads)
        scores = final_scores(refinement, proposals.scores, outputs)
        kept = scores >= self._selection.score_threshold
        boxes = apply_corrections(refinement, proposals.boxes[kept], outputs[kept])
        return self._decoder.suppress(proposals.take(kept)._replace(boxes=boxes, scores=scores[kept]))
