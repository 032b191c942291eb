"""The parts of a model's description. What differs between frameworks is stored here as data."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from onnx.external_data_helper import uses_external_data
from pydantic import BeforeValidator, Field, FiniteFloat, field_validator, model_validator
from typing_extensions import Self

from pillarkit.core.cloud import MAX_POINTS
from pillarkit.core.features import AXES, expand_layout, feature_table
from pillarkit.core.grid import FAR, Grid, make_grid
from pillarkit.core.kernel_inputs import LARGEST_VALUE
from pillarkit.model.base import Count, Fraction, Length, Part

MAX_CELLS = 4096 * 4096
_Z_REACH = 500.0  # metres above and below a grid that does not limit z; only corrupt points lie further


def has_integers(network: onnx.ModelProto) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in network.graph.node)


def _as_lists(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


Numbers = Annotated[tuple[FiniteFloat, ...], BeforeValidator(_as_lists), Field(min_length=1)]
Side = Annotated[int, Field(ge=1, le=64)]


class PillarGrid(Part):
    """Pillars of `pillar_size` (x, y) over `point_range`, each keeping its first `max_points` points.

    `point_range` is low x, y, z, then high x, y, z. A z from ``-inf`` to ``inf`` sets no height limit.
    Without `keep_low_edge`, points exactly on a low limit are dropped, as mmdetection3d's range filter drops them.
    A `max_points` of None is dynamic voxelization: a pillar keeps all its points, and has no padding.
    Without `limit_z`, points above and below the range are kept, and its z only gives the height of a pillar's centre.
    """

    pillar_size: tuple[Length, Length]
    point_range: tuple[float, float, float, float, float, float]
    max_points: Count | None = 32
    keep_low_edge: bool = True
    limit_z: bool = True

    @model_validator(mode="after")
    def _check_cells(self) -> Self:
        grid = self.cells()
        if grid.cells > MAX_CELLS or grid.origin.any():
            raise ValueError(
                f"point_range must hold at most {MAX_CELLS:,} pillars and lie within {FAR:,.0f} m of the sensor, "
                f"got {self.point_range} with {grid.shape[0]:,} x {grid.shape[1]:,}"
            )
        return self

    def cells(self) -> Grid:
        low_x, low_y, low_z, high_x, high_y, high_z = self.point_range
        if not self.limit_z and low_z < high_z:
            low_z, high_z = low_z - _Z_REACH, high_z + _Z_REACH
        size = (*self.pillar_size, high_z - low_z if low_z < high_z else 1.0)
        return make_grid(size, (low_x, low_y, low_z, high_x, high_y, high_z), self.keep_low_edge)

    @property
    def point_limit(self) -> int:
        """The most points that a pillar keeps, as a number."""
        return self.max_points or MAX_POINTS

    @property
    def slots(self) -> int:
        """A pillar with fewer points than this has padding, which joins the encoder's maxima."""
        return self.max_points or 0

    @property
    def canvas_shape(self) -> tuple[int, int]:
        """The number of rows (along y) and of columns (along x)."""
        columns, rows, _ = self.cells().shape
        return rows, columns


class EncoderLayer(Part):
    """``relu(weight @ input + bias)``, with `weight` of shape ``[outputs, inputs]``."""

    weight: Annotated[tuple[Numbers, ...], BeforeValidator(_as_lists), Field(min_length=1, repr=False)]
    bias: Numbers = Field(repr=False)

    @classmethod
    def with_batch_norm(
        cls, weight: ArrayLike, *, gamma: ArrayLike, beta: ArrayLike, mean: ArrayLike, variance: ArrayLike, eps: float
    ) -> Self:
        """Fold a linear layer without a bias and the batch norm after it into one layer."""
        scale = np.asarray(gamma, np.float64) / np.sqrt(np.asarray(variance, np.float64) + eps)
        bias = np.asarray(beta) - np.asarray(mean) * scale
        return cls(weight=(np.asarray(weight) * scale[:, None]).tolist(), bias=bias.tolist())


