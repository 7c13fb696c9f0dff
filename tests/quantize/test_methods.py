import itertools
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from bitsweep.quantize.activations.clipping import Histogram, Quantization
from bitsweep.quantize.activations.moments import RunningMoments
from bitsweep.quantize.activations.store import ActivationStore
from bitsweep.quantize.layers import find_layers
from bitsweep.quantize.methods.gptq import Gptq
from bitsweep.quantize.methods.nearest import Grid
from bitsweep.quantize.methods.weights import quantize_matrix
from bitsweep.quantize.settings import Activations, Weights
from bitsweep.quantize.transforms.equalize import equalize
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled
from helpers.graphs import Builder, exact_convolution, reference
from helpers.precisions import bundled, quantized
from helpers.shapes import KINDS, draw_convolution

METHODS = ["minmax", "percentile", "mse", "entropy"]
# A scale for each channel cures what equalization and smoothing do, and would hide their effect.
ONE_SCALE = {"bits": 8, "per_channel": False}


def quantization(values, bits=8, **settings):
    return Quantization.of(Histogram().add(np.float32(values)), Activations(bits=bits, **settings))


def test_one_outlier_collapses_min_max_but_not_a_percentile():
    values = np.append(np.random.default_rng(0).uniform(0, 6, 1_000_000), 6000)
    assert quantization(values, range="minmax").scale == pytest.approx(23.5, rel=0.002)
    assert quantization(values, range="percentile").scale == pytest.approx(0.0235, rel=0.005)


@pytest.mark.parametrize("bits", [1, 2, 4, 6, 8])
@pytest.mark.parametrize("shift", [0.0, 1.5])
def test_least_squared_error_is_near_the_best_of_a_brute_search(bits, shift):
    values, top = np.random.default_rng(bits).laplace(shift, 1, 5000), 2**bits - 1

    def error(scale, zero):
        return np.square(
            np.clip(np.rint(values / scale), -zero, top - zero) * scale - values
        ).mean()

    grid = itertools.product(
        np.geomspace(0.5, 25, 60) / top, np.unique(np.linspace(0, top, 24).round())
    )
    found = quantization(values, bits)
    assert error(found.scale, found.zero) < 1.08 * min(itertools.starmap(error, grid))


def test_entropy_cuts_a_thin_tail_and_keeps_an_even_spread_whole():
    rng = np.random.default_rng(0)
    even = quantization(rng.uniform(0, 6, 200_000), range="entropy")
    tailed = quantization(np.append(abs(rng.normal(size=200_000)), 40), range="entropy")
    assert 255 * even.scale == pytest.approx(6, rel=0.01) and 3 < 255 * tailed.scale < 15


def test_symmetric_and_fixed_ranges():
    assert quantization([-1, 12.7], range="minmax", symmetric=True) == Quantization(
        np.float32(0.1), 128, 8
    )
    assert quantization([0, 25.5], range="minmax", symmetric=True) == Quantization(
        np.float32(0.1), 0, 8
    )
    assert quantization([-9, 99], 4, range="fixed", scale=0.5) == Quantization(
        np.float32(0.5), 8, 4
    )
    rows = quantize_matrix(
        np.array([[[0.3, -9]], [[1, 2]]]), 0.0, Weights(bits=4, range="fixed", scale=0.25)
    )
    assert rows.real().ravel().tolist() == [0.25, -2, 1, 1.75]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [1, 2, 3, 4, 7, 16])
def test_weights_take_no_more_levels_than_their_bits_allow(bits, symmetric, method):
    rows = np.random.default_rng(bits).normal(0.2, 1, (3, 9, 70)) * [[[1]], [[1e-3]], [[0]]]
    narrow = quantize_matrix(rows, 0.0, Weights(bits=bits, symmetric=symmetric, range=method))
    assert np.isfinite(narrow.scale).all() and (narrow.scale > 0).all()
    assert all(len(np.unique(row)) <= 2**bits for row in narrow.values.astype(int))
    # One step across the whole range is the worst that a method may do, unless it clips.
    widest = quantize_matrix(rows, 0.0, Weights(bits=bits, symmetric=symmetric, range="minmax"))
    assert (
        abs(widest.real() - rows)
        <= 2.01 * abs(rows).max((1, 2), keepdims=True) / (2**bits - 1) + 1e-11
    ).all()
    error, plain = (relative_error([each.real()], [rows]) for each in (narrow, widest))
    assert error <= plain + {"minmax": 0, "mse": 0, "percentile": 0.01, "entropy": 0.3}[method]


