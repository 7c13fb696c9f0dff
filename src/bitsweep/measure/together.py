"""Times several artifacts on this CPU in the same rounds, each loaded once."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil

from bitsweep.measure.artifact import Artifact
from bitsweep.measure.settings import Latency
from bitsweep.measure.streams import Batches
from bitsweep.measure.timing import Timing, time_undisturbed
from bitsweep.measure.worker import Worker, WorkerError
from bitsweep.support.files import write_text
from bitsweep.support.settings import Settings
from bitsweep.support.steplog import log

_MOST_ROWS = 12
"""With more, a row's round would lie too far from the reference's to cancel a drift."""
_MEMORY_FOR_EACH_BYTE = 8
"""Of a file. A runtime may hold it, its weights widened, and those packed, while it loads."""
_PROCESS_BYTES = 2**29
_ACTIVATIONS_FOR_EACH_BYTE = 100
"""Of a batch of inputs."""


class WaitingRow(Settings):
    """If another row's job times it, its rounds are left in the file `handover`."""

    artifact: Artifact
    handover: Path


class OtherRows(Settings):
    """The rows that wait to be timed on the same inputs, and this row's `handover`."""

    handover: Path | None = None
    waiting: tuple[WaitingRow, ...] = ()


NO_OTHER_ROWS = OtherRows()


def time_in_turns(
    artifacts: Sequence[Artifact],
    inputs: list[np.ndarray],
    threads: int,
    latency: Latency,
    streams: int = 1,
) -> list[Timing]:
    """All get the same rounds, so any two can be compared."""
    with _loaded(artifacts, [inputs], threads, streams) as workers:
        return _time([workers], latency, threads, streams)[0]


def time_against(
    reference: Artifact,
    artifact: Artifact,
    batches: Batches,
    threads: int,
    latency: Latency,
    other_rows: OtherRows = NO_OTHER_ROWS,
    streams: int = 1,
) -> tuple[Timing, Timing]:
    """The artifact's timing, and the reference's in the same rounds.

    A waiting row that fails is left to its own job, which will say why.
    """
    if other_rows.handover and other_rows.handover.exists():
        log.info("it was timed together with another row")
        timings = [Timing(**fields) for fields in json.loads(other_rows.handover.read_bytes())]
        other_rows.handover.unlink()
        return timings[0], timings[-1]
    waiting = [row for row in other_rows.waiting if not row.handover.exists()]
    waiting = _fitting(waiting, [reference, artifact], batches, streams)
    while True:
        artifacts = [artifact, *(row.artifact for row in waiting)]
        try:
            timings, *further = _time_pairs(
                reference, artifacts, batches, threads, latency, streams
            )
            break
        except WorkerError as error:
            if error.artifact in (artifact, reference):
                raise
            log.info("%s is left out: %s", error.artifact.path, error)
            waiting = [row for row in waiting if row.artifact != error.artifact]
    for row, pair in zip(waiting, further, strict=True):
        write_text(row.handover, json.dumps(list(map(asdict, pair))))
    return timings[0], timings[-1]


def _fitting(
    waiting: Sequence[WaitingRow], needed: Sequence[Artifact], batches: Batches, streams: int = 1
) -> list[WaitingRow]:
    """Those that the memory has room for, beside the `needed` artifacts."""
    activations = _ACTIVATIONS_FOR_EACH_BYTE * sum(array.nbytes for array in batches[0])

    def memory(artifact: Artifact) -> int:
        files = filter(Path.exists, (artifact.path, Path(f"{artifact.path}.data")))
        weights = _MEMORY_FOR_EACH_BYTE * sum(file.stat().st_size for file in files)
        return _PROCESS_BYTES + streams * (weights + activations)

    room = psutil.virtual_memory().available - sum(map(memory, set(needed)))
    fitting = []
    for row in waiting[: _MOST_ROWS - 1]:
        if row.artifact not in needed:
            room -= memory(row.artifact)
        if room > 0 or row.artifact in needed:
            fitting.append(row)
    return fitting


def _time_pairs(
    reference: Artifact,
    artifacts: Sequence[Artifact],
    batches: Batches,
    threads: int,
    latency: Latency,
    streams: int,
) -> list[list[Timing]]:
    """An artifact that is the reference itself gets a single timing."""
    distinct = list(dict.fromkeys([*artifacts, reference]))
    with _loaded(distinct, batches, threads, streams) as loaded:
        workers = dict(zip(distinct, loaded, strict=True))
        pairs = [dict.fromkeys([workers[artifact], workers[reference]]) for artifact in artifacts]
        return _time(list(map(list, pairs)), latency, threads, streams)


@contextmanager
def _loaded(
    artifacts: Sequence[Artifact], batches: Batches, threads: int, streams: int
) -> Iterator[list[Worker]]:
    with ThreadPoolExecutor(threads * streams) as pool, ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(artifact))) for artifact in artifacts]
        list(pool.map(lambda worker: worker.load(threads, batches, streams), workers))
        yield workers


def _time(
    comparisons: Sequence[Sequence[Worker]], latency: Latency, threads: int, streams: int
) -> list[list[Timing]]:
    timers = [[worker.time for worker in workers] for workers in comparisons]
    results = time_undisturbed(timers, latency, threads * streams)
    for workers, timings in zip(comparisons, results, strict=True):
        for worker, timing in zip(workers, timings, strict=True):
            timing.streams, timing.peak_memory_bytes = streams, worker.peak_memory_bytes()
    return results
