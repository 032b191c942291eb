"""A model's network in the plain, static form that toolchains take."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, version_converter

from pillarkit.model import Model
from pillarkit.model.graphs import GraphEditor, attributes, set_attributes
from pillarkit.model.shapes import network_input, with_fixed_sides

# Every toolchain keeps these on its accelerator, and they mean the same in every opset from 11 on.
PORTABLE = {"Add", "Concat", "Conv", "ConvTranspose", "DepthToSpace", "Relu"}
CANVAS = "canvas"
_IR_VERSIONS = {11: 6, 13: 7}


def static_model(model: Model, opset: int | None, *, depth_to_space: bool = False) -> Model:
    """The same model with fixed sizes, norms folded, and tensors called canvas, cls, box and dir."""
    editor = GraphEditor(model.network)
    editor.outputs = list(model.description.head.outputs)
    editor.fold_constants()
    editor.fold_paddings()
    editor.fold_batch_norms()
    for node in [node for node in editor.nodes if editor.is_convolution(node)]:
        _rewrite_convolution(editor, node, depth_to_space)
    names = dict(zip((network_input(model.network).name, *editor.outputs), (CANVAS, "cls", "box", "dir"), strict=False))
    network = _renamed(editor.finish(), names)
    outputs = zip(("class_output", "box_output", "direction_output"), list(names.values())[1:], strict=False)
    description = model.description.replace(head=model.description.head.replace(**dict(outputs)))
    return Model(at_opset(with_fixed_sides(network, description), opset), description)


def opset_of(network: onnx.ModelProto) -> int:
    return next(entry.version for entry in network.opset_import if entry.domain in ("", "ai.onnx"))


def at_opset(network: onnx.ModelProto, opset: int | None) -> onnx.ModelProto:
    """None is opset 11 if the operators are all `PORTABLE`, and otherwise the network's own."""
    converted = onnx.ModelProto()
    if others := sorted({node.op_type for node in network.graph.node} - PORTABLE):
        if opset in (None, opset_of(network)):
            return network
        try:
            converted = version_converter.convert_version(network, opset)
        except (RuntimeError, version_converter.ConvertError):
            raise ValueError(
                f"the network has {', '.join(others)}, not all of which ONNX can convert to opset {opset}; "
                "export the network at that opset and import it again, or take the target generic"
            ) from None
    else:
        converted.CopyFrom(network)
        del converted.opset_import[:]
        converted.opset_import.append(helper.make_opsetid("", opset or 11))
    converted.ir_version = _IR_VERSIONS.get(opset or 11, network.ir_version)
    return converted


def _rewrite_convolution(editor: GraphEditor, node: onnx.NodeProto, depth_to_space: bool) -> None:
    """Spell out the attributes that some importers insist on, and replace a transposed convolution where asked."""
    weight, bias = editor.weights(node)
    kernel = weight.shape[2:]
    defaults: dict[str, Any] = {"kernel_shape": kernel, "strides": [1, 1], "dilations": [1, 1], "group": 1}
    options = defaults | ({} if "auto_pad" in attributes(node) else {"pads": [0] * 4}) | attributes(node)
    set_attributes(node, **options)
    stride, pads, extra = options["strides"][0], options.get("pads"), options.get("output_padding", [0, 0])
    if node.op_type != "ConvTranspose" or not (depth_to_space or stride == 1) or pads is None:
        return
    growth = [kernel[axis] - pads[axis] - pads[axis + 2] + extra[axis] for axis in (0, 1)]
    if not growth == options["strides"] == [stride] * 2 or options["dilations"] != [1, 1] or "output_shape" in options:
        return

    # Output stride * i + phase reads input i + step through the tap phase + pad - stride * step.
    before = [(kernel[axis] - 1 - pads[axis]) // stride for axis in (0, 1)]
    after = [(stride - 1 + pads[axis]) // stride for axis in (0, 1)]
    window = [before[axis] + 1 + after[axis] for axis in (0, 1)]
    plain = np.zeros((stride, stride, *weight.shape[:2], *window), np.float32)
    for down, right, row, column in np.ndindex(stride, stride, *window):
        y, x = down + pads[0] - stride * (row - before[0]), right + pads[1] - stride * (column - before[1])
        if 0 <= y < kernel[0] and 0 <= x < kernel[1]:
            plain[down, right, :, :, row, column] = weight[:, :, y, x]
    node.op_type = "Conv"
    del node.attribute[:]
    set_attributes(node, **defaults | {"kernel_shape": window, "pads": before + after})
    editor.set_weights(node, plain.reshape(-1, *plain.shape[3:]), np.tile(bias, stride**2))
    if stride > 1:
        # A ReLU stays next to the convolution, where toolchains fuse it.
        relus = (other for other in editor.nodes if other.op_type == "Relu" and other.input == node.output)
        last = next(relus, node) if editor.readers()[node.output[0]] == 1 else node
        output = last.output[0]
        last.output[0] = editor.fresh_name(f"{output}.phases")
        shuffle = helper.make_node("DepthToSpace", last.output, [output], blocksize=stride)
        editor.nodes.insert(editor.nodes.index(last) + 1, shuffle)


def _renamed(network: onnx.ModelProto, names: dict[str, str]) -> onnx.ModelProto:
    """Also give every other tensor and node a short name of its own, since some converters make code of them."""
    graph, names = network.graph, dict(names) | {"": ""}
    for number, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{number}"
        for side, tensors in (("in", node.input), ("out", node.output)):
            tensors[:] = [names.setdefault(name, f"{node.name}_{side}{place}") for place, name in enumerate(tensors)]
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names[value.name]
    return network
