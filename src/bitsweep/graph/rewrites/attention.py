"""Attention and rotary embeddings as plain operators, spelled as the compiler's kernel wants."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto
from onnx_ir import Value

from bitsweep.graph.rewriting import Match, Replacement, Rule, rewrite

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def rewrite_attention(model: onnx.ModelProto) -> onnx.ModelProto:
    """The standard's own definitions serve the rare forms that this leaves."""
    rules: dict[str, Rule] = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
    return rewrite(model, rules)


def split_heads(op: Match, rows: Value, heads: int) -> Value:
    """From [batch][token][column] to [batch][head][token][size]."""
    return op("Transpose", op("Reshape", rows, [0, 0, heads, -1]), perm=_SWAP_HEADS_AND_TOKENS)


def join_heads(op: Match, by_head: Value) -> Value:
    return op("Reshape", op("Transpose", by_head, perm=_SWAP_HEADS_AND_TOKENS), [0, 0, -1])


def size_of(op: Match, tensor: Value, axis: int) -> Value:
    return op("Gather", op("Shape", tensor), np.int64(axis))


def count_up(op: Match, count: Value) -> Value:
    return op("Range", np.int64(0), count, np.int64(1))


def mask_bias(op: Match, is_visible: Value, hidden: float = -np.inf) -> Value:
    return op("Where", is_visible, np.float32(0), np.float32(hidden))


def causal_bias(op: Match, query: Value, key: Value, past: Value | None = None) -> Value:
    """`key` starts with the tokens of `past`."""
    positions = count_up(op, size_of(op, query, 2))
    if past:
        positions = op("Add", positions, size_of(op, past, 2))
    keys = count_up(op, size_of(op, key, 2))
    return mask_bias(op, op("LessOrEqual", keys, op("Unsqueeze", positions, [1])))


def attention_weights(op: Match, query: Value, key: Value, biases: Sequence[Value]) -> Value:
    """The softmax of the scores, with the node's own `scale` and `softcap`."""
    scores = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
    if scale := op.attribute("scale"):
        scores = op("Mul", scores, np.float32(scale))
    else:
        head_size = op("Cast", size_of(op, query, 3), to=TensorProto.FLOAT)
        scores = op("Div", scores, op("Sqrt", head_size))
    if cap := np.float32(op.attribute("softcap", 0)):
        scores = op("Mul", op("Tanh", op("Div", scores, cap)), cap)
    for bias in biases:
        scores = op("Add", scores, bias)
    return op("Softmax", scores, axis=-1)


def _is_usual(op: Match) -> bool:
    """Not with windows, an outside cache, scores as an output, or a mask that needs padding."""
    query, key, _, mask, past, _, lengths = op.inputs[:7]
    windows = (op.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    if op.node.domain or lengths or op.is_read(3) or max(windows) >= 0:
        return False
    (kind, shape), key_shape = op.type_of(query), op.type_of(key)[1]
    if kind != TensorProto.FLOAT or not shape or len(key_shape) != len(shape):
        return False
    if len(shape) == 4 and not (shape[1] and key_shape[1]):
        return False
    if not mask:
        return True
    tokens = [key_shape[-2], *(op.type_of(past)[1][-2:-1] if past else [])]
    total = None if None in tokens else sum(filter(None, tokens))
    mask_type, mask_shape = op.type_of(mask)
    return mask_type in (TensorProto.FLOAT, TensorProto.BOOL) and mask_shape[-1:] == [total]


def _attention(op: Match) -> Replacement:
    if not _is_usual(op):
        return None
    query, key, value, mask, past_key, past_value = op.inputs[:6]
    has_heads = len(op.type_of(query)[1]) == 4
    if has_heads:
        heads, key_heads = (op.type_of(tensor)[1][1] or 0 for tensor in (query, key))
    else:
        heads, key_heads = op.attribute("q_num_heads"), op.attribute("kv_num_heads")
        query = split_heads(op, query, heads)
        key, value = (split_heads(op, tensor, key_heads) for tensor in (key, value))
    if past_key:
        key, value = op("Concat", past_key, key, axis=2), op("Concat", past_value, value, axis=2)
    present = [op("Identity", tensor) for tensor in (key, value)]
    if key_heads != heads:
        shared = np.arange(heads) // (heads // key_heads)
        key, value = (op("Gather", tensor, shared, axis=1) for tensor in (key, value))
    biases = [causal_bias(op, query, key, past_key)] if op.attribute("is_causal") else []
    if mask:
        biases.append(mask_bias(op, mask) if op.type_of(mask)[0] == TensorProto.BOOL else mask)
    weights = attention_weights(op, query, key, biases)
    if mask:
        # A query that may see no key gives zeros.
        weights = op("Where", op("IsNaN", weights), np.float32(0), weights)
    result = op("MatMul", weights, value)
    return [result if has_heads else join_heads(op, result), *present]


def _rotary_embedding(op: Match) -> Value | None:
    source, cos, sin, positions = op.inputs[:4]
    shape = op.type_of(source)[1]
    if op.node.domain or not shape or not shape[-1]:
        return None
    has_heads, size = len(shape) == 4, shape[-1]
    if not has_heads:
        source = split_heads(op, source, op.attribute("num_heads"))
        size //= op.attribute("num_heads")
    if positions:
        cos, sin = op("Gather", cos, positions), op("Gather", sin, positions)
    rotated = op.attribute("rotary_embedding_dim") or size
    if rotated == size:
        result = _rotate(op, source, cos, sin, size)
    else:
        front = _rotate(op, _columns(op, source, 0, rotated), cos, sin, rotated)
        result = op("Concat", front, _columns(op, source, rotated, size), axis=3)
    return result if has_heads else join_heads(op, result)


def _rotate(op: Match, source: Value, cos: Value, sin: Value, size: int) -> Value:
    """`cos` and `sin` are [batch][token][pair of columns]."""
    half, columns = size // 2, np.arange(size)
    if op.attribute("interleaved"):
        # Column 2i takes -x[2i + 1], and column 2i + 1 takes x[2i].
        signed = op("Concat", source, op("Neg", source), axis=3)
        turned = op(
            "Gather", signed, np.where(columns % 2, columns - 1, size + columns + 1), axis=3
        )
        pairs = columns // 2
    else:
        second = op("Neg", _columns(op, source, half, size))
        turned = op("Concat", second, _columns(op, source, 0, half), axis=3)
        pairs = columns % half
    cos, sin = (op("Unsqueeze", op("Gather", table, pairs, axis=2), [1]) for table in (cos, sin))
    return op("Add", op("Mul", source, cos), op("Mul", turned, sin))


def _columns(op: Match, source: Value, start: int, end: int) -> Value:
    return op("Slice", source, [start], [end], [3])
