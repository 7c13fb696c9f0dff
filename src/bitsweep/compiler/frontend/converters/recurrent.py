"""LSTM, GRU and RNN as one product over all their inputs, and one loop over their steps."""

from typing import Any

import numpy as np
from onnx import TensorProto
from tvm import relax
from tvm.ir import Expr

from bitsweep.compiler.frontend.node import Node
from bitsweep.compiler.ir.graph import sizes_of
from bitsweep.compiler.ir.layout import USUAL_BLOCK
from bitsweep.compiler.ir.recurrence import GATES, Recurrence
from bitsweep.graph.rewriting import Match


def can_loop(op: Match) -> bool:
    """The others are unrolled."""
    kind, shape = op.type_of(op.inputs[0])
    resets_first = op.node.op_type == "GRU" and not op.attribute("linear_before_reset")
    is_fixed = len(shape) == 3 and all(shape)
    return kind == TensorProto.FLOAT and is_fixed and not op.inputs[4] and not resets_first


def convert(node: Node) -> Expr:
    kind: Any = node.operator
    inputs, attrs, emit, op = node.inputs, node.attrs, node.builder.emit, relax.op
    is_batch_first, gates = bool(attrs.get("layout")), GATES[kind]

    def swapped(value: Expr) -> Expr:
        return emit(op.permute_dims(value, [1, 0, 2])) if is_batch_first else value

    source = swapped(inputs[0])
    all_weights, all_recurrent = (inputs[index].value.numpy() for index in (1, 2))
    (steps, rows, _), (directions, _, hidden) = sizes_of(source), all_recurrent.shape
    all_biases = np.zeros((directions, 2 * gates * hidden), np.float32)
    if inputs[3] is not None:
        all_biases = inputs[3].value.numpy()
    spare = -hidden % USUAL_BLOCK

    def padded(values: np.ndarray) -> np.ndarray:
        """As [gate][hidden][the rest]."""
        return np.pad(values.reshape(gates, hidden, -1), ((0, 0), (0, spare), (0, 0)))

    def first_state(given: Expr | None, direction: int) -> Expr:
        if given is None:
            return relax.const(np.zeros((1, rows, hidden + spare), np.float32))
        state = emit(op.strided_slice(swapped(given), [0], [direction], [direction + 1]))
        return emit(op.nn.pad(state, [0, 0, 0, 0, 0, spare])) if spare else state

    def run(direction: int) -> list[Expr]:
        """Each step's hidden state, the last one, and the last cell."""
        early, late = (padded(bias)[..., 0] for bias in np.split(all_biases[direction], 2))
        reset_bias = late[-1].copy()
        if kind == "GRU":
            late[-1] = 0
        weights = padded(all_weights[direction]).reshape(gates * (hidden + spare), -1)
        product = emit(op.matmul(source, relax.const(np.ascontiguousarray(weights.T))))
        terms = emit(op.add(product, relax.const((early + late).ravel())))
        states = emit(op.concat([first_state(inputs[index], direction) for index in (5, 6)], 0))
        recurrent = np.pad(padded(all_recurrent[direction]), ((0, 0), (0, 0), (0, spare)))
        backwards = direction == 1 or attrs.get("direction") == b"reverse"
        loop = Recurrence(kind, steps, rows, hidden + spare, backwards)
        result = emit(loop.call(terms, states, relax.const(recurrent), relax.const(reset_bias)))
        spans = (0, steps), (0 if backwards else steps - 1, 1), (loop.last_cell, 1)
        return [
            emit(op.strided_slice(result, [0, 2], [first, 0], [first + count, hidden]))
            for first, count in spans
        ]

    def joined(parts: list[Expr], axis: int) -> Expr:
        return emit(op.concat(parts, axis)) if parts[1:] else parts[0]

    sequences, *lasts = zip(*map(run, range(directions)), strict=True)
    whole = joined([emit(op.reshape(part, [steps, 1, rows, hidden])) for part in sequences], 1)
    whole = emit(op.permute_dims(whole, [2, 0, 1, 3])) if is_batch_first else whole
    return relax.Tuple([whole, *(swapped(joined(list(parts), 0)) for parts in lasts)])
