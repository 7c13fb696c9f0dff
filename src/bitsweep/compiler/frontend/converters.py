"""Operators that TVM's importer would spell in a way that hides them from our patterns."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax
from tvm.ir import Expr, GenericConst

from bitsweep.compiler.ir.graph import shape_of

_Shape = tuple[int, ...]
_Converter = Callable[[_Shape, list[Expr], dict[str, Any]], Expr | None]


def converted(operator: str, inputs: list[Expr], attrs: dict[str, Any]) -> Expr | None:
    """None leaves it to TVM, as for constants and open sizes."""
    if operator not in _CONVERTERS or isinstance(inputs[0], GenericConst):
        return None
    shape = shape_of(inputs[0])
    return _CONVERTERS[operator](shape, inputs, attrs) if shape and min(shape) > 0 else None


def _gather(shape: _Shape, inputs: list[Expr], attrs: dict[str, Any]) -> Expr | None:
    """TVM would look for negative indices at every call."""
    if not isinstance(inputs[1], GenericConst):
        return None
    indices, size = inputs[1].value.numpy(), shape[axis := attrs.get("axis", 0)]
    if not indices.size or indices.min() < -size or indices.max() >= size:
        return None
    return relax.op.take(inputs[0], relax.const(np.asarray(indices % size), "int64"), axis)


def _split(shape: _Shape, inputs: list[Expr], attrs: dict[str, Any]) -> Expr | None:
    """As slices, which a kernel can read in place."""
    axis, count = attrs.get("axis", 0) % len(shape), attrs["tvm_custom"]["num_outputs"]
    if count == 1 or "split" in attrs or not isinstance(inputs[1], GenericConst | None):
        return None
    sizes = [-(-shape[axis] // count)] * count if inputs[1] is None else inputs[1].value.numpy()
    ends = np.minimum(np.cumsum(sizes), shape[axis]).tolist()
    bounds = list(zip([0, *ends[:-1]], ends, strict=True))
    if any(first == end for first, end in bounds) or len(shape) < 3:
        return None
    return relax.Tuple([relax.op.strided_slice(inputs[0], [axis], [a], [b]) for a, b in bounds])


def _group_norm(shape: _Shape, inputs: list[Expr], attrs: dict[str, Any]) -> Expr | None:
    if len(shape) < 3 or shape_of(inputs[1]) != shape[1:2]:
        return None
    groups, axes = attrs.get("num_groups", shape[1]), list(range(2, len(shape)))
    source, gain, shift = (inputs[index] for index in range(3))
    return relax.op.nn.group_norm(source, gain, shift, groups, 1, axes, attrs.get("epsilon", 1e-5))


_CONVERTERS: dict[str, _Converter] = {
    "Gather": _gather,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "Split": _split,
}
