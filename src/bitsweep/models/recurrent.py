"""Unrolls LSTM, GRU and RNN nodes into matrix products, which can be quantized and compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from bitsweep.errors import BitsweepError
from bitsweep.models.editing import GraphEditor, attribute
from bitsweep.models.onnx_file import tensor_types

_ACTIVATIONS = {
    "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"],
    "GRU": [b"Sigmoid", b"Tanh"],
    "RNN": [b"Tanh"],
}
_MOST_STEPS = 1024
_State = list[str]
"""The hidden state, and an LSTM's cell, each as [1, batch, hidden]."""


def is_recurrent(graph: onnx.GraphProto) -> bool:
    return any(node.op_type in _ACTIVATIONS for node in graph.node)


def unroll(model: onnx.ModelProto) -> None:
    """Edits the model in place. The number of steps must be known."""
    if not is_recurrent(model.graph):
        return
    shapes = {name: shape for name, (_, shape) in tensor_types(model).items()}
    editor = GraphEditor(model.graph)
    for node in model.graph.node:
        if node.op_type in _ACTIVATIONS:
            _Unrolled(editor, node, shapes.get(node.input[0]) or [None] * 3).emit()
        else:
            editor.nodes.append(node)
    editor.finish()


class _Unrolled:
    def __init__(self, editor: GraphEditor, node: onnx.NodeProto, shape: list[int | None]) -> None:
        self._editor, self._node = editor, node
        self._given = [*node.input, *[""] * 8]
        self._is_batch_first = bool(attribute(node, "layout", 0))
        self._steps = shape[self._is_batch_first] or 0
        if problem := self._problem():
            raise BitsweepError(
                f"{node.op_type} node {node.name or node.output[0]!r} cannot be compiled: "
                f"{problem}."
            )
        self._recurrent = editor.array(node.input[2])

    def _problem(self) -> str | None:
        node, usual = self._node, _ACTIVATIONS[self._node.op_type]
        if not all(name in self._editor.constants for name in self._given[1:4] if name):
            return "its weights are not constants"
        if attribute(node, "activations", usual) not in (usual, usual * 2):
            return "it has activations of its own"
        if self._given[7] or attribute(node, "clip", 0) or attribute(node, "input_forget", 0):
            return "it has peepholes, clipping or coupled gates"
        if not 0 < self._steps <= _MOST_STEPS:
            return f"its number of steps must be fixed, and at most {_MOST_STEPS}"
        return None

    def _op(self, operator: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name = f"{self._node.name or self._node.op_type}_{len(self._editor.nodes)}"
        return self._editor.node(operator, names, name, **attributes)

    def _constant(self, value: np.ndarray) -> str:
        name = f"{self._node.op_type}_constant{len(self._editor.constants)}"
        return self._editor.constant(name, value)

    def _number(self, value: float) -> np.ndarray:
        return np.array(value, self._recurrent.dtype)

    def _slice(self, source: str, axis: int, start: int, count: int = 1) -> str:
        return self._op("Slice", source, *np.array([[start], [start + count], [axis]]))

    def _steps_first(self, name: str) -> str:
        return self._op("Transpose", name, perm=[1, 0, 2]) if self._is_batch_first else name

    def emit(self) -> None:
        source, direction = (
            self._steps_first(self._given[0]),
            attribute(self._node, "direction", b""),
        )
        runs = [
            self._run(source, index, backwards=index == 1 or direction == b"reverse")
            for index in range(len(self._recurrent))
        ]
        for name, parts in zip(self._node.output, zip(*runs, strict=True), strict=False):
            if name:
                is_sequence = name == self._node.output[0]
                joined = self._op("Concat", *parts, axis=int(is_sequence))
                if self._is_batch_first:
                    order = [2, 0, 1, 3] if is_sequence else [1, 0, 2]
                    joined = self._op("Transpose", joined, perm=order)
                self._editor.nodes.append(onnx.helper.make_node("Identity", [joined], [name]))

    def _run(self, source: str, index: int, backwards: bool) -> list[str]:
        """One direction's outputs, [steps, 1, batch, hidden], and then its last state."""
        weights, recurrent = self._editor.array(self._given[1])[index].T, self._recurrent[index].T
        hidden, gates = recurrent.shape
        biases = np.zeros((2, gates), recurrent.dtype)
        if self._given[3]:
            biases = self._editor.array(self._given[3])[index].reshape(2, gates)
        gain, bias = np.ones(gates, recurrent.dtype), biases.sum(axis=0)
        if self._node.op_type == "LSTM":
            # tanh(x) is 2 sigmoid(2x) - 1, which lets one kernel end in all four gates.
            gain[3 * hidden :] = 2
            step: Callable[..., _State] = partial(
                self._lstm, self._constant(recurrent * gain), hidden
            )
        elif self._node.op_type == "GRU":
            step, bias[2 * hidden :] = (
                self._gru(recurrent, biases[1, 2 * hidden :]),
                biases[0, 2 * hidden :],
            )
        else:
            step = partial(self._rnn, self._constant(recurrent))
        projected = self._op("Add", self._op("MatMul", source, weights * gain), bias * gain)
        terms = [self._editor.fresh(f"{projected}_{time}") for time in range(self._steps)]
        split = onnx.helper.make_node("Split", [projected], terms, axis=0, num_outputs=len(terms))
        self._editor.nodes.append(split)
        zero = self._op(
            "Mul", self._op("Sign", self._slice(terms[0], 2, 0, hidden)), self._number(0)
        )
        state = [
            self._slice(self._steps_first(name), 0, index) if name else zero
            for name in self._given[5 : 7 if self._node.op_type == "LSTM" else 6]
        ]
        outputs = [""] * self._steps
        for time in sorted(range(self._steps), reverse=backwards):
            after = step(terms[time], state)
            outputs[time], *state = self._within_length(time, [after[0], *after], [zero, *state])
        return [self._op("Unsqueeze", self._op("Concat", *outputs, axis=0), np.array([1])), *state]

    def _within_length(self, time: int, inside: list[str], beyond: list[str]) -> list[str]:
        if not (lengths := self._given[4]):
            return inside
        if lengths in self._editor.constants and (self._editor.array(lengths) > time).all():
            return inside
        column = self._op("Unsqueeze", lengths, np.array([0, 2]))
        is_inside = self._op("Greater", column, np.array(time, np.int32))
        return [self._op("Where", is_inside, *pair) for pair in zip(inside, beyond, strict=True)]

    def _plus_product(self, term: str, state: str, matrix: str) -> str:
        return self._op("Add", self._op("MatMul", state, matrix), term)

    def _rnn(self, matrix: str, term: str, state: _State) -> _State:
        return [self._op("Tanh", self._plus_product(term, state[0], matrix))]

    def _lstm(self, matrix: str, hidden: int, term: str, state: _State) -> _State:
        op = self._op
        gates = op("Sigmoid", self._plus_product(term, state[0], matrix))
        enter, show, keep, new = (self._slice(gates, 2, i * hidden, hidden) for i in range(4))
        candidate = op("Sub", op("Mul", new, self._number(2)), self._number(1))
        cell = op("Add", op("Mul", keep, state[1]), op("Mul", enter, candidate))
        return [op("Mul", show, op("Tanh", cell)), cell]

    def _gru(self, recurrent: np.ndarray, late_bias: np.ndarray) -> Callable[..., _State]:
        op, hidden = self._op, len(recurrent)
        gating, proposing = map(self._constant, np.split(recurrent, [2 * hidden], axis=1))
        bias = self._constant(late_bias)

        def step(term: str, state: _State) -> _State:
            (last,), first = state, self._slice(term, 2, 0, 2 * hidden)
            gates = op("Sigmoid", self._plus_product(first, last, gating))
            keep, reset = (self._slice(gates, 2, i * hidden, hidden) for i in range(2))
            if attribute(self._node, "linear_before_reset", 0):
                recalled = op("Mul", self._plus_product(bias, last, proposing), reset)
            else:
                recalled = self._plus_product(bias, op("Mul", reset, last), proposing)
            new = op("Tanh", op("Add", self._slice(term, 2, 2 * hidden, hidden), recalled))
            return [op("Add", new, op("Mul", keep, op("Sub", last, new)))]

        return step
