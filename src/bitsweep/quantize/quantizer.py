"""The quantize step."""

from pathlib import Path

from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import is_large, load_model, save_model
from bitsweep.graph.rewrites.recurrent import unroll
from bitsweep.quantize.layer_table import write_layer_table
from bitsweep.quantize.layer_widths import pinned_widths, too_noisy
from bitsweep.quantize.layerwise import quantize_layerwise
from bitsweep.quantize.plan import FLOAT, Plan, Widths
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
    inputs, model = Inputs.read(calibration_path), load_model(float_path)
    if precision.rounds_blocks or (is_large(model) and precision.is_layerwise):
        return save_model(
            quantize_layerwise(unroll(model), inputs, precision, threads, table_path), out_path
        )
    plan = Plan(model, inputs, precision, threads)
    pinned = pinned_widths(plan)
    widths = plan.widths() | pinned
    (noises,) = measure_noise(plan, [widths], inputs, threads)
    if spared := too_noisy(plan, noises, pinned):
        widths |= dict.fromkeys(spared, FLOAT)
        (noises,) = measure_noise(plan, [widths], inputs, threads)
    write_layer_table(plan, widths, noises, table_path, spared)
    save_quantized(plan, widths, out_path)


def save_quantized(plan: Plan, widths: Widths, path: Path) -> None:
    for name, how in plan.activations(widths).items():
        log.info("%s: %d bits, scale %.6g, zero point %d", name, how.bits, how.scale, how.zero)
    save_model(plan.quantized(widths), path)
