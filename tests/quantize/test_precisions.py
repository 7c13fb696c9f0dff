"""Every bundled precision, from a float graph to a library."""

import csv

import numpy as np
import onnx
import pytest

from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.quantize.driver import quantize_file
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled
from helpers.data import export, inputs_for
from helpers.graphs import Builder, attention, reference, residual_network
from helpers.precisions import bundled, quantized

EXPECTED = {
    "fp16": (0.002, "stored as float16"),
    "bf16": (0.02, "stored as bfloat16"),
    "fp8": (0.06, "stored as float8"),
    "int16": (0.001, "(uint16 to uint16)"),
    "w7a8": (0.03, "(uint8 to uint8)"),
    "w4g32": (0.08, "4-bit integers"),
    "w4a8": (0.08, "stored as 4-bit"),
    "w3a8": (0.15, "stored as 3-bit"),
    "w4a4": (0.2, "stored as 4-bit"),
    "w2a2": (0.7, "stored as 2-bit"),
    "w1a2": (0.9, "stored as 1-bit"),
    "w1a1": (1.2, "stored as 1-bit"),
}
"""The error that is allowed, and what the compiler's log says of the inner layers."""


@pytest.mark.parametrize("name", EXPECTED)
def test_the_file_is_standard_and_the_library_computes_it(tmp_path, name):
    source, (allowed, logged) = residual_network(classes=40), EXPECTED[name]
    model, x = quantized(source, tmp_path, bundled(name))
    onnx.checker.check_model(model, full_check=True)
    defined, floats = reference(model, x), reference(source, x)
    noise = relative_error(defined, floats)
    assert 0 < noise < allowed
    optimized = OnnxRuntime(model.SerializeToString(), 1).run([x])
    assert optimized[0].shape == defined[0].shape
    compiled = Compiled(model)
    assert compiled.count(logged) >= 4
    for library in (compiled, Compiled(model, passes="O1")):
        assert relative_error([library(x)], defined) < max(noise / 3, 1e-4)


def test_the_baseline_runs_a_clip_before_four_bits(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    x = g("Clip", g("Conv", g.input([1, 8, 6, 6]), rng.normal(size=(8, 8, 1, 1))), 0, 6)
    source = g.model(g("Conv", x, rng.normal(size=(8, 8, 1, 1))))
    model, x = quantized(source, tmp_path, bundled("w4a4", first_and_last_bits=None))
    optimized = OnnxRuntime(model.SerializeToString(), 1).run([x])
    assert relative_error(optimized, reference(model, x)) < 0.05


@pytest.mark.parametrize("name", ["bf16", "int16", "w4g32", "w4a4"])
def test_a_transformer_block(tmp_path, name):
    source = attention(size=32)
    model, x = quantized(source, tmp_path, bundled(name, first_and_last_bits=None))
    defined = reference(model, x)
    noise = relative_error(defined, reference(source, x))
    assert relative_error([Compiled(model)(x)], defined) < noise / 3 < EXPECTED[name][0] / 3


@pytest.mark.parametrize("name", ["fp16", "bf16", "fp8", "w4g32"])
def test_folding_a_computed_shape_leaves_the_weights_narrow(tmp_path, name):
    g = Builder()
    x = g.input(["N", 8, 2, 2])
    shape = g("Concat", g("Shape", x, end=1), g.constant([32], "int64"), axis=0)
    flat = g("Mul", g("Reshape", x, shape), g("Expand", np.arange(32.0), shape))
    source = g.model(g("MatMul", flat, np.random.default_rng(0).normal(size=(32, 16))))
    model, x = quantized(source, tmp_path, bundled(name, first_and_last_bits=None))
    assert "Shape" in {node.op_type for node in model.graph.node}
    compiled = Compiled(model)
    assert compiled.count(EXPECTED[name][1]) == 1
    assert relative_error([compiled(x)], reference(model, x)) < 1e-5


def test_onnx_runtimes_optimizer_keeps_a_large_bias_at_16_bits(tmp_path):
    g = Builder()
    first = g("Conv", g.input([1, 8, 5, 5]), np.full((2, 8, 1, 1), 0.01), [50, -3])
    chained = g.model(g("Conv", first, np.eye(2).reshape(2, 2, 1, 1)))
    model, x = quantized(chained, tmp_path, bundled("int16"))
    optimized = OnnxRuntime(model.SerializeToString(), 1).run([x])
    assert relative_error(optimized, reference(chained, x)) < 1e-3


def layer_table(source, folder, precision):
    path, info = export(source, folder)
    inputs = inputs_for(info, "calibration", count=4, pooled=True)
    outputs = folder / "out.onnx", folder / "layers.csv"
    quantize_file(path, folder / "calibration.json", precision, 1, *outputs)
    with outputs[1].open(newline="") as file:
        return list(csv.DictReader(file)), onnx.load(outputs[0]), inputs


@pytest.mark.parametrize(("edges", "bits"), [(8, "8"), (None, "4")])
def test_the_first_and_last_layers_keep_their_bits_by_a_setting(tmp_path, edges, bits):
    table, *_ = layer_table(
        residual_network(), tmp_path, bundled("w4a4", first_and_last_bits=edges)
    )
    layers = [line for line in table if line["weight_bits"]]
    widths = [(line["weight_bits"], line["activation_bits"]) for line in layers]
    assert widths == [(bits, bits), *[("4", "4")] * 4, (bits, bits)]
    assert sum(float(line["sensitivity"]) for line in table) == pytest.approx(100, abs=0.01)


def test_the_table_tells_a_layers_own_noise_from_what_reaches_the_output(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    x = g.input([1, 64])
    loud, quiet = (g("MatMul", x, rng.normal(size=(64, 200))) for _ in range(2))
    source = g.model(g("Add", loud, g("Mul", g("Abs", quiet), 0.01)))
    table, model, inputs = layer_table(source, tmp_path, bundled("w4a8", first_and_last_bits=None))
    pairs = [[reference(m, *inputs.sample(i))[0] for i in range(4)] for m in (model, source)]
    measured = -20 * np.log10(relative_error(*([np.stack(each)] for each in pairs)))
    own, at_output = ([float(line[key]) for line in table] for key in ("snr_db", "output_snr_db"))
    assert own == pytest.approx([measured] * 2, abs=1.5)
    assert at_output == pytest.approx([measured, own[1] + 40], abs=0.6)
    assert float(table[0]["sensitivity"]) > 99.9
