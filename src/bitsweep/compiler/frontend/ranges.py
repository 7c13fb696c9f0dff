"""Follows what a graph computes from the sizes that are left open, so that shapes stay known."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from tvm import relax, te, tirx
from tvm.ir import Expr, GenericConst

from bitsweep.compiler.frontend.slices import FAR, cut_axes, sliced
from bitsweep.compiler.ir.graph import dtype_of, shape_of
from bitsweep.compiler.ir.ranges import Ranges, product, symbolic_sizes

_MOST_VALUES = 16
_Inputs = Sequence[Any]
_Attributes = dict[str, Any]


class _UnknownError(Exception):
    """The operator is left to the general converters."""


class SizeFollower:
    """The contents of a small tensor of sizes are an array of numbers and TIR expressions."""

    def __init__(self, builder: relax.BlockBuilder, ranges: Ranges) -> None:
        self._builder, self._ranges = builder, ranges
        self._contents: dict[Expr, np.ndarray] = {}

    def converted(self, operator: str, inputs: _Inputs, attrs: _Attributes) -> Expr | None:
        given = [each for each in inputs if each is not None]
        if not given or any(symbolic_sizes(each) is None for each in given):
            return None
        try:
            if operator == "Shape":
                sizes = symbolic_sizes(inputs[0]) or []
                return self._tensor(sizes[attrs.get("start", 0) : attrs.get("end")])
            if operator == "Size":
                return self._tensor(product(inputs[0].ty.shape.values))
            if (computed := self._computed(operator, inputs, attrs)) is not None:
                return self._tensor(computed)
            is_open = any(each in self._contents or shape_of(each) is None for each in given)
            convert = self._converters().get(operator) if is_open else None
            return convert(inputs, attrs) if convert else None
        except _UnknownError:
            return None

    def _converters(self) -> dict[str, Callable[[_Inputs, _Attributes], Expr]]:
        return {
            "ConstantOfShape": self._constant_of_shape,
            "Expand": self._expand,
            "Flatten": self._flatten,
            "Gather": self._gather,
            "Range": self._range,
            "Reshape": self._reshape,
            "Slice": self._slice,
            "Split": self._split,
        }

    def _simple(self, size: Any) -> Any:
        if isinstance(size, Expr):
            size = self._ranges.analyzer.simplify(size)
        return int(size) if isinstance(size, tirx.IntImm | int | np.integer | np.bool_) else size

    def _values(self, tensor: Expr | None) -> np.ndarray:
        if tensor in self._contents:
            return self._contents[tensor]
        if not isinstance(tensor, GenericConst) or dtype_of(tensor) not in ("int64", "bool"):
            raise _UnknownError
        if np.prod(shape_of(tensor) or ()) > _MOST_VALUES:
            raise _UnknownError
        return np.asarray(tensor.value.numpy().astype(object))

    def _numbers(self, tensor: Expr | None) -> Any:
        if tensor in self._contents:
            raise _UnknownError
        return self._values(tensor).tolist()

    def _tensor(self, contents: Any) -> Expr:
        """Nothing computes it unless its values are needed as data."""
        if isinstance(contents, np.ndarray) and contents.dtype == bool:
            return relax.const(contents, "bool")
        shape = getattr(contents, "shape", (len(contents),) if isinstance(contents, list) else ())
        listed = contents if isinstance(contents, list) else [contents]
        flat = list(map(self._simple, contents.flat if hasattr(contents, "flat") else listed))
        if all(isinstance(each, int) for each in flat):
            return relax.const(np.array(flat, np.int64).reshape(shape), "int64")

        def sizes(first: Expr, *others: Expr) -> te.Tensor:
            def element(*position: Expr) -> Expr:
                at = sum(i * int(np.prod(shape[axis + 1 :])) for axis, i in enumerate(position))
                pairs = enumerate(others, 1)
                return reduce(lambda rest, x: tirx.Select(at == x[0], x[1], rest), pairs, first)

            return te.compute(shape, element, "sizes")

        tensor = self._builder.emit_te(sizes, *map(_wide, flat))
        self._contents[tensor] = _array(flat).reshape(shape)
        return tensor

    def _computed(self, operator: str, inputs: _Inputs, attrs: _Attributes) -> Any:
        """None unless it computes sizes from sizes."""
        try:
            values = [self._values(each) for each in inputs if each is not None]
        except _UnknownError:
            return None
        if dtype_of(inputs[0]) == "bool" and operator != "Where":
            return None
        x, axis = values[0], attrs.get("axis", 0)
        if operator == "Identity" or (operator, attrs.get("to")) == ("Cast", TensorProto.INT64):
            return x
        if operator == "Concat":
            return np.concatenate(values, axis)
        if operator == "Gather":
            return np.take(x, self._numbers(inputs[1]), axis)
        if operator == "Reshape":
            return x.reshape(self._numbers(inputs[1]))
        if operator == "Squeeze":
            return x.squeeze(tuple(self._numbers(inputs[1])) if values[1:] else None)
        if operator == "Unsqueeze":
            return np.expand_dims(x, tuple(self._numbers(inputs[1])))
        if operator == "Slice" and x.ndim == 1:
            step = self._numbers(inputs[4])[0] if inputs[4] is not None else 1
            return x[self._numbers(inputs[1])[0] : self._numbers(inputs[2])[0] : step]
        if operator == "ReduceProd" and x.ndim == 1:
            return _array([product(list(x))]).reshape([1] * attrs.get("keepdims", 1))
        if operator == "Equal":
            return _each(self._are_equal, *values).astype(bool)
        return _each(rule, *values) if (rule := self._arithmetic().get(operator)) else None

    def _arithmetic(self) -> dict[str, Callable[..., Any]]:
        return {
            "Add": lambda a, b: a + b,
            "Sub": lambda a, b: a - b,
            "Mul": lambda a, b: a * b,
            "Div": lambda a, b: self._natural(a) // self._natural(b),
            "Mod": lambda a, b: self._natural(a) % self._natural(b),
            "Neg": lambda a: 0 - a,
            "Abs": lambda a: abs(a) if isinstance(a, int) else self._natural(a),
            "Min": lambda *sizes: reduce(tirx.min, map(_wide, sizes)),
            "Max": lambda *sizes: reduce(tirx.max, map(_wide, sizes)),
            "Where": lambda holds, a, b: a if holds else b,
        }

    def _holds(self, condition: Any) -> bool:
        return bool(self._ranges.analyzer.can_prove(condition))

    def _natural(self, size: Any) -> Any:
        if not self._holds(_wide(size) >= 0):
            raise _UnknownError
        return size

    def _are_equal(self, a: Any, b: Any) -> bool:
        difference = self._simple(_wide(a) - b)
        if not isinstance(difference, int) and not self._holds(tirx.NE(difference, _wide(0))):
            raise _UnknownError
        return isinstance(difference, int) and difference == 0

    def _shape_of(self, tensor: Expr) -> list[Any]:
        return list(map(self._simple, tensor.ty.shape.values))

    def _reshape(self, inputs: _Inputs, attrs: _Attributes) -> Expr:
        own, sizes = self._shape_of(inputs[0]), list(self._values(inputs[1]))
        for axis, size in enumerate(sizes):
            if _is(size, 0) and not attrs.get("allowzero"):
                sizes[axis] = own[axis]
        if rest := [axis for axis, size in enumerate(sizes) if _is(size, -1)]:
            sizes[rest[0]] = self._quotient(own, sizes[: rest[0]] + sizes[rest[0] + 1 :])
        return relax.op.reshape(inputs[0], relax.ShapeExpr(sizes))

    def _quotient(self, factors: list[Any], divisors: list[Any]) -> Any:
        """TVM's analyzer cancels only numbers."""
        ours, theirs = (
            [factor for size in each for factor in _factors(size)] for each in (factors, divisors)
        )
        left = []
        for divisor in theirs:
            same = (i for i, each in enumerate(ours) if _is(self._simple(_wide(each) - divisor), 0))
            index = next(same, None)
            left.append(divisor) if index is None else ours.pop(index)
        return self._simple(product(ours) // product(left))

    def _flatten(self, inputs: _Inputs, attrs: _Attributes) -> Expr:
        own, axis = self._shape_of(inputs[0]), attrs.get("axis", 1)
        return relax.op.reshape(inputs[0], [product(own[:axis]), product(own[axis:])])

    def _expand(self, inputs: _Inputs, _attrs: _Attributes) -> Expr:
        own, wanted = self._shape_of(inputs[0]), list(self._values(inputs[1]))
        rank = max(len(own), len(wanted))
        pairs = zip(*([1] * (rank - len(each)) + each for each in (own, wanted)), strict=True)
        return relax.op.broadcast_to(inputs[0], [b if _is(a, 1) else a for a, b in pairs])

    def _constant_of_shape(self, inputs: _Inputs, attrs: _Attributes) -> Expr:
        value = numpy_helper.to_array(attrs["value"]) if "value" in attrs else np.float32(0)
        fill = relax.const(np.asarray(value).reshape(()), value.dtype.name)
        return relax.op.broadcast_to(fill, list(self._values(inputs[0])))

    def _range(self, inputs: _Inputs, _attrs: _Attributes) -> Expr:
        first, end = (self._values(each).item() for each in (inputs[0], inputs[1]))
        if (step := self._numbers(inputs[2])) < 1:
            raise _UnknownError
        count = self._simple(tirx.max((_wide(end) - first + step - 1) // step, _wide(0)))

        def steps(count: Expr, first: Expr) -> te.Tensor:
            return te.compute([count], lambda i: first + i * step, "range")

        return self._builder.emit_te(steps, _wide(count), _wide(first))

    def _slice(self, inputs: _Inputs, _attrs: _Attributes) -> Expr:
        own, firsts, ends = self._shape_of(inputs[0]), *(self._values(inputs[i]) for i in (1, 2))
        axes = list(range(len(firsts))) if inputs[3] is None else self._numbers(inputs[3])
        steps = [1] * len(axes) if inputs[4] is None else self._numbers(inputs[4])
        if any(self._ranges.size(_wide(own[axis])) is None for axis in axes):
            # That size depends on the data.
            raise _UnknownError
        if any(step < 1 for step in steps):
            return self._reversed(inputs)

        def within(at: Any, size: Any) -> Any:
            if isinstance(at, int) and abs(at) >= FAR:
                return size if at > 0 else 0
            at = _wide(at) + size if self._holds(_wide(at) < 0) else self._natural(at)
            return self._simple(tirx.max(tirx.min(_wide(at), _wide(size)), _wide(0)))

        starts, stops = (
            [within(at, own[axis]) for at, axis in zip(bounds, axes, strict=True)]
            for bounds in (firsts, ends)
        )
        # At a small size, an end can lie before its start.
        stops = [
            self._simple(tirx.max(_wide(a), _wide(b))) for a, b in zip(starts, stops, strict=True)
        ]
        axes = [axis % len(own) for axis in axes]
        return relax.op.strided_slice(inputs[0], axes, starts, stops, steps, assume_inbound=True)

    def _reversed(self, inputs: _Inputs) -> Expr:
        if inputs[1] in self._contents or inputs[2] in self._contents:
            raise _UnknownError
        data, cut = inputs[0], cut_axes(inputs)
        counts = [self._simple(bounds.count(data.ty.shape[axis])) for axis, bounds in cut.items()]
        return sliced(self._builder, data, cut, list(map(_wide, counts)))

    def _split(self, inputs: _Inputs, attrs: _Attributes) -> Expr:
        own, count = self._shape_of(inputs[0]), attrs["tvm_custom"]["num_outputs"]
        if not isinstance(size := own[axis := attrs.get("axis", 0) % len(own)], int) or count == 1:
            raise _UnknownError
        sizes = [-(-size // count)] * count if inputs[1] is None else self._numbers(inputs[1])
        ends = np.minimum(np.cumsum(sizes), size).tolist()
        return relax.Tuple(
            [
                relax.op.strided_slice(inputs[0], [axis], [first], [end])
                for first, end in zip([0, *ends], ends, strict=False)
            ]
        )

    def _gather(self, inputs: _Inputs, attrs: _Attributes) -> Expr:
        size, indices = self._shape_of(inputs[0])[axis := attrs.get("axis", 0)], inputs[1]
        if isinstance(indices, GenericConst) and (indices.value.numpy() >= 0).all():
            return relax.op.take(inputs[0], indices, axis)
        if isinstance(size, int) and isinstance(indices, GenericConst):
            picked = np.asarray(indices.value.numpy() % size)
            return relax.op.take(inputs[0], relax.const(picked, picked.dtype.name), axis)
        if isinstance(size, int):
            raise _UnknownError
        indices = relax.op.astype(indices, "int64")
        wrapped = relax.op.floor_mod(indices, self._tensor(size))
        return relax.op.take(inputs[0], wrapped, axis)


def _wide(size: Any) -> Expr:
    return size if isinstance(size, Expr) else tirx.const(int(size), "int64")


def _is(size: Any, number: int) -> bool:
    return isinstance(size, int) and size == number


def _factors(size: Any) -> list[Any]:
    return [*_factors(size.a), *_factors(size.b)] if isinstance(size, tirx.Mul) else [size]


def _array(values: Sequence[Any]) -> np.ndarray:
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return array


def _each(rule: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    together = np.broadcast(*arrays, np.zeros(()))
    return _array([rule(*values[:-1]) for values in together]).reshape(together.shape)
