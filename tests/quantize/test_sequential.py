"""Layers that are rounded in order: by Qronos, and for activations that are rounded in blocks."""

import csv
from itertools import pairwise

import numpy as np
import onnx
import pytest
from pydantic import ValidationError

from bitsweep.quantize.driver import quantize_file
from bitsweep.quantize.settings import Precision
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference
from helpers.precisions import bundled, quantize

WIDTHS = (64, 96, 40, 64, 32)
QRONOS = {"bits": 4, "rounding": "qronos"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Its inputs lie near a few directions, as a network's activations do."""
    rng, g, folder = np.random.default_rng(0), Builder(), tmp_path_factory.mktemp("layerwise")
    x = g.input(["N", 16, WIDTHS[0]])
    for sizes in pairwise(WIDTHS):
        x = g("Tanh", g("MatMul", x, rng.normal(0, sizes[0] ** -0.5, sizes)))
    samples = rng.normal(size=(80, 16, 6)) @ rng.normal(0, 0.4, (6, WIDTHS[0]))
    samples = (samples + rng.normal(0, 0.05, samples.shape)).astype(np.float32)
    np.savez(folder / "data.npz", x=samples[:64])
    path, info = export(g.model(x), folder)
    return path, inputs_for(info, "calibration", folder / "data.npz"), samples[64:]


def error_of(files, precision):
    path, inputs, unseen = files
    model = quantize(path, inputs, precision)
    onnx.checker.check_model(model, full_check=True)
    return relative_error(reference(model, unseen), reference(onnx.load(path), unseen))


def test_each_method_lowers_the_error_on_inputs_that_it_did_not_see(files):
    plain = {"bits": 4, "group_size": 32}
    forms = [plain, plain | {"signed_scales": True}, bundled("w4g32a8").weights]
    nearest, signed, fitted = (error_of(files, bundled("w4g32a8", weights=x)) for x in forms)
    assert signed < nearest and fitted < 0.5 * signed
    assert error_of(files, bundled("w8g32a8")) < 0.02


def test_qronos_makes_up_for_the_layers_before(files):
    gptq, qronos = (
        error_of(files, Precision(weights={"bits": 3, "rounding": rounding}))
        for rounding in ("gptq", "qronos")
    )
    assert qronos < 0.9 * gptq


@pytest.mark.parametrize(
    "keys",
    [
        {"weights": QRONOS, "activations": {"bits": 8}},
        {"weights": QRONOS, "float_below_db": 20},
        {"weights": QRONOS, "layers": {"*": bundled("int8")}},
        {"weights": {"bits": 4}, "layers": {"*": {"weights": QRONOS}}},
    ],
)
def test_what_cannot_go_with_qronos_is_refused(keys):
    with pytest.raises(ValidationError, match="qronos"):
        Precision(**keys)


def test_layers_keep_their_own_precision_and_the_table_says_what_ran(files):
    precision = bundled("w4g32a8", layers={"matmul0": {}, "matmul6": bundled("w8g32a8")})
    inputs, out, table_path = map(files[0].with_name, ("calibration.json", "q.onnx", "layers.csv"))
    quantize_file(files[0], inputs, precision, 1, out, table_path)
    onnx.checker.check_model(out, full_check=True)
    with table_path.open() as table:
        rows = [(row["weight_bits"], row["activation_bits"]) for row in csv.DictReader(table)]
    # The third layer's 40 inputs are no whole blocks.
    assert rows == [("32", "32"), ("4", "8"), ("4", "32"), ("8", "8")]
    with pytest.raises(BitsweepError, match="'nothing' matches no layer"):
        quantize_file(
            files[0], inputs, bundled("w4g32a8", layers={"nothing": {}}), 1, out, table_path
        )


@pytest.mark.parametrize(
    "changes",
    [
        {"smoothing": 0.5},
        {"weights": {"bits": 4}},
        {"weights": {"bits": 4, "group_size": 48}},
        {"activations": {"bits": 4, "group_size": 32}},
        {"layers": {"*": bundled("int8")}},
    ],
)
def test_what_cannot_go_with_blocks_is_refused(changes):
    with pytest.raises(ValidationError, match="group_size"):
        bundled("w4g32a8", **changes)
