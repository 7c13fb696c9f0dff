"""An export and its library are right at every size that they take, or say where they are not."""

import re

import numpy as np
import onnx
import pytest
import torch
import transformers

from bitsweep.models.settings import Model
from bitsweep.results.model import Export
from bitsweep.runtimes.tvm_library import TvmLibrary
from bitsweep.support.errors import BitsweepError
from helpers.compiling import THREADS
from helpers.data import export, export_model
from helpers.graphs import Builder, reference
from helpers.language import VOCABULARY, small_tokenizer
from helpers.verifying import Row


def export_module(folder, shape, kind="Net", inputs=(1, 8, 16), **arguments):
    files = folder / "model.onnx", folder / "model.json"
    module = {"_target_": f"helpers.sized_modules.{kind}", **arguments}
    export_model(Model(module=module, inputs={"x": inputs}), {"x": shape} if shape else {}, *files)
    return files


def run(row, *inputs):
    row.compile().verify()
    return TvmLibrary(row.library, THREADS, 1).run(list(inputs))


@pytest.mark.parametrize(
    ("behaviour", "shape", "message"),
    [
        ("keeps the last 150", [1, "1..512", 16], "size 151 in 1..512. .* 1..512 to 1..150,"),
        ("flips at 77", [1, "1..512", 16], "size 77 in 1..512. .* to 78..512,"),
        ("flips behind an equal branch", [1, "1..512", 16], "size 333 in 1..512. .* to 1..332,"),
        ("flips batch 7", ["1..64", 8, 16], "size 7 in 1..64. .* to 1..6,"),
        ("flips single samples", ["1..4", 8, 16], "size 1 in 1..4. .* to 2..4,"),
    ],
)
def test_a_branch_on_a_size_is_named_with_the_range_that_works(tmp_path, behaviour, shape, message):
    with pytest.raises(BitsweepError, match=message):
        export_module(tmp_path, shape, behaviour=behaviour)


def test_two_ranges_are_narrowed_together(tmp_path):
    with pytest.raises(BitsweepError, match="differs from the source") as raised:
        export_module(tmp_path, ["1..6", "1..400", 16], behaviour="flips past 1000 tokens")
    highs = {"6": 6, "400": 400} | dict(re.findall(r"1\.\.(\d+) to 1\.\.(\d+)", str(raised.value)))
    assert 700 < int(highs["6"]) * int(highs["400"]) <= 1000


def test_a_branch_that_gives_the_same_passes(tmp_path):
    path, info = export_module(tmp_path, [1, "1..400", 16], behaviour="works in chunks")
    x = np.random.default_rng(0).random((1, 333, 16), "f4")
    np.testing.assert_array_equal(reference(onnx.load(path), x)[0], 2 * x)
    assert Export.read(info).model.outputs[0].open_axes == {1: "length"}


@pytest.mark.parametrize(
    ("behaviour", "most"), [("flips batch 7", 6), ("flips past batch 300", 300)]
)
def test_an_open_batch_ends_where_the_module_changes(tmp_path, behaviour, most):
    info = Export.read(export_module(tmp_path, None, behaviour=behaviour)[1]).model
    info.require_batch(most)
    with pytest.raises(BitsweepError, match=f"batch size {most + 1}, .* up to {most}"):
        info.require_batch(most + 1)


@pytest.mark.parametrize("rows", [100, 256])
def test_a_modules_table_of_positions_ends_its_range(tmp_path, rows):
    with pytest.raises(BitsweepError, match=f"size {rows + 1} in 1..512. .* to 1..{rows},"):
        export_module(tmp_path, [1, "1..512", 16], "Table", rows=rows)


@pytest.mark.parametrize("rows", [100, 256])
def test_a_files_table_of_positions_ends_its_range(tmp_path, rows):
    g = Builder()
    x = g.input([1, "time", 16])
    zero, one = g.constant(0, "int64"), g.constant(1, "int64")
    positions = g("Range", zero, g("Gather", g("Shape", x), one), one)
    model = g.model(g("Add", x, g("Gather", np.ones((rows, 16)), positions)))
    with pytest.raises(BitsweepError, match=f"size {rows + 1} in 1..512. .* to 1..{rows},"):
        export(model, tmp_path, {"input0": [1, "1..512", 16]})


