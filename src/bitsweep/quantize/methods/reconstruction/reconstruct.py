"""Reconstructs a model's rounding within its budget, and keeps GPTQ's unless that is worse."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import array_in, on_disk
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import copy_of
from bitsweep.quantize.bit_config import BitConfigs
from bitsweep.quantize.methods.reconstruction.checkpoints import Checkpoints
from bitsweep.quantize.sensitivity.noise_sources import expose_scores
from bitsweep.quantize.sensitivity.output_parts import OutputParts
from bitsweep.quantize.state import QuantizedParameters, QuantizerState
from bitsweep.results.quantization import Reconstructed
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import terminal
from bitsweep.tasks.table import used_outputs

_FEWEST_INPUTS = 8
_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 1 / 8, 2, 48
_MOST_CALIBRATING = 128
"""More would improve the starting point little, and take the time of the fitting."""
_NOISELESS = 1e-20


def split(inputs: Inputs) -> tuple[Inputs, Inputs, Inputs]:
    """Those that are held out, those that are fitted, and of these the ones that calibrate."""
    if len(inputs) < _FEWEST_INPUTS:
        raise BitsweepError(
            f"Reconstruction needs {_FEWEST_INPUTS} inputs or more, and has {len(inputs)}. Give "
            "more with calibration.path and calibration.count."
        )
    count = np.clip(int(_HELD_OUT_SHARE * len(inputs)), _FEWEST_HELD_OUT, _MOST_HELD_OUT)
    held_out = set(np.linspace(0, len(inputs), count, endpoint=False, dtype=int).tolist())
    fitting = inputs.only(lambda index: index not in held_out)
    return (
        inputs.only(held_out.__contains__),
        fitting,
        fitting.only(lambda i: i < _MOST_CALIBRATING),
    )


def reconstruct(
    state: QuantizerState,
    configs: BitConfigs,
    inputs: tuple[Inputs, Inputs],
    threads: int,
    started: float,
    out_path: Path,
) -> QuantizedParameters:
    """`inputs` are the held-out and the fitting ones. The budget counts from when it `started`."""
    from bitsweep.quantize.methods.reconstruction.stages import Stages

    settings, start = state.precision.reconstruction, state.parameters(configs)
    checkpoints = Checkpoints(out_path, _key(state, configs, inputs))
    started -= checkpoints.seconds()
    began, decibels = time.monotonic(), _judge(state.model, inputs[0], threads)
    gptq_db = decibels(state.written(start))
    deadline = started + settings.seconds - (time.monotonic() - began)
    result = start
    if time.monotonic() < deadline or checkpoints.has(0):
        stages = Stages(state, configs, inputs, threads, checkpoints, (started, deadline))
        result = stages.run(start)
    record = Reconstructed(
        settings=settings.model_dump(),
        fitted=len(inputs[1]),
        held_out=len(inputs[0]),
        gptq_snr_db=gptq_db,
        snr_db=gptq_db if result is start else decibels(state.written(result)),
        seconds=time.monotonic() - started,
    )
    terminal.info("%s", record.note)
    record.write(Reconstructed.beside(out_path))
    return result if record.is_kept else start


def _key(state: QuantizerState, configs: BitConfigs, inputs: tuple[Inputs, Inputs]) -> str:
    digest = hashlib.sha256(state.model.SerializeToString(deterministic=True))
    for tensor in on_disk(state.model):
        digest.update(array_in(tensor).data)
    for part in (state.precision, *inputs):
        digest.update(part.model_dump_json().encode())
    digest.update(ascii(configs).encode())
    return digest.hexdigest()[:16]


def _judge(
    floats: onnx.ModelProto, inputs: Inputs, threads: int
) -> Callable[[onnx.ModelProto], float]:
    """A file's signal-to-noise ratio, by ONNX Runtime, which knows nothing of the fitting."""

    def opened(model: onnx.ModelProto) -> OnnxRuntime:
        expose_scores((model := copy_of(model)).graph, used_outputs(inputs.model))
        return OnnxRuntime(model, threads, optimize=False, spins=False)

    exact = opened(floats)

    def decibels(model: onnx.ModelProto) -> float:
        runner, parts, changes = opened(model), OutputParts(), np.zeros(())
        for arrays, _ in inputs.batches():
            clean, outputs = exact.run(arrays), runner.run(arrays)
            parts.add(clean)
            if any(np.isnan(output).any() for output in outputs if output.dtype.kind == "f"):
                return 10 * float(np.log10(_NOISELESS))
            changes = changes + parts.changes(outputs, clean)
        return -10 * float(np.log10(max(float(parts.ratio(changes)), _NOISELESS)))

    return decibels
