"""Attention and recurrence are tuned as any other kernel is."""

import numpy as np
import onnx
import pytest

from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.pipeline import lower_operators, plan_kernels
from bitsweep.tuning.bench import Bench
from bitsweep.tuning.generator_task import generator_tasks
from helpers.compiling import context_of, imported
from helpers.graphs import Builder, attention


def lstm():
    rng, g = np.random.default_rng(0), Builder()
    weights = [g.constant(rng.normal(0, 0.2, (1, 4 * 32, inputs))) for inputs in (7, 32)]
    inputs = [g.input([3, 4, 7]), *weights]
    g.nodes.append(onnx.helper.make_node("LSTM", inputs, ["every"], hidden_size=32))
    return g.model("every")


@pytest.mark.parametrize(
    ("model", "algorithm"), [(lambda: attention(13, 1), "attention"), (lstm, "recurrence")]
)
def test_another_choice_gives_the_same_result_and_is_compiled(model, algorithm):
    context = context_of()
    planned = plan_kernels(imported(model()), context)
    tasks = generator_tasks(Graph(planned), Bench(context)).values()
    (task,) = (task for task in tasks if task.rule.algorithm == algorithm)
    other = task.choices[-1]
    assert other != task.rule and all(task.measure([other]))
    context.tuned = {task.key: other}
    lower_operators(planned, context)
    (work,) = (work for work in context.work.values() if work.algorithm == algorithm)
    assert ", ".join(other.details()) in work.implementation
