"""Average precision: KITTI's official protocol, and one in the LiDAR's frame for labels without a camera."""

from pillarkit.evaluation.folders import evaluate
from pillarkit.evaluation.frames import evaluate_frames
from pillarkit.evaluation.plots import plot_curves
from pillarkit.evaluation.report import Report

__all__ = ["Report", "evaluate", "evaluate_frames", "plot_curves"]
