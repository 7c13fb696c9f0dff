"""Respells quantized operators (the QOperator form) as the QDQ graphs that define them."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper

from bitsweep.errors import BitsweepError
from bitsweep.models.editing import GraphEditor, attribute, attributes_of
from bitsweep.models.fused_operators import mark_fused_operators
from bitsweep.models.onnx_file import MICROSOFT, default_opset
from bitsweep.models.opsets import convert_opset, inline_functions

_BY_TRIPLES = (
    *("Add", "Mul", "MatMul", "Sigmoid", "LeakyRelu", "Softmax"),
    *("AveragePool", "GlobalAveragePool"),
)
"""Each input comes with its scale and zero point, and those of the output follow."""
_QDQ = ("QuantizeLinear", "DequantizeLinear")


def to_qdq(model: onnx.ModelProto) -> None:
    """Edits the model in place."""
    inline_functions(model)
    editor = GraphEditor(model.graph)
    bytes_made: dict[str, Sequence[str]] = {}
    for node in model.graph.node:
        first = len(editor.nodes)
        if node.op_type in _QDQ:
            node.domain = ""
        if node.op_type == "MaxPool" and (parameters := bytes_made.get(node.input[0])):
            real = _dequantized(editor, [node.input[0], *parameters])
            _finish(editor, node, "MaxPool", [real], parameters)
        elif not _respell(editor, node):
            editor.nodes.append(node)
        for made in editor.nodes[first:]:
            scale = editor.constants.get(made.input[1]) if made.op_type == _QDQ[0] else None
            if scale and not scale.dims:
                bytes_made[made.output[0]] = made.input[1:]
    editor.finish()
    if all(node.domain != MICROSOFT for node in model.graph.node):
        for entry in [entry for entry in model.opset_import if entry.domain == MICROSOFT]:
            model.opset_import.remove(entry)
    # Scales for each channel, which the operators had, came to DequantizeLinear in opset 13.
    if any(
        attribute(node, "axis", None) is not None
        for node in model.graph.node
        if node.op_type in _QDQ
    ):
        _raise_opset(model)


def _raise_opset(model: onnx.ModelProto) -> None:
    blocked = any(attribute(node, "block_size", 0) for node in model.graph.node)
    if default_opset(model) >= (needed := 21 if blocked else 13):
        return
    # The converter refuses attributes that the old opset lacks, so they wait outside.
    waiting = {}
    for node in model.graph.node:
        if node.op_type in _QDQ:
            waiting[node.output[0]] = [helper.make_attribute(a.name, a.i) for a in node.attribute]
            del node.attribute[:]
    mark_fused_operators(model.graph)
    model.CopyFrom(convert_opset(model, needed))
    for node in model.graph.node:
        node.attribute.extend(waiting.get(node.output[0], ()))


def _dequantized(editor: GraphEditor, operands: Sequence[str], axis: int = 0) -> str:
    """`operands` are the integers, their scale and perhaps their zero point."""
    name, scale = operands[:2]
    is_per_channel = scale in editor.constants and editor.array(scale).size > 1
    inputs = list(filter(None, operands))
    return editor.node(_QDQ[1], inputs, f"{name}_real", axis=axis if is_per_channel else None)


def _finish(
    editor: GraphEditor,
    node: onnx.NodeProto,
    operator: str,
    inputs: list[str],
    stored: Sequence[str],
) -> None:
    """`stored` are the output's scale and zero point, or nothing if it is float."""
    if attribute(node, "channels_last", 0):
        raise BitsweepError(
            f"{node.op_type} node {node.name!r} is channels-last, so it was optimized for one CPU. "
            "Give the file as the quantizer wrote it."
        )
    attributes = attributes_of(node)
    for name in ("channels_last", "opset"):
        attributes.pop(name, None)
    if not any(stored):
        editor.finish_node(node, operator, inputs, **attributes)
        return
    real = editor.node(operator, inputs, f"{node.output[0]}_real", **attributes)
    editor.finish_node(node, _QDQ[0], [real, *filter(None, stored)])


def _bias(
    editor: GraphEditor, names: Sequence[str], scales: Sequence[str], gain: float = 1
) -> list[str]:
    if not any(names):
        return []
    unit = np.asarray(editor.array(scales[0]) * editor.array(scales[1]) * np.float32(gain))
    axis = len(editor.constants[names[0]].dims) - 1 if names[0] in editor.constants else 0
    return [_dequantized(editor, [names[0], editor.constant(f"{names[0]}_scale", unit)], axis)]


