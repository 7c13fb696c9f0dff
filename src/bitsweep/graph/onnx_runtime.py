"""ONNX Runtime on the CPU."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from bitsweep.results.model import BATCH_AXIS
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line
from bitsweep.support.variables import SHARED_CORES_VARIABLE

if TYPE_CHECKING:
    import onnx

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_BRIEF_SPIN_US = "30"
_FAILING_OPTIMIZERS = {
    # It fails on 4-bit integers. Wider ones need it for their fused kernels.
    "clip_quantizelinear": ["ClipQuantRewrite"],
    # They move a Transpose through a Resize to given sizes as if that had no `axes`.
    "does not match the number of axes": [
        "TransposeOptimizer",
        "TransposeOptimizer_CPUExecutionProvider",
    ],
}
"""By a part of the error that they cause. A model that meets one is opened without them."""
onnxruntime.disable_telemetry_events()


def _session(
    path: Path | bytes, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    opened = partial(onnxruntime.InferenceSession, path, options, ["CPUExecutionProvider"])
    try:
        return opened()
    except Exception as error:
        for symptom, optimizers in _FAILING_OPTIMIZERS.items():
            if symptom in str(error):
                return opened(disabled_optimizers=optimizers)
        raise


class OnnxRuntime:
    """With `optimize` off it follows the ONNX definitions, which makes it the reference.

    Threads that do not `spin` between runs leave the cores to other work.
    """

    def __init__(
        self,
        path: Path | bytes | onnx.ModelProto,
        threads: int,
        batch: int | None = None,
        optimize: bool = True,
        spins: bool = True,
    ) -> None:
        options = onnxruntime.SessionOptions()
        if batch:
            # Fixed shapes let it fold more and plan its memory.
            options.add_free_dimension_override_by_name(BATCH_AXIS, batch)
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        folder = path.parent if isinstance(path, Path) and Path(f"{path}.data").exists() else None
        if not isinstance(path, Path | bytes):
            from bitsweep.graph.external import serialized

            path, folder = serialized(path)
            if folder:
                options.add_session_config_entry(_WEIGHTS_FOLDER, str(folder))
        if folder and not (optimize and spins):
            # Unless it is timed, it reads a large model's weights where they are mapped.
            options.add_session_config_entry("session.disable_prepacking", "1")
        if not spins:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if SHARED_CORES_VARIABLE in os.environ:
            options.add_session_config_entry("session.intra_op.spin_duration_us", _BRIEF_SPIN_US)
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = _session(path, options)
        except Exception as error:
            raise BitsweepError(
                f"ONNX Runtime cannot load the model: {last_line(error)}"
            ) from error
        self._names = [value.name for value in self._session.get_inputs()]

    def run(
        self, inputs: list[np.ndarray], optional: Mapping[str, np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """`optional` are values for inputs that have a default in the graph."""
        try:
            feeds = dict(zip(self._names, inputs, strict=True), **optional or {})
            return list(self._session.run(None, feeds))
        except Exception as error:
            raise BitsweepError(f"ONNX Runtime cannot run the model: {last_line(error)}") from error
