"""Faults that integer kernels are known for, on every instruction set."""

import subprocess

import numpy as np
import pytest
from onnx import numpy_helper

from bitsweep.data.inputs import Inputs
from bitsweep.data.kinds.seeded import SeededSamples
from bitsweep.graph.onnx_file import declared_shape
from bitsweep.quantize.activations.clipping import Quantization
from bitsweep.quantize.state import QuantizerState
from bitsweep.results.model import ModelInfo, TensorInfo
from helpers.compiling import CPUS, Compiled, Machine
from helpers.graphs import Builder, exact_convolution, reference
from helpers.precisions import bundled


def row(values, dtype):
    return np.array(values, dtype).reshape(1, 1, 1, -1)


def through_kernel(g, value):
    """A 1x1 max pooling changes nothing, but makes what follows the epilogue of our kernel."""
    return g("MaxPool", value, kernel_shape=[1, 1])


def quantized(model, scale, zero):
    """As our quantizer would, had it found this scale and zero point for the input."""
    shape = tuple(declared_shape(model.graph.input[0]))
    tensors = (TensorInfo(name="input0", dtype="float32", shape=shape),)
    info = ModelInfo(inputs=tensors, outputs=tensors, fixed_batch=1)
    precision = bundled("int8", weights={"bits": 8, "range": "minmax", "bias_correction": False})
    state = QuantizerState(
        model, Inputs(model=info, samples=SeededSamples(items=(0,))), precision, 1
    )
    state.quantization = lambda *_: Quantization(np.float32(scale), zero, 8)
    return state.quantized(state.configs())


def stored(model, suffix):
    (tensor,) = (t for t in model.graph.initializer if t.name == f"constant{suffix}")
    return numpy_helper.to_array(tensor)


@pytest.mark.parametrize("weight", [127, -128, 64, -64, 65])
def test_pairs_of_products_do_not_saturate(machine, weight):
    g = Builder()
    x = g.dequantize(g.input([1, 64], "uint8"), 1.0)
    model = g.model(g("MatMul", x, g.dequantize(np.full((64, 1), weight), 1.0, dtype="int8")))
    compiled = Compiled(model, machine)
    assert compiled(np.full((1, 64), 255, np.uint8)).item() == 64 * 255 * weight
    assert compiled.is_all_integer


def test_a_large_bias_on_tiny_weights_survives(machine):
    g = Builder()
    weights = np.array([[1.27e-7, -1e-7], [0, 0], [1, 0.5]]).reshape(3, 2, 1, 1)
    model = g.model(g("Conv", g.input([1, 2, 1, 1]), weights, [1.5, -2.0, 0.25]))
    model = quantized(model, 0.02, 0)
    scales = stored(model, "0_scale")
    assert np.isfinite(scales).all() and (scales > 0).all()
    compiled = Compiled(model, machine)
    got = compiled(np.full((1, 2, 1, 1), 5.1, np.float32)).ravel()
    np.testing.assert_allclose(got[:2], [1.5, -2.0], atol=1e-5)
    assert got[2] == pytest.approx(7.9, abs=0.03)
    assert compiled.is_all_integer


@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize("patch", [0, 2, 4])
def test_padding_is_the_zero_point(machine, channels, patch):
    g = Builder()
    x = g.dequantize(g.input([1, channels, 2, 2], "uint8"), 1.0, 100)
    weights = g.dequantize(np.ones((1, channels, 3, 3)), 1.0, dtype="int8")
    model = g.model(g.quantize(g("Conv", x, weights, pads=[1] * 4), 1.0))
    compiled = Compiled(
        model, machine, choose=lambda cs: max(cs, key=lambda c: getattr(c, "patch", 0) == patch)
    )
    got = compiled(np.full((1, channels, 2, 2), 101, np.uint8))
    assert got.ravel().tolist() == [4 * channels] * 4
    assert compiled.is_all_integer


