"""The pillar operators beside spconv, PyTorch and NumPy, on one thread: python -m benchmarks.pillars"""

import numpy as np
import torch
from spconv.pytorch.utils import PointToVoxel
from threadpoolctl import threadpool_limits

import pillarkit as pk
from benchmarks import plain
from benchmarks.scans import ALL_ROUND, KITTI_RANGE, KITTI_SIZE, camera_view_scans, full_scans, thinned, typical_scan
from benchmarks.timing import median_ms, print_table
from pillarkit.bench.standard_model import standard_model
from pillarkit.model import Encoder, EncoderLayer, Model, PillarGrid

ARTICLE_RANGE = (-40.96, -40.96, -np.inf, 40.96, 40.96, np.inf)


def torch_encoder(layer: EncoderLayer):
    """The padded encoder as the frameworks run it, batch norm included."""
    voxelizer = PointToVoxel(list(KITTI_SIZE), list(KITTI_RANGE), 4, 40_000, 32)
    weight, bias = torch.tensor(layer.weight), torch.tensor(layer.bias)
    zeros, ones = torch.zeros_like(bias), torch.ones_like(bias)

    @torch.inference_mode()
    def encode(points: np.ndarray) -> np.ndarray:
        voxels, coords, counts = voxelizer(torch.from_numpy(points))
        features = plain.decorate(voxels, coords, counts, KITTI_RANGE)
        hidden = torch.nn.functional.batch_norm(
            (features @ weight.T).permute(0, 2, 1), zeros, ones, ones, bias, eps=1e-12
        )
        return hidden.permute(0, 2, 1).relu().max(dim=1).values.numpy()

    return encode


def numpy_encoder(layer: EncoderLayer):
    """The article's setting with no Python loop and no padded tensor: one sort, one product, one maximum a rank."""
    weight, bias = np.float32(layer.weight).T.copy(), np.float32(layer.bias)

    def encode(points: np.ndarray) -> np.ndarray:
        xy = np.floor((points[:, :2] + np.float32(40.96)) / np.float32(0.16)).astype(np.int32)
        inside = np.flatnonzero((xy[:, 0] >= 0) & (xy[:, 0] < 512) & (xy[:, 1] >= 0) & (xy[:, 1] < 512))
        cells = xy[inside, 1] * 512 + xy[inside, 0]
        by_cell = np.argsort(cells, kind="stable")
        starts = np.flatnonzero(np.diff(cells[by_cell], prepend=-1))
        chosen = np.argsort(by_cell[starts])[:8000]
        counts = np.minimum(np.diff(starts, append=len(cells)), 32)[chosen]
        first = np.cumsum(counts) - counts
        kept = inside[by_cell[np.repeat(starts[chosen] - first, counts) + np.arange(counts.sum())]]
        rows = points.take(kept, axis=0)
        mean = np.repeat(np.add.reduceat(rows[:, :3], first) / counts[:, None].astype(np.float32), counts, axis=0)
        centre = xy.take(kept, axis=0).astype(np.float32) * np.float32(0.16) + np.float32(0.08 - 40.96)
        hidden = np.hstack([rows, rows[:, :3] - mean, rows[:, :2] - centre]) @ weight
        peak = np.maximum.reduceat(hidden, first) + bias
        return np.maximum(peak, np.maximum(bias, 0) * (counts < 32)[:, None])

    return encode


def compare(title: str, peer: str, ours, theirs, scans: list[np.ndarray]) -> tuple:
    """Scans take turns, so that neither side meets one that the caches and the branch predictor have just learnt."""
    our_ms = median_ms(lambda: [ours(points) and None for points in scans], samples=15) / len(scans)
    their_ms = median_ms(lambda: [theirs(points) is None for points in scans], samples=5, warmups=1) / len(scans)
    return title, our_ms, peer, their_ms, f"{their_ms / our_ms:.1f}x"


def rows():
    near, far = camera_view_scans()[::4], full_scans()
    for title, scans, extent in (
        ("19,000 points", near, KITTI_RANGE),
        ("120,000 points", far, KITTI_RANGE),
        ("120,000 points, 138 x 138 m", far, ALL_ROUND),
    ):
        peer = PointToVoxel(list(KITTI_SIZE), list(extent), 4, 40_000, 32)

        def ours(points, extent=extent):
            return pk.ops.voxelize(points, KITTI_SIZE, extent, 32, 40_000)

        def theirs(points, peer=peer):
            return peer(torch.from_numpy(points))

        for points in scans:
            found = ours(points)
            assert all(map(np.array_equal, (found.voxels, found.coords, found.counts), theirs(points)))
        yield compare(f"`ops.voxelize`, {title}", "spconv", ours, theirs, scans)

    model = standard_model(typical_scan(), widths=(64, 16, 16))
    layer = model.description.encoder.layers[0]
    article_layer = layer.replace(weight=np.array(layer.weight)[:, :9])
    article = Model(
        model.network,
        model.description.replace(
            grid=PillarGrid(pillar_size=KITTI_SIZE[:2], point_range=ARTICLE_RANGE),
            encoder=Encoder(features="paper", layers=[article_layer]),
        ),
    )
    for title, detector, peer, theirs, scans in (
        ("19,000 points, KITTI", pk.Detector(model), "spconv + PyTorch", torch_encoder(layer), near),
        (
            "32,000 points, 512 x 512",
            pk.Detector(article, max_pillars=8000),
            "NumPy",
            numpy_encoder(article_layer),
            [thinned(scan, 32_000) for scan in far],
        ),
    ):
        for points in scans:
            np.testing.assert_allclose(detector.encode(points).features, theirs(points), atol=1e-4)
        yield compare(f"`detector.encode`, {title}", peer, detector.encode, theirs, scans)


if __name__ == "__main__":
    pk.set_num_threads(1)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        print_table(("Call", "ms", "Peer", "Peer's ms", "Ratio"), rows())
