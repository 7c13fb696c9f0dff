"""AMX's machine code gives the sums that NumPy does."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from bitsweep.results.model import SizeRange
from helpers.amx import AMX, tiles  # noqa: F401
from helpers.compiling import Compiled
from helpers.graphs import Builder, exact_convolution

pytestmark = pytest.mark.usefixtures("tiles")

LAYERS = {
    "shared padding": ((2, 80, 5, 7), (32, 80, 3, 3), {"pads": [1] * 4}),
    "pointwise": ((1, 128, 6, 9), (48, 128, 1, 1), {}),
    "strided": ((2, 37, 9, 8), (64, 37, 3, 2), {"strides": [2, 3], "pads": [1, 0, 2, 1]}),
    "dilated": ((1, 16, 11, 12), (20, 16, 2, 3), {"strides": [2, 1], "dilations": [3, 2]}),
    "three channels": ((1, 3, 12, 14), (32, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "grouped": ((1, 192, 4, 5), (96, 64, 1, 3), {"group": 3, "pads": [0, 2, 0, 1]}),
}


def some_tiling(seed):
    def choose(choices):
        packed = [choice for choice in choices if choice.algorithm == "packed GEMM"] or choices
        return packed[np.random.default_rng(seed).integers(len(packed))]

    return choose


def as_bfloats(g, value):
    return g("Cast", g("Cast", value, to=onnx.TensorProto.BFLOAT16), to=onnx.TensorProto.FLOAT)


def bfloat_weights(g, values):
    return g("Cast", g.constant(values, ml_dtypes.bfloat16), to=onnx.TensorProto.FLOAT)


def rounded(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float64)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(LAYERS)))
def test_int8_sums_are_exact(seed, name):
    (shape, filters, window), rng, g = LAYERS[name], np.random.default_rng(seed), Builder()
    largest = 8 if seed % 3 == 2 else 128
    x = rng.integers(-3, 253, shape).astype(np.float32)
    weights = rng.integers(-largest, largest, filters)
    source = g.round_trip(g.input(shape), 1.0, 3)
    model = g.model(g("Conv", source, g.dequantize(weights, 1.0, 0, "int8"), **window))
    compiled = Compiled(model, AMX, choose=some_tiling(seed), batch=shape[0])
    assert compiled.count("int8 tiles") == 1
    np.testing.assert_array_equal(compiled(x), exact_convolution(x, weights, **window))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(LAYERS)))
def test_bf16_sums_are_those_of_the_rounded_operands(seed, name):
    (shape, filters, window), rng, g = LAYERS[name], np.random.default_rng(seed), Builder()
    x, weights = (rng.normal(size=size).astype(np.float32) for size in (shape, filters))
    model = g.model(g("Conv", as_bfloats(g, g.input(shape)), bfloat_weights(g, weights), **window))
    compiled = Compiled(model, AMX, choose=some_tiling(seed + 10), batch=shape[0])
    assert compiled.count("bfloat16 tiles") == 1
    expected = exact_convolution(rounded(x), rounded(weights), **window)
    np.testing.assert_allclose(compiled(x), expected, atol=1e-4)


def dense(rows, weights):
    g = Builder()
    source = g.round_trip(g.input([rows, len(weights)]), 1.0)
    return g.model(g("MatMul", source, g.dequantize(weights, 1.0, 0, "int8")))


def test_any_number_of_rows_is_exact():
    rng = np.random.default_rng(0)
    weights = rng.integers(-128, 128, (200, 96))
    ranges = {"N": SizeRange(low=1, usual=40, high=300)}
    compiled = Compiled(dense("N", weights), AMX, ranges=ranges)
    assert compiled.count("int8 tiles") == 1
    for rows in (1, 31, 33, 300):
        x = rng.integers(0, 256, (rows, 200)).astype(np.float32)
        np.testing.assert_array_equal(compiled(x), x @ weights)


@pytest.mark.parametrize(("rows", "first"), [(1, "direct"), (2, "direct"), (64, "packed GEMM")])
def test_few_rows_keep_the_vectors_and_the_tuner_is_offered_both(rows, first):
    offered = []

    def choose(choices):
        offered.extend(choice.algorithm for choice in choices)
        return choices[0]

    model = dense(rows, np.random.default_rng(0).integers(-128, 128, (512, 256)))
    Compiled(model, AMX, choose=choose, batch=rows)
    assert offered[0] == first
    assert {"direct", "packed GEMM"} == set(offered[:2])
