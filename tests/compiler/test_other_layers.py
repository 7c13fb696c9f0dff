"""Layers beyond the image classifiers', against ONNX Runtime or worked by hand."""

import numpy as np
import onnx
import pytest

from bitsweep.compiler.settings import Extra, PassPlan
from bitsweep.graph.rewrites.exact_norms import with_exact_norms
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled, bundled_plan
from helpers.data import export
from helpers.graphs import Builder, attention, reference, residual_network
from helpers.precisions import quantized


def check(model, tmp_path, tolerance=0.02):
    """In float and in int8, where every multiply-add must be an integer one of ours."""
    narrow, x = quantized(model, tmp_path)
    assert relative_error([Compiled(model)(x)], reference(model, x)) < 1e-5
    compiled = Compiled(narrow)
    assert (
        compiled.is_all_integer and relative_error([compiled(x)], reference(narrow, x)) < tolerance
    )


@pytest.mark.parametrize("seed", range(3))
def test_transposed_convolution(tmp_path, seed):
    rng, g, groups = np.random.default_rng(seed), Builder(), 1 + seed % 2
    strides, size = rng.integers(1, 4, 2), rng.integers(2, 6, 2)
    attributes = {
        "pads": rng.integers(0, 2, 4).tolist(),
        "output_padding": rng.integers(0, strides).tolist(),
    }
    weights = rng.normal(size=(6, 5, *size))
    y = g(
        "ConvTranspose",
        g.input(["N", 6, 5, 7]),
        weights,
        rng.normal(size=5 * groups),
        strides=strides.tolist(),
        group=groups,
        **attributes,
    )
    check(g.model(y), tmp_path)


