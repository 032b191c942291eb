"""Pictures, importing and exporting, beside what one would use instead: python -m benchmarks.tools [PART...]"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from PIL import Image

import pillarkit as pk
from benchmarks import plain_network
from benchmarks.scans import camera_view_scans, three_sizes
from benchmarks.timing import print_table, side_by_side
from pillarkit.export import export_model
from pillarkit.importers import import_model
from pillarkit.importers.checkpoint import read_checkpoint
from pillarkit.viz import draw_birds_eye, save_animation, save_picture

REACH = 50


def with_matplotlib(points: np.ndarray, found: pk.Detections, path: Path, coloured: bool) -> None:
    figure = Figure((12, 12), dpi=100, facecolor="black")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-REACH, REACH), ylim=(-REACH, REACH), facecolor="black")
    if coloured:
        axes.scatter(-points[:, 1], points[:, 0], 2, points[:, 2], marker="s", linewidths=0, antialiased=False)
    else:
        axes.plot(-points[:, 1], points[:, 0], ",w")
    axes.add_collection(PolyCollection(pk.ops.box_corners(found.boxes)[:, :4, 1::-1] * (-1, 1), fc="none", ec="lime"))
    for box, score in zip(found.boxes, found.scores, strict=True):
        axes.text(-box[1], box[0], f"{score:.2f}", color="lime")
    figure.savefig(path, pil_kwargs={"compress_level": 2})


def pictures(folder: Path):
    detector, path = pk.Detector(), folder / "picture.png"
    draw = partial(draw_birds_eye, extent=(-REACH, -REACH, REACH, REACH))
    for points in three_sizes():
        found = detector(points)
        yield (
            f"A picture of {len(points):,} points, saved",
            lambda points=points, found=found: save_picture(draw(points, found), path),
            {
                "Matplotlib's `scatter`, by height": partial(with_matplotlib, points, found, path, True),
                "its `plot`, in one colour": partial(with_matplotlib, points, found, path, False),
            },
        )
    frames, path = [draw(points, detector(points)) for points in camera_view_scans()[:5]], folder / "animation.gif"
    quantized = lambda: [frame.quantize(256, Image.Quantize.FASTOCTREE) for frame in frames]  # noqa: E731

    def with_pillow() -> None:
        first, *others = quantized()
        first.save(path, save_all=True, append_images=others, duration=100, loop=0)

    yield "An animation of 5 pictures", partial(save_animation, frames, path), {"Pillow": with_pillow}


def to_onnx(network: torch.nn.Module, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # the older exporter, which is the quicker
        torch.onnx.export(network, (torch.zeros(1, 64, *plain_network.SIDES),), path, dynamo=False, opset_version=13)


def models(folder: Path):
    network, scans = plain_network.Network().eval(), camera_view_scans()[:3]
    checkpoint, ours, theirs = network.save(folder / "plain.pth"), folder / "ours.onnx", folder / "theirs.onnx"
    loaded, read = torch.load(checkpoint)["model_state"], read_checkpoint(checkpoint).tensors
    assert all(np.array_equal(read[name], tensor) for name, tensor in loaded.items())
    yield (
        "Reading a checkpoint",
        partial(read_checkpoint, checkpoint),
        {"`torch.load`": partial(torch.load, checkpoint)},
    )

    def convert() -> None:
        network.load_state_dict(torch.load(checkpoint)["model_state"])
        to_onnx(network, theirs)

    yield (
        "Importing it, and saving the model",
        lambda: import_model(checkpoint, plain_network.CONFIG).save(ours),
        {"`torch.load` and `torch.onnx.export`": convert},
    )

    def session(path: Path) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = pk.get_num_threads()
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    @torch.no_grad()
    def export_and_check(exported: Path = theirs) -> None:
        to_onnx(network, theirs)
        runner = session(exported)
        for number, points in enumerate(scans):
            canvas = network.canvas([points])
            np.save(folder / f"{number}.npy", canvas.numpy())
            maps = runner.run(None, {runner.get_inputs()[0].name: canvas.numpy()})
            assert all(
                torch.allclose(torch.from_numpy(a), b, atol=1e-4) for a, b in zip(maps, network(canvas), strict=True)
            )

    export = partial(export_model, ours, folder / "export", calibrate=scans)
    export()
    export_and_check(folder / "export/model.onnx")
    yield (
        "Exporting it, with a check on 3 scans and their canvases",
        export,
        {
            "the same with PyTorch and ONNX Runtime": export_and_check,
            "`torch.onnx.export` alone": partial(to_onnx, network, theirs),
        },
    )


def rows(folder: Path, parts: list[str]):
    for part in parts or ("pictures", "models"):
        for title, ours, peers in {"pictures": pictures, "models": models}[part](folder):
            ours()
            taken, *others = side_by_side(ours, *peers.values(), seconds=1)
            for number, (name, theirs) in enumerate(zip(peers, others, strict=True)):
                yield *(("", "") if number else (title, taken)), name, theirs, f"{theirs / taken:.2f}x"


if __name__ == "__main__":
    torch.set_num_threads(pk.get_num_threads())
    with tempfile.TemporaryDirectory() as scratch:
        print_table(("What", "ms", "Peer", "Peer's ms", "Ratio"), rows(Path(scratch), sys.argv[1:]))
