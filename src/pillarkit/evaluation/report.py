"""The outcome of scoring."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pillarkit.core.checks import check_choice

FORMAT_VERSION = 1
OVERLAPS = ("strict", "loose")
METRIC_TITLES = {"bbox": "2D", "bev": "BEV", "3d": "3D", "aos": "Orientation"}
RECALL_SLOTS = {"R11": slice(0, None, 4), "R40": slice(1, None)}


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Average precision and what lies behind it. Printing it gives a table.

    Attributes:
        mode: "kitti" for the official protocol, or "lidar".
        difficulties: ("easy", "moderate", "hard"), or ("all",) in the LiDAR mode.
        curves: ``[class][overlap][metric]`` is the precision [difficulties, 41] at recall 0, 1/40, ... 1. The overlap
            is "strict" or "loose" and the metric "bbox" (KITTI only), "bev", "3d" or "aos" (if there are angles).
        iou: ``[class][overlap][metric]`` is the IoU that a match must exceed.
        objects: ``[class]`` is the number of labels that count at each difficulty. Where that is 0, so is the AP.
        frames: How many frames were scored.
        detections: How many detections they held.
        notes: Explanations of figures that are lower than expected.
    """

    mode: Literal["kitti", "lidar"]
    difficulties: tuple[str, ...]
    curves: dict[str, dict[str, dict[str, np.ndarray]]]
    iou: dict[str, dict[str, dict[str, float]]]
    objects: dict[str, list[int]]
    frames: int
    detections: int
    notes: tuple[str, ...]

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes that were scored."""
        return tuple(self.curves)

    @property
    def title(self) -> str:
        protocol = "Official KITTI" if self.mode == "kitti" else "LiDAR-frame"
        return f"{protocol} AP in percent: {self.frames:,} frames, {self.detections:,} detections"

    def ap(
        self,
        name: str,
        metric: str = "3d",
        difficulty: str | None = None,
        *,
        overlap: str = "strict",
        recall: str = "R40",
    ) -> float:
        """Return one AP in percent. The difficulty defaults to "moderate", or to "all" in the LiDAR mode."""
        difficulty = difficulty or self.difficulties[len(self.difficulties) // 2]
        check_choice("name", name, self.curves)
        check_choice("overlap", overlap, OVERLAPS)
        check_choice("metric", metric, self.curves[name][overlap])
        check_choice("difficulty", difficulty, self.difficulties)
        check_choice("recall", recall, RECALL_SLOTS)
        curve = self.curves[name][overlap][metric][self.difficulties.index(difficulty)]
        return float(100 * curve[RECALL_SLOTS[recall]].mean())

    def to_dict(self) -> dict[str, Any]:
        """Return plain values for JSON. "R11" and "R40" are ``[class][overlap][metric]``, one AP per difficulty."""
        figures = {
            recall: {
                name: {
                    overlap: {
                        metric: [self.ap(name, metric, d, overlap=overlap, recall=recall) for d in self.difficulties]
                        for metric in metrics
                    }
                    for overlap, metrics in overlaps.items()
                }
                for name, overlaps in self.curves.items()
            }
            for recall in RECALL_SLOTS
        }
        return {
            "format_version": FORMAT_VERSION,
            "mode": self.mode,
            "frames": self.frames,
            "detections": self.detections,
            "difficulties": list(self.difficulties),
            "objects": self.objects,
            "iou": self.iou,
            **figures,
            "notes": list(self.notes),
        }

    def table(self) -> str:
        """Return the APs as text, with a block for each class and a dash where there are no labels."""
        lines = [self.title]
        columns = [(recall, *level) for recall in ("R40", "R11") for level in enumerate(self.difficulties)]
        short = {"moderate": "mod.", "all": ""}
        for name, counts in self.objects.items():
            lines += ["", f"{name}: {' / '.join(f'{count:,}' for count in counts)} labels"]
            if not any(counts):
                continue
            titles = (f"{recall} {short.get(level, level)}".strip() for recall, _, level in columns)
            lines.append(f"{'IoU':>18}" + "".join(f"{title:>10}" for title in titles))
            for overlap in OVERLAPS:
                for metric, limit in self.iou[name][overlap].items():
                    if overlap == "loose" and limit == self.iou[name]["strict"][metric]:
                        continue
                    cells = (
                        f"{self.ap(name, metric, level, overlap=overlap, recall=recall):.2f}" if counts[index] else "-"
                        for recall, index, level in columns
                    )
                    lines.append(f"  {METRIC_TITLES[metric]:<12}{limit:.2f}" + "".join(f"{cell:>10}" for cell in cells))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return "\n\n".join([self.table(), *(f"Note: {note}" for note in self.notes)])
