"""What surrounds every step when Snakemake runs it."""

import ctypes
import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from bitsweep.results.step_time import StepTime
from bitsweep.support.events import step_name
from bitsweep.support.files import write_text
from bitsweep.support.stamps import stamp
from bitsweep.support.steplog import logged
from bitsweep.support.user_files import used_files
from bitsweep.support.variables import SHARED_CORES_VARIABLE
from bitsweep.support.watchdog import end_with_the_sweep, set_time_limit
from bitsweep.targets.hardware import physical_cores

TIMED = "timed"
"""The resource that marks a rule which measures time."""
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def job(snakemake: Any) -> Iterator[tuple[SimpleNamespace, SimpleNamespace, Any]]:
    """Yield a job's named inputs and outputs as paths, None where absent, and its params."""

    def named(files: Any) -> SimpleNamespace:
        paths = {
            name: file[0] if isinstance(file, list) and file else file
            for name, file in files.items()
        }
        return SimpleNamespace(**{name: Path(p) if p else None for name, p in paths.items()})

    # What the imports made stays alive, so no collection need search it, not even the last.
    gc.freeze()
    set_time_limit(snakemake.config["timeout"])
    end_with_the_sweep()
    if snakemake.resources.get(TIMED) is None:
        # A spinning worker gives its turn away, so on busy cores every kernel waits for the next.
        os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        os.environ[SHARED_CORES_VARIABLE] = "1"
        _keep_freed_memory()
        collect_garbage_less_often()
    log = str(snakemake.log[0])
    with logged(Path(log)), _timed(snakemake.rule, log):
        yield named(snakemake.input), named(snakemake.output), snakemake.params
        stamp(log, used_files())


def collect_garbage_less_often() -> None:
    """A plan's objects, or a graph's, stay alive, so Python would search them again for nothing."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _keep_freed_memory() -> None:
    """glibc gives a large array's pages back when it is freed, and the next must fault them in.

    A timed step is left as it is, so that it measures what a user's own process would get.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


@contextmanager
def _timed(rule: str, log: str) -> Iterator[None]:
    started, cpu_started = time.perf_counter(), _cpu_seconds()
    yield
    record = StepTime(
        step=step_name(log),
        rule=rule,
        seconds=time.perf_counter() - started,
        cpu_seconds=_cpu_seconds() - cpu_started,
    )
    write_text(StepTime.path(log), record.as_json())


def _cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def runtime_threads(snakemake: Any) -> int:
    return min(int(snakemake.resources.runtime_threads), physical_cores())
