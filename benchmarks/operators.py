"""Every operator through each interface, at three sizes and beside a peer: python -m benchmarks.operators [NAME...]"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from spconv.pytorch.utils import PointToVoxel

import pillarkit as pk
import pillarkit.torch as pkt
from benchmarks import plain, pooling_baseline
from benchmarks.scans import ALL_ROUND, KITTI_SIZE, cars, cars_on, three_sizes
from benchmarks.timing import brief_ms, print_table, versus
from pillarkit import ops
from pillarkit.compat import mmcv, mx_driving, pcdet, spconv

GRID, SIDES, CAP = (KITTI_SIZE, ALL_ROUND), (864, 864), 200_000
# Tiny, usual and tenfold.
BOXES_IN_SCAN, BOXES_COMPARED, BOXES_SUPPRESSED = (3, 50, 50), (6, 300, 3000), (6, 3000, 30_000)

Call = Callable[[], object]


class Case(NamedTuple):
    """All the calls give the same array. `unequal` is the share that may not: points within rounding of a face."""

    name: str
    peer_name: str
    peer: Call
    ours: dict[str, Call]
    unequal: float = 0


def gradient(forward: Callable[[torch.Tensor], torch.Tensor], features: torch.Tensor) -> Call:
    def call() -> torch.Tensor:
        result = forward(leaf := features.detach().requires_grad_())
        return torch.autograd.grad(result, leaf, result.detach())[0]

    return call


def voxelize_case(name: str, points: np.ndarray) -> Case:
    tensor, settings = torch.from_numpy(points), (list(KITTI_SIZE), list(ALL_ROUND), points.shape[1], CAP, 32)
    peer, as_spconv, as_mmcv = (
        PointToVoxel(*settings),
        spconv.PointToVoxel(*settings),
        mmcv.Voxelization(*GRID, 32, CAP),
    )
    ours = {
        "NumPy": lambda: ops.voxelize(points, *GRID).voxels,
        "torch": lambda: pkt.voxelize(tensor, *GRID).voxels,
        "as spconv": lambda: as_spconv(tensor)[0],
        "as mmcv": lambda: as_mmcv(tensor)[0],
    }
    return Case(name, "spconv", lambda: peer(tensor)[0], ours)


def pillar_cases(points: np.ndarray, rng: np.random.Generator) -> Iterator[Case]:
    yield voxelize_case("voxelize", points)
    wide = voxelize_case("voxelize, 9 columns", np.hstack([points, points, points[:, :1]]))
    yield wide._replace(ours={"NumPy": wide.ours["NumPy"]})

    binned = ops.voxelize(points, *GRID)
    arrays = binned.voxels, binned.coords, binned.counts
    tensors = tuple(map(torch.from_numpy, arrays))
    ours = {
        "NumPy": partial(ops.decorate, *arrays, *GRID, layout="openpcdet"),
        "torch": partial(pkt.decorate, *tensors, *GRID, layout="openpcdet"),
    }
    yield Case("decorate", "PyTorch", partial(plain.decorate, *tensors, ALL_ROUND), ours)

    pillars = torch.from_numpy(rng.random((len(binned.coords), 64), np.float32))
    to_canvas = partial(ops.scatter, pillars.numpy(), binned.coords, SIDES)
    ours = {
        "NumPy": to_canvas,
        "NumPy, into a buffer": partial(to_canvas, out=to_canvas(), clear=binned.coords),
        "torch": partial(pkt.scatter, pillars, tensors[1], SIDES),
    }
    yield Case("scatter", "PyTorch", partial(plain.scatter, pillars, tensors[1], SIDES), ours)

    features = torch.from_numpy(rng.random((len(points), 32), np.float32))
    coords = torch.from_numpy(binned.point_coords)
    peer, reduce = partial(plain.dynamic_scatter, coords=coords), lambda rows: pkt.dynamic_scatter(rows, coords)[0]
    ours = {
        "NumPy": lambda: ops.dynamic_scatter(features.numpy(), coords.numpy()).features,
        "torch": partial(reduce, features),
        "as mmcv": lambda: mmcv.dynamic_scatter(features, coords)[0],
    }
    yield Case("dynamic_scatter", "PyTorch", partial(peer, features), ours)
    # PyTorch shares a gradient among equal maxima.
    ours = {"torch": gradient(reduce, features)}
    yield Case("dynamic_scatter and gradient", "PyTorch", gradient(peer, features), ours, 1e-5)


def pooling_cases(scan: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[Case]:
    arrays = cars_on(scan, count, rng), scan[:, :3].copy(), rng.random((len(scan), 16), np.float32)
    boxes, points, features = tensors = tuple(map(torch.from_numpy, arrays))
    standing = pkt.convert_boxes(boxes, "center", "bottom")
    ours = {
        "NumPy": partial(ops.points_in_boxes, arrays[1], arrays[0]),
        "torch": partial(pkt.points_in_boxes, points, boxes),
        "as mmcv": lambda: mmcv.points_in_boxes_part(points[None], standing[None])[0],
        "as OpenPCDet": lambda: pcdet.points_in_boxes_gpu(points[None], boxes[None])[0],
        "as DrivingSDK": lambda: mx_driving.points_in_box(boxes[None], points[None])[0],
    }
    yield Case("points_in_boxes", "PyTorch", partial(plain.points_in_boxes, points, boxes), ours, 1e-4)

    as_mmcv, as_pcdet = mmcv.RoIPointPool3d(512), pcdet.RoIPointPool3d(512, 0.0)
    ours = {
        "NumPy": lambda: ops.roipoint_pool3d(*arrays, 512).pooled,
        "torch": lambda: pkt.roipoint_pool3d(*tensors, 512).pooled,
        "as mmcv": lambda: as_mmcv(points[None], features[None], standing[None])[0][0],
        "as OpenPCDet": lambda: as_pcdet(points[None], features[None], boxes[None])[0][0],
        "as DrivingSDK": lambda: mx_driving.roipoint_pool3d(512, points[None], features[None], standing[None])[0][0],
    }
    yield Case("roipoint_pool3d", "PyTorch", partial(plain.roipoint_pool3d, *tensors, 512), ours, 0.02)

    def pool_plainly(backwards: bool) -> np.ndarray:
        pooled, backward, _ = pooling_baseline.pool(*arrays, 12, 128, "max")
        return backward(pooled) if backwards else pooled

    ours = {
        "NumPy": partial(ops.roiaware_pool3d, *arrays, 12),
        "torch": partial(pkt.roiaware_pool3d, *tensors, 12),
        "as mmcv": partial(mmcv.RoIAwarePool3d(12), standing, points, features),
        "as OpenPCDet": partial(pcdet.RoIAwarePool3d(12), *tensors),
        "as DrivingSDK": partial(mx_driving.roiaware_pool3d, standing, points, features, 12, 128, 0),
    }
    yield Case("roiaware_pool3d", "Numba", partial(pool_plainly, False), ours, 1e-3)
    ours = {"torch": gradient(lambda rows: pkt.roiaware_pool3d(boxes, points, rows, 12), features)}
    yield Case("roiaware_pool3d and gradient", "Numba", partial(pool_plainly, True), ours)


def box_cases(compared: int, suppressed: int, rng: np.random.Generator) -> Iterator[Case]:
    array = cars(compared, compared // 3, rng)
    boxes = torch.from_numpy(array)
    flat = boxes[:, [0, 1, 3, 4, 6]]
    ours = {
        "NumPy": partial(ops.iou_bev, array, array),
        "torch": partial(pkt.iou_bev, boxes, boxes),
        "as mmcv": partial(mmcv.box_iou_rotated, flat, flat),
        "as OpenPCDet": partial(pcdet.boxes_iou_bev, boxes, boxes),
    }
    yield Case("iou_bev", "Shapely", partial(plain.iou, array, with_height=False), ours)
    ours = {
        "NumPy": partial(ops.iou_3d, array, array),
        "torch": partial(pkt.iou_3d, boxes, boxes),
        "as mmcv": partial(mmcv.boxes_iou3d, boxes, boxes),
        "as OpenPCDet": partial(pcdet.boxes_iou3d_gpu, boxes, boxes),
    }
    yield Case("iou_3d", "Shapely", partial(plain.iou, array, with_height=True), ours)

    arrays = cars(suppressed, suppressed // 30 + 2, rng), rng.permutation(suppressed).astype(np.float32)
    tensors = tuple(map(torch.from_numpy, arrays))
    ours = {
        "NumPy": partial(ops.nms, *arrays, 0.2),
        "torch": partial(pkt.nms, *tensors, 0.2),
        "as mmcv": partial(mmcv.nms3d, *tensors, 0.2),
        "as OpenPCDet": lambda: pcdet.nms_gpu(*tensors, 0.2)[0],
    }
    yield Case("nms", "Shapely", partial(plain.nms, *arrays, 0.2), ours)


def rows(names: list[str]) -> list[tuple[str, ...]]:
    table, rng = defaultdict(list), np.random.default_rng(0)
    for points, pooled, *counts in zip(three_sizes(), BOXES_IN_SCAN, BOXES_COMPARED, BOXES_SUPPRESSED, strict=True):
        for case in (*pillar_cases(points, rng), *pooling_cases(points, pooled, rng), *box_cases(*counts, rng)):
            if names and not case.name.startswith(tuple(names)):
                continue
            expected = torch.as_tensor(case.peer())
            for interface, call in case.ours.items():
                found = torch.as_tensor(call())
                assert found.shape == expected.shape, (case.name, interface)
                if not torch.equal(found, expected):
                    assert (~((found - expected).abs() < 1e-4)).sum() <= case.unequal * found.numel(), (
                        case.name,
                        interface,
                    )
            del found, expected
            theirs = brief_ms(case.peer)
            slowest: dict[str, float] = defaultdict(float)
            for interface, call in case.ours.items():
                row = "drop-ins" if interface.startswith("as ") else interface
                slowest[row] = max(slowest[row], brief_ms(call, 0.15))
            for row, ours in slowest.items():
                table[case.name, row, case.peer_name].append(versus(ours, theirs))
    return [(*row, *cells) for row, cells in table.items()]


if __name__ == "__main__":
    torch.set_num_threads(pk.get_num_threads())
    print_table(("Operator", "Through", "Peer", "Tiny", "Usual", "Tenfold"), rows(sys.argv[1:]))
