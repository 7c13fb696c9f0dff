"""Recurrent layers as a loop in one kernel, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from bitsweep.compiler.ir.recurrence import GATES
from bitsweep.graph.rewrites.recurrent import unroll
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled, Machine
from helpers.graphs import Builder, reference
from helpers.verifying import Row


def layer(kind, steps, rows, hidden, direction="forward", has_states=True, size=1.0):
    rng, g, inputs = np.random.default_rng(steps), Builder(), 7
    sides, width = 1 + (direction == "bidirectional"), GATES[kind] * hidden
    weights = [rng.normal(0, count**-0.5, (sides, width, count)) for count in (inputs, hidden)]
    constants = map(g.constant, [*weights, rng.normal(0, 0.3 * size, (sides, 2 * width))])
    count = 1 + (kind == "LSTM")
    shapes = [(steps, rows, inputs), *[(sides, rows, hidden)] * count * has_states]
    source, *states = map(g.input, shapes)
    outputs = ["every", "last", "cell"][: 1 + count]
    more = {"linear_before_reset": 1} if kind == "GRU" else {}
    node = onnx.helper.make_node(kind, [source, *constants, "", *states], outputs, **more)
    for name, value in {"hidden_size": hidden, "direction": direction}.items():
        node.attribute.append(onnx.helper.make_attribute(name, value))
    g.nodes.append(node)
    return g.model(*outputs), [size * rng.standard_normal(each, np.float32) for each in shapes]


@pytest.mark.parametrize(
    ("kind", "steps", "rows", "hidden", "direction", "cpu"),
    [
        ("LSTM", 5, 1, 200, "bidirectional", "host"),
        ("LSTM", 4, 7, 21, "forward", "x86-64"),
        ("GRU", 6, 4, 130, "reverse", "host"),
        ("GRU", 1, 2, 16, "bidirectional", "host"),
        ("RNN", 3, 3, 40, "bidirectional", "host"),
    ],
)
def test_every_output_with_given_first_states(kind, steps, rows, hidden, direction, cpu):
    model, inputs = layer(kind, steps, rows, hidden, direction)
    compiled = Compiled(model, Machine(cpu), batch=steps)
    assert compiled.count("a loop over") == 1 + (direction == "bidirectional")
    for got, want in zip(compiled(*inputs), reference(model, *inputs), strict=True):
        assert relative_error([got], [want]) < 2e-6


def test_small_values_keep_their_digits():
    model, (x,) = layer("RNN", 1, 1, 16, has_states=False, size=1e-6)
    weights, _, biases = (onnx.numpy_helper.to_array(each)[0] for each in model.graph.initializer)
    expected = np.tanh(x[0] @ weights.T + biases.reshape(2, -1).sum(axis=0))
    assert relative_error([Compiled(model)(x)[1][0]], [expected]) < 1e-6


def test_only_unrolling_limits_the_steps(tmp_path):
    model, _ = layer("LSTM", 1100, 1, 16, has_states=False)
    assert Row(model, tmp_path, batch=1100).compile().verify()["method"] == "kernels"
    with pytest.raises(BitsweepError, match="1100 steps, and at most 1024 can be unrolled"):
        unroll(model)
