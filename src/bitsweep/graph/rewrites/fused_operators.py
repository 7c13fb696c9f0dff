"""The float operators that ONNX Runtime's optimizers write, as standard ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx_ir import Node, Value

from bitsweep.graph.onnx_file import MICROSOFT
from bitsweep.graph.rewrites import fused_attention
from bitsweep.graph.rewrites.fused_attention import UNOPTIMIZED
from bitsweep.graph.rewriting import Match, Replacement, Rule, rewrite
from bitsweep.support.errors import BitsweepError

_ACTIVATION_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}
_IN_STANDARD_DOMAIN = "SimplifiedLayerNormalization"


def is_fused(node: onnx.NodeProto) -> bool:
    return _is_theirs(node) and (node.op_type in _RULES or node.op_type in fused_attention.RULES)


def rewrite_fused_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """Its opset must be at least 20."""
    if not any(map(is_fused, model.graph.node)):
        return model
    # Attention comes last, as it needs the shape of the mask that the embedding gives.
    for rules in (_RULES, fused_attention.RULES):
        model = rewrite(model, {name: partial(_if_theirs, rule) for name, rule in rules.items()})
    return model


def _is_theirs(node: onnx.NodeProto | Node) -> bool:
    return node.domain == MICROSOFT or node.op_type == _IN_STANDARD_DOMAIN


def _if_theirs(rule: Rule, op: Match) -> Replacement:
    return rule(op) if _is_theirs(op.node) else None


def _refuse_statistics(op: Match) -> None:
    if op.is_read(1, 2):
        raise BitsweepError(
            f"{op.label} gives statistics that are read. Export the model without them."
        )


def _plus(op: Match, value: Value, *terms: Value | None) -> Value:
    for term in filter(None, terms):
        value = op("Add", value, term)
    return value


def _number(op: Match, name: str, default: float) -> np.float32:
    return np.float32(op.attribute(name, default))


def _activated(op: Match, value: Value, parameters: Sequence[float]) -> Value:
    name = op.attribute("activation", "Identity")
    if name == "Clip":
        return op(name, value, *map(np.float32, parameters))
    if not onnx.defs.has(name) or (parameters and name not in _ACTIVATION_PARAMETERS):
        raise BitsweepError(f"{op.label} holds a fused {name}. {UNOPTIMIZED}")
    named: dict[str, Any] = dict(
        zip(_ACTIVATION_PARAMETERS.get(name, ()), parameters, strict=False)
    )
    return op(name, value, **named)


def _gelu(op: Match) -> Value:
    form = "tanh" if op.node.op_type == "FastGelu" else "none"
    return op("Gelu", _plus(op, *op.inputs[:2]), approximate=form)


def _quick_gelu(op: Match) -> Value:
    return op(
        "Mul", op.inputs[0], op("Sigmoid", op("Mul", op.inputs[0], _number(op, "alpha", 1.702)))
    )


def _convolution(op: Match) -> Value:
    sums = op("Conv", *op.node.inputs[:3], **op.attributes("activation", "activation_params"))
    return _activated(op, _plus(op, sums, op.inputs[3]), op.attribute("activation_params", []))


def _gemm(op: Match) -> Value:
    activation_keys = [name for name in op.node.attributes if name.startswith("activation")]
    parameters = [
        op.attribute(key)
        for key in ("activation_alpha", "activation_beta")
        if key in activation_keys
    ]
    return _activated(
        op, op("Gemm", *op.node.inputs, **op.attributes(*activation_keys)), parameters
    )


def _matmul(op: Match) -> Value:
    if op.attribute("transBatchA") or op.attribute("transBatchB"):
        raise BitsweepError(f"{op.label} transposes its batch. {UNOPTIMIZED}")
    factors = [
        op("Einsum", operand, equation="...ij->...ji") if op.attribute(f"trans{side}") else operand
        for operand, side in zip(op.node.inputs, "AB", strict=True)
    ]
    return op("Mul", op("MatMul", *factors), _number(op, "alpha", 1))


def _embed_layer_norm(op: Match) -> Replacement:
    """Its second output is each sample's number of tokens, or zero without a mask."""
    ids, segment_ids, words, positions, segments, gain, shift, mask, position_ids = op.inputs[:9]
    if position_ids:
        placed = op("Gather", positions, position_ids)
    else:
        placed = op("Slice", positions, [0], op("Shape", ids, start=1), [0])
    by_segment = op("Gather", segments, segment_ids) if segment_ids else None
    total = _plus(op, op("Gather", words, ids), placed, by_segment)
    normal = op("LayerNormalization", total, gain, shift, epsilon=op.attribute("epsilon", 1e-12))
    flags = op("Equal", mask, np.int32(1)) if mask else op("Mul", ids, np.int32(0))
    lengths = op("ReduceSum", op("Cast", flags, to=TensorProto.INT32), [1], keepdims=0)
    return [normal, lengths, op("Identity", total)]


def _skip_layer_norm(op: Match) -> Replacement:
    _refuse_statistics(op)
    source, skip, gain, shift, bias = op.inputs[:5]
    total, epsilon = _plus(op, source, bias, skip), op.attribute("epsilon", 1e-12)
    normal = op("LayerNormalization", *filter(None, (total, gain, shift)), epsilon=epsilon)
    return [normal, None, None, op("Identity", total)]


def _rms_norm(op: Match) -> Value:
    _refuse_statistics(op)
    (source, gain), axis = op.inputs[:2], op.attribute("axis", -1)
    scaled = _unit_rms(op, source if axis == -1 else op("Flatten", source, axis=axis), 1e-5)
    return op("Mul", scaled if axis == -1 else op("Reshape", scaled, op("Shape", source)), gain)


def _skip_rms_norm(op: Match) -> Replacement:
    _refuse_statistics(op)
    source, skip, gain, bias = op.inputs[:4]
    total = _plus(op, source, bias, skip)
    return [op("Mul", _unit_rms(op, total, 1e-12), gain), None, None, op("Identity", total)]


def _unit_rms(op: Match, rows: Value, epsilon: float) -> Value:
    power = op("ReduceMean", op("Mul", rows, rows), [-1])
    return op("Div", rows, op("Sqrt", op("Add", power, _number(op, "epsilon", epsilon))))


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    "QuickGelu": _quick_gelu,
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "EmbedLayerNormalization": _embed_layer_norm,
    "SkipLayerNormalization": _skip_layer_norm,
    _IN_STANDARD_DOMAIN: _rms_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
