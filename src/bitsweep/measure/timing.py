"""Times several artifacts in alternating rounds, so that a noisy machine slows all alike."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bitsweep.measure.artifact import Artifact
from bitsweep.measure.load import ForeignLoad
from bitsweep.measure.settings import FEWEST_TELLING_ROUNDS, Latency
from bitsweep.measure.worker import Worker
from bitsweep.support.steplog import Progress, terminal

_WARM_UP_SECONDS = 0.3
_REWARM_SECONDS = 0.02
_ATTEMPTS = 3
_WIDEST_SPREAD = 0.2
"""Between the quartiles of the rounds' medians, as a share of their median."""

Timer = Callable[[float], list[float]]
"""Calls something for at least so many seconds, and gives each call's milliseconds."""


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The order statistics that hold the true median with about 95% confidence."""
    ordered = sorted(values)
    outside = max(math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))), 0)
    return float(ordered[outside]), float(ordered[-1 - outside])


@dataclass
class Timing:
    """Milliseconds. `warm_up` holds the calls that are not counted.

    `disturbed` says what was wrong with the last of its `attempts`.
    """

    warm_up: list[float]
    rounds: list[list[float]] = field(default_factory=list)
    peak_memory_bytes: int = 0
    attempts: int = 1
    disturbed: str | None = None

    @property
    def samples(self) -> list[float]:
        return [sample for each in self.rounds for sample in each]

    @property
    def medians(self) -> list[float]:
        return [float(np.median(each)) for each in self.rounds]

    def statistics(self) -> dict[str, float]:
        samples, (low, high) = np.array(self.samples), median_interval(self.medians)
        return {
            "median_ms": float(np.median(samples)),
            "p90_ms": float(np.percentile(samples, 90)),
            "mean_ms": float(samples.mean()),
            "std_ms": float(samples.std()),
            "min_ms": float(samples.min()),
            "max_ms": float(samples.max()),
            "low_ms": low,
            "high_ms": high,
        }

    def ratios_over(self, other: Self) -> list[float]:
        return [theirs / ours for theirs, ours in zip(other.medians, self.medians, strict=True)]

    def speedup_over(self, other: Self) -> float:
        """The median, over the rounds, of the ratio of the two medians."""
        return float(np.median(self.ratios_over(other)))


def time_in_turns(
    artifacts: Sequence[Artifact],
    inputs: list[np.ndarray],
    threads: int,
    least: Latency,
    others: Sequence[list[np.ndarray]] = (),
) -> list[Timing]:
    with ExitStack() as stack:
        workers = [
            stack.enter_context(closing(Worker(a, threads, inputs, *others))) for a in artifacts
        ]
        timings = time_undisturbed([worker.time for worker in workers], least, threads)
        for worker, timing in zip(workers, timings, strict=True):
            timing.peak_memory_bytes = worker.peak_memory_bytes()
    return timings


def time_undisturbed(
    timers: Sequence[Timer], least: Latency, local_threads: int = 0
) -> list[Timing]:
    """This machine's load counts only if the timed code runs here, on `local_threads`."""
    warm_ups = [timer(_WARM_UP_SECONDS) for timer in timers]
    for attempt in range(1, _ATTEMPTS + 1):
        timings = [Timing(list(each), attempts=attempt) for each in warm_ups]
        load = ForeignLoad(local_threads)
        _take_turns(timers, timings, least)
        if not (problem := load.disturbance() or _spread(timings)):
            break
        terminal.info("the timing was disturbed: %s", problem)
        for timing in timings:
            timing.disturbed = problem
    return timings


def _take_turns(timers: Sequence[Timer], timings: Sequence[Timing], least: Latency) -> None:
    progress = Progress(least.rounds, "rounds timed")
    for index in range(least.rounds):
        for timer, timing in zip(timers, timings, strict=True):
            # The other runtime has just emptied the caches.
            timing.warm_up += timer(_REWARM_SECONDS)
            timing.rounds.append(timer(least.seconds / least.rounds))
        progress.update(index + 1, f"median {np.median(timings[0].samples):.3g} ms")


def _spread(timings: Sequence[Timing]) -> str | None:
    if len(timings[0].rounds) < FEWEST_TELLING_ROUNDS:
        return None
    low, middle, high = np.transpose(
        [np.percentile(each.medians, [25, 50, 75]) for each in timings]
    )
    spread = max((high - low) / middle)
    return f"its rounds spread by {spread:.0%}" if spread > _WIDEST_SPREAD else None