@pytest.mark.parametrize("kind", KINDS)
def test_patches_times_rows_are_the_convolution(kind):
    rng, g = np.random.default_rng(KINDS.index(kind)), Builder()
    shape, weight_shape, attributes = draw_convolution(rng, kind)
    x, weights = rng.normal(size=shape), rng.standard_normal(weight_shape, np.float32)
    (layer,) = find_layers(g.model(g("Conv", g.input(shape), weights, **attributes)).graph)
    sums = layer.matrix.reshape(layer.groups, -1, layer.matrix[0].size) @ layer.patches(x).swapaxes(
        1, 2
    )
    expected = exact_convolution(x, weights, **attributes).swapaxes(0, 1)
    np.testing.assert_allclose(sums.reshape(expected.shape), expected, atol=1e-9)
    np.testing.assert_array_equal(layer.as_stored(layer.matrix), weights)


def test_running_moments_are_numpys():
    rng, g = np.random.default_rng(0), Builder()
    (layer,) = find_layers(g.model(g("MatMul", g.input([300, 6]), np.ones((6, 2)))).graph)
    batches = (rng.normal(size=(9, 300, 6)) @ rng.normal(size=(6, 6)) + 100).astype(np.float32)
    running, rows = RunningMoments(layer, True, 9), batches.reshape(-1, 6).astype(float)
    for index, batch in enumerate(batches):
        running.add(*running.of_batch(batch, index))
    moments = running.finished(ActivationStore(None))
    np.testing.assert_allclose(moments.mean[0], rows.mean(axis=0))
    np.testing.assert_allclose(moments.covariance(True)[0], np.cov(rows.T, bias=True), atol=1e-4)
    np.testing.assert_allclose(moments.covariance(False)[0], rows.T @ rows / len(rows), rtol=1e-5)


def gptq(covariance, samples):
    return Gptq(SimpleNamespace(covariance=lambda _: covariance, samples=samples), centred=False)


@pytest.mark.parametrize("groups", [1, 3])
def test_gptq_is_the_published_recurrence(groups):
    """The reference updates the remaining weights from the inverse covariance, column by column."""
    rng, columns = np.random.default_rng(groups), 150
    x = rng.normal(size=(groups, 5000, 20)) @ rng.normal(size=(groups, 20, columns))
    covariance, weights = x.swapaxes(1, 2) @ x / 5000, rng.normal(0, 3, (groups, 4, columns))
    rows = weights.reshape(-1, 1, columns)
    got = gptq(covariance, 5000).round(rows, np.ones_like(rows), 0 * rows, Grid(-999, 999), False)
    got = got.reshape(weights.shape)
    for own, left, result in zip(covariance, weights.copy(), got, strict=True):
        inverse = np.linalg.inv(own + 0.01 * own.diagonal().mean() * np.eye(columns))
        for k in np.argsort(-own.diagonal()):
            assert result[:, k].tolist() == np.rint(left[:, k]).tolist()
            left -= np.outer((left[:, k] - result[:, k]) / inverse[k, k], inverse[k])
            inverse = inverse - np.outer(inverse[:, k], inverse[k]) / inverse[k, k]


