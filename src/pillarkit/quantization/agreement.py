"""How well one model's boxes agree with another's on the same scans."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pillarkit import ops
from pillarkit.detect import Detections

MATCH_IOU = 0.5
CONFIDENT_SCORE = 0.5
_SAME = 3e-3


@dataclass(frozen=True)
class Agreement:
    """The result of `compare_boxes`. Print it for a summary. A match has the same class and a BEV IoU over 0.5.

    Attributes:
        scans, boxes: The number of scans, and of the reference's boxes.
        matched, extra: How many of those boxes the other model found, and how many more it found.
        confident, confident_matched: As `boxes` and `matched`, among those that score at least 0.5.
        mean_iou, mean_score_change: The mean 3D IoU of the matches, and their mean absolute change in score.
        largest_difference: The largest difference in any coordinate, size, yaw or score of a match.
    """

    scans: int
    boxes: int
    matched: int
    extra: int
    confident: int
    confident_matched: int
    mean_iou: float
    mean_score_change: float
    largest_difference: float

    @property
    def same(self) -> bool:
        """Whether the boxes are equal but for rounding."""
        return self.matched == self.boxes and not self.extra and self.largest_difference < _SAME

    def __str__(self) -> str:
        scans = "1 scan" if self.scans == 1 else f"{self.scans} scans"
        new = f"{self.extra} {'is' if self.extra == 1 else 'are'} new"
        if not self.boxes:
            return f"The float model finds nothing in {scans}, so there is nothing to compare; {new}."
        if self.same:
            return f"All {self.boxes} boxes in {scans} are the float model's, to within {self.largest_difference:.0e}."
        return (
            f"{self.matched} of the float model's {self.boxes} boxes in {scans} are found again "
            f"({self.matched / self.boxes:.1%}), among them {self.confident_matched} of the {self.confident} that "
            f"score {CONFIDENT_SCORE} or more; {new}. Matches have a mean 3D IoU of "
            f"{self.mean_iou:.3f}, and their scores move by {self.mean_score_change:.3f} on average."
        )


def compare_boxes(reference: Iterable[Detections], other: Iterable[Detections]) -> Agreement:
    """Match each box of `reference`, best first, with the unmatched box of `other` that overlaps it most."""
    scans = extra = 0
    scores, found, pairs = [], [], []
    for ours, theirs in zip(reference, other, strict=True):
        overlaps = ops.iou_bev(ours.boxes, theirs.boxes) * (ours.names[:, None] == theirs.names)
        scans, extra = scans + 1, extra + len(theirs)
        for row, overlap in enumerate(overlaps):
            scores.append(ours.scores[row])
            found.append(overlap.max(initial=0) > MATCH_IOU)
            if found[-1]:
                column = overlap.argmax()
                overlaps[:, column], extra = 0, extra - 1
                box, match = ours.boxes[row], theirs.boxes[column]
                change, turn = (
                    abs(ours.scores[row] - theirs.scores[column]),
                    math.remainder(box[6] - match[6], math.tau),
                )
                largest = max(np.abs(box - match)[:6].max(), abs(turn), change)
                pairs.append((ops.iou_3d(box[None], match[None]).item(), change, largest))
    confident, table = np.array(scores) >= CONFIDENT_SCORE, np.array(pairs or [(0, 0, 0)], float)
    return Agreement(
        scans=scans,
        boxes=len(scores),
        matched=len(pairs),
        extra=extra,
        confident=int(confident.sum()),
        confident_matched=int(np.array(found, bool)[confident].sum()),
        mean_iou=float(table[:, 0].mean()),
        mean_score_change=float(table[:, 1].mean()),
        largest_difference=float(table[:, 2].max()),
    )
