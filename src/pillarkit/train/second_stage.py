"""Training the second stage on the first's own proposals."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pillarkit import ops
from pillarkit.core.checks import read_only
from pillarkit.detect.backends import BackendSpec
from pillarkit.detect.pipeline import HostPipeline
from pillarkit.detect.stream import finish
from pillarkit.model import Model, Refinement
from pillarkit.model.heads.decoding import Boxes
from pillarkit.model.networks import refinement_network
from pillarkit.refine import regions
from pillarkit.torch.network import Network
from pillarkit.train.batches import Examples
from pillarkit.train.loop import Trainable
from pillarkit.train.pool import TrainingPool
from pillarkit.train.sample import IGNORED, VEHICLE_LENGTH, visible_labels
from pillarkit.train.setup import Setup

_REGIONS_A_ROW, _MIN_REGIONS = 128, 256  # in a batch
_NEAR = 0.2  # the IoU from which a proposal learns its object's box
_TRUCK_LENGTH = 6.0
# The IoU that earns a score of a half: for people, for cars, and for trucks, whose length is often a guess.
_FAIR_FITS = np.array([0.42, 0.57, 0.3])
_MIN_SCORE = 0.1  # of a poor box on an object
_JITTER = np.array([0.05, 0.06, 0.04, 0.06, 0.04, 0.04, 0.05])  # of the box's sides, and radians


class Regions(NamedTuple):
    maps: Tensor
    proposals: Tensor
    boxes: Tensor  # each proposal's object, or the proposal again
    near: Tensor  # whether it has an object
    right_class: Tensor
    weights: Tensor  # for the score


def new_refinement(classes: int, seed: int) -> Refinement:
    # A sparse car often has two likely boxes, one across the other. The overlap lets this stage choose between them.
    blank = Refinement(network="", proposal_threshold=0.18, proposal_overlap=0.35)
    return blank.with_graph(
        refinement_network(regions.input_channels(blank, classes), blank.cells[:2], regions.OUTPUTS, seed)
    )


class RegionBatches(torch.utils.data.Dataset):
    """Batches of the first stage's proposals. Most are disturbed, since they are less exact on new scans."""

    def __init__(self, setup: Setup, model: Model, pool: TrainingPool, size: int, seed: tuple[int, ...]) -> None:
        """`model` has both stages, and `size` is the first stage's batch size."""
        assert model.description.refinement is not None
        self._refinement, self._seed, rows = model.description.refinement, seed, math.ceil(size / 3)
        self._examples, self._count = Examples(setup, pool, rows), max(_REGIONS_A_ROW * rows, _MIN_REGIONS)
        selection = model.description.selection.replace(
            score_threshold=0.6 * self._refinement.proposal_threshold,
            nms_threshold=max(self._refinement.proposal_overlap, model.description.selection.nms_threshold),
            max_candidates=32 * self._count,
            max_boxes=4 * self._count,
        )
        self._proposer = model.replace(grid=self._examples.canvas.grid, selection=selection, refinement=None)

    @cached_property
    def _pipeline(self) -> HostPipeline:
        return HostPipeline(self._proposer, BackendSpec(), None, refine=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pipeline"}

    def __getitem__(self, step: int) -> Regions:
        rng = np.random.default_rng([*self._seed, step, 2])
        sample, background = self._examples.draw(rng)
        found = finish(self._pipeline.run([read_only(sample.points)], threads=1))[0].found
        visible = visible_labels(sample)
        objects, vague = visible >= 0, visible == IGNORED
        # A box far from everything, so that no table below is empty.
        truth = np.concatenate([sample.boxes[objects], [[-1e3, -1e3, 0, 1, 1, 1, 0]]]).astype(np.float32)
        true_labels = np.append(sample.labels[objects], 0)

        proposals, labels = _choose_proposals(found, truth, true_labels, sample.boxes[vague], self._count, rng)

        overlaps = ops.iou_bev(proposals, truth)
        best, near = overlaps.argmax(axis=1), overlaps.max(axis=1) >= _NEAR
        limits = np.array(self._examples.canvas.grid.point_range)
        rows = ((proposals[:, 1] - limits[1]) / (limits[4] - limits[1]) * len(background)).astype(int)
        weights = np.where(near, 1, background[rows.clip(0, len(background) - 1), labels]).astype(np.float32)
        maps = regions.describe(self._refinement, sample.points, proposals, labels, background.shape[1])
        boxes = np.where(near[:, None], truth[best], proposals)
        # To call a truck a car is far better than to drop it.
        vehicles = np.minimum(boxes[:, 3], proposals[:, 3]) > VEHICLE_LENGTH
        right_class = near & ((true_labels[best] == labels) | (vehicles & (boxes[:, 3] > _TRUCK_LENGTH)))
        # Half precision is plenty for the maps, and halves what a worker has to send.
        return Regions(
            torch.from_numpy(maps).half(), *map(torch.from_numpy, (proposals, boxes, near, right_class, weights))
        )


def _choose_proposals(
    found: Boxes, truth: np.ndarray, true_labels: np.ndarray, vague: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw `count` boxes with their labels, from what was found, likelier ones more often, and from what was missed."""
    overlaps = ops.iou_bev(found.boxes, truth)
    usable = (overlaps.max(axis=1) >= _NEAR) | ~ops.iou_bev(found.boxes, vague).any(axis=1)
    missed = overlaps.max(axis=0, initial=0) < _NEAR
    boxes = np.concatenate([found.boxes[usable], truth[missed]])
    labels = np.concatenate([found.labels[usable], true_labels[missed]])
    chances = np.concatenate([0.1 + found.scores[usable], np.full(missed.sum() - 1, 0.3), [1e-6]])
    picks = np.searchsorted(np.cumsum(chances / chances.sum()), (np.arange(count) + rng.random()) / count)
    picks = picks.clip(max=len(boxes) - 1)
    is_first = (np.diff(picks, prepend=-1) > 0) & (picks < usable.sum())
    return _disturb(boxes[picks], np.where(is_first, 0.3, rng.uniform(0.3, 1.4, count)), rng), labels[picks]


def _disturb(boxes: np.ndarray, strengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = rng.normal(0, _JITTER, (len(boxes), 7)) * strengths[:, None]
    shifts = noise[:, :3] * np.minimum(boxes[:, 3:6] + (0.4, 0.4, 0), 5)
    centers = boxes[:, :3] + regions.turned(shifts, boxes[:, 6])
    yaws = boxes[:, 6] + noise[:, 6] + math.pi * (rng.random(len(boxes)) < 0.2)
    return np.column_stack([centers, np.maximum(boxes[:, 3:6] * np.exp(noise[:, 3:6]), 0.01), yaws]).astype(np.float32)


def _aligned_iou(first: Tensor, second: Tensor) -> Tensor:
    """Give the IoU of boxes that have one heading, from their centres and the logarithms of their sides.

    Where few points leave a box's place in doubt, this loss asks for a larger box, which is more likely to hold the
    object.
    """
    halves = [box[:, 3:].clamp(-3, 3).exp() / 2 for box in (first, second)]
    reach = (halves[0] + halves[1] - (first[:, :3] - second[:, :3]).abs()).relu()
    shared = torch.minimum(reach / 2, torch.minimum(*halves)).prod(1)
    return shared / (halves[0].prod(1) + halves[1].prod(1) - shared)


class SecondStage(Trainable):
    """Trains the second stage of `model`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        assert model.description.refinement is not None
        self._model, self._refinement = model, model.description.refinement
        self.network = Network(self._refinement.graph()).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def hidden_weights(self) -> list[nn.Parameter]:
        return self.network.hidden_weights()

    def export(self) -> Model:
        refinement = self._refinement.with_graph(self.network.to_onnx())
        return Model(self._model.network, self._model.description.replace(refinement=refinement))

    def forward(self, batch: Regions, dtype: torch.dtype) -> dict[str, Tensor]:
        with torch.autocast(batch.maps.device.type, dtype, enabled=dtype != torch.float32):
            (outputs,) = self.network(batch.maps.to(dtype).permute(0, 3, 1, 2)).values()
        outputs = outputs.flatten(1).float()
        proposals, boxes = batch.proposals.cpu().numpy(), batch.boxes.cpu().numpy()
        terms, flips = (
            torch.from_numpy(a).to(outputs) for a in regions.encode_corrections(self._refinement, proposals, boxes)
        )
        # The score learns how well the corrected box fits, on a scale that suits the IoU asked of its size.
        corrected = regions.apply_corrections(self._refinement, proposals, outputs.detach().cpu().numpy())
        fair = _FAIR_FITS[np.searchsorted([VEHICLE_LENGTH, _TRUCK_LENGTH], boxes[:, 3])]
        fit = 0.5 + 2 * (ops.iou_3d(corrected, boxes, aligned=True) - fair)
        quality = torch.from_numpy(fit.clip(_MIN_SCORE, 1)).to(outputs) * batch.right_class

        # A proposal that lies across its object is beyond correction.
        across = (batch.boxes[:, 3] > VEHICLE_LENGTH) & ((batch.boxes[:, 6] - batch.proposals[:, 6]).cos().abs() < 0.75)
        near = batch.near & ~across
        shares = near / near.sum().clamp(min=1)
        errors = functional.smooth_l1_loss(outputs[:, :7], terms, reduction="none", beta=0.1)
        # A pedestrian's heading is a guess, whose error must not drown the rest.
        elongation = (batch.boxes[:, 3] / batch.boxes[:, 4] - 1).clamp(0.1, 1)
        units = torch.from_numpy(regions.term_units(self._refinement, proposals)).to(outputs)
        overlaps = _aligned_iou(outputs[:, :6] * units, terms[:, :6] * units)
        cross_entropy = functional.binary_cross_entropy_with_logits
        return {
            "score": 4 * cross_entropy(outputs[:, regions.SCORE], quality, batch.weights),
            "box": (0.15 * errors[:, :6].sum(1) + 0.5 * elongation * errors[:, 6] + 8 * (1 - overlaps)) @ shares,
            "direction": 0.4 * cross_entropy(outputs[:, regions.FLIP], flips, shares, reduction="sum"),
        }
