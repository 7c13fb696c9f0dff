"""The baselines and the reference run the user's own ONNX file."""

import numpy as np
import onnx
import pytest

from bitsweep.measure.artifact import Artifact
from bitsweep.support.errors import BitsweepError
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference
from helpers.stored import read_result


def integer_convolution():
    g = Builder()
    x = g.quantize(g.input(["N", 4, "side", "side"], name="x"), 0.05, 128)
    weights = g.constant(np.arange(32).reshape(8, 4, 1, 1), "uint8")
    return g.model(g("Cast", g("ConvInteger", x, weights), to=onnx.TensorProto.FLOAT))


def test_rows_hand_the_users_file_to_whatever_does_not_quantize_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = Builder()
    onnx.save(g.model(g("Relu", g.input([1, 4]))), "float.onnx")
    onnx.save(integer_convolution(), "theirs.onnx")
    overrides = ["models=[theirs.onnx,float.onnx]", "precisions=[source,fp32,int8]"]
    rows = [row for row in resolve_sweep(overrides).rows() if not row.unsupported]
    assert [r.artifact_file().removeprefix("results/models/") for r in rows if r.is_baseline] == [
        "theirs/original-onnxruntime.onnx",
        "float/original-onnxruntime.onnx",
        "float/int8/onnxruntime.onnx",
    ]
    for row in rows:
        assert row.reference_file() == f"results/models/{row.model}/original-onnxruntime.onnx"
        assert {row.reference_file(), *row.original_results()} <= set(row.results())


def original_for(runtime, model, folder):
    from bitsweep.measure.original import export_original

    normal, info = export(model, folder, {"x": (1, 4, 6, 6)})
    inputs_for(info, "check", count=1)
    paths = folder / "original.onnx", folder / "original.json"
    export_original(folder / "source.onnx", normal, folder / "check.json", runtime, *paths)
    return paths[0], read_result(paths[1])["notes"]


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_only_the_sizes_of_the_inputs_change(tmp_path, runtime):
    pytest.importorskip("bitsweep.baselines.openvino")
    model = integer_convolution()
    path, notes = original_for(runtime, model, tmp_path)
    assert list(onnx.load(path).graph.node) == list(model.graph.node) and not notes
    x = np.random.default_rng(0).integers(-9, 9, (3, 4, 6, 6)).astype("float32")
    (got,) = Artifact(runtime, path, 3).open(1).run([x])
    np.testing.assert_array_equal(got, reference(model, x)[0])


def test_a_runtime_that_refuses_the_file_gets_ours_with_a_note(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise BitsweepError("OpenVINO cannot load the model.")

    monkeypatch.setattr(Artifact, "open", refuse)
    path, (note,) = original_for("openvino", integer_convolution(), tmp_path)
    assert path.read_bytes() == (tmp_path / "model.onnx").read_bytes()
    assert note.startswith("openvino cannot run source.onnx")
