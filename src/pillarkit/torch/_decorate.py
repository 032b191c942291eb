"""The pillar encoder's input features, on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pillarkit import ops
from pillarkit.core.checks import check_shape
from pillarkit.core.features import (
    DISTANCE,
    FROM_MEAN,
    HEIGHT_STEP,
    LEADING_NORM,
    NEAR_HEIGHT,
    expand_layout,
    feature_table,
    placeholder_fields,
)
from pillarkit.core.grid import make_grid
from pillarkit.torch._registry import define
from pillarkit.torch._tensors import as_floats, check_tensors, from_array, to_array, working_type
from pillarkit.torch.encoder import point_features


def decorate(
    voxels: Tensor,
    coords: Tensor,
    counts: Tensor,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    *,
    layout: str | Sequence[str] = "paper",
) -> Tensor:
    """Run `pillarkit.ops.decorate` on tensors, in float32, or float64 if `voxels` is. The gradient reaches `voxels`."""
    check_tensors({"voxels": voxels}, {"coords": coords, "counts": counts})
    if voxels.ndim != 3 or voxels.shape[2] < 3:
        raise ValueError(f"voxels must have shape (V, P, 3 or more), got {tuple(voxels.shape)}")
    check_shape("coords", coords.shape, (voxels.shape[0], 3))
    check_shape("counts", counts.shape, (voxels.shape[0],))
    names = ",".join(expand_layout(layout, placeholder_fields(voxels.shape[2])))
    return _decorate(voxels, coords, counts, as_floats(voxel_size), as_floats(point_range), names)


def _table(voxels: Tensor, names: str) -> list[list[int]]:
    return feature_table(names.split(","), placeholder_fields(voxels.shape[2])).tolist()


def _padding(voxels: Tensor, counts: Tensor) -> Tensor:
    return torch.arange(voxels.shape[1], device=voxels.device)[:, None] >= counts[:, None, None]


def _from_mean(values: Tensor, counts: Tensor) -> Tensor:
    """Subtract each pillar's mean. Padded slots must be zero. The same function gives the gradient."""
    return values - values.sum(1, keepdim=True) / counts.clamp(min=1)[:, None, None]


def _decorate_anywhere(
    voxels: Tensor, coords: Tensor, counts: Tensor, size: list[float], extent: list[float], names: str
) -> Tensor:
    padding, bounds = _padding(voxels, counts), make_grid(size, extent).bounds
    points = voxels.to(working_type(voxels)).masked_fill(padding, 0).contiguous()
    # Axis by axis, since making a tensor of the sizes would wait for the device.
    axes = zip(coords.flip(1).to(points.dtype).unbind(1), bounds[1].tolist(), bounds[3].tolist(), strict=True)
    centres = torch.stack([cell * side + first for cell, side, first in axes], 1)
    offsets = _from_mean(points[..., :3], counts), points[..., :3] - centres[:, None]
    return point_features(_table(voxels, names), points, *offsets).masked_fill(padding, 0).contiguous()


def _decorate_cpu(
    voxels: Tensor, coords: Tensor, counts: Tensor, size: list[float], extent: list[float], names: str
) -> Tensor:
    if voxels.dtype == torch.float64:
        return _decorate_anywhere(voxels, coords, counts, size, extent, names)
    arrays = to_array(voxels), to_array(coords), to_array(counts)
    return from_array(ops.decorate(*arrays, size, extent, layout=names.split(",")))


def _decorate_fake(voxels: Tensor, *arguments: Any) -> Tensor:
    return voxels.new_empty(*voxels.shape[:2], len(_table(voxels, arguments[-1])), dtype=working_type(voxels))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.names = inputs[-1]
    ctx.save_for_backward(inputs[0], inputs[2], output[..., :3].clone() if "leading-norm" in ctx.names else None)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    voxels, counts, leading = ctx.saved_tensors
    padding = _padding(voxels, counts)
    grad, total = grad.masked_fill(padding, 0), grad.new_zeros(voxels.shape)
    for channel, (kind, column) in enumerate(_table(voxels, ctx.names)):
        share = grad[..., channel, None]
        if kind in (DISTANCE, LEADING_NORM):
            vectors = voxels[..., :3].to(grad.dtype) if kind == DISTANCE else leading
            length = vectors.norm(dim=2, keepdim=True)
            total[..., :3] += share * vectors / length.masked_fill(length == 0, 1)
        elif kind == NEAR_HEIGHT:
            above = voxels[..., 2:3].to(grad.dtype) / HEIGHT_STEP - column
            total[..., 2:3] -= share * above.sign() * (above.abs() < 1) / HEIGHT_STEP
        else:
            total[..., column, None] += _from_mean(share, counts) if kind == FROM_MEAN else share
    return total.masked_fill(padding, 0).to(voxels.dtype), None, None, None, None, None


_decorate = define(
    "decorate(Tensor voxels, Tensor coords, Tensor counts, float[] voxel_size, float[] point_range, str channels)"
    " -> Tensor",
    cpu=_decorate_cpu,
    elsewhere=_decorate_anywhere,
    fake=_decorate_fake,
    backward=_differentiate,
    save=_save,
)