def test_berts_table_of_positions_ends_its_range(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, intermediate_size=16, max_position_embeddings=256, **sizes
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    small_tokenizer().save_pretrained(tmp_path)
    files = tmp_path / "model.onnx", tmp_path / "model.json"
    with pytest.raises(BitsweepError, match=r"size 257 in 1\.\.512. .* to 1\.\.256,"):
        export_model(Model(source=f"hf:{tmp_path}"), {"input_ids": [1, "1..512"]}, *files)


def scaled_by_size(axis, low, high):
    """It multiplies by the size of an axis, within these limits."""
    g = Builder()
    x = g.input(["N", "time", 4])
    size = g("Cast", g("Shape", x, start=axis, end=axis + 1), to=onnx.TensorProto.FLOAT)
    return g.model(g("Mul", x, g("Clip", size, g.constant(low), g.constant(high))))


@pytest.mark.parametrize(
    ("shape", "axis", "limits", "message"),
    [
        ([1, "1..300", 4], 1, (0, 299), "size 300 in 1..300. .* to 1..299,"),
        ([1, "1..300", 4], 1, (2, 999), "size 1 in 1..300. .* to 2..300,"),
        (["1..99", 5, 4], 0, (0, 40), "size 41 in 1..99. .* to 1..40,"),
    ],
)
def test_a_library_that_is_wrong_at_some_sizes_fails(tmp_path, shape, axis, limits, message):
    faulty, _ = export(scaled_by_size(axis, *limits), tmp_path / "faulty", {"input0": shape})
    row = Row(export(scaled_by_size(axis, 0, 999), tmp_path, {"input0": shape}), tmp_path)
    with pytest.raises(BitsweepError, match=f"{message}.* compiled model is wrong"):
        row.compile(onnx.load(faulty)).verify()


def test_attention_too_long_to_hold_is_run_shorter_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsweep.models.size_search._MOST_HELD_SCORES", 2 * 200**2)
    g = Builder()
    x = g.input([1, 2, "time", 8])
    scores = g("Softmax", g("MatMul", x, g("Transpose", x, perm=[0, 1, 3, 2])))
    files = export(g.model(g("MatMul", scores, x)), tmp_path, {"input0": [1, 2, "1..9000", 8]})
    notes = Row(files, tmp_path).compile().verify()["notes"]
    assert notes == ["It takes lengths up to 9000, and was run on up to 200."]


@pytest.mark.parametrize(("name", "size"), [("time", 3), ("N", 3), (None, 3), ("time", "1..9")])
def test_a_first_axis_that_is_time_takes_its_size(tmp_path, name, size):
    g = Builder()
    model = g.model(g("CumSum", g.input([name, 1]), g.constant(0, "int64")))
    files = export(model, tmp_path, {"input0": [size, 1]})
    assert Export.read(files[1]).model.fixed_batch == 1
    (sums,) = run(Row(files, tmp_path), np.float32([[1], [2], [3]]))
    assert sums.tolist() == [[1], [3], [6]]


def test_a_modules_first_axis_is_time_if_its_rows_interact(tmp_path):
    files = export_module(tmp_path, None, inputs=(3, 1), behaviour="sums over time")
    (sums,) = run(Row(files, tmp_path), np.float32([[1], [2], [3]]))
    assert sums.tolist() == [[2], [6], [12]]
    _, info = export_module(tmp_path, None, inputs=(3, 1), behaviour="does nothing")
    assert Export.read(info).model.inputs[0].shape == (1, 1)


@pytest.mark.parametrize(
    ("declared", "given", "sample"),
    [
        (["steps", 2], [5, 2], (5, 2)),
        (["N", 2], [5, 2], (1, 2)),
        (["batch_size", 2], [5, 2], (1, 2)),
        ([None, 3, 8, 8], [5, 3, 8, 8], (1, 3, 8, 8)),
    ],
)
def test_a_size_for_a_batch_leaves_it_open(tmp_path, declared, given, sample):
    g = Builder()
    _, info = export(g.model(g("Relu", g.input(declared))), tmp_path, {"input0": given})
    assert Export.read(info).model.inputs[0].shape == sample


@pytest.mark.parametrize("declared", [[1, 1, 0, 2], ["batch", 1, "past", 2]])
def test_an_empty_past_is_joined_with_the_present(tmp_path, declared):
    g = Builder()
    keys, values = (g.input(declared, name=name) for name in ("keys", "values"))
    new = g.input([declared[0], 1, 1, 2])
    joined = g("Concat", keys, new, axis=2), g("Concat", g("Neg", values), new, axis=-2)
    count = g("Shape", keys, start=2, end=3)
    row = Row(export(g.model(*joined, count), tmp_path, {"keys": [1, 1, 0, 2]}), tmp_path)
    empty = np.zeros((1, 1, 0, 2), "f4")
    outputs = run(row, empty, empty, np.float32([[[[5, 6]]]]))
    assert [x.tolist() for x in outputs] == [[[[[5, 6]]]], [[[[5, 6]]]], [0]]


def test_a_model_with_nothing_in_or_out_is_refused(tmp_path):
    g = Builder()
    with pytest.raises(BitsweepError, match="Every input and output is empty"):
        export(g.model(g("Relu", g.input([1, "n"]))), tmp_path, {"input0": [1, 0]})
