"""Turns a layer norm or an RMS norm that is written as several operators into one.

Its gain and shift stay as they are, and become the kernel's epilogue.
"""

import numpy as np
import tvm
from tvm import relax
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.backends.patterns import axes_of
from bitsweep.compiler.ir.constants import is_constant, scalar
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name, rewriting_pass
from bitsweep.compiler.ir.ranges import form_of


def recognize_norms() -> tvm.transform.Pass:
    return rewriting_pass("RecognizeNorms", _recognize)


def _recognize(graph: Graph, _var: Var, call: Call) -> Expr | None:
    if op_name(call) not in ("divide", "multiply") or not (shape := form_of(call)):
        return None
    orders = [tuple(call.args)]
    if op_name(call) == "multiply":
        orders.append(orders[0][::-1])
    for centred, factor in orders if dtype_of(call) == "float32" else ():
        root = factor if op_name(call) == "divide" else _inverted(graph, factor)
        if root is None or is_constant(graph, centred) or form_of(centred) != shape:
            continue
        if (found := _mean_square(graph, root, centred)) and shape[found[0]] > 0:
            axis, epsilon = found
            ones = relax.const(np.ones(shape[axis], np.float32))
            if (source := _uncentred(graph, centred, axis)) is None:
                return relax.op.nn.rms_norm(centred, ones, [axis], epsilon)
            zeros = relax.const(np.zeros(shape[axis], np.float32))
            return relax.op.nn.layer_norm(source, ones, zeros, [axis], epsilon)
    return None


def _arguments(graph: Graph, expr: Expr, operator: str) -> list[Expr]:
    """Empty unless it is a call of this operator."""
    value = graph.value(expr)
    return list(value.args) if op_name(value) == operator else []


def _inverted(graph: Graph, expr: Expr) -> Expr | None:
    parts = _arguments(graph, expr, "divide")
    return parts[1] if parts and scalar(graph, parts[0]) == 1 else None


def _mean(graph: Graph, expr: Expr) -> tuple[Expr, int] | None:
    """What it averages over one axis that a kernel can normalize, and that axis."""
    if op_name(mean := graph.value(expr)) != "mean" or not mean.attrs.keepdims:
        return None
    rank = mean.ty.ndim
    axes = axes_of(mean.attrs.axis, rank)
    is_over_channels = axes == [rank - 1] or (rank == 4 and axes == [1])
    return (mean.args[0], axes[0]) if is_over_channels else None


def _mean_square(graph: Graph, root: Expr, source: Expr) -> tuple[int, float] | None:
    """The axis and the epsilon, if `root` is sqrt(mean(source ** 2) + epsilon)."""
    for total in _arguments(graph, root, "sqrt"):
        terms = _arguments(graph, total, "add")
        for average, number in zip(terms, terms[::-1], strict=True):
            mean, epsilon = _mean(graph, average), scalar(graph, number)
            if mean and epsilon is not None and _is_square(graph, mean[0], source):
                return (mean[1], epsilon) if 0 <= epsilon < np.inf else None
    return None


def _is_square(graph: Graph, expr: Expr, source: Expr) -> bool:
    if power := _arguments(graph, expr, "power"):
        return scalar(graph, power[1]) == 2 and _is_same(graph, power[0], source)
    factors = _arguments(graph, expr, "multiply")
    return bool(factors) and all(_is_same(graph, factor, source) for factor in factors)


def _is_same(graph: Graph, first: Expr, second: Expr) -> bool:
    """Models often subtract the mean once for each use."""
    if graph.value(first).same_as(graph.value(second)):
        return True
    ours, theirs = (_arguments(graph, difference, "subtract") for difference in (first, second))
    return bool(ours and theirs) and all(a.same_as(b) for a, b in zip(ours, theirs, strict=True))


def _uncentred(graph: Graph, centred: Expr, axis: int) -> Expr | None:
    parts = _arguments(graph, centred, "subtract")
    mean = _mean(graph, parts[1]) if parts else None
    return parts[0] if mean and mean[1] == axis and mean[0].same_as(parts[0]) else None
