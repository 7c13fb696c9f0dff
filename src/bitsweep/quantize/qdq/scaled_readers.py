"""How an operator reads activations that were divided by a scale for each channel.

Where it can, it works on them as they are and its result takes the scale. Kernels then still read
the integers, and the multiplication joins their epilogue.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from bitsweep.graph.rewriting import Match, array_of

_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_Scales = Sequence[np.ndarray | None]


def multiplied(op: Match, value: Value, scale: np.ndarray | None, name: str = "") -> Value:
    if scale is None:
        return value
    name = name or f"{value.name}_restored"
    return op("Mul", value, op.constant(scale, f"{name}_by"), name=name)


def on_scaled(op: Match, inputs: Sequence[Any], scales: _Scales) -> list[Value]:
    """The node's true results, from inputs that each lack its scale, if it has one."""
    scaled = [(index, scale) for index, scale in enumerate(scales) if scale is not None]
    if not scaled or op.node.op_type == "Shape":
        return op.again(*inputs)
    (first, scale), operator = scaled[0], op.node.op_type
    if operator == "Concat":
        if (joined := _joined(op, scales)) is not None:
            return [multiplied(op, op.again(*inputs)[0], joined, f"{op.name}_restored")]
    elif operator in ("Add", "Mul"):
        other = scales[1 - first]
        if operator == "Add":
            other = (np.float32(1) if other is None else other) / scale
        operands = list(inputs)
        operands[1 - first] = multiplied(op, inputs[1 - first], other, f"{op.name}_operand")
        return [multiplied(op, op.again(*operands)[0], scale, f"{op.name}_restored")]
    elif len(op.node.outputs) == 1 and (pooled := _pooled(op, scale)) is not None:
        return [multiplied(op, op.again(*inputs)[0], pooled, f"{op.name}_restored")]
    return op.again(*(multiplied(op, *pair) for pair in zip(inputs, scales, strict=True)))


def _pooled(op: Match, scale: np.ndarray) -> np.ndarray | None:
    """The scale of the result, if the operator pools each channel alone."""
    if op.node.op_type in _POOLS:
        return scale if scale.ndim > 1 else None
    if op.node.op_type != "ReduceMean":
        return None
    axes, rank = array_of(op.inputs[1]), len(op.type_of(op.inputs[0])[1])
    if axes is None or rank != scale.ndim + 1 or sorted(axes % rank) != [*range(2, rank)]:
        return None
    return scale if op.attribute("keepdims", 1) else scale.ravel()


def _joined(op: Match, scales: _Scales) -> np.ndarray | None:
    """The scale of a concatenation, if it runs along the channels."""
    parts = []
    for value, scale in zip(op.node.inputs, scales, strict=True):
        shape = op.type_of(value)[1] if value else []
        if not shape or not (channels := shape[axis := op.attribute("axis") % len(shape)]):
            return None
        expected = (channels, *[1] * (len(shape) - 1 - axis))
        if scale is not None and scale.shape != expected:
            return None
        parts.append(np.ones(expected, np.float32) if scale is None else scale)
    return np.concatenate(parts)
