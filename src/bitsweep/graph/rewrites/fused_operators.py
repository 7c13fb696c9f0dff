"""The float operators that ONNX Runtime's optimizers write, as standard ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx_ir import Value

from bitsweep.graph.onnx_file import MICROSOFT
from bitsweep.graph.rewriting import Match, Replacement, Rule, rewrite
from bitsweep.support.errors import BitsweepError

_ACTIVATION_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}
_UNOPTIMIZED = "Give the model as it was before ONNX Runtime optimized it."


def is_fused(node: onnx.NodeProto) -> bool:
    return node.domain == MICROSOFT and node.op_type in _RULES


def mark_fused_operators(graph: onnx.GraphProto) -> None:
    """One of them comes in the standard's domain, where the opset converter would refuse it."""
    for node in graph.node:
        if node.op_type == "SimplifiedLayerNormalization":
            node.domain = MICROSOFT


def rewrite_fused_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """Its opset must be at least 20."""
    has_any = any(map(is_fused, model.graph.node))
    return rewrite(model, dict.fromkeys(_RULES, _standard)) if has_any else model


def _standard(op: Match) -> Replacement:
    if op.node.domain != MICROSOFT:
        return None
    if any(each.uses() or each.is_graph_output() for each in op.node.outputs[1:3]):
        raise BitsweepError(
            f"{op.label} gives statistics that are read. Export the model without them."
        )
    return _RULES[op.node.op_type](op)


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
        raise BitsweepError(f"{op.label} holds a fused {name}. {_UNOPTIMIZED}")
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
    own = [name for name in op.node.attributes if name.startswith("activation")]
    parameters = [
        op.attribute(key) for key in ("activation_alpha", "activation_beta") if key in own
    ]
    return _activated(op, op("Gemm", *op.node.inputs, **op.attributes(*own)), parameters)


def _matmul(op: Match) -> Value:
    if op.attribute("transBatchA") or op.attribute("transBatchB"):
        raise BitsweepError(f"{op.label} transposes its batch. {_UNOPTIMIZED}")
    factors = [
        op("Einsum", each, equation="...ij->...ji") if op.attribute(f"trans{side}") else each
        for each, side in zip(op.node.inputs, "AB", strict=True)
    ]
    return op("Mul", op("MatMul", *factors), _number(op, "alpha", 1))


def _skip_layer_norm(op: Match) -> Replacement:
    source, skip, gain, shift, bias = op.inputs[:5]
    total, epsilon = _plus(op, source, bias, skip), op.attribute("epsilon", 1e-12)
    normal = op("LayerNormalization", *filter(None, (total, gain, shift)), epsilon=epsilon)
    return [normal, None, None, op("Identity", total)]


def _rms_norm(op: Match) -> Value:
    (source, gain), axis = op.inputs[:2], op.attribute("axis", -1)
    scaled = _unit_rms(op, source if axis == -1 else op("Flatten", source, axis=axis), 1e-5)
    return op("Mul", scaled if axis == -1 else op("Reshape", scaled, op("Shape", source)), gain)


def _skip_rms_norm(op: Match) -> Replacement:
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
    "SkipLayerNormalization": _skip_layer_norm,
    "SimplifiedLayerNormalization": _rms_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
