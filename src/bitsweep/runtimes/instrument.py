"""What the virtual machine's instrument shows of each kernel: its result, sizes and time."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitsweep.compiler.ir.markers import MARKER, MARKER_FUNCTION, TIMED, WEIGHT_FUNCTION
from bitsweep.results.compilation import Work
from bitsweep.runtimes.remote.qemu import Emulated
from bitsweep.support.tables import write_table
from bitsweep.support.watchdog import time_limit

if TYPE_CHECKING:
    from bitsweep.runtimes.device import Device

Workloads = Counter[tuple[str, int, int, int, int]]
"""Calls, by kernel, batch, M, N and K."""
_PROCEED, _BUILTIN = 0, ("vm.builtin.", WEIGHT_FUNCTION)
_FEWEST_RUNS = 5


def watch_kernels(
    library: Any, function: str, inputs: list[np.ndarray], see: Callable[[str, np.ndarray], None]
) -> list[np.ndarray]:
    """Runs a function of an open library, and gives `see` each kernel's name with each result."""
    if isinstance(library, Emulated):
        return library.watch(function, inputs, see)
    if library.cuda:
        return library.cuda.watch(inputs, see)
    import tvm

    unwritten: set[int] = set()

    def watch(_function: Any, name: str, is_before: bool, result: Any, *arguments: Any) -> int:
        if is_before:
            return _PROCEED
        if name == "vm.builtin.alloc_tensor":
            unwritten.add(result.data_ptr())
        elif not name.startswith(_BUILTIN):
            # A kernel's results are the arguments that were allocated for it.
            for argument in arguments:
                if isinstance(argument, tvm.runtime.Tensor) and argument.data_ptr() in unwritten:
                    unwritten.remove(argument.data_ptr())
                    see(name, argument.numpy())
        return _PROCEED

    library.machine.set_instrument(watch)
    with time_limit():
        result = library.machine[function](*map(library.device.tensor, inputs))
    library.machine.set_instrument(lambda *_: _PROCEED)
    return [output.numpy() for output in ([result] if hasattr(result, "numpy") else result)]


def listen(machine: Any) -> Workloads:
    """Fills as the virtual machine runs, from the markers of the pass record_workloads."""
    seen: Workloads = Counter()

    def watch(_function: Any, name: str, is_before: bool, _result: Any, *arguments: Any) -> int:
        if is_before and name == MARKER_FUNCTION and arguments and _is_marker(arguments[0]):
            batch, rows, columns, depth = map(int, arguments[2])
            seen[str(arguments[1]), batch, rows, columns, depth] += 1
        return _PROCEED

    machine.set_instrument(watch)
    return seen


def _is_marker(value: object) -> bool:
    return isinstance(value, str) and value == MARKER


def write_workloads(workloads: Workloads, path: Path) -> None:
    rows = ((*sizes, calls) for sizes, calls in workloads.items())
    write_table(path, ("kernel", "batch", "M", "N", "K", "calls"), rows)


def time_calls(machine: Any, run: Callable[[], object], seconds: float) -> dict[str, list[float]]:
    """By function, in the order of their first calls: the median seconds of each of its calls."""
    runs: list[dict[str, list[float]]] = []
    started = 0.0

    def watch(_function: Any, name: str, is_before: bool, *_arguments: Any) -> int:
        nonlocal started
        now = time.perf_counter()
        if not is_before and not name.startswith(_BUILTIN):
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
    return {name: np.median([times[name] for times in runs], axis=0).tolist() for name in runs[0]}


def time_native_calls(
    library: Any, names: Sequence[str], inputs: list[np.ndarray], seconds: float
) -> dict[str, list[float]]:
    """As `time_calls` gives them, by a native program's own clock."""
    tensors, runs = list(map(library.device.tensor, inputs)), list[np.ndarray]()
    deadline = time.monotonic() + seconds
    while len(runs) <= _FEWEST_RUNS or time.monotonic() < deadline:
        with time_limit():
            runs.append(library.machine[TIMED](*tensors).numpy())
    times = defaultdict(list)
    for name, median in zip(names, np.median(runs[1:], axis=0).tolist(), strict=True):
        times[name].append(median)
    return dict(times)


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
