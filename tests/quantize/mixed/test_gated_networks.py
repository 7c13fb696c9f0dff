"""The search and the layer table on networks with pooling, gates and shortcuts, or a winner."""

import csv

import numpy as np
import onnx
import pytest

from bitsweep.quantize.bit_config import BitConfig
from bitsweep.quantize.driver import quantize_file
from bitsweep.quantize.mixed.search import quantize_mixed
from bitsweep.quantize.state import QuantizerState
from bitsweep.support.numerics import relative_error
from bitsweep.targets.cpu_features import resolve
from bitsweep.tuning.layer_times import time_layers
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference
from helpers.precisions import bundled
from helpers.stored import read_result, write_result


def gated():
    """A squeeze-and-excitation block whose input has one loud channel, which nothing uses."""
    rng, g = np.random.default_rng(0), Builder()
    loud = np.ones((8, 1, 1))
    loud[0] = 300

    def conv(x, gains=1):
        return g("Conv", x, rng.normal(0, 8**-0.5, (8, 8, 1, 1)) * gains)

    x = conv(g.input([1, 8, 4, 4]), loud[:, None])
    gate = g("Sigmoid", conv(g("GlobalAveragePool", x), loud == 1))
    quiet = g("Mul", g("Mul", x, gate), loud == 1)
    return g.model(conv(g("Tanh", quiet))), x


def calibrated(source, folder, count):
    path, info = export(source, folder)
    return path, inputs_for(info, "calibration", count=count)


def snr_db(model, source, inputs):
    pairs = (
        [np.stack([reference(each, *inputs.sample(i))[0] for i in range(len(inputs))])]
        for each in (model, source)
    )
    return -20 * np.log10(relative_error(*pairs))


def test_narrowing_one_layer_leaves_the_other_layers_tensors_wide(tmp_path):
    source, _ = gated()
    path, inputs = calibrated(source, tmp_path, 8)
    state = QuantizerState(onnx.load(path), inputs, bundled("mixed"), 1)
    widths = state.configs(BitConfig(16, 16)) | {state.layers[-1].name: BitConfig(8, 8)}
    assert snr_db(state.quantized(widths), source, inputs) > 30


def test_the_table_has_the_noise_of_a_pooled_and_gated_tensor(tmp_path):
    source, pooled = gated()
    path, inputs = calibrated(source, tmp_path, 8)
    outputs = tmp_path / "out.onnx", tmp_path / "layers.csv"
    per_tensor = bundled("int8", activations={"bits": 8}, float_below_db=None)
    quantize_file(path, tmp_path / "calibration.json", per_tensor, 1, *outputs)
    with outputs[1].open(newline="") as file:
        worst = max(csv.DictReader(file), key=lambda line: float(line["sensitivity"]))
    assert (worst["layer"], worst["operator"]) == (pooled, "GlobalAveragePool+Mul")
    whole = snr_db(onnx.load(outputs[0]), source, inputs)
    assert float(worst["output_snr_db"]) == pytest.approx(whole, abs=1)


def searched(folder, ending):
    rng, g = np.random.default_rng(0), Builder()
    hidden = g("Tanh", g("MatMul", g.input([1, 16]), rng.normal(0, 0.25, (16, 32))))
    path, _ = calibrated(
        g.model(*ending(g, g("MatMul", hidden, rng.normal(size=(32, 10))), hidden)), folder, 30
    )
    write_result(folder / "t.json", {}, {"llvm": resolve("host"), "threads": 1, "cpu_flags": []})
    outputs = [folder / name for name in ("mixed.onnx", "layers.csv", "search.json")]
    precision = bundled("mixed-size")
    quantize_mixed(
        path, folder / "calibration.json", folder / "t.json", precision, time_layers, *outputs
    )
    return read_result(outputs[2])


@pytest.mark.parametrize(
    "ending",
    [
        lambda g, scores, hidden: [g("ArgMax", scores, axis=1)],
        lambda g, scores, hidden: [g("Cast", g("ArgMax", scores, axis=1, keepdims=0), to=6)],
        lambda g, scores, hidden: [g("ArgMax", scores, axis=1), hidden, scores],
    ],
)
def test_a_model_that_names_the_winner_is_searched_by_its_scores(tmp_path, ending):
    plain = searched(tmp_path / "plain", lambda g, scores, hidden: [scores])
    result = searched(tmp_path / "winner", ending)
    assert result["chosen"] == plain["chosen"] and result["limit_met"]
    assert result["expected_drop"] == pytest.approx(plain["expected_drop"])
    assert "nothing shows that it has classes" in plain["notes"][0]
