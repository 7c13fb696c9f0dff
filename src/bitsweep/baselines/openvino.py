"""OpenVINO on the CPU."""

import sys
from pathlib import Path

import numpy as np

from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line

# Importing OpenVINO sends usage data, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402


def _shape(declared: openvino.PartialShape, batch: int) -> list[int]:
    """The batch is fixed. Other dynamic dimensions have ranges, and stay dynamic."""
    sizes = [size.get_length() if size.is_static else -1 for size in declared]
    if sizes and sizes[0] == -1:
        sizes[0] = batch
    return sizes


class OpenVino:
    _FLOAT_TYPE = "f32"

    def __init__(self, path: Path, threads: int, batch: int) -> None:
        core = openvino.Core()
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        try:
            model = core.read_model(path)
            model.reshape({port: _shape(port.partial_shape, batch) for port in model.inputs})
            if not any(op.get_type_name() == "FakeQuantize" for op in model.get_ops()):
                # It would compute a float model in bf16 where the CPU can.
                settings["INFERENCE_PRECISION_HINT"] = self._FLOAT_TYPE
            self._request = core.compile_model(model, "CPU", settings).create_infer_request()
        except Exception as error:
            raise BitsweepError(f"OpenVINO cannot load the model: {last_line(error)}") from error

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return list(self._request.infer(inputs, share_inputs=True).to_tuple())


class OpenVinoBfloat(OpenVino):
    """Given the float model."""

    _FLOAT_TYPE = "bf16"
