"""How far two right implementations of one quantized file can differ."""

from __future__ import annotations

import numpy as np
import onnx

from bitsweep.models.editing import GraphEditor, attribute, copy_of

_NARROW_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def roundings(model: onnx.ModelProto) -> set[str]:
    """The results of the nodes that round an activation."""
    constants = {each.name for each in model.graph.initializer}
    return {
        node.output[0]
        for node in model.graph.node
        if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear")
        or (node.op_type == "Cast" and attribute(node, "to", 0) in _NARROW_FLOATS)
        if node.input[0] not in constants
    }


def dithered(
    model: onnx.ModelProto, size: float = 2**-8, frequency: float = 12345
) -> onnx.ModelProto:
    """The same model, with values nudged by up to the share `size` before they are rounded.

    An operator may be one step off, and such steps grow with depth just as these do.
    """
    model, rounded = copy_of(model), roundings(model)
    editor = GraphEditor(model.graph)
    share, rate = (editor.constant("dither", np.float32(value)) for value in (size, frequency))
    for node in model.graph.node:
        if node.output[0] in rounded:
            name = node.input[0]
            real = editor.node("Cast", [name], name, to=onnx.TensorProto.FLOAT)
            wave = editor.node("Sin", [editor.node("Mul", [real, rate], name)], name)
            nudge = editor.node("Mul", [editor.node("Mul", [wave, share], name), real], name)
            nudged = editor.node("Add", [real, nudge], name)
            node.input[0] = editor.node("CastLike", [nudged, name], name)
        editor.nodes.append(node)
    editor.finish()
    return model
