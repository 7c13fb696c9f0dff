"""A model past the size of one ONNX file, with that limit lowered."""

import numpy as np
import onnx
import pytest

from bitsweep.graph import external
from bitsweep.graph.node_runner import run_by_nodes
from bitsweep.graph.reading import copy_of
from bitsweep.models.settings import Model
from bitsweep.quantize.driver import quantize_file
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.data import export_model, inputs_for
from helpers.decoders import save_decoder
from helpers.faults import transformer
from helpers.graphs import Builder, reference
from helpers.precisions import bundled
from helpers.verifying import Row


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(external, "MOST_INLINE_BYTES", 2**16)
    monkeypatch.setattr(external, "FEWEST_EXTERNAL_VALUES", 2**11)


def test_a_decoder_goes_from_torch_to_a_checked_library(tmp_path):
    save_decoder(tmp_path / "source", "llama")
    files = tmp_path / "float/model.onnx", tmp_path / "float/model.json"
    export_model(Model(source=f"hf:{tmp_path / 'source'}"), {"input_ids": [1, 16]}, *files)
    assert sorted(x.name for x in files[0].parent.iterdir()) == [
        "model.json",
        "model.onnx",
        "model.onnx.data",
    ]
    inputs = inputs_for(files[1], "calibration", count=8, pooled=True)
    given = files[0], files[1].with_name("calibration.json")
    row = Row(files, tmp_path)
    for name in ("w4g32a8", "int8", "fp16"):
        row.source = tmp_path / name / "model.onnx"
        quantize_file(*given, bundled(name), 1, row.source, tmp_path / "layers.csv")
        assert external.on_disk(external.load_model(row.source))
        if name != "fp16":
            assert row.compile().verify()["status"] == "ok"
    halves, floats = (reference(onnx.load(x), *inputs.sample(0)) for x in (row.source, row.float))
    assert 0 < relative_error(halves, floats) < 0.01


def test_a_users_file_keeps_its_weights_on_disk(tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    model = g.model(g("Gemm", g.input([1, 256]), rng.normal(size=(128, 256)), transB=1))
    expected = reference(model, x := rng.standard_normal((1, 256), np.float32))
    onnx.save(
        model, source := tmp_path / "big.onnx", save_as_external_data=True, location="weights"
    )
    files = tmp_path / "out/model.onnx", tmp_path / "out/model.json"
    export_model(Model(source=str(source)), {}, *files)
    assert files[0].stat().st_size < 2000
    np.testing.assert_allclose(reference(onnx.load(files[0]), x), expected, atol=1e-4)

    escaping = onnx.load(source, load_external_data=False)
    escaping.graph.initializer[0].external_data[0].value = "../weights"
    (outside := tmp_path / "out/escaping.onnx").write_bytes(escaping.SerializeToString())
    with pytest.raises(BitsweepError, match="outside the model's folder"):
        export_model(Model(source=str(outside)), {}, *files)


def test_run_by_nodes_gives_what_one_session_gives():
    model = transformer()
    x = np.random.default_rng(0).standard_normal((2, 6, 32), np.float32)
    for got, expected in zip(run_by_nodes(model, [x], 1), reference(model, x), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_small_model_is_saved_as_one_file_wherever_its_weights_are(tmp_path, mapped):
    g = Builder()
    model = g.model(g("MatMul", g.input([1, 64]), np.random.default_rng(0).normal(size=(64, 64))))
    model.metadata_props.add(key="names", value="[]")
    onnx.save(copy_of(model), source := tmp_path / "source.onnx", save_as_external_data=True)
    loaded = external.load_model(source, mapped)
    assert bool(external.on_disk(loaded)) == mapped
    external.save_model(loaded, tmp_path / "out/model.onnx")
    (saved,) = map(onnx.load, (tmp_path / "out").iterdir())
    for tensor in saved.graph.initializer:
        tensor.ClearField("data_location")
    assert saved == model
