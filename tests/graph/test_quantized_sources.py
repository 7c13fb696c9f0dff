"""Files that other tools quantized are compiled as they are."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from bitsweep.measure.artifact import Artifact
from bitsweep.measure.verify import verify
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import THREADS, Compiled
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference, residual_network
from helpers.stored import write_result

X = np.random.default_rng(0).standard_normal((2, 3, 20, 24), np.float32)


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self._batches = iter([{"input0": X}])

    def get_next(self):
        return next(self._batches, None)


def branching():
    rng, g = np.random.default_rng(0), Builder(opset=13)
    x = g("Conv", g.input(["N", 3, 20, 24]), rng.normal(0, 0.3, (16, 3, 3, 3)), rng.normal(size=16))
    x = g("Concat", g("Mul", x, g("Sigmoid", x)), g("LeakyRelu", x, alpha=0.2), axis=1)
    x = g("Flatten", g("AveragePool", x, kernel_shape=[9, 11], strides=[9, 11]))
    return g.model(g("Softmax", g("MatMul", x, rng.normal(0, 0.1, (128, 7)))))


def by_onnx_runtime(model, folder, **settings):
    # Unsigned weights, with which its integer kernels never saturate on any CPU.
    settings = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8, **settings}
    quantization.quantize_static(model, folder / "theirs.onnx", Reader(), **settings)
    return onnx.load(folder / "theirs.onnx")


def compiled_source(model, folder, batch=1):
    return Compiled(onnx.load(export(model, folder)[0]), batch=batch)


@pytest.mark.parametrize("network", [residual_network, branching])
@pytest.mark.parametrize(
    "settings",
    [
        {"quant_format": QuantFormat.QOperator},
        {
            "quant_format": QuantFormat.QOperator,
            "per_channel": True,
            "weight_type": QuantType.QInt8,
            "reduce_range": True,
        },
        {"activation_type": QuantType.QInt8, "weight_type": QuantType.QInt8, "per_channel": True},
        {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt4},
    ],
)
def test_onnx_runtimes_static_files(tmp_path, network, settings):
    theirs = by_onnx_runtime(network(), tmp_path, **settings)
    compiled = compiled_source(theirs, tmp_path, batch=2)
    assert relative_error([compiled(X)], reference(theirs, X)) < 0.015
    assert compiled.is_all_integer


def test_a_dynamically_quantized_file(tmp_path):
    path = tmp_path / "theirs.onnx"
    quantization.quantize_dynamic(residual_network(), path, weight_type=QuantType.QUInt8)
    got = compiled_source(onnx.load(path), tmp_path, batch=2)(X)
    assert relative_error([got], reference(onnx.load(path), X)) < 0.005


@pytest.mark.parametrize("opset", [10, 21])
def test_a_quantized_convolution_by_hand(tmp_path, opset):
    g = Builder(opset)
    x = g.input([1, 1, 1, 1], "uint8"), 0.5, g.constant(10, "uint8")
    w = g.constant([[[[6]]], [[[6]]]], "uint8"), [0.25, 0.5], g.constant([0, 0], "uint8")
    y = g("QLinearConv", *x, *w, 0.5, g.constant(100, "uint8"), g.constant([8, 8], "int32"))
    compiled = compiled_source(g.model(y), tmp_path)
    assert compiled(np.full((1, 1, 1, 1), 14, np.uint8)).ravel().tolist() == [108, 116]
    assert compiled.is_all_integer


@pytest.mark.parametrize("has_zeros", [False, True])
def test_onnx_runtimes_4_bit_product(tmp_path, has_zeros):
    rng, g = np.random.default_rng(0), Builder(17)
    operands = [g.constant(rng.integers(0, 256, (20, 3, 16)), "uint8"), rng.uniform(0.1, 1, 60)]
    operands += [g.constant(rng.integers(0, 256, 40), "uint8")] * has_zeros
    model = g.model(
        g("MatMulNBits", g.input([5, 96]), *operands, K=96, N=20, bits=4, block_size=32)
    )
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    x, compiled = rng.standard_normal((5, 96), np.float32), compiled_source(model, tmp_path, 5)
    assert relative_error([compiled(x)], reference(model, x)) < 1e-5
    assert compiled.count("4-bit integers in groups of 32") == 1


def test_blocks_with_float16_scales(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    stored = g.constant(rng.integers(-8, 8, (64, 10)), ml_dtypes.int4)
    scales = g.constant(rng.uniform(0.1, 1, (2, 10)), "float16")
    halves = g("DequantizeLinear", stored, scales, axis=0, block_size=32)
    model = g.model(g("MatMul", g.input([1, 64]), g("Cast", halves, to=onnx.TensorProto.FLOAT)))
    x, compiled = rng.standard_normal((1, 64), np.float32), compiled_source(model, tmp_path)
    assert relative_error([compiled(x)], reference(model, x)) < 5e-4
    assert compiled.count("4-bit integers in groups of 32") == 1


@pytest.mark.parametrize("spelling", ["clip", "4-bit type"])
def test_float_weights_that_are_quantized_in_the_graph_as_after_training(tmp_path, spelling):
    rng, g = np.random.default_rng(0), Builder()

    def fake_quantized(value, scale):
        if spelling != "clip":
            return g.round_trip(value, scale, 0, ml_dtypes.int4)
        bounds = (g.constant(bound, "int8") for bound in (-8, 7))
        return g.dequantize(
            g("Clip", g.quantize(value, scale, 0, "int8"), *bounds), scale, 0, "int8"
        )

    weights = fake_quantized(g.constant(rng.normal(size=(32, 16))), 0.25)
    model = g.model(g("MatMul", fake_quantized(g.input([3, 32]), 0.125), weights))
    x, compiled = rng.standard_normal((3, 32), np.float32), compiled_source(model, tmp_path, 3)
    np.testing.assert_array_equal(compiled(x), reference(model, x)[0])
    assert compiled.is_all_integer and compiled.count("stored as 4-bit") == 1


def test_the_check_of_a_quantized_file_can_fail(tmp_path):
    write_result(tmp_path / "target.json", {}, {"cpu_flags": []})
    path, info = export(by_onnx_runtime(residual_network(), tmp_path), tmp_path)
    inputs_for(info, "check", count=4)

    def check(model, name):
        Compiled(model).executable.export_library(str(tmp_path / name))
        files = path, path, tmp_path / "check.json", tmp_path / "target.json"
        verify(Artifact("tvm", tmp_path / name, 1), *files, THREADS, tmp_path / "verify.json")

    check(onnx.load(path), "right.so")
    with pytest.raises(BitsweepError, match="compiled model is wrong"):
        check(by_onnx_runtime(residual_network(seed=1), tmp_path), "wrong.so")
