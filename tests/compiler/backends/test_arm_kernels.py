"""Arm's kernels under QEMU, against NumPy."""

import numpy as np
import pytest

from bitsweep.support.numerics import relative_error
from bitsweep.targets.machine_code import telling_instructions
from helpers.arm import run_on_arm
from helpers.graphs import Builder, exact_convolution, reference, residual_network
from helpers.integers import exact_case
from helpers.precisions import quantized
from helpers.shapes import any_choice, draw_convolution

INSTRUCTIONS = {
    "cortex-a72": "smull",
    "neoverse-n1": "sdot",
    "neoverse-v1": "usmmla",
    "cortex-a7": "vmull",
}


@pytest.mark.parametrize("cpu", INSTRUCTIONS)
@pytest.mark.parametrize(
    ("kind", "weight_bits"), [("plain", 8), ("stem", 8), ("grouped", 4), ("depthwise", 8)]
)
def test_integer_sums_are_exact(tmp_path, cpu, kind, weight_bits):
    rng = np.random.default_rng([len(kind), list(INSTRUCTIONS).index(cpu)])
    model, x, expected = exact_case(rng, kind, weight_bits=weight_bits)
    got, code = run_on_arm(cpu, model, x, tmp_path, any_choice(rng, kind))
    np.testing.assert_array_equal(got, expected)
    assert kind == "depthwise" or INSTRUCTIONS[cpu] in telling_instructions(code)


@pytest.mark.parametrize("bits", [1, 2])
def test_armv7_counts_bits_with_vcnt_and_vpadal(tmp_path, bits):
    model, x, expected = exact_case(np.random.default_rng(bits), "plain", bits, bits)
    got, code = run_on_arm("cortex-a7", model, x, tmp_path)
    np.testing.assert_array_equal(got, expected)
    assert {"vcnt", "vpadal"} <= telling_instructions(code).keys()


@pytest.mark.parametrize("kind", ["plain", "winograd"])
def test_armv7_floats(tmp_path, kind):
    rng, g = np.random.default_rng(0), Builder()
    shape, size, attributes = draw_convolution(rng, kind)
    x, weights = rng.standard_normal(shape, np.float32), rng.normal(size=size)
    model = g.model(g("Conv", g.input(shape), weights, **attributes))
    got, _ = run_on_arm("cortex-a7", model, x, tmp_path, any_choice(rng, kind))
    assert relative_error([got], [exact_convolution(x, weights, **attributes)]) < 1e-5


@pytest.mark.parametrize("cpu", ["cortex-a7", "neoverse-v1"])
def test_a_network_requantizes_in_vectors(tmp_path, cpu):
    model, x = quantized(residual_network(classes=20), tmp_path)
    got, code = run_on_arm(cpu, model, x, tmp_path)
    assert relative_error([got], reference(model, x)) < 0.02
    assert "rint" not in code.replace("frint", "")
