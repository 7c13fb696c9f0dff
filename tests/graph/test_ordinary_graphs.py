"""What exporters and optimizers commonly write, from the file to the running library."""

from itertools import starmap

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from bitsweep.graph.normal_form import normalize, with_batch
from bitsweep.graph.onnx_file import declared_batch
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.support.errors import BitsweepError
from helpers.compiling import Compiled
from helpers.graphs import Builder, reference
from helpers.ordinary import assert_runs_like, exported, in_int8

MATRIX = [[1, 2], [3, 4]]
SHAPE_WORK = {"Shape", "Size", "If", "ConstantOfShape", "Range"}


def floats(values):
    return np.array(values, np.float32)


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def whole(g, values):
    return g.constant(values, "int64")


def operators(model):
    return [node.op_type for node in model.graph.node]


def choose(g, condition, then, otherwise):
    """An If. Each function adds its branch's nodes to `g`, and returns the result."""
    branches = {}
    for key, write in (("then_branch", then), ("else_branch", otherwise)):
        start = len(g.nodes)
        result, nodes = write(), g.nodes[start:]
        del g.nodes[start:]
        renamed = {node.output[0]: f"{key}_{node.output[0]}" for node in nodes}
        for node in nodes:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.name = node.output[0] = renamed[node.output[0]]
        output = helper.make_tensor_value_info(renamed[result], TensorProto.FLOAT, None)
        branches[key] = helper.make_graph(nodes, key, [], [output])
    return g("If", condition, **branches)


def test_pads_as_the_older_exporter_computes_them(tmp_path):
    g = Builder(17)
    zero = helper.make_tensor("zero", TensorProto.INT64, [1], [0])
    pads = g("Concat", whole(g, [0, 1]), g("ConstantOfShape", whole(g, [4]), value=zero), axis=0)
    pairs = g("Reshape", pads, whole(g, [-1, 2]))
    pairs = g("Slice", pairs, *(whole(g, [each]) for each in (-1, -(2**63) + 1, 0, -1)))
    pads = g("Reshape", g("Transpose", pairs, perm=[1, 0]), whole(g, [-1]))
    padded = g("Pad", g.input(["N", 1, 2]), g("Cast", pads, to=TensorProto.INT64))
    model = g.model(g("Conv", padded, [[[1, 1]]]))
    normal = exported(model, tmp_path)
    assert assert_runs_like(model, normal, floats([[[1, 2]]]))[0].tolist() == [[[3, 2]]]
    assert set(operators(normal)) <= {"Pad", "Conv"}


def test_shapes_that_each_depend_on_the_last_fold_to_the_end():
    g = Builder(17)
    x = g.input(["N", 3])
    for _ in range(30):
        odd = g("Mod", g("Shape", x, start=1), whole(g, [2]))
        pads = g("Concat", whole(g, [0, 0, 0]), g("Add", odd, whole(g, [1])), axis=0)
        x = g("Pad", x, pads, 1.0)
        count = g("Gather", g("Shape", x), whole(g, 1))
        x = g("Add", x, g("Cast", g("Range", whole(g, 0), count, whole(g, 1)), to=1))
    model = g.model(x)
    normal = normalize(model, {})
    assert not SHAPE_WORK.intersection(operators(normal))
    np.testing.assert_allclose(reference(normal, noise(2, 3))[0], reference(model, noise(2, 3))[0])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("batch", [1, 2])
def test_an_if_on_a_size_leaves_one_branch(axis, batch):
    g = Builder(17)
    x = g.input(["N", 1, 2])
    is_one = g("Equal", g("Gather", g("Shape", x), whole(g, [axis])), whole(g, [1]))
    result = choose(g, is_one, lambda: g("Squeeze", x, whole(g, [axis])), lambda: g("Neg", x))
    model, given = g.model(g("MatMul", result, MATRIX)), noise(batch, 1, 2)
    fixed = with_batch(normalize(model, {}), batch)
    assert not SHAPE_WORK.intersection(operators(fixed))
    np.testing.assert_allclose(reference(fixed, given)[0], reference(model, given)[0], strict=True)


