"""The verify step: no artifact is timed or scored before it has given the right answers."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import is_large_in_floats, load_model
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.measure.checking.outputs import Batches, WholeOutputs, WrongLibraryError
from bitsweep.measure.checking.stretches import Stretches
from bitsweep.measure.checking.trace import Trace
from bitsweep.measure.generation import generation_of, last_logits
from bitsweep.results.library import LibraryInfo, has_info, read_info
from bitsweep.results.measurements import Verification
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.instrument import watch_kernels
from bitsweep.runtimes.runner import Artifact, Runner
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import file_digest
from bitsweep.support.numerics import is_silent
from bitsweep.support.steplog import log

_LENGTHS = 4


def verify(
    artifact: Artifact,
    float_path: Path,
    source_path: Path,
    inputs_path: Path,
    target_path: Path,
    threads: int,
    result_path: Path,
) -> None:
    """Compares a library with `source_path`, the ONNX file that it was compiled from."""
    settings = {"runtime": artifact.runtime, "batch": artifact.batch}
    digests = {
        "library_digest": file_digest(artifact.path),
        "source_digest": file_digest(source_path),
    }
    if unrun := artifact.not_run_on(probed := ProbedTarget.read(target_path)):
        return Verification(settings=settings, **digests, **unrun).write(result_path)
    batches = _to_check(Inputs.read(inputs_path), artifact.batch)
    if is_large_in_floats(model := load_model(source_path)):
        # Each input takes a minute or more.
        batches = batches[-1:]
    info = read_info(artifact.path) if has_info(artifact.path) else None
    has_norms = any(node.op_type == "InstanceNormalization" for node in model.graph.node)
    result = Verification(settings=settings, float64_norms=has_norms, **digests)

    def check(library: Runner) -> Batches:
        whole = WholeOutputs(model, batches, threads)
        if probed.rpc or not info or info.kernels is None:
            reason = "RPC does not show" if probed.rpc else "it does not describe"
            got = _check_outputs(library, whole, model, batches, f"{reason} its kernels", result)
        else:
            got = _check_kernels(library, info, Stretches(model, threads), batches, result)
        if info and info.cuda and result.method == "kernels" and not probed.emulates_gpu:
            _require_same_as_graph(library, batches, got)
        if info and info.decoder:
            generation = generation_of(library, info.decoder)
            rows = [last_logits(generation, each[0][0]) for each in batches]
            subject = "the logits of its prefill and decode, as one array,"
            whole.check(subject, rows, 0, lambda logits: logits[0, -len(rows[0]) :])
        result.error = max(result.error or 0, whole.error)
        return got

    got = artifact.use(probed, threads, check)
    if source_path != float_path:
        _require_finite(got, float_path, batches, threads)
    log.info("checked by its %s; used %.2g of the tolerance", result.method, result.error)
    result.write(result_path)


def _to_check(inputs: Inputs, batch: int) -> Batches:
    """Of texts at their own lengths, a few from the shortest to the longest."""
    batches = [arrays for arrays, _ in inputs.batches(batch)]
    if not inputs.has_own_lengths:
        return batches
    batches.sort(key=lambda arrays: arrays[0].size)
    return [batches[i] for i in np.unique(np.linspace(0, len(batches) - 1, _LENGTHS).astype(int))]


def _check_kernels(
    library: Runner, info: LibraryInfo, stretches: Stretches, batches: Batches, result: Verification
) -> Batches:
    got = []
    for arrays in batches:
        with tempfile.TemporaryFile() as file:
            trace = Trace(info.kernels or {}, file)
            outputs = watch_kernels(library, info.watched, arrays, trace.add)
            got.append(outputs if info.watched == "main" else library.run(arrays))
            stretches.check(arrays, trace, got[-1])
    found = stretches.findings
    silent = [f"output {name!r}" for name in stretches.outputs if name not in found.heard]
    result.method, result.error = "kernels", found.error
    result.kernel_results, result.confirmed_results = found.calls, found.confirmed
    result.notes = _silence_notes([*silent, *(f"tensor {name!r}" for name in found.silent_layers)])
    return got


def _require_same_as_graph(library: Runner, batches: Batches, watched: Batches) -> None:
    """As one graph, its kernels overlap, which they did not while they were watched."""
    for arrays, expected in zip(batches, watched, strict=True):
        for ours, theirs in zip(library.run(arrays), expected, strict=True):
            if ours.tobytes() != theirs.tobytes():
                raise WrongLibraryError.because("it gives other results as one CUDA graph.")


def _check_outputs(
    library: Runner,
    whole: WholeOutputs,
    model: onnx.ModelProto,
    batches: Batches,
    reason: str,
    result: Verification,
) -> Batches:
    whole.check_all(got := list(map(library.run, batches)))
    silent = [
        f"output {output.name!r}"
        for output, *arrays in zip(model.graph.output, *got, strict=True)
        if all(each.dtype.kind == "f" and is_silent(each) for each in arrays)
    ]
    result.method = "outputs"
    only_outputs = f"Only the library's outputs were checked, as {reason}."
    result.notes = [only_outputs, *_silence_notes(silent)]
    return got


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
