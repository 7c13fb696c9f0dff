import copy

import numpy as np
import onnx
import pytest

from bitsweep.baselines.onnx_runtime import quantize_for_onnx_runtime
from bitsweep.compiler import pipeline
from bitsweep.compiler.settings import OPTIONAL_PASSES, PLACES
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled, context_of, imported
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference, residual_network
from helpers.precisions import INT8, quantize

PASS_LISTS = ["O0", "O1", "O2", "O3"]


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    """One network in float, quantized by us, and quantized by ONNX Runtime; and an input."""
    folder = tmp_path_factory.mktemp("network")
    path, info = export(residual_network(classes=10), folder)
    inputs = inputs_for(info, "calibration", count=8, pooled=True)
    models = {"float": onnx.load(path), "ours": quantize(path, inputs)}
    quantize_for_onnx_runtime(path, folder / "calibration.json", INT8, folder / "theirs.onnx")
    models["theirs"] = onnx.load(folder / "theirs.onnx")
    return models, next(inputs.batches(2))[0][0]


def assert_matches(networks, name, passes):
    models, x = networks
    got = Compiled(models[name], passes=passes, batch=2)(x)
    assert relative_error([got], reference(models[name], x)) < (1e-5 if name == "float" else 5e-3)


@pytest.mark.parametrize("passes", PASS_LISTS)
@pytest.mark.parametrize("name", ["float", "ours", "theirs"])
def test_every_pass_list_gives_the_same_answers(networks, name, passes):
    assert_matches(networks, name, passes)


@pytest.mark.parametrize("left_out", OPTIONAL_PASSES)
def test_any_optional_pass_can_be_left_out(networks, left_out):
    assert_matches(networks, "ours", [name for name in OPTIONAL_PASSES if name != left_out])


@pytest.mark.parametrize("seed", range(6))
def test_random_subsets_of_the_passes(networks, seed):
    rng = np.random.default_rng(seed)
    passes = [name for name in OPTIONAL_PASSES[1:] if rng.random() < 0.5]
    assert_matches(networks, ["float", "ours", "theirs"][seed % 3], ["select_kernels", *passes])


@pytest.mark.parametrize("name", ["ours", "theirs"])
def test_activations_stay_in_blocked_bytes_from_input_to_output(networks, name):
    compiled = Compiled(networks[0][name], batch=2)
    kernels = [entry for entry in compiled.operators if " to " in entry.operator]
    assert len(kernels) == 8
    assert all("(uint8 to uint8)" in entry.operator for entry in kernels[:-1])
    assert compiled.count("layout change") == 2
    assert compiled.count("TVM's") == (name == "theirs")  # It rounds the output too.
    assert compiled.is_all_integer


def test_without_integer_lowering_nothing_claims_to_be_integer(networks):
    passes = [name for name in OPTIONAL_PASSES if name != "lower_integers"]
    assert not any(e.is_integer for e in Compiled(networks[0]["ours"], passes=passes).operators)


def test_the_pass_names_are_the_pipelines():
    context = context_of()
    stages = pipeline._graph_stages(context) | pipeline._lowering_stages(context)
    stages |= pipeline._final_stages(context)
    assert [name for name in stages if name in PLACES] == list(PLACES)


@pytest.mark.parametrize("seed", range(24))
def test_random_epilogues_are_within_one_step(seed):
    rng, g = np.random.default_rng(seed), Builder()
    shape = [2, 20, 5, 6]
    y = g(
        "Conv",
        g.round_trip(g.input(shape), 0.03, 120),
        g.dequantize(
            rng.integers(-60, 60, (20, 20, 1, 1)), rng.uniform(0.002, 0.01, 20), dtype="int8"
        ),
    )
    other, outputs = g.input(shape), []

    def channels():
        return rng.choice([-1, 1], (20, 1, 1)) * rng.uniform(0.5, 1.2, (20, 1, 1))

    steps = [
        lambda y: g("Relu", y),
        lambda y: g("Clip", y, -1.0, 1.5),
        lambda y: g("Mul", y, g("Sigmoid", y)),
        lambda y: g("HardSwish", y),
        lambda y: g("LeakyRelu", y),
        lambda y: g("Mul", g("GlobalAveragePool", other), y),
        lambda y: g("Add", channels(), y),
        lambda y: g("Sub", y, channels()),
        lambda y: g("Sub", channels(), y),
        lambda y: g("Mul", y, channels()),
        lambda y: g("Div", y, -2.0),
        lambda y: g("Add", y, rng.normal(size=6)),
        lambda y: g("Add", y, y),
        lambda y: g("Sub", y, g.round_trip(other, 0.02, -3, "int8")),
        lambda y: g("Mul", g.round_trip(other, 0.005, 100), y),
        lambda y: g("Add", other, y),
        lambda y: g.round_trip(y, 0.013, 77),
        lambda y: outputs.append(y) or g("Relu", y),
    ]
    for index in rng.choice(len(steps), 5, replace=False):
        y = steps[index](y)
    model = g.model(g.quantize(y, 0.05, -9, "int8"), *outputs, g("Neg", other))
    inputs = rng.standard_normal([2, *shape], np.float32)
    (got, *got_rest), (want, *want_rest) = Compiled(model)(*inputs), reference(model, *inputs)
    difference = abs(got.astype(int) - want)
    assert difference.max() <= 1 and difference.mean() < 0.02
    assert relative_error(got_rest, want_rest) < 2e-3


