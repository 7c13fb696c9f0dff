import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from bitsweep.quantize.activations.calibration import calibrate
from bitsweep.quantize.activations.clipping import Quantization
from bitsweep.quantize.layers import find_layers
from bitsweep.quantize.methods.weights import quantize_matrix
from bitsweep.quantize.settings import Activations, Weights
from bitsweep.quantize.state import QuantizerState
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers import precisions
from helpers.data import export, inputs_for, write_image
from helpers.graphs import Builder, reference, residual_network


def quantized(model, folder, count=8, **weights):
    precision = precisions.bundled("int8", weights={"bits": 8, **weights})
    return precisions.quantized(model, folder, precision, count)


def input_quantization(model, name, inputs, method):
    calibration = calibrate(model, find_layers(model.graph), False, inputs, 1)
    return Quantization.of(calibration.tensors[name].histogram(), Activations(bits=8, range=method))


def test_the_file_is_standard_and_close_to_the_float_model(tmp_path):
    source = residual_network()
    model, x = quantized(source, tmp_path)
    onnx.checker.check_model(model, full_check=True)
    assert relative_error(reference(model, x), reference(source, x)) < 0.02
    assert model.ByteSize() < source.ByteSize() / 2.8
    producers = {name: node.op_type for node in model.graph.node for name in node.output}
    weighted = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    assert len(weighted) == 6
    assert {producers[name] for node in weighted for name in node.input} == {"DequantizeLinear"}


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_pairs_stay_within_the_limit_and_errors_small(seed, per_channel):
    rng = np.random.default_rng(seed)
    rows = rng.standard_t(3, rng.integers(1, 40, 3)) + rng.choice([0, 5])
    narrow = quantize_matrix(rows, 0.0, Weights(bits=8, per_channel=per_channel))
    integers, scale = narrow.values, narrow.scale.ravel()
    even = np.pad(integers.astype(int), ((0, 0), (0, 0), (0, rows.shape[2] % 2)))
    assert abs(even[..., 0::2] + even[..., 1::2]).max() <= 128
    assert len(set(scale)) == 1 or per_channel
    # At worst, as good as seven bits.
    largest = abs(rows).max(axis=(1, 2)) if per_channel else abs(rows).max()
    error = np.square(integers * scale[:, None, None] - rows).mean(axis=(1, 2))
    assert np.sqrt((error / largest**2).mean()) <= 0.5 / 63


def test_without_the_pair_limit_weights_are_rounded_to_nearest():
    rows = np.array([[[1.27, 1.27, -0.5, 0.014]], [[0, 0, 0, 0]]])
    narrow = quantize_matrix(rows, 0.0, Weights(bits=8, pair_limit=False))
    integers, scale = narrow.values, narrow.scale.ravel()
    assert integers.reshape(2, 4).tolist() == [[127, 127, -50, 1], [0, 0, 0, 0]]
    assert scale[0] == pytest.approx(0.01) and scale[1] > 0


