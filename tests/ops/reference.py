"""Slow, obvious versions of the operators, and seeded inputs for them."""

import numpy as np
import shapely
from shapely import affinity


def random_boxes(rng, count, extent=10.0, dtype=np.float32):
    centres = rng.uniform(-1, 1, (count, 3)) * (extent, extent, 1)
    return np.column_stack([centres, rng.uniform(0.5, 5, (count, 3)), rng.uniform(-7, 7, count)]).astype(dtype)


def polygons(boxes):
    upright = [(shapely.box(-dx / 2, -dy / 2, dx / 2, dy / 2), x, y, yaw) for x, y, _, dx, dy, _, yaw in boxes.tolist()]
    return np.array(
        [affinity.translate(affinity.rotate(box, yaw, (0, 0), use_radians=True), x, y) for box, x, y, yaw in upright]
    )


def overlaps(a, b, with_height=False, metric="iou"):
    a, b = np.asarray(a, float), np.asarray(b, float)
    shared = shapely.area(shapely.intersection(polygons(a)[:, None], polygons(b)[None]))
    size_a, size_b = (a[:, 3] * a[:, 4])[:, None], b[:, 3] * b[:, 4]
    if with_height:
        top = np.minimum((a[:, 2] + a[:, 5] / 2)[:, None], b[:, 2] + b[:, 5] / 2)
        bottom = np.maximum((a[:, 2] - a[:, 5] / 2)[:, None], b[:, 2] - b[:, 5] / 2)
        shared, size_a, size_b = shared * (top - bottom).clip(0), size_a * a[:, 5:6], size_b * b[:, 5]
    return shared / {"iou": size_a + size_b - shared, "iof": size_a, "intersection": 1}[metric]


def greedy(iou, scores, threshold, labels=None):
    kept = []
    for index in sorted(range(len(scores)), key=lambda i: -scores[i]):
        rivals = kept if labels is None else [k for k in kept if labels[k] == labels[index]]
        if not (iou[index, rivals] > threshold).any():
            kept.append(index)
    return kept


def cell_of_each_point(points, box, shape=(1, 1, 1), origin="center", margin=0.0):
    """The flat cell of each point, or -1, in the arithmetic of the inputs' type."""
    real = box.dtype.type
    if not (np.isfinite(box).all() and (box[3:6] > 0).all()):
        return np.full(len(points), -1)
    with np.errstate(all="ignore"):
        x, y, z = (points[:, :3] - box[:3]).T
        cos, sin = real(np.cos(float(box[6]))), real(np.sin(float(box[6])))
        u, v = x * cos + y * sin, y * cos - x * sin
        low, high = (real(0), box[5]) if origin == "bottom" else (-box[5] / 2, box[5] / 2)
        inside = (abs(u) < box[3] / 2 + real(margin)) & (abs(v) < box[4] / 2 + real(margin)) & (low <= z) & (z <= high)
        position = np.stack([u + box[3] / 2, v + box[4] / 2, z - low], axis=1) * (np.array(shape, real) / box[3:6])
        index = np.nan_to_num(np.floor(position)).clip(0, np.array(shape) - 1).astype(int)
    return np.where(inside, np.ravel_multi_index(index.T, shape), -1)


def membership(points, boxes, origin="center", margin=0.0):
    inside = [cell_of_each_point(points, box, origin=origin, margin=margin) >= 0 for box in boxes]
    return np.array(inside, bool).reshape(len(boxes), len(points)).T


def random_points(rng, count, extent=10.0, dtype=np.float32):
    return (rng.uniform(-1, 1, (count, 3)) * (extent, extent, 2)).astype(dtype)


def roiaware_pool3d(rois, points, features, out_size, slots=128, mode="max", origin="center", margin=0.0):
    """Pooled features, argmax and the point table, one point at a time."""
    shape = tuple(np.broadcast_to(out_size, 3).tolist())
    values = features.astype(np.promote_types(features.dtype, np.float32))
    table = np.zeros((len(rois), np.prod(shape), slots), np.int32)
    for box, cells in zip(rois, table, strict=True):
        for point, cell in enumerate(cell_of_each_point(points, box, shape, origin, margin).tolist()):
            if cell >= 0 and cells[cell, 0] < slots - 1:
                cells[cell, 0] += 1
                cells[cell, cells[cell, 0]] = point
    pooled = np.zeros((*table.shape[:2], values.shape[1]), values.dtype)
    argmax = np.full(pooled.shape, -1 if mode == "max" else 0, np.int32)
    for at in zip(*table[..., 0].nonzero(), strict=True):
        members = table[at][1 : 1 + table[at][0]]
        if mode == "avg":
            with np.errstate(invalid="ignore"):
                pooled[at] = sum(values[members]) / len(members)
            continue
        best = np.full(values.shape[1], -np.inf)
        for point in members:
            better = values[point] > best
            best[better], argmax[at][better] = values[point, better], point
        pooled[at] = np.where(argmax[at] >= 0, best, 0)
    return tuple(a.reshape(len(rois), *shape, a.shape[-1]) for a in (pooled.astype(features.dtype), argmax, table))


def roiaware_pool3d_backward(grad, argmax, table, points, mode):
    total = np.zeros((points, grad.shape[-1]))
    for at in zip(*table[..., 0].nonzero(), strict=True):
        count = table[at][0]
        for point in table[at][1 : 1 + count]:
            total[point] += grad[at].astype(float) / count if mode == "avg" else grad[at] * (argmax[at] == point)
    return total


def pooling_inputs(seed, boxes=6, points=300, channels=5, dtype=np.float32, extent=3):
    rng = np.random.default_rng(seed)
    geometry = np.promote_types(dtype, np.float32)
    rois, cloud = random_boxes(rng, boxes, extent, geometry), random_points(rng, points, extent, geometry)
    return rois, cloud, rng.normal(size=(points, channels)).astype(dtype)
