"""Respells the QDQ forms that TVM's importer lacks: 4-bit types, fp8 weights and blocked scales.

Nothing is lost, as the passes tell a tensor's width from its values and from its Clip.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from bitsweep.models.editing import GraphEditor, attribute

_FOUR_BITS: dict[int, tuple[type, int, int]] = {
    TensorProto.INT4: (np.int8, -8, 7),
    TensorProto.UINT4: (np.uint8, 0, 15),
}
_FLOAT8 = (
    *(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ),
    *(TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ),
)


def widen(graph: onnx.GraphProto) -> None:
    """Edits the graph in place."""
    editor, outputs = GraphEditor(graph), {value.name for value in graph.output}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and _needs_respelling(editor, node):
            _dequantize_constant(editor, node)
        elif (
            node.op_type == "QuantizeLinear"
            and _stored_type(editor, node) in _FOUR_BITS
            and node.output[0] not in outputs
        ):
            _quantize_and_clip(editor, node)
        else:
            editor.nodes.append(node)
    editor.finish()
    for tensor in graph.initializer:
        if tensor.data_type in _FOUR_BITS:
            wide: np.ndarray = numpy_helper.to_array(tensor).astype(_FOUR_BITS[tensor.data_type][0])
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))


def _stored_type(editor: GraphEditor, node: onnx.NodeProto) -> int:
    zero = editor.constants.get("".join(node.input[2:]))
    return zero.data_type if zero else attribute(node, "output_dtype", 0)


def _quantize_and_clip(editor: GraphEditor, node: onnx.NodeProto) -> None:
    dtype, *bounds = _FOUR_BITS[_stored_type(editor, node)]
    zero = "".join(node.input[2:]) or editor.constant("zero", dtype(0))
    axes = {name: attribute(node, name, None) for name in ("axis", "block_size")}
    wide = editor.node("QuantizeLinear", [*node.input[:2], zero], node.output[0], **axes)
    limits = [editor.constant("limit", dtype(bound)) for bound in bounds]
    editor.finish_node(node, "Clip", [wide, *limits])


def _needs_respelling(editor: GraphEditor, node: onnx.NodeProto) -> bool:
    if not all(name in editor.constants for name in node.input if name):
        return False
    data, scale = (editor.constants[name].data_type for name in node.input[:2])
    return bool(attribute(node, "block_size", 0)) or data in _FLOAT8 or scale != TensorProto.FLOAT


def _dequantize_constant(editor: GraphEditor, node: onnx.NodeProto) -> None:
    """As the numbers less their zero point, times a scale that broadcasts to them."""
    data, name = editor.array(node.input[0]), node.output[0]
    axis, block = attribute(node, "axis", 1) % max(data.ndim, 1), attribute(node, "block_size", 0)

    def spread(values: np.ndarray) -> np.ndarray:
        if block:
            return values.take(np.arange(data.shape[axis]) // block, axis)
        return values.reshape([-1 if i == axis else 1 for i in range(data.ndim)])

    scale = editor.array(node.input[1])
    if editor.constants[node.input[0]].data_type in _FLOAT8:
        halves = editor.constant(name, data.astype(np.float16))
        numbers = editor.node("Cast", [halves], name, to=TensorProto.FLOAT)
    else:
        integers = data.astype(np.int32)
        if any(node.input[2:]):
            integers -= spread(editor.array(node.input[2]).astype(np.int32))
        if ml_dtypes.iinfo(data.dtype).bits <= 8:
            integers = integers.astype(np.int16)
        operands = [editor.constant(name, value) for value in (integers, np.float32(1))]
        numbers = editor.node("DequantizeLinear", operands, name, axis=0)
    factors = [numbers, editor.constant(name, spread(scale).astype(np.float32))]
    if scale.dtype == np.float32:
        editor.finish_node(node, "Mul", factors)
    else:
        to = editor.constants[node.input[1]].data_type
        editor.finish_node(node, "Cast", [editor.node("Mul", factors, name)], to=to)
