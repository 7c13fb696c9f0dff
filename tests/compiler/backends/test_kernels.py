"""Seeded property tests: any shape, with any of its choices, matches an independent reference."""

import numpy as np
import pytest

from helpers.compiling import Compiled
from helpers.graphs import Builder, exact_convolution, reference
from helpers.shapes import KINDS, any_choice, draw_convolution


def check_float_convolution(machine, kind, rng):
    shape, weight_shape, attributes = draw_convolution(rng, kind)
    x, weights = rng.standard_normal(shape, np.float32), rng.standard_normal(weight_shape)
    bias = rng.standard_normal(weight_shape[0])
    total = exact_convolution(x.astype(np.float64), weights, **attributes) + bias[:, None, None]
    skip = rng.standard_normal(total.shape, np.float32)
    g = Builder()
    y = g(
        "Relu",
        g("Add", g("Conv", g.input(shape), weights, bias, **attributes), g.input(skip.shape)),
    )
    # A padded reader makes the kernel write a halo, which this one then reads.
    y = g("AveragePool", y, kernel_shape=[2, 2], pads=[1] * 4, count_include_pad=1)
    compiled = Compiled(g.model(y), machine, choose=any_choice(rng, kind))
    quarter = np.full((total.shape[1], 1, 2, 2), 0.25)
    expected = exact_convolution(
        np.maximum(total + skip, 0), quarter, pads=[1] * 4, group=len(quarter)
    )
    np.testing.assert_allclose(compiled(x, skip), expected, atol=1e-4 * abs(total).max())
    assert compiled.count("TVM's") == 0


def check_integer_convolution(machine, kind, rng, weights_kind):
    shape, weight_shape, attributes = draw_convolution(rng, kind)
    dtype = str(rng.choice(["uint8", "int8"]))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    zero = int(rng.integers(low, high + 1))
    x = rng.choice([low, high], shape) if rng.random() < 0.5 else rng.integers(low, high + 1, shape)
    weights, weight_zero, weight_type = {
        "extreme": (rng.choice([-128, 127], weight_shape), 0, "int8"),
        "paired": (rng.choice([-64, -17, 0, 40, 64], weight_shape), 0, "int8"),
        "offset": (rng.integers(0, 256, weight_shape), int(rng.integers(0, 256)), "uint8"),
    }[weights_kind]
    g = Builder()
    source = g.dequantize(g.input(shape, dtype), 1.0, zero, dtype)
    y = g("Conv", source, g.dequantize(weights, 1.0, weight_zero, weight_type), **attributes)
    compiled = Compiled(g.model(y), machine, choose=any_choice(rng, kind))
    expected = exact_convolution(x - zero, weights - weight_zero, **attributes)
    np.testing.assert_array_equal(compiled(x.astype(dtype)), expected.astype(np.float32))
    assert compiled.is_all_integer


@pytest.mark.parametrize("kind", KINDS)
def test_float_convolution(machine, kind):
    seed = [*machine.cpu.encode(), KINDS.index(kind)]
    check_float_convolution(machine, kind, np.random.default_rng(seed))


@pytest.mark.parametrize("weights", ["extreme", "paired", "offset"])
@pytest.mark.parametrize("kind", KINDS)
def test_integer_sums_are_exact(machine, kind, weights):
    rng = np.random.default_rng([len(weights), ord(weights[0]), KINDS.index(kind)])
    check_integer_convolution(machine, kind, rng, weights)


@pytest.mark.parametrize("is_integer", [False, True])
@pytest.mark.parametrize("seed", range(16))
def test_pooling(seed, is_integer):
    rng, g = np.random.default_rng(seed), Builder()
    size = rng.integers(1, 8 if seed % 4 == 3 else 4, 2)
    attributes = {
        "kernel_shape": size.tolist(),
        "strides": rng.integers(1, size + 1).tolist(),
        "pads": rng.integers(0, size // 2 + 1, (2, 2)).ravel().tolist(),
        "ceil_mode": int(rng.integers(2)),
    }
    if seed % 2:
        attributes["count_include_pad"] = int(rng.integers(2))
    else:
        attributes["dilations"] = rng.integers(1, 3, 2).tolist()
    shape = [2, int(rng.integers(1, 40)), *rng.integers(2 * size, 2 * size + 9)]
    x = g.input(shape)
    source = g.round_trip(x, 0.05, 170) if is_integer else x
    model = g.model(g("AveragePool" if seed % 2 else "MaxPool", source, **attributes))
    # Negative values show a padding of zeros that should never win.
    values = rng.standard_normal(shape, np.float32) - 2
    compiled = Compiled(model)
    np.testing.assert_allclose(compiled(values), reference(model, values)[0], atol=1e-5)
    assert compiled.count("(uint8 to") == is_integer and compiled.count("TVM's") == 0


@pytest.mark.parametrize("shape", [[37], [1, 512], [5, 33], [2, 7, 100]])
def test_dense_layers_of_any_rank(machine, shape):
    rng, g = np.random.default_rng(0), Builder()
    matrix, bias = rng.integers(-128, 128, (shape[-1], 21)), rng.integers(-9, 9, 21)
    x = g.dequantize(g.input(shape, "uint8"), 1.0, 7)
    model = g.model(g("Add", g("MatMul", x, g.dequantize(matrix, 1.0, dtype="int8")), bias))
    values, compiled = rng.integers(0, 256, shape), Compiled(model, machine)
    np.testing.assert_array_equal(compiled(values.astype(np.uint8)), (values - 7) @ matrix + bias)
    assert compiled.is_all_integer and compiled.count("TVM's") == 0


def test_one_dimensional_convolution_and_pooling():
    rng, g = np.random.default_rng(0), Builder()
    y = g("Conv", g.input([2, 6, 50]), rng.normal(size=(20, 6, 5)), np.arange(20), pads=[1, 3])
    y = g("MaxPool", g("Relu", y), kernel_shape=[3], strides=[2], pads=[1, 0])
    model, x = g.model(g("GlobalAveragePool", y)), rng.standard_normal((2, 6, 50), np.float32)
    compiled = Compiled(model)
    np.testing.assert_allclose(compiled(x), reference(model, x)[0], rtol=1e-5)
    assert compiled.count("TVM's") == 0


def test_relu_and_max_pooling_keep_nan_and_infinity(machine):
    g = Builder()
    x = g.input([1, 1, 1, 8])
    pooled = g("MaxPool", x, kernel_shape=[1, 2], strides=[1, 2])
    model = g.model(g("Relu", pooled))
    values = np.array([np.nan, 1, 1, np.nan, np.inf, -np.inf, -3, -2], np.float32)
    got = Compiled(model, machine)(values.reshape(1, 1, 1, 8)).ravel()
    np.testing.assert_array_equal(got, [np.nan, np.nan, np.inf, 0])
