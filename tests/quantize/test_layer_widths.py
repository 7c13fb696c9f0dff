"""Layers that do not take their precision's widths: by a pattern, or for their noise."""

import csv

import numpy as np
import onnx
import pytest

from bitsweep.quantize.driver import quantize_file
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference, residual_network
from helpers.precisions import bundled

FP32 = bundled("fp32")


def run(folder, source, name="int8", **changes):
    path, info = export(source, folder)
    inputs = inputs_for(info, "calibration", count=8)
    outputs = folder / "out.onnx", folder / "layers.csv"
    quantize_file(path, folder / "calibration.json", bundled(name, **changes), 1, *outputs)
    with outputs[1].open(newline="") as file:
        return onnx.load(outputs[0]), list(csv.DictReader(file)), inputs.sample(0)[0]


def chain(layers=4, loud=None):
    """At the input of the layer `loud`, one token is far larger than those that are kept."""
    rng, g, is_first = np.random.default_rng(0), Builder(), np.arange(8)[:, None] == 0
    x = g.input([1, 8, 16])
    for index in range(layers):
        x = g("Mul", x, np.where(is_first, 500, 1)) if index == loud else x
        x = g("MatMul", x, np.linalg.qr(rng.normal(size=(16, 16)))[0])
        g.nodes[-1].name = f"blocks.{index // 2}.dense{index % 2}"
        x = g("Mul", g("Tanh", g("Mul", x, ~is_first) if index == loud else x), 1.3)
    return g.model(x)


def bits(rows):
    return [(int(row["weight_bits"]), int(row["activation_bits"])) for row in rows]


@pytest.mark.parametrize(
    ("name", "own"), [("fp32", (32, 32)), ("int16", (16, 16)), ("fp16", (16, 16)), ("w4a8", (4, 8))]
)
def test_a_pattern_sets_the_widths_of_its_layers_and_a_later_one_wins(tmp_path, name, own):
    patterns = {"blocks.0.*": bundled(name), "*.dense1": FP32}
    model, rows, x = run(tmp_path, chain(), layers=patterns)
    assert bits(rows) == [own, (32, 32), (8, 8), (32, 32)]
    assert [bool(row["snr_db"]) for row in rows] == [name != "fp32", False, True, False]
    rounded = sum(node.op_type == "QuantizeLinear" for node in model.graph.node)
    assert rounded == 1 + (name in ("int16", "w4a8"))
    assert relative_error([Compiled(model)(x)], reference(model, x)) < 0.005


def test_a_float_precision_of_weights_can_have_an_integer_layer(tmp_path):
    _, rows, _ = run(tmp_path, chain(), "fp8", layers={"blocks.1.dense0": bundled("int8")})
    assert bits(rows) == [(8, 32), (8, 32), (8, 8), (8, 32)]


def test_with_everything_in_float_the_model_is_the_float_one(tmp_path):
    source = residual_network(1)
    model, _, x = run(tmp_path, source, layers={"*": FP32})
    assert relative_error(reference(model, x), reference(source, x)) < 1e-5


def test_a_pattern_that_matches_nothing_is_an_error(tmp_path):
    with pytest.raises(
        BitsweepError, match=r"'Blocks.1.dense0' matches no layer.*'blocks.1.dense0'"
    ):
        run(tmp_path, chain(), layers={"Blocks.1.dense0": FP32})


def test_the_table_names_every_rounded_tensor(tmp_path):
    model, rows, _ = run(tmp_path, residual_network(1))
    written = (node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear")
    listed = {name for row in rows for name in row["tensors"].split()}
    assert listed == {name.removesuffix("_quantized") for name in written}


def test_a_layer_that_would_ruin_the_outputs_stays_in_float(tmp_path):
    source = chain(12, loud=5)
    model, rows, x = run(tmp_path, source)
    assert [index for index, row in enumerate(rows) if row["spared_snr_db"]] == [5]
    assert bits(rows) == [(8, 8)] * 5 + [(32, 32)] + [(8, 8)] * 6
    ruined, _, _ = run(tmp_path, source, float_below_db=None)
    errors = [relative_error(reference(each, x), reference(source, x)) for each in (model, ruined)]
    assert errors[0] < 0.06 and errors[1] > 0.5


def test_no_layer_is_spared_against_a_pattern_or_at_much_cost(tmp_path):
    _, pinned, _ = run(tmp_path, chain(12, loud=5), layers={"blocks.2.*": bundled("int8")})
    _, costly, _ = run(tmp_path, chain(4, loud=2))
    assert {*bits(pinned), *bits(costly)} == {(8, 8)}


def test_a_mask_of_minus_infinity_is_not_rounded(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    x = g.input([1, 4, 6, 6])
    mask = g("Where", g("Greater", x, -1.0), x, -np.inf)
    scores = g("Add", g("Conv", g("Tanh", x), rng.normal(size=(4, 4, 1, 1))), mask)
    source = g.model(g("Sigmoid", scores))
    model, _, x = run(tmp_path, source)
    got, exact = reference(model, x), reference(source, x)
    assert relative_error(got, exact) < 0.02 and (got[0][x <= -1] < 1e-6).all()
