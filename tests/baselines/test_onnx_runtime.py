"""The choice among ONNX Runtime's own quantizers."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization.calibrate import CalibrationMethod, create_calibrator

from bitsweep.baselines import onnx_runtime as baseline
from bitsweep.baselines.onnx_runtime_ranges import Ranges
from bitsweep.support.numerics import relative_error
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference, residual_network
from helpers.precisions import INT8
from helpers.stored import read_result


def vision_transformer():
    """As in trained ones, a channel of the residual stream is far louder than the rest."""
    rng, g = np.random.default_rng(0), Builder()
    kept = np.arange(32) > 0
    patches = g("Conv", g.input([1, 2, 8, 8]), rng.normal(0, 0.3, (32, 2, 2, 2)), strides=[2, 2])
    tokens = g("Transpose", g("Reshape", patches, g.constant([1, 32, 16], "int64")), perm=[0, 2, 1])
    stream = g("Add", g("Tanh", tokens), 2000.0 * ~kept)
    mixed = g("MatMul", g("Mul", stream, kept), rng.normal(0, 0.2, (32, 32)))
    return g.model(g("MatMul", g("Tanh", mixed), rng.normal(0, 0.2, (32, 32))))


def quantized(source, folder, *further):
    path, info = export(source, folder)
    inputs, out = inputs_for(info, "calibration", count=4), folder / "theirs.onnx"
    baseline.quantize_for_onnx_runtime(path, folder / "calibration.json", INT8, out, *further)
    return onnx.load(out), inputs.sample(0)


def test_a_patch_convolution_does_not_force_the_static_quantizer(tmp_path):
    source = vision_transformer()
    model, x = quantized(source, tmp_path)
    assert relative_error(reference(model, *x), reference(source, *x)) < 0.2
    assert {"Conv", "MatMulInteger"} <= {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(("flags", "count"), [({"avx2"}, 4), ({"avx2", "avx_vnni"}, 2)])
def test_without_vnni_seven_bit_weights_are_tried_too(tmp_path, monkeypatch, flags, count):
    monkeypatch.setattr(baseline, "architecture_of", lambda: "x86_64")
    monkeypatch.setattr(baseline, "cpu_flags", lambda: flags)
    model, _ = quantized(residual_network(classes=10), tmp_path, 1, tmp_path / "trials.json")
    result = read_result(tmp_path / "trials.json")
    snrs = {each["quantizer"]: each["snr_db"] for each in result["tried"]}
    assert len(snrs) == count and result["chosen"] in snrs
    assert count == 2 or snrs["quantize_static with reduce_range"] > 20
    # Whichever is kept, the row is an int8 one.
    floats = {each.name for each in model.graph.initializer if each.data_type == each.FLOAT}
    assert not [n for n in model.graph.node if n.op_type == "Conv" and n.input[1] in floats]


def network_with_outliers(spike):
    """One activation in 65,536 gains `spike`, and the next layer makes nothing of it."""
    rng, g = np.random.default_rng(0), Builder()
    spikes = np.zeros((1, 16, 64, 64))
    spikes[0, 0, 0, 0] = spike
    first = g("Conv", g.input([1, 16, 64, 64]), rng.normal(0, 0.1, (16, 16, 3, 3)), pads=[1] * 4)
    weights = rng.normal(0, 0.2, (16, 16, 1, 1))
    weights[:, 0] = 0
    return g.model(g("Conv", g("Add", first, spikes), weights))


@pytest.fixture
def static_only(monkeypatch):
    """Whether the dynamic quantizer is kept depends on the clock."""
    monkeypatch.setattr(baseline, "_recipes", lambda _: [baseline._Recipe(True, True)])


@pytest.mark.usefixtures("static_only")
def test_a_percentile_is_kept_where_outliers_ruin_min_max(tmp_path, monkeypatch):
    passes, activations = [], Ranges._activations
    monkeypatch.setattr(Ranges, "_activations", lambda self: passes.append(1) or activations(self))
    source = network_with_outliers(1000)
    model, x = quantized(source, tmp_path, 1, tmp_path / "trials.json")
    result = read_result(tmp_path / "trials.json")
    assert result["tried"][0]["snr_db"] < 6 and "at percentile 99.99 " in result["chosen"]
    assert relative_error(reference(model, *x), reference(source, *x)) < 0.1
    # One pass found the extremes, and another both percentiles.
    assert (len(result["tried"]), len(passes)) == (3, 2)


@pytest.mark.parametrize(("percentile", "sampled"), [(None, 2**21), (99.9, 2**21), (99.9, 2**16)])
def test_the_ranges_are_those_of_onnx_runtimes_calibrators(
    tmp_path, monkeypatch, percentile, sampled
):
    monkeypatch.setattr("bitsweep.baselines.onnx_runtime_ranges._SAMPLED_VALUES", sampled)
    path, info = export(network_with_outliers(0), tmp_path)
    inputs = inputs_for(info, "calibration", count=4)
    calibrator = create_calibrator(
        path,
        augmented_model_path=str(tmp_path / "augmented.onnx"),
        calibrate_method=CalibrationMethod.Percentile if percentile else CalibrationMethod.MinMax,
        extra_options={"percentile": percentile},
    )
    feeds = ({inputs.model.inputs[0].name: arrays[0]} for arrays, _ in inputs.batches())
    calibrator.collect_data(SimpleNamespace(get_next=lambda: next(feeds, None)))
    theirs, ours = calibrator.compute_data(), Ranges(onnx.load(path), inputs, 1).at(percentile)
    assert ours.keys() == theirs.keys()
    tolerance = 0.04 if sampled < 2**18 else 0.002 if percentile else 1e-5
    for name, ends in ours.items():
        np.testing.assert_allclose(ends, np.ravel(theirs[name].range_value), rtol=tolerance)


@pytest.mark.usefixtures("static_only")
def test_no_percentile_is_tried_where_min_max_is_accurate(tmp_path):
    quantized(network_with_outliers(0), tmp_path, 1, tmp_path / "trials.json")
    (trial,) = read_result(tmp_path / "trials.json")["tried"]
    assert "percentile" not in trial["quantizer"] and trial["snr_db"] > 20


@pytest.mark.parametrize(
    ("static", "dynamic", "best"),
    [
        ((14.8, 12), (10.5, 17), "dynamic"),
        ((5, 18), (40, 25), "static"),
        ((8, 10), (10, 20), "dynamic"),
        ((8, 35), (10, 45), "static"),
        ((1, 0), (10, 15), "dynamic"),
        ((8, 20), (8.1, 20.5), "static"),
    ],
)
def test_the_fastest_is_kept_unless_it_is_much_less_accurate(static, dynamic, best):
    trials = [baseline.Trial("static", *static), baseline.Trial("dynamic", *dynamic)]
    assert baseline.best_of(trials).quantizer == best
