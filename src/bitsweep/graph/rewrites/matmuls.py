"""Matrix products as a MatMul with its weights on the right, which can be quantized."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import onnx
from onnx import TensorProto
from onnx_ir import Value

from bitsweep.graph.rewriting import Match, rewrite

_ELLIPSIS_AXES = "0123456789"
_Shape = list[int | None]


@dataclass(frozen=True)
class _Term:
    """A tensor, with a letter for each axis."""

    value: Value
    axes: str
    is_constant: bool


def rewrite_matmuls(model: onnx.ModelProto) -> onnx.ModelProto:
    """Constants are left to be folded."""
    return rewrite(model, {"Gemm": _transpose_gemm, "MatMul": _matmul, "Einsum": _einsum})


def _float_shapes(values: Sequence[Any]) -> list[_Shape]:
    """Empty unless all are float32, of a known rank."""
    if any(value.dtype != TensorProto.FLOAT or value.shape is None for value in values):
        return []
    return [[n if isinstance(n, int) and n else None for n in value.shape] for value in values]


def _constants(op: Match) -> list[bool]:
    return [value.const_value is not None for value in op.inputs[: len(op.node.inputs)] if value]


def _matmul(op: Match) -> Value | None:
    constants, shapes = _constants(op), _float_shapes(op.node.inputs)
    if not shapes or sum(constants) != 1:
        return None
    weights = shapes[constants.index(True)]
    if (constants[1] and len(weights) == 2) or any(size != 1 for size in weights[:-2]):
        return None
    left_is_matrix, right_is_matrix = (len(shape) > 1 for shape in shapes)
    left, rows = ("...mk", "m") if left_is_matrix else ("k", "")
    right, columns = ("...kn", "n") if right_is_matrix else ("k", "")
    return _einsum(op, f"{left},{right}->...{rows}{columns}")


def _einsum(op: Match, equation: str = "") -> Value | None:
    if not (shapes := _float_shapes(op.node.inputs)):
        return None
    equation = equation or op.attribute("equation", "").replace(" ", "")
    axes, result = _parse(equation, list(map(len, shapes)))
    sizes: dict[str, int | None] = {}
    for letters, shape in zip(axes, shapes, strict=True):
        if len(set(letters)) != len(letters) or len(letters) != len(shape):
            return None
        for letter, size in zip(letters, shape, strict=True):
            if size != 1 or sizes.get(letter, 1) == 1:
                sizes[letter] = size or (None if sizes.get(letter) == 1 else sizes.get(letter))
    contraction, terms = _Contraction(op, sizes), list(map(_Term, op.inputs, axes, _constants(op)))
    pairs = zip(terms, shapes, strict=True)
    return contraction.emit([contraction.without_broadcast(*pair, terms) for pair in pairs], result)


def _parse(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The axes of each operand and of the result, with digits for those of an ellipsis."""
    given, arrow, result = equation.partition("->")
    axes, most = [], 0
    for term, rank in zip(given.split(","), ranks, strict=True):
        count = rank - len(term) + len("...") if "..." in term else 0
        axes.append(term.replace("...", _ELLIPSIS_AXES[:count][::-1]))
        most = max(most, count)
    if not arrow:
        counts = Counter(re.findall("[a-zA-Z]", given))
        result = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    return axes, result.replace("...", _ELLIPSIS_AXES[:most][::-1])


def _transpose_gemm(op: Match) -> Value | None:
    """A times B is the transpose of B's transpose times A's."""
    weights, source, bias = op.inputs[:3]
    if _constants(op)[:2] != [True, False] or not _float_shapes([weights, source]):
        return None
    flips = {f"trans{new}": 1 - op.attribute(f"trans{old}", 0) for new, old in ("AB", "BA")}
    terms = [op("Transpose", op("Expand", bias, [1, 1]), perm=[1, 0])] if bias else []
    return op("Transpose", *op.again(source, weights, *terms, **flips), perm=[1, 0])


@dataclass
class _Contraction:
    op: Match
    sizes: dict[str, int | None]

    def emit(self, terms: list[_Term], result: str) -> Value | None:
        """Multiplies from left to right. None if a size that it needs is dynamic."""
        product, *rest = terms
        while rest:
            other, *rest = rest
            needed = result + "".join(term.axes for term in rest)
            left, right = (other, product) if product.is_constant else (product, other)
            left = self._summed(left, needed + right.axes)
            right = self._summed(right, needed + left.axes)
            if not (multiplied := self._multiplied(left, right, needed)):
                return None
            product = multiplied
        return self.op("Identity", self._arranged(self._summed(product, result), result))

    def without_broadcast(self, term: _Term, shape: _Shape, terms: list[_Term]) -> _Term:
        """Drops the axes of size 1 that another operand sizes, so that weights stay a matrix."""
        others = "".join(other.axes for other in terms if other is not term)
        sized_by_input = "".join(other.axes for other in terms if not other.is_constant)
        dropped = [
            letter
            for letter, size in zip(term.axes, shape, strict=True)
            if size == 1
            and letter in others
            and (self.sizes[letter] != 1 or (term.is_constant and letter in sized_by_input))
        ]
        return self._summed(term, "".join(set(term.axes) - set(dropped)), "Squeeze")

    def _summed(self, term: _Term, kept: str, operator: str = "ReduceSum") -> _Term:
        if not (indices := [index for index, letter in enumerate(term.axes) if letter not in kept]):
            return term
        value = self.op(
            operator, term.value, indices, keepdims=None if operator == "Squeeze" else 0
        )
        return _Term(value, _among(term.axes, kept), term.is_constant)

    def _arranged(self, term: _Term, axes: str) -> Value:
        if axes == term.axes:
            return term.value
        order = [term.axes.index(letter) for letter in axes]
        return self.op("Transpose", term.value, perm=order)

    def _multiplied(self, left: _Term, right: _Term, needed: str) -> _Term | None:
        shared = _among(left.axes, right.axes)
        batch, inner = _among(shared, needed), _outside(shared, needed)
        rows, columns = _outside(left.axes, shared), _outside(right.axes, shared)
        inner_sizes, column_sizes = (
            [self.sizes[letter] or 0 for letter in letters] for letters in (inner, columns)
        )
        if not inner or not all(inner_sizes + column_sizes):
            return None
        # In a Reshape, 0 keeps a size, which may be dynamic.
        kept, depth = [0] * len(batch + rows), prod(inner_sizes)
        first = self._arranged(left, batch + rows + inner)
        if len(inner) > 1 or not rows:
            first = self.op("Reshape", first, [*kept, depth] if rows else [*kept, 1, depth])
        second = self._arranged(right, batch + inner + columns)
        spread = [1] * (len(rows) - 1) if batch else []
        if spread or len(inner) > 1 or len(columns) != 1:
            shape = [*[0] * len(batch), *spread, depth, prod(column_sizes)]
            second = self.op("Reshape", second, shape)
        product = self.op("MatMul", first, second)
        if not rows or len(columns) != 1:
            product = self.op("Reshape", product, kept + column_sizes)
        return _Term(product, batch + rows + columns, left.is_constant and right.is_constant)


def _among(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter in others)


def _outside(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter not in others)
