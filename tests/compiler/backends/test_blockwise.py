"""Grouped weights on activations that are rounded in blocks, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from bitsweep.formats import SMALLEST_BLOCK_SCALE
from bitsweep.results.model import SizeRange
from helpers.amx import AMX, tiles  # noqa: F401
from helpers.arm import TARGETS, run_on_arm
from helpers.compiling import Compiled
from helpers.graphs import Builder

INPUTS, OUTPUTS = 128, 40
# The type, the group's size, and whether it has zero points.
FORMS = [(ml_dtypes.int4, 32, False), (ml_dtypes.uint4, 64, True), (np.int8, 32, False)]


def layers(rows, forms=FORMS, outputs=OUTPUTS):
    """The graph, and the real weights of each of its layers."""
    rng, g = np.random.default_rng(0), Builder()
    x, results, real = g.input([rows, INPUTS]), [], []
    parted = g("Reshape", x, g.constant([0, -1, 32], "int64"))
    largest = g("ReduceMax", g("Abs", parted), g.constant([-1], "int64"), keepdims=0)
    scale, blocks = g("Max", g("Div", largest, 127), SMALLEST_BLOCK_SCALE), {"block_size": 32}
    steps = g("QuantizeLinear", x, scale, output_dtype=TensorProto.INT8, **blocks)
    rounded = g("DequantizeLinear", steps, scale, **blocks)
    for dtype, group, has_zeros in forms:
        low, high, groups = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max, INPUTS // group
        codes = rng.integers(low, high + 1, (INPUTS, outputs))
        # The ends of the range would show a sum that saturates.
        codes[:, :2] = low, high
        zeros = rng.integers(low, high + 1, (groups, outputs)) * has_zeros
        scales = rng.normal(0, 1 / high, (groups, outputs)).astype(np.float16)
        stored = g.constant(codes, dtype), scales, g.constant(zeros, dtype)
        weights = g("DequantizeLinear", *stored, axis=0, block_size=group)
        results.append(g("MatMul", rounded, weights))
        real.append((codes - zeros.repeat(group, 0)) * scales.repeat(group, 0).astype(float))
    return g.model(*results), real


def sample(rows):
    x = np.random.default_rng(rows).standard_normal((rows, INPUTS), np.float32)
    x[0, :32], x[0, 32:64], x[0, 64:96] = 3, -3, 0
    return x


def require_right(got, x, weights):
    blocks = x.reshape(-1, 32)
    scale = np.maximum(abs(blocks).max(1, keepdims=True) / np.float32(127), SMALLEST_BLOCK_SCALE)
    rounded = (np.rint(blocks / scale) * scale).reshape(x.shape)
    np.testing.assert_allclose(got, rounded @ weights, atol=1e-4)


def test_any_number_of_rows_on_every_instruction_set(machine):
    model, real = layers("rows")
    compiled = Compiled(model, machine, ranges={"rows": SizeRange(low=1, high=200, usual=20)})
    assert compiled.is_all_integer and compiled.count("blockwise") == len(FORMS)
    assert not compiled.count("TVM's lowering")
    for x in map(sample, (1, 2, 13, 131)):
        for got, weights in zip(compiled(x), real, strict=True):
            require_right(got, x, weights)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("outputs", [40, 64])
def test_any_number_of_rows_on_tiles(outputs):
    model, real = layers("rows", outputs=outputs)
    compiled = Compiled(model, AMX, ranges={"rows": SizeRange(low=1, high=200, usual=20)})
    assert compiled.count("int8 tiles") == len(FORMS)
    for x in map(sample, (1, 2, 33, 131)):
        for got, weights in zip(compiled(x), real, strict=True):
            require_right(got, x, weights)


def test_nan_reaches_only_its_own_row_and_the_rounding_can_be_left_to_tvm():
    (model, (weights,)), x = layers(5, FORMS[:1]), sample(5)
    require_right(Compiled(model, passes="O1")(x), x, weights)
    x[3, 70] = np.nan
    assert np.isnan(Compiled(model)(x)).mean(axis=1).tolist() == [0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("cpu", "instruction"), [*zip(TARGETS, ("smull", "sdot", "smmla", "vmull"), strict=True)]
)
def test_arm(cpu, instruction, tmp_path):
    for rows, form in ((1, FORMS[0]), (7, FORMS[2] if "v1" in cpu else FORMS[1])):
        (model, (weights,)), x = layers(rows, [form]), sample(rows)
        got, code = run_on_arm(cpu, model, x, tmp_path)
        require_right(got, x, weights)
        assert instruction in code
