"""What every operator promises on tensors."""

import functools
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import pillarkit.torch as pkt
from pillarkit import ops
from tests.ops import reference

GRID = (1.5, 1.5, 4.0), (-3.0, -3.0, -2.0, 3.0, 1.5, 2.0)
EVERY_FEATURE = ["x-center", "y", "z-center", "...", "x-mean", "z-mean", "distance", "leading-norm"]
TILTED = np.array([[0.02, -1, 0.01, 0.1], [0.01, 0, -1, -0.2], [1, 0.02, 0.01, -0.3], [0, 0, 0, 1]])


def make_inputs(dtype=torch.float32, boxes=4, points=40):
    rois, cloud, features = reference.pooling_inputs(0, boxes, points, 3, np.float64, extent=2)
    rng = np.random.default_rng(1)
    binned = ops.voxelize(np.column_stack([cloud, features[:, 0]]), *GRID, 3)
    arrays = {
        "rois": rois,
        "others": reference.random_boxes(rng, boxes, 2, float),
        "points": cloud,
        "features": features,
        "scores": rng.random(boxes),
        "cells": rng.integers(-1, 2, (points, 3), np.int32),
        "places": rng.integers(0, 3, (points, 4)) * (1, 0, 1, 1),
        "voxels": binned.voxels,
        "coords": binned.coords,
        "counts": binned.counts,
    }
    return {name: torch.tensor(a, dtype=dtype if a.dtype.kind == "f" else None) for name, a in arrays.items()}


# Function, its tensors (* marks those with a gradient), its options, and the module that should equal it.
POOLED = "rois points *features"
CASES = {
    "max": ("roiaware_pool3d", POOLED, {"out_size": (2, 1, 2), "max_pts_per_voxel": 3}, pkt.RoIAwarePool3d),
    "avg": ("roiaware_pool3d", POOLED, {"out_size": 2, "mode": "avg", "origin": "bottom"}, pkt.RoIAwarePool3d),
    "indices": ("roiaware_pool3d", POOLED, {"out_size": 2, "max_pts_per_voxel": 4, "return_indices": True}, None),
    "roipoint": ("roipoint_pool3d", "rois *points *features", {"num_points": 5}, pkt.RoIPointPool3d),
    "iou_bev": ("iou_bev", "*rois *others", {}, pkt.IoUBev),
    "iof": ("iou_3d", "*rois *others", {"metric": "iof"}, pkt.IoU3d),
    "iou_3d": ("iou_3d", "*rois *others", {"aligned": True}, pkt.IoU3d),
    "nms": ("nms", "rois scores", {"iou_threshold": 0.1, "max_boxes": 3}, pkt.NMS),
    "first_box": ("points_in_boxes", "points rois", {}, pkt.PointsInBoxes),
    "all_boxes": ("points_in_boxes", "points rois", {"all_boxes": True}, pkt.PointsInBoxes),
    "scatter_max": ("dynamic_scatter", "*features cells", {}, pkt.DynamicScatter),
    "scatter_mean": ("dynamic_scatter", "*features cells", {"reduce": "mean"}, pkt.DynamicScatter),
    "voxelize": ("voxelize", "*points", {"voxel_size": GRID[0], "point_range": GRID[1], "max_points": 3}, pkt.Voxelize),
    "decorate": (
        "decorate",
        "*voxels coords counts",
        {"voxel_size": GRID[0], "point_range": GRID[1], "layout": EVERY_FEATURE},
        pkt.Decorate,
    ),
    "canvas": ("scatter", "*features places", {"shape": (3, 3, 4)}, None),
    "canvas_last": ("scatter", "*features places", {"shape": (3, 3, 4), "channels_last": True}, None),
    "layout": ("convert_boxes", "*rois", {"source": "center", "target": "legacy"}, None),
    "to_camera": ("boxes_to_camera", "*rois", {"lidar_to_camera": TILTED}, None),
    "from_camera": ("boxes_from_camera", "*rois", {"lidar_to_camera": TILTED}, None),
    "corners": ("box_corners", "*rois", {}, None),
}
every_case = pytest.mark.parametrize("case", CASES)


