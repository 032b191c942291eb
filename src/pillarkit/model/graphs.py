"""Writing ONNX graphs, and rewriting them into plainer ones that compute the same."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_SHAPE_ARITHMETIC = {"Cast", "Concat", "ConstantOfShape", "Gather", "Reshape", "Shape", "Slice", "Transpose"}
_SHAPE_ARITHMETIC |= {"Add", "Mul", "Squeeze", "Sub", "Unsqueeze"}
_LARGEST_OPERAND = 64  # values; what is folded computes paddings and shapes, not weights


class GraphBuilder:
    """Nodes in order, with arrays among their inputs as constants."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, operator: str, inputs: list[str | np.ndarray], output: str, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else f"{output}:{place}" for place, value in enumerate(inputs)]
        for name, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(value, name))
        self.nodes.append(helper.make_node(operator, names, [output], name=output, **attributes))
        return output

    def model(self, source: str, channels: int, outputs: dict[str, int]) -> onnx.ModelProto:
        """A model of opset 13 whose input and outputs are ``[1, channels, any, any]``."""
        values = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width, None, None])
            for name, width in [(source, channels), *outputs.items()]
        ]
        graph = helper.make_graph(self.nodes, "pointpillars", values[:1], values[1:], self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7, producer_name="pillarkit"
        )


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Those of `nodes` that `outputs` are computed from, in their order."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    return kept[::-1]


def set_attributes(node: onnx.NodeProto, **values: Any) -> None:
    merged = attributes(node) | values
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(name, value) for name, value in merged.items())


class GraphEditor:
    """A copy of a network, as a list of nodes and arrays by name, to change and then `finish`."""

    def __init__(self, network: onnx.ModelProto) -> None:
        self.network = onnx.ModelProto()
        self.network.CopyFrom(network)
        graph = self.network.graph
        self.nodes = list(graph.node)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.outputs = [value.name for value in graph.output]
        self._taken = {*self.constants, *(name for node in self.nodes for name in (*node.input, *node.output))}

    def fresh_name(self, stem: str) -> str:
        while stem in self._taken:
            stem += "_"
        self._taken.add(stem)
        return stem

    def constant(self, stem: str, value: np.ndarray) -> str:
        name = self.fresh_name(stem)
        self.constants[name] = value
        return name

    def producer(self, name: str) -> onnx.NodeProto | None:
        return next((node for node in self.nodes if name in node.output), None)

    def is_convolution(self, node: onnx.NodeProto) -> bool:
        """Whether it is one, perhaps transposed, without groups and with constant weights."""
        ungrouped = node.op_type in ("Conv", "ConvTranspose") and attributes(node).get("group", 1) == 1
        return ungrouped and all(name in self.constants for name in node.input[1:] if name)

    def convolution_making(self, name: str) -> onnx.NodeProto | None:
        """The convolution whose output is `name`, if that has just one reader."""
        node = self.producer(name)
        return node if node and self.is_convolution(node) and self.readers()[name] == 1 else None

    def weights(self, node: onnx.NodeProto) -> tuple[np.ndarray, np.ndarray]:
        """A convolution's weight, with outputs on the first axis, and its bias."""
        weight = self.constants[node.input[1]]
        weight = weight.swapaxes(0, 1) if node.op_type == "ConvTranspose" else weight
        return weight, self.constants[node.input[2]] if any(node.input[2:]) else np.zeros(len(weight), np.float32)

    def set_weights(self, node: onnx.NodeProto, weight: np.ndarray, bias: np.ndarray) -> None:
        """The reverse of `weights`. Other nodes that shared the old ones keep them."""
        weight = weight.swapaxes(0, 1) if node.op_type == "ConvTranspose" else weight
        node.input[1:] = [
            self.constant(f"{node.output[0]}.{part}", np.ascontiguousarray(value, np.float32))
            for part, value in (("weight", weight), ("bias", bias))
        ]

    def readers(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for node in self.nodes for name in node.input)])

    def fold_constants(self) -> None:
        """Compute what exporters leave of shape arithmetic, and drop Identity nodes."""
        opsets = {entry.domain: entry.version for entry in self.network.opset_import}
        aliases, kept = dict[str, str](), []
        for node in self.nodes:
            node.input[:] = [aliases.get(name, name) for name in node.input]
            operands = {name: self.constants.get(name) for name in node.input if name}
            if node.op_type == "Identity" and node.output[0] not in self.outputs:
                aliases[node.output[0]] = node.input[0]
            elif _is_shape_arithmetic(node.op_type, list(operands.values())):
                from onnx.reference import ReferenceEvaluator

                (value,) = ReferenceEvaluator(node, opsets=opsets).run(None, operands)
                self.constants[node.output[0]] = np.asarray(value)
            else:
                kept.append(node)
        self.nodes = kept

    def fold_paddings(self) -> None:
        """Move zero padding into the convolution that reads it."""
        for node in self.nodes:
            pad = self.producer(node.input[0]) if node.op_type == "Conv" else None
            if pad is None or pad.op_type != "Pad" or attributes(node).get("auto_pad", b"NOTSET") != b"NOTSET":
                continue
            options = attributes(pad)
            if len(pad.input) > 3 or not all(name in self.constants for name in pad.input[1:] if name):
                continue
            sides = np.array(options["pads"] if "pads" in options else self.constants[pad.input[1]])
            value = self.constants[pad.input[2]] if any(pad.input[2:]) else options.get("value", 0)
            if options.get("mode", b"constant") != b"constant" or value != 0 or sides.shape != (8,):
                continue
            if sides.min() >= 0 and not sides[[0, 1, 4, 5]].any():
                set_attributes(node, pads=(sides[[2, 3, 6, 7]] + attributes(node).get("pads", 0)).tolist())
                node.input[0] = pad.input[0]

    def fold_batch_norms(self) -> None:
        kept = []
        for node in self.nodes:
            source = self.convolution_making(node.input[0]) if node.op_type == "BatchNormalization" else None
            if source is None or not set(node.input[1:]) <= set(self.constants):
                kept.append(node)
                continue
            gamma, beta, mean, variance = (self.constants[name].astype(np.float64) for name in node.input[1:])
            scale = gamma / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
            weight, bias = self.weights(source)
            self.set_weights(source, (weight.T * scale).T, (bias - mean) * scale + beta)
            source.output[0] = node.output[0]
        self.nodes = kept

    def finish(self) -> onnx.ModelProto:
        """The network, less whatever its `outputs` do not need."""
        nodes = needed_nodes(self.nodes, self.outputs)
        needed = {*self.outputs, *(name for node in nodes for name in node.input)}
        old = self.network.graph
        known = {value.name: value for value in old.output}
        graph = helper.make_graph(
            nodes,
            old.name or "network",
            [value for value in old.input if value.name not in self.constants],
            [
                known.get(name) or helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4)
                for name in self.outputs
            ],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in needed],
        )
        network = onnx.ModelProto()
        network.CopyFrom(self.network)
        network.graph.CopyFrom(graph)
        network.ir_version = max(network.ir_version, 4)  # before that, constants had to be inputs too
        return network


def _is_shape_arithmetic(operator: str, operands: list[Any]) -> bool:
    if not all(value is not None and value.dtype.kind == "i" and value.size <= _LARGEST_OPERAND for value in operands):
        return False
    if operator == "ConstantOfShape":
        return operands[0].astype(float).prod() <= _LARGEST_OPERAND
    return operator == "Constant" or operator in _SHAPE_ARITHMETIC
