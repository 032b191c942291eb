import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

import pillarkit.torch as pkt
from tests.ops import reference


class Frames(Dataset):
    """Large enough that the parent uses its thread pool."""

    def __init__(self):
        self.pool = pkt.RoIAwarePool3d(4)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        rois, points, features = map(torch.from_numpy, reference.pooling_inputs(index, 60, 9000, 128, extent=10))
        pooled = self.pool(rois, points, features.requires_grad_())
        return [
            pooled.detach(),
            pkt.iou_3d(rois, rois),
            pkt.nms(rois, rois[:, 0], 0.1),
            pkt.points_in_boxes(points, rois),
            pkt.voxelize(points, (1, 1, 4), (-10, -10, -2, 10, 10, 2)).voxels,
        ]


@pytest.fixture(scope="module")
def expected():
    return [Frames()[index] for index in range(8)]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("start", [m for m in ("fork", "spawn") if m in multiprocessing.get_all_start_methods()])
def test_dataloader_workers_after_calls_in_the_parent(expected, start):
    loader = DataLoader(Frames(), batch_size=None, num_workers=4, multiprocessing_context=start, timeout=120)
    assert_close(list(loader), expected, rtol=0, atol=0)


def test_eight_threads_at_once(expected):
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(Frames().__getitem__, list(range(8)) * 4)), expected * 4, rtol=0, atol=0)