def prepare(case, dtype=torch.float32, **sizes):
    name, arguments, options, _ = CASES[case]
    inputs = make_inputs(dtype, **sizes)
    tensors = [inputs[word.lstrip("*")].requires_grad_(word.startswith("*")) for word in arguments.split()]
    return functools.partial(getattr(pkt, name), **options), tensors


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def results_and_gradients(function, tensors):
    results, wanted = as_tuple(function(*tensors)), [tensor for tensor in tensors if tensor.requires_grad]
    if not wanted:
        return results
    weights = torch.arange(results[0].numel()).cos().reshape(results[0].shape).to(results[0])
    return results + torch.autograd.grad(results[0], wanted, weights)


class OurOps(TorchDispatchMode):
    """Records calls of pillarkit's ops, and can send them to the kernel that another device would get."""

    def __init__(self, key=None):
        super().__init__()
        self.key, self.calls = key, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "pillarkit":
            self.calls.append((func, args))
            if self.key:
                return func.redispatch(torch.DispatchKeySet(self.key), *args)
        return func(*args, **kwargs or {})


@every_case
@pytest.mark.parametrize("sizes", [{}, {"points": 0}, {"boxes": 0}], ids=["some", "no_points", "no_boxes"])
def test_equals_numpy_and_the_kernel_for_other_devices(case, sizes):
    function, tensors = prepare(case, **sizes)
    found = results_and_gradients(function, tensors)
    expected = getattr(ops, CASES[case][0])(*(tensor.detach().numpy() for tensor in tensors), **CASES[case][2])
    expected = tuple(vars(expected).values()) if isinstance(expected, ops.Voxels) else as_tuple(expected)
    assert_close([part.detach().numpy() for part in found[: len(expected)]], list(map(np.asarray, expected)))
    with OurOps(torch.DispatchKey.PrivateUse1):
        assert_close(results_and_gradients(function, tensors), found)


@pytest.mark.parametrize("case", [case for case in CASES if "*" in CASES[case][1]])
def test_gradcheck(case):
    function, tensors = prepare(case, torch.float64)
    assert all(gradient.any() for gradient in results_and_gradients(function, tensors)[-1:])
    assert torch.autograd.gradcheck(lambda *inputs: as_tuple(function(*inputs))[0], tensors)


@pytest.mark.parametrize("case", [case for case in CASES if "box" not in CASES[case][0] or "points" in CASES[case][0]])
def test_opcheck(case):
    with OurOps() as recorder:
        results_and_gradients(*prepare(case))
    assert recorder.calls
    for op, args in recorder.calls:
        private = op.name().startswith("pillarkit::_")
        args = [a.detach().requires_grad_(a.requires_grad and not private) if torch.is_tensor(a) else a for a in args]
        torch.library.opcheck(op, tuple(args))


@every_case
def test_compiles_into_one_graph(case):
    torch.compiler.reset()
    function, _ = prepare(case)
    compiled = torch.compile(lambda *tensors: function(*tensors), backend="aot_eager", fullgraph=True)
    for sizes in {}, {"boxes": 6, "points": 55}:
        tensors = prepare(case, **sizes)[1]
        assert_close(results_and_gradients(compiled, tensors), results_and_gradients(function, tensors))


@every_case
@pytest.mark.parametrize("options", [{}, {"dynamic": True, "fullgraph": True}], ids=["may_break", "symbolic"])
def test_compiles_with_settings_as_arguments(case, options):
    torch.compiler.reset()
    function, tensors = prepare(case)
    compiled = torch.compile(function.func, backend="eager", **options)
    assert_close(compiled(*tensors, **function.keywords), function(*tensors))


