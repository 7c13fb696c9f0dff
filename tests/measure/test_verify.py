"""Wrong libraries whose outputs look plausible, and right ones whose outputs do not."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from bitsweep.compiler.settings import Extra
from bitsweep.support.errors import BitsweepError
from bitsweep.targets.cpu_features import resolve
from helpers.arm import require_programs
from helpers.compiling import THREADS, bundled_plan
from helpers.faults import Planter, cnn, planted
from helpers.graphs import Builder
from helpers.precisions import bundled
from helpers.verifying import Row

PRECISIONS = pytest.mark.parametrize("precision", [None, bundled("int8")], ids=["fp32", "int8"])


def refusal(row):
    with pytest.raises(BitsweepError, match="compiled model is wrong") as raised:
        row.verify()
    return str(raised.value)


def with_constant(path, name, value):
    model = onnx.load(path)
    (constant,) = [each for each in model.graph.initializer if each.name == name]
    old = numpy_helper.to_array(constant)
    constant.CopyFrom(numpy_helper.from_array(np.asarray(value, old.dtype), name))
    return model


@pytest.mark.parametrize(
    ("precision", "how"), [("w2a2", "zeroed"), ("w2a2", "reversed"), ("w4a4", "four filters")]
)
def test_a_users_pass_that_spoils_one_layer_fails_in_few_bits(tmp_path, precision, how):
    name, arguments = "helpers.faults.spoil_weights", {"how": how}
    extra = Extra(name=name, is_users=True, level="graph", after="start", args=arguments)
    row = Row(cnn(), tmp_path, bundled(precision))
    row.compile(passes=bundled_plan("O3").model_copy(update={"extras": (extra,)}))
    assert repr(Planter(onnx.load(row.source)).layers[3].name) in refusal(row)


@PRECISIONS
def test_large_boxes_do_not_hide_wrong_scores(tmp_path, precision):
    rng, g = np.random.default_rng(0), Builder()
    x = g.input([1, 3, 8, 8])
    boxes = g("Add", g("Conv", x, rng.normal(0, 20, (4, 3, 1, 1))), 1000)
    scores = g("Sigmoid", g("Conv", x, rng.normal(0, 1, (2, 3, 1, 1))))
    joined = g("Concat", boxes, scores, axis=1)
    kept = g.constant(np.full((6, 1, 1), 0.5))
    row = Row(g.model(g("Mul", joined, kept)), tmp_path, precision)
    assert row.compile().verify()["status"] == "ok"
    refusal(row.compile(with_constant(row.source, kept, [[[0.5]]] * 4 + [[[0]]] * 2)))


@PRECISIONS
def test_a_wrong_class_beside_right_scores_fails(tmp_path, precision):
    g = Builder()
    scores = g("MatMul", g.input([1, 8]), np.random.default_rng(0).normal(0, 10, (8, 5)))
    first = g.constant(1, "int64")
    row = Row(g.model(g("Add", g("ArgMax", scores, axis=1), first), scores), tmp_path, precision)
    assert row.compile().verify()["status"] == "ok"
    assert "Output 'add2'" in refusal(row.compile(with_constant(row.source, first, -7)))


@PRECISIONS
def test_wrong_scores_fail_though_the_winner_is_the_same(tmp_path, precision):
    g, weights = Builder(), np.random.default_rng(0).normal(0, 1, (8, 5))
    scores = g("Gemm", g.input([1, 8]), weights, [40, 0, 0, 0, 0])
    row = Row(g.model(g("ArgMax", scores, axis=1)), tmp_path, precision)
    assert row.compile().verify()["status"] == "ok"
    planter = Planter(onnx.load(row.source))
    planter.change(planter.layers[0].input[1], np.zeros_like)
    assert "Gemm" in refusal(row.compile(planter.model))


def faint_detector(bias):
    g, weights = Builder(), np.random.default_rng(0).normal(0, 0.1, (4, 3, 3, 3))
    return g.model(g("Sigmoid", g("Conv", g.input([1, 3, 8, 8]), weights, np.full(4, bias))))


def test_a_faint_output_passes_when_right_and_fails_when_wrong(tmp_path):
    row = Row(faint_detector(-14), tmp_path)
    assert row.compile().verify()["notes"] == []
    refusal(row.compile(faint_detector(-14.1)))


def test_an_output_that_the_inputs_leave_silent_is_noted(tmp_path):
    g = Builder()
    model = g.model(g("Relu", g("Gemm", g.input([1, 4]), np.eye(4), np.full(4, -99))))
    (note,) = Row(model, tmp_path).compile().verify()["notes"]
    assert "leave output 'relu1'" in note and "silent" in note


def test_instance_norms_in_float64_are_recorded(tmp_path):
    g = Builder()
    model = g.model(g("InstanceNormalization", g.input([1, 2, 9, 9]), [1, 2], [0, 1]))
    assert Row(model, tmp_path).compile().verify()["float64_norms"] is True


def test_a_quantized_file_that_gives_nan_fails(tmp_path):
    def root(offset):
        g = Builder()
        return g.model(g("Sqrt", g("Add", g.input([1, 4]), offset)))

    row = Row(root(99), tmp_path)
    row.source = tmp_path / "quantized.onnx"
    onnx.save(root(-99), row.source)
    with pytest.raises(BitsweepError, match="gives NaN or infinity where the float model does not"):
        row.compile().verify()


def assert_watched(row, passes):
    """The library has a fault, which is right for one file and wrong for another."""
    sound = onnx.load(row.source)
    faulty, places = planted(sound, {"swapped_filters"})
    onnx.save(faulty, row.source)
    assert row.compile(passes=passes).verify()["method"] == "kernels"
    onnx.save(planted(sound, ())[0], row.source)
    assert repr(places["swapped_filters"]) in refusal(row)


def test_a_compiled_virtual_machine_is_watched(tmp_path):
    assert_watched(Row(cnn(), tmp_path, bundled("w2a2")), "compiled-vm")


def test_an_emulated_library_is_watched(tmp_path):
    require_programs("aarch64-linux-gnu-g++", "qemu-aarch64")
    llvm = resolve("neoverse-v1", "aarch64-linux-gnu")
    arm = {"llvm": llvm, "threads": THREADS, "linker": "aarch64-linux-gnu-g++", "qemu": "max"}
    assert_watched(Row(cnn(), tmp_path, bundled("int8"), target=arm), "O3")


@pytest.mark.parametrize("precision", [None, "int8", "w2a2"])
def test_outputs_alone_are_checked_where_kernels_cannot_be_watched(
    tmp_path, monkeypatch, precision
):
    monkeypatch.setattr("bitsweep.measure.verify.has_info", lambda _: False)
    row = Row(cnn(), tmp_path, precision and bundled(precision))
    result = row.compile().verify()
    assert result["method"] == "outputs" and "Only the library's outputs" in result["notes"][0]
    planter = Planter(onnx.load(row.source))
    planter.zeroed_layer()
    onnx.save(planter.model, row.source)
    refusal(row)


STACKS = {
    "3-D": ([1, 16, 4, 24, 24], "Conv", (3, 3, 3), {"pads": [1] * 6}),
    "1-D": ([1, 16, 2000], "Conv", (5,), {"pads": [2, 2]}),
    "transposed": ([1, 16, 6, 6], "ConvTranspose", (4, 4), {"strides": [2, 2], "pads": [1] * 4}),
}


@PRECISIONS
@pytest.mark.parametrize("kind", STACKS)
def test_layers_that_the_compiler_restates_are_followed_one_by_one(tmp_path, kind, precision):
    shape, operator, window, attributes = STACKS[kind]
    g, rng = Builder(), np.random.default_rng(0)
    x = g.input(shape)
    for _ in range(4):
        weights = rng.normal(0, (8 * np.prod(window)) ** -0.5, (16, 16, *window))
        x = g("Relu", g(operator, x, weights, rng.normal(0, 0.1, 16), **attributes))
    row = Row(g.model(x), tmp_path, precision)
    assert row.compile().verify()["status"] == "ok"
    planter = Planter(onnx.load(row.source))
    second = [node for node in planter.model.graph.node if node.op_type == operator][1]
    planter.change(second.input[2], np.zeros_like)
    assert repr(second.name) in refusal(row.compile(planter.model))


def test_packed_weights_that_are_all_zero_pass_when_right_and_fail_by_one_step(tmp_path):
    """As a padding token's are. A GEMV leaves the rounding of their offset."""

    def product(first_code):
        g, codes = Builder(), np.random.default_rng(0).integers(-8, 8, (64, 32))
        codes[:, 0], codes[0, 0] = 0, first_code
        stored, scales = g.constant(codes, "int4"), np.full((2, 32), 0.01)
        weights = g("DequantizeLinear", stored, scales, axis=0, block_size=32)
        return g.model(g("MatMul", g.input([1, 64]), weights))

    row = Row(product(0), tmp_path)
    assert row.compile().verify()["status"] == "ok"
    refusal(row.compile(product(1)))
