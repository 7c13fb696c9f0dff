"""The profile step: each kernel's time, beside the least that this machine could need for it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tvm.target import Target

from bitsweep.data.inputs import Inputs
from bitsweep.measure.generation import decoder_of, generation_of, last_logits
from bitsweep.measure.peaks import measure_arithmetic
from bitsweep.results.compilation import Compilation, Work
from bitsweep.results.library import read_info
from bitsweep.results.measurements import KernelTime, Profile
from bitsweep.results.target import Peaks, ProbedTarget
from bitsweep.runtimes.device import Device, on_device
from bitsweep.runtimes.instrument import (
    Workloads,
    listen,
    time_apart,
    time_calls,
    time_native_calls,
    write_workloads,
)
from bitsweep.runtimes.runner import Artifact
from bitsweep.runtimes.tvm_library import TvmLibrary
from bitsweep.support.steplog import log
from bitsweep.support.tables import format_table

_SECONDS = 1.0
_DRIFT = 1.25
"""How far a clock's changing speed can carry a kernel past a measured peak."""
_WORKLOADS = "workloads.csv"
_Times = Mapping[str, Sequence[float]]


def profile_artifact(
    library_path: Path, compiled_path: Path, inputs_path: Path, target_path: Path, result_path: Path
) -> None:
    probed, compiled = ProbedTarget.read(target_path), Compilation.read(compiled_path)
    settings = {"batch": (batch := compiled.settings["batch"]), "threads": probed.threads}
    result_path.with_name(_WORKLOADS).unlink(missing_ok=True)
    if untimed := probed.not_timed():
        return Profile(settings=settings, **untimed).write(result_path)
    inputs, _ = next(Inputs.read(inputs_path).at_usual_sizes().batches(batch))
    artifact = Artifact("tvm", library_path, batch)
    peaks = probed.peaks
    functions = compiled.functions

    def profile(device: Device) -> dict[str, list[float]]:
        library = TvmLibrary(library_path, probed.threads, batch, device)
        if probed.is_this_cpu and "record_workloads" in compiled.settings["passes"]:
            write_workloads(
                _workloads(artifact, library, inputs), result_path.with_name(_WORKLOADS)
            )
        if library.cuda:
            return library.cuda.time_calls(inputs)
        if names := read_info(library_path).calls:
            times = time_native_calls(library, names, inputs, _SECONDS)
        # A compiled virtual machine calls its kernels directly, where no watcher sees them.
        elif probed.is_this_cpu and compiled.settings.get("vm") != "compiled":
            times = time_calls(library.machine, lambda: library.run(inputs), _SECONDS)
        else:
            times = time_apart(library.module, functions, device)
        if peaks:
            # A shared machine may be faster now than when it was probed.
            kinds, rates = {work.peak for work in functions.values()}, peaks.operations_per_second
            now = measure_arithmetic(Target(probed.llvm), probed.threads, device, kinds)
            rates |= {kind: max(rate, now.get(kind, 0)) for kind, rate in rates.items()}
        return times

    result = roofline(on_device(probed, profile), functions, peaks)
    result.settings = settings
    log.info("%s", "\n".join([as_table(result), *result.notes]))
    result.write(result_path)


def _workloads(artifact: Artifact, library: TvmLibrary, inputs: list[np.ndarray]) -> Workloads:
    seen = listen(library.machine)
    library.run(inputs)
    if decoder := decoder_of(artifact):
        last_logits(generation_of(library, decoder), inputs[0][0])
    return seen.copy()


def _past_the_peaks(times: _Times, functions: Mapping[str, Work], peaks: Peaks) -> list[str]:
    """By our kernels' own count of their operations."""
    shares = [
        (work.needed_operations / min(times[name]) / peaks.operations_per_second[work.peak], name)
        for name, work in functions.items()
        if name in times and work.weight_bytes
    ]
    return [
        f"its roofline share is in doubt: {name} ran at {share:.0%} of the {functions[name].peak} "
        "peak, so its operations are overcounted or the peak was measured on a busy machine"
        for share, name in sorted(shares)[-1:]
        if share > _DRIFT
    ]


def roofline(times: _Times, functions: Mapping[str, Work], peaks: Peaks | None) -> Profile:
    known = {name: functions[name] for name in times if name in functions}
    weights = sum(
        work.weight_bytes * (len(times[name]) - work.repeats) for name, work in known.items()
    )
    kernels = [
        KernelTime(name=name, calls=len(each), ms=1000 * sum(each)) for name, each in times.items()
    ]
    for kernel in kernels:
        if work := known.get(kernel.name):
            kernel.implementation = work.implementation
        if work and peaks:
            _set_against_peaks(kernel, work, peaks, weights)
    total, least = sum(each.ms for each in kernels), sum(each.least_ms for each in kernels)
    return Profile(
        settings={},
        peaks=peaks,
        notes=_past_the_peaks(times, functions, peaks) if peaks else [],
        kernel_ms=total,
        roofline_share=100 * least / total if total and peaks else None,
        kernels=sorted(kernels, key=lambda kernel: -kernel.ms),
    )


def _set_against_peaks(
    kernel: KernelTime, work: Work, peaks: Peaks, model_weight_bytes: int
) -> None:
    calls, moved = kernel.calls, work.activation_bytes + work.weight_bytes
    compute = work.needed_operations / peaks.operations_per_second[work.peak]
    warm, repeats = moved / _bandwidth(peaks, moved), work.repeats
    # All the other weights pass through the caches between one run and the next.
    cold = max(warm, work.weight_bytes / _bandwidth(peaks, model_weight_bytes))
    kernel.operations = calls * work.operations
    kernel.needed_operations = calls * work.needed_operations
    kernel.bytes = calls * moved
    kernel.bound = work.peak if compute >= (warm if 2 * repeats > calls else cold) else "memory"
    kernel.least_ms = 1000 * ((calls - repeats) * max(compute, cold) + repeats * max(compute, warm))
    kernel.roofline_share = 100 * kernel.least_ms / kernel.ms


def _bandwidth(peaks: Peaks, footprint: int) -> float:
    """Between two measured sizes the smaller one counts, so that the bound stays a bound."""
    reached = [level for level in peaks.bandwidth if level.bytes <= footprint]
    return (reached or peaks.bandwidth[:1])[-1].bytes_per_second


def as_table(profile: Profile) -> str:
    def row(kernel: KernelTime) -> list[object]:
        work = f"{kernel.operations / 1e6:.1f}", f"{kernel.bytes / 1e6:.2f}"
        figures = (*work, f"{kernel.roofline_share:.0f}%") if kernel.bound else [""] * 3
        name = f"{kernel.name}: {kernel.implementation or 'a library call'}"
        return [f"{kernel.ms:.3f}", kernel.calls, *figures, kernel.bound, name]

    figures = "ms", "calls", "Mop", "MB", "roof"
    table = format_table((*figures, "bound", "kernel"), map(row, profile.kernels), figures=figures)
    share = profile.roofline_share or 0
    return f"{table}\n{profile.kernel_ms:.3f} in all, {share:.0f}% of the roofline"
