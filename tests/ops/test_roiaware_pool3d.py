import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pillarkit as pk
from pillarkit import ops
from tests.ops import reference

BOX = np.array([[0, 0, 0, 4, 2, 2, 0]], np.float32)
RECORDED = ["parta2", "truncation", "ties", "noncubic", "one_cell", "nonfinite"]


def assert_matches(rois, points, features, out_size, slots, mode, origin="center", margin=0.0):
    arguments = rois, points, features, out_size, slots, mode, origin
    expected = reference.roiaware_pool3d(*arguments, margin)
    for found, wanted in zip(
        ops.roiaware_pool3d(*arguments, margin=margin, return_indices=True), expected, strict=True
    ):
        assert_array_equal(found, wanted, strict=True)
    assert_array_equal(ops.roiaware_pool3d(*arguments, margin=margin), expected[0], strict=True)

    grad = (np.random.default_rng(0).integers(-8, 9, expected[0].shape) / 8).astype(features.dtype)  # sums are exact
    found = ops.roiaware_pool3d_backward(grad, rois, points, features, slots, mode, origin, margin=margin)
    wanted = reference.roiaware_pool3d_backward(grad, *expected[1:], len(points), mode)
    assert found.dtype == features.dtype
    assert_allclose(found, wanted, rtol=np.finfo(features.dtype).eps, atol=1e-12 if found.itemsize == 8 else 1e-5)
    assert_array_equal(ops.roiaware_pool3d_vjp(*arguments, margin=margin)[1](grad), found)
    return expected


@given(
    seed=st.integers(0, 2**32 - 1),
    boxes=st.sampled_from([0, 1, 9]),
    points=st.sampled_from([0, 1, 100, 777]),
    channels=st.sampled_from([0, 1, 3, 16, 17, 64, 83, 150]),
    out_size=st.sampled_from([1, 2, (3, 1, 5), 17]),
    slots=st.sampled_from([2, 4, 300]),
    mode=st.sampled_from(["max", "avg"]),
    origin=st.sampled_from(["center", "bottom"]),
    margin=st.sampled_from([0, 0, 0.3]),
    dtype=st.sampled_from([np.float32, np.float16, np.float64]),
)
def test_matches_the_plain_algorithm(seed, boxes, points, channels, out_size, slots, mode, origin, margin, dtype):
    assert_matches(
        *reference.pooling_inputs(seed, boxes, points, channels, dtype), out_size, slots, mode, origin, margin
    )


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("boxes", "count", "channels"), [(8, 1000, 83), (8, 1000, 7), (300, 30, 83)])
def test_ties_and_values_that_are_not_finite(mode, dtype, boxes, count, channels):
    rois, points, features = reference.pooling_inputs(1, boxes, count, channels, extent=1 if boxes > count else 3)
    features = np.random.default_rng(0).choice([-1, 0, 1, np.nan, np.inf, -np.inf], features.shape).astype(dtype)
    assert_matches(rois, points, features, 3, 5, mode)


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize(("peer", "origin"), [("mmcv", "bottom"), ("openpcdet", "center")])
@pytest.mark.parametrize("name", RECORDED)
def test_peers_recorded_results(shared, name, peer, origin, mode):
    case = np.load(shared / "peers" / "roiaware" / f"{name}.npz")
    arrays, options = (case[f"rois_{origin}"], case["pts"], case["features"]), (case["max_pts"], mode, origin)
    pooled, argmax, table = ops.roiaware_pool3d(*arrays, case["out_size"], *options, return_indices=True)
    tolerance = 0 if mode == "max" else 1e-5
    assert_allclose(pooled, case[f"{peer}_{mode}_pooled"], rtol=0, atol=tolerance)
    assert_array_equal(argmax, case[f"{peer}_max_argmax"] if mode == "max" else 0)
    assert_array_equal(table, case[f"{peer}_table"])
    grad = ops.roiaware_pool3d_backward(case["grad_out"], *arrays, *options)
    assert_allclose(grad, case[f"{peer}_{mode}_grad_in"], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("boxes", "out_size", "channels", "points", "slots", "mode", "dtype"),
    [
        pytest.param(10, (4, 4, 4), 256, 128, 128, "max", np.float32, id="max_float32_common"),
        pytest.param(10, (4, 4, 4), 256, 128, 128, "avg", np.float32, id="avg_float32_common"),
        pytest.param(20, (4, 4, 4), 512, 256, 128, "max", np.float16, id="max_float16_channels_512"),
        pytest.param(20, (4, 4, 4), 512, 256, 128, "avg", np.float16, id="avg_float16_channels_512"),
        pytest.param(6, (2, 3, 4), 64, 96, 32, "max", np.float32, id="small_voxel_grid"),
    ],
)
def test_rfc_random_cases(boxes, out_size, channels, points, slots, mode, dtype):
    rois, cloud, features = (a.astype(dtype) for a in reference.pooling_inputs(20260702, boxes, points, channels))
    arguments = features, out_size, slots, mode, "bottom"
    expected = assert_matches(rois.astype(np.float32), cloud.astype(np.float32), *arguments)[0]
    assert expected.any()
    assert_array_equal(ops.roiaware_pool3d(rois, cloud, *arguments), expected, strict=True)


