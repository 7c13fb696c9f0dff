"""Kernels of several stages give what their stages give apart, and a fault in any is caught."""

from dataclasses import asdict

import numpy as np
import pytest

from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.backend import Cpu
from bitsweep.compiler.backends.cpu.ops import stages
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.pipeline import plan_kernels
from bitsweep.support.errors import BitsweepError
from bitsweep.tuning.bench import Bench
from bitsweep.tuning.generator_task import generator_tasks
from helpers.compiling import Compiled, Machine, context_of, imported, pass_list
from helpers.data import export
from helpers.graphs import Builder, reference
from helpers.precisions import INT8
from helpers.verifying import Row

DIRECT = [name for name in pass_list("tuned") if name != "use_winograd"]


@pytest.fixture
def eager(monkeypatch):
    """Fuses whatever can be, however small."""
    monkeypatch.setattr(costs, "BARRIER", 1e9)
    monkeypatch.setattr(costs, "FEWEST_FUSED_VALUES", 0)
    monkeypatch.setattr(costs, "MOST_IMBALANCE", 2)


def inverted_residual(shape, wide):
    rng, g, narrow = np.random.default_rng(0), Builder(), shape[1]
    x = g("Neg", g.input(shape))

    def conv(source, *size, **window):
        weights = rng.normal(0, np.prod(size[1:]) ** -0.5, size)
        return g("Conv", source, weights, rng.normal(0, 0.1, size[0]), **window)

    y = g("Relu", conv(x, wide, narrow, 1, 1))
    y = g("Relu", conv(y, wide, 1, 3, 3, group=wide, pads=[1] * 4))
    return g.model(g("Add", conv(y, narrow, wide, 1, 1), x))


def random_chain(rng, is_integer, batch):
    """Small whole numbers keep every sum exact, so no rounding can differ from the reference's."""
    g, channels = Builder(), int(rng.choice([3, 20]))
    shape = [batch, channels, *rng.integers(16, 24, 2)]

    def stored(x):
        return g.round_trip(x, 4.0, int(rng.integers(1, 200))) if is_integer else x

    x = stored(g.input(shape))
    for _ in range(3):
        is_depthwise, size = channels > 3 and rng.random() < 0.5, rng.integers(1, 4, 2)
        outputs = channels if is_depthwise else int(rng.integers(5, 40))
        weights = 16 * rng.integers(-2, 3, (outputs, 1 if is_depthwise else channels, *size))
        window = {
            "strides": rng.integers(1, np.minimum(size, 2) + 1).tolist(),
            "dilations": rng.integers(1, 3, 2).tolist(),
            "pads": rng.integers(0, size, (2, 2)).ravel().tolist(),
            "group": channels if is_depthwise else 1,
        }
        weights = g.dequantize(weights, 1 / 16, 0, "int8") if is_integer else weights / 16
        x, channels = stored(g("Clip", g("Conv", x, weights, **window), -99.0, 99.0)), outputs
    # A padded reader makes the last stage write a halo.
    x = g("AveragePool", x, kernel_shape=[2, 2], pads=[1] * 4, count_include_pad=1)
    return g.model(x), rng.integers(-9, 10, shape)


@pytest.mark.parametrize("seed", range(8))
def test_any_chain_of_convolutions(eager, seed):
    rng = np.random.default_rng(seed)
    model, x = random_chain(rng, is_integer=seed % 2, batch=1 + seed % 3)
    machine = Machine("x86-64") if seed > 5 else Machine()

    def choose(choices):
        return choices[-1 if choices[0].algorithm == "stages" and seed < 4 else 0]

    compiled = Compiled(model, machine, DIRECT, choose, batch=len(x))
    x = x.astype(np.float32)
    np.testing.assert_allclose(compiled(x), reference(model, x)[0], atol=1e-3)
    assert [work.layers for work in compiled.context.work.values() if work.operations] == [3]


def test_a_gate_and_a_concatenation_are_stages_of_the_layer_that_reads_them(eager):
    rng, g = np.random.default_rng(0), Builder()
    y = g("Conv", g.input([2, 8, 7, 9]), rng.normal(size=(24, 8, 1, 1)))
    gated = g("Mul", y, g("Sigmoid", g("GlobalAveragePool", y)))
    narrow = g("Conv", gated, rng.normal(size=(10, 24, 1, 1)))
    joined = g("Conv", g("Concat", y, narrow, axis=1), rng.normal(size=(5, 34, 1, 1)))
    model, x = g.model(joined), rng.standard_normal((2, 8, 7, 9), np.float32)
    compiled = Compiled(model, batch=2)
    np.testing.assert_allclose(compiled(x), reference(model, x)[0], atol=1e-3)
    assert compiled.count("elementwise_24to24_conv") == compiled.count("concat_2into34_conv") == 1


@pytest.mark.parametrize(
    ("size", "threads", "is_fused"), [(56, 2, True), (56, 1, True), (56, 16, True), (14, 64, False)]
)
def test_it_fuses_large_images_and_leaves_no_threads_idle(size, threads, is_fused):
    context = context_of(Machine("cascadelake"), "O3")
    context.backend = Cpu(context.backend.machine, threads, 16)
    planned = plan_kernels(imported(inverted_residual([1, 24, size, size], 144)), context)
    chunks = [
        call.choice.chunks
        for call in KernelCall.all_in(Graph(planned))
        if call.choice.algorithm == "stages"
    ]
    assert [count % threads for count in chunks] == ([0] if is_fused else [])


@pytest.mark.parametrize("precision", [None, INT8], ids=["fp32", "int8"])
def test_the_check_passes_it_but_not_with_one_wrong_weight_in_any_stage(
    eager, monkeypatch, tmp_path, precision
):
    shapes = {"input0": ["1..3", 16, 12, 12]} if precision else {}
    files = export(inverted_residual(["N", 16, 12, 12], 48), tmp_path, shapes)
    row = Row(files, tmp_path, precision).compile()
    result = row.verify()
    assert "stages" in (tmp_path / "compile.json").read_text()
    assert result["confirmed_results"] == result["kernel_results"]
    arguments = stages.RowPipeline.arguments
    for stage in range(3):

        def faulty(algorithm, kernel, choice, data, stage=stage):
            weights = [tensor.copy() for tensor in data.weights]
            first = weights[stage].reshape(-1)
            first[5] += (-1 if first[5] > 0 else 1) if precision else 0.01
            return arguments(algorithm, kernel, choice, data._replace(weights=weights))

        monkeypatch.setattr(stages.RowPipeline, "arguments", faulty)
        with pytest.raises(BitsweepError, match="its kernel conv1x1s1_16to48_depthwise"):
            row.compile().verify()


def test_the_tuner_measures_other_divisions_of_a_fused_kernel(eager):
    context = context_of()
    planned = plan_kernels(imported(inverted_residual([1, 16, 12, 12], 48)), context)
    (task,) = generator_tasks(Graph(planned), Bench(context)).values()
    other = task.choices[-1]
    assert other.algorithm == "stages" and other != task.rule
    assert all(task.measure([other]))
    assert context.backend.stored_choice(asdict(other)) == other
