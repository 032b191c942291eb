"""The host's share of running a network on a runtime that takes the whole canvas."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from pillarkit._checks import check_output_size, read_only
from pillarkit._cpu.scatter import write_channels_last
from pillarkit.detect.backends import kernels
from pillarkit.detect.backends.heads import DenseHeads, KeptHeads
from pillarkit.detect.backends.protocol import Heads, Runtime, TensorFormat
from pillarkit.detect.decoder import least_logit
from pillarkit.model import Description, Model
from pillarkit.model.shapes import head_sides

# Runtimes inherited through a fork. Their threads do not exist here, so even destroying one could hang.
_inherited: list[Any] = []


class DenseBackend:
    """`open_runtime(threads)` is called again in a forked child, and if `threaded`, for another thread count."""

    def __init__(self, model: Model, open_runtime: Callable[[int], Runtime], *, threaded: bool = False) -> None:
        self._description, self._sides = model.description, head_sides(model.network, model.description)
        self._open_runtime, self._threaded = open_runtime, threaded
        self._session: _Session | None = None

    def __del__(self) -> None:
        self._keep_if_inherited()

    def _keep_if_inherited(self) -> None:
        if (session := getattr(self, "_session", None)) and session.key[0] != os.getpid():
            _inherited.append(session)

    def run(self, features: np.ndarray, coords: np.ndarray, threads: int) -> AbstractContextManager[Heads]:
        key, session = (os.getpid(), threads * self._threaded), self._session
        if session is None or session.key != key:
            self._keep_if_inherited()
            session = self._session = _Session(key, self._open_runtime(threads), self._description, self._sides)
        # The scatter happens now, so that in a stream it overlaps with the network's run on the scan before.
        lease = session.lease()
        lease.canvas.write(features, coords)
        return session.run(lease)


class _Lease:
    """A canvas that goes back among the idle ones however its scan ends, even in a stream that was abandoned."""

    def __init__(self, canvas: "Canvas", idle: list["Canvas"]) -> None:
        self.canvas, self._idle = canvas, [idle]

    def end(self) -> None:
        if self._idle:
            self._idle.pop().append(self.canvas)

    __del__ = end


class _Session:
    def __init__(
        self, key: tuple[int, int], runtime: Runtime, description: Description, sides: tuple[int, int] | None
    ) -> None:
        self.key, self._runtime, self._description, self._sides = key, runtime, description, sides
        count = len(description.head.outputs)
        self._input = getattr(runtime, "input_format", TensorFormat())
        self._outputs = list(getattr(runtime, "output_formats", [TensorFormat()] * count))
        if len(self._outputs) != count or not all(isinstance(f, TensorFormat) for f in (self._input, *self._outputs)):
            raise TypeError(
                f"input_format must be a TensorFormat and output_formats {count} of them, "
                f"got {self._input!r} and {self._outputs!r}"
            )
        self._turn = None if getattr(runtime, "concurrent", False) else threading.Lock()
        proposals = description.refinement.proposal_threshold if description.refinement else 1
        self._least_logit = least_logit(min(description.selection.score_threshold, proposals))
        self._idle: list[Canvas] = []
        self._canvases: list[Canvas] = []

    def lease(self) -> _Lease:
        try:
            return _Lease(self._idle.pop(), self._idle)
        except IndexError:
            pass
        rows, columns = self._description.grid.canvas_shape
        shape, dtype = self._input.shape(self._description.encoder.channels, rows, columns), np.dtype(self._input.dtype)
        check_output_size("the canvas", shape, dtype.itemsize)
        array = getattr(self._runtime, "allocate", np.empty)(shape, dtype)
        usable = isinstance(array, np.ndarray) and array.flags.carray
        if not usable or (array.shape, array.dtype) != (shape, dtype):
            found = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
            raise ValueError(f"allocate must return a writable, C-contiguous {dtype} array {shape}, got {found}")
        if any(np.may_share_memory(array, canvas.array) for canvas in self._canvases):
            raise ValueError("allocate must return new memory each time; with only one buffer, stream with ahead=1")
        canvas = Canvas(array, self._input)
        self._canvases.append(canvas)
        return _Lease(canvas, self._idle)

    @contextlib.contextmanager
    def run(self, lease: _Lease) -> Iterator[Heads]:
        try:
            with self._turn or contextlib.nullcontext():
                outputs = self._runtime.run(lease.canvas.array)
                heads: Heads = DenseHeads(outputs, self._description, self._outputs, self._sides)
                if self._turn:
                    heads = KeptHeads(heads, self._least_logit)
                    lease.end()
            yield heads
        finally:
            lease.end()


def compile_canvas_kernels() -> None:
    """Use the scatter once for every kind of canvas, so that the cache has whatever a runtime may ask for."""
    kinds = ((np.float32, None), (np.float16, None), (np.uint8, 1.0), (np.uint16, 1.0))
    for (dtype, scale), channels_last in itertools.product(kinds, (False, True)):
        canvas = Canvas(
            np.empty((1, 2, 2, 2), dtype), TensorFormat(channels_last=channels_last, dtype=dtype, scale=scale)
        )
        canvas.write(np.ones((2, 2), np.float32), np.zeros((2, 3), np.int32))


class Canvas:
    """A runtime's input buffer. Each scan touches only its own pillars' cells and those of the scan before."""

    def __init__(self, array: np.ndarray, form: TensorFormat) -> None:
        self.array, self._form = array, form
        channels = array.shape[3 if form.channels_last else 1]
        self._columns = array.shape[2 if form.channels_last else 3]
        # Values are moved as bits, so that one kernel serves each item size.
        self._bits = array.view(f"u{array.itemsize}").reshape(
            (1, -1, channels) if form.channels_last else (channels, -1)
        )
        self._blank = read_only(np.full((1, channels), form.zero_point, array.dtype).view(self._bits.dtype))
        self._written: np.ndarray | None = None

    def write(self, features: np.ndarray, coords: np.ndarray) -> None:
        """Take the encoder's float32 features, which are never negative, and its coords, which are on the grid."""
        stale, self._written = self._written, None  # an interruption leaves the whole canvas in doubt
        values, cells = read_only(self._convert(features)), coords[:, 1] * np.int64(self._columns) + coords[:, 2]
        if stale is None:
            self.array.fill(self._form.zero_point)
        if self._form.channels_last:
            cells = np.column_stack([np.zeros_like(cells), cells])
            write_channels_last(self._blank, 0, cells[:0] if stale is None else stale, self._bits)
            write_channels_last(values, 1, cells, self._bits)
        else:
            order = cells.argsort()
            cells = cells[order]
            kernels.rewrite_planes(
                values, order, cells, self._blank[0], cells[:0] if stale is None else stale, self._bits
            )
        self._written = cells

    def _convert(self, features: np.ndarray) -> np.ndarray:
        form, dtype = self._form, self.array.dtype
        if dtype == np.float32:
            return features.view(np.uint32)
        flat, converted = features.reshape(-1), np.empty(features.shape, self._bits.dtype)
        if form.scale is None:
            kernels.to_halves(flat, flat.view(np.int32), converted.reshape(-1))
        else:
            most = np.float32(np.iinfo(dtype).max - int(form.zero_point))
            kernels.quantize(flat, np.float32(form.scale), most, np.int32(form.zero_point), converted.reshape(-1))
        return converted
