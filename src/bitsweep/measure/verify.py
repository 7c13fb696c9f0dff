"""The verify step: no artifact is timed or scored before it has given the right answers."""

from __future__ import annotations

from itertools import compress
from pathlib import Path

import numpy as np
import onnx

from bitsweep.datasets.inputs import Inputs
from bitsweep.errors import BitsweepError
from bitsweep.files import write_result
from bitsweep.measure.language import decoder_of, generation_of, last_logits
from bitsweep.models.dither import dithered
from bitsweep.models.exact_norms import with_exact_norms
from bitsweep.numerics import FLOAT_TOLERANCE, QUANTIZED_ERROR_RATIO, relative_error
from bitsweep.runtimes.onnx_runtime import OnnxRuntime
from bitsweep.runtimes.place import Place
from bitsweep.runtimes.runner import Artifact, Runner
from bitsweep.steplog import log

_Outputs = list[list[np.ndarray]]
"""By batch, and then by output."""
_MOST_OTHER_PICKS = 0.5


def _error(got: _Outputs, want: _Outputs) -> float:
    """Each output is taken over all the batches, between which its shape may change."""
    if [[a.shape for a in each] for each in got] != [[a.shape for a in each] for each in want]:
        return np.inf
    ours, theirs = (
        [np.concatenate(each, axis=None) for each in zip(*side, strict=True)]
        for side in (got, want)
    )
    return relative_error(ours, theirs)


def _quantized_error(got: _Outputs, simulated: _Outputs, expected: _Outputs) -> tuple[float, float]:
    """The error and its limit. An index, such as the winning class, is right or not, never near."""
    are_floats = [array.dtype.kind == "f" for array in expected[0]]
    if not any(are_floats):
        others = (
            np.mean((ours != theirs) & (ours != exact))
            if ours.shape == theirs.shape == exact.shape
            else 1
            for batch in zip(got, simulated, expected, strict=True)
            for ours, theirs, exact in zip(*batch, strict=True)
        )
        return float(np.mean(list(others))), _MOST_OTHER_PICKS
    got, simulated, expected = (
        [list(compress(each, are_floats)) for each in side] for side in (got, simulated, expected)
    )
    if not np.isfinite(own := _error(simulated, expected)):
        raise BitsweepError(
            "The quantized file gives NaN, infinity or other shapes than the float model, so "
            "nothing can be checked against it. Try a wider precision."
        )
    return _error(got, expected), max(FLOAT_TOLERANCE, QUANTIZED_ERROR_RATIO * own)


def verify(
    artifact: Artifact,
    float_path: Path,
    source_path: Path,
    inputs_path: Path,
    target_path: Path,
    threads: int,
    result_path: Path,
) -> None:
    """`source_path` is the ONNX file that was compiled: the float one, or a quantized one.

    One-step differences grow with depth, so a quantized artifact is not compared with its file,
    but must stay about as close to the float model as that file does. A file that came quantized
    has no float model, so it is held to twice the change that nudging its roundings makes.
    """
    settings = {"runtime": artifact.runtime, "batch": artifact.batch}
    if unrun := artifact.not_run_on(place := Place.read(target_path)):
        write_result(result_path, settings, unrun)
        return
    inputs = Inputs.read(inputs_path)
    batches = [arrays for arrays, _ in inputs.batches(artifact.batch)]

    def outputs(runner: Runner) -> _Outputs:
        return [runner.run(arrays) for arrays in batches]

    decoder = decoder_of(artifact) if place.is_this_cpu else None

    def ours(runner: Runner) -> _Outputs:
        if not decoder:
            return outputs(runner)
        generation = generation_of(runner, decoder)
        return [[*runner.run(each), last_logits(generation, each[0][0])] for each in batches]

    def theirs(model: Path | bytes) -> _Outputs:
        """Prefill and decode must give the last rows of the whole text's logits."""
        whole = outputs(OnnxRuntime(model, threads, optimize=False))
        return [[*each, each[0][0, -len(got[0][-1]) :]] for each in whole] if decoder else whole

    got = artifact.use(place, threads, ours)
    expected = theirs(float_path)
    if source_path == float_path and not inputs.model.is_quantized:
        error, limit = _error(got, expected), FLOAT_TOLERANCE
        if error > limit and (exact := with_exact_norms(onnx.load(float_path))):
            log.info("%.2e from ONNX Runtime; its instance norms are redone in float64", error)
            error = _error(got, theirs(exact.SerializeToString()))
    else:
        source: Path | bytes = source_path
        if inputs.model.is_quantized:
            source = dithered(onnx.load(source_path)).SerializeToString()
        simulated = theirs(source)
        error, limit = _quantized_error(got, simulated, expected)
    log.info("relative error against the exported model: %.2e, limit %.2e", error, limit)
    if not error <= limit or not np.isfinite(error):
        raise BitsweepError(
            f"The compiled model is wrong: it differs from the exported model by {error:.1e}, and "
            f"{limit:.1e} is allowed. Try a lower pass list, and report the model."
        )
    write_result(result_path, settings, {"status": "ok", "error": error, "limit": limit})