def other_operators(g, rng):
    x = g.input([2, 24, 9, 10])
    gate = g("Sigmoid", g("Conv", g("GlobalAveragePool", x), rng.normal(size=(24, 24, 1, 1))))
    same = g("Conv", x, rng.normal(0, 0.1, (8, 24, 2, 4)), auto_pad="SAME_LOWER")
    joined = g("Concat", g("Mul", x, gate), g("HardSwish", same), axis=1)
    statistics = rng.uniform(0.5, 2, (4, 32))
    joined = g("LeakyRelu", g("BatchNormalization", joined, *statistics))
    large = g("Resize", joined, "", [1, 1, 2, 2], mode="nearest")
    tokens = g("Transpose", g("Reshape", large, g.constant([2, 32, -1], "int64")), perm=[0, 2, 1])
    tokens = g("LayerNormalization", g("Gelu", tokens), np.ones(32), np.zeros(32))
    attention = g("Softmax", g("MatMul", g("Transpose", tokens, perm=[0, 2, 1]), tokens))
    cube = g("Conv", g("Unsqueeze", x, g.constant([1], "int64")), rng.normal(size=(3, 1, 2, 3, 3)))
    return g.model(attention, g("ReduceMax", large, g.constant([1], "int64")), g("ReduceSum", cube))


@pytest.mark.parametrize("passes", PASS_LISTS)
def test_other_operators_get_tvms_lowering_and_a_reason(passes):
    rng = np.random.default_rng(0)
    model, x = other_operators(Builder(), rng), rng.standard_normal((2, 24, 9, 10), np.float32)
    compiled = Compiled(copy.deepcopy(model), passes=passes)
    assert relative_error(compiled(x), reference(model, x)) < 1e-4
    reasons = {entry.operator.split()[0]: entry.reason for entry in compiled.operators}
    assert reasons["sum"] == "bitsweep has no kernel for this operator"
    assert ("nn.softmax" in reasons) == (passes in ("O0", "O1"))


def test_the_generic_schedule_is_parallel_and_vectorized():
    g = Builder()
    model = g.model(g("Sigmoid", g.input([4, 64, 64])))

    text = {p: pipeline.lower(imported(model), context_of(passes=p)).script() for p in ("O0", "O1")}
    assert "T.parallel" in text["O1"] and "T.vectorized" in text["O1"]
    assert "T.parallel" not in text["O0"]


@pytest.mark.parametrize("passes", PASS_LISTS)
def test_small_graphs_with_known_answers(passes):
    g = Builder()
    a, b, c = g.input([1, 2]), [[1, 0], [0, 1], [1, 1]], [[10, 20, 30]]
    pair, nines, sixes = g.input([1, 1, 1, 2]), g.input([1, 1, 3, 3]), g.input([1, 1, 1, 4])
    ragged = {"kernel_shape": [1, 3], "strides": [1, 2], "pads": [0, 1, 0, 1], "ceil_mode": 1}
    square = {"kernel_shape": [3, 3], "pads": [1] * 4}
    cases = {
        g("Gemm", a, b, c, transB=1): [11, 22, 33],
        g("Gemm", a, b, c, transB=1, alpha=2.0, beta=0.5): [7, 14, 21],
        g("BatchNormalization", pair, [3], [10], [1], [4]): [13, 19],
        g("AveragePool", nines, **square): [9] * 9,
        g("AveragePool", nines, count_include_pad=1, **square): [4, 6, 4, 6, 9, 6, 4, 6, 4],
        g("AveragePool", sixes, count_include_pad=1, **ragged): [4, 6, 3],
    }
    values = [[[1, 2]], [[[[3, 7]]]], np.full((1, 1, 3, 3), 9), np.full((1, 1, 1, 4), 6)]
    outputs = Compiled(g.model(*cases), passes=passes)(*(np.array(v, "float32") for v in values))
    for got, expected in zip(outputs, cases.values(), strict=True):
        np.testing.assert_allclose(got.ravel(), expected, rtol=1e-4)


@pytest.mark.parametrize("passes", PASS_LISTS)
def test_groups_dilation_and_transposition_with_known_answers(passes):
    g = Builder()
    channels, five, two, cube = ([1, 2, 1, 1], [1, 1, 1, 5], [1, 1, 1, 2], [1, 8, 2, 2])
    x, row, pair, block = map(g.input, (channels, five, two, cube))
    spread = {"strides": [1, 2], "pads": [0, 1, 0, 1], "output_padding": [0, 1]}
    cases = {
        g("Conv", x, np.arange(1, 5).reshape(4, 1, 1, 1), group=2): [1, 2, 30, 40],
        g("ConvTranspose", x, np.arange(1, 5).reshape(2, 2, 1, 1), group=2): [1, 2, 30, 40],
        g("Conv", row, [[[[1, 1]]]], dilations=[1, 3]): [5, 7],
        g("ConvTranspose", pair, [[[[1, 2, 3]]]], **spread): [2, 5, 4, 6],
        g("BatchNormalization", pair, [3], [10], [1], [4], training_mode=0): [10, 11.5],
        g("Softmax", g("Mul", x, 0)): [1, 1],
        g("Reshape", block, g.constant([0, -1], "int64")): range(32),
    }
    values = [[[[1]], [[10]]]], [[[[1, 2, 3, 4, 5]]]], [[[[1, 2]]]], np.arange(32).reshape(cube)
    outputs = Compiled(g.model(*cases), passes=passes)(*(np.array(v, "float32") for v in values))
    for got, expected in zip(outputs, cases.values(), strict=True):
        np.testing.assert_allclose(got.ravel(), list(expected), rtol=1e-4)
    assert outputs[-1].shape == (1, 32)


def test_an_operator_that_tvm_lacks_is_named():
    g = Builder()
    with pytest.raises(BitsweepError, match="cannot import these operators: Det"):
        Compiled(g.model(g("Det", g.input([2, 2]))))
