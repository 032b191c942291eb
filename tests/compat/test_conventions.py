"""Each library's origins, orders, shapes and types."""

import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pillarkit.compat import mmcv, mx_driving, pcdet, spconv
from tests.ops import reference

BOX = torch.tensor([[0.0, 0, 0, 4, 2, 2, 0]])
LOW_HIGH_FACE_NEAR = torch.tensor([[0, 0, -0.5], [0, 0, 1.5], [2, 0, 0.5], [2.005, 0, 0.5]])
ROW = torch.tensor([[x, 0.0, 0, 4, 2, 2, 0] for x in (0, 1, 9)])
SCORES = torch.tensor([0.5, 0.9, 0.7])
GRID = [1, 1, 2], [0, 0, -1, 4, 3, 1]
CLOUD = torch.tensor([[3.5, 0.5, 0, 1], [0.5, 2.5, 0, 2], [3.25, 0.25, 0, 3], [9, 0, 0, 4], [1.5, 1.5, 0, 5]])


def assert_int32(found, expected):
    assert_close(found, torch.tensor(expected, dtype=torch.int32))


def test_the_rfcs_example():
    torch.manual_seed(20260702)
    inputs = torch.randn(10, 7), torch.randn(128, 3), torch.randn(128, 256)
    out = mx_driving.roiaware_pool3d(*inputs, out_size=4, max_pts_per_voxel=128, mode=0)
    assert_close(out.numpy(), reference.roiaware_pool3d(*(t.numpy() for t in inputs), 4, origin="bottom")[0])
    with pytest.raises(ValueError, match=r"mode must be 0 \(max\) or 1 \(avg\), got 2"):
        mx_driving.roiaware_pool3d(*inputs, 4, 128, 2)


def test_pooling_origins_and_faces():
    features = torch.tensor([[1.0], [2], [5], [100]])
    assert mmcv.RoIAwarePool3d(1, mode="avg")(BOX, LOW_HIGH_FACE_NEAR, features).item() == 2
    assert mx_driving.roiaware_pool3d(BOX, LOW_HIGH_FACE_NEAR, features, 1, 8, 1).item() == 2
    assert pcdet.RoIAwarePool3d(1)(BOX, LOW_HIGH_FACE_NEAR, features, pool_method="avg").item() == 3


def test_points_in_boxes():
    points, boxes = LOW_HIGH_FACE_NEAR.expand(2, 4, 3), torch.stack([BOX, BOX + 50])
    assert_int32(mmcv.points_in_boxes_part(points, boxes), [[-1, 0, -1, -1], [-1] * 4])
    assert_int32(pcdet.points_in_boxes_gpu(points, boxes), [[0, -1, 0, -1], [-1] * 4])
    assert_int32(mx_driving.points_in_box(boxes[:1], points[:1]), [[0, -1, 0, -1]])
    assert_int32(mmcv.points_in_boxes_all(points, boxes), [[[0], [1], [0], [0]], [[0]] * 4])
    assert_int32(mx_driving.points_in_boxes_all(boxes[:1], points[:1]), [[[0], [1], [0], [0]]])
    assert_int32(pcdet.points_in_boxes_cpu(points[0], BOX), [[1, 0, 1, 1]])
    found = pcdet.points_in_boxes_cpu(points[0].double().numpy(), BOX.numpy())
    np.testing.assert_array_equal(found, np.int32([[1, 0, 1, 1]]), strict=True)
    assert mmcv.points_in_boxes_cpu(points[:0], boxes[:0]).shape == (0, 4, 1)
    with pytest.raises(ValueError, match=r"boxes must have shape \(2, rows, columns\), got \(1, 1, 7\)"):
        mmcv.points_in_boxes_part(points, boxes[:1])


def test_roi_point_pooling():
    inputs = LOW_HIGH_FACE_NEAR[None], torch.arange(4.0).reshape(1, 4, 1), torch.cat([BOX, BOX + 50])[None]
    for (pooled, empty), taken in (
        (mmcv.RoIPointPool3d(3)(*inputs), [1, 1, 1]),
        (mx_driving.roipoint_pool3d(3, *inputs), [1, 1, 1]),
        (pcdet.RoIPointPool3d(3, (0, 0, 0))(*inputs), [0, 2, 0]),
        (pcdet.RoIPointPool3d(3, (0.1, 0, 0))(*inputs), [0, 2, 3]),
        (pcdet.RoIPointPool3d(3)(*inputs), [0, 1, 2]),
    ):
        assert_close(pooled[0], torch.stack([torch.cat(inputs[:2], 2)[0, taken], torch.zeros(3, 4)]))
        assert_int32(empty, [[0, 1]])
    assert mmcv.RoIPointPool3d(3)(*(tensor.half() for tensor in inputs))[0].dtype == torch.float16


