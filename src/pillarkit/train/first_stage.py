"""The pillar network as a module to train, with its losses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pillarkit.model import Description, Model
from pillarkit.torch import iou_3d, scatter
from pillarkit.torch.network import Network
from pillarkit.train.encoder import TrainableEncoder
from pillarkit.train.loop import Trainable

_ALPHA = 0.25
_BOX_WEIGHT, _DIRECTION_WEIGHT, _BACKGROUND_WEIGHT = 2.0, 0.2, 0.4
_NEGLIGIBLE_LOGIT = -5.0  # background below this adds under 3e-7 to the focal loss, so it is not computed


class Batch(NamedTuple):
    """`PillarPoints` and `Targets` of several examples, with cells and anchors numbered through the batch."""

    features: Tensor
    pillars: Tensor
    cells: Tensor
    full: Tensor
    positives: Tensor
    anchors: Tensor
    boxes: Tensor
    labels: Tensor
    weights: Tensor
    ignored: Tensor
    background: Tensor  # [examples, rows, columns, classes]: how surely each region's unlabelled parts are background


class FirstStage(Trainable):
    """`model`, trained on canvases of `canvas`'s grid."""

    def __init__(self, model: Model, canvas: Description, *, fresh: bool, paper: bool) -> None:
        super().__init__()
        self._description, self._fresh, self._paper = model.description, fresh, paper
        self._rows, self._columns = canvas.grid.canvas_shape
        self.encoder = TrainableEncoder(model.description.encoder, fresh)
        self.network = Network(model.network).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def hidden_weights(self) -> list[nn.Parameter]:
        return self.network.hidden_weights()

    @torch.no_grad()
    def input_scales(self, batch: Batch) -> dict[Tensor, float]:
        """A model from a file has no norm before its encoder, and may have none before its heads."""
        if self._fresh:
            return {}
        heads = self.network.output_weights()
        maps = self.network(self.canvas(batch, torch.float32), list(heads.values()))
        inputs = {weight: _as_rows(maps[name]) for weight, name in heads.items()}
        inputs[self.encoder.weights[0]] = functional.pad(batch.features, (0, 0, 0, 1))  # never empty
        return {weight: float(rows.square().mean(0).max().sqrt()) for weight, rows in inputs.items()}

    def export(self) -> Model:
        description = self._description.replace(encoder=self.encoder.export(), refinement=None)
        return Model(self.network.to_onnx(), description)

    def canvas(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        features = self.encoder(batch.features, batch.pillars, batch.full).to(dtype)
        if features.is_cuda:
            return scatter_cells(features, batch.cells, (len(batch.background), self._rows, self._columns))
        canvas = features.new_zeros(len(batch.background) * self._rows * self._columns, features.shape[1])
        return _as_maps(canvas.index_copy_(0, batch.cells, features), self._rows, self._columns)

    def forward(self, batch: Batch, dtype: torch.dtype) -> dict[str, Tensor]:
        """The losses, with the network run in `dtype`."""
        head, kinds = self._description.head, len(self._description.head.anchors)
        # Box and direction matter at a few hundred cells, so their 1x1 heads are applied only there.
        sparse = {name: found for name in head.outputs if (found := self.network.pointwise_head(name))}
        names = [sparse[name][0] if name in sparse else name for name in head.outputs]
        canvas = self.canvas(batch, dtype)
        with torch.autocast(canvas.device.type, dtype, enabled=dtype != torch.float32):
            maps = self.network(canvas, names)
            rows, class_map = {name: _as_rows(maps[name]) for name in names}, maps[names[0]]
            if head.class_output in sparse:
                logits = functional.linear(rows[names[0]], *sparse[head.class_output][1:])
                class_map = _as_maps(logits, *class_map.shape[2:])
        cells, kind = batch.positives // kinds, batch.positives % kinds
        # A sparse gradient is added straight into the class head's dense one.
        shared = names[0] if head.class_output in sparse and canvas.is_cpu else None
        picked = {
            name: functional.embedding(cells, rows[name], sparse=name == shared).float() for name in set(names[1:])
        }
        terms, *direction = (
            (functional.linear(picked[source], *sparse[name][1:]) if name in sparse else picked[source]).unflatten(
                1, (kinds, -1)
            )[torch.arange(len(kind), device=kind.device), kind]
            for name, source in zip(head.outputs[1:], names[1:], strict=True)
        )

        total = batch.weights.sum().clamp(min=1)
        errors = terms - encode_boxes(batch.boxes, batch.anchors)
        # The sine forgives half turns, which the direction head settles. Without one, they must count.
        turn = errors[:, 6:].sin() if direction else 2 * (errors[:, 6:] / 2).sin()
        errors = torch.cat([errors[:, :6], turn], 1)
        beta = 1 / 9 if self._paper else 0.02
        box = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=beta).sum(1)
        losses = {
            "class": self._class_loss(class_map, batch, terms.detach()) / total,
            "box": _BOX_WEIGHT * box @ batch.weights / total,
        }
        if direction:
            backwards = ((batch.boxes[:, 6] - head.direction_offset) % (2 * math.pi) >= math.pi).long()
            wrong = functional.cross_entropy(direction[0], backwards, reduction="none")
            losses["direction"] = _DIRECTION_WEIGHT * wrong @ batch.weights / total
        return losses

    def _class_loss(self, class_map: Tensor, batch: Batch, terms: Tensor) -> Tensor:
        classes, (rows, columns) = len(self._description.classes), class_map.shape[2:]
        logits = _as_rows(class_map).reshape(-1)
        wanted = batch.positives * classes + batch.labels
        counted = (logits.detach() > _NEGLIGIBLE_LOGIT).view(-1, classes)
        counted[batch.ignored] = False
        counted[batch.positives] = True
        counted.view(-1)[wanted] = False
        unwanted = counted.view(-1).nonzero()[:, 0]
        chosen = logits.index_select(0, torch.cat([wanted, unwanted])).float()
        positive, negative = chosen[: len(wanted)], chosen[len(wanted) :]

        cells, (_, down, across, _) = unwanted // class_map.shape[1], batch.background.shape
        region = cells // (rows * columns), cells // columns % rows * down // rows, cells % columns * across // columns
        sureness = batch.background[(*region, unwanted % classes)]
        background = (negative.sigmoid().square() * functional.softplus(negative)) @ sureness
        if self._paper:
            objects = (-positive).sigmoid().square() @ functional.softplus(-positive)
            return _ALPHA * objects + (1 - _ALPHA) * background
        # Scores learn how good the box is, so that suppression keeps the best of an object's boxes.
        overlaps = iou_3d(decode_boxes(terms, batch.anchors), batch.boxes, aligned=True)
        quality = (0.3 + 0.8 * overlaps).clamp(max=1).to(positive)
        objects = functional.binary_cross_entropy_with_logits(positive, quality, reduction="none")
        return objects @ batch.weights + _BACKGROUND_WEIGHT * background