@pytest.mark.parametrize("on_input", [False, True])
def test_a_product_inside_an_if_runs_in_integers(on_input, tmp_path):
    g = Builder(17)
    x = g.input([1, 2])
    measured = g("ReduceSum", x) if on_input else g("Cast", g("Size", x), to=1)
    products = (lambda m=m: g("MatMul", x, m) for m in (MATRIX, np.eye(2)))
    model = g.model(choose(g, g("Greater", measured, 0), *products))
    compiled = Compiled(in_int8(model, tmp_path))
    assert compiled.is_all_integer
    (result,) = assert_runs_like(model, compiled, floats([[1, 1]]), tolerance=0.03)
    assert np.rint(result).tolist() == [[4, 6]]
    assert_runs_like(model, compiled, floats([[-1, -0.5]]), tolerance=0.03)


@pytest.mark.parametrize("columns", [2, 3])
def test_an_if_on_an_input_takes_either_branch(columns, tmp_path):
    g = Builder(17)
    x, rate = g.input([1, 2]), g.input([], "int64")
    products = (lambda n=n: g("MatMul", x, noise(2, n) + n) for n in (2, columns))
    then, otherwise = products
    result = choose(g, g("Equal", rate, whole(g, 16000)), then, lambda: g("Neg", otherwise()))
    model = g.model(g("Relu", result))
    compiled = Compiled(exported(model, tmp_path))
    for given in (16000, 8000):
        assert_runs_like(model, compiled, floats([[1, -2]]), np.array(given))


def test_a_branch_that_is_not_taken_cannot_crash():
    g = Builder(17)
    x, count = g.input([1, 2]), g.input([], "int64")

    def share():
        return g("Mul", x, g("Cast", g("Div", whole(g, 6), count), to=1))

    model = g.model(choose(g, g("Greater", count, whole(g, 0)), share, lambda: g("Neg", x)))
    compiled = Compiled(normalize(model, {}))
    for given in (0, 3):
        assert_runs_like(model, compiled, noise(1, 2), np.array(given))


def test_a_branch_for_other_sizes_gives_no_answer():
    g = Builder(17)
    x, flag = g.input([1, 2]), g.input([], "bool")
    products = (lambda m=m: g("MatMul", x, m) for m in (MATRIX, noise(5, 2)))
    normal = normalize(g.model(choose(g, flag, *products)), {})
    assert reference(normal, floats([[1, 1]]), np.array(True))[0].tolist() == [[4, 6]]
    assert np.isnan(reference(normal, floats([[1, 1]]), np.array(False))[0]).all()


def test_a_layer_whose_input_is_constant_once_the_batch_is_fixed(tmp_path):
    """As a positional encoding is, which is made from the input's shape."""
    g = Builder(17)
    x = g.input(["N", 16, 4, 4])
    one = helper.make_tensor("one", TensorProto.FLOAT, [1], [1])
    places = g("Mul", g("ConstantOfShape", g("Shape", x), value=one), noise(1, 16, 4, 4))
    waves = g("Concat", g("Sin", places), g("Cos", places), axis=1)
    model = g.model(g("Add", x, g("Sin", g("Conv", waves, noise(16, 32, 1, 1) / 8))))
    assert_runs_like(model, in_int8(model, tmp_path), noise(1, 16, 4, 4), tolerance=0.1)


def test_einsum_runs_in_integers(tmp_path):
    g = Builder(17)
    model = g.model(g("Einsum", g.input(["N", 1, 2]), MATRIX, equation="abc,cd->abd"))
    compiled = Compiled(in_int8(model, tmp_path))
    (result,) = assert_runs_like(model, compiled, floats([[[1, 1]]]), tolerance=0.03)
    assert compiled.is_all_integer and np.rint(result).tolist() == [[[4, 6]]]


