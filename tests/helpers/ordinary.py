"""A small model's whole way, from its file to a library that runs without TVM's compiler."""

import numpy as np
import onnx
import yaml

from bitsweep.data.settings import Split
from bitsweep.models.settings import Model
from bitsweep.quantize.driver import quantize_file
from bitsweep.quantize.settings import Precision
from bitsweep.sweep.config.config_files import bundle_root
from bitsweep.tasks.preprocess import preprocess
from helpers.compiling import Compiled
from helpers.data import export_model
from helpers.graphs import reference
from helpers.runtime import run_compiled


def exported(model, folder):
    onnx.save(model, source := folder / "source.onnx")
    export_model(Model(source=str(source)), {}, folder / "model.onnx", folder / "model.json")
    return onnx.load(folder / "model.onnx")


def in_int8(model, folder):
    """Calibrated on noise."""
    exported(model, folder)
    split, inputs = Split(name="calibration", count=16, pooled=True), folder / "calibration.json"
    preprocess(folder / "model.json", split, {}, inputs)
    text = (bundle_root() / "config" / "precision" / "int8.yaml").read_text()
    outputs = folder / "int8.onnx", folder / "layers.csv"
    quantize_file(folder / "model.onnx", inputs, Precision(**yaml.safe_load(text)), 1, *outputs)
    return onnx.load(outputs[0])


def assert_runs_like(source, compiled, *inputs, tolerance=1e-5):
    """As ONNX Runtime runs the source."""
    if not isinstance(compiled, Compiled):
        compiled = Compiled(compiled)
    outputs = run_compiled(compiled, *inputs)
    for got, want in zip(outputs, reference(source, *inputs), strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
    return outputs
