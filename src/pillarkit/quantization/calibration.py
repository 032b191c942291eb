"""How large each channel of each map gets on real scans."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pillarkit._cpu.threads import get_num_threads
from pillarkit.detect import Pillars
from pillarkit.engine.engine import Workspace
from pillarkit.engine.layers import Layer, Parts
from pillarkit.engine.plan import Plan, step_order


@dataclass(frozen=True)
class Activity:
    peaks: np.ndarray  # for each channel
    background: np.ndarray  # each channel's usual value for an empty scan
    cells: float  # active in an average scan


def measure_activity(heads: Parts, scans: Sequence[Pillars]) -> dict[Layer, Activity]:
    layers = step_order(heads)
    workspace = Workspace(Plan(heads, ()), (heads[0].channels, 0), get_num_threads())
    workspace.compute_backgrounds()
    peaks: list[list[np.ndarray]] = [[] for _ in layers]
    cells = np.zeros(len(layers))
    for scan in scans:
        for number, rows in enumerate(workspace.active_rows(scan.features, scan.coords)):
            peaks[number].append(rows.max(axis=0, initial=0))
            cells[number] += len(rows) / len(scans)

    activity = {}
    for number, layer in enumerate(layers):
        # One odd scan must not set the scale.
        peak = np.quantile(peaks[number], 0.9, axis=0)
        empty = workspace.background_sample(number)[:, : layer.channels]
        peak = np.maximum(peak[: layer.channels], empty.max(axis=0))
        activity[layer] = Activity(peak, np.median(empty, axis=0), cells[number])
    return activity
