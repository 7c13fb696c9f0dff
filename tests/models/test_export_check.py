"""Export runs on the user's data, passes right models and fails wrong ones."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from bitsweep.models import export as exporting
from bitsweep.models.settings import Model
from bitsweep.results.model import Export, ExportCheck
from bitsweep.support.errors import BitsweepError
from helpers.data import drawing, export, export_model
from helpers.graphs import Builder, reference


def export_with(folder, shapes=None, **settings):
    paths = folder / "model.onnx", folder / "model.json"
    export_model(Model(**settings), shapes or {}, *paths)
    return onnx.load(paths[0]), Export.read(paths[1]).model


def checked(folder, **settings):
    """The step that follows the export in this folder, which had `source.onnx` by default."""
    model = Model(**settings or {"source": str(folder / "source.onnx")})
    files = folder / "model.onnx", folder / "model.json", folder / "export_check.json"
    exporting.check_export(model, drawing(model), *files)
    return ExportCheck.read(files[2])


def spoiled(monkeypatch, change):
    """Plants a fault in the rewriting to the normal form."""
    normalize = exporting.normalize

    def wrongly(*arguments):
        model = normalize(*arguments)
        for tensor in model.graph.initializer:
            values = change(numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        return model

    monkeypatch.setattr(exporting, "normalize", wrongly)


def branching_on_rate():
    """At any rate but 16000, it reads a sample that is not there."""
    g = Builder()
    audio, rate = g.input([1, 8], name="audio"), g.input([], "int64", "rate")

    def branch(name, divisor):
        nodes = [
            helper.make_node("Div", [rate, g.constant(divisor, "int64")], [f"{name}_at"]),
            helper.make_node("Sub", [f"{name}_at", g.constant(16, "int64")], [f"{name}_index"]),
            helper.make_node("Gather", [audio, f"{name}_index"], [name], axis=1),
        ]
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])
        return helper.make_graph(nodes, name, [], [output])

    is_wide = g("Equal", rate, g.constant(16000, "int64"))
    return g.model(g("If", is_wide, then_branch=branch("a", 800), else_branch=branch("b", 400)))


def test_a_model_takes_the_branch_that_its_data_chooses(tmp_path):
    audio = np.arange(24, dtype=np.float32).reshape(3, 8)
    onnx.save(branching_on_rate(), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", audio=audio, rate=16000)
    normal, _ = export_with(tmp_path, source=str(tmp_path / "m.onnx"), data=str(tmp_path / "d.npz"))
    assert reference(normal, audio[1:2], np.array(16000))[0].tolist() == [12]
    with pytest.raises(
        BitsweepError, match=r"seeded random inputs\. Give valid inputs in an \.npz"
    ):
        export_with(tmp_path, source=str(tmp_path / "m.onnx"))


def test_a_fault_that_only_the_users_data_reaches_fails(tmp_path, monkeypatch):
    g = Builder()
    onnx.save(g.model(g("Min", g.input([1, 2, 2]), np.full(2, 50))), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=np.full((2, 2, 2), 80))
    spoiled(monkeypatch, lambda values: values + 10)
    with pytest.raises(BitsweepError, match=r"on d\.npz: output 'min0' has 60\.0 .* not 50\.0"):
        export_with(tmp_path, source=str(tmp_path / "m.onnx"), data=str(tmp_path / "d.npz"))


def test_a_module_is_traced_on_its_data(tmp_path, monkeypatch):
    (tmp_path / "one_row_table.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, ids):\n"
        "        return torch.tensor([3.0, 7.0])[ids - 100]\n"
    )
    np.savez(tmp_path / "d.npz", ids=[[100, 101], [101, 101]])
    monkeypatch.chdir(tmp_path)
    inputs = {"ids": {"shape": [1, 2], "dtype": "int64"}}
    module = {"_target_": "one_row_table.Net"}
    normal, _ = export_with(tmp_path, module=module, inputs=inputs, data="d.npz")
    assert reference(normal, np.array([[101, 100]]))[0].tolist() == [[7, 3]]


def test_generated_ids_reach_the_last_row_of_their_table(tmp_path, monkeypatch):
    g = Builder()
    model = g.model(g("Gather", [0, 1, 5], g.input([1, 8], "int64")))
    spoiled(monkeypatch, lambda values: np.minimum(values, 1))
    with pytest.raises(BitsweepError, match=r"has 1\.0 at .* not 5\.0"):
        export(model, tmp_path)


def test_a_right_model_with_a_silent_output_passes_with_a_note(tmp_path, monkeypatch):
    (tmp_path / "blind_detector.py").write_text(
        "import torch\n"
        "def net():\n"
        "    conv = torch.nn.Conv2d(2, 4, 3)\n"
        "    torch.nn.init.constant_(conv.bias, -14)\n"
        "    return torch.nn.Sequential(conv, torch.nn.Sigmoid())\n"
    )
    monkeypatch.chdir(tmp_path)
    module, inputs = {"_target_": "blind_detector.net"}, {"x": [1, 2, 8, 8]}
    normal, _ = export_with(tmp_path, module=module, inputs=inputs)
    (scores,) = reference(normal, np.zeros((1, 2, 8, 8), np.float32))
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(14)), atol=2e-7)
    (note,) = checked(tmp_path, module=module, inputs=inputs).notes
    assert "stays near zero on seeded random inputs" in note
    np.savez("d.npz", x=np.ones((2, 2, 8, 8), np.float32))
    (note,) = checked(tmp_path, module=module, inputs=inputs, data="d.npz").notes
    assert "stays near zero on d.npz" in note


def clipped_on(tmp_path, values):
    """The settings of a model that clips at 10, with data of these values."""
    g = Builder()
    onnx.save(g.model(g("Min", g.input(["N", 2]), 10)), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", input0=np.float32(values))
    return {"source": str(tmp_path / "m.onnx"), "data": str(tmp_path / "d.npz")}


def test_other_data_is_compared_again_and_can_show_a_fault(tmp_path, monkeypatch):
    spoiled(monkeypatch, lambda values: values * 2)
    export_with(tmp_path, **clipped_on(tmp_path, [[1, 2], [3, 4]]))
    assert checked(tmp_path, **clipped_on(tmp_path, [[5, 6], [7, 8]])).error == 0
    with pytest.raises(BitsweepError, match=r"differs from the source on d\.npz.* has 15"):
        checked(tmp_path, **clipped_on(tmp_path, [[1, 2], [3, 15]]))


def test_the_same_data_is_not_compared_twice(tmp_path):
    settings = clipped_on(tmp_path, [[1, 2], [3, 4]])
    export_with(tmp_path, **settings)
    (tmp_path / "m.onnx").unlink()
    assert checked(tmp_path, **settings).checked_on == "d.npz"


def test_other_data_is_compared_in_the_larger_batches_too(tmp_path):
    settings = clipped_on(tmp_path, [[1, 2], [3, 4]])
    export_with(tmp_path, **settings)
    other, g = clipped_on(tmp_path, [[5, 6], [7, 8]]), Builder()
    onnx.save(g.model(g("CumSum", g.input(["N", 2]), g.constant(0, "int64"))), other["source"])
    with pytest.raises(BitsweepError, match=r"fails at batch 3\. Its export differs"):
        checked(tmp_path, **other)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("None", "gives NoneType, which holds no tensor"),
        ("x.numpy()", "gives ndarray, which holds no tensor"),
        ("x.bfloat16()", "gives bfloat16"),
        ("x @ x", r"does not run on \[1, 4\]"),
    ],
)
def test_a_mistake_in_a_module_is_named_before_it_is_traced(tmp_path, monkeypatch, result, message):
    name = tmp_path.name
    (tmp_path / f"{name}.py").write_text(
        f"import torch\nclass Net(torch.nn.Module):\n    def forward(self, x): return {result}\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("bitsweep.models.torch_export.to_onnx")
    with pytest.raises(BitsweepError, match=message):
        export_with(tmp_path, module={"_target_": f"{name}.Net"}, inputs={"x": [1, 4]})


def test_large_values_do_not_hide_wrong_small_ones(tmp_path, monkeypatch):
    g = Builder()
    model = g.model(g("Mul", g("Sigmoid", g.input([1, 50, 5])), [1000, 1000, 1000, 1000, 0.9]))
    spoiled(monkeypatch, lambda values: values * (values > 1))
    with pytest.raises(BitsweepError, match=r"has 0\.0 at \[0, 0, 4\]"):
        export(model, tmp_path)


def quantized_product(weights="uint8", stored="uint8"):
    rng, g = np.random.default_rng(0), Builder()
    x = g.quantize(g.input([1, 16]), 0.02, 64, stored), 0.02, g.constant(64, stored)
    w = g.constant(rng.integers(0, 128, (16, 8)), weights), 0.01, g.constant(64, weights)
    y = g("QLinearMatMul", *x, *w, 0.04, g.constant(64, stored))
    return g.model(g.dequantize(y, 0.04, 64, stored))


def misread(monkeypatch):
    to_qdq = exporting.to_qdq

    def wrongly(model):
        model = to_qdq(model)
        (scale,) = (t for t in model.graph.initializer if numpy_helper.to_array(t).max() == 0.01)
        scale.CopyFrom(numpy_helper.from_array(np.float32(0.012), scale.name))
        return model

    monkeypatch.setattr(exporting, "to_qdq", wrongly)


def test_a_quantized_file_is_checked_against_the_original(tmp_path, monkeypatch):
    export(quantized_product(), tmp_path)
    assert not checked(tmp_path).notes
    misread(monkeypatch)
    with pytest.raises(BitsweepError, match="differs from the source"):
        export(quantized_product(), tmp_path)


def test_an_original_that_cannot_be_the_reference_gets_a_note(tmp_path, monkeypatch):
    export(quantized_product("uint8", "int8"), tmp_path)
    assert "not the file itself, as ONNX Runtime cannot run it" in checked(tmp_path).notes[0]
    misread(monkeypatch)
    monkeypatch.setattr("bitsweep.models.export_check.may_saturate", lambda _: True)
    export(quantized_product("int8"), tmp_path)
    assert "sums saturate on this CPU" in checked(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("declared", "shapes", "settings"),
    [
        ([1, 3, 10**6, 10**6], None, {}),
        (["N", 3, "H", "W"], {"input0": [1, 3, 10**6, 10**6]}, {}),
        (["N", 3, "H", "W"], None, {"preprocessing": {"size": 10**6}}),
        ([10**7, 3, 400, 250], None, {}),
        (
            [1],
            None,
            {
                "source": "layer",
                "layer": {"input": [3, 10**6, 10**6], "outputs": 1, "kernel": [1, 1]},
            },
        ),
    ],
)
def test_an_oversize_input_is_refused_with_the_limit(tmp_path, declared, shapes, settings):
    g = Builder()
    onnx.save(g.model(g("Relu", g.input(declared))), tmp_path / "m.onnx")
    with pytest.raises(
        BitsweepError, match="3,000,000,000,000 values, and the limit is 268,435,456"
    ):
        export_with(tmp_path, shapes, **{"source": str(tmp_path / "m.onnx"), **settings})
