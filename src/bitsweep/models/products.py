"""Respells matrix products as a MatMul with its weights on the right, which can be quantized."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx
from onnx import TensorProto

from bitsweep.models.editing import GraphEditor, attribute
from bitsweep.models.onnx_file import declared_shape

_ELLIPSIS_AXES = "0123456789"
_Shape = list[int | None]


@dataclass(frozen=True)
class _Term:
    """A tensor, with a letter for each axis."""

    name: str
    axes: str
    is_constant: bool


def respell_products(graph: onnx.GraphProto) -> bool:
    """Edits the graph in place, and tells whether it did. Constants are left to be folded."""
    editor = GraphEditor(graph)
    shapes: dict[str, _Shape] = {
        value.name: declared_shape(value)
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
        and value.type.tensor_type.HasField("shape")
    }
    shapes |= {t.name: [*t.dims] for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    changed = False
    for node in graph.node:
        start = len(editor.nodes)
        if all(name in shapes for name in node.input[:2]) and _respell(editor, node, shapes):
            changed = True
        else:
            editor.nodes[start:] = [node]
    if not changed:
        editor.nodes.clear()
    editor.finish()
    return changed


def _respell(editor: GraphEditor, node: onnx.NodeProto, shapes: dict[str, _Shape]) -> bool:
    constants = [name in editor.constants for name in node.input[:2]]
    if node.op_type == "Gemm" and constants == [True, False]:
        _transpose_gemm(editor, node)
        return True
    if node.op_type == "Einsum" and all(name in shapes for name in node.input):
        equation = attribute(node, "equation", b"").decode().replace(" ", "")
    elif node.op_type == "MatMul" and sum(constants) == 1:
        weights = shapes[node.input[constants.index(True)]]
        if (constants[1] and len(weights) == 2) or any(size != 1 for size in weights[:-2]):
            return False
        left, right = (len(shapes[name]) > 1 for name in node.input)
        equation = f"{'...m' * left}k,{'...' * right}k{'n' * right}->...{'m' * left}{'n' * right}"
    else:
        return False
    axes, result = _parse(equation, [len(shapes[name]) for name in node.input])
    sizes: dict[str, int | None] = {}
    terms = []
    for name, letters in zip(node.input, axes, strict=True):
        if len(set(letters)) != len(letters) or len(letters) != len(shapes[name]):
            return False
        terms.append(_Term(name, letters, name in editor.constants))
        for letter, size in zip(letters, shapes[name], strict=True):
            if size != 1 or sizes.get(letter, 1) == 1:
                sizes[letter] = size or (None if sizes.get(letter) == 1 else sizes.get(letter))
    contraction = _Contraction(editor, node, sizes)
    terms = [contraction.without_broadcast(term, shapes[term.name], terms) for term in terms]
    return contraction.emit(terms, result)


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


def _transpose_gemm(editor: GraphEditor, node: onnx.NodeProto) -> None:
    """A times B is the transpose of B's transpose times A's."""
    name = node.output[0]
    settings = {key: attribute(node, key, None) for key in ("alpha", "beta")}
    flips = {f"trans{new}": 1 - attribute(node, f"trans{old}", 0) for new, old in ("AB", "BA")}
    inputs = [node.input[1], node.input[0]]
    if any(node.input[2:]):
        matrix = editor.node(
            "Expand", [node.input[2], editor.constant(name, np.ones(2, int))], name
        )
        inputs.append(editor.node("Transpose", [matrix], name, perm=[1, 0]))
    product = editor.node("Gemm", inputs, name, **settings, **flips)
    editor.finish_node(node, "Transpose", [product], perm=[1, 0])


@dataclass
class _Contraction:
    editor: GraphEditor
    node: onnx.NodeProto
    sizes: dict[str, int | None]

    def emit(self, terms: list[_Term], result: str) -> bool:
        """Multiplies from left to right. False if a size that it needs is open."""
        product, *rest = terms
        while rest:
            other, *rest = rest
            needed = result + "".join(term.axes for term in rest)
            left, right = (other, product) if product.is_constant else (product, other)
            left = self._summed(left, needed + right.axes)
            right = self._summed(right, needed + left.axes)
            if not (multiplied := self._multiplied(left, right, needed)):
                return False
            product = multiplied
        arranged = self._arranged(self._summed(product, result), result)
        self.editor.finish_node(self.node, "Identity", [arranged])
        return True

    def without_broadcast(self, term: _Term, shape: _Shape, terms: list[_Term]) -> _Term:
        """Drops the axes of size 1 that another operand sizes, so that weights stay a matrix."""
        others = "".join(each.axes for each in terms if each is not term)
        sized_by_input = "".join(each.axes for each in terms if not each.is_constant)
        dropped = [
            letter
            for letter, size in zip(term.axes, shape, strict=True)
            if size == 1
            and letter in others
            and (self.sizes[letter] != 1 or (term.is_constant and letter in sized_by_input))
        ]
        return self._summed(term, "".join(set(term.axes) - set(dropped)), "Squeeze")

    def _op(self, operator: str, source: str, numbers: list[int], **attributes: int | None) -> str:
        operand = self.editor.constant(source, np.array(numbers, np.int64))
        return self.editor.node(operator, [source, operand], self.node.output[0], **attributes)

    def _summed(self, term: _Term, kept: str, operator: str = "ReduceSum") -> _Term:
        if not (places := [index for index, letter in enumerate(term.axes) if letter not in kept]):
            return term
        name = self._op(operator, term.name, places, keepdims=None if operator == "Squeeze" else 0)
        return _Term(name, _among(term.axes, kept), term.is_constant)

    def _arranged(self, term: _Term, axes: str) -> str:
        if axes == term.axes:
            return term.name
        order = [term.axes.index(letter) for letter in axes]
        return self.editor.node("Transpose", [term.name], self.node.output[0], perm=order)

    def _multiplied(self, left: _Term, right: _Term, needed: str) -> _Term | None:
        shared = _among(left.axes, right.axes)
        batch, inner = _among(shared, needed), _outside(shared, needed)
        rows, columns = _outside(left.axes, shared), _outside(right.axes, shared)
        inner_sizes, column_sizes = (
            [self.sizes[letter] or 0 for letter in letters] for letters in (inner, columns)
        )
        if not inner or not all(inner_sizes + column_sizes):
            return None
        # In a Reshape, 0 keeps a size, which may be open.
        kept, depth = [0] * len(batch + rows), prod(inner_sizes)
        first = self._arranged(left, batch + rows + inner)
        if len(inner) > 1 or not rows:
            first = self._op("Reshape", first, [*kept, *[1] * (not rows), depth])
        second = self._arranged(right, batch + inner + columns)
        spread = [1] * (len(rows) - 1) if batch else []
        if spread or len(inner) > 1 or len(columns) != 1:
            shape = [*[0] * len(batch), *spread, depth, prod(column_sizes)]
            second = self._op("Reshape", second, shape)
        product = self.editor.node("MatMul", [first, second], self.node.output[0])
        if not rows or len(columns) != 1:
            product = self._op("Reshape", product, kept + column_sizes)
        return _Term(product, batch + rows + columns, left.is_constant and right.is_constant)


def _among(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter in others)


def _outside(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter not in others)
