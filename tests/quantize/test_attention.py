"""Which attention blocks are rounded, and what that costs."""

import numpy as np
import onnx
import pytest

from bitsweep.quantize.bit_config import FLOAT
from bitsweep.quantize.state import QuantizerState
from bitsweep.support.numerics import relative_error
from helpers.data import export, inputs_for
from helpers.graphs import Builder, attention, reference
from helpers.precisions import INT8, bundled, quantized


def joint_projection(shows_probabilities=False):
    """One layer writes all three, and its queries are far larger than its keys and values."""
    rng, g, tokens, heads, size = np.random.default_rng(0), Builder(), 200, 2, 16
    width = heads * size
    weights = rng.normal(0, width**-0.5, (width, 3 * width)) * np.repeat([30, 0.02, 0.1], width)
    joint = g("MatMul", g.input(["N", tokens, width]), weights)
    parted = g("Reshape", joint, g.constant([-1, tokens, 3, heads, size], "int64"))
    stacked = g("Transpose", parted, perm=[2, 0, 3, 1, 4])
    query, key, value = (g("Gather", stacked, g.constant(i, "int64")) for i in range(3))
    scores = g("MatMul", g("Mul", query, size**-0.5), g("Transpose", key, perm=[0, 1, 3, 2]))
    shares = g("Softmax", scores)
    return g.model(g("MatMul", shares, value), *[shares][:shows_probabilities])


def rounded_blocks(model):
    return sum(node.op_type == "Round" for node in model.graph.node)


@pytest.mark.parametrize("source", [attention(), joint_projection()], ids=["apart", "joint"])
def test_it_adds_little_error(source, tmp_path):
    (model, x), (plain, _) = (
        quantized(source, tmp_path / str(rounds), bundled("int8", attention=rounds))
        for rounds in (True, False)
    )
    assert (rounded_blocks(model), rounded_blocks(plain)) == (1, 0)
    want, got, before = (reference(graph, x)[0] for graph in (source, model, plain))
    assert relative_error(got, want) < relative_error(before, want) + 0.02


def test_probabilities_that_are_an_output_stay_exact(tmp_path):
    assert not rounded_blocks(quantized(joint_projection(True), tmp_path, INT8)[0])


def test_a_projection_in_float_leaves_its_whole_block_so(tmp_path):
    source = attention()
    path, info = export(source, tmp_path)
    state = QuantizerState(onnx.load(path), inputs_for(info, count=2), INT8, 1)
    (block,) = state.placement.attention
    parameters = state.parameters(state.configs() | {block.projections[1].name: FLOAT})
    assert not parameters.probabilities and parameters.activations.keys().isdisjoint(block.tensors)
