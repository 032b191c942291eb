"""What runs a model's network."""

import logging

from pillarkit._checks import check_choice
from pillarkit.detect.backends.protocol import Backend
from pillarkit.model import Model

NAMES = ("auto", "cpu", "onnxruntime")


def open_backend(name: str, model: Model) -> tuple[str, Backend]:
    """The backend called `name`, and its name once ``"auto"`` is settled."""
    from pillarkit.detect.backends.onnxruntime import OnnxRuntimeBackend
    from pillarkit.engine import SparseEngine, UnsupportedGraphError

    check_choice("backend", name, NAMES)
    purpose = "the onnxruntime backend"
    if name != "onnxruntime":
        try:
            return "cpu", SparseEngine(model)
        except UnsupportedGraphError as error:
            if name == "cpu":
                raise UnsupportedGraphError(f"{error}; use the backend 'onnxruntime', or 'auto'") from None
            logging.getLogger("pillarkit").info("Using ONNX Runtime: %s.", error)
            purpose = f"{error}, so this model"
    return "onnxruntime", OnnxRuntimeBackend(model, purpose)
