"""Opens a library on this machine, outside a sweep."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from bitsweep.results.library import LibraryInfo
from bitsweep.results.target import ProbedTarget
from bitsweep.support.errors import BitsweepError
from bitsweep.targets.hardware import physical_cores

if TYPE_CHECKING:
    from bitsweep.runtimes.tvm_library import TvmLibrary

_SPINS = "1000"


def library_in(path: Path) -> Path:
    """A run's folder stands for its library."""
    return path / "model.so" if (path / "model.so").is_file() else path


def require_runnable(path: Path, info: LibraryInfo) -> None:
    if reason := ProbedTarget(**dict(info.target)).why_not_native():
        raise BitsweepError(f"{path} cannot run here: {reason}. Compile it for the target `host`.")


def open_here(path: Path, info: LibraryInfo, threads: int | None = None) -> TvmLibrary:
    # On busy cores, TVM's default spin would hold the process for minutes after its answer.
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", _SPINS)
    import bitsweep.runtimes.lean_tvm  # noqa: F401
    from bitsweep.runtimes.device import Device
    from bitsweep.runtimes.tvm_library import TvmLibrary

    device = Device(probed := ProbedTarget(**dict(info.target)))
    if probed.cuda and not device.gpu():
        raise BitsweepError(f"{path} needs a CUDA GPU, and none is attached.")
    return TvmLibrary(path, threads or min(probed.threads, physical_cores()), info.batch, device)
