"""Activations with a scale for each token, which is found as the model runs."""

import numpy as np
import onnx
import pytest
from pydantic import ValidationError

from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled
from helpers.graphs import Builder, reference, residual_network
from helpers.precisions import bundled, quantized

DYNAMIC = bundled("int8-dynamic")


def operators(model, name):
    return sum(node.op_type == name for node in model.graph.node)


@pytest.mark.parametrize("operator", ["MatMul", "Gemm", "Gemm without a bias"])
def test_tokens_of_any_size_keep_their_digits_on_the_integer_kernels(tmp_path, operator):
    rng, g = np.random.default_rng(0), Builder()
    x, bias = g.input([9, 48]), rng.normal(0, 0.1, 32)

    def dense(weights):
        if operator == "MatMul":
            return g("Add", g("MatMul", x, weights.T), bias)
        return g("Gemm", x, weights, *[bias][: operator == "Gemm"], transB=1)

    source = g.model(g("Sub", *map(dense, rng.normal(size=(2, 32, 48)))))
    weights = DYNAMIC.weights.model_copy(update={"bias_correction": False})
    model, _ = quantized(source, tmp_path, bundled("int8-dynamic", weights=weights))
    onnx.checker.check_model(model, full_check=True)
    assert operators(model, "QuantizeLinear") == 1
    unseen = np.float32(rng.normal(size=(9, 48)) * np.logspace(-3, 5, 9)[:, None])
    compiled = Compiled(model)
    assert compiled.is_all_integer
    for got in (reference(model, unseen)[0], compiled(unseen)):
        for row, exact in zip(got, reference(source, unseen)[0], strict=True):
            assert 0.002 < relative_error([row], [exact]) < 0.02


def test_convolutions_keep_float_activations(tmp_path):
    source = residual_network()
    model, x = quantized(source, tmp_path, DYNAMIC)
    assert operators(model, "QuantizeLinear") == operators(model, "Gemm") == 1
    assert relative_error(reference(model, x), reference(source, x)) < 0.02


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"activations": {"bits": 4, "per_token": True}}, "per_token is for 8-bit"),
        ({"activations": {"bits": 8, "per_token": True, "per_channel": True}}, "per_token is for"),
        ({"activations": {"bits": 8, "per_token": True, "group_size": 32}}, "exclude each other"),
        ({"weights": {"bits": 4, "group_size": 32}}, "without a group_size"),
    ],
)
def test_what_cannot_go_with_it_is_refused(changes, cause):
    with pytest.raises(ValidationError, match=cause):
        bundled("int8-dynamic", **changes)
