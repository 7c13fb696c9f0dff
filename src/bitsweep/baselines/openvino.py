"""OpenVINO on the CPU."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bitsweep.runtimes.runner import Runner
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
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        self._request = self._compiled(path, batch, settings).create_infer_request()

    @classmethod
    def for_streams(cls, path: Path, threads: int, batch: int, count: int) -> Callable[[], Runner]:
        """Its own mode for throughput: one model, and a request for each stream."""
        counts = {"NUM_STREAMS": str(count), "INFERENCE_NUM_THREADS": count * threads}
        model = cls._compiled(path, batch, {"PERFORMANCE_HINT": "THROUGHPUT", **counts})
        return lambda: _Stream(model.create_infer_request())

    @classmethod
    def _compiled(cls, path: Path, batch: int, settings: dict[str, Any]) -> openvino.CompiledModel:
        core = openvino.Core()
        try:
            model = core.read_model(path)
            model.reshape({port: _shape(port.partial_shape, batch) for port in model.inputs})
            if not any(op.get_type_name() == "FakeQuantize" for op in model.get_ops()):
                # It would compute a float model in bf16 where the CPU can.
                settings = {**settings, "INFERENCE_PRECISION_HINT": cls._FLOAT_TYPE}
            return core.compile_model(model, "CPU", settings)
        except Exception as error:
            raise BitsweepError(f"OpenVINO cannot load the model: {last_line(error)}") from error

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return list(self._request.infer(inputs, share_inputs=True).to_tuple())


class _Stream:
    """Only a request that is started asynchronously runs on the threads that OpenVINO placed."""

    def __init__(self, request: openvino.InferRequest) -> None:
        self._request = request

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        self._request.start_async(inputs, share_inputs=True)
        self._request.wait()
        return [output.data.copy() for output in self._request.output_tensors]


class OpenVinoBfloat(OpenVino):
    """Given the float model."""

    _FLOAT_TYPE = "bf16"
