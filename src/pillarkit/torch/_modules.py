"""The operators as modules, which hold their settings and no parameters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from pillarkit.ops._arguments import Origin
from pillarkit.ops.dynamic_scatter import Reduction
from pillarkit.ops.iou import Metric
from pillarkit.ops.roiaware_pool3d import Mode, OutSize, check_options
from pillarkit.torch._boxes import iou_3d, iou_bev, nms, points_in_boxes
from pillarkit.torch._decorate import decorate
from pillarkit.torch._dynamic_scatter import VoxelFeatures, dynamic_scatter
from pillarkit.torch._roiaware_pool3d import roiaware_pool3d
from pillarkit.torch._roipoint_pool3d import RoiPoints, roipoint_pool3d
from pillarkit.torch._scatter import scatter
from pillarkit.torch._tensors import as_floats
from pillarkit.torch._voxelize import Voxels, voxelize


class Configured(nn.Module):
    """A module whose settings are attributes, shown when it is printed."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._setting_names = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings().items())


class RoIAwarePool3d(Configured):
    """`roiaware_pool3d` as a module."""

    def __init__(
        self,
        out_size: OutSize,
        max_pts_per_voxel: int = 128,
        mode: Mode = "max",
        origin: Origin = "center",
        *,
        margin: float = 0.0,
    ) -> None:
        shape = check_options(out_size, max_pts_per_voxel, mode, origin, margin).shape
        super().__init__(out_size=shape, max_pts_per_voxel=max_pts_per_voxel, mode=mode, origin=origin, margin=margin)

    def forward(self, rois: Tensor, points: Tensor, features: Tensor) -> Tensor:
        return roiaware_pool3d(rois, points, features, **self.settings())


class RoIPointPool3d(Configured):
    """`roipoint_pool3d` as a module."""

    def __init__(self, num_points: int = 512, *, origin: Origin = "center", margin: float = 0.0) -> None:
        super().__init__(num_points=num_points, origin=origin, margin=margin)

    def forward(self, rois: Tensor, points: Tensor, features: Tensor) -> RoiPoints:
        return roipoint_pool3d(rois, points, features, **self.settings())


class PointsInBoxes(Configured):
    """`points_in_boxes` as a module."""

    def __init__(self, *, all_boxes: bool = False, origin: Origin = "center", margin: float = 0.0) -> None:
        super().__init__(all_boxes=all_boxes, origin=origin, margin=margin)

    def forward(self, points: Tensor, boxes: Tensor) -> Tensor:
        return points_in_boxes(points, boxes, **self.settings())


class _Overlap(Configured):
    def __init__(self, *, aligned: bool = False, metric: Metric = "iou") -> None:
        super().__init__(aligned=aligned, metric=metric)


class IoUBev(_Overlap):
    """`iou_bev` as a module."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return iou_bev(a, b, **self.settings())


class IoU3d(_Overlap):
    """`iou_3d` as a module."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return iou_3d(a, b, **self.settings())


class NMS(Configured):
    """`nms` as a module."""

    def __init__(self, iou_threshold: float, *, max_boxes: int | None = None) -> None:
        super().__init__(iou_threshold=iou_threshold, max_boxes=max_boxes)

    def forward(self, boxes: Tensor, scores: Tensor, labels: Tensor | None = None) -> Tensor:
        return nms(boxes, scores, labels=labels, **self.settings())


class Voxelize(Configured):
    """`voxelize` as a module."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_range: Sequence[float],
        max_points: int | None = 32,
        max_voxels: int | None = None,
    ) -> None:
        size, extent = as_floats(voxel_size), as_floats(point_range)
        super().__init__(voxel_size=size, point_range=extent, max_points=max_points, max_voxels=max_voxels)

    def forward(self, points: Tensor) -> Voxels:
        return voxelize(points, **self.settings())


class Decorate(Configured):
    """`decorate` as a module."""

    def __init__(
        self, voxel_size: Sequence[float], point_range: Sequence[float], *, layout: str | Sequence[str] = "paper"
    ) -> None:
        super().__init__(voxel_size=as_floats(voxel_size), point_range=as_floats(point_range), layout=layout)

    def forward(self, voxels: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
        return decorate(voxels, coords, counts, **self.settings())


class Scatter(nn.Module):
    """`scatter` as a module, onto a canvas of `shape` (rows, columns). Give `frames` for a batch."""

    def __init__(self, shape: Sequence[int], *, channels_last: bool = False) -> None:
        super().__init__()
        self.shape, self.channels_last = tuple(shape), channels_last

    def forward(self, features: Tensor, coords: Tensor, frames: int | None = None) -> Tensor:
        shape = self.shape if frames is None else (frames, *self.shape)
        return scatter(features, coords, shape, channels_last=self.channels_last)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, channels_last={self.channels_last}"


class DynamicScatter(Configured):
    """`dynamic_scatter` as a module."""

    def __init__(self, reduce: Reduction = "max") -> None:
        super().__init__(reduce=reduce)

    def forward(self, features: Tensor, coords: Tensor) -> VoxelFeatures:
        return dynamic_scatter(features, coords, **self.settings())