@pytest.mark.parametrize("group", [1, 2])
def test_bias_correction_removes_the_shift_of_the_mean(tmp_path, group):
    rng, g = np.random.default_rng(0), Builder()
    offsets = rng.uniform(20, 40, (32, 1, 1))
    weights = rng.normal(size=(8, 32 // group, 3, 3))
    source = g.model(
        g("Conv", g("Add", g.input([1, 32, 30, 30]), offsets), weights, np.zeros(8), group=group)
    )

    def shift(**settings):
        model, x = quantized(source, tmp_path, **settings)
        return abs((reference(model, x)[0] - reference(source, x)[0]).mean(axis=(2, 3))).mean()

    assert shift(bias_correction=True) < shift(bias_correction=False) / 10


@pytest.mark.parametrize("bias_shape", [(3,), (1, 3)])
@pytest.mark.parametrize("factors", [{}, {"alpha": 2.0, "beta": 0.5}])
def test_gemm_bias_in_either_shape(tmp_path, bias_shape, factors):
    g = Builder()
    bias = np.reshape([10, 20, 30], bias_shape)
    source = g.model(
        g("Gemm", g.input([1, 2]), [[1, 0], [0, 1], [1, 1]], bias, transB=1, **factors)
    )
    model, _ = quantized(source, tmp_path, count=200)
    (got,) = reference(model, np.array([[1, 2]], np.float32))
    np.testing.assert_allclose(got[0], [7, 14, 21] if factors else [11, 22, 33], atol=0.06)


def test_a_weight_that_is_also_read_as_it_is_stays(tmp_path):
    g = Builder()
    x, matrix = g.input([4, 4]), g.constant(np.arange(16).reshape(4, 4))
    source = g.model(g("Add", g("MatMul", g("MatMul", x, matrix), matrix), matrix))
    model, _ = quantized(source, tmp_path)
    (kept,) = (tensor for tensor in model.graph.initializer if tensor.name == matrix)
    assert numpy_helper.to_array(kept).ravel().tolist() == list(range(16))
    onnx.checker.check_model(model, full_check=True)


def test_a_model_without_weights_is_refused(tmp_path):
    g = Builder()
    with pytest.raises(BitsweepError, match=r"precisions=\[fp32\]"):
        quantized(g.model(g("Relu", g.input([1, 4]))), tmp_path)


def test_nan_during_calibration_is_named(tmp_path):
    g = Builder()
    model = g.model(g("MatMul", g("Sqrt", g.input([1, 8])), np.ones((8, 2))))
    with pytest.raises(BitsweepError, match=r"'sqrt0' holds NaN"):
        quantized(model, tmp_path)


def test_the_input_range_is_that_of_the_preprocessed_images(tmp_path):
    for colour in ("black", "white"):
        write_image(tmp_path / "images" / f"{colour}.png", colour=colour)
    path, info = export(residual_network(), tmp_path)
    inputs = inputs_for(info, "calibration", tmp_path / "images")
    found = input_quantization(onnx.load(path), "input0", inputs, "minmax")
    assert (found.scale, found.zero) == (pytest.approx((2.640 + 2.118) / 255, rel=1e-3), 114)
    other = inputs_for(info, "check", count=1)
    other.samples.items = inputs.samples.items
    np.testing.assert_array_equal(other.sample(0), inputs.sample(0))


def test_least_squared_error_clips_a_rare_outlier(tmp_path):
    g = Builder()
    gains = np.ones((1, 1_000_000))
    gains[0, 0] = 20
    spiked = g("Mul", g("Sigmoid", g.input(gains.shape)), gains)
    path, info = export(g.model(g("MatMul", spiked, gains.T)), tmp_path)
    model, inputs = onnx.load(path), inputs_for(info, "calibration", count=2)
    name = find_layers(model.graph)[0].source
    minmax, mse = (input_quantization(model, name, inputs, r).scale for r in ("minmax", "mse"))
    assert 1 / 255 < mse < 0.6 * minmax


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "entropy", "gptq"])
def test_calibration_keeps_no_activations(tmp_path, method):
    g = Builder()
    path, info = export(
        g.model(g("Conv", g.input([1, 25, 100, 100]), np.ones((1, 25, 3, 3)))), tmp_path
    )
    precision = precisions.bundled("w4a8")
    if method != "gptq":
        precision = precisions.bundled("int8", activations={"bits": 8, "range": method})

    def peak(count):
        inputs = inputs_for(info, "calibration", count=count)
        tracemalloc.start()
        state = QuantizerState(onnx.load(path), inputs, precision, 1)
        state.quantized(state.configs())
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Keeping each input's megabyte would add 240.
    assert peak(256) - peak(16) < 4e6


@pytest.mark.parametrize("place", ["weights", "activations"])
def test_what_float16_cannot_hold_is_named(tmp_path, place):
    g, gains = Builder(), (1e6, 1) if place == "weights" else (1, 1e6)
    model = g.model(
        g("MatMul", g("Abs", g("Mul", g.input([1, 4]), gains[1])), np.full((4, 2), gains[0]))
    )
    with pytest.raises(BitsweepError, match=r"too large for float16\. Use bf16"):
        precisions.quantized(model, tmp_path, precisions.bundled("fp16"))
