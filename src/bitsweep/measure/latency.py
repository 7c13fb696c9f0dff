"""The latency step: time, memory and size. On this CPU it is paired with ONNX Runtime."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitsweep.datasets.inputs import Inputs
from bitsweep.files import write_result
from bitsweep.measure.language import decoder_of, tokens_per_second
from bitsweep.measure.timing import Timing, median_interval, time_in_turns, time_undisturbed
from bitsweep.runtimes.place import Place
from bitsweep.runtimes.runner import Artifact
from bitsweep.settings import Latency
from bitsweep.watchdog import time_limit

if TYPE_CHECKING:
    from bitsweep.runtimes.device import Device

_MEGABYTE = 1e6


def measure_latency(
    artifact: Artifact,
    float_path: Path,
    inputs_path: Path,
    target_path: Path,
    least: Latency,
    result_path: Path,
    notes: Sequence[str] = (),
) -> None:
    """`float_path` is the model as its user has it, and `notes` are kept with the times."""
    place, batch = Place.read(target_path), artifact.batch
    settings = {
        "runtime": artifact.runtime,
        "batch": batch,
        "threads": place.threads,
        **dict(least),
    }
    result: dict[str, Any] = {"size_mb": artifact.path.stat().st_size / _MEGABYTE}
    if untimed := artifact.not_run_on(place) or place.not_timed():
        write_result(result_path, settings, {**untimed, **result})
        return
    inputs, _ = next(Inputs.read(inputs_path).batches(batch))
    if place.is_this_cpu:
        artifacts = list(dict.fromkeys([artifact, Artifact("onnxruntime", float_path, batch)]))
        timings = time_in_turns(artifacts, inputs, place.threads, least)
        own = timings[0]
        result |= _against(own, timings[-1])
        if decoder := decoder_of(artifact):
            result |= tokens_per_second(artifact, decoder, inputs[0][0], place.threads, least)
    else:
        import bitsweep.runtimes.lean_tvm  # noqa: F401
        from bitsweep.runtimes.device import on_device

        own = on_device(place, partial(_time_there, artifact, inputs, least))
    statistics = own.statistics()
    result |= {
        "status": "ok",
        "notes": list(notes),
        **statistics,
        "throughput": 1000 * batch / statistics["median_ms"],
        "attempts": own.attempts,
        "disturbed": own.disturbed,
        "samples_ms": own.samples,
        "samples_per_round": [len(each) for each in own.rounds],
        "warm_up_ms": own.warm_up,
    }
    write_result(result_path, settings, result)


def _against(own: Timing, yardstick: Timing) -> dict[str, Any]:
    low, high = median_interval(own.ratios_over(yardstick))
    return {
        "speedup": own.speedup_over(yardstick),
        "speedup_low": low,
        "speedup_high": high,
        "peak_memory_mb": own.peak_memory_bytes / _MEGABYTE,
        "yardstick_rounds_ms": yardstick.rounds,
    }


def _time_there(
    artifact: Artifact, inputs: list[np.ndarray], least: Latency, device: Device
) -> Timing:
    """By the device's own clock, with the inputs already on it."""
    from bitsweep.runtimes.remote_cpu import require_probed_device
    from bitsweep.runtimes.tvm_library import TvmLibrary

    require_probed_device(device)
    library = TvmLibrary(artifact.path, device.place.threads, artifact.batch, device)
    library.run(inputs)
    call: Callable[..., float] = device.timer(library.machine.module, "invoke_stateful")

    def timer(seconds: float) -> list[float]:
        samples: list[float] = []
        deadline = time.monotonic() + seconds
        while not samples or time.monotonic() < deadline:
            with time_limit():
                samples.append(1000 * call("main"))
        return samples

    return time_undisturbed([timer], least)[0]