def test_readers_with_different_zero_points_get_their_own_padding(machine):
    g = Builder()
    source = g.quantize(through_kernel(g, g.input([1, 16, 2, 2])), 1.0, 100)
    weights = g.dequantize(np.ones((1, 16, 3, 3)), 1.0, dtype="int8")
    sums = [g("Conv", g.dequantize(source, 1.0, z), weights, pads=[1] * 4) for z in (100, 90)]
    first, second = Compiled(g.model(*sums), machine)(np.ones((1, 16, 2, 2), np.float32))
    assert (first == 4 * 16).all() and (second == 4 * 16 * 11).all()


@pytest.mark.parametrize("fused", [False, True])
def test_residual_add_neither_clips_its_sides_nor_wraps(machine, fused):
    g = Builder()
    a = g.dequantize(g.input([1, 1, 1, 2], "uint8"), 0.5, 128)
    b = g.dequantize(g.input([1, 1, 1, 2], "uint8"), 0.25, 138)
    if fused:
        a = g("Conv", a, g.dequantize(np.ones((1, 1, 1, 1)), 1.0, dtype="int8"))
    compiled = Compiled(g.model(g.quantize(g("Add", a, b), 0.125)), machine)
    assert compiled(row([200, 250], "uint8"), row([10, 250], "uint8")).ravel().tolist() == [32, 255]
    assert compiled.count("+ add + quantize") == fused


@pytest.mark.parametrize("place", ["generic", "pack", "epilogue"])
@pytest.mark.parametrize(
    ("values", "zero", "expected"),
    [
        ([0.25, 0.75, 1.25, -0.25, -0.75, 100, -100], 0, [0, 2, 2, 0, -2, 127, -128]),
        ([0.25, 0.75, 1e30, -1e30], 3, [3, 5, 127, -128]),
    ],
)
def test_quantizing_rounds_ties_to_even_before_adding_the_zero_point(
    machine, place, values, zero, expected
):
    g = Builder()
    x = g.input([1, 1, 1, len(values)])
    y = g.quantize(through_kernel(g, x) if place == "epilogue" else x, 0.5, zero, "int8")
    if place == "pack":
        y = g.quantize(through_kernel(g, g.dequantize(y, 0.5, zero, "int8")), 0.5, zero, "int8")
    compiled = Compiled(g.model(y), machine)
    assert compiled(row(values, "float32")).ravel().tolist() == expected
    assert compiled.count(
        {"generic": "TVM's", "pack": "quantize_and", "epilogue": "+ quant"}[place]
    )


@pytest.mark.parametrize("zero", [0, 3])
def test_requantizing_rounds_ties_to_even(machine, zero):
    g = Builder()
    x = g.dequantize(g.input([1, 1, 1, 4], "uint8"), 1.0)
    total = g("Conv", x, g.dequantize(np.ones((1, 1, 1, 1)), 1.0, dtype="int8"))
    compiled = Compiled(g.model(g.quantize(total, 2.0, zero)), machine)
    assert (compiled(row([1, 3, 5, 7], "uint8")).ravel() - zero).tolist() == [0, 2, 2, 4]
    assert compiled.is_all_integer


@pytest.mark.parametrize("operator", ["MatMul", "Gemm", "Gemm transposed"])
def test_a_square_matrix_is_scaled_by_output_column(machine, operator):
    rng, g = np.random.default_rng(0), Builder()
    magnitudes = np.array([1, 10, 100, 1000])
    matrix = rng.uniform(-1, 1, (4, 4)) * magnitudes
    transposed = {"transB": 1} if "transposed" in operator else {}
    y = g(operator.split()[0], g.input([3, 4]), matrix.T if transposed else matrix, **transposed)
    compiled = Compiled(quantized(g.model(y), 1.0, 128), machine)
    x = rng.integers(-4, 5, (3, 4)).astype(np.float32)
    assert (abs(compiled(x) - x @ matrix) / magnitudes).max() < 0.1
    assert compiled.is_all_integer


