"""Respells the image operators that early ONNX had and then dropped."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from bitsweep.models.editing import GraphEditor, attribute
from bitsweep.models.onnx_file import default_opset

_REMOVED = ("Affine", "ImageScaler", "Crop")
_OPSETS = range(7, 10)
"""Add broadcasts from the first of these, and Slice takes attributes up to the last."""


def respell_removed_operators(model: onnx.ModelProto) -> None:
    """Edits the model in place."""
    graph, editor = model.graph, GraphEditor(model.graph)
    if default_opset(model) not in _OPSETS or all(n.op_type not in _REMOVED for n in graph.node):
        return
    dtype = helper.tensor_dtype_to_np_dtype(graph.output[0].type.tensor_type.elem_type)
    dtype = dtype if dtype.kind == "f" else np.dtype(np.float32)

    def scale_and_shift(node: onnx.NodeProto, gain: float, shift: np.ndarray) -> None:
        factor, term = (editor.constant(node.op_type, np.asarray(v, dtype)) for v in (gain, shift))
        scaled = editor.node("Mul", [node.input[0], factor], f"{node.output[0]}_scaled")
        editor.finish_node(node, "Add", [scaled, term])

    for node in graph.node:
        if node.op_type == "Affine":
            scale_and_shift(node, attribute(node, "alpha", 1), attribute(node, "beta", 0))
        elif node.op_type == "ImageScaler":
            bias = np.reshape(attribute(node, "bias", 0), (-1, 1, 1))
            scale_and_shift(node, attribute(node, "scale", 1), bias)
        elif node.op_type == "Crop":
            left, top, right, bottom = attribute(node, "border", [0] * 4)
            ends = [-margin or np.iinfo(np.int32).max for margin in (bottom, right)]
            if size := attribute(node, "scale", None):
                ends = [top + size[0], left + size[1]]
            editor.finish_node(
                node, "Slice", node.input, starts=[top, left], ends=ends, axes=[2, 3]
            )
        else:
            editor.nodes.append(node)
    editor.finish()