def encode_boxes(boxes: Tensor, anchors: Tensor) -> Tensor:
    sizes = (boxes[:, 3:6] / anchors[:, 3:6]).log()
    return torch.cat([(boxes[:, :3] - anchors[:, :3]) / _units(anchors), sizes, boxes[:, 6:] - anchors[:, 6:]], 1)


def decode_boxes(terms: Tensor, anchors: Tensor) -> Tensor:
    """The inverse of `encode_boxes`, kept finite."""
    terms = terms.nan_to_num().clamp(-8, 8)
    sizes = anchors[:, 3:6] * terms[:, 3:6].exp()
    return torch.cat([anchors[:, :3] + terms[:, :3] * _units(anchors), sizes, anchors[:, 6:] + terms[:, 6:]], 1)


def scatter_cells(features: Tensor, cells: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """The canvas of pillars whose `cells` are numbered through the batch."""
    frame, row, column = cells // (shape[1] * shape[2]), cells // shape[2] % shape[1], cells % shape[2]
    coords = torch.stack([frame, torch.zeros_like(frame), row, column], 1)
    return scatter(features, coords, shape, channels_last=True).permute(0, 3, 1, 2)


def _units(anchors: Tensor) -> Tensor:
    diagonal = anchors[:, 3:5].norm(dim=1)
    return torch.stack([diagonal, diagonal, anchors[:, 5]], 1)


def _as_rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])


def _as_maps(rows: Tensor, height: int, width: int) -> Tensor:
    return rows.view(-1, height, width, rows.shape[1]).permute(0, 3, 1, 2)
