"""Depthwise windows of every shape that dot products cover differently, and SiLU's folded gain."""

import numpy as np
import pytest
from scipy.special import expit

from helpers.compiling import Compiled
from helpers.graphs import Builder, exact_convolution


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "width"),
    [
        (2, 1, 1, 1),
        (3, 1, 1, 15),
        (3, 2, 1, 13),
        (3, 3, 1, 17),
        (4, 1, 1, 6),
        (5, 1, 1, 7),
        (5, 2, 1, 21),
        (5, 1, 2, 11),
        (7, 1, 1, 9),
        (15, 1, 1, 5),
    ],
)
def test_integer_sums_are_exact(size, stride, dilation, width):
    rng, g = np.random.default_rng([size, stride]), Builder()
    x, weights = rng.integers(0, 256, (2, 21, 5, width)), rng.integers(-128, 128, (21, 1, 3, size))
    pads = [1, size // 2 * dilation] * 2
    window = {"strides": [1, stride], "dilations": [1, dilation], "pads": pads, "group": 21}
    source = g.dequantize(g.input(x.shape, "uint8"), 1.0, 77)
    model = g.model(g("Conv", source, g.dequantize(weights, 1.0, 0, "int8"), **window))
    expected = exact_convolution(x - 77, weights, **window)
    np.testing.assert_array_equal(Compiled(model)(x.astype(np.uint8)), expected)


@pytest.mark.parametrize("lowest", [0.0, 1e-30, -2.0])
def test_any_gain_may_follow_silu(lowest):
    """The last layer would spread a NaN from the spare lanes."""
    rng, g = np.random.default_rng(0), Builder()
    x = 30 * rng.standard_normal((1, 18, 3, 7), np.float32)
    gain = np.linspace(lowest, 3, 18).reshape(18, 1, 1)
    y = g("Conv", g.input(x.shape), np.ones((18, 1, 1, 1)), group=18)
    y = g("Mul", g("Mul", y, g("Sigmoid", y)), gain)
    got = Compiled(g.model(g("Conv", y, np.ones((2, 9, 1, 1)), group=2)))(x)
    expected = (x * expit(x) * gain).reshape(1, 2, 9, 3, 7).sum(axis=2)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-4)
