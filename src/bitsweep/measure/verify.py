"""The verify step: no artifact is timed or scored before it has given the right answers."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bitsweep.datasets.inputs import Inputs
from bitsweep.description import is_described, read_description
from bitsweep.errors import BitsweepError
from bitsweep.files import write_result
from bitsweep.measure.checking.outputs import Batches, WholeOutputs
from bitsweep.measure.checking.stretches import Stretches
from bitsweep.measure.checking.trace import Trace
from bitsweep.measure.language import decoder_of, generation_of, last_logits
from bitsweep.numerics import is_silent
from bitsweep.runtimes.onnx_runtime import OnnxRuntime
from bitsweep.runtimes.place import Place
from bitsweep.runtimes.runner import Artifact, Runner
from bitsweep.runtimes.watch import watch_kernels
from bitsweep.steplog import log


def verify(
    artifact: Artifact,
    float_path: Path,
    source_path: Path,
    inputs_path: Path,
    target_path: Path,
    threads: int,
    result_path: Path,
) -> None:
    """Compares a library with `source_path`, the ONNX file that it was compiled from.

    The result's `error` is the largest share of a tolerance that was used, so its `limit` is 1.
    """
    settings = {"runtime": artifact.runtime, "batch": artifact.batch}
    if unrun := artifact.not_run_on(place := Place.read(target_path)):
        write_result(result_path, settings, unrun)
        return
    batches = [arrays for arrays, _ in Inputs.read(inputs_path).batches(artifact.batch)]
    model = onnx.load(source_path)
    description = read_description(artifact.path) if is_described(artifact.path) else {}
    decoder = decoder_of(artifact) if place.is_this_cpu else None

    def check(library: Runner) -> tuple[Batches, dict[str, Any]]:
        whole = WholeOutputs(model, batches, threads)
        if reason := _why_unwatched(description, place):
            got, result = _check_outputs(library, whole, model, batches, reason)
        else:
            got, result = _check_kernels(library, description, model, batches, threads)
        if decoder:
            generation = generation_of(library, decoder)
            rows = [last_logits(generation, each[0][0]) for each in batches]
            subject = "the logits of its prefill and decode, as one array,"
            whole.check(subject, rows, 0, lambda logits: logits[0, -len(rows[0]) :])
        return got, {**result, "error": max(result["error"], whole.error)}

    got, result = artifact.use(place, threads, check)
    if source_path != float_path:
        _require_finite(got, float_path, batches, threads)
    has_norms = any(node.op_type == "InstanceNormalization" for node in model.graph.node)
    log.info("checked by its %(method)s; used %(error).2g of the tolerance", result)
    write_result(
        result_path, settings, {"status": "ok", **result, "limit": 1.0, "float64_norms": has_norms}
    )


def _why_unwatched(description: dict[str, Any], place: Place) -> str | None:
    if place.rpc:
        return "RPC does not show its kernels"
    return None if "kernels" in description else "it does not describe its kernels"


def _check_kernels(
    library: Runner,
    description: dict[str, Any],
    model: onnx.ModelProto,
    batches: Batches,
    threads: int,
) -> tuple[Batches, dict[str, Any]]:
    stretches, watched, got = Stretches(model, threads), description["watched"], []
    for arrays in batches:
        with tempfile.TemporaryFile() as file:
            trace = Trace(description["kernels"], file)
            outputs = watch_kernels(library, watched, arrays, trace.add)
            got.append(outputs if watched == "main" else library.run(arrays))
            stretches.check(arrays, trace, got[-1])
    found = stretches.findings
    silent = [f"output {name!r}" for name in stretches.outputs if name not in found.heard]
    return got, {
        "method": "kernels",
        "error": found.error,
        "kernel_results": found.calls,
        "confirmed_results": found.confirmed,
        "notes": _silence_notes([*silent, *(f"tensor {name!r}" for name in found.silent_layers)]),
    }


def _check_outputs(
    library: Runner, whole: WholeOutputs, model: onnx.ModelProto, batches: Batches, reason: str
) -> tuple[Batches, dict[str, Any]]:
    whole.check_all(got := list(map(library.run, batches)))
    silent = [
        f"output {output.name!r}"
        for output, *arrays in zip(model.graph.output, *got, strict=True)
        if all(each.dtype.kind == "f" and is_silent(each) for each in arrays)
    ]
    notes = [f"Only the library's outputs were checked, as {reason}.", *_silence_notes(silent)]
    return got, {"method": "outputs", "error": 0.0, "notes": notes}


def _silence_notes(silent: list[str]) -> list[str]:
    if not silent:
        return []
    others = f" and {len(silent) - 1} more" if silent[1:] else ""
    return [
        f"The checked inputs leave {silent[0]}{others} silent, so a fault there could go unseen."
    ]


def _require_finite(got: Batches, float_path: Path, batches: Batches, threads: int) -> None:
    """The library is right about its file, but that file may be broken."""

    def count_not_finite(outputs: Batches) -> int:
        return sum(int(np.sum(~np.isfinite(array))) for each in outputs for array in each)

    if count := count_not_finite(got):
        runner = OnnxRuntime(float_path, threads, optimize=False)
        if count > count_not_finite(list(map(runner.run, batches))):
            raise BitsweepError(
                "The quantized file gives NaN or infinity where the float model does not. "
                "Try a wider precision."
            )
