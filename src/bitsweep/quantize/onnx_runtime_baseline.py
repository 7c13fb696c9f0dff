"""ONNX Runtime's own quantized file, which it runs faster than ours, for its baseline row."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from bitsweep.datasets.inputs import Inputs
from bitsweep.files import atomically
from bitsweep.settings import Precision
from bitsweep.steplog import Progress


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs: Inputs) -> None:
        self._names = [tensor.name for tensor in inputs.model.inputs]
        self._batches = inputs.batches()
        self._progress, self._done = Progress(len(inputs), "inputs measured"), 0

    def get_next(self) -> dict[str, np.ndarray] | None:
        if (batch := next(self._batches, None)) is None:
            return None
        self._done += batch[1]
        self._progress.update(self._done)
        return dict(zip(self._names, batch[0], strict=True))


def quantize_for_onnx_runtime(
    float_path: Path, calibration_path: Path, precision: Precision, out_path: Path
) -> None:
    """Unsigned activations and signed weights: the form that its x86 kernels are fastest with.

    Transformers and recurrent networks get its dynamic quantization, as its makers advise.
    """
    # Given a path, it would write a scratch file beside it, where other jobs read.
    model = onnx.load(float_path)
    weights = {
        "per_channel": bool(precision.weights and precision.weights.per_channel),
        "reduce_range": bool(precision.weights and precision.weights.bits == 7),
        "weight_type": quantization.QuantType.QInt8,
    }
    with atomically(out_path) as partial:
        if all(node.op_type != "Conv" for node in model.graph.node):
            quantization.quantize_dynamic(model, partial, **weights)
            return
        quantization.quantize_static(
            model,
            partial,
            _Reader(Inputs.read(calibration_path)),
            quant_format=quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QUInt8,
            **weights,
        )
