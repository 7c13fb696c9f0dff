"""The profile step: each kernel's time, beside the least that this machine could need for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tvm.target import Target

from bitsweep.datasets.inputs import Inputs
from bitsweep.files import read_result, write_result
from bitsweep.measure.language import decoder_of, generation_of, last_logits
from bitsweep.measure.peaks import measure_arithmetic
from bitsweep.runtimes.device import Device, on_device
from bitsweep.runtimes.kernel_times import time_apart, time_calls
from bitsweep.runtimes.place import Place
from bitsweep.runtimes.runner import Artifact
from bitsweep.runtimes.tvm_library import TvmLibrary
from bitsweep.runtimes.workloads import Workloads, listen, write_workloads
from bitsweep.steplog import log

_SECONDS = 1.0
_DRIFT = 1.25
"""How far a clock's changing speed can carry a kernel past a measured peak."""
_WORKLOADS = "workloads.csv"
_Figures = Mapping[str, Any]


def profile_artifact(
    library_path: Path, compiled_path: Path, inputs_path: Path, target_path: Path, result_path: Path
) -> None:
    place, compiled = Place.read(target_path), read_result(compiled_path)
    settings = {"batch": compiled["settings"]["batch"], "threads": place.threads}
    result_path.with_name(_WORKLOADS).unlink(missing_ok=True)
    if untimed := place.not_timed():
        write_result(result_path, settings, untimed)
        return
    inputs, _ = next(Inputs.read(inputs_path).batches(settings["batch"]))
    artifact, peaks = (
        Artifact("tvm", library_path, settings["batch"]),
        read_result(target_path)["peaks"],
    )
    functions = compiled["functions"]

    def profile(device: Device) -> dict[str, list[float]]:
        library = TvmLibrary(library_path, place.threads, artifact.batch, device)
        if place.is_this_cpu and "record_workloads" in compiled["settings"]["passes"]:
            write_workloads(
                _workloads(artifact, library, inputs), result_path.with_name(_WORKLOADS)
            )
        # A compiled virtual machine calls its kernels directly, where no watcher sees them.
        if place.is_this_cpu and compiled["settings"].get("vm") != "compiled":
            times = time_calls(library.machine, lambda: library.run(inputs), _SECONDS)
        else:
            times = time_apart(library.module, functions, device)
        if peaks:
            # A shared machine may be faster now than when it was probed.
            kinds = {work["peak"] for work in functions.values()}
            rates = [
                peaks["operations_per_second"],
                measure_arithmetic(Target(place.llvm), place.threads, device, kinds),
            ]
            peaks["operations_per_second"] = {
                name: max(each.get(name, 0) for each in rates) for name in rates[0]
            }
        return times

    times = on_device(place, profile)
    result = roofline(times, functions, peaks)
    notes = _past_the_peaks(times, functions, peaks["operations_per_second"]) if peaks else []
    log.info("%s", "\n".join([as_table(result), *notes]))
    write_result(result_path, settings, {"status": "ok", "peaks": peaks, "notes": notes, **result})


def _workloads(artifact: Artifact, library: TvmLibrary, inputs: list[np.ndarray]) -> Workloads:
    seen = listen(library.machine)
    library.run(inputs)
    if decoder := decoder_of(artifact):
        last_logits(generation_of(library, decoder), inputs[0][0])
    return seen.copy()


def kernel_rates(
    times: Mapping[str, Sequence[float]], functions: Mapping[str, _Figures]
) -> list[dict[str, float]]:
    """Those that our kernels reached, by their own count of operations."""
    return [
        {work["peak"]: work["needed_operations"] / min(times[name])}
        for name, work in functions.items()
        if name in times and work["weight_bytes"]
    ]


def _past_the_peaks(
    times: Mapping[str, Sequence[float]],
    functions: Mapping[str, _Figures],
    peaks: Mapping[str, float],
) -> list[str]:
    excess = [
        (rate / peaks[kind], name, kind)
        for name, work in functions.items()
        for rates in kernel_rates(times, {name: work})
        for kind, rate in rates.items()
        if rate > _DRIFT * peaks[kind]
    ]
    return [
        f"its roofline share is in doubt: {name} ran at {ratio:.0%} of the {kind} peak, so its "
        "operations are overcounted or the peak was measured on a busy machine"
        for ratio, name, kind in sorted(excess)[-1:]
    ]


def roofline(
    times: Mapping[str, Sequence[float]], functions: Mapping[str, _Figures], peaks: _Figures | None
) -> dict[str, Any]:
    """A kernel's figures are sums over its calls. The costliest comes first."""
    weights = sum(
        work["weight_bytes"] * (len(times[name]) - work.get("repeats", 0))
        for name, work in functions.items()
        if name in times
    )
    kernels: list[dict[str, Any]] = []
    for name, seconds in times.items():
        kernel = {"name": name, "calls": len(seconds), "ms": 1000 * sum(seconds)}
        if name in functions:
            kernel["implementation"] = functions[name]["implementation"]
        if name in functions and peaks:
            kernel |= _against_peaks(functions[name], seconds, peaks, weights)
        kernels.append(kernel)
    kernels.sort(key=lambda kernel: -kernel["ms"])
    total, least = (sum(kernel.get(key, 0) for kernel in kernels) for key in ("ms", "least_ms"))
    share = 100 * least / total if total and peaks else None
    return {"kernel_ms": total, "roofline_share": share, "kernels": kernels}


def _against_peaks(
    work: _Figures, seconds: Sequence[float], peaks: _Figures, model_weight_bytes: int
) -> dict[str, Any]:
    calls, moved = len(seconds), work["activation_bytes"] + work["weight_bytes"]
    compute = work["needed_operations"] / peaks["operations_per_second"][work["peak"]]
    warm, repeats = moved / _bandwidth(peaks, moved), work.get("repeats", 0)
    # All the other weights pass through the caches between one run and the next.
    cold = max(warm, work["weight_bytes"] / _bandwidth(peaks, model_weight_bytes))
    least = (calls - repeats) * max(compute, cold) + repeats * max(compute, warm)
    memory = warm if 2 * repeats > calls else cold
    return {
        "operations": calls * work["operations"],
        "needed_operations": calls * work["needed_operations"],
        "bytes": calls * moved,
        "bound": work["peak"] if compute >= memory else "memory",
        "least_ms": 1000 * least,
        "roofline_share": 100 * least / sum(seconds),
    }


def _bandwidth(peaks: _Figures, footprint: int) -> float:
    """Between two measured sizes the smaller one counts, so that the bound stays a bound."""
    levels = peaks["bandwidth"]
    reached = [level for level in levels if level["bytes"] <= footprint] or levels[:1]
    return float(reached[-1]["bytes_per_second"])


def as_table(profile: _Figures) -> str:
    lines = [f"{'ms':>8} {'calls':>5} {'Mop':>9} {'MB':>7} {'roof':>5} {'bound':6} kernel"]
    for kernel in profile["kernels"]:
        figures = " " * 30
        if "bound" in kernel:
            figures = (
                f"{kernel['operations'] / 1e6:9.1f} {kernel['bytes'] / 1e6:7.2f} "
                f"{kernel['roofline_share']:4.0f}% {kernel['bound']:6}"
            )
        name = f"{kernel['name']}: {kernel.get('implementation', 'a library call')}"
        lines.append(f"{kernel['ms']:8.3f} {kernel['calls']:5} {figures} {name}")
    share = profile["roofline_share"] or 0
    return "\n".join([*lines, f"{profile['kernel_ms']:8.3f} in all, {share:.0f}% of the roofline"])
