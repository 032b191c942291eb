"""The engine's view of a network: convolutions and weighted sums over maps."""

from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from pillarkit.core.notes import InputError, Note
from pillarkit.engine.kernels.taps import Taps
from pillarkit.model.convolution import ConvolutionOptions

SAME_CELL = Taps.of_convolution(1, 1, 0)


class UnsupportedGraphError(InputError):
    """The graph has something that the sparse engine does not run."""


@dataclass(eq=False, kw_only=True)
class _Map:
    """What every layer has: it makes a map of `shape` (rows, columns) from its `sources`.

    With a `byte_scale`, the values are rounded, clipped to 0..127 and stored as bytes. A reader multiplies the bytes
    by that scale.
    """

    shape: tuple[int, int]
    bias: np.ndarray
    sources: tuple["Layer", ...] = ()
    taps: tuple[Taps, Taps] = (SAME_CELL, SAME_CELL)
    relu: bool = False
    byte_scale: float | None = None

    @property
    def channels(self) -> int:
        return len(self.bias)


@dataclass(eq=False, kw_only=True)
class Input(_Map):
    """The canvas of pillar features. If it is stored as bytes, each channel is first multiplied by its `scales`."""

    scales: np.ndarray | None = field(default=None, repr=False)


@dataclass(eq=False, kw_only=True)
class Convolution(_Map):
    """A convolution, transposed or not, over the concatenation of its sources.

    `weights` holds ``[kernel rows, kernel columns, inputs, outputs]`` for each source. With `weight_scales`, one for
    each output, the weights are integers and the sources are bytes. A `projection` is a 1 x 1 convolution that is
    applied in the same step, so that the wide map before it is never stored.
    """

    weights: tuple[np.ndarray, ...] = field(repr=False)
    weight_scales: np.ndarray | None = field(default=None, repr=False)
    projection: "Convolution | None" = None
    options: ConvolutionOptions = field(default_factory=ConvolutionOptions)

    @property
    def channels(self) -> int:
        return self.projection.channels if self.projection else len(self.bias)


@dataclass(eq=False, kw_only=True)
class Sum(_Map):
    """The bias plus each source times its `scales`, channel by channel."""

    scales: tuple[np.ndarray, ...] = field(repr=False)


@dataclass(eq=False, kw_only=True)
class Rounded(Sum):
    """Its source as bytes, with a scale and an error for each cell. `scales` has the two factors of that error."""


@dataclass(eq=False, kw_only=True)
class UpperBound(Convolution):
    """A convolution of a `Rounded` map and its projection, plus each cell's error times the outputs' `gains`."""

    gains: np.ndarray = field(repr=False)


Layer = Input | Convolution | Sum
Parts = tuple[Layer, ...]  # an ONNX value, as a concatenation of layers that is never copied


def unsupported(what: str) -> UnsupportedGraphError:
    return UnsupportedGraphError(Note("unsupported-graph", f"the sparse engine does not run {what}"))


def refuse_layer(layer: NoReturn) -> NoReturn:
    """End a `match` over the kinds of layer. If a kind has no case, mypy reports it and the engine refuses it."""
    raise unsupported(f"a layer of the kind {type(layer).__name__}")


def joined(parts: Parts) -> Convolution:
    """Make a concatenation into a layer of its own: a 1 x 1 convolution with the identity matrix."""
    channels = sum(part.channels for part in parts)
    weights = split_inputs(np.eye(channels, dtype=np.float32)[None, None], parts)
    return Convolution(shape=parts[0].shape, sources=parts, weights=weights, bias=np.zeros(channels, np.float32))


def split_inputs(weight: np.ndarray, parts: Parts) -> tuple[np.ndarray, ...]:
    return tuple(np.split(weight, np.cumsum([part.channels for part in parts])[:-1], axis=2))


def in_order(outputs: Parts) -> list[Layer]:
    """List `outputs` and every layer that they are computed from, with each source before its readers."""
    order: dict[Layer, None] = {}
    pending = list(reversed(outputs))
    while pending:
        if missing := [source for source in pending[-1].sources if source not in order]:
            pending.extend(reversed(missing))
        else:
            order[pending.pop()] = None
    return list(order)
