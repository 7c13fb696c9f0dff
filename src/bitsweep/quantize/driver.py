"""The quantize step."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import is_large, load_model, move_to_disk, save_model
from bitsweep.quantize.bit_config import FLOAT
from bitsweep.quantize.methods.reconstruction.checkpoints import remove_checkpoints
from bitsweep.quantize.methods.reconstruction.reconstruct import reconstruct, split
from bitsweep.quantize.pinning import pinned_configs
from bitsweep.quantize.sensitivity.layer_table import write_layer_table
from bitsweep.quantize.sensitivity.local_noise import measure_local_noise
from bitsweep.quantize.sensitivity.sparing import too_noisy
from bitsweep.quantize.sensitivity.tracing import Tracer
from bitsweep.quantize.settings import Precision
from bitsweep.quantize.state import QuantizedParameters, QuantizerState
from bitsweep.support.steplog import log


def quantize_file(
    float_path: Path,
    calibration_path: Path,
    precision: Precision,
    threads: int,
    out_path: Path,
    table_path: Path,
) -> None:
    started = time.monotonic()
    inputs = Inputs.read(calibration_path)
    if precision.reconstructs:
        held_out, fitting, inputs = split(inputs)
    with scratch_folder(out_path) as folder:
        state = QuantizerState(load_mapped(float_path, folder), inputs, precision, threads, folder)
        pinned = pinned_configs(state)
        configs = state.configs() | pinned
        spared: dict[str, float] = {}
        parameters = state.parameters(configs)
        if _traces_noise(state):
            tracer = Tracer(state, inputs, threads)
            noises = tracer.noise(configs)
            if spared := too_noisy(state, noises, pinned):
                configs |= dict.fromkeys(spared, FLOAT)
                parameters = state.parameters(configs)
            if precision.full_table:
                (noises,) = tracer.full_noise([configs])
            elif spared:
                noises = tracer.noise(configs)
            del tracer
        else:
            noises = measure_local_noise(state, parameters, inputs, threads)
        write_layer_table(state, configs, noises, table_path, spared)
        if precision.reconstructs:
            parameters = reconstruct(
                state, configs, (held_out, fitting), threads, started, out_path
            )
        save_quantized(state, parameters, out_path)


def _traces_noise(state: QuantizerState) -> bool:
    """Tracing runs the whole model many times, so a large one is traced only for a decision.

    Layers that make up for each other's errors cannot be traced alone.
    """
    if state.precision.float_below_db is not None or state.precision.full_table:
        return True
    return not (state.is_large or state.precision.is_sequential)


def load_mapped(path: Path, folder: Path) -> onnx.ModelProto:
    """With its weights in a file, so that no copy, rewrite or session has to carry them."""
    model = load_model(path)
    if not is_large(model):
        move_to_disk(model, (folder / "float.data").resolve())
    return model


@contextmanager
def scratch_folder(out_path: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next run removes what a killed one left."""
    folder = out_path.with_name(f".{out_path.name}.scratch")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def save_quantized(state: QuantizerState, parameters: QuantizedParameters, path: Path) -> None:
    for name, how in parameters.activations.items():
        log.info("%s: %d bits, scale %.6g, zero point %d", name, how.bits, how.scale, how.zero)
    save_model(parameters.applied_to(state.model), path)
    remove_checkpoints(path)
