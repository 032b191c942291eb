"""The operators as one would write them in PyTorch or with Shapely, for those that no library has on the CPU."""

import numpy as np
import shapely
import torch
from torch import Tensor

from benchmarks.scans import KITTI_SIZE


def decorate(voxels: Tensor, coords: Tensor, counts: Tensor, extent: tuple) -> Tensor:
    xyz, size, low = voxels[..., :3], torch.tensor(KITTI_SIZE), torch.tensor(extent[:3])
    mean, centre = xyz.sum(1) / counts[:, None], coords.flip(1) * size + (size / 2 + low)
    features = torch.cat([voxels, xyz - mean[:, None], xyz - centre[:, None]], 2)
    features *= (torch.arange(32) < counts[:, None])[..., None]
    return features


def scatter(features: Tensor, coords: Tensor, sides: tuple[int, int]) -> Tensor:
    canvas = features.new_zeros(features.shape[1], sides[0] * sides[1])
    canvas[:, (coords[:, 1] * sides[1] + coords[:, 2]).long()] = features.T
    return canvas.view(-1, *sides)


def dynamic_scatter(features: Tensor, coords: Tensor) -> Tensor:
    kept = coords[:, 0] >= 0
    cells, rows = (coords[kept, 1] * 1024 + coords[kept, 2]).unique(return_inverse=True)
    best = torch.full((len(cells), features.shape[1]), -torch.inf)
    return best.scatter_reduce(0, rows[:, None].expand(-1, features.shape[1]), features[kept], "amax")


def membership(points: Tensor, boxes: Tensor) -> Tensor:
    """bool [boxes, points], a few boxes at a time so that the temporaries stay in the cache."""
    columns, parts = points[:, :3].T.contiguous(), []
    for some in boxes.split(max(200_000 // len(points), 1)):
        x, y, z = (columns[axis] - some[:, axis, None] for axis in range(3))
        cos, sin, half = some[:, 6:].cos(), some[:, 6:].sin(), some[:, 3:6, None] / 2
        along, across = x * cos + y * sin, y * cos - x * sin
        parts.append((along.abs() < half[:, 0]) & (across.abs() < half[:, 1]) & (z.abs() <= half[:, 2]))
    return torch.cat(parts)


def points_in_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    found, first = membership(points, boxes).max(0)
    return first.where(found, -1)


def roipoint_pool3d(boxes: Tensor, points: Tensor, features: Tensor, samples: int) -> Tensor:
    """Every box must hold a point."""
    owners, members = membership(points, boxes).nonzero().T
    counts = owners.bincount()[:, None]
    chosen = members[counts.cumsum(0) - counts + torch.arange(samples) % counts]
    return torch.cat([points[chosen], features[chosen]], 2)


def _outlines(boxes: np.ndarray) -> np.ndarray:
    x, y, _, length, width, _, yaw = boxes.astype(float).T[..., None]
    corners = x + 1j * y + (length * [1, -1, -1, 1] + 1j * width * [1, 1, -1, -1]) / 2 * np.exp(1j * yaw)
    return shapely.polygons(np.stack([corners.real, corners.imag], 2))


def iou(boxes: np.ndarray, *, with_height: bool) -> np.ndarray:
    """Of every pair. Only those that Shapely's tree finds near one another are intersected."""
    outlines = _outlines(boxes)
    a, b = shapely.STRtree(outlines).query(outlines)
    shared, sizes = shapely.area(shapely.intersection(outlines[a], outlines[b])), shapely.area(outlines)
    if with_height:
        low, high = boxes[:, 2] - boxes[:, 5] / 2, boxes[:, 2] + boxes[:, 5] / 2
        shared, sizes = (
            shared * (np.minimum(high[a], high[b]) - np.maximum(low[a], low[b])).clip(0),
            sizes * boxes[:, 5],
        )
    result = np.zeros((len(boxes), len(boxes)), np.float32)
    result[a, b] = shared / (sizes[a] + sizes[b] - shared)
    return result


def nms(boxes: np.ndarray, scores: np.ndarray, threshold: float) -> np.ndarray:
    outlines = _outlines(boxes)
    tree, areas, alive, kept = shapely.STRtree(outlines), shapely.area(outlines), np.ones(len(boxes), bool), []
    for best in np.argsort(-scores):
        if alive[best]:
            kept.append(best)
            alive[best] = False
            near = tree.query(outlines[best])
            near = near[alive[near]]
            shared = shapely.area(shapely.intersection(outlines[best], outlines[near]))
            alive[near] = shared <= threshold * (areas[best] + areas[near] - shared)
    return np.array(kept)
