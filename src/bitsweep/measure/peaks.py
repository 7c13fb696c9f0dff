"""The fastest that this CPU multiplies and reads, which no kernel can beat."""

import time
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
from tvm import tirx
from tvm.target import Target

from bitsweep.compiler.backends.interface import PeakTrial
from bitsweep.compiler.backends.table import backend_for
from bitsweep.measure.load import ForeignLoad
from bitsweep.results.target import Bandwidth, Peaks
from bitsweep.runtimes.device import Device
from bitsweep.support.watchdog import time_limit

_FOOTPRINTS = [2**power for power in range(16, 30, 2)]
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 12
_ROUND_SECONDS = 0.008
_FEWEST_CALLS = 3
"""Of a round. The first ones fill the caches."""
_CLOSE = 1.03
_LARGEST_UPLOAD = 2**26


def measure_peaks(target: Target, threads: int, device: Device) -> Peaks:
    """A multiply-add is two operations."""
    load = ForeignLoad(threads if device.is_this_cpu else 0)
    rates, backend = measure_arithmetic(target, threads, device), backend_for(target, threads)
    sizes = [size for size in _FOOTPRINTS if device.is_this_cpu or size <= _LARGEST_UPLOAD]
    memory = device.tensor(np.zeros(sizes[-1] // 4, np.float32))
    reads = _best_rates([backend.reading_trial(memory, size) for size in sizes], target, device)
    levels = [
        Bandwidth(bytes=n, bytes_per_second=rate) for n, rate in zip(sizes, reads, strict=True)
    ]
    return Peaks(operations_per_second=rates, bandwidth=levels, disturbed=load.disturbance())


def higher_peaks(first: Peaks, second: Peaks) -> Peaks:
    """Noise only ever lowers a peak, so one undisturbed measurement is enough."""
    rates = dict(first.operations_per_second)
    for kind, rate in second.operations_per_second.items():
        rates[kind] = max(rate, rates.get(kind, 0))
    levels = sorted(
        [*first.bandwidth, *second.bandwidth], key=lambda x: (x.bytes, x.bytes_per_second)
    )
    return Peaks(
        operations_per_second=rates,
        bandwidth=list({level.bytes: level for level in levels}.values()),
        disturbed=first.disturbed and second.disturbed,
    )


def measure_arithmetic(
    target: Target, threads: int, device: Device, kinds: Collection[str] | None = None
) -> dict[str, float]:
    device.use_threads(threads)
    trials = backend_for(target, threads).arithmetic_trials()
    wanted = [kind for kind in trials if kinds is None or kind in kinds]
    return dict(
        zip(wanted, _best_rates([trials[kind] for kind in wanted], target, device), strict=True)
    )


def _timer(trial: PeakTrial, target: Target, device: Device) -> Callable[[], float]:
    built = tirx.build(trial.function.with_attr("global_symbol", "trial"), target)
    arguments = (
        device.tensor(value) if isinstance(value, np.ndarray) else value
        for value in trial.arguments
    )
    return partial(device.timer(device.install(built), "trial"), *arguments)


def _best_rates(trials: list[PeakTrial], target: Target, device: Device) -> list[float]:
    """Noise only ever slows a trial, and taking turns spreads each one's chances over time."""
    timers = [_timer(trial, target, device) for trial in trials]
    rounds: list[list[float]] = [[] for _ in trials]
    for _ in range(_MOST_ROUNDS):
        for call, seconds in zip(timers, rounds, strict=True):
            if not _is_confirmed(seconds):
                seconds.append(_fastest(call))
    return [trial.amount / min(seconds) for trial, seconds in zip(trials, rounds, strict=True)]


def _fastest(call: Callable[[], float]) -> float:
    seconds: list[float] = []
    deadline = time.perf_counter() + _ROUND_SECONDS
    with time_limit():
        while len(seconds) < _FEWEST_CALLS or time.perf_counter() < deadline:
            seconds.append(call())
    return min(seconds)


def _is_confirmed(seconds: list[float]) -> bool:
    """Whether two more rounds came close to the fastest, which noise would hardly let them."""
    return len(seconds) >= _FEWEST_ROUNDS and sorted(seconds)[2] <= _CLOSE * min(seconds)