def _respell(editor: GraphEditor, node: onnx.NodeProto) -> bool:
    kind, given = node.op_type.removeprefix("QLinear"), [*node.input, *[""] * 9]

    def operand(start: int, axis: int = 0) -> str:
        return _dequantized(editor, given[start : start + 3], axis)

    if node.op_type == "QLinearConv":
        inputs = [operand(0), operand(3), *_bias(editor, given[8:9], given[1:5:3])]
        _finish(editor, node, "Conv", inputs, given[6:8])
    elif node.op_type == "QGemm":
        bias = _bias(editor, given[6:7], given[1:5:3], attribute(node, "alpha", 1))
        weights = operand(3, 1 - attribute(node, "transB", 0))
        _finish(editor, node, "Gemm", [operand(0), weights, *bias], given[7:9])
    elif node.op_type == "QLinearConcat":
        _finish(editor, node, kind, [operand(i) for i in range(2, len(node.input), 3)], given[:2])
    elif node.op_type != kind and kind in _BY_TRIPLES:
        end = 6 if kind in ("Add", "Mul", "MatMul") else 3
        _finish(
            editor, node, kind, [operand(i, -1) for i in range(0, end, 3)], given[end : end + 2]
        )
    elif node.op_type == "ConvInteger":
        _integer_convolution(editor, node, given)
    elif node.op_type == "MatMulNBits":
        _blocked_product(editor, node, given)
    elif node.op_type == "MatMulIntegerToFloat":
        factors = [_dequantized(editor, given[side:6:2], -1) for side in (0, 1)]
        _product(editor, node, factors, given[6])
    elif node.op_type == "DynamicQuantizeMatMul":
        parts = [editor.fresh(f"{given[0]}_{part}") for part in ("bytes", "scale", "zero")]
        editor.nodes.append(helper.make_node("DynamicQuantizeLinear", given[:1], parts))
        _product(editor, node, [_dequantized(editor, parts), operand(1, -1)], given[4])
    elif node.op_type == "QLinearWhere":
        _finish(editor, node, kind, [given[0], operand(1), operand(4)], given[7:9])
    else:
        return False
    return True


def _integer_convolution(editor: GraphEditor, node: onnx.NodeProto, given: list[str]) -> None:
    def ones(zero: str) -> str:
        shape = editor.array(zero).shape if zero in editor.constants else ()
        return editor.constant("one", np.ones(shape, np.float32))

    inputs = [_dequantized(editor, [given[i], ones(given[i + 2]), given[i + 2]]) for i in (0, 1)]
    sums = editor.node("Conv", inputs, f"{node.output[0]}_real", **attributes_of(node))
    editor.finish_node(node, "Cast", [sums], to=TensorProto.INT32)


def _blocked_product(editor: GraphEditor, node: onnx.NodeProto, given: list[str]) -> None:
    source, packed, scales, zeros, order, bias = given[:6]
    inputs, outputs, block, bits = (
        attribute(node, key, 4) for key in ("K", "N", "block_size", "bits")
    )
    if bits not in (4, 8) or order or (zeros and editor.array(zeros).dtype != np.uint8):
        raise BitsweepError(
            f"MatMulNBits node {node.name!r} must have 4 or 8 bits, integer zero points and no "
            "g_idx. Quantize the model to the QDQ form instead."
        )

    def by_input(name: str, count: int) -> str:
        stored = editor.array(name).reshape(outputs, -1)
        if bits == 4:
            stored = np.stack([stored & 15, stored >> 4], axis=-1).reshape(outputs, -1)
        return editor.constant(name, stored[:, :count].T.astype(dtype))

    dtype, blocks = ml_dtypes.uint4 if bits == 4 else np.uint8, -(-inputs // block)
    middle = np.full((blocks, outputs), 2 ** (bits - 1), dtype)
    operands = [
        by_input(packed, inputs),
        editor.constant(scales, editor.array(scales).reshape(outputs, blocks).T),
        by_input(zeros, blocks) if zeros else editor.constant("middle", middle),
    ]
    factors = [source, editor.node(_QDQ[1], operands, packed, axis=0, block_size=block)]
    _product(editor, node, factors, bias)


def _product(editor: GraphEditor, node: onnx.NodeProto, factors: list[str], bias: str) -> None:
    if bias:
        editor.finish_node(node, "Add", [editor.node("MatMul", factors, node.input[0]), bias])
    else:
        editor.finish_node(node, "MatMul", factors)
