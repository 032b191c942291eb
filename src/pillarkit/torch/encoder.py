"""The pillar encoder's steps as plain tensor operations, for `decorate`, the backend "cuda" and training."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pillarkit.core.features import DISTANCE, FROM_CENTER, FROM_MEAN, HEIGHT_STEP, LEADING_NORM, NEAR_HEIGHT, RAW


def point_features(table: Sequence[Sequence[int]], points: Tensor, from_mean: Tensor, from_center: Tensor) -> Tensor:
    """Compute the features ``[..., channels]`` that a `feature_table` lists, from points and their offsets."""
    sources = {RAW: points, FROM_MEAN: from_mean, FROM_CENTER: from_center}
    if steps := [step for kind, step in table if kind == NEAR_HEIGHT]:
        heights = torch.arange(min(steps), max(steps) + 1, dtype=points.dtype, device=points.device)
        bands = (1 - (points[..., 2] / HEIGHT_STEP - heights.view(-1, *[1] * (points.ndim - 1))).abs()).relu()
    channels: list[Tensor] = []
    for kind, column in table:
        if kind in (DISTANCE, LEADING_NORM):
            channels.append((points[..., :3] if kind == DISTANCE else torch.stack(channels[:3], -1)).norm(dim=-1))
        elif kind == NEAR_HEIGHT:
            channels.append(bands[column - min(steps)])
        else:
            channels.append(sources[kind][..., column])
    return torch.stack(channels).movedim(0, -1)  # several times faster than stacking along the last axis


def run_layers(
    layers: Sequence[tuple[Tensor, Tensor]],
    features: Tensor,
    pillars: Tensor,
    full: Tensor,
    maxima: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Run the encoder's layers. Return each pillar's maximum over its points, and the output for a padded slot.

    Args:
        layers: Each one's weight and bias, as in `model.Encoder`.
        features, pillars: ``[N, K]``, and each point's pillar.
        full: bool ``[V]``, the pillars that have no padding.
        maxima: From a row for each point to each pillar's maximum.
    """
    (weight, bias), *others = layers
    values, padding = functional.linear(features, weight, bias).relu_(), bias.relu().expand(len(full), -1)
    for layer in others:
        best = with_floor(maxima(values), padding, full)
        values = functional.linear(torch.cat([values, best.index_select(0, pillars)], 1), *layer).relu_()
        padding = functional.linear(torch.cat([padding, best], 1), *layer).relu_()
    return maxima(values), padding


def with_floor(best: Tensor, floor: Tensor, full: Tensor) -> Tensor:
    """Apply `floor` to pillars that have padding, as the frameworks' maximum does. No result is below 0."""
    return torch.maximum(best, floor.relu() * ~full[:, None])
