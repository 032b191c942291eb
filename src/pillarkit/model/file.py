"""Assembling, saving and loading a model."""

import copy
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import onnx
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from pydantic import ValidationError
from typing_extensions import Self

from pillarkit.core.checks import as_array, check_fraction
from pillarkit.core.files import StrPath, write_atomically
from pillarkit.core.notes import InputError, Note
from pillarkit.model.description import Description
from pillarkit.model.parts import has_integers
from pillarkit.model.shapes import check_network, network_input

FORMAT_VERSION = 2
BUNDLED_MODEL = Path(__file__).with_name("bundled.onnx")
MODEL_NAMES = ("bundled", "permissive")
MAX_FILE_BYTES = 2**31 - 1  # ONNX's own limit
_IMPORT_HINT = "`pillarkit import` makes one from a framework's checkpoint or ONNX files"
_VERSION_KEY, _DESCRIPTION_KEY, _CHECKSUMS_KEY = "pillarkit.format", "pillarkit.description", "pillarkit.checksums"


ScoreThreshold = float | Mapping[str, float] | Literal["low"]


class ModelError(InputError):
    """A model file that cannot be used. The message is one line."""


@dataclass(frozen=True, eq=False)
class Model:
    """A BEV network and the description of the stages before and after it. Make one with `assemble` or `load`."""

    network: onnx.ModelProto = field(repr=False)
    description: Description

    def __post_init__(self) -> None:
        check_network(self.network, self.description)

    @classmethod
    def assemble(cls, network: onnx.ModelProto | StrPath, **parts: Any) -> Self:
        """Make a model from any ONNX network from canvas to head maps, and the fields of a `Description`.

        The canvas is float32 ``[1, channels, rows, columns]``, with rows along y. `network` is left unchanged.
        """
        copied = onnx.ModelProto()
        copied.CopyFrom(network if isinstance(network, onnx.ModelProto) else onnx.load(network))
        model = cls(copied, Description(**parts))
        # The range is a run-time option, so no size may stay fixed.
        del copied.graph.value_info[:]
        for value, prefix in [(network_input(copied), "")] + [(output, "head_") for output in copied.graph.output]:
            sides = value.type.tensor_type.shape.dim
            if len(sides) == 4:
                sides[2].dim_param, sides[3].dim_param = f"{prefix}rows", f"{prefix}columns"
        return model

    @classmethod
    def load(cls, path: StrPath, *, verify: bool = True) -> Self:
        """Read a model file, or the model named ``"bundled"`` or ``"permissive"``. Nothing in the file is executed.

        Args:
            verify: Whether to compare the weights and the description with their checksums. To adopt edits made
                with other tools, load with False and save again.

        Raises:
            ModelError: The file is damaged, holds no pillarkit model, or has a newer format.
        """
        path = model_path(path)
        try:
            if (size := path.stat().st_size) > MAX_FILE_BYTES:
                raise ValueError(f"a model file has at most {MAX_FILE_BYTES:,} bytes, this one {size:,}")
            network = onnx.load_model_from_string(path.read_bytes())
            return cls(network, _read_description(network, verify))
        except FileNotFoundError as error:
            cause = f"{error.strerror}; a model is a file, or one of the names {', '.join(MODEL_NAMES)}"
            raise FileNotFoundError(error.errno, cause, error.filename) from None
        except IsADirectoryError:
            raise ModelError(Note("model-unreadable", f"{path}: a folder, not a model file; {_IMPORT_HINT}")) from None
        except (DecodeError, UnicodeError, json.JSONDecodeError, KeyError, TypeError):  # the last two from ONNX
            cause = "it is damaged, cut short or not ONNX"
            if path.suffix.lower() != ".onnx" or _is_checkpoint(path):
                cause = _IMPORT_HINT
            raise ModelError(Note("model-unreadable", f"{path}: not a readable model file; {cause}")) from None
        except ValueError as error:
            raise ModelError(Note("model-invalid", f"{path}: {one_line(error)}")) from None

    def save(self, path: StrPath) -> None:
        """Write the model as one ONNX file, atomically."""
        stored = onnx.ModelProto()
        stored.CopyFrom(self.network)
        description = self.description.model_dump_json()
        metadata = {entry.key: entry.value for entry in stored.metadata_props} | {
            _VERSION_KEY: str(FORMAT_VERSION),
            _DESCRIPTION_KEY: description,
            _CHECKSUMS_KEY: json.dumps(_checksums(stored, description)),
        }
        if self.description.licence:  # ONNX's standard key, which other tools show
            metadata["model_license"] = str(self.description.licence)
        onnx.helper.set_model_props(stored, metadata)
        write_atomically(path, stored.SerializeToString())

    @property
    def is_quantized(self) -> bool:
        """Whether the network has int8 layers."""
        return has_integers(self.network)

    def with_range(self, point_range: ArrayLike) -> Self:
        """Return the same model over another range: low x, y, z, high x, y, z. Four numbers keep its z range."""
        grid = self.description.grid
        limits = as_array("point_range", point_range, float, ("N",)).tolist()
        if len(limits) == 4:
            limits = [*limits[:2], grid.point_range[2], *limits[2:], grid.point_range[5]]
        if len(limits) != 6:
            raise ValueError(f"point_range must have 4 or 6 numbers, got {len(limits)}")
        return self.replace(grid=dict(grid) | {"point_range": limits})

    def with_score_threshold(self, threshold: ScoreThreshold) -> Self:
        """Return the same model with other score thresholds.

        A number applies to every class. A mapping by class name changes those classes only. ``"low"`` drops the model's
        thresholds by class and keeps every box down to its `Selection.score_threshold`, as AP and trackers need.
        """
        selection = dict(self.description.selection)
        if isinstance(threshold, Mapping):
            given = {name: check_fraction(f"score_threshold[{name!r}]", value) for name, value in threshold.items()}
            return self.replace(selection=selection | {"class_thresholds": selection["class_thresholds"] | given})
        if not isinstance(threshold, str):
            selection["score_threshold"] = check_fraction("score_threshold", threshold)
        elif threshold != "low":
            raise TypeError(f"score_threshold must be a number, a mapping by class or 'low', got {threshold!r}")
        return self.replace(selection=selection | {"class_thresholds": {}})

    def replace(self, **parts: Any) -> Self:
        """Return the same network with some fields of the description changed."""
        try:
            description = self.description.replace(**parts)
        except ValidationError as error:
            raise ValueError(one_line(error)) from None
        if parts.keys() != {"selection"}:
            return type(self)(self.network, description)
        model = copy.copy(self)  # the network need not be checked again, which takes milliseconds
        object.__setattr__(model, "description", description)
        return model


