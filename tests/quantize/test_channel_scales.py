"""Activations with a scale for each channel, against the float model in ONNX Runtime."""

import numpy as np
import pytest

from bitsweep.quantize.sensitivity.output_parts import OutputParts
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference
from helpers.precisions import INT8, bundled, quantize, quantized

CHANNELS = 16
PER_TENSOR = bundled("int8", activations={"bits": 8})


def depthwise(g, rng, x):
    weights = rng.normal(0, 0.3, (CHANNELS, 1, 3, 3))
    return g("Conv", x, weights, group=CHANNELS, pads=[1] * 4)


def pooled(g, rng, x):
    return depthwise(g, rng, g("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))


def averaged(g, rng, x):
    return depthwise(g, rng, g("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]))


def gated(g, rng, x):
    squeezed = g("Conv", g("GlobalAveragePool", x), rng.normal(0, 1e-3, (CHANNELS, CHANNELS, 1, 1)))
    return depthwise(g, rng, g("Mul", x, g("Sigmoid", squeezed)))


def shortcut(g, rng, x):
    return depthwise(g, rng, g("Add", depthwise(g, rng, x), x))


def joined(g, rng, x):
    both = g("Concat", x, g("Relu", depthwise(g, rng, x)), axis=1)
    weights = np.zeros((CHANNELS, 2, CHANNELS, 1, 1))
    weights[np.arange(CHANNELS), :, np.arange(CHANNELS)] = 1
    return g("Conv", both, weights.reshape(CHANNELS, -1, 1, 1))


def uneven(block, seed):
    """The block works on channels of very different sizes, which are evened out after it."""
    rng, g = np.random.default_rng(seed), Builder()
    sizes = rng.permutation(np.geomspace(1, 300, CHANNELS))[:, None, None]
    weights = rng.normal(0, 0.5, (CHANNELS, 4, 1, 1)) * sizes[..., None]
    x = block(g, rng, g("Relu", g("Conv", g.input([1, 4, 12, 12]), weights)))
    return g.model(g("Tanh", g("Div", x, 3 * sizes)))


@pytest.mark.parametrize(
    ("seed", "block"), list(enumerate([depthwise, pooled, averaged, gated, shortcut, joined]))
)
def test_quiet_channels_survive_beside_loud_ones(tmp_path, seed, block):
    source = uneven(block, seed)
    x = np.random.default_rng(9).standard_normal((1, 4, 12, 12), np.float32)
    (ours, _), (plain, _) = (quantized(source, tmp_path, each, 32) for each in (INT8, PER_TENSOR))
    exact, rounded = reference(source, x), reference(ours, x)
    assert relative_error(rounded, exact) < 0.04
    assert relative_error(reference(plain, x), exact) > 0.2
    compiled = Compiled(ours)
    assert compiled.is_all_integer and relative_error([compiled(x)], rounded) < 0.005
    assert len(compiled.operators) == len(Compiled(plain).operators)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("step", [1, -1])
def test_boxes_in_pixels_do_not_hide_the_noise_of_the_scores(axis, step):
    rng = np.random.default_rng(0)
    boxes, scores = rng.uniform(0, 600, (1, 4, 50)), rng.uniform(0, 1, (1, 7, 50))

    def head(scores):
        return [np.moveaxis(np.concatenate([boxes, scores][::step], axis=1), 1, axis)]

    parts = OutputParts()
    parts.add(head(scores))
    changes = parts.changes(head(0 * scores), head(scores))
    assert parts.ratio(np.array(changes)) == pytest.approx(0.5)


def test_no_scale_lies_along_a_dynamic_axis(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    x = g.input([1, "length", 2, 4], name="x")
    position = g("CumSum", g("Add", g("Mul", x, 0), 1), g.constant(1, "int64"))
    heads = g("Mul", x, g("Pow", position, 3))
    joined = g("Reshape", heads, g.constant([1, -1, 8], "int64"))
    source = g.model(g("MatMul", joined, rng.normal(size=(8, 8))), g("Neg", heads))
    path, info = export(source, tmp_path, {"x": [1, "1..12", 2, 4]})
    model = quantize(path, inputs_for(info, "calibration", count=8))
    short = np.float32(rng.normal(size=(1, 5, 2, 4)))
    assert reference(model, short)[0].shape == (1, 5, 8)
