"""Operators that only choose and reorder elements, followed with NumPy."""

from collections.abc import Callable

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr

from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import MOVES, evaluate, is_constant
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of
from bitsweep.compiler.ir.kernel import ELEMENTWISE

_ShapeOf = Callable[[Expr], tuple[int, ...] | None]
"""By default only fixed shapes are followed."""


def is_move(graph: Graph, call: Expr, shape_of: _ShapeOf = shape_of) -> bool:
    """Whether `moved` can follow it."""
    name = op_name(call)
    if name not in (*MOVES, "strided_slice", "take") or not shape_of(call):
        return False
    if not shape_of(call.args[0]):
        return False
    if name == "take":
        return call.attrs.axis is not None and is_constant(graph, call.args[1])
    return name in MOVES or slices_of(graph, call, shape_of) is not None


def slices_of(graph: Graph, call: Call, shape_of: _ShapeOf = shape_of) -> tuple[slice, ...] | None:
    """Of a strided slice, one for each axis."""
    fields = [list(graph.value(argument).fields) for argument in call.args[1:]]
    if not all(isinstance(value, tirx.IntImm) for field in fields for value in field):
        return None
    slices, shape = [slice(None)] * call.ty.ndim, shape_of(call.args[0]) or ()
    for axis, *bounds in zip(*fields, strict=True):
        slices[int(axis)] = slice(*map(int, bounds))
    sizes = tuple(len(range(size)[part]) for size, part in zip(shape, slices, strict=True))
    return tuple(slices) if sizes == shape_of(call) else None


def moved(
    graph: Graph, call: Call, values: np.ndarray, shape_of: _ShapeOf = shape_of
) -> np.ndarray:
    """A view of the values, where strides can describe the move."""
    name = op_name(call)
    if name == "permute_dims":
        return values.transpose(call.attrs.axes and [int(axis) for axis in call.attrs.axes])
    if name == "strided_slice":
        return values[slices_of(graph, call, shape_of)]
    if name == "take":
        indices, before = evaluate(graph, call.args[1]), int(call.attrs.axis) % values.ndim
        return values[(*[slice(None)] * before, indices if indices.ndim else int(indices))]
    return values.reshape(shape_of(call) or ())


def is_image(graph: Graph, tensor: Expr) -> bool:
    """Whether a kernel made it, or what it follows elementwise, in blocks of its second axis.

    Attention's tensors have four axes too, and would be slower in that layout.
    """
    shape = shape_of(tensor) or ()
    while len(shape) == 4 and op_name(value := graph.value(tensor)):
        if kernel := KernelCall.match(value):
            is_activation = kernel.kernel.op == ELEMENTWISE and kernel.steps
            if not is_activation:
                return kernel.channel_axis == 1
        elif op_name(value) == "permute_dims":
            return False
        alike = (term for term in value.args if shape_of(term) == shape)
        if (tensor := next((term for term in alike if not is_constant(graph, term)), None)) is None:
            return False
    return False