@pytest.mark.slow
@every_case
def test_compiles_with_inductor(case):
    torch.compiler.reset()
    function, tensors = prepare(case)
    compiled = torch.compile(lambda *tensors: function(*tensors), fullgraph=True)
    assert_close(results_and_gradients(compiled, tensors), results_and_gradients(function, tensors))


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_under_autocast_is_computed_in_float32(case, dtype):
    function, tensors = prepare(case, dtype)
    wide = [t.detach().float().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in tensors]
    with torch.autocast("cpu", dtype):
        found = as_tuple(function(*tensors))
    expected = as_tuple(function(*wide))
    if found[0].is_floating_point():
        keeps_type = CASES[case][0] in ("roiaware_pool3d", "dynamic_scatter", "voxelize", "scatter")
        assert found[0].dtype == (dtype if keeps_type else torch.float32)
        for result in found[0], expected[0]:
            result.sum().backward()
    assert_close(found, tuple(e.to(f.dtype) for e, f in zip(expected, found, strict=True)), rtol=0, atol=0)
    for narrow, tensor in zip(tensors, wide, strict=True):
        if narrow.requires_grad:
            assert_close(narrow.grad, tensor.grad.to(dtype), rtol=0, atol=0)


@every_case
def test_strided_inputs_and_results_changed_in_place(case):
    function, tensors = prepare(case)
    strided = [torch.stack([t, t], -1)[..., 0] for t in tensors]
    found = as_tuple(function(*strided))
    assert_close(found, as_tuple(function(*tensors)), rtol=0, atol=0)
    if found[0].requires_grad:
        found[0].mul_(2).sum().backward()


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][3]])
def test_modules_equal_their_functions_and_pickle(case):
    function, tensors = prepare(case)
    module = pickle.loads(pickle.dumps(CASES[case][3](**CASES[case][2])))
    assert_close(module(*tensors), function(*tensors), rtol=0, atol=0)
    assert all(f"{name}=" in repr(module) for name in CASES[case][2])
    assert not module.state_dict()


def test_a_pillar_front_end_compiles_whole():
    steps = pkt.Voxelize(*GRID, 4), pkt.Decorate(*GRID), pkt.Scatter((3, 4)), pkt.DynamicScatter("sum")

    def front_end(points):
        found = steps[0](points)
        canvas = steps[2](steps[1](found.voxels, found.coords, found.counts).sum(1), found.coords)
        return canvas + steps[3](points, found.point_coords).features.sum()

    points = [make_inputs()["points"].requires_grad_()]
    compiled = torch.compile(front_end, backend="aot_eager", fullgraph=True)
    assert_close(results_and_gradients(compiled, points), results_and_gradients(front_end, points))


@pytest.mark.parametrize("case", [case for case in CASES if " " in CASES[case][1]])
def test_wrong_types_and_mixed_devices(case):
    function, (first, *others) = prepare(case)
    with pytest.raises(ValueError, match=r"must be on the device of \w+, meta, got cpu"):
        function(first.to("meta"), *others)
    with pytest.raises(TypeError, match=r"must be float16, bfloat16, float32 or float64, got torch\.int64"):
        function(first.long(), *others)
    with pytest.raises(TypeError, match="must be a tensor, got ndarray"):
        function(first.detach().numpy(), *others)
    with pytest.raises(ValueError, match="must have shape"):
        function(first[None], *others)


def test_iou_gradients_of_many_pairs_and_of_parallel_boxes():
    rng = np.random.default_rng(0)
    a, b = (torch.tensor(reference.random_boxes(rng, 12, 2, float)) for _ in range(2))
    a[:6, 6] = b[:6, 6] = 0
    assert torch.autograd.gradcheck(pkt.iou_3d, (a.requires_grad_(), b.requires_grad_()), fast_mode=True)
    assert torch.autograd.gradcheck(functools.partial(pkt.iou_bev, metric="intersection"), (a, b), fast_mode=True)
    pkt.iou_3d(a, a.detach(), aligned=True).sum().backward()
    assert_close(a.grad, torch.zeros_like(a))
