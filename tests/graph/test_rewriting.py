"""The rewriter that every change of an ONNX graph goes through."""

import numpy as np
import pytest

from bitsweep.graph.rewriting import array_of, rewrite
from helpers.graphs import Builder, reference

X = np.arange(-3, 3, dtype=np.float32).reshape(1, 6)


def operators(model):
    return [node.op_type for node in model.graph.node]


def test_a_rule_keeps_the_values_and_the_names_of_outputs():
    g = Builder()
    first = g("Sub", g.input([1, 6]), 2.0)
    model = g.model(first, g("Sub", first, "input0"))

    def add_negative(op):
        if (value := array_of(op.inputs[1])) is not None:
            return op("Add", op.inputs[0], -value)

    result = rewrite(model, {"Sub": add_negative})
    assert operators(result) == ["Add", "Sub"] and len(result.graph.initializer) == 1
    assert [each.name for each in result.graph.output] == ["sub0", "sub1"]
    np.testing.assert_array_equal(reference(result, X), [X - 2, np.full_like(X, -2)])


def test_what_a_rule_adds_is_not_matched_again():
    g = Builder()
    model = g.model(g("Neg", g.input([1, 6])))
    result = rewrite(model, {"Neg": lambda op: op("Neg", op("Neg", *op.again(op.inputs[0])))})
    assert operators(result) == ["Neg"] * 3


def test_a_rule_that_declines_leaves_nothing_behind():
    g = Builder()
    model = g.model(g("Abs", g("Neg", g.input([1, 6]))))

    def declines(op):
        op("Add", op.inputs[0], np.float32(1))

    assert rewrite(model, {"Neg": declines}) is model
    result = rewrite(model, {"Neg": declines, "Abs": lambda op: op("Relu", op.inputs[0])})
    assert operators(result) == ["Neg", "Relu"] and not result.graph.initializer


@pytest.mark.parametrize("seed", range(10))
def test_any_graph_keeps_its_values(seed):
    rng, g = np.random.default_rng(seed), Builder()
    values = [g.input([1, 6])]
    for _ in range(12):
        a, b = (values[i] for i in rng.integers(len(values), size=2))
        values.append(g(rng.choice(["Sub", "Min", "Add"]), a, b))
    model = g.model(*dict.fromkeys([values[-1], values[rng.integers(1, 12)]]))
    rules = {
        "Sub": lambda op: op("Add", op.inputs[0], op("Neg", op.inputs[1])),
        "Min": lambda op: op("Neg", op("Max", *(op("Neg", each) for each in op.node.inputs))),
    }
    result = rewrite(model, rules)
    assert not {*rules} & {*operators(result)}
    np.testing.assert_array_equal(reference(result, X), reference(model, X))
