"""Quantized operators (the QOperator form) as the QDQ graphs that define them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx_ir import Value

from bitsweep.graph.onnx_file import MICROSOFT, default_opset
from bitsweep.graph.opsets import convert_opset, inline_functions
from bitsweep.graph.reading import attribute, copy_of
from bitsweep.graph.rewrites import blocked_weights
from bitsweep.graph.rewriting import Match, Replacement, Rule, array_of, rewrite
from bitsweep.support.errors import BitsweepError

_BY_TRIPLES = {"Add": 2, "Mul": 2, "MatMul": 2} | dict.fromkeys(
    ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"), 1
)
"""So many inputs each come with their scale and zero point, and those of the output follow."""
_QDQ = ("QuantizeLinear", "DequantizeLinear")


def to_qdq(original: onnx.ModelProto) -> onnx.ModelProto:
    inline_functions(model := copy_of(original))
    model = rewrite(model, _RULES)
    if all(node.domain != MICROSOFT for node in model.graph.node):
        for entry in [entry for entry in model.opset_import if entry.domain == MICROSOFT]:
            model.opset_import.remove(entry)
    # Scales for each channel, which the operators had, came to DequantizeLinear in opset 13.
    axes = (attribute(node, "axis", None) for node in model.graph.node if node.op_type in _QDQ)
    return _raise_opset(model) if any(axis is not None for axis in axes) else model


def _raise_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    blocked = any(attribute(node, "block_size", 0) for node in model.graph.node)
    if default_opset(model) >= (needed := 21 if blocked else 13):
        return model
    # The converter refuses attributes that the old opset lacks, so they wait outside.
    waiting = {}
    for node in model.graph.node:
        if node.op_type in _QDQ:
            waiting[node.output[0]] = [helper.make_attribute(a.name, a.i) for a in node.attribute]
            del node.attribute[:]
    model = convert_opset(model, needed)
    # The old opset's DequantizeLinear gave float32, whatever the type of its scale.
    del model.graph.value_info[:]
    for node in model.graph.node:
        node.attribute.extend(waiting.get(node.output[0], ()))
    return model


def _real(op: Match, operands: Sequence[Any], axis: int = 0) -> Value:
    """`operands` are the integers, their scale and perhaps their zero point."""
    is_per_channel = np.size(array_of(operands[1])) > 1
    name = f"{operands[0].name}_real"
    return op(_QDQ[1], *filter(None, operands), name=name, axis=axis if is_per_channel else None)


def _operand(op: Match, start: int, axis: int = 0) -> Value:
    return _real(op, op.inputs[start : start + 3], axis)


def _finish(op: Match, operator: str, inputs: list[Value], stored: Sequence[Value | None]) -> Value:
    """`stored` are the output's scale and zero point, or nothing if it is float."""
    if op.attribute("channels_last"):
        raise BitsweepError(
            f"{op.label} is channels-last, so it was optimized for one CPU. "
            "Give the file as the quantizer wrote it."
        )
    real = op(operator, *inputs, name=f"{op.name}_real", **op.attributes("channels_last", "opset"))
    return op(_QDQ[0], real, *filter(None, stored)) if any(stored) else real


def _bias(op: Match, bias: Value | None, gain: float = 1) -> list[Value]:
    if bias is None:
        return []
    unit = array_of(op.inputs[1]) * array_of(op.inputs[4]) * np.float32(gain)
    axis = 0 if bias.const_value is None else array_of(bias).ndim - 1
    return [_real(op, [bias, op.constant(unit, f"{bias.name}_scale")], axis)]


def _convolution(op: Match) -> Value:
    return _finish(
        op, "Conv", [_operand(op, 0), _operand(op, 3), *_bias(op, op.inputs[8])], op.inputs[6:8]
    )


def _gemm(op: Match) -> Value:
    bias = _bias(op, op.inputs[6], op.attribute("alpha", 1))
    weights = _operand(op, 3, 1 - op.attribute("transB", 0))
    return _finish(op, "Gemm", [_operand(op, 0), weights, *bias], op.inputs[7:9])


