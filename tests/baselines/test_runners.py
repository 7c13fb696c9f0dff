import subprocess
import sys

import numpy as np
import onnx
import pytest

from bitsweep.baselines.torch_file import save_module
from bitsweep.measure.artifact import Artifact
from bitsweep.models.settings import Layer, Model
from bitsweep.support.numerics import relative_error
from helpers.data import export_model
from helpers.graphs import reference, residual_network

LAYER = Layer(
    input=(6, 9, 7), outputs=4, kernel=(3, 1), padding=(1, 0), groups=2, activation="silu"
)


@pytest.mark.parametrize(
    ("model", "runtime"),
    [
        (Model(source="layer", layer=LAYER), "inductor"),
        (Model(source="timm:test_resnet", pretrained=False), "torch"),
    ],
)
def test_torch_runs_the_model_that_was_exported(tmp_path, model, runtime):
    export_model(model, {}, tmp_path / "model.onnx", tmp_path / "model.json")
    save_module(model, tmp_path / "module.pt")
    graph = onnx.load(tmp_path / "model.onnx")
    shape = [size.dim_value or 2 for size in graph.graph.input[0].type.tensor_type.shape.dim]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    got = Artifact(runtime, tmp_path / "module.pt", 2).open(1).run([x])
    assert relative_error(got, reference(graph, x)) < 1e-4


def test_openvino_computes_a_float_model_in_float32(tmp_path):
    model, x = residual_network(), np.random.default_rng(0).standard_normal((3, 3, 20, 24), "f")
    onnx.save(model, tmp_path / "model.onnx")
    got = Artifact("openvino", tmp_path / "model.onnx", 3).open(1).run([x])
    assert relative_error(got, reference(model, x)) < 1e-5


def test_openvino_is_imported_without_its_telemetry():
    script = """
import sys, bitsweep.baselines.openvino
assert "openvino" in sys.modules
assert not [n for n, module in sys.modules.items() if n.startswith("openvino_telemetry") and module]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