@pytest.mark.parametrize(("mode", "values", "winners"), [("max", [3, 8], [1, 0]), ("avg", [2, 5], [0, 0])])
def test_rfc_truncation_case(mode, values, winners):
    features = np.array([[1, 8], [3, 2], [90, 90], [99, 99]], np.float32)
    found = ops.roiaware_pool3d(
        BOX, np.full((4, 3), 0.5, np.float32), features, 1, 3, mode, "bottom", return_indices=True
    )
    assert [array.ravel().tolist() for array in found] == [values, winners, [2, 0, 1]]


@pytest.mark.parametrize(("mode", "winner"), [("max", -1), ("avg", 0)])
def test_rfc_empty_case(mode, winner):
    points, features = np.full((2, 3), 50, np.float32), np.ones((2, 2), np.float32)
    pooled, argmax, table = ops.roiaware_pool3d(BOX, points, features, 2, 4, mode, "bottom", return_indices=True)
    assert_array_equal(pooled, np.zeros((1, 2, 2, 2, 2), np.float32), strict=True)
    assert_array_equal(argmax, np.full((1, 2, 2, 2, 2), winner, np.int32), strict=True)
    assert_array_equal(table, np.zeros((1, 2, 2, 2, 4), np.int32), strict=True)


@pytest.mark.parametrize(("mode", "values", "grads"), [("max", [-1, -1], [0, 2, 0]), ("avg", [-2, -1], [0, 1.5, 0.5])])
def test_a_shared_point_and_negative_features(mode, values, grads):
    rois = np.array([[0, 0, 0, 4, 2, 2, 0], [2, 0, 0, 4, 2, 2, 0]], np.float32)
    points, features = np.float32([[50, 0, 0], [1, 0, 0], [-1, 0, 0]]), np.float32([[1e6], [-1], [-3]])
    pooled, backward = ops.roiaware_pool3d_vjp(rois, points, features, 1, mode=mode)
    assert pooled.ravel().tolist() == values
    assert backward(np.ones_like(pooled)).ravel().tolist() == grads


@pytest.mark.parametrize(("origin", "kept"), [("center", 1), ("bottom", 2)])
def test_origins(origin, kept):
    points, features = np.float32([[0, 0, -0.5], [0, 0, 1.5]]), np.float32([[1], [2]])
    assert ops.roiaware_pool3d(BOX, points, features, 1, mode="avg", origin=origin).item() == kept


def test_a_point_on_the_bottom_face_is_always_inside():
    rng = np.random.default_rng(0)
    rois = np.repeat(BOX, 500, axis=0)
    rois[:, 0], rois[:, 2], rois[:, 5] = np.arange(500) * 5, rng.uniform(-2, 0, 500), rng.uniform(1, 2, 500)
    assert ops.roiaware_pool3d(rois, rois[:, :3], np.ones((500, 1), np.float32), 1, origin="bottom").all()


def test_boxes_with_a_side_that_is_not_positive_hold_nothing():
    rois = np.repeat(BOX, 7, axis=0)
    rois[range(6), [3, 4, 5] * 2] = 0, 0, 0, -1, -1, -1
    pooled = ops.roiaware_pool3d(rois, np.zeros((1, 3), np.float32), np.ones((1, 1), np.float32), 1, margin=1.0)
    assert pooled.ravel().tolist() == [0] * 6 + [1]


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_points_that_lie_in_many_boxes(mode):
    table = assert_matches(*reference.pooling_inputs(8, 300, 30, 150, np.float64, extent=1), 2, 128, mode)[2]
    assert table[..., 0].sum() > 64 * 30


def test_sizes_past_the_rfcs_caps():
    table = assert_matches(*reference.pooling_inputs(2, 2, 9000, 1100, extent=1), (17, 1, 1), 400, "avg")[2]
    assert table.max() > 1024
    assert table[..., 0].max() > 256


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_the_same_bits_on_any_number_of_threads(mode):
    inputs = reference.pooling_inputs(3, 150, 9000, 200, extent=2)
    results = []
    try:
        for threads in 1, 3, 8:
            pk.set_num_threads(threads)
            pooled, backward = ops.roiaware_pool3d_vjp(*inputs, 3, 1000, mode)
            results.append((pooled.tobytes(), backward(pooled).tobytes()))
    finally:
        pk.set_num_threads(None)
    assert results[0] == results[1] == results[2]
    assert_array_equal(pooled[-2:], reference.roiaware_pool3d(inputs[0][-2:], *inputs[1:], 3, 1000, mode)[0])


