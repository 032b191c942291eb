"""Any network, run densely by ONNX Runtime."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from pillarkit._checks import import_extra
from pillarkit.detect.backends.protocol import DenseHeads
from pillarkit.model import Model
from pillarkit.model.shapes import network_input
from pillarkit.ops import scatter

_ERRORS_ONLY = 3

# Sessions inherited through a fork. Their threads do not exist here, so even destroying one would hang.
_inherited: list[Any] = []


class OnnxRuntimeBackend:
    def __init__(self, model: Model, purpose: str) -> None:
        self._runtime, self._model = import_extra("onnxruntime", "onnxruntime", purpose), model
        self._key: tuple[int, int] | None = None
        self._session: Any = None
        self._idle: list[_Buffers] = []

    def __del__(self) -> None:
        self._keep_if_inherited()

    def _keep_if_inherited(self) -> None:
        if getattr(self, "_key", None) and self._key and self._key[0] != os.getpid():
            _inherited.append((self._session, self._idle))

    def _open(self, threads: int) -> None:
        self._keep_if_inherited()
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _ERRORS_ONLY
        network = self._model.network.SerializeToString()
        self._session = self._runtime.InferenceSession(network, options, providers=["CPUExecutionProvider"])
        self._idle, self._key = [], (os.getpid(), threads)

    @contextlib.contextmanager
    def run(self, features: np.ndarray, coords: np.ndarray, threads: int) -> Iterator[DenseHeads]:
        try:
            if self._key != (os.getpid(), threads):
                self._open(threads)
            try:
                buffers = self._idle.pop()
            except IndexError:
                buffers = _Buffers(self._session, self._model)
            heads = buffers.run(features, coords)
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            raise ValueError(f"ONNX Runtime cannot run this network: {' '.join(str(error).split())}") from None
        yield heads
        self._idle.append(buffers)


class _Buffers:
    """A canvas and head maps that are bound once and used for scan after scan."""

    def __init__(self, session: Any, model: Model) -> None:
        self._session, self._description = session, model.description
        columns, rows, _ = model.description.grid.cells().shape
        self._canvas = np.zeros((1, model.description.encoder.channels, rows, columns), np.float32)
        self._written = np.empty((0, 3), np.int32)
        self._input = network_input(model.network).name
        self._binding = session.io_binding()
        self._binding.bind_input(self._input, "cpu", 0, np.float32, self._canvas.shape, self._canvas.ctypes.data)
        self._heads: DenseHeads | None = None

    def run(self, features: np.ndarray, coords: np.ndarray) -> DenseHeads:
        scatter(features, coords, self._canvas.shape[2:], out=self._canvas, clear=self._written)
        self._written = coords.copy()
        if self._heads is not None:
            self._session.run_with_iobinding(self._binding)
            return self._heads
        # Only a first run tells the size of the maps.
        names = self._description.head.outputs
        outputs = self._session.run(names, {self._input: self._canvas})
        for name, output in zip(names, outputs, strict=True):
            self._binding.bind_output(name, "cpu", 0, output.dtype, output.shape, output.ctypes.data)
        self._heads = DenseHeads(outputs, self._description)
        return self._heads
