"""Imports the operators whose results have a size that only a run shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.ir import Expr, GenericConst

from bitsweep.compiler.graph import dtype_of, shape_of
from bitsweep.compiler.kernels import selection

_Inputs = Sequence[Any]
"""TVM's list, which gives None for an input that is left out."""


def with_named_sizes(builder: relax.BlockBuilder, value: Expr) -> Expr:
    """TVM's operators take symbolic sizes, but few of them take unknown ones."""
    kind = value.ty
    if not isinstance(kind, relax.TensorType) or kind.shape is not None or kind.ndim < 0:
        return value
    sizes = [tirx.Var("size", "int64") for _ in range(kind.ndim)]
    return builder.match_cast(value, relax.TensorType(sizes, kind.dtype))


def _sized_by(builder: relax.BlockBuilder, data: Expr, vector: Expr) -> tuple[Expr, list[Expr]]:
    """`data`, and the numbers of an int64 vector as symbolic sizes for operators on it."""
    sizes = [tirx.Var("size", "int64") for _ in range(int(vector.ty.shape[0]))]
    read = relax.call_pure_packed(
        "vm.builtin.tensor_to_shape", vector, ty_args=[relax.ShapeType(ndim=len(sizes))]
    )
    shape = builder.match_cast(builder.emit(read), relax.ShapeType(sizes))
    # FuseOps orders by values alone, and would use the sizes before they are read.
    pair = relax.Tuple([data, shape])
    same = relax.call_pure_packed("vm.builtin.tuple_getitem", pair, 0, ty_args=[data.ty])
    return builder.emit(same), sizes


def _shape(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    """As a tensor. TVM's is a shape, which few operators take."""
    start, end = attrs.get("start", 0), attrs.get("end", inputs[0].ty.ndim)
    if (fixed := shape_of(inputs[0])) is not None:
        return relax.const(np.array(fixed[start:end], np.int64))
    return builder.emit_te(selection.sizes_of, inputs[0], start, end)


def _filled_rows(builder: relax.BlockBuilder, table_and_count: Expr) -> Expr:
    table, count = (builder.emit(table_and_count[index]) for index in (0, 1))
    table, end = _sized_by(builder, table, count)
    return builder.emit(relax.op.strided_slice(table, [0], [0], end, assume_inbound=True))


def _top_k(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    data, k = inputs
    axis, largest = attrs.get("axis", -1), bool(attrs.get("largest", 1))
    if isinstance(k, GenericConst):
        count = k.value.numpy().item()
    else:
        data, (count,) = _sized_by(builder, data, k)
    if isinstance(count, int) and count and shape_of(data):
        # A GPU gets TVM's kernel for this, and a CPU ours.
        return relax.op.topk(data, count, axis, "both", largest, "int64")
    return builder.emit_te(selection.top_k, data, count, axis, largest)


def _coordinates(builder: relax.BlockBuilder, data: Expr) -> Expr:
    if dtype_of(data) != "bool":
        data = relax.op.not_equal(data, relax.const(0, dtype_of(data)))
    data = builder.normalize(data)
    mask = builder.emit(data if data.ty.ndim else relax.op.reshape(data, [1]))
    return _filled_rows(builder, builder.emit_te(selection.nonzero, mask))


def _nonzero(builder: relax.BlockBuilder, inputs: _Inputs, _attrs: dict[str, Any]) -> Expr:
    return relax.op.permute_dims(_coordinates(builder, inputs[0]))


def _compress(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    data, places = inputs[0], relax.op.squeeze(_coordinates(builder, inputs[1]), 1)
    source = data if "axis" in attrs else relax.op.flatten(data)
    return relax.op.take(source, places, attrs.get("axis", 0))


def _suppress(builder: relax.BlockBuilder, inputs: _Inputs, attrs: dict[str, Any]) -> Expr:
    boxes, scores, *given = (inputs[index] for index in range(5))
    limits = [
        relax.const(np.zeros(1, dtype))
        if each is None
        else builder.emit(relax.op.reshape(each, [1]))
        for each, dtype in zip(given, ("int64", "float32", "float32"), strict=True)
    ]
    room = scores.ty.shape[2]
    if isinstance(given[0], GenericConst) and isinstance(room, tirx.IntImm):
        room = max(1, min(int(room), given[0].value.numpy().item()))
    is_centred, has_lowest = bool(attrs.get("center_point_box", 0)), given[2] is not None
    kept = builder.emit_te(
        selection.non_max_suppression, boxes, scores, *limits, is_centred, has_lowest, room
    )
    return _filled_rows(builder, kept)


CONVERTERS: dict[str, Callable[[relax.BlockBuilder, _Inputs, dict[str, Any]], Expr]] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppress,
    "NonZero": _nonzero,
    "Shape": _shape,
    "TopK": _top_k,
}
