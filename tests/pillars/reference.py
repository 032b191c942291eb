"""Slow, obvious versions of the pillar operators."""

import numpy as np

KITTI_SIZE = (0.16, 0.16, 4)
KITTI_RANGE = (0, -39.68, -3, 69.12, 39.68, 1)


def clumps(seed, count=3000, columns=4):
    """Points in and around the KITTI range, from lone ones to pillars that overflow."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform((-2, -42, -3), (71, 42, 1), (60, 3))
    clump = rng.integers(0, 60, count)
    spread = np.geomspace(0.02, 2, 60)[clump, None]
    xyz = centres[clump] + rng.normal(size=(count, 3)) * spread
    return np.hstack([xyz, rng.random((count, columns - 3))]).astype(np.float32)


def voxelize(points, voxel_size, point_range, max_points, max_voxels=None):
    size, low, high = np.float32(voxel_size), np.float32(point_range[:3]), np.float32(point_range[3:])
    sides = np.floor(((high - low) / size).astype(float) + 0.5)
    members = {}
    for point in points:
        cell = np.floor((point[:3] - low) / size)
        if ((cell >= 0) & (cell < sides)).all():
            key = tuple(cell[::-1].astype(int))
            if key in members or len(members) != max_voxels:
                members.setdefault(key, []).append(point)
    voxels = np.zeros((len(members), max_points, points.shape[1]), np.float32)
    counts = np.array([min(len(kept), max_points) for kept in members.values()], np.int32)
    for voxel, count, kept in zip(voxels, counts, members.values(), strict=True):
        voxel[:count] = kept[:count]
    return voxels, np.array(list(members), np.int32).reshape(-1, 3), counts


def decorate(voxels, coords, counts, voxel_size, point_range, layout):
    voxels = voxels.astype(np.float64)
    xyz, rest = voxels[..., :3], voxels[..., 3:]
    from_mean = xyz - xyz.sum(1, keepdims=True) / counts[:, None, None]
    from_centre = xyz - ((coords[:, ::-1] + 0.5) * voxel_size + point_range[:3])[:, None]
    parts = {
        "paper": [xyz, rest, from_mean, from_centre[..., :2]],
        "openpcdet": [xyz, rest, from_mean, from_centre],
        "mmdet3d": [from_centre, rest, from_mean, from_centre],
        "zhulf": [from_centre[..., :2], xyz[..., 2:], rest, from_mean, from_centre[..., :2]],
    }[layout]
    return np.concatenate(parts, axis=2) * (np.arange(voxels.shape[1]) < counts[:, None])[..., None]


def encode(features, layers):
    for layer in layers:
        hidden = np.maximum(features @ np.array(layer.weight).T + layer.bias, 0)
        peak = hidden.max(axis=1, keepdims=True)
        features = np.concatenate([hidden, np.broadcast_to(peak, hidden.shape)], axis=2)
    return peak[:, 0]
