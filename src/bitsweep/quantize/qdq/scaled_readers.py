"""How an operator reads activations that were divided by a gain for each channel.

Where it can, it works on them as they are and its result takes the gain. Kernels then still read
the integers, and the multiplication joins their epilogue.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from bitsweep.graph.rewriting import Match, array_of

_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_Gains = Sequence[np.ndarray | None]


def multiplied(op: Match, value: Value, gain: np.ndarray | None, name: str = "") -> Value:
    if gain is None:
        return value
    name = name or f"{value.name}_restored"
    return op("Mul", value, op.constant(gain, f"{name}_by"), name=name)


def on_scaled(op: Match, inputs: Sequence[Any], gains: _Gains) -> list[Value]:
    """The node's true results, from inputs that each lack its gain, if it has one."""
    scaled = [(index, gain) for index, gain in enumerate(gains) if gain is not None]
    if not scaled or op.node.op_type == "Shape":
        return op.again(*inputs)
    (first, gain), operator = scaled[0], op.node.op_type
    if operator == "Concat":
        if (joined := _joined(op, gains)) is not None:
            return [multiplied(op, op.again(*inputs)[0], joined, f"{op.name}_restored")]
    elif operator in ("Add", "Mul"):
        other = gains[1 - first]
        if operator == "Add":
            other = (np.float32(1) if other is None else other) / gain
        operands = list(inputs)
        operands[1 - first] = multiplied(op, inputs[1 - first], other, f"{op.name}_operand")
        return [multiplied(op, op.again(*operands)[0], gain, f"{op.name}_restored")]
    elif len(op.node.outputs) == 1 and (pooled := _pooled(op, gain)) is not None:
        return [multiplied(op, op.again(*inputs)[0], pooled, f"{op.name}_restored")]
    return op.again(*(multiplied(op, *pair) for pair in zip(inputs, gains, strict=True)))


def _pooled(op: Match, gain: np.ndarray) -> np.ndarray | None:
    """The gain of the result, if the operator pools each channel alone."""
    if op.node.op_type in _POOLS:
        return gain if gain.ndim > 1 else None
    if op.node.op_type != "ReduceMean":
        return None
    axes, rank = array_of(op.inputs[1]), len(op.type_of(op.inputs[0])[1])
    if axes is None or rank != gain.ndim + 1 or sorted(axes % rank) != [*range(2, rank)]:
        return None
    return gain if op.attribute("keepdims", 1) else gain.ravel()


def _joined(op: Match, gains: _Gains) -> np.ndarray | None:
    """The gain of a concatenation, if it runs along the channels."""
    parts = []
    for value, gain in zip(op.node.inputs, gains, strict=True):
        shape = op.type_of(value)[1] if value else []
        if not shape or not (channels := shape[axis := op.attribute("axis") % len(shape)]):
            return None
        own = (channels, *[1] * (len(shape) - 1 - axis))
        if gain is not None and gain.shape != own:
            return None
        parts.append(np.ones(own, np.float32) if gain is None else gain)
    return np.concatenate(parts)
