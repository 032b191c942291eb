"""Networks for NPU and GPU toolchains, with their calibration data and a measure of what was lost."""

from pillarkit.export.agreement import Agreement, compare_boxes
from pillarkit.export.calibration import canvases, load_scans
from pillarkit.export.folder import Export, export_model
from pillarkit.export.targets import TARGETS

__all__ = ["TARGETS", "Agreement", "Export", "canvases", "compare_boxes", "export_model", "load_scans"]