@pytest.mark.parametrize("settings", [{"bits": 3}, {"bits": 4, "group_size": 16}, {"bits": 8}])
def test_gptq_cuts_the_error_on_unseen_inputs(settings):
    rng = np.random.default_rng(0)
    mixing, rows = rng.normal(size=(12, 99)), rng.normal(0.5, 1, (8, 3, 33))
    seen, unseen = rng.normal(size=(2, 2000, 12)) @ mixing
    compensation = gptq((seen.T @ seen / 2000)[None].astype(np.float32), 2000)
    nearest, compensated = (
        quantize_matrix(rows, 0.0, Weights(**settings), c) for c in (None, compensation)
    )
    errors = [
        np.linalg.norm(unseen @ (each.real() - rows).reshape(8, -1).T)
        for each in (nearest, compensated)
    ]
    assert errors[1] < errors[0] / 2
    values = compensated.values.astype(int)
    assert abs(values[..., :32:2] + values[..., 1::2]).max() <= 128


def separable(activation):
    """Depthwise channels of very unlike size, which the next layer evens out."""
    rng, g = np.random.default_rng(0), Builder()
    sizes = np.geomspace(0.01, 4, 24)[:, None, None, None]
    y = g(
        "Conv",
        g.input([1, 24, 9, 9]),
        rng.normal(size=(24, 1, 3, 3)) * sizes,
        sizes.ravel(),
        group=24,
    )
    y = g("Relu", y) if activation == "relu" else g("Clip", y, 0, 6)
    return g.model(g("Conv", y, rng.normal(size=(16, 24, 1, 1)) / sizes.swapaxes(0, 1)))


@pytest.mark.parametrize("activation", ["relu", "relu6"])
def test_equalization_keeps_the_float_result_and_rescues_per_tensor_scales(tmp_path, activation):
    source, even, errors = separable(activation), separable(activation), []
    even = equalize(even)
    for wanted in (False, True):
        weights = {"bits": 8, "per_channel": False}
        precision = bundled("int8", weights=weights, activations=ONE_SCALE, equalize=wanted)
        model, x = quantized(source, tmp_path, precision)
        errors.append(relative_error(reference(model, x), reference(source, x)))
    assert relative_error(reference(even, x), reference(source, x)) < 1e-5
    assert errors[1] < errors[0] / 5
    compiled = Compiled(model)
    assert relative_error([compiled(x)], reference(model, x)) < 1e-3
    assert compiled.count("TVM's") == 0


def test_smoothing_tames_a_layer_norms_large_channel(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    gains = np.where(np.arange(64) == 5, 100, 1)
    y = g("LayerNormalization", g.input([1, 30, 64]), gains, rng.normal(size=64))
    source = g.model(
        *(g("MatMul", y, rng.normal(size=(64, 20)) / gains[:, None]) for _ in range(2))
    )
    errors = []
    for strength in (None, 0.5):
        precision = bundled("int8", activations=ONE_SCALE, smoothing=strength)
        model, x = quantized(source, tmp_path, precision)
        errors.append(relative_error(reference(model, x), reference(source, x)))
    assert errors[1] < min(errors[0] / 5, 0.02)
    onnx.checker.check_model(model, full_check=True)


def test_depthwise_channels_of_unlike_size(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    weights = rng.uniform(-1, 1, (4, 1, 3, 3))
    weights *= np.reshape([10, 0.1, 1e-6, 0], (4, 1, 1, 1)) / abs(weights).max(
        (2, 3), keepdims=True
    )
    source, errors = g.model(g("Conv", g.input([1, 4, 12, 12]), weights, np.ones(4), group=4)), []
    for per_channel in (True, False):
        precision = bundled("int8", weights={"bits": 8, "per_channel": per_channel})
        model, x = quantized(source, tmp_path, precision)
        scales = [
            onnx.numpy_helper.to_array(t) for t in model.graph.initializer if "scale" in t.name
        ]
        assert all(np.isfinite(scale).all() and (scale > 0).all() for scale in scales)
        (expected,) = reference(source, x)
        errors.append(abs(Compiled(model)(x) - expected).max(axis=(0, 2, 3)))
    steps = np.ptp(expected, axis=(0, 2, 3)) / 255
    assert (errors[0] <= errors[1] + steps + 1e-6).all() and errors[0][1] < errors[1][1] / 5