def test_overlaps_take_z_at_the_centre_and_carry_no_gradient():
    tall = torch.tensor([[0.0, 0, 2, 4, 2, 4, 0]], requires_grad=True)
    for iou in mmcv.boxes_iou3d, pcdet.boxes_iou3d_gpu, pcdet.boxes_aligned_iou3d_gpu:
        assert_close(iou(BOX, tall), torch.tensor([[0.2]]))
        assert not iou(BOX, tall).requires_grad
    assert_close(pcdet.paired_boxes_iou3d_gpu(BOX, tall), torch.tensor([0.2]))
    assert_close(pcdet.boxes_iou_bev(BOX, ROW), torch.tensor([[1, 0.6, 0]]))
    assert_close(pcdet.boxes_bev_iou_cpu(BOX.numpy(), ROW.numpy()), np.float32([[1, 0.6, 0]]))


def test_nms():
    def run(function, *args, **options):
        kept, nothing = function(*args, **options)
        assert (kept.dtype, nothing) == (torch.int64, None)
        return kept.tolist()

    assert run(pcdet.nms_gpu, ROW, SCORES, 0.1, NMS_TYPE="nms_gpu") == [1, 2]
    assert run(pcdet.nms_gpu, ROW, SCORES, 0.9, pre_maxsize=2) == [1, 2]
    crossed = torch.tensor([[0, 0, 0, 4, 1, 1, 0], [0, 0, 0, 4, 1, 1, 1.5]])
    assert run(pcdet.nms_gpu, crossed, SCORES[:2], 0.5) == [1, 0]
    assert run(pcdet.nms_normal_gpu, crossed, SCORES[:2], 0.5) == [1]
    assert mmcv.nms3d(ROW, SCORES, 0.1).tolist() == [1, 2]
    flat = ROW[:, [0, 1, 3, 4, 6]]
    dets, keep = mmcv.nms_rotated(flat, SCORES, 0.1, labels=torch.arange(3))
    assert keep.tolist() == [1, 2]
    assert_close(dets, torch.cat([flat, SCORES[:, None]], 1)[1:])
    assert mmcv.nms_rotated(flat[:0], SCORES[:0], 0.1)[1] is None


def test_the_angles_sense():
    diagonal, square = torch.tensor([[0, 0, 6, 1, 0.785]]), torch.tensor([[1.5, 1.5, 0.2, 0.2, 0]])
    assert mmcv.box_iou_rotated(square, diagonal, "iof").item() == pytest.approx(1)
    assert mmcv.box_iou_rotated(square, diagonal, "iof", clockwise=False).item() == 0


def test_voxelization_in_training_evaluation_and_dynamic_modes():
    layer = pickle.loads(pickle.dumps(mmcv.Voxelization(*GRID, 2, (2, 3))))
    voxels, coors, counts = layer(CLOUD)
    assert_close(voxels, torch.stack([CLOUD[[0, 2]], CLOUD[[1, 1]] * torch.tensor([[1], [0]])]))
    assert_int32(coors, [[0, 0, 3], [0, 2, 0]])
    assert_int32(counts, [2, 1])
    assert len(layer.eval()(CLOUD)[0]) == 3
    assert (layer.grid_size.tolist(), layer.pcd_shape) == ([4, 3, 1], [1, 3, 4])
    assert_int32(mmcv.Voxelization(*GRID, -1)(CLOUD), [[0, 0, 3], [0, 2, 0], [0, 0, 3], [-1, -1, -1], [0, 1, 1]])


def test_dynamic_scatter_with_a_batch_column():
    coors = torch.nn.functional.pad(mmcv.voxelization(CLOUD, *GRID, -1), (1, 0))
    coors[4, 0] = 1
    for average, expected in (True, [2.0, 2, 5]), (False, [3.0, 2, 5]):
        features, voxels = mmcv.DynamicScatter(*GRID, average)(CLOUD, coors)
        assert features[:, 3].tolist() == expected
        assert_int32(voxels, [[0, 0, 0, 3], [0, 0, 2, 0], [1, 0, 1, 1]])


def test_point_to_voxel():
    generator = pickle.loads(pickle.dumps(spconv.PointToVoxel(*GRID, 4, 2, 3)))
    voxels, indices, counts, ids = generator.generate_voxel_with_id(CLOUD, empty_mean=True)
    assert_close(voxels[0], torch.stack([CLOUD[0], CLOUD[2], (CLOUD[0] + CLOUD[2]) / 2]))
    assert_int32(indices, [[0, 0, 3], [0, 2, 0]])
    assert_int32(counts, [2, 1])
    assert_close(ids, torch.tensor([0, 1, 0, -1, -1]))
    with pytest.raises(ValueError, match=r"pc must have shape \(N, 4\)"):
        generator(CLOUD[:, :3])


def test_point_to_voxel_equals_spconvs():
    utils = pytest.importorskip("spconv.pytorch.utils")
    settings = [0.25, 0.5, 1], [-8, -9, -2, 8, 7, 1], 3, 900, 3
    points = torch.from_numpy(reference.random_points(np.random.default_rng(0), 20_000))
    ours, theirs = spconv.PointToVoxel(*settings), utils.PointToVoxel(*settings)
    assert_close(ours(points), theirs(points), rtol=0, atol=0)
    assert_close(ours.generate_voxel_with_id(points), theirs.generate_voxel_with_id(points), rtol=0, atol=0)
    for name in "ndim", "vsize", "coors_range", "grid_size", "grid_stride", "device":
        assert getattr(ours, name) == getattr(theirs, name)
