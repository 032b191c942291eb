"""The second stage, by the rules of `detect.refiner` and `refine.regions`."""

import math

import torch
from torch import Tensor

from pillarkit._cloud import MAX_POINTS
from pillarkit._cpu.hits import Cells
from pillarkit._cpu.voxelize import LARGEST_VALUE
from pillarkit._triton import roiaware_pool3d
from pillarkit.detect.backends.cuda.decoder import Rows, survivors
from pillarkit.detect.backends.cuda.network import DeviceNetwork
from pillarkit.model import Description, Refinement
from pillarkit.refine.regions import FLIP, OUTPUTS, SCORE, TERM_UNIT


class BoxRefiner:
    def __init__(self, description: Description, refinement: Refinement, device: torch.device, dtype: torch.dtype):
        self._refinement, self._selection, self._dtype = refinement, description.selection, dtype
        self._network = DeviceNetwork(refinement.graph(), device, dtype)
        self._margin = torch.tensor(refinement.margin, dtype=torch.float32, device=device)
        self._cells = torch.tensor(refinement.cells, dtype=torch.float32, device=device)
        indices = torch.meshgrid(*(torch.arange(side, device=device) for side in refinement.cells), indexing="ij")
        self._middles = 2 * torch.stack(indices, 3) + 1
        self._classes = torch.arange(len(description.classes), device=device)

    def __call__(self, points: Tensor, proposals: Rows) -> Rows:
        """The corrected boxes, suppressed once more and best first."""
        refinement, (boxes, scores, labels) = self._refinement, proposals
        unused = scores < 0
        boxes = boxes.masked_fill(unused[..., None], 0)
        sizes = boxes[..., 3:6] * refinement.growth + self._margin
        regions = torch.cat([boxes[..., :3], sizes, boxes[..., 6:]], 2)
        valid = (points.abs() <= float(LARGEST_VALUE)).all(2, keepdim=True)
        xyz, cells = points[..., :3].masked_fill(~valid, math.nan).contiguous(), Cells(refinement.cells, MAX_POINTS)
        frames = zip(regions.masked_fill(unused[..., None], 0), xyz, strict=True)
        means = torch.cat([roiaware_pool3d.forward(rois, cloud, cloud, cells, True) for rois, cloud in frames])

        maps = self._describe(means, regions.flatten(0, 1), boxes.flatten(0, 1), labels.flatten())
        (outputs,) = self._network.run(maps.to(self._dtype)).values()
        if outputs.shape[1:] != (1, 1, OUTPUTS):
            raise ValueError(f"the second stage's network must end in one cell of {OUTPUTS}, got {outputs.shape[1:]}")
        outputs = outputs.view(*scores.shape, OUTPUTS).float().nan_to_num()
        own = outputs[..., SCORE].clamp(-30, 30).sigmoid()
        scores = scores ** (1 - refinement.score_weight) * own**refinement.score_weight
        scores = scores.masked_fill(unused | (scores < self._selection.score_threshold), -1)
        return survivors(Rows(_correct(boxes, sizes, outputs), scores, labels), self._selection)

    def _describe(self, means: Tensor, regions: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        regions = regions[:, None, None, None]
        offsets = _turn(means - regions[..., :3], -regions[..., 6])
        offsets = (offsets / regions[..., 3:6] * 2 + 1) * self._cells - self._middles
        empty = (means == 0).all(4, keepdim=True)
        per_height = torch.cat([torch.ones_like(offsets[..., :1]), offsets], 4).masked_fill_(empty, 0).flatten(3)
        flags = (labels[:, None] == self._classes).float()
        constants = torch.cat([boxes[:, 3:6].clamp(min=1e-3).log(), flags, torch.ones_like(flags[:, :1])], 1)
        return torch.cat([per_height, constants[:, None, None].expand(*per_height.shape[:3], -1)], 3)


def _turn(vectors: Tensor, angle: Tensor) -> Tensor:
    (x, y, z), cos, sin = vectors.unbind(-1), angle.cos(), angle.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos, z], -1)


def _correct(boxes: Tensor, region_sizes: Tensor, outputs: Tensor) -> Tensor:
    terms = (outputs[..., :7] * TERM_UNIT).clamp(-2, 2)
    centres = boxes[..., :3] + _turn(terms[..., :3] * region_sizes / 2, boxes[..., 6])
    yaws = boxes[..., 6:].double() + terms[..., 6:] + (outputs[..., FLIP, None] > 0).double() * math.pi
    yaws = (yaws + math.pi) % math.tau - math.pi
    return torch.cat([centres, boxes[..., 3:6] * terms[..., 3:6].exp(), yaws.float()], 2)
