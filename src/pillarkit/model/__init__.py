"""The model file: one ONNX graph, the bird's-eye network, with everything else in its metadata."""

from pillarkit.model.file import BUNDLED_MODEL, FORMAT_VERSION, Model, ModelError
from pillarkit.model.parts import (
    Anchor,
    Description,
    Encoder,
    EncoderLayer,
    Head,
    PillarGrid,
    Refinement,
    Selection,
    TrainedSensor,
)

__all__ = [
    "BUNDLED_MODEL",
    "FORMAT_VERSION",
    "Anchor",
    "Description",
    "Encoder",
    "EncoderLayer",
    "Head",
    "Model",
    "ModelError",
    "PillarGrid",
    "Refinement",
    "Selection",
    "TrainedSensor",
]
