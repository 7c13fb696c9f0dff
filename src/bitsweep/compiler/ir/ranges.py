"""Sizes that a function leaves open within a range. Its attributes hold their limits."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import mul

from tvm import relax, tirx
from tvm.ir import Expr, Range, Var
from tvm.sym import Analyzer
from tvm_ffi import structural_hash, structural_map

from bitsweep.results.model import SizeRange

_ATTRIBUTES = {"low": "tir_var_lower_bound", "high": "tir_var_upper_bound", "usual": "usual_sizes"}
"""TVM plans memory by the first two."""


def with_ranges(function: relax.Function, ranges: Mapping[str, SizeRange]) -> relax.Function:
    for field, attribute in _ATTRIBUTES.items() if ranges else ():
        limits = {name: getattr(bounds, field) for name, bounds in ranges.items()}
        function = function.with_attr(attribute, limits)
    return function


def symbolic_sizes(value: Expr) -> list[Expr] | None:
    shape = value.ty.shape if isinstance(value.ty, relax.TensorType) else None
    return list(shape.values) if isinstance(shape, relax.ShapeExpr) else None


def form_of(value: Expr) -> tuple[int, ...] | None:
    """A shape that can be compared: each open size is a negative number of its own."""
    if (sizes := symbolic_sizes(value)) is None:
        return None
    return tuple(
        int(size) if isinstance(size, tirx.IntImm) else -1 - abs(int(structural_hash(size)))
        for size in sizes
    )


def shape_with_variables(form: Sequence[int]) -> list[Var | int]:
    """For the buffer of a function that takes any tensor of this form."""
    return [tirx.Var("size", "int64") if size < 0 else size for size in form]


def product(sizes: Sequence[Expr | int]) -> Expr:
    return Analyzer().simplify(reduce(mul, sizes, tirx.const(1, "int64")))


def items_in(value: Expr, run_length: int) -> Expr:
    """How many runs of so many elements a tensor has."""
    return Analyzer().simplify(product(value.ty.shape.values) // run_length)


class Ranges:
    def __init__(self, variables: Sequence[Var], ranges: Mapping[str, SizeRange]) -> None:
        self.variables = {var: ranges[var.name] for var in variables if var.name in ranges}
        self.analyzer = Analyzer()
        for var, bounds in self.variables.items():
            # A range of one size would make the variable a number.
            ends = bounds.low, max(bounds.high, bounds.low + 1) + 1
            self.analyzer.bind(var, Range(*(tirx.const(end, "int64") for end in ends)))

    @staticmethod
    def of(function: relax.Function) -> "Ranges":
        limits = {field: function.attrs.get(name, {}) for field, name in _ATTRIBUTES.items()}
        ranges = {
            str(name): SizeRange(**{field: int(by_name[name]) for field, by_name in limits.items()})
            for name in limits["usual"]
        }
        return Ranges(variables_of(function.params), ranges)

    def size(self, size: Expr, which: str = "usual") -> int | None:
        """With each variable at its `usual` size, or its `high`. None if it depends on the data."""

        def number(var: Var) -> Expr:
            bounds = self.variables.get(var)
            return tirx.const(getattr(bounds, which), "int64") if bounds else var

        if not isinstance(size, tirx.IntImm):
            size = Analyzer().simplify(structural_map(size, (Var, number)))
        return int(size) if isinstance(size, tirx.IntImm) else None

    def shape(self, value: Expr, which: str = "usual") -> tuple[int, ...] | None:
        if (sizes := symbolic_sizes(value)) is None:
            return None
        numbers = [number for size in sizes if (number := self.size(size, which)) is not None]
        return tuple(numbers) if len(numbers) == len(sizes) else None


def variables_of(tensors: Sequence[Expr]) -> list[Var]:
    sizes = (size for tensor in tensors for size in symbolic_sizes(tensor) or ())
    return list({size: None for size in sizes if isinstance(size, Var)})
