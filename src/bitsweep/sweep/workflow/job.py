"""What surrounds every step when Snakemake runs it."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from bitsweep.support.stamps import stamp
from bitsweep.support.steplog import logged
from bitsweep.support.user_files import used_files
from bitsweep.support.watchdog import end_with_the_sweep, set_time_limit
from bitsweep.targets.hardware import physical_cores

TIMED = "timed"
"""The resource that marks a rule which measures time."""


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
    with logged(Path(snakemake.log[0])):
        yield named(snakemake.input), named(snakemake.output), snakemake.params
        stamp(str(snakemake.log[0]), used_files())


def runtime_threads(snakemake: Any) -> int:
    return min(int(snakemake.threads), int(snakemake.resources.runtime_threads), physical_cores())
