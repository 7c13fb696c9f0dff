"""Dense layers on activations that are quantized as the model runs, by row or as a whole."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from bitsweep.graph.rewrites.qoperators import to_qdq
from bitsweep.results.model import SizeRange
from helpers.compiling import Compiled
from helpers.cuda import Emulated, without_nvcc  # noqa: F401
from helpers.graphs import Builder, reference

ROWS = {"rows": SizeRange(low=1, high=40, usual=9)}


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5 * abs(expected).max())


def by_rows(rng, rows, inputs, outputs):
    g = Builder()
    x = g.input([1, rows, inputs])
    largest = g("ReduceMax", g("Abs", x), g.constant([-1], "int64"))
    scale = g("Clip", g("Div", largest, 127), 1e-30, 1e30)
    weights = g.dequantize(
        rng.integers(-127, 128, (inputs, outputs)), rng.uniform(0.01, 0.02, outputs), 0, "int8", 1
    )
    product = g("MatMul", g.round_trip(g("Div", x, scale), 1, 128), weights)
    return g.model(g("Relu", g("Add", g("Mul", product, scale), rng.normal(size=outputs))))


def rows_of_all_sizes(rng, rows, inputs):
    x = rng.normal(size=(1, rows, inputs)) * 10 ** rng.uniform(-2, 2, (rows, 1))
    x[0, 1:2] = 0
    return x.astype(np.float32)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 48), (13, 75, 37), ("rows", 96, 32)]
)
def test_a_scale_for_each_row_takes_three_kernels_and_integers(rows, inputs, outputs):
    rng = np.random.default_rng(inputs)
    model = by_rows(rng, rows, inputs, outputs)
    compiled = Compiled(model, ranges=ROWS if rows == "rows" else None)
    for count in (1, 7, 40) if rows == "rows" else (rows,):
        x = rows_of_all_sizes(rng, count, inputs)
        for got, expected in zip(compiled(x)[0], reference(model, x)[0][0], strict=True):
            assert_close(got, expected)
    assert compiled.is_all_integer
    assert [compiled.count(name) for name in ("row_max_abs", "elementwise", "dense")] == [1, 1, 1]
    assert not compiled.count("TVM's lowering")


@pytest.mark.usefixtures("without_nvcc")
def test_a_gpu_scales_the_rows_in_its_epilogue_too():
    rng = np.random.default_rng(0)
    model, x = by_rows(rng, 13, 64, 40), rows_of_all_sizes(rng, 13, 64)
    compiled = Emulated(model)
    for got, expected in zip(compiled(x)[0], reference(model, x)[0][0], strict=True):
        assert_close(got, expected)
    assert compiled.is_all_integer


@pytest.mark.parametrize("operator", ["Max", "Min"])
def test_a_rows_extreme_keeps_infinities_and_nan(operator):
    g, x = Builder(), np.random.default_rng(0).normal(size=(6, 41)).astype(np.float32)
    x[0], x[1], x[2, 40], x[3, 3], x[4] = -np.inf, np.inf, np.nan, np.nan, -abs(x[4])
    compiled = Compiled(g.model(g(f"Reduce{operator}", g.input([6, 41]), g.constant([1], "int64"))))
    np.testing.assert_array_equal(compiled(x), getattr(np, operator.lower())(x, 1, keepdims=True))
    assert compiled.count("row_") == 1


def float_layer(rng, rows):
    g = Builder()
    product = g("MatMul", g.input([1, rows, 80]), rng.normal(0.1, 1, (80, 50)))
    return g.model(g("Add", product, rng.normal(size=50)))


def fused_layer(rng, rows):
    g = Builder()
    weights = g.constant(rng.integers(0, 256, (80, 50)), "uint8")
    inputs = g.input([1, rows, 80]), weights, 0.01, g.constant(120, "uint8")
    return g.model(g.microsoft("DynamicQuantizeMatMul", *inputs), dtype="float32")


@pytest.mark.parametrize(
    ("form", "rows"), [("QInt8", 11), ("QUInt8", "rows"), ("by channel", 1), ("fused", 11)]
)
def test_onnx_runtimes_dynamic_quantization_runs_on_the_integer_kernels(form, rows, tmp_path):
    rng = np.random.default_rng(0)
    if form == "fused":
        model = onnx.shape_inference.infer_shapes(to_qdq(fused_layer(rng, rows)))
    else:
        quantization.quantize_dynamic(
            float_layer(rng, rows),
            tmp_path / "model.onnx",
            weight_type=quantization.QuantType["QInt8" if form == "QInt8" else "QUInt8"],
            per_channel=form == "by channel",
            # Without VNNI, the reference would saturate its sums of signed weights.
            reduce_range=form == "QInt8",
        )
        model = onnx.load(tmp_path / "model.onnx")
    compiled = Compiled(model, ranges=ROWS if rows == "rows" else None)
    normal = rng.normal(size=(1, 23 if rows == "rows" else rows, 80)).astype(np.float32)
    # With a range of 255 the scale is one, and every value is a tie.
    ties = np.resize(np.arange(-3, 9, dtype=np.float32) + 0.5, normal.shape)
    ties[0, 0, :2] = -101, 154
    for x in (normal, abs(normal), -abs(normal), 0 * normal, ties):
        assert_close(compiled(x), reference(model, x)[0])
    assert compiled.is_all_integer
    assert [compiled.count(name) for name in ("row_m", "elementwise", "dense")] == [2, 1, 1]
