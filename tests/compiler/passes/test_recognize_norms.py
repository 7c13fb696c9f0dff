"""Norms that are written as several operators, against ONNX Runtime."""

import numpy as np
import pytest

from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled
from helpers.graphs import Builder, reference
from helpers.norms import spelled_norm
from helpers.precisions import bundled
from helpers.verifying import Row


def run(model, shape):
    x = np.random.default_rng(0).normal(2, 3, shape).astype(np.float32)
    compiled = Compiled(model, batch=shape[0])
    assert relative_error([compiled(x)], reference(model, x)) < 2e-6
    return compiled


@pytest.mark.parametrize(
    ("shape", "axis", "how", "kernel"),
    [
        ((2, 5, 37), -1, {}, "layer_norm"),
        ((2, 20, 3, 4), 1, {"subtracts_twice": True}, "layer_norm"),
        ((2, 5, 48), 2, {"centres": False, "inverts": True}, "rms_norm"),
        ((3, 40), 1, {"centres": False, "multiplies": True}, "rms_norm"),
    ],
)
def test_each_spelling_becomes_one_kernel_with_its_gain(shape, axis, how, kernel):
    g = Builder()
    compiled = run(g.model(spelled_norm(g, g.input(shape), shape, axis, **how)), shape)
    assert compiled.count(kernel) == 1 and not compiled.count("TVM's lowering")


@pytest.mark.parametrize("how", [{"power": 4}, {"axis": 1}])
def test_what_only_looks_like_a_norm_is_left(how):
    g, shape = Builder(), (2, 6, 6)
    result = spelled_norm(g, g.input(shape), shape, **{"axis": 2} | how)
    assert not run(g.model(result), shape).count("_norm")


def test_a_mean_over_another_axis_is_not_taken_for_the_norms_own():
    g, shape = Builder(), (2, 6, 6)
    x = g.input(shape)
    centred = g("Sub", x, g("ReduceMean", x, g.constant([1], "int64")))
    compiled = run(g.model(spelled_norm(g, centred, shape, 2, centres=False)), shape)
    assert compiled.count("rms_norm") == 1


def test_between_integer_layers_it_passes_verification(tmp_path):
    rng, g, shape = np.random.default_rng(0), Builder(), (1, 7, 32)
    x = g.input(["N", *shape[1:]])
    for centres in (True, False):
        x = g("MatMul", spelled_norm(g, x, shape, 2, centres), rng.normal(0, 0.2, (32, 32)))
    result = Row(g.model(x), tmp_path, bundled("int8")).compile().verify()
    assert result["confirmed_results"] == result["kernel_results"]
