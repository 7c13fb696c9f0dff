import numpy as np
import onnx
import pytest

from bitsweep.graph.normal_form import OPSET
from bitsweep.models.settings import Model
from bitsweep.results.model import Export
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled
from helpers.data import export, export_model
from helpers.graphs import Builder, reference, residual_network


def relu_of(shape):
    g = Builder()
    return g.model(g("Relu", g.input(shape)))


@pytest.mark.parametrize(
    ("first", "fixed"), [("N", None), (-1, None), (None, None), (1, 1), (4, 4)]
)
def test_the_batch_is_open_unless_the_file_fixes_it(tmp_path, first, fixed):
    info = Export.read(export(relu_of([first, 3, 8, 8]), tmp_path)[1]).model
    assert (info.inputs[0].shape, info.fixed_batch) == ((1, 3, 8, 8), fixed)


def test_open_sizes_must_be_given(tmp_path):
    model = relu_of(["N", 3, "H", "W"])
    with pytest.raises(BitsweepError, match=r"\+shapes=\{MODEL:\{input0:\[1,3,SIZE,SIZE\]"):
        export(model, tmp_path)
    with pytest.raises(BitsweepError, match="Only open sizes can be set"):
        export(model, tmp_path, {"input0": [1, 4, 5, 6]})
    info = Export.read(export(model, tmp_path, {"input0": [1, 3, 5, 6]})[1]).model
    assert info.outputs[0].shape == (1, 3, 5, 6)


def test_a_batch_that_is_fixed_inside_the_graph_is_found(tmp_path):
    g = Builder()
    model = g.model(g("Reshape", g.input(["N", 16, 4, 4]), g.constant([1, 256], "int64")))
    with pytest.raises(BitsweepError, match=r"batches=\[1\]"):
        Export.read(export(model, tmp_path)[1]).model.require_batch(2)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_computed_reshape_is_folded_for_each_batch(tmp_path, batch):
    g = Builder()
    x, first = g.input(["N", 8, 2, 2]), g.constant([0], "int64")
    rows = g("Unsqueeze", g("Gather", g("Shape", x), g.constant(0, "int64")), first)
    model = g.model(g("Reshape", x, g("Concat", rows, g.constant([-1], "int64"), axis=0)))
    values = np.arange(32 * batch, dtype=np.float32).reshape(batch, 8, 2, 2)
    compiled = Compiled(onnx.load(export(model, tmp_path)[0]), batch=batch)
    np.testing.assert_array_equal(compiled(values), values.reshape(batch, 32))


def test_old_opsets_keep_their_meaning(tmp_path):
    g = Builder(opset=11)
    x = g.input([1, 4, 1, 1])
    normal = onnx.load(export(g.model(g("Squeeze", g("Softmax", x), axes=[2, 3])), tmp_path)[0])
    assert normal.opset_import[0].version == OPSET
    assert Compiled(normal)(np.zeros((1, 4, 1, 1), np.float32)).tolist() == [[0.25] * 4]


def test_batch_norm_is_folded(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    y = g("Conv", g.input([1, 3, 5, 5]), rng.normal(size=(4, 3, 3, 3)))
    path, _ = export(g.model(g("BatchNormalization", y, *rng.uniform(1, 2, (4, 4)))), tmp_path)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Conv"]


@pytest.mark.parametrize(
    ("axes", "keepdims", "operator"),
    [([-1, -2], 1, "GlobalAveragePool"), ([2, 3], 0, "ReduceMean"), ([1, 2], 1, "ReduceMean")],
)
def test_a_spatial_mean_becomes_global_pooling(tmp_path, axes, keepdims, operator):
    g = Builder()
    mean = g("ReduceMean", g.input(["N", 3, 4, 5]), g.constant(axes, "int64"), keepdims=keepdims)
    path, _ = export(g.model(mean), tmp_path)
    assert [node.op_type for node in onnx.load(path).graph.node] == [operator]


def test_training_mode_is_refused(tmp_path):
    g = Builder()
    y = g("BatchNormalization", g.input([2, 1, 2]), [3], [10], [1], [4], training_mode=1)
    g.nodes[0].output.extend(["mean", "variance"])
    with pytest.raises(BitsweepError, match="training mode"):
        export(g.model(y), tmp_path)


def test_a_shape_that_is_an_input_is_refused_by_name(tmp_path):
    g = Builder()
    model = g.model(g("Reshape", g.input([1, 4]), g.input([2], "int64", "wanted")))
    with pytest.raises(BitsweepError, match="from the input 'wanted'"):
        export(model, tmp_path)


def test_operators_outside_the_standard_are_named(tmp_path):
    g = Builder(opset=7)
    x = g.input([1, 3, 4, 4])
    model = g.model(g("Relu", x))
    model.graph.node[0].op_type = "Unheard"
    with pytest.raises(BitsweepError, match="not in the ONNX standard: Unheard"):
        export(model, tmp_path)


def test_external_weights(tmp_path):
    model, source = residual_network(), tmp_path / "in" / "m.onnx"
    x = np.ones((1, 3, 20, 24), np.float32)
    expected = reference(model, x)
    source.parent.mkdir()
    onnx.save(model, source, save_as_external_data=True, location="m.onnx.data")
    outputs = tmp_path / "model.onnx", tmp_path / "model.json"
    export_model(Model(source=str(source)), {}, *outputs)
    (source.parent / "m.onnx.data").unlink()
    assert relative_error(reference(onnx.load(outputs[0]), x), expected) < 1e-6
    with pytest.raises(BitsweepError, match=r"m\.onnx\.data, which is missing"):
        export_model(Model(source=str(source)), {}, *outputs)


@pytest.mark.parametrize(
    "content", [b"", b"not a model", residual_network().SerializeToString()[:999]]
)
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(BitsweepError, match=r"m\.onnx .*Export it again"):
        export_model(Model(source=str(tmp_path / "m.onnx")), {}, tmp_path / "a", tmp_path / "b")


def test_a_timm_model_with_random_weights_compiles_at_any_batch(tmp_path):
    paths = tmp_path / "model.onnx", tmp_path / "model.json"
    export_model(
        Model(source="timm:resnet10t", pretrained=False), {"input": [1, 3, 64, 48]}, *paths
    )
    info, model = Export.read(paths[1]).model, onnx.load(paths[0])
    assert info.fixed_batch is None and not info.is_imagenet_classifier
    x = np.random.default_rng(0).standard_normal((3, 3, 64, 48), np.float32)
    assert relative_error([Compiled(model, batch=3)(x)], reference(model, x)) < 1e-4


def test_a_misspelt_timm_name_gets_the_nearest(tmp_path):
    with pytest.raises(BitsweepError, match="nearest is 'resnet18'"):
        export_model(Model(source="timm:resnt18"), {}, tmp_path / "a", tmp_path / "b")
