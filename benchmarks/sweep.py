"""What no other benchmark times, through each interface and at three sizes: python -m benchmarks.sweep"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from spconv.pytorch.utils import PointToVoxel

import pillarkit as pk
import pillarkit.torch as pkt
from benchmarks.pillars import ALL_ROUND, torch_decorate
from benchmarks.scans import KITTI_SIZE, full_scans
from benchmarks.timing import SHARED, median_ms, print_table
from pillarkit.compat import mmcv, spconv
from pillarkit.export import export_model
from pillarkit.importers import import_model
from pillarkit.model import BUNDLED_MODEL
from pillarkit.viz import draw_birds_eye, save_picture

GRID, SIDES, CAP = (KITTI_SIZE, ALL_ROUND), (864, 864), 200_000


def clouds() -> list[np.ndarray]:
    """A tiny one, a full scan, and ten turned copies of it."""
    scan = full_scans()[1]
    turns = [np.array([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]], np.float32) for a in np.arange(10) * 0.02]
    return [scan[::600].copy(), scan, np.concatenate([np.hstack([scan[:, :2] @ turn, scan[:, 2:]]) for turn in turns])]


def torch_scatter(features: torch.Tensor, coords: torch.Tensor) -> torch.Tensor:
    canvas = features.new_zeros(features.shape[1], SIDES[0] * SIDES[1])
    canvas[:, (coords[:, 1] * SIDES[1] + coords[:, 2]).long()] = features.T
    return canvas.view(-1, *SIDES)


def operator_calls(points: np.ndarray) -> dict[str, tuple]:
    """For each call: the peer's name, the peer, and ours."""
    tensor, binned = torch.from_numpy(points), pk.ops.voxelize(points, *GRID)
    arrays = (binned.voxels, binned.coords, binned.counts)
    tensors, features = tuple(map(torch.from_numpy, arrays)), torch.rand(len(binned.coords), 64)
    settings = (list(KITTI_SIZE), list(ALL_ROUND), 4, CAP, 32)
    voxelize = "spconv", partial(PointToVoxel(*settings), tensor)
    decorate = "PyTorch", partial(torch_decorate, *tensors, ALL_ROUND)
    scatter = "PyTorch", partial(torch_scatter, features, tensors[1])
    canvas = pk.ops.scatter(features.numpy(), binned.coords, SIDES)
    assert all(map(np.array_equal, arrays, voxelize[1]()))
    np.testing.assert_allclose(pk.ops.decorate(*arrays, *GRID, layout="openpcdet"), decorate[1](), atol=1e-4)
    np.testing.assert_array_equal(canvas, scatter[1]())
    return {
        "voxelize, NumPy": (*voxelize, partial(pk.ops.voxelize, points, *GRID)),
        "voxelize, torch": (*voxelize, partial(pkt.voxelize, tensor, *GRID)),
        "voxelize, as spconv": (*voxelize, partial(spconv.PointToVoxel(*settings), tensor)),
        "voxelize, as mmcv": (*voxelize, partial(mmcv.Voxelization(*GRID, 32, CAP), tensor)),
        "decorate, NumPy": (*decorate, partial(pk.ops.decorate, *arrays, *GRID, layout="openpcdet")),
        "decorate, torch": (*decorate, partial(pkt.decorate, *tensors, *GRID, layout="openpcdet")),
        "scatter, NumPy": (*scatter, partial(pk.ops.scatter, features.numpy(), binned.coords, SIDES)),
        "scatter, into a buffer": (
            *scatter,
            partial(pk.ops.scatter, features.numpy(), binned.coords, SIDES, out=canvas, clear=binned.coords),
        ),
        "scatter, torch": (*scatter, partial(pkt.scatter, features, tensors[1], SIDES)),
    }


def operator_rows(sizes: list[np.ndarray]):
    table: dict[tuple[str, str], list[str]] = {}
    for points in sizes:
        peer_times = {}
        for name, (peer, theirs, ours) in operator_calls(points).items():
            samples = 50 if len(points) < 1000 and "scatter" not in name else 5
            if theirs not in peer_times:
                peer_times[theirs] = median_ms(theirs, samples=samples, warmups=1)
            taken = median_ms(ours, samples=samples, warmups=2)
            table.setdefault((name, peer), []).append(f"{taken:.3g} ({peer_times[theirs] / taken:.1f}x)")
    return [(*key, *cells) for key, cells in table.items()]


def other_rows(sizes: list[np.ndarray], folder: Path):
    def timed(call) -> float:
        return median_ms(call, samples=3, warmups=1)

    def python(code: str):
        return partial(subprocess.run, [sys.executable, "-c", code], check=True)

    detector = pk.Detector()
    for points in sizes:
        draw = partial(draw_birds_eye, points, detector(points))
        saving = timed(partial(save_picture, draw(), folder / "picture.png"))
        yield f"A picture of {len(points):,} points, saved", timed(draw) + saving, "saving it as PNG", saving
    checkpoint = SHARED / "peers/models/zhulf_kitti/epoch_160.pth"
    yield (
        "Importing a checkpoint",
        timed(partial(import_model, checkpoint)),
        "`torch.load`",
        timed(partial(torch.load, checkpoint)),
    )
    export = partial(export_model, None, folder / "export", target="generic", calibrate=sizes[1:2])
    yield (
        "Exporting, with the check on one scan",
        timed(export),
        "loading and saving the ONNX file",
        timed(lambda: onnx.save(onnx.load(BUNDLED_MODEL), folder / "copy.onnx")),
    )
    yield "`import pillarkit`", timed(python("import pillarkit")), "starting Python", timed(python("pass"))
    yield (
        "Importing and making a `Detector`",
        timed(python("import pillarkit; pillarkit.Detector()")),
        "`import torch`",
        timed(python("import torch")),
    )


if __name__ == "__main__":
    sizes = clouds()
    print_table(("Call", "Peer", *(f"{len(points):,} points" for points in sizes)), operator_rows(sizes))
    with tempfile.TemporaryDirectory() as scratch:
        print_table(("What", "ms", "Beside", "Its ms"), other_rows(sizes, Path(scratch)))
