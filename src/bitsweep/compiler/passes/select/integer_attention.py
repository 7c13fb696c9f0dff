"""Recognises the roundings that let attention multiply bytes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tvm import relax
from tvm.ir import Expr

from bitsweep.compiler.backends.patterns import axes_of
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.constants import RESHAPES, conversion, evaluate, is_constant, scalar
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name
from bitsweep.compiler.ir.ranges import form_of
from bitsweep.formats import BYTE_MIDDLE, PROBABILITY_STEPS

_SAME_SCALE = 1e-6
"""Products of two float32 scales differ by less, if they are meant to be equal."""


def unrounded_probabilities(graph: Graph, shares: Expr) -> Expr | None:
    """p, if the shares are round(p / step) * step, for step = max(p) / PROBABILITY_STEPS."""
    product = graph.value(shares)
    if op_name(product) != "multiply" or op_name(whole := graph.value(product.args[0])) != "round":
        return None
    steps, step = graph.value(whole.args[0]), graph.value(product.args[1])
    if not (op_name(steps) == op_name(step) == "divide" and steps.args[1].same_as(product.args[1])):
        return None
    exact, largest = steps.args[0], graph.value(step.args[0])
    if op_name(largest) != "max" or not largest.args[0].same_as(exact):
        return None
    is_by_rows = axes_of(largest.attrs.axis, exact.ty.ndim) == [exact.ty.ndim - 1]
    has_steps = scalar(graph, step.args[1]) == PROBABILITY_STEPS
    return exact if is_by_rows and largest.attrs.keepdims and has_steps else None


class _Bytes(NamedTuple):
    """A float tensor as `stored`, with a scale for each column."""

    stored: Expr
    scales: np.ndarray


def on_bytes(graph: Graph, call: Expr) -> Expr:
    """Attention that reads its dequantized sources as they are stored, or else the same call."""
    found = Attention.match(call)
    assert found
    op, tensors = found
    sources = [source for x in tensors[:3] if (source := _as_bytes(graph, x))]
    if len(sources) < 3 or op.rotates:
        return call
    sizes = op.size, op.size, op.value_size
    query, key, value = (
        source.scales[first : first + op.heads * size]
        for source, first, size in zip(sources, op.columns, sizes, strict=True)
    )
    # The scale can only leave a sum whose terms all have the same.
    score_scales = query * key
    if not np.allclose(score_scales, score_scales.mean(), rtol=_SAME_SCALE, atol=0):
        return call
    stored = (
        graph.emit(relax.op.reshape(source.stored, tensor.ty.shape))
        if form_of(source.stored) != form_of(tensor)
        else source.stored
        for source, tensor in zip(sources, tensors, strict=False)
    )
    scales = relax.const(np.append(value, score_scales.mean()).astype(np.float32))
    return replace(op, reads_bytes=True).call(*stored, *tensors[3:], scales)


def _as_bytes(graph: Graph, tensor: Expr) -> _Bytes | None:
    value, columns = graph.value(tensor), (form_of(tensor) or (0,))[-1]
    if read := conversion(graph, tensor, "dequantize"):
        is_centred = dtype_of(read.source) == "uint8" and read.zero == BYTE_MIDDLE
        return _Bytes(read.source, np.full(columns, read.scale)) if is_centred else None
    if op_name(value) not in (*RESHAPES, "multiply"):
        return None
    keeps_columns = (form_of(value.args[0]) or (0,))[-1] == columns > 0
    if not (inner := keeps_columns and _as_bytes(graph, value.args[0])):
        return None
    if op_name(value) in RESHAPES:
        return inner
    if not is_constant(graph, value.args[1]):
        return None
    factors = evaluate(graph, value.args[1])
    is_by_columns = factors.size == np.atleast_1d(factors).shape[-1]
    return _Bytes(inner.stored, inner.scales * factors.ravel()) if is_by_columns else None
