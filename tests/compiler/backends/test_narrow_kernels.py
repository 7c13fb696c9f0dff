"""Seeded property tests of the widths other than 8 and 32 bits, against NumPy."""

import subprocess
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from bitsweep.compiler.backends.cpu.microkernels import bfloat
from bitsweep.results.model import SizeRange
from helpers.compiling import Compiled, Machine, context_of
from helpers.emulation import emulated_bfloat_dot
from helpers.graphs import Builder, exact_convolution
from helpers.shapes import KINDS, any_choice, draw_convolution

UNGROUPED = ["plain", "winograd", "pointwise"]
HALVES = {np.float16: TensorProto.FLOAT16, ml_dtypes.bfloat16: TensorProto.BFLOAT16}


def draw_values(rng, low, high, shape, step=1):
    """Half of the draws hold only the extremes."""
    levels = np.arange(low, high + 1, step)
    return rng.choice(levels[[0, -1]] if rng.random() < 0.5 else levels, shape)


def draw_weights(rng, g, bits, shape, form):
    """The integers less their zero point, and the graph's name for them."""
    ones, top = np.ones(shape[0]), 2**bits - 1
    if form == "zero points":
        stored, zeros = draw_values(rng, 0, top, shape), rng.integers(0, top + 1, shape[0])
        name = g.dequantize(stored, ones, zeros, ml_dtypes.uint4)
        return stored - zeros[:, None, None, None], name
    bounds = {"unsigned": (0, top, 1), "signed": (-top // 2, top // 2, 1), "odd": (-top, top, 2)}
    low, high, step = bounds[form]
    stored = draw_values(rng, low, high, shape, step)
    return stored, g.dequantize(stored, ones, 0, "int8")


def assert_exact(g, source, values, weights, attributes, machine, choose, given):
    model = g.model(g("Conv", source, weights[1], **attributes))
    compiled = Compiled(model, machine, choose=choose)
    expected = exact_convolution(values, weights[0], **attributes)
    np.testing.assert_array_equal(compiled(given), expected.astype(np.float32))
    assert compiled.is_all_integer
    return compiled


def check_packed(machine, rng, kind, bits, form):
    shape, weight_shape, attributes = draw_convolution(rng, kind)
    g, zero, x = Builder(), int(rng.integers(256)), draw_values(rng, 0, 255, shape)
    source = g.dequantize(g.input(shape, "uint8"), 1.0, zero)
    weights = draw_weights(rng, g, bits, weight_shape, form)
    choose = any_choice(rng, kind)
    compiled = assert_exact(
        g, source, x - zero, weights, attributes, machine, choose, x.astype("uint8")
    )
    assert compiled.count(f"stored as {bits}-bit") == 1


@pytest.mark.parametrize(("bits", "kind"), list(zip([4, 3, 2, 1], KINDS, strict=False)))
def test_packed_weights_are_exact_on_every_instruction_set(machine, bits, kind):
    check_packed(machine, np.random.default_rng(bits), kind, bits, "signed")


@pytest.mark.parametrize("form", ["signed", "zero points"])
@pytest.mark.parametrize("kind", KINDS)
def test_packed_weights_of_any_shape(kind, form):
    rng = np.random.default_rng([KINDS.index(kind), len(form)])
    check_packed(Machine(), rng, kind, int(rng.integers(1, 5)), form)


@pytest.mark.parametrize(("bits", "form"), [(2, "odd"), (3, "signed"), (1, "unsigned")])
def test_packed_depthwise_weights(bits, form):
    check_packed(Machine(), np.random.default_rng(bits), "depthwise", bits, form)


def check_small(machine, rng, weights_of, source_bits, choose):
    shape, weight_shape, attributes = draw_convolution(rng, "winograd")
    shape[1] = weight_shape[1] = 16 * -(-shape[1] // 16) if rng.random() < 0.7 else shape[1]
    g, top = Builder(), 2**source_bits - 1
    zero, x = int(rng.integers(top + 1)), draw_values(rng, 0, top, shape)
    source = g.round_trip(g("Clip", g.input(shape), -zero, top - zero), 1, zero)
    weights = draw_weights(rng, g, weights_of[0], weight_shape, weights_of[1])
    given = (x - zero).astype("float32")
    return assert_exact(g, source, x - zero, weights, attributes, machine, choose, given)


def test_winograd_in_bytes_is_exact_on_every_instruction_set(machine):
    rng = np.random.default_rng(0)
    compiled = check_small(machine, rng, (4, "signed"), 4, any_choice(rng, "winograd-bytes"))
    (entry,) = (each for each in compiled.operators if each.multiply_adds)
    in_bytes = "Winograd F(2,3)" in entry.implementation and entry.arithmetic == "int8"
    assert in_bytes == bool(compiled.context.backend.machine.byte_pairs)


@pytest.mark.parametrize("seed", range(6))
def test_any_algorithm_is_exact_for_few_bits(seed):
    rng = np.random.default_rng(seed)
    weights_of = [(2, "odd"), (3, "zero points"), (3, "odd")][seed % 3]
    kind = ["winograd-bytes", "in registers", "plain", "winograd"][seed % 4]
    check_small(Machine(), rng, weights_of, 2 + seed % 3, any_choice(rng, kind))


def check_bit_serial(machine, rng, weight_bits, source_bits, form):
    shape, weight_shape, attributes = draw_convolution(rng, str(rng.choice(UNGROUPED)))
    g, top = Builder(), 2**source_bits - 1
    dtype = str(rng.choice(["uint8", "int8"]))
    low = int(rng.choice([0, 7] if dtype == "uint8" else [0, -top]))
    zero = low + int(rng.integers(top + 1))
    stored = g.quantize(g.input(shape), 1.0, zero, dtype)
    narrowed = g("Clip", stored, g.constant(low, dtype), g.constant(low + top, dtype))
    source = g.dequantize(narrowed, 1.0, zero, dtype)
    x = draw_values(rng, low - 2, low + top + 2, shape) - zero
    weights = draw_weights(rng, g, weight_bits, weight_shape, form)
    values, choose = np.clip(x, low - zero, low + top - zero), any_choice(rng, "bit-serial")
    compiled = assert_exact(
        g, source, values, weights, attributes, machine, choose, x.astype("float32")
    )
    assert compiled.count("population count") == compiled.count(f"as {weight_bits}-bit") == 1


@pytest.mark.parametrize(("weight_bits", "source_bits"), [(1, 1), (2, 2)])
def test_bit_serial_sums_are_exact_on_every_instruction_set(machine, weight_bits, source_bits):
    check_bit_serial(machine, np.random.default_rng(weight_bits), weight_bits, source_bits, "odd")


@pytest.mark.parametrize("form", ["unsigned", "signed", "odd", "zero points"])
@pytest.mark.parametrize(("weight_bits", "source_bits"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_bit_serial_weights_of_any_form(weight_bits, source_bits, form):
    rng = np.random.default_rng([weight_bits, source_bits, ord(form[0])])
    check_bit_serial(Machine(), rng, weight_bits, source_bits, form)


def check_words(machine, rng, kind, largest):
    shape, weight_shape, attributes = draw_convolution(rng, kind)
    g, limits = Builder(), np.iinfo(str(rng.choice(["uint16", "int16"])))
    x, zero = draw_values(rng, limits.min, limits.max, shape), int(rng.integers(limits.max))
    source = g.dequantize(g.input(shape, limits.dtype), 1.0, zero, limits.dtype)
    stored = draw_values(rng, -largest, largest, weight_shape)
    weights, choose = (stored, g.dequantize(stored, 1.0, 0, "int16")), any_choice(rng, "")
    assert_exact(g, source, x - zero, weights, attributes, machine, choose, x.astype(limits.dtype))


@pytest.mark.parametrize("kind", ["plain", "stem", "depthwise"])
def test_16_bit_sums_are_exact_on_every_instruction_set(machine, kind):
    check_words(machine, np.random.default_rng(KINDS.index(kind)), kind, 32767)


@pytest.mark.parametrize("largest", [7, 127, 32767])
@pytest.mark.parametrize("kind", ["pointwise", "grouped"])
def test_16_bit_activations_with_any_weights(kind, largest):
    check_words(Machine(), np.random.default_rng(largest), kind, largest)


@pytest.mark.parametrize(("value", "weight"), [(0, -32767), (65535, 32767), (32767, 1)])
def test_the_longest_16_bit_sum_does_not_wrap(value, weight):
    g, size = Builder(), 2**16
    x = g.dequantize(g.input([1, size], "uint16"), 1.0, 32768, "uint16")
    compiled = Compiled(
        g.model(g("MatMul", x, g.dequantize(np.full((size, 1), weight), 1.0, 0, "int16")))
    )
    got = compiled(np.full((1, size), value, np.uint16)).item()
    assert got == np.float32(size * (value - 32768) * weight) and compiled.is_all_integer


def assert_close(compiled, given, x, weights, attributes):
    expected = exact_convolution(x.astype(np.float64), weights.astype(np.float64), **attributes)
    np.testing.assert_allclose(compiled(given), expected, atol=2e-5 * abs(expected).max())


def check_halves(machine, rng, kind, half):
    shape, weight_shape, attributes = draw_convolution(rng, kind)
    g, x = Builder(), rng.standard_normal(shape, np.float32)
    weights = rng.standard_normal(weight_shape).astype(half)
    narrow = g("Cast", g.input(shape), to=HALVES[half]), g.constant(weights, half)
    y = g("Conv", *(g("Cast", each, to=TensorProto.FLOAT) for each in narrow), **attributes)
    compiled = Compiled(g.model(y), machine, choose=any_choice(rng, kind))
    assert_close(compiled, x, x.astype(half), weights, attributes)
    assert compiled.count("TVM's") == 0
    assert compiled.count(f"stored as {np.dtype(half).name}") == 1 - compiled.count("depthwise")
    return compiled


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_rounds_as_its_casts_do(kind, half):
    check_halves(Machine(), np.random.default_rng(KINDS.index(kind)), kind, half)


@pytest.mark.parametrize(("half", "kind"), list(zip(HALVES, ["plain", "winograd"], strict=True)))
def test_half_precision_on_every_instruction_set(machine, half, kind):
    check_halves(machine, np.random.default_rng(7), kind, half)


@pytest.mark.parametrize("kind", ["plain", "depthwise", "winograd"])
def test_a_layer_reads_the_bfloats_that_the_one_before_it_wrote(kind):
    if not context_of().backend.stores_bfloats:
        pytest.skip("this CPU lacks AVX-512 BF16")
    rng, g, half = np.random.default_rng(KINDS.index(kind)), Builder(), ml_dtypes.bfloat16
    shape, weight_shape, attributes = draw_convolution(rng, kind)
    shape = (*shape[:2], shape[2] + 1, shape[3])
    x = rng.standard_normal(shape, np.float32)
    weights = rng.standard_normal(weight_shape).astype(half)
    pooled = g("MaxPool", g.input(shape), kernel_shape=[2, 1])
    narrow = g("Cast", pooled, to=HALVES[half]), g.constant(weights, half)
    y = g("Conv", *(g("Cast", operand, to=TensorProto.FLOAT) for operand in narrow), **attributes)
    compiled = Compiled(g.model(y), choose=any_choice(rng, kind))
    assert compiled.count("to bfloat16)") == compiled.count("(bfloat16 to") == 1
    largest = np.maximum(x[:, :, 1:], x[:, :, :-1])
    assert_close(compiled, x, largest.astype(half), weights, attributes)


def test_dynamic_rows_of_bfloats_need_not_fill_their_blocks():
    rng, g, half = np.random.default_rng(0), Builder(), ml_dtypes.bfloat16
    matrices = [rng.integers(-2, 3, shape).astype(half) for shape in ((7, 20), (20, 2))]
    y = g.input(["rows", 7])
    for matrix in matrices:
        narrow = g("Cast", y, to=HALVES[half]), g.constant(matrix, half)
        y = g("MatMul", *(g("Cast", operand, to=TensorProto.FLOAT) for operand in narrow))
    compiled = Compiled(g.model(y), ranges={"rows": SizeRange(low=1, usual=8, high=99)})
    assert compiled.count("to bfloat16)") == context_of().backend.stores_bfloats
    for rows in (1, 5, 99):
        x = rng.integers(-9, 10, (rows, 7)).astype(np.float32)
        first, second = (matrix.astype(np.float32) for matrix in matrices)
        np.testing.assert_array_equal(compiled(x), x @ first @ second)


@pytest.mark.parametrize("kind", ["plain", "stem"])
def test_the_bfloat_dot_product_on_any_cpu(monkeypatch, kind):
    monkeypatch.setattr(bfloat, "define_dot", lambda *_: None)
    monkeypatch.setattr(bfloat, "dot", emulated_bfloat_dot)
    machine = Machine(
        "host", replace(context_of().backend.machine, name="emulated", bfloat_dot="emulated")
    )
    compiled = check_halves(machine, np.random.default_rng(3), kind, ml_dtypes.bfloat16)
    assert compiled.count("bfloat16 dot product") == 1


@pytest.mark.parametrize("kind", KINDS)
def test_every_fp8_weight_is_decoded(kind):
    rng, g, e4m3 = np.random.default_rng(KINDS.index(kind)), Builder(), ml_dtypes.float8_e4m3fn
    shape, weight_shape, attributes = draw_convolution(rng, kind)
    codes = np.arange(256, dtype=np.uint8).view(e4m3)
    # Each output channel holds numbers of one size, so that the small ones count too.
    by_size = codes[np.argsort(abs(codes.astype(np.float32)))[:254]]
    first = (
        rng.integers(0, 230, (weight_shape[0], 1, 1, 1))
        * (np.arange(weight_shape[0]) > 0)[:, None, None, None]
    )
    stored = by_size[first + rng.integers(0, 25, weight_shape)]
    scales = (1 / abs(by_size[first.ravel() + 24].astype(np.float32))).astype(np.float32)
    y = g("Conv", g.input(shape), g.dequantize(stored, scales, 0, e4m3), **attributes)
    compiled, x = (
        Compiled(g.model(y), choose=any_choice(rng, kind)),
        rng.standard_normal(shape, np.float32),
    )
    assert_close(
        compiled, x, x, stored.astype(np.float32) * scales[:, None, None, None], attributes
    )
    assert compiled.count("stored as float8") == 1 - compiled.count("depthwise")


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("kind", "group"), [("plain", 32), ("pointwise", 16), ("winograd", 64), ("plain", 8)]
)
def test_weights_with_a_scale_for_each_group(kind, group, has_zeros):
    rng, g = np.random.default_rng([group, has_zeros]), Builder()
    shape, weight_shape, attributes = draw_convolution(rng, kind)
    shape[1] = weight_shape[1] = weight_shape[1] + 2 * group
    grouped = [weight_shape[0], -(-weight_shape[1] // group), *weight_shape[2:]]
    scales = rng.uniform(0.1, 2, grouped).astype(np.float32 if has_zeros else np.float16)
    stored, zeros = rng.integers(-8, 8, weight_shape), rng.integers(-8, 8, grouped) * has_zeros
    operands = g.constant(stored, ml_dtypes.int4), scales, g.constant(zeros, ml_dtypes.int4)
    weights = g("DequantizeLinear", *operands, axis=1, block_size=group)
    compiled = Compiled(
        g.model(g("Conv", g.input(shape), weights, **attributes)), choose=any_choice(rng, "")
    )
    x, each = rng.standard_normal(shape, np.float32), np.arange(weight_shape[1]) // group
    assert_close(
        compiled, x, x, (stored - zeros[:, each]) * scales[:, each].astype(float), attributes
    )
    assert compiled.count(f"4-bit integers in groups of {group}") == (group != 8)
    assert any("weights in float32 because" in e.reason for e in compiled.operators) == (group == 8)


@pytest.mark.parametrize(
    ("bits", "instruction"), [(4, "vpdp"), (3, "vpdp"), (2, "vpopcnt"), (1, "vpopcnt")]
)
def test_the_library_holds_the_weights_packed(tmp_path, bits, instruction):
    def library_size(outputs):
        rng, g = np.random.default_rng(0), Builder()
        x = g.round_trip(g("Clip", g.input([1, 256, 7, 7]), 0, 3), 1.0)
        _, weights = draw_weights(rng, g, bits, [outputs, 256, 3, 3], "signed")
        compiled = Compiled(g.model(g("Conv", x, weights)), Machine("icelake-server"))
        compiled.executable.export_library(str(tmp_path / "model.so"))
        return (tmp_path / "model.so").stat().st_size

    # The difference leaves the code out.
    assert library_size(1088) - library_size(64) == pytest.approx(1024 * 2304 * bits / 8, rel=0.1)
    assert instruction in subprocess.check_output(
        ["objdump", "-d", tmp_path / "model.so"], text=True
    )


def test_the_bfloat_instruction_is_in_the_library(tmp_path):
    g = Builder()
    narrow = (
        g("Cast", g.input([4, 64]), to=TensorProto.BFLOAT16),
        g.constant(np.eye(64), ml_dtypes.bfloat16),
    )
    model = g.model(g("MatMul", *(g("Cast", each, to=TensorProto.FLOAT) for each in narrow)))
    Compiled(model, Machine("cooperlake")).executable.export_library(str(tmp_path / "model.so"))
    assert "vdpbf16ps" in subprocess.check_output(
        ["objdump", "-d", tmp_path / "model.so"], text=True
    )