def test_a_transposed_convolution_is_scaled_on_axis_1(machine):
    rng, g = np.random.default_rng(0), Builder()
    magnitudes = 10.0 ** np.arange(5)[:, None, None]
    weights = rng.uniform(-1, 1, (3, 5, 2, 2)) * magnitudes
    model = g.model(g("ConvTranspose", g.input([1, 3, 4, 4]), weights, np.arange(5)))
    x = rng.integers(-2, 3, (1, 3, 4, 4)).astype(np.float32)
    (expected,) = reference(model, x)
    model = quantized(model, 1.0, 128)
    compiled = Compiled(model, machine)
    assert stored(model, "0_scale").shape == (5,)
    assert (abs(compiled(x) - expected) / magnitudes).max() < 0.1
    assert compiled.is_all_integer


@pytest.mark.parametrize(
    ("channels", "weight"), [(115, 127), (116, 127), (114, -128), (1841, 127), (1842, 127)]
)
def test_winograd_is_exact_up_to_the_widest_sum_that_it_accepts(machine, channels, weight):
    """The first of each pair of sizes is just within the reach of F(4,3), or of F(2,3)."""
    g = Builder()
    x = g.dequantize(g.input([1, channels, 4, 4], "uint8"), 1.0)
    weights = np.full((1, channels, 3, 3), weight)
    model = g.model(g("Conv", x, g.dequantize(weights, 1.0, dtype="int8"), pads=[1] * 4))
    compiled = Compiled(
        model, machine, choose=lambda choices: max(choices, key=lambda c: getattr(c, "patch", 0))
    )
    values = np.full((1, channels, 4, 4), 255)
    expected = exact_convolution(values, weights, pads=(1, 1, 1, 1)).astype(np.float32)
    np.testing.assert_array_equal(compiled(values.astype(np.uint8)), expected)
    if compiled.context.backend.machine.word_pairs:
        algorithm = {116: "F(2,3)", 1841: "F(2,3)", 1842: "direct"}.get(channels, "F(4,3)")
        assert compiled.count(algorithm) == 1


def test_a_sum_that_could_overflow_is_done_in_float_and_says_so():
    g, size = Builder(), 70_000
    x = g.dequantize(g.input([1, size], "uint8"), 1.0)
    compiled = Compiled(
        g.model(g("MatMul", x, g.dequantize(np.full((size, 1), 127), 1.0, 0, "int8")))
    )
    got = compiled(np.full((1, size), 255, np.uint8)).item()
    assert got == pytest.approx(size * 255 * 127, rel=5e-3)
    assert any("could overflow" in entry.reason for entry in compiled.operators)


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        ("avx512-vnni", ["vpdpbusd", "zmm"], ["vpmaddubsw"]),
        ("avx512", ["vpmaddwd", "zmm"], ["vpdp"]),
        ("avx2-vnni", ["vpdpbusd", "ymm"], ["zmm"]),
        ("avx2", ["vpmaddwd", "ymm"], ["vpdp", "zmm"]),
    ],
)
def test_the_library_holds_byte_weights_and_multiplies_integers(tmp_path, name, wanted, unwanted):
    def library_size(outputs):
        g = Builder()
        weights = np.random.default_rng(0).normal(size=(outputs, 64, 3, 3))
        model = g.model(g("Conv", g.input([1, 64, 14, 14]), weights, pads=[1] * 4))
        model = quantized(model, 0.1, 128)
        compiled = Compiled(model, Machine(CPUS[name]))
        assert stored(model, "0_quantized").nbytes == outputs * 576
        assert compiled.context.backend.machine.name == name
        compiled.executable.export_library(str(tmp_path / "model.so"))
        return (tmp_path / "model.so").stat().st_size

    # The difference leaves the code out.
    assert (library_size(1088) - library_size(64)) / 16 == pytest.approx(36_864, rel=0.1)
    code = subprocess.check_output(["objdump", "-d", tmp_path / "model.so"], text=True)
    assert [word for word in wanted + unwanted if word in code] == wanted
