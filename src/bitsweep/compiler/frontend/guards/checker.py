"""Puts checks on the operands of one ONNX node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.ir import Expr, GenericConst, Var
from tvm.relax import op
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input
from tvm_ffi import structural_walk

from bitsweep.compiler.backends.guards import cpu_guard
from bitsweep.compiler.frontend.node import Node
from bitsweep.compiler.frontend.selection import shape_tensor
from bitsweep.compiler.ir.graph import dtype_of, op_name, shape_of
from bitsweep.compiler.ir.ranges import Ranges, form_of

Operands = list[Any]
"""None stands for an input that is left out."""
_LONGEST_NAME = 120
_MOST_TRACED = 64
"""An index that has passed through more operators is no longer recognisably an input's."""


def integers(*values: int) -> Expr:
    return relax.const(np.array(values, np.int64), "int64")


def any_of(*conditions: Expr) -> Expr:
    return reduce(op.logical_or, conditions)


class Checker:
    """Each check returns the value to use in place of the one that it was given."""

    def __init__(self, node: Node) -> None:
        self.builder, self._ranges, self.attrs = node.builder, node.ranges, node.attrs
        self._node = f"{node.operator} {_quoted(node.name)}" if node.name else node.operator

    def typed(self, value: Expr) -> Expr:
        """The builder binds it at its first use, and only once."""
        return self.builder.normalize(value)

    def sizes(self, tensor: Expr, start: int = 0, end: int | None = None) -> Expr:
        """A part of its shape, as a tensor."""
        sizes = list(tensor.ty.shape.values)[start:end]
        if all(isinstance(size, tirx.IntImm) for size in sizes):
            return integers(*map(int, sizes))
        return self.builder.emit_te(shape_tensor, tensor, start, end)

    def size(self, tensor: Expr, axis: int) -> Expr:
        axis %= tensor.ty.ndim
        return self.sizes(tensor, axis, axis + 1)

    def can_prove(self, condition: Expr) -> bool:
        variables: list[Var] = []
        structural_walk(condition, (Var, variables.append))
        return bool(Ranges(variables, self._ranges).analyzer.can_prove(condition))

    def index(self, indices: Expr, data: Expr, axis: int, what: str = "an index") -> Expr:
        """Into an axis of `data`, from whose end a negative one counts."""
        if isinstance(indices, GenericConst):
            values = indices.value.numpy().astype(np.int64)
            needed = int(np.maximum(values + 1, -values).max(initial=0))
            if self.can_prove(data.ty.shape[axis % data.ty.ndim] >= needed):
                return indices
        size = self.size(data, axis)
        if isinstance(size, GenericConst):
            count = int(size.value.numpy()[0])
            return self.within(indices, -count, count, what)
        return self.within(indices, op.negative(size), size, what)

    def within(self, values: Expr, low: Expr | int, end: Expr | int, what: str) -> Expr:
        """As int64. A bound is a number, or a tensor of one element."""
        if isinstance(low, int) and isinstance(end, int):
            bounds = integers(low, end)
        else:
            bounds = op.concat([integers(x) if isinstance(x, int) else x for x in (low, end)])
        values = self.typed(values)
        message = f"{self._subject(what, values)} is %lld, and must be at least %lld and below %lld"
        source = self.builder.lookup_binding(values) if isinstance(values, Var) else values
        if op_name(source) == "broadcast_to":
            # Each index is checked once, and the broadcast can still be fused with its reader.
            checked = self._guard(source.args[0], bounds, message)
            return self.typed(op.broadcast_to(checked, source.args[1]))
        return self._guard(values, bounds, message)

    def refuse(self, is_bad: Expr, what: str, problem: str, value: Expr) -> Expr:
        """Gives `value`, after an error if any element of `is_bad` is true."""
        count = self.typed(op.sum(op.astype(is_bad, "int64")))
        message = f"{self._subject(what, count)} {problem}"
        has_passed = op.equal(self._guard(count, integers(0, 1), message), relax.const(0, "int64"))
        # Only a value's readers wait for it, and a check that nothing reads would be dropped.
        return self.typed(op.where(has_passed, value, value))

    def matching(self, value: Expr, axes: Sequence[int], other: Expr, *others: int) -> Expr:
        """Gives `value`, whose `axes` must be as long as the `others` of `other`."""
        return self._compared(value, other, list(zip(axes, others, strict=False)), exactly=True)

    def fitting(self, value: Expr, axes: Sequence[int], other: Expr) -> Expr:
        """Gives `value`, whose `axes` may be no longer than those of `other`."""
        return self._compared(value, other, [(axis, axis) for axis in axes], exactly=False)

    def _compared(
        self, value: Expr, other: Expr, axes: list[tuple[int, int]], exactly: bool
    ) -> Expr:
        holds, fails = (tirx.EQ, op.not_equal) if exactly else (tirx.LE, op.greater)
        ours, theirs = list(value.ty.shape.values), list(other.ty.shape.values)
        doubts = [
            fails(self.size(value, axis), self.size(other, other_axis))
            for axis, other_axis in axes
            if not self.can_prove(holds(ours[axis], theirs[other_axis]))
        ]
        if not doubts:
            return value
        return self.refuse(any_of(*doubts), "the sizes", "do not fit each other", value)

    def _guard(self, values: Expr, bounds: Expr, message: str) -> Expr:
        if shape_of(values) is not None and 0 in values.ty.shape.values:
            return self.typed(op.astype(values, "int64"))
        function = cpu_guard(form_of(values) or (), dtype_of(values), message)
        guard = self.builder.add_func(function.without_attr("global_symbol"), "guard_")
        result = relax.TensorType(values.ty.shape, "int64")
        return self.typed(relax.call_tir(guard, [values, self.typed(bounds)], result))

    def _subject(self, what: str, values: Expr) -> str:
        names = self._inputs_behind(values)
        origin = f" (from the input {_quoted(names[0])})" if len(names) == 1 else ""
        return f"{what} of {self._node}{origin}"

    def _inputs_behind(self, value: Expr) -> list[str]:
        names, seen, waiting = [], set[Var](), [*relax.analysis.free_vars(value)]
        while waiting and len(seen) < _MOST_TRACED:
            if (var := waiting.pop()) in seen or not isinstance(var.ty, relax.TensorType):
                continue
            seen.add(var)
            bound = self.builder.lookup_binding(var)
            if bound is None:
                names.append(var.name)
            else:
                waiting.extend(relax.analysis.free_vars(bound))
        return [] if waiting else names


@dataclass(frozen=True)
class Guard:
    """The step that replaces a node's inputs by their checked forms, through `check`."""

    check: Callable[[Checker, Operands], None]

    def __call__(self, node: Node) -> None:
        if node.has_known_shapes:
            operands = list(node.inputs)
            self.check(Checker(node), operands)
            node.inputs = onnx_input(operands)


def _quoted(name: str) -> str:
    """For a printf format."""
    return ascii(name)[-_LONGEST_NAME:].replace("%", "%%")
