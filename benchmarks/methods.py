"""Which way of choosing ranges and of rounding keeps a model closest to its float self.

    python benchmarks/methods.py models=[resnet18] dataset.path=FOLDER calibration.path=FOLDER

Each variant changes one key of a bundled precision, and is scored from its compiled library.
"""

from __future__ import annotations

import sys
from pathlib import Path

import common
import numpy as np
import onnx
import tvm

from bitsweep.compiler.emit.build import context_for
from bitsweep.compiler.emit.vm import build
from bitsweep.compiler.frontend.importer import import_onnx
from bitsweep.data.inputs import Inputs
from bitsweep.graph.normal_form import with_batch
from bitsweep.quantize.state import QuantizerState
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.device import use_threads
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.workflow import paths

_RANGES = ("minmax", "percentile", "mse", "entropy")
_VARIANTS = [
    *(("int8", "activations", "range", name) for name in _RANGES),
    *(("w4a8", "weights", "range", name) for name in _RANGES),
    ("w4a8", "weights", "rounding", "nearest"),
]


def main() -> None:
    overrides = [*sys.argv[1:], "precisions=[fp32]"]
    sweep = resolve_sweep(overrides)
    row = sweep.rows()[0]
    steps = paths.EXPORT, paths.PROBE, paths.CALIBRATION, paths.EVALUATION
    source, probe, calibration, evaluation = files = [Path(row.path(s.output)) for s in steps]
    common.build(overrides, map(str, files))
    context = context_for(ProbedTarget.read(probe), sweep.pass_list("O3"))
    use_threads(context.threads)
    images = [arrays[0] for arrays, _ in Inputs.read(evaluation).batches()]

    def logits(model: onnx.ModelProto) -> np.ndarray:
        library = build(import_onnx(with_batch(model, 1)), context)
        run = tvm.relax.VirtualMachine(library, tvm.cpu())["main"]
        return np.concatenate([run(tvm.runtime.tensor(image)).numpy() for image in images])

    floats = logits(onnx.load(source))
    common.print_row("precision", "key", "value", "agreement", "SNR of the logits, dB")
    common.print_row(*["---"] * 5)
    for name, part, key, value in _VARIANTS:
        precision = sweep.precision(name)
        changed = {part: getattr(precision, part).model_copy(update={key: value})}
        inputs, variant = Inputs.read(calibration), precision.model_copy(update=changed)
        state = QuantizerState(onnx.load(source), inputs, variant, context.threads)
        got = logits(state.quantized(state.configs()))
        agreement = 100 * (got.argmax(axis=1) == floats.argmax(axis=1)).mean()
        ratio = 10 * np.log10(floats.var(axis=1).mean() / (got - floats).var(axis=1).mean())
        common.print_row(name, f"{part}.{key}", value, float(agreement), float(ratio))


if __name__ == "__main__":
    main()
