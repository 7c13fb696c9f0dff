"""A step's log file, its progress in the terminal, and the cause of its failure."""

from __future__ import annotations

import faulthandler
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from bitsweep.errors import DISK_FULL, BitsweepError, is_disk_full
from bitsweep.hardware import physical_cores
from bitsweep.stamps import stamp
from bitsweep.user_files import used_files
from bitsweep.watchdog import TIMEOUT_MARK, end_with_the_sweep, exit_at_once, set_time_limit

log = logging.getLogger("bitsweep")
"""Goes to the step's log file."""
terminal = logging.getLogger("bitsweep.terminal")
"""Goes to the terminal too."""

TIMED = "timed"
"""The resource that marks a rule which measures time."""

_ERROR = "bitsweep error: "
_TVM_FOOTER = "\n# Metadata omitted. Use show_meta=True in script() method to show it."
_PROGRESS_SECONDS = 5.0


@contextmanager
def job(snakemake: Any) -> Iterator[tuple[SimpleNamespace, SimpleNamespace, Any]]:
    """Yield a job's named inputs and outputs as paths, None where absent, and its params."""

    def named(files: Any) -> SimpleNamespace:
        paths = {
            name: file[0] if isinstance(file, list) and file else file
            for name, file in files.items()
        }
        return SimpleNamespace(**{name: Path(p) if p else None for name, p in paths.items()})

    set_time_limit(snakemake.config["timeout"])
    end_with_the_sweep()
    if snakemake.resources.get(TIMED) is None:
        # A spinning worker gives its turn away, so on busy cores every kernel waits for the next.
        os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
    with _logged(Path(snakemake.log[0])):
        yield named(snakemake.input), named(snakemake.output), snakemake.params
        stamp(str(snakemake.log[0]), used_files())


def runtime_threads(snakemake: Any) -> int:
    return min(int(snakemake.threads), int(snakemake.resources.runtime_threads), physical_cores())


@contextmanager
def _logged(path: Path) -> Iterator[None]:
    """Send all of the process's output, native libraries' included, to its log, and end it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    screen = logging.StreamHandler(os.fdopen(os.dup(2), "w"))
    name = str(path.with_suffix("")).removeprefix("results/")
    screen.setFormatter(logging.Formatter("%(step)s: %(message)s", defaults={"step": name}))
    with path.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    logging.raiseExceptions = False
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(logging.StreamHandler(sys.stderr))
    terminal.addHandler(screen)
    try:
        yield
    except Exception as error:  # noqa: BLE001 (every failure must reach the summary)
        cause = str(error)
        if is_disk_full(error):
            cause = DISK_FULL
        elif isinstance(error, MemoryError):
            traceback.print_exc()
            cause = f"It ran out of memory ({last_line(error)}). Use a smaller batch or input."
        elif not isinstance(error, BitsweepError):
            traceback.print_exc()
            cause = f"{type(error).__name__}: {last_line(error)}"
        with suppress(OSError):
            sys.stdout.flush()
        terminal.error("%s%s", _ERROR, " ".join(cause.split()))
        exit_at_once(1)
    exit_at_once(0)


def last_line(error: BaseException) -> str:
    """Libraries put the cause after their stack traces."""
    lines = str(error).replace(_TVM_FOOTER, "").strip().splitlines()
    return lines[-1].strip() if lines else type(error).__name__


def logged_cause(log_path: Path) -> str:
    for line in reversed(log_path.read_text(errors="replace").splitlines()):
        if line.startswith(_ERROR):
            return line.removeprefix(_ERROR)
        if line.startswith(TIMEOUT_MARK):
            return (
                "a kernel hung, or the device stopped answering. If it is only slow, raise "
                "`timeout`"
            )
        if line.startswith("Fatal Python error: "):
            return f"the process crashed ({line.partition(': ')[2]})"
    return "the process was stopped before it finished"


class Progress:
    """Reports a long loop every few seconds, in whole lines, as jobs share the terminal."""

    def __init__(self, total: int, unit: str) -> None:
        self._total, self._unit = total, unit
        self._reported = time.monotonic()

    def update(self, done: int, detail: str = "") -> None:
        if done == self._total or time.monotonic() - self._reported >= _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            terminal.info("%d/%d %s%s", done, self._total, self._unit, detail and f", {detail}")
