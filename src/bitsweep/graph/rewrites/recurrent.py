"""Unrolls LSTM, GRU and RNN nodes into matrix products, which can be quantized and compiled."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx
from onnx_ir import Value

from bitsweep.graph.onnx_file import tensor_types
from bitsweep.graph.reading import attribute
from bitsweep.graph.rewriting import Match, array_of, rewrite
from bitsweep.support.errors import BitsweepError

_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}
_MOST_STEPS = 1024
_State = list[Value]
"""The hidden state, and an LSTM's cell, each as [1, batch, hidden]."""


def unroll(model: onnx.ModelProto, but: Callable[[Match], bool] | None = None) -> onnx.ModelProto:
    """The number of steps must be known. Those that `but` picks are only checked."""

    def rule(op: Match) -> list[Value | None] | None:
        unrolled = _Unrolled(op)
        return None if but and but(op) else unrolled.emit()

    return rewrite(model, dict.fromkeys(_ACTIVATIONS, rule))


def step_counts(model: onnx.ModelProto) -> dict[str, int | None]:
    """By each recurrent node's first named output. None where the shapes do not tell."""
    nodes = [node for node in model.graph.node if node.op_type in _ACTIVATIONS]
    types, counts = tensor_types(model) if nodes else {}, {}
    for node in nodes:
        _, shape = types.get(node.input[0], (0, []))
        steps = shape[attribute(node, "layout", 0)] if shape else None
        counts[next(filter(None, node.output))] = steps
    return counts


def state_steps(model: onnx.ModelProto, counts: Mapping[str, int | None]) -> onnx.ModelProto:
    """Puts a Reshape that spells out its steps before each recurrent node that lacks them."""
    known = step_counts(model)

    def rule(op: Match) -> list[Value] | None:
        steps, features = counts.get(op.name), op.type_of(op.inputs[1])[1][2:]
        if known[op.name] or not steps or not features:
            return None
        sizes = [0, steps] if op.attribute("layout") else [steps, 0]
        return op.again(
            op("Reshape", op.inputs[0], [*sizes, features[0] or 0]), *op.node.inputs[1:]
        )

    return rewrite(model, dict.fromkeys(_ACTIVATIONS, rule))


