"""Optional inputs and outputs that have an empty name, beside channels of very different ranges."""

import numpy as np

from bitsweep.quantize.activations.placement import first_and_last
from helpers.graphs import Builder
from helpers.int8_properties import require_same_without_rounding, require_verified


def uneven(g):
    """A tensor that gets a scale for each channel, and the layer that is the reason."""
    gains = np.geomspace(0.01, 10, 16).reshape(-1, 1, 1, 1)
    rng = np.random.default_rng(0)
    x = g("Conv", g.input(["N", 8, 6, 6]), rng.normal(size=(16, 8, 1, 1)) * gains, "")
    return x, g("Conv", x, rng.normal(size=(16, 1, 3, 3)) / gains, "", group=16)


def whole(g, *values):
    return g.constant(values, "int64")


def with_outputs(g, before, after):
    """Gives the last node so many absent outputs around its own."""
    (name,) = g.nodes[-1].output
    g.nodes[-1].output[:] = [*[""] * before, name, *[""] * after]
    return name


def readers(g, x):
    """Each one's result."""
    rng = np.random.default_rng(1)
    larger = g("Resize", x, "", [1, 1, 2, 2])
    yield g("Resize", x, "", "", whole(g, 9, 9), axes=[2, 3], mode="linear")
    yield g("Clip", x, "", 6.0)
    yield g("Pad", x, whole(g, 1, 1), "", whole(g, 2))
    yield g("Slice", x, whole(g, 0, 3), whole(g, 99, 9), "", whole(g, 1, 2))
    yield g("ReduceMean", x, "", noop_with_empty_axes=1)
    yield g("ReduceSum", x, "")
    yield g("Trilu", x, "")
    yield g("ConvTranspose", larger, rng.normal(size=(16, 4, 2, 2)), "")
    g("Dropout", x, "", "")
    yield g("Neg", with_outputs(g, 0, 1))
    g("MaxPool", x, kernel_shape=[2, 2])
    yield with_outputs(g, 0, 1)
    g("LayerNormalization", x, np.ones(6), "")
    yield g("MatMul", with_outputs(g, 0, 2), rng.normal(size=(6, 4)))
    pooled = g("Flatten", g("GlobalAveragePool", x))
    yield g("Gemm", pooled, rng.normal(size=(16, 4)), "")
    steps, state = g("Unsqueeze", pooled, whole(g, 0)), rng.normal(size=(1, 1, 4))
    weights = rng.normal(0, 0.2, (1, 16, 16)), rng.normal(size=(1, 16, 4))
    g("LSTM", steps, *weights, "", "", "", state, hidden_size=4)
    yield with_outputs(g, 1, 1)


def test_every_reader_keeps_its_absent_operands_through_int8(tmp_path):
    g = Builder()
    x, depthwise = uneven(g)
    model = g.model(depthwise, *readers(g, x), dtype="float32")
    quantized = require_same_without_rounding(model, tmp_path / "unrounded")
    gapped = [node for node in quantized.graph.node if "" in node.input]
    restoring = {node.op_type for node in gapped if "_restored" in node.input[0]}
    assert restoring >= {"Resize", "Clip", "Pad", "Slice"}
    require_verified(model, tmp_path / "int8", batch=1)


def test_an_absent_output_does_not_feed_an_absent_input():
    g = Builder()
    x, matrix = g.input([1, 2]), np.eye(2)
    early = g("MatMul", x, matrix)
    g("Dropout", early)
    with_outputs(g, 0, 1)
    first = g("MatMul", clipped := g("Clip", x, "", 1.0), matrix)
    last = g("MatMul", first, matrix)
    sources = {early: x, first: clipped, last: first}
    assert first_and_last(g.model(last).graph, sources) == {early, first, last}