def test_results_never_share_or_inherit_memory():
    rois, points, features = reference.pooling_inputs(4, 9, 300, 64)
    first = ops.roiaware_pool3d(rois, points, features, 32)
    part, expected = first[1:], first[1:].copy()
    del first
    for _ in range(2):
        later = ops.roiaware_pool3d(rois, points + 100, features, 32)
        assert not later.any()
        later += 1
        del later
    assert_array_equal(part, expected)


def test_extra_memory_does_not_follow_cells_times_slots():
    inputs = reference.pooling_inputs(5, 128, 16_000, 4, extent=30)
    ops.roiaware_pool3d_vjp(*inputs, 1)
    tracemalloc.start()
    pooled, _ = ops.roiaware_pool3d_vjp(*inputs, 12, 2**20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - pooled.nbytes < 2.5e6 * pk.get_num_threads()


def test_any_array_layout():
    inputs = reference.pooling_inputs(6)
    expected = ops.roiaware_pool3d(*inputs, 3)
    for change in np.asfortranarray, lambda a: a.astype(">f4"), lambda a: np.repeat(a, 2, axis=1)[:, ::2]:
        assert_array_equal(ops.roiaware_pool3d(*map(change, inputs), np.array([3, 3, 3])), expected, strict=True)


def test_half_precision_boxes_far_away_use_float32_geometry():
    rois, points, features = reference.pooling_inputs(7)
    rois[:, 0] += 70
    points[:, 0] += 70
    half = rois.astype(np.float16)
    expected = reference.roiaware_pool3d(half.astype(np.float32), points, features, 12)[0]
    assert_array_equal(ops.roiaware_pool3d(half, points, features, 12), expected)


@pytest.mark.slow
def test_an_output_of_more_than_2_to_the_31_elements():
    rois = np.repeat(BOX, 520, axis=0)
    rois[:, 0] = np.arange(520) * 5
    points = rois[:, :3] + np.float32([1.9, 0.9, 0.9])
    features = np.random.default_rng(0).uniform(1, 2, (520, 1024)).astype(np.float16)
    pooled, backward = ops.roiaware_pool3d_vjp(rois, points, features, 16)
    assert pooled.size > 2**31
    assert_array_equal(pooled[:, -1, -1, -1], features)
    assert np.count_nonzero(pooled.view(np.uint16)) == features.size
    assert_array_equal(backward(pooled), features)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rois": np.ones((2, 6))}, ValueError, r"rois must have shape \(N, 7\), got \(2, 6\)"),
        ({"points": np.ones((1, 4, 3))}, ValueError, r"points must have shape \(P, 3\)"),
        ({"features": np.ones((3, 2))}, ValueError, r"features must have shape \(4, C\), got \(3, 2\)"),
        ({"features": np.ones((4, 2), int)}, TypeError, "features must be float16, float32 or float64, got int64"),
        ({"mode": "sum"}, ValueError, "mode must be one of 'max', 'avg', got 'sum'"),
        ({"origin": "top"}, ValueError, "origin must be one of"),
        ({"out_size": 0}, ValueError, "out_size must be from 1 to"),
        ({"out_size": (2, 2)}, ValueError, "out_size must be one integer or three"),
        ({"out_size": (2, 2, 2.5)}, TypeError, "each of out_size must be an integer"),
        ({"out_size": 5000}, ValueError, "out_size must give at most"),
        ({"max_pts_per_voxel": 1}, ValueError, "max_pts_per_voxel must be from 2 to"),
        ({"rois": np.ones((10**5, 7)), "out_size": 500}, MemoryError, "the pooled features of shape"),
        ({"out_size": 64, "max_pts_per_voxel": 2**30, "return_indices": True}, MemoryError, "the point table"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        ops.roiaware_pool3d(
            **{"rois": BOX, "points": np.ones((4, 3)), "features": np.ones((4, 2)), "out_size": 2} | change
        )


def test_a_gradient_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"grad must have shape \(6, 2, 2, 2, 5\)"):
        ops.roiaware_pool3d_backward(np.ones((6, 2, 2, 2, 4)), *reference.pooling_inputs(0))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize(("channels", "out_size"), [(3, 5), (19, 2), (150, 1)])
def test_kept_winners_give_the_gradient_of_those_found_again(channels, out_size, dtype):
    rng = np.random.default_rng(0)
    rois, points = np.repeat(BOX, 90, axis=0), rng.uniform(-1, 1, (600, 3)).astype(np.float32)
    features = rng.integers(-3, 3, (600, channels)).astype(dtype)  # with ties
    features[::7], features[:, 1] = np.nan, -np.inf
    arguments = rois, points, features, out_size
    pooled, backward = ops.roiaware_pool3d_vjp(*arguments)
    grad = rng.normal(size=pooled.shape).astype(dtype)
    assert_array_equal(pooled, ops.roiaware_pool3d(*arguments))
    assert_array_equal(backward(grad), ops.roiaware_pool3d_backward(grad, rois, points, features))
