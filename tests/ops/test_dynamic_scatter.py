import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pillarkit import ops


@given(
    seed=st.integers(0, 2**32 - 1),
    points=st.sampled_from([0, 1, 64, 300]),
    columns=st.sampled_from([1, 3, 4]),
    channels=st.sampled_from([1, 16, 70]),
    index=st.sampled_from([(np.int32, 1), (np.int32, 2**29), (np.int64, 2**12), (np.int64, 2**61)]),
    reduce=st.sampled_from(["max", "mean", "sum"]),
    dtype=st.sampled_from([np.float32, np.float16, np.float64]),
)
def test_matches_a_loop_over_voxels(seed, points, columns, channels, index, reduce, dtype):
    rng = np.random.default_rng(seed)
    coords = rng.integers(-1, 4, (points, columns), index[0]) * index[1]
    features = rng.integers(-9, 3, (points, channels)).astype(dtype)
    voxels = np.unique(coords[(coords >= 0).all(axis=1)], axis=0)
    grad = rng.integers(-9, 9, (len(voxels), channels)).astype(dtype)
    expected, expected_grad, point_voxel = np.zeros_like(grad), np.zeros_like(features), np.full(points, -1, np.int32)
    for row, voxel in enumerate(voxels):
        members = np.flatnonzero((coords == voxel).all(axis=1))
        expected[row], point_voxel[members] = getattr(features[members].astype(float), reduce)(axis=0), row
        if reduce == "max":
            expected_grad[members[features[members].argmax(axis=0)], range(channels)] = grad[row]
        else:
            expected_grad[members] = grad[row] / (len(members) if reduce == "mean" else 1)

    found, eps = ops.dynamic_scatter(features, coords, reduce), np.finfo(dtype).eps
    assert_array_equal(found.coords, voxels, strict=True)
    assert_array_equal(found.point_voxel, point_voxel, strict=True)
    assert_allclose(found.features, expected, rtol=eps, strict=True)
    assert_allclose(
        ops.dynamic_scatter_backward(grad, features, coords, reduce), expected_grad, rtol=2 * eps, strict=True
    )


def test_max_skips_nan_and_keeps_minus_infinity():
    found = ops.dynamic_scatter(np.float32([[np.nan, -np.inf], [1, -np.inf]]), [[2], [2]])
    assert found.features.tolist() == [[1, -np.inf]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones((2, 4)), np.ones((2, 3))), TypeError, "coords must hold integers"),
        ((np.ones((3, 4)), np.ones((2, 3), int)), ValueError, r"features must have shape \(2, C\)"),
        ((np.ones((2, 4)), np.ones((2, 3), int), "min"), ValueError, "reduce must be one of"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.dynamic_scatter(*arguments)


def test_threads_share_out_the_voxels(monkeypatch):
    rng = np.random.default_rng(0)
    features, coords = rng.random((500, 5), np.float32), rng.integers(-1, 6, (500, 2))
    expected = ops.dynamic_scatter(features, coords, "mean").features
    monkeypatch.setattr("pillarkit._cpu.dynamic_scatter._VALUES_PER_THREAD", 1)
    monkeypatch.setattr("pillarkit._cpu.threads._chosen_threads", 5)
    np.testing.assert_array_equal(ops.dynamic_scatter(features, coords, "mean").features, expected)