@pytest.mark.parametrize("seed", range(2))
def test_convolution_over_frames(tmp_path, seed):
    rng, g = np.random.default_rng(seed), Builder()
    attributes = {
        "pads": rng.integers(0, 3, 6).tolist(),
        "strides": [1 + seed, 1, 2],
        "dilations": [2 - seed, 1, 1],
    }
    y = g(
        "Conv",
        g.input(["N", 6, 7, 5, 8]),
        rng.normal(size=(10, 6 // (1 + seed), 3, 2, 3)),
        group=1 + seed,
        **attributes,
    )
    check(g.model(y), tmp_path)


def test_prelu_and_mish_are_fused(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    x = g(
        "PRelu",
        g("Conv", g.input(["N", 5, 6, 6]), rng.normal(size=(20, 5, 1, 1))),
        rng.normal(size=(20, 1, 1)),
    )
    x = g("Conv", x, rng.normal(size=(7, 20, 1, 1)))
    model = g.model(g("Mul", x, g("Tanh", g("Softplus", x))))
    check(model, tmp_path)
    assert Compiled(model).count("TVM") == 0


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_recurrent_layers_in_both_directions_with_lengths(operator, gates):
    rng, g = np.random.default_rng(0), Builder()
    weights = [
        rng.normal(0, 0.5, shape)
        for shape in ((2, gates * 8, 5), (2, gates * 8, 8), (2, gates * 16))
    ]
    more = {"linear_before_reset": 1} if operator == "GRU" else {}
    y = g(
        operator,
        g.input([4, 2, 5]),
        *weights,
        g.input([2], "int32"),
        hidden_size=8,
        direction="bidirectional",
        **more,
    )
    g.nodes[-1].output.append("last")
    model, inputs = (
        g.model(y, "last"),
        (rng.standard_normal((4, 2, 5), np.float32), np.array([4, 2], np.int32)),
    )
    assert relative_error(Compiled(model).once(*inputs), reference(model, *inputs)) < 1e-5


def test_a_quantized_lstm_stores_each_matrix_once(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    x = g("Transpose", g.input(["N", 5, 16]), perm=[1, 0, 2])
    y = g("LSTM", x, *rng.normal(0, 0.3, (2, 1, 64, 16)), hidden_size=16)
    model = g.model(g("Transpose", y, perm=[2, 0, 1, 3]))
    check(model, tmp_path, 0.03)
    assert (
        sum(list(each.dims) == [16, 64] for each in quantized(model, tmp_path)[0].graph.initializer)
        == 2
    )


def test_instance_norm_keeps_its_digits_on_a_large_plane():
    g, x = Builder(), np.random.default_rng(0).normal(50, 1, (1, 1, 900, 900)).astype(np.float32)
    got = Compiled(g.model(g("InstanceNormalization", g.input(x.shape), [1], [0])))(x)
    assert relative_error([got], [(x - x.mean(dtype=float)) / x.std(dtype=float)]) < 1e-4


def test_the_reference_for_instance_norm_is_exact_too():
    g, x = Builder(), np.random.default_rng(0).normal(50, 1, (1, 2, 900, 900)).astype(np.float32)
    model = g.model(g("InstanceNormalization", g.input(x.shape), [2, 3], [0, -1]))
    wide = x.astype(float)
    normal = (wide - wide.mean((2, 3), keepdims=True)) / wide.std((2, 3), keepdims=True)
    expected = normal * np.reshape([2, 3], (2, 1, 1)) + np.reshape([0, -1], (2, 1, 1))
    assert relative_error(reference(with_exact_norms(model), x), [expected]) < 1e-5
    g = Builder()
    assert with_exact_norms(plain := g.model(g("Relu", g.input([1, 2])))) is plain


def test_a_half_precision_file_keeps_its_edges(tmp_path):
    rng, g = np.random.default_rng(0), Builder(opset=11)
    y = g(
        "Conv",
        g.input([1, 3, 8, 8], "float16"),
        g.constant(rng.normal(size=(4, 3, 3, 3)), "float16"),
    )
    model, x = g.model(g("Relu", y)), rng.normal(size=(1, 3, 8, 8)).astype(np.float16)
    got = Compiled(onnx.load(export(model, tmp_path)[0]))(x)
    assert got.dtype == np.float16 and relative_error([got], reference(model, x)) < 2e-3


def test_removed_image_operators(tmp_path):
    g = Builder(opset=7)
    x = g("ImageScaler", g.input([1, 2, 3, 3]), scale=2.0, bias=[1.0, -1.0])
    model = g.model(g("Crop", g("Affine", x, alpha=3.0, beta=0.5), border=[1, 0, 0, 2]))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    got = Compiled(onnx.load(export(model, tmp_path)[0]))(
        np.arange(18, dtype=np.float32).reshape(1, 2, 3, 3)
    )
    assert got.tolist() == [[[[9.5, 15.5]], [[57.5, 63.5]]]]


@pytest.mark.parametrize("block", [8, 32])
@pytest.mark.parametrize("network", [residual_network, attention])
def test_other_block_sizes(tmp_path, block, network):
    model, x = quantized(network(), tmp_path)
    plan = PassPlan(passes=bundled_plan("O3").passes, args={"select_kernels": {"block": block}})
    assert relative_error([Compiled(model, passes=plan)(x)], reference(model, x)) < 0.02


@pytest.mark.parametrize(
    ("name", "sign"),
    [("fixed-point", "fixed point"), ("round-trip", "(uint8 to float32)"), ("compiled-vm", "")],
)
def test_the_ablations_options_keep_the_answers(tmp_path, name, sign):
    model, x = quantized(residual_network(), tmp_path)
    compiled = Compiled(model, passes=name)
    assert relative_error([compiled(x)], reference(model, x)) < 0.02
    assert sum(sign in each.operator + each.reason for each in compiled.operators) >= 3
    assert ("__vmtir__main" in compiled.executable.mod.imports[0].inspect_source("ll")) == (
        name == "compiled-vm"
    )


def test_fixed_point_ties_go_to_even():
    g = Builder()
    sums = g("Conv", g.round_trip(g.input([1, 1, 1, 4]), 1), g.dequantize([[[[1]]]], 1, 0, "int8"))
    compiled = Compiled(g.model(g.quantize(sums, 2, 3)), passes="fixed-point")
    assert "fixed point" in compiled.operators[1].reason
    assert compiled(np.array([[[[1, 3, 5, 7]]]], np.float32)).ravel().tolist() == [3, 5, 5, 7]


def test_tvms_passes_run_where_they_are_placed_and_can_be_disabled():
    g = Builder()
    x = g.input([1, 64])
    model = g.model(g("Add", g("Sin", x), g("Sin", x)))

    def sines(**more):
        compiled = Compiled(model, passes=PassPlan(passes=(), **more))
        return sum(work.calls for name, work in compiled.context.work.items() if "sin" in name)

    merge = Extra(name="relax.EliminateCommonSubexpr", is_users=False, level="graph", after="start")
    assert [sines(), sines(extras=[merge]), sines(extras=[merge], disabled=[merge.name])] == [
        2,
        1,
        2,
    ]
    with pytest.raises(BitsweepError, match=r"EliminateCommonSubexpr could not be made: TypeError"):
        sines(extras=[merge.model_copy(update={"args": {"absent": 1}})])
