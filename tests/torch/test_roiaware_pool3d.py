import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import pillarkit.torch as pkt
from pillarkit.torch import _roiaware_pool3d
from tests.ops import reference
from tests.ops.test_roiaware_pool3d import RECORDED
from tests.torch.test_contract import OurOps, results_and_gradients


def tensors(*args, **options):
    return list(map(torch.from_numpy, reference.pooling_inputs(*args, **options)))


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("key", [None, torch.DispatchKey.MPS], ids=["cpu", "portable"])
@pytest.mark.parametrize("name", RECORDED)
def test_peers_recorded_results(shared, name, key, mode):
    case = np.load(shared / "peers" / "roiaware" / f"{name}.npz")
    rois, points, features, grad = (torch.tensor(case[k]) for k in ("rois_bottom", "pts", "features", "grad_out"))
    options = case["out_size"], case["max_pts"], mode, "bottom"
    with OurOps(key):
        pooled, argmax, table = pkt.roiaware_pool3d(
            rois, points, features.requires_grad_(), *options, return_indices=True
        )
        pooled.backward(grad)
    tolerance = {"rtol": 0, "atol": 0 if mode == "max" else 1e-5, "equal_nan": True}
    assert_close(pooled.detach().numpy(), case[f"mmcv_{mode}_pooled"], **tolerance)
    assert_close(argmax.numpy(), case["mmcv_max_argmax"] * (mode == "max"))
    assert_close(table.numpy(), case["mmcv_table"])
    assert_close(features.grad.numpy(), case[f"mmcv_{mode}_grad_in"], **tolerance)


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("origin", ["center", "bottom"])
def test_the_portable_path_equals_the_kernel(origin, dtype, mode):
    rois, points, features = tensors(1, 20, 2000, 83)
    rois[0, 3], rois[1, 5], rois[2, 4], rois[3, 0], points[5, 1] = -1, 0, torch.inf, torch.nan, torch.nan
    features = features.to(dtype).requires_grad_()

    def pool(features):
        return pkt.roiaware_pool3d(rois, points, features, (3, 2, 2), 12, mode, origin, margin=0.1, return_indices=True)

    expected = results_and_gradients(pool, [features])
    with OurOps(torch.DispatchKey.PrivateUse1):
        assert_close(results_and_gradients(pool, [features]), expected)


def test_the_portable_path_loops_over_neither_boxes_nor_points_and_stays_on_its_device():
    class Counter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **kwargs or {})

    counts = []
    for inputs in tensors(0, 3, 300), tensors(0, 300, 3000):
        # A tensor made without naming the inputs' device would land on "meta" and fail.
        with Counter() as counter, torch.device("meta"):
            options = [1, 1, 1], 5, "max", "center", 0.0
            pooled = _roiaware_pool3d.portable.pool(*inputs, *options)
            _roiaware_pool3d.portable.backward(pooled, *inputs, *options)
            _roiaware_pool3d.portable.indices(*inputs, *options)
        counts.append(counter.calls)
    assert counts[1] - counts[0] < 150  # a few more rounds of pairing, for 297 more boxes


def test_bfloat16_rounds_as_torch_does():
    features = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).reshape(1, -1)
    features = torch.cat([features, features.roll(1)])
    pooled = pkt.roiaware_pool3d(torch.ones(1, 7), torch.ones(2, 3), features, 1, mode="avg")
    assert_close(pooled.flatten(), (features.float().sum(0) / 2).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_features_from_an_autocast_layer_with_float32_geometry():
    rois, points, inputs = tensors(2)
    rois[:, 0] += 70
    points[:, 0] += 70
    layer = torch.nn.Linear(5, 8)
    with torch.autocast("cpu"):
        features = layer(inputs)
        pooled = pkt.RoIAwarePool3d(12)(rois, points, features)
    assert_close(pooled, pkt.roiaware_pool3d(rois, points, features.float(), 12).bfloat16(), rtol=0, atol=0)
    pooled.relu_().sum().backward()
    assert layer.weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_cpu_tensors_are_not_copied(dtype):
    rois, points, features = tensors(3)
    features = features.to(dtype)
    job = _roiaware_pool3d._prepare(rois, points, features, 2, 8, "max", "center", 0.0)
    assert [array.ctypes.data for array in job[:3]] == [tensor.data_ptr() for tensor in (rois, points, features)]


def test_shapes_on_the_meta_device():
    found = pkt.roiaware_pool3d(*(t.to("meta") for t in tensors(0)), (2, 3, 4), 9, return_indices=True)
    assert [tuple(part.shape) for part in found] == [(6, 2, 3, 4, 5), (6, 2, 3, 4, 5), (6, 2, 3, 4, 9)]


def test_a_second_derivative_is_refused():
    rois, points, features = tensors(0)
    loss = pkt.roiaware_pool3d(rois, points, features.requires_grad_(), 2).square().sum()
    (grad,) = torch.autograd.grad(loss, features, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivative only"):
        grad.sum().backward()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_gpu_gives_the_firsts_result():
    first, second = (pkt.roiaware_pool3d(*(t.to(f"cuda:{n}") for t in tensors(0)), 4) for n in range(2))
    assert second.device.index == 1
    assert_close(first.cpu(), second.cpu(), rtol=0, atol=0)
