"""Precisions for tests, and models quantized to them."""

import onnx
import yaml

from bitsweep.quantize.settings import Precision
from bitsweep.quantize.state import QuantizerState
from bitsweep.sweep.config.config_files import bundle_root
from helpers.data import export, inputs_for


def bundled(name, **changes):
    path = bundle_root() / "config" / "precision" / f"{name}.yaml"
    return Precision(**{**yaml.safe_load(path.read_text()), **changes})


INT8 = bundled("int8")


def quantize(path, inputs, precision=INT8):
    state = QuantizerState(onnx.load(path), inputs, precision, 1)
    return state.quantized(state.configs())


def quantized(model, folder, precision=INT8, count=8):
    """The quantized model, and one of the inputs that calibrated it."""
    path, info = export(model, folder)
    inputs = inputs_for(info, "calibration", count=count, pooled=True)
    return quantize(path, inputs, precision), inputs.sample(0)[0]
