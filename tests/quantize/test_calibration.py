"""The statistics of one pass, against NumPy on all the values."""

import numpy as np
import onnx
import pytest

from bitsweep.quantize.activations.calibration import calibrate
from bitsweep.quantize.activations.clipping import Histogram, Quantization
from bitsweep.quantize.activations.moments import RunningMoments
from bitsweep.quantize.activations.store import ActivationStore
from bitsweep.quantize.activations.stored import calibrate_file
from bitsweep.quantize.activations.tensor_statistics import RunningStatistics
from bitsweep.quantize.driver import quantize_file
from bitsweep.quantize.layers import find_layers
from bitsweep.quantize.settings import Activations
from helpers.data import export, inputs_for
from helpers.graphs import Builder, attention, reference, residual_network
from helpers.precisions import bundled


def measured(batches, axis=None):
    running = RunningStatistics(axis, len(batches))
    for index, batch in enumerate(batches):
        running.add(running.of_batch(np.float32(batch), index))
    return running.finished()


def squared_error(histogram, values, bits):
    rounded = Quantization.of(histogram, Activations(bits=bits)).rounded(values)
    return np.square(rounded - values, dtype=float).sum()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("tails", ["laplace", "heavy", "saturated", "one loud token"])
def test_a_range_from_the_sample_is_as_good_as_one_from_every_value(tails, bits):
    rng, shape = np.random.default_rng(0), (32, 1, 512, 128)
    values = np.float32(rng.standard_t(3, shape) if tails == "heavy" else rng.laplace(size=shape))
    if tails == "saturated":
        values = np.clip(3 * values, 0, 6)
    if tails == "one loud token":
        values[:, 0, 0, 5] = 400
    scale = np.float32(rng.uniform(0.5, 1, 128))
    statistics = measured(values)
    assert statistics.sample.size < values.size / 7
    for found, seen in ((statistics, values), (statistics.divided(scale), values / scale)):
        best = squared_error(Histogram().add(seen), seen, bits)
        assert squared_error(found.histogram(), seen, bits) < 1.05 * best


@pytest.mark.parametrize("count", [5, 700])
def test_extremes_are_exact_and_many_batches_take_no_more_memory(count):
    values = np.float32(np.random.default_rng(0).normal(size=(count, 2, 3, 4, 5)))
    statistics, by_channel = measured(values), np.moveaxis(values, 2, 0).reshape(3, -1)
    np.testing.assert_array_equal(statistics.extremes, [-by_channel.min(1), by_channel.max(1)])
    np.testing.assert_allclose(statistics.variance(), by_channel.var(axis=1), rtol=0.05)
    assert statistics.count == pytest.approx(by_channel.shape[1], rel=0.01)
    assert len(statistics.peaks) <= 256


def test_a_tensor_whose_shape_changes_has_a_range_but_no_channels():
    statistics = measured([np.full((1, 3), 2), np.zeros((1, 0)), np.full((1, 5), -1)])
    histogram = statistics.histogram()
    assert not statistics.has_channels and (histogram.low, histogram.high) == (-1, 2)
    assert histogram.filled_bins()[1].tolist() == [5, 3]


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [(1, {}), (1, {"strides": [2, 2]}), (3, {"pads": [1, 0, 1, 2]}), (3, {"group": 2})],
)
def test_moments_that_are_divided_are_those_of_the_divided_source(taps, attributes):
    rng, g = np.random.default_rng(0), Builder()
    weights = rng.normal(size=(4, 6 // attributes.get("group", 1), taps, taps))
    model = g.model(g("Conv", g.input([1, 6, 7, 7]), weights, **attributes))
    (layer,) = find_layers(model.graph)
    batches = np.float32(rng.normal(1, 1, (3, 1, 6, 7, 7)))
    scale = np.float32(rng.uniform(0.1, 1, (6, 1, 1)))
    running = RunningMoments(layer, True, len(batches))
    for index, batch in enumerate(batches):
        running.add(*running.of_batch(batch, index))
    moments = running.finished(ActivationStore(None)).divided(scale)
    outputs = np.concatenate([reference(model, batch / scale)[0] for batch in batches])
    matrix = layer.matrix.reshape(layer.groups, -1, layer.columns)
    means = (matrix @ moments.mean[..., None]).ravel()
    variances = (matrix @ moments.covariance(True) * matrix).sum(axis=2).ravel()
    np.testing.assert_allclose(means, outputs.mean(axis=(0, 2, 3)), atol=1e-4)
    np.testing.assert_allclose(variances, outputs.var(axis=(0, 2, 3)), rtol=1e-4)


def test_batches_that_run_at_once_are_added_in_their_order(tmp_path):
    path, info = export(residual_network(), tmp_path)
    model, inputs = onnx.load(path), inputs_for(info, "calibration", count=9, pooled=True)
    one, three = (calibrate(model, find_layers(model.graph), True, inputs, n) for n in (1, 3))
    assert one.tensors and one.moments
    for name, statistics in one.tensors.items():
        np.testing.assert_array_equal(three.tensors[name].peaks, statistics.peaks)
    for key, moments in one.moments.items():
        np.testing.assert_array_equal(three.moments[key].read(), moments.read())


@pytest.mark.parametrize("model", [residual_network(), attention(tokens=24, heads=4)])
@pytest.mark.parametrize("names", [("int8", "int16", "fp16"), ("w4a8", "w4g32")])
def test_one_stored_pass_gives_each_precision_its_own_file(tmp_path, monkeypatch, model, names):
    path, info = export(model, tmp_path)
    inputs_for(info, "calibration", count=4, pooled=True)
    given, stored = (path, tmp_path / "calibration.json"), tmp_path / "statistics.npz"
    (statistics,) = {bundled(name).statistics for name in names}
    calibrate_file(*given, statistics == "covariances", 1, stored)

    def quantized(name, *stored):
        outputs = tmp_path / "out.onnx", tmp_path / "layers.csv"
        quantize_file(*given, bundled(name), 1, *outputs, *stored)
        return [output.read_bytes() for output in outputs]

    expected = [quantized(name) for name in names]
    monkeypatch.delattr("bitsweep.quantize.state.calibrate")
    assert [quantized(name, stored) for name in names] == expected


def test_covariances_too_large_to_keep_are_measured_by_the_quantizer(tmp_path, monkeypatch):
    path, info = export(residual_network(), tmp_path)
    inputs_for(info, "calibration", count=4, pooled=True)
    given, stored = (path, tmp_path / "calibration.json"), tmp_path / "statistics.npz"
    monkeypatch.setattr("bitsweep.quantize.activations.stored._MOST_COVARIANCES", 100)
    calibrate_file(*given, True, 1, stored)
    assert stored.stat().st_size < 1000
    for name, statistics in (("a.onnx", stored), ("b.onnx", None)):
        quantize_file(*given, bundled("w4a8"), 1, tmp_path / name, tmp_path / "l.csv", statistics)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
