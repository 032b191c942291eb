"""RoI point pooling: copy the rows of each box's first points."""

import numpy as np

from pillarkit._cpu.blocks import allocate
from pillarkit._cpu.groups import unpack
from pillarkit._cpu.hits import BOX, LENGTH, search
from pillarkit._cpu.jit import kernel
from pillarkit._cpu.simd import fill_zeros
from pillarkit._cpu.threads import run_range
from pillarkit.core.kernel_inputs import Cells


@kernel
def _copy_rows(
    records: np.ndarray, points: np.ndarray, features: np.ndarray, pooled: np.ndarray, indices: np.ndarray
) -> None:
    at = 0
    while at < len(records):
        box, members, member = records[at + BOX], unpack(records, at)[2], 0
        for slot in range(pooled.shape[1]):
            row = pooled[box, slot]
            if len(members) == 0:
                indices[box, slot] = -1
                fill_zeros(row)
                continue
            indices[box, slot] = point = members[member]
            member = member + 1 if member + 1 < len(members) else 0
            row[0], row[1], row[2] = points[point, 0], points[point, 1], points[point, 2]
            source, target = features[point], row[3:]
            for channel in range(len(source)):
                target[channel] = source[channel]
        at += records[at + LENGTH]


def sample(rois: np.ndarray, points: np.ndarray, features: np.ndarray, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Return the sampled rows, in the type of `features`, and the index of the point in each row."""
    pooled = allocate((len(rois), cells.max_points, 3 + features.shape[1]), features.dtype)[0]
    indices = np.empty(pooled.shape[:2], np.int32)

    def share(start: int, stop: int) -> None:
        for records in search(rois, start, stop, points, cells):
            _copy_rows(records, points, features, pooled, indices)

    run_range(share, len(rois), grain=1_000_000 // (cells.max_points * (pooled.shape[2] + 32)))
    return pooled, indices
