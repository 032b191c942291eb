"""Fills the kernel cache ahead of time, by calling each kernel once with each type of input."""

import itertools
from pathlib import Path

import numba
import numpy as np

from pillarkit import ops
from pillarkit._cpu import cache, roiaware_pool3d
from pillarkit._cpu.groups import MAX
from pillarkit.core.checks import read_only
from pillarkit.core.files import StrPath
from pillarkit.core.kernel_inputs import Cells
from pillarkit.core.notes import InputError, Note
from pillarkit.core.window import Window
from pillarkit.detect import Detections, Detector
from pillarkit.detect.backends.canvas import compile_canvas_kernels
from pillarkit.detect.encoder import PillarEncoder
from pillarkit.detect.samples import as_sample
from pillarkit.detect.sweeps.merging import load_kernels as load_sweep_kernels
from pillarkit.engine import voxels
from pillarkit.engine.layers import Convolution, Input, Sum
from pillarkit.model import Encoder, EncoderLayer, Model, Refinement
from pillarkit.model.heads.kernels.circle_nms import circle_nms
from pillarkit.ops.points_in_boxes import find_boxes
from pillarkit.refine import regions
from pillarkit.refine.chain import Chain
from pillarkit.simulate import simulate_scan
from pillarkit.track import Tracker

_FLOATS: tuple[type, ...] = (np.float16, np.float32, np.float64)
_GRID = (1, 1, 1), (0, 0, 0, 4, 4, 1)


def precompile(model: Model | StrPath | None = None, *, operators: bool = True) -> Path:
    """Compile the kernels that any model needs and, with `operators`, those of all operators. Return their folder.

    `model` is run once, which also checks that it works on this machine.
    """
    folder = Path(numba.config.CACHE_DIR or Path(__file__).parent)
    if len(list(cache.cache_folders(Path(cache.__file__).parent))) > 1:  # the second is a fallback for one user
        finding = f"{folder} must be writable to keep the kernels"
        raise InputError(Note("cache-not-writable", finding, "set NUMBA_CACHE_DIR to another folder"))
    cache.write_errors.clear()

    # All points lie in one box, so that pooling takes its paths for crowded cells too.
    points = np.random.default_rng(0).random((200, 4), np.float32)
    boxes = np.array([[0.5, 0.5, 0.5, 2, 2, 2, 0]] * 2, np.float32)
    _detect(model, points, boxes)
    _track(boxes)
    if operators:
        for geometry in (np.float32, np.float64):
            _use_box_operators(points[:, :3].astype(geometry), boxes.astype(geometry))
        _use_pillar_operators(points)
        _use_sparse_convolution()
    if cache.write_errors:
        raise cache.write_errors[0]
    return folder


def _detect(model: Model | StrPath | None, points: np.ndarray, boxes: np.ndarray) -> None:
    street = simulate_scan(0, beams=32).points[:, :4]
    for each in (None,) if model is None else (model, None):
        # A threshold of 0 sends boxes through every stage, whatever the model finds.
        detector = Detector(each, score_threshold=0)
        description = detector.model.description
        detector(as_sample(street, description))
    compile_canvas_kernels()
    circle_nms(boxes, boxes[:, 0], 1, len(boxes))
    load_sweep_kernels()
    # Each feature takes another kernel, and so do narrow encoders.
    for feature, width in itertools.product(("z", "z-near:0", "distance"), (1, 64)):
        encoder = Encoder(features=(feature,), layers=(EncoderLayer(weight=((1,),) * width, bias=(0,) * width),))
        PillarEncoder(encoder, description.grid)(points, threads=1)

    # One product of floats, and then one of bytes.
    source = Input(shape=(1, 1), bias=np.zeros(1, np.float32))
    layer = Convolution(shape=(1, 1), sources=(source,), weights=(np.ones((1, 1, 1, 1), np.float32),), bias=source.bias)
    rounded = Sum(shape=(1, 1), sources=(layer,), scales=(source.bias,), bias=source.bias, byte_scale=1)
    Chain([source, layer, rounded]).peaks(np.ones((1, 1, 1, 1), np.float32))
    regions.describe(Refinement(network=""), points, boxes, np.zeros(len(boxes), np.intp), 1)


def _track(boxes: np.ndarray) -> None:
    found = Detections(boxes=boxes, scores=np.ones(len(boxes)), names=np.full(len(boxes), "Car"))
    for pose in (None, np.eye(4)):
        tracker = Tracker()
        for time in (0.0, 0.1, 0.2):
            tracker.update(found, time=time, pose=pose)


def _use_box_operators(points: np.ndarray, boxes: np.ndarray) -> None:
    ops.iou_bev(boxes, boxes)
    ops.iou_bev(boxes, boxes, aligned=True)
    ops.nms(boxes, [1, 2], 0.1)
    ops.nms(boxes, [1, 2], 0.1, labels=[0, 1])
    for flags in (None, np.dtype(bool), np.dtype(np.int32)):
        find_boxes(points, boxes, flags, "center", 0)
    for dtype in _FLOATS:
        features: np.ndarray = points.astype(dtype)
        ops.roipoint_pool3d(boxes, points, features, 8)
        ops.roiaware_pool3d(boxes, points, features, 1, return_indices=True)
        pooled, backward = ops.roiaware_pool3d_vjp(boxes, points, features, 1)
        backward(pooled)

    # Tensors of bfloat16 reach the pooling kernels as int16.
    call = roiaware_pool3d.Pooling(
        read_only(boxes), read_only(points), points.astype(np.int16), Cells(max_points=9), MAX
    )
    roiaware_pool3d.forward(call, keep_records=False)
    pooled, records = roiaware_pool3d.forward(call, keep_records=True)
    roiaware_pool3d.backward(call, records, pooled)
    roiaware_pool3d.expand_indices(call, records)


def _use_pillar_operators(points: np.ndarray) -> None:
    binned = ops.voxelize(points, *_GRID)
    ops.decorate(binned.voxels, binned.coords, binned.counts, *_GRID)
    for dtype, channels_last in itertools.product((np.uint8, *_FLOATS), (False, True)):
        ops.scatter(points[:1].astype(dtype), [[0, 0]], (1, 1), channels_last=channels_last)
    for dtype, coords_type in itertools.product(_FLOATS, (np.int32, np.int64)):
        features: np.ndarray = points.astype(dtype)
        coords = binned.point_coords.astype(coords_type)
        ops.dynamic_scatter_backward(ops.dynamic_scatter(features, coords).features, features, coords)


def _use_sparse_convolution() -> None:
    coords, shape, window = np.zeros((1, 3), np.int32), (1, 1), Window((3, 3), (1, 1), (1, 1), (1, 1))
    order, _ = voxels.sort_voxels(coords, shape)
    voxels.strided_pairs(coords, order, shape, window)
    pairs = *voxels.submanifold_pairs(coords, order, shape, window), order, order
    features = np.ones((1, 1), np.float32)
    out = voxels.convolve(features, np.ones((9, 1, 1), np.float32), None, *pairs)
    voxels.weight_gradient(features, out, *pairs)