def _is_checkpoint(path: Path) -> bool:
    """Tell whether a file starts as a zip archive or a pickle does."""
    with path.open("rb") as file:
        return file.read(2) in (b"PK", b"\x80\x02")


def one_line(error: ValueError) -> str:
    """Return an error's message as one line. Of pydantic's list of errors, it gives the first."""
    if not isinstance(error, ValidationError):
        return " ".join(str(error).split())
    first = error.errors()[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    return f"{'.'.join(map(str, first['loc'])) or 'the description'}: {first['msg']}, got {first['input']!r:.60}"


def _checksums(network: onnx.ModelProto, description: str) -> dict[str, int]:
    """Compute a CRC of each weight and each node's attributes and inputs. They cover values, not their encoding."""
    checksums = {_DESCRIPTION_KEY: zlib.crc32(description.encode())}
    for tensor in network.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        checksums[tensor.name] = zlib.crc32(values.tobytes(), zlib.crc32(f"{values.dtype.str}{values.shape}".encode()))
    for node in network.graph.node:
        settings = sorted([item.name, item.type, item.i, item.f, item.s.hex(), *item.ints] for item in node.attribute)
        checksums[f"{node.op_type} {' '.join(node.output)}"] = zlib.crc32(json.dumps(settings).encode())
        checksums[f"inputs of {' '.join(node.output)}"] = zlib.crc32(ascii(list(node.input)).encode())
    return checksums


def _read_description(network: onnx.ModelProto, verify: bool) -> Description:
    metadata = {entry.key: entry.value for entry in network.metadata_props}
    if _VERSION_KEY not in metadata:
        if not network.graph.node:
            raise DecodeError
        raise ValueError(
            "an ONNX file with no pillarkit metadata; unless it is cut short, it is another tool's network, "
            "and `pillarkit import` or Model.assemble makes a model file from it"
        )
    version = metadata[_VERSION_KEY]
    if str(version).isdecimal() and int(version) > FORMAT_VERSION:
        raise ValueError(
            f"model format {version} is newer than this release reads ({FORMAT_VERSION}); upgrade pillarkit"
        )
    # Protobuf hands out text that is not UTF-8 as bytes.
    if version not in map(str, range(1, FORMAT_VERSION + 1)) or not all(
        isinstance(metadata.get(key), str) for key in (_DESCRIPTION_KEY, _CHECKSUMS_KEY)
    ):
        raise DecodeError
    if any(onnx.external_data_helper.uses_external_data(tensor) for tensor in network.graph.initializer):
        raise ValueError("a model file must hold its weights, but this one refers to other files")
    if verify:
        recorded = json.loads(metadata[_CHECKSUMS_KEY])
        if not isinstance(recorded, dict):
            raise DecodeError
        for name, checksum in _checksums(network, metadata[_DESCRIPTION_KEY]).items():
            if recorded.get(name, checksum) != checksum:
                raise ValueError(
                    f"damaged: {name!r} fails its checksum (after an edit made on purpose, "
                    "load it with Model.load(path, verify=False) and save it again)"
                )
    # Every field that format 2 added has a default that means "as in format 1".
    return Description.model_validate(json.loads(metadata[_DESCRIPTION_KEY]))


def model_path(model: StrPath) -> Path:
    """Return the file of a model that is given by path or by one of `MODEL_NAMES`. A file of that name comes first."""
    path = Path(model)
    return BUNDLED_MODEL.with_stem(path.name) if str(path) in MODEL_NAMES and not path.is_file() else path


def as_model(model: Model | StrPath | None, point_range: ArrayLike | None = None) -> Model:
    """Return a `Model` from a model, a path, a name or None (the bundled one), over `point_range` if given."""
    if not isinstance(model, Model):
        model = Model.load(BUNDLED_MODEL if model is None else model)
    return model if point_range is None else model.with_range(point_range)
