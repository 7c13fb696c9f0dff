"""The quantize step."""

import time
from pathlib import Path

from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import is_large, load_model, save_model
from bitsweep.graph.rewrites.recurrent import unroll
from bitsweep.quantize.layer_table import write_layer_table
from bitsweep.quantize.layer_widths import pinned_widths, too_noisy
from bitsweep.quantize.layerwise import quantize_layerwise
from bitsweep.quantize.plan import FLOAT, Plan, Rounded
from bitsweep.quantize.reconstruction.checkpoints import remove_checkpoints
from bitsweep.quantize.reconstruction.reconstruct import reconstruct, split
from bitsweep.quantize.sensitivity import measure_noise
from bitsweep.quantize.settings import Precision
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
    inputs, model = Inputs.read(calibration_path), load_model(float_path)
    if precision.rounds_blocks or (is_large(model) and precision.is_layerwise):
        return save_model(
            quantize_layerwise(unroll(model), inputs, precision, threads, table_path), out_path
        )
    if precision.reconstructs:
        held_out, fitting, inputs = split(inputs)
    plan = Plan(model, inputs, precision, threads)
    pinned = pinned_widths(plan)
    widths = plan.widths() | pinned
    (noises,) = measure_noise(plan, [widths], inputs, threads)
    if spared := too_noisy(plan, noises, pinned):
        widths |= dict.fromkeys(spared, FLOAT)
        (noises,) = measure_noise(plan, [widths], inputs, threads)
    write_layer_table(plan, widths, noises, table_path, spared)
    rounded = plan.rounded(widths)
    if precision.reconstructs:
        rounded = reconstruct(plan, widths, (held_out, fitting), threads, started, out_path)
    save_quantized(plan, rounded, out_path)


def save_quantized(plan: Plan, rounded: Rounded, path: Path) -> None:
    for name, how in rounded.activations.items():
        log.info("%s: %d bits, scale %.6g, zero point %d", name, how.bits, how.scale, how.zero)
    save_model(plan.written(rounded), path)
    remove_checkpoints(path)