class _Unrolled:
    def __init__(self, op: Match) -> None:
        self._op, self._given, self._kind = op, op.inputs, op.node.op_type
        self._is_batch_first = bool(op.attribute("layout"))
        self._steps = (op.type_of(op.inputs[0])[1] or [0] * 3)[self._is_batch_first] or 0
        if problem := self._problem():
            raise BitsweepError(f"{op.label} cannot be compiled: {problem}.")
        self._recurrent = array_of(op.inputs[2])
        op.name = op.node.name or self._kind

    def _problem(self) -> str | None:
        op, usual = self._op, _ACTIVATIONS[self._kind]
        if any(weights.const_value is None for weights in self._given[1:4] if weights):
            return "its weights are not constants"
        if list(op.attribute("activations", usual)) not in (usual, usual * 2):
            return "it has activations of its own"
        if self._given[7] or op.attribute("clip") or op.attribute("input_forget"):
            return "it has peepholes, clipping or coupled gates"
        return None if self._steps > 0 else "its number of steps must be fixed"

    def _number(self, value: float) -> np.ndarray:
        return np.array(value, self._recurrent.dtype)

    def _slice(self, source: Value, axis: int, start: int, count: int = 1) -> Value:
        return self._op("Slice", source, [start], [start + count], [axis])

    def _steps_first(self, value: Value) -> Value:
        return self._op("Transpose", value, perm=[1, 0, 2]) if self._is_batch_first else value

    def emit(self) -> list[Value | None]:
        if self._steps > _MOST_STEPS:
            raise BitsweepError(
                f"{self._op.label} has {self._steps} steps, and at most {_MOST_STEPS} can be "
                "unrolled. Give it fewer, or compile it in fp32 for a CPU."
            )
        source = self._steps_first(self._given[0])
        is_reversed = self._op.attribute("direction") == "reverse"
        directions = range(len(self._recurrent))
        runs = [self._run(source, index, index == 1 or is_reversed) for index in directions]

        def joined(parts: Sequence[Value], is_sequence: bool) -> Value:
            whole = self._op("Concat", *parts, axis=int(is_sequence))
            order = [2, 0, 1, 3] if is_sequence else [1, 0, 2]
            return self._op("Transpose", whole, perm=order) if self._is_batch_first else whole

        outputs = enumerate(zip(self._op.node.outputs, zip(*runs, strict=True), strict=False))
        return [joined(parts, index == 0) if old.name else None for index, (old, parts) in outputs]

    def _run(self, source: Value, index: int, backwards: bool) -> list[Value]:
        """One direction's outputs, [steps, 1, batch, hidden], and then its last state."""
        weights, recurrent = array_of(self._given[1])[index].T, self._recurrent[index].T
        hidden, gates = recurrent.shape
        biases = np.zeros((2, gates), recurrent.dtype)
        if self._given[3]:
            biases = array_of(self._given[3])[index].reshape(2, gates)
        gain, bias = np.ones(gates, recurrent.dtype), biases.sum(axis=0)
        if self._kind == "LSTM":
            # tanh(x) is 2 sigmoid(2x) - 1, which lets one kernel end in all four gates.
            gain[3 * hidden :] = 2
            step: Callable[..., _State] = partial(
                self._lstm, self._op.constant(recurrent * gain), hidden
            )
        elif self._kind == "GRU":
            step = self._gru(recurrent, biases[1, 2 * hidden :])
            bias[2 * hidden :] = biases[0, 2 * hidden :]
        else:
            step = partial(self._rnn, self._op.constant(recurrent))
        projected = self._op("Add", self._op("MatMul", source, weights * gain), bias * gain)
        names = [f"{projected.name}_step"] * self._steps
        terms = self._op.several("Split", projected, names=names, axis=0, num_outputs=self._steps)
        zero = self._op(
            "Mul", self._op("Sign", self._slice(terms[0], 2, 0, hidden)), self._number(0)
        )
        state = [
            self._slice(self._steps_first(state), 0, index) if state else zero
            for state in self._given[5 : 7 if self._kind == "LSTM" else 6]
        ]
        outputs = [zero] * self._steps
        for time in sorted(range(self._steps), reverse=backwards):
            after = step(terms[time], state)
            outputs[time], *state = self._within_length(time, [after[0], *after], [zero, *state])
        return [self._op("Unsqueeze", self._op("Concat", *outputs, axis=0), [1]), *state]

    def _within_length(self, time: int, inside: list[Value], beyond: list[Value]) -> list[Value]:
        if not (lengths := self._given[4]):
            return inside
        if lengths.const_value is not None and (array_of(lengths) > time).all():
            return inside
        column = self._op("Unsqueeze", lengths, [0, 2])
        is_inside = self._op("Greater", column, np.array(time, np.int32))
        return [self._op("Where", is_inside, *pair) for pair in zip(inside, beyond, strict=True)]

    def _plus_product(self, term: Value, state: Value, matrix: Value) -> Value:
        return self._op("Add", self._op("MatMul", state, matrix), term)

    def _rnn(self, matrix: Value, term: Value, state: _State) -> _State:
        return [self._op("Tanh", self._plus_product(term, state[0], matrix))]

    def _lstm(self, matrix: Value, hidden: int, term: Value, state: _State) -> _State:
        op = self._op
        gates = op("Sigmoid", self._plus_product(term, state[0], matrix))
        enter, show, keep, new = (self._slice(gates, 2, i * hidden, hidden) for i in range(4))
        candidate = op("Sub", op("Mul", new, self._number(2)), self._number(1))
        cell = op("Add", op("Mul", keep, state[1]), op("Mul", enter, candidate))
        return [op("Mul", show, op("Tanh", cell)), cell]

    def _gru(self, recurrent: np.ndarray, late_bias: np.ndarray) -> Callable[..., _State]:
        op, hidden = self._op, len(recurrent)
        gating, proposing = map(self._op.constant, np.split(recurrent, [2 * hidden], axis=1))
        bias = self._op.constant(late_bias)

        def step(term: Value, state: _State) -> _State:
            (last,), first = state, self._slice(term, 2, 0, 2 * hidden)
            gates = op("Sigmoid", self._plus_product(first, last, gating))
            keep, reset = (self._slice(gates, 2, i * hidden, hidden) for i in range(2))
            if op.attribute("linear_before_reset"):
                recalled = op("Mul", self._plus_product(bias, last, proposing), reset)
            else:
                recalled = self._plus_product(bias, op("Mul", reset, last), proposing)
            new = op("Tanh", op("Add", self._slice(term, 2, 2 * hidden, hidden), recalled))
            return [op("Add", new, op("Mul", keep, op("Sub", last, new)))]

        return step