@pytest.mark.parametrize(
    ("operator", "equation", "left", "right", "constant"),
    [
        ("Einsum", "bsd,dhk->bhsk", ["N", 3, 4], [4, 2, 5], 1),
        ("Einsum", "bshk,hkd->bsd", ["N", 3, 2, 5], [2, 5, 4], 1),
        ("Einsum", "oc,bchw->bohw", [5, 3], ["N", 3, 2, 4], 0),
        ("Einsum", "...i,ji", ["N", 3, 4], [5, 4], 1),
        ("Einsum", "bij,j->b", ["N", 3, 4], [4], 1),
        ("MatMul", None, [5, 3], ["N", 3, 4], 0),
        ("MatMul", None, ["N", 3, 4], [1, 4, 5], 1),
        ("MatMul", None, ["N", 3, 4], [4], 1),
        ("Gemm", None, [5, 2], ["N", 4], 0),
    ],
)
def test_weights_end_as_a_matrix_on_the_right(operator, equation, left, right, constant):
    g, shapes = Builder(17), [left, right]
    factors = [noise(*s) if i == constant else g.input(s) for i, s in enumerate(shapes)]
    model = g.model(g(operator, *factors, equation=equation))
    normal, given = normalize(model, {}), noise(2, *shapes[1 - constant][1:])
    (product,) = (node for node in normal.graph.node if node.op_type in ("MatMul", "Gemm"))
    assert {each.name: len(each.dims) for each in normal.graph.initializer}[product.input[1]] == 2
    got, want = reference(normal, given)[0], reference(model, given)[0]
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


@pytest.mark.parametrize(("samples", "length", "step"), [(1000, 400, 160), (64, 16, 8), (50, 6, 9)])
def test_stft(samples, length, step, tmp_path):
    g = Builder(17)
    signal = g.input(["N", samples, 1])
    model = g.model(g("STFT", signal, whole(g, step), np.hanning(length), whole(g, length)))
    assert_runs_like(model, exported(model, tmp_path), noise(1, samples, 1), tolerance=1e-3)


def test_a_transform_past_the_limit_is_refused():
    g = Builder(17)
    model = g.model(g("STFT", g.input([1, 9000, 1]), whole(g, 100), np.ones(8192)))
    with pytest.raises(BitsweepError, match=r"STFT node 'stft0'.*8192 points.*4096"):
        Compiled(normalize(model, {}))


@pytest.mark.parametrize("operator", ["MatMulIntegerToFloat", "DynamicQuantizeMatMul"])
def test_onnx_runtimes_integer_products(operator, tmp_path):
    g = Builder(17)
    x, scales = g.input([1, 2]), [0.5, 0.25]
    weights, zeros = g.constant([[2, 8], [6, 16]], "int8"), g.constant([0, 0], "int8")
    if operator == "MatMulIntegerToFloat":
        stored, zero = g.quantize(x, 0.125, 100), g.constant(100, "uint8")
        output = g.microsoft(operator, stored, weights, 0.125, scales, zero, zeros, [10, 20])
    else:
        output = g.microsoft(operator, x, weights, scales, zeros, [10, 20])
    model = g.model(output, dtype="float32")
    (result,) = assert_runs_like(model, exported(model, tmp_path), floats([[1, 1]]))
    np.testing.assert_allclose(result, [[14, 26]], 1e-6)


@pytest.mark.parametrize(
    ("operator", "shapes", "attributes"),
    [
        ("BiasGelu", [[4]], {}),
        ("FastGelu", [[4]], {}),
        ("QuickGelu", [], {}),
        ("FusedMatMul", [[5, 4]], {"transB": 1, "alpha": 0.5}),
        ("FusedConv", [[2, 3, 2]], {"activation": "LeakyRelu", "activation_params": [0.3]}),
        ("SkipLayerNormalization", [[1, 3, 4], [4], [4], [4]], {}),
        ("SkipSimplifiedLayerNormalization", [[1, 3, 4], [4]], {}),
    ],
)
def test_onnx_runtimes_fused_operators(operator, shapes, attributes):
    g = Builder(17)
    output = g.microsoft(operator, g.input([1, 3, 4]), *starmap(noise, shapes), **attributes)
    model, given = g.model(output, dtype="float32"), noise(1, 3, 4) + 0.5
    normal = normalize(model, {})
    assert not any(node.domain for node in normal.graph.node)
    np.testing.assert_allclose(reference(normal, given), reference(model, given), atol=1e-5)