def _concat(op: Match) -> Value:
    parts = [_operand(op, start) for start in range(2, len(op.node.inputs), 3)]
    return _finish(op, "Concat", parts, op.inputs[:2])


def _where(op: Match) -> Value:
    return _finish(op, "Where", [op.inputs[0], _operand(op, 1), _operand(op, 4)], op.inputs[7:9])


def _by_triples(op: Match) -> Value:
    end = 3 * _BY_TRIPLES[operator := op.node.op_type.removeprefix("QLinear")]
    inputs = [_operand(op, start, -1) for start in range(0, end, 3)]
    return _finish(op, operator, inputs, op.inputs[end : end + 2])


def _max_pool(op: Match) -> Value | None:
    maker = op.inputs[0].producer()
    scale = array_of(maker.inputs[1]) if maker and maker.op_type == _QDQ[0] else None
    if scale is None or scale.ndim:
        return None
    return _finish(op, "MaxPool", [_real(op, [op.inputs[0], *maker.inputs[1:]])], maker.inputs[1:])


def _integer_convolution(op: Match) -> Value:
    def real(integers: Value, zero: Value | None) -> Value:
        return _real(op, [integers, op.constant(np.ones(np.shape(array_of(zero)), "f4")), zero])

    inputs = map(real, op.inputs[:2], op.inputs[2:4])
    return op(
        "Cast", op("Conv", *inputs, name=f"{op.name}_real", **op.attributes()), to=TensorProto.INT32
    )


def _attention(op: Match) -> Replacement:
    source, weights, bias, scale, weight_scale, mask, zero, weight_zero, past = op.inputs[:9]
    factors = _real(op, [source, scale, zero]), _real(op, [weights, weight_scale, weight_zero], 1)
    return _in_floats(op, *factors, bias, mask, past)


def _embed_layer_norm(op: Match) -> Replacement:
    """Five constants, each with its scale six inputs later and its zero point five after that."""
    triples = ([op.inputs[i], op.inputs[i + 6], op.inputs[i + 11]] for i in range(2, 7))
    constants = [_real(op, triple) if triple[0] else None for triple in triples]
    return _in_floats(op, *op.inputs[:2], *constants, op.inputs[7])


def _in_floats(op: Match, *inputs: Value | None) -> Replacement:
    """ONNX Runtime's operator of the same name without its Q, which is rewritten in its turn."""
    names = [output.name or "" for output in op.node.outputs]
    operator = op.node.op_type.removeprefix("Q")
    return op.several(operator, *inputs, names=names, _domain=MICROSOFT, **op.attributes())


def _dynamic_product(op: Match) -> Value:
    names = [f"{op.inputs[0].name}_{part}" for part in ("bytes", "scale", "zero")]
    source = _real(op, op.several("DynamicQuantizeLinear", op.inputs[0], names=names))
    return _product(op, [source, _operand(op, 1, -1)], op.inputs[4])


def _product(op: Match, factors: list[Value], bias: Value | None) -> Value:
    product = op("MatMul", *factors)
    return op("Add", product, bias) if bias else product


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_QDQ, lambda op: op.again(*op.node.inputs) if op.node.domain else None),
    **{f"QLinear{name}": _by_triples for name in _BY_TRIPLES},
    "QLinearConv": _convolution,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "MaxPool": _max_pool,
    "ConvInteger": _integer_convolution,
    "MatMulNBits": lambda op: _product(
        op, [op.inputs[0], blocked_weights.matrix(op)], op.inputs[5]
    ),
    "GatherBlockQuantized": lambda op: op(
        "Gather", blocked_weights.table(op), op.inputs[1], axis=op.attribute("gather_axis", 0)
    ),
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embed_layer_norm,
    "MatMulIntegerToFloat": lambda op: _product(
        op, [_real(op, op.inputs[side:6:2], -1) for side in (0, 1)], op.inputs[6]
    ),
    "DynamicQuantizeMatMul": _dynamic_product,
}