class Encoder(Part):
    """The pillar encoder: it applies `layers` to each point's `features`, then takes the maximum over the pillar.

    Attributes:
        point_fields: The columns that a scan must have.
        features: The first layer's inputs: a list of names or a layout, as for `ops.decorate`.
        layers: Each but the last appends its maximum over the pillar to every point's output.
        padding_floor: A lower limit on the feature of a pillar that is not full. By default it is what a slot of
            zeros gives, because the frameworks take their maximum over the padding too.
        transforms: A function to apply to a field before it is encoded, by field name. OpenPCDet's Waymo models have
            ``{"intensity": "tanh"}``. Scans are always given as recorded.
    """

    point_fields: tuple[str, ...] = (*AXES, "intensity")
    features: tuple[str, ...] | str
    layers: tuple[EncoderLayer, ...] = Field(min_length=1)
    padding_floor: Numbers | None = Field(default=None, repr=False)
    transforms: dict[str, Literal["tanh"]] = Field(default_factory=dict)

    @field_validator("point_fields")
    @classmethod
    def _check_fields(cls, fields: tuple[str, ...]) -> tuple[str, ...]:
        if fields[:3] != AXES or len(set(fields)) < len(fields):
            raise ValueError(f"point_fields must be x, y, z and then other distinct names, got {list(fields)}")
        return fields

    @field_validator("features")
    @classmethod
    def _expand_features(cls, features: tuple[str, ...] | str, info: Any) -> tuple[str, ...]:
        return expand_layout(features, info.data.get("point_fields", AXES))

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        inputs = len(feature_table(self.features, self.point_fields))
        for number, layer in enumerate(self.layers):
            outputs = len(layer.bias)
            if len(layer.weight) != outputs or any(len(row) != inputs for row in layer.weight):
                raise ValueError(
                    f"the weight of encoder layer {number} must have shape ({outputs}, {inputs}), "
                    f"got ({len(layer.weight)}, {len(layer.weight[0])})"
                )
            inputs = 2 * outputs
        if self.padding_floor is not None and len(self.padding_floor) != self.channels:
            raise ValueError(f"padding_floor must have {self.channels} values, got {len(self.padding_floor)}")
        if unknown := [name for name in self.transforms if name not in self.point_fields[3:]]:
            raise ValueError(f"transforms must be for the point fields after x, y and z, got {unknown[0]!r}")
        return self

    @property
    def channels(self) -> int:
        return len(self.layers[-1].bias)

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Apply `transforms` to points whose first columns are `point_fields`. `points` is not changed."""
        if not self.transforms:
            return points
        points = points.copy()
        for name in self.transforms:
            values = points[:, self.point_fields.index(name)]
            # Corrupt values stay as they are, so that their points are still dropped and counted.
            np.tanh(values, out=values, where=np.abs(values) <= LARGEST_VALUE)
        return points


class Selection(Part):
    """Which candidates become detections.

    Attributes:
        score_threshold: The lowest score worth reporting. AP is computed with this one.
        class_thresholds: The default thresholds by class name: the scores at which a user would act on a box. They are
            applied after NMS. A class that is not listed uses `score_threshold`.
        nms_threshold: A box is suppressed if its BEV IoU with a better box is above this.
        max_candidates: How many of the best candidates enter NMS.
        max_boxes: How many boxes are returned at most.
        per_class: If false, a candidate has its best class, needs at least the threshold, and suppresses boxes of any
            class (OpenPCDet). If true, it counts for every class above the threshold, and each class has its own NMS
            (mmdetection3d).
        skip_own_vehicle: Whether to leave out a box that is the vehicle which carries the sensor.
    """

    score_threshold: Fraction = 0.1
    class_thresholds: dict[str, Fraction] = Field(default_factory=dict)
    nms_threshold: Fraction = 0.01
    max_candidates: Count = 4096
    max_boxes: Count = 500
    per_class: bool = False
    skip_own_vehicle: bool = False


class Sweeps(Part):
    """How a model's input is merged from a scan and those before it. The field ``time_lag`` tells them apart.

    Attributes:
        count: How many sweeps the input has, with the scan itself.
        near: Earlier sweeps lose the points whose x and y are both within this many metres of their sensor.
            A pair gives x and y their own limits.
        padding: What stands in for missing sweeps. With ``"if-alone"``, a scan that has no earlier sweep is repeated,
            with a lag of 0 (mmdetection3d's CenterPoint). ``"oldest"`` also repeats the oldest of too few (OpenPCDet).
    """

    count: int = Field(ge=1, le=100)
    near: Annotated[FiniteFloat, Field(ge=0)] | tuple[Length, Length] = 0.0
    padding: Literal["none", "if-alone", "oldest"] = "none"


class Licence(Part):
    """The terms of a model's weights. Models that are fine-tuned, quantized or exported from it keep them.

    Attributes:
        name: An SPDX identifier where there is one, such as ``"CC-BY-NC-SA-4.0"``.
        credit: The attribution that the licence asks for, such as the training data and its authors.
    """

    name: str = Field(min_length=1)
    credit: str = ""

    def __str__(self) -> str:
        return f"{self.name}. {self.credit}" if self.credit else self.name


class TrainedSensor(Part):
    """What the training scans were like: the ground's z, and the top of the intensity scale. None is unknown.

    Without `intensity_clipped`, they had values far past that top, as Waymo's have on retroreflectors, and so a scan's
    are not clipped either.
    """

    ground_z: FiniteFloat | None = None
    intensity_max: Length | None = None
    intensity_clipped: bool = True


class Refinement(Part):
    """A second stage, which corrects each box of the first stage from the points in and around it.

    Attributes:
        network: An ONNX model in base 64. It maps `pillarkit.refine.regions.describe` to box corrections.
        cells: The number of cells along a region's length, width and height.
        growth, margin: A region's sides are its box's times `growth`, plus `margin` in metres.
        proposal_threshold, proposal_overlap, proposals: The first stage's score threshold, NMS threshold and
            maximum number of boxes. Where `Selection` is looser, its value is used.
        score_weight: This stage's share in the geometric mean of the two scores.
    """

    network: str = Field(repr=False)
    cells: tuple[Side, Side, Side] = (20, 12, 6)
    growth: Length = 1.15
    margin: tuple[Length, Length, Length] = (0.8, 0.8, 0.6)
    proposal_threshold: Fraction = 0.12
    proposal_overlap: Fraction = 0.0
    proposals: Count = 200
    score_weight: Fraction = 0.5

    def graph(self) -> onnx.ModelProto:
        try:
            graph = onnx.load_model_from_string(base64.b64decode(self.network, validate=True))
        except (ValueError, DecodeError):
            raise ValueError("the second stage's network is damaged") from None
        if len(graph.graph.output) != 1 or any(map(uses_external_data, graph.graph.initializer)):
            raise ValueError("the second stage's network must have one output and hold its own weights")
        return graph

    @property
    def is_quantized(self) -> bool:
        """Whether the network has int8 layers."""
        return has_integers(self.graph())

    def with_graph(self, graph: onnx.ModelProto) -> Self:
        return self.replace(network=base64.b64encode(graph.SerializeToString()).decode())
