"""The attention operators that ONNX Runtime's optimizer writes for encoders, as standard ones."""

from itertools import pairwise

import numpy as np
from onnx import TensorProto
from onnx_ir import Value

from bitsweep.graph.rewrites.attention import (
    attention_weights,
    causal_bias,
    count_up,
    join_heads,
    mask_bias,
    size_of,
    split_heads,
)
from bitsweep.graph.rewriting import Match, Rule
from bitsweep.support.errors import BitsweepError

UNOPTIMIZED = "Give the model as it was before ONNX Runtime optimized it."
_MASK_FILTER_VALUE = -10000.0
_END = np.iinfo(np.int64).max


def _refusal(op: Match, form: str) -> BitsweepError:
    return BitsweepError(f"{op.label} {form}, which bitsweep does not take. {UNOPTIMIZED}")


def _projecting_attention(op: Match) -> Value:
    source, weights, bias, mask, past, score_bias = op.inputs[:6]
    if op.attribute("do_rotary"):
        raise _refusal(op, "holds a rotary embedding")
    projected = op("MatMul", source, weights)
    if bias:
        projected = op("Add", projected, bias)
    names = [f"{op.name}_{part}" for part in ("query", "key", "value")]
    if sizes := op.attribute("qkv_hidden_sizes"):
        parts = op.several("Split", projected, list(sizes), names=names, axis=2)
    else:
        parts = op.several("Split", projected, names=names, axis=2, num_outputs=3)
    return _attend(op, parts, mask, score_bias, past)


def _multi_head_attention(op: Match) -> Value:
    *parts, bias, mask, score_bias, past = op.inputs[:7]
    # After another of these operators a rank is not known, and only inputs have their heads apart.
    if not all(parts) or any(len(op.type_of(part)[1]) > 3 for part in parts):
        raise _refusal(op, "reads packed inputs, or keys that are split into heads")
    if bias:
        width = op("Shape", parts[0], start=2)
        bounds = op.constant([0]), width, op("Add", width, width), op.constant([_END])
        parts = [
            op("Add", part, op("Slice", bias, start, end))
            for part, (start, end) in zip(parts, pairwise(bounds), strict=True)
        ]
    return _attend(op, parts, mask, score_bias, past)


def _attend(
    op: Match, parts: list[Value], mask: Value | None, score_bias: Value | None, past: Value | None
) -> Value:
    """`parts` are the query, the key and the value, as [batch][token][column]."""
    if past or op.is_read(1, 2, 3):
        raise _refusal(op, "takes or gives a cache of keys and values, or gives its scores")
    query, key, value = (split_heads(op, part, op.attribute("num_heads")) for part in parts)
    biases = [score_bias] if score_bias else []
    if mask:
        hidden = op.attribute("mask_filter_value", _MASK_FILTER_VALUE)
        biases.append(mask_bias(op, _visible_keys(op, mask, key), hidden))
    if op.attribute("unidirectional"):
        biases.append(causal_bias(op, query, key))
    return join_heads(op, op("MatMul", attention_weights(op, query, key, biases), value))


def _visible_keys(op: Match, mask: Value, key: Value) -> Value:
    """As [batch][1][1 or query][key], from a flag for each key or each sample's length."""
    shape, batch = op.type_of(mask)[1], op.type_of(op.inputs[0])[1][:1]
    if len(shape) in (2, 3):
        return op("Unsqueeze", op("Greater", mask, np.int32(0)), [1, 2] if len(shape) == 2 else [1])
    if len(shape) != 1 or (batch and None not in (*batch, *shape) and batch != shape):
        raise _refusal(op, "has a mask of neither flags nor one length for each sample")
    lengths = op("Unsqueeze", op("Cast", mask, to=TensorProto.INT64), [1, 2, 3])
    return op("Less", count_up(op, size_of(op, key, 2)), lengths)


RULES: dict[str, Rule] = {
    "Attention": _projecting_attention,
    "MultiHeadAttention": _multi_head_attention,
}
