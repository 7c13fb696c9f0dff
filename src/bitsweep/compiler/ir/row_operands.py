"""Tensors that the model computes, with one number for each row of another, or one for all."""

from tvm import relax
from tvm.ir import Expr

from bitsweep.compiler.ir.constants import is_constant
from bitsweep.compiler.ir.graph import Graph, dtype_of
from bitsweep.compiler.ir.ranges import form_of


def is_row_operand(graph: Graph, value: Expr, rows: Expr) -> bool:
    shape = form_of(value)
    if shape is None or dtype_of(value) != "float32" or is_constant(graph, value):
        return False
    return shape[-1:] in ((), (1,)) and len(shape) <= rows.ty.ndim


def for_each_row(graph: Graph, value: Expr, rows: Expr) -> Expr:
    """A row operand, with all the axes of the `rows`."""
    if form_of(value) == (*(form_of(rows) or ())[:-1], 1):
        return value
    return graph.emit(relax.op.broadcast_to(value, [*list(rows.ty.shape.values)[:-1], 1]))