def test_local_functions_survive_a_newer_opset(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 15, "own" : 1]>
        main (float[1, 2] x) => (float[1, 1] y) { y = own.Outer(x) }
        <domain: "own", opset_import: ["" : 15, "own" : 1]>
        Outer (a) => (b) { c = own.Mean<axes = [1]>(a)  b = Add(c, c) }
        <domain: "own", opset_import: ["" : 15]>
        Mean<axes> (a) => (b) { b = ReduceMean<axes: ints = @axes>(a) }"""
    )
    (result,) = assert_runs_like(model, exported(model, tmp_path), floats([[1, 2]]))
    assert result.tolist() == [[3]]


@pytest.mark.parametrize("opset", [18, 21])
def test_group_norm_has_a_scale_for_each_group_before_opset_21(opset, tmp_path):
    g, given = Builder(opset), noise(1, 4, 3, 2)
    gain, shift = np.repeat([[2, 3], [10, 20]], 2 if opset == 21 else 1, axis=1)
    output = g("GroupNormalization", g.input(["N", 4, 3, 2]), gain, shift, num_groups=2)
    model = g.model(output)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    groups = given.reshape(2, -1)
    unit = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 1e-5)
    got = Compiled(exported(model, tmp_path))(given)
    np.testing.assert_allclose(got.reshape(2, -1), unit * [[2], [3]] + [[10], [20]], 1e-5)


def test_halves_that_are_sliced_in_reverse_order():
    g = Builder(17)
    x = g.input([1, 4])
    second = g("Neg", g("Slice", x, *(whole(g, [each]) for each in (2, 4, 1))))
    first = g("Slice", x, *(whole(g, [each]) for each in (0, 2, 1)))
    compiled = Compiled(normalize(g.model(g("Concat", second, first, axis=1)), {}))
    assert compiled(floats([[1, 2, 3, 4]])).tolist() == [[-3, -4, 1, 2]]


def test_a_file_that_claims_an_opset_its_nodes_do_not_have_is_refused():
    """As ONNX Runtime's 4-bit quantizer leaves a file of opset 11."""
    g = Builder(11)
    model = g.model(g("Unsqueeze", g.input([1, 2]), axes=[1]))
    model.opset_import[0].version = 21
    with pytest.raises(BitsweepError, match=r"not valid ONNX.*unsqueeze0"):
        normalize(model, {})


@pytest.mark.parametrize("by_scales", [False, True])
def test_calibration_can_run_a_resize_of_some_axes_between_transposes(by_scales):
    g, given = Builder(), noise(1, 4, 5, 6)
    planes = g("Transpose", g.input(["N", 4, 5, 6]), perm=[0, 3, 1, 2])
    wanted = ["", [2, 3]] if by_scales else ["", "", whole(g, [8, 9])]
    larger = g("Resize", planes, *wanted, axes=[2, 3], mode="linear")
    model = g.model(g("Transpose", larger, perm=[0, 2, 3, 1]))
    got = OnnxRuntime(normalize(model, {}), threads=1).run([given])
    np.testing.assert_allclose(got, reference(model, given), atol=1e-6)


def steps_from_reshape(spelling):
    """Three steps of four features, which the shapes hide while the batch is open."""
    g = Builder(17)
    x = g.input(["N", 12])
    batch = g("Shape", x, end=1) if spelling == "batch" else whole(g, [1])
    steps = g("Reshape", x, g("Concat", whole(g, [-1]), batch, whole(g, [4]), axis=0))
    states = g("LSTM", steps, noise(1, 32, 4) / 2, noise(1, 32, 8) / 3, hidden_size=8)
    return g.model(g("Transpose", states, perm=[2, 0, 1, 3]))


@pytest.mark.parametrize(("spelling", "batch"), [("batch", 2), ("one", 1)])
def test_int8_of_an_lstm_whose_steps_come_from_a_reshape(spelling, batch, tmp_path):
    model = steps_from_reshape(spelling)
    compiled = Compiled(in_int8(model, tmp_path), batch=batch)
    assert compiled.is_all_integer
    # Within the range that calibration saw.
    assert_runs_like(model, compiled, np.tanh(noise(batch, 12)), tolerance=0.03)


def test_samples_that_would_run_as_one_sequence_fix_the_batch():
    assert declared_batch(normalize(steps_from_reshape("one"), {})) == 1
    assert declared_batch(normalize(steps_from_reshape("batch"), {})) is None
