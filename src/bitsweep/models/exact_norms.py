"""ONNX Runtime adds a plane in one float32 sum, so on large images it is no reference."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto

from bitsweep.models.editing import GraphEditor, attribute


def with_exact_norms(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """The model, edited to compute instance norms in float64, or None if it has none."""
    if all(node.op_type != "InstanceNormalization" for node in model.graph.node):
        return None
    editor = GraphEditor(model.graph)
    for node in model.graph.node:
        if node.op_type == "InstanceNormalization":
            _normalize(editor, node)
        else:
            editor.nodes.append(node)
    editor.finish()
    return model


def _normalize(editor: GraphEditor, node: onnx.NodeProto) -> None:
    name, (source, gain, shift) = node.output[0], node.input

    def op(operator: str, *inputs: str) -> str:
        return editor.node(operator, inputs, name)

    def wide(value: str, shape: list[int]) -> str:
        cast = editor.node("Cast", [value], name, to=TensorProto.DOUBLE)
        return op("Reshape", cast, editor.constant(name, np.array(shape)))

    planes, last = wide(source, [0, 0, -1]), editor.constant(name, np.array([2]))
    centred = op("Sub", planes, op("ReduceMean", planes, last))
    variance = op("ReduceMean", op("Mul", centred, centred), last)
    epsilon = editor.constant(name, np.float64(attribute(node, "epsilon", 1e-5)))
    scale = op("Div", wide(gain, [-1, 1]), op("Sqrt", op("Add", variance, epsilon)))
    result = op("Add", op("Mul", centred, scale), wide(shift, [-1, 1]))
    editor.finish_node(node, "Reshape", [op("CastLike", result, source), op("Shape", source)])
