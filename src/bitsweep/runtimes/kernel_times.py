"""The time of each kernel as it runs inside its model."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bitsweep.results.compilation import Work
from bitsweep.runtimes.device import Device
from bitsweep.support.watchdog import time_limit

_FEWEST_RUNS = 5
_PROCEED = 0


def time_calls(machine: Any, run: Callable[[], object], seconds: float) -> dict[str, list[float]]:
    """By function, in the order of their first calls: the median seconds of each of its calls."""
    runs: list[dict[str, list[float]]] = []
    started = 0.0

    def watch(_function: Any, name: str, is_before: bool, *_arguments: Any) -> int:
        nonlocal started
        now = time.perf_counter()
        if not is_before and not name.startswith("vm.builtin."):
            runs[-1][name].append(now - started)
        started = time.perf_counter()
        return _PROCEED

    with time_limit():
        run()
    machine.set_instrument(watch)
    deadline = time.monotonic() + seconds
    while len(runs) < _FEWEST_RUNS or time.monotonic() < deadline:
        runs.append(defaultdict(list))
        with time_limit():
            run()
    return {name: np.median([each[name] for each in runs], axis=0).tolist() for name in runs[0]}


def time_apart(
    library: Any, functions: Mapping[str, Work], device: Device
) -> dict[str, list[float]]:
    """Where the virtual machine cannot be watched, each kernel is called alone, on zeros."""
    times, kernels = {}, device.kernels_of(library)
    for name, work in functions.items() if kernels is not None else ():
        if work.calls and work.arguments:
            tensors = [device.tensor(np.zeros(shape, dtype)) for shape, dtype in work.arguments]
            call = device.timer(kernels, name)
            with time_limit():
                seconds = np.median([call(*tensors) for _ in range(_FEWEST_RUNS)])
            times[name] = [float(seconds)] * work.calls
    return times
