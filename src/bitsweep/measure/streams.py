"""Times the sessions of one artifact that run at once, as a server's would."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from threading import Event

import numpy as np

from bitsweep.baselines.table import is_reentrant
from bitsweep.measure.artifact import Artifact
from bitsweep.runtimes.runner import Runner
from bitsweep.targets.hardware import core_groups

Batches = Sequence[list[np.ndarray]]


def time_runner(runner: Runner, batches: Batches, started: float, seconds: float) -> list[float]:
    """Milliseconds of each pass over the batches, for each batch. They add up to all the time."""
    ends = [started]
    while len(ends) == 1 or ends[-1] < started + seconds:
        for inputs in batches:
            runner.run(inputs)
        ends.append(time.perf_counter())
    return list(map(float, 1000 * np.diff(ends) / len(batches)))


class Streams:
    """Each has a calling thread, and cores that no other has if there are enough."""

    def __init__(self, artifact: Artifact, threads: int, count: int, batches: Batches) -> None:
        self._batches = batches
        open_runner = _opener(artifact, threads, count)

        def start(cpus: set[int]) -> Runner:
            # Only this thread is confined, and the threads that it starts.
            os.sched_setaffinity(0, cpus)
            runner = open_runner()
            runner.run(batches[0])
            return runner

        self._callers = [ThreadPoolExecutor(1) for _ in range(count)]
        groups = zip(self._callers, core_groups(count, threads), strict=True)
        self._runners = [caller.submit(start, cpus).result() for caller, cpus in groups]

    def time(self, seconds: float) -> list[float]:
        """The calls of all streams."""
        started, ended = time.perf_counter(), [Event() for _ in self._callers]

        def serve(runner: Runner, has_ended: Event) -> list[float]:
            try:
                samples = time_runner(runner, self._batches, started, seconds)
            finally:
                has_ended.set()
            # The others' last calls must not have the machine to themselves.
            while not all(event.is_set() for event in ended):
                runner.run(self._batches[0])
            return samples

        streams = zip(self._callers, self._runners, ended, strict=True)
        futures = [caller.submit(serve, runner, event) for caller, runner, event in streams]
        return [sample for future in futures for sample in future.result()]


def _opener(artifact: Artifact, threads: int, count: int) -> Callable[[], Runner]:
    """A runtime that has a mode for throughput is used in it."""
    if for_streams := getattr(artifact.runner_class(), "for_streams", None):
        opener: Callable[[], Runner] = for_streams(artifact.path, threads, artifact.batch, count)
        return opener
    opener = partial(artifact.open, threads)
    # With no pool of threads to contend for, streams gain from one copy of the weights.
    return cache(opener) if threads == 1 and is_reentrant(artifact.runtime) else opener
