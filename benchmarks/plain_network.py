"""KITTI PointPillars in plain PyTorch, as frameworks train it: padded pillars, and a loss at every anchor.

Its tensors have OpenPCDet's names, so that pillarkit can import it.
"""

import math
from pathlib import Path

import numpy as np
import torch
from spconv.pytorch.utils import PointToVoxel
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import plain
from benchmarks.scans import KITTI_RANGE, KITTI_SIZE
from benchmarks.timing import SHARED

CONFIG = SHARED / "peers/openpcdet_config/cfgs/kitti_models/pointpillar.yaml"
SIDES, MAX_PILLARS = (496, 432), 16_000
# For each class: an anchor's z and size, and the IoU limits of a match and of background.
_CLASSES = (
    ((-1.0, 3.9, 1.6, 1.56), 0.6, 0.45),
    ((0.265, 0.8, 0.6, 1.73), 0.5, 0.35),
    ((0.265, 1.76, 0.6, 1.73), 0.5, 0.35),
)


def _unit(layer: nn.Module) -> list[nn.Module]:
    return [layer, nn.BatchNorm2d(layer.out_channels, 1e-3, 0.01), nn.ReLU(inplace=True)]


class Network(nn.Module):
    """From the canvas to the class, box and direction maps."""

    def __init__(self) -> None:
        super().__init__()
        blocks, deblocks, inputs = nn.ModuleList(), nn.ModuleList(), 64
        for width, layers, stride in (64, 3, 1), (128, 5, 2), (256, 5, 4):
            units = [nn.Identity(), *_unit(nn.Conv2d(inputs, width, 3, 2, 1, bias=False))]
            units += [part for _ in range(layers) for part in _unit(nn.Conv2d(width, width, 3, 1, 1, bias=False))]
            blocks.append(nn.Sequential(*units))
            deblocks.append(nn.Sequential(*_unit(nn.ConvTranspose2d(width, 128, stride, stride, bias=False))))
            inputs = width
        self.backbone_2d = nn.ModuleDict({"blocks": blocks, "deblocks": deblocks})
        heads = {"conv_cls": 18, "conv_box": 42, "conv_dir_cls": 12}
        self.dense_head = nn.ModuleDict({name: nn.Conv2d(384, width, 1) for name, width in heads.items()})
        nn.init.constant_(self.dense_head.conv_cls.bias, -math.log(99))
        encoder = nn.ModuleDict({"linear": nn.Linear(10, 64, bias=False), "norm": nn.BatchNorm1d(64, 1e-3, 0.01)})
        self.vfe = nn.ModuleDict({"pfn_layers": nn.ModuleList([encoder])})
        self._voxelize = PointToVoxel(list(KITTI_SIZE), list(KITTI_RANGE), 4, MAX_PILLARS, 32)

    def canvas(self, scans: list[np.ndarray]) -> Tensor:
        binned, layer = [self._voxelize(torch.from_numpy(points)) for points in scans], self.vfe.pfn_layers[0]
        features = plain.decorate(*map(torch.cat, zip(*binned, strict=True)), KITTI_RANGE)
        pillars = layer.norm(layer.linear(features).permute(0, 2, 1)).relu().max(2).values
        parts = pillars.split([len(coords) for _, coords, _ in binned])
        return torch.stack(
            [plain.scatter(part, coords, SIDES) for part, (_, coords, _) in zip(parts, binned, strict=True)]
        )

    def forward(self, canvas: Tensor) -> list[Tensor]:
        branches = []
        for block, deblock in zip(self.backbone_2d.blocks, self.backbone_2d.deblocks, strict=True):
            canvas = block(canvas)
            branches.append(deblock(canvas))
        joined = torch.cat(branches, 1)
        return [head(joined) for head in self.dense_head.values()]

    def save(self, path: Path) -> Path:
        torch.save({"model_state": self.state_dict()}, path)
        return path


def anchors() -> Tensor:
    """[cells, classes, 2, 7]."""
    boxes = torch.zeros(248, 216, 3, 2, 7)
    boxes[..., 0] = torch.linspace(0, 69.12, 216)[:, None, None]
    boxes[..., 1] = torch.linspace(-39.68, 39.68, 248)[:, None, None, None]
    boxes[..., 2:6] = torch.tensor([shape for shape, _, _ in _CLASSES])[:, None]
    boxes[..., 1, 6] = 1.57
    return boxes.flatten(0, 1)


def _upright_iou(a: Tensor, b: Tensor) -> Tensor:
    half_a, half_b = (
        torch.where(each[:, 6:].cos().abs() > 0.5**0.5, each[:, 3:5], each[:, [4, 3]]) / 2 for each in (a, b)
    )
    low = torch.maximum((a[:, :2] - half_a)[:, None], b[:, :2] - half_b)
    high = torch.minimum((a[:, :2] + half_a)[:, None], b[:, :2] + half_b)
    sides = (high - low).clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / ((a[:, 3] * a[:, 4])[:, None] + b[:, 3] * b[:, 4] - shared)


def assign(grid: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's class from 1, or 0 for background and -1 for neither; and its box."""
    classes, matches = torch.zeros(grid.shape[:3], dtype=torch.long), grid.clone()
    for label, (_, matched, unmatched) in enumerate(_CLASSES):
        if len(own := boxes[labels == label]):
            overlaps = _upright_iou(grid[:, label].flatten(0, 1), own)
            best, owners = overlaps.max(1)
            forced = ((overlaps >= overlaps.amax(0) - 1e-5) & (overlaps > 0)).any(1)
            classes[:, label] = torch.where(forced | (best >= matched), label + 1, -(best >= unmatched).long()).view(
                -1, 2
            )
            matches[:, label] = own[owners].view(-1, 2, 7)
    return classes.flatten(), matches.flatten(0, 2)


def losses(maps: list[Tensor], grid: Tensor, truth: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    classes, boxes = map(torch.stack, zip(*(assign(grid, *each) for each in truth), strict=True))
    logits, terms, directions = (each.float().permute(0, 2, 3, 1).reshape(*classes.shape, -1) for each in maps)
    grid, positive = grid.flatten(0, 2), classes > 0
    share = 1 / positive.sum(1, keepdim=True).clamp(min=1) / len(truth)

    wanted, scores = functional.one_hot(classes.clamp(min=0), 4)[..., 1:].float(), logits.sigmoid()
    focus = (0.75 - 0.5 * wanted) * (wanted - scores).square()
    focal = focus * functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")

    diagonal = grid[:, 3:5].norm(dim=1)
    shifts = (boxes[..., :3] - grid[:, :3]) / torch.stack([diagonal, diagonal, grid[:, 5]], 1)
    errors = terms - torch.cat([shifts, (boxes[..., 3:6] / grid[:, 3:6]).log(), boxes[..., 6:] - grid[:, 6:]], 2)
    errors = torch.cat([errors[..., :6], errors[..., 6:].sin()], 2)
    smooth = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=1 / 9)

    backwards = ((boxes[..., 6] - 0.78539) % math.tau >= math.pi).long()
    wrong = functional.cross_entropy(directions.transpose(1, 2), backwards, reduction="none")
    return {
        "class": (focal.sum(2) * (classes >= 0) * share).sum(),
        "box": 2 * (smooth.sum(2) * positive * share).sum(),
        "direction": 0.2 * (wrong * positive * share).sum(),
    }
