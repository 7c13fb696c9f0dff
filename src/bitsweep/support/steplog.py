"""A step's log file, its progress in the terminal, and the cause of its failure."""

import faulthandler
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitsweep.support.errors import DISK_FULL, BitsweepError, is_disk_full
from bitsweep.support.events import Posting, has_display, step_name
from bitsweep.support.watchdog import HUNG, TIMEOUT_MARK, exit_at_once

log = logging.getLogger("bitsweep")
"""Goes to the step's log file."""
terminal = logging.getLogger("bitsweep.terminal")
"""Goes to the terminal too."""


_ERROR = "bitsweep error: "
_TVM_FOOTER = "\n# Metadata omitted. Use show_meta=True in script() method to show it."
_PROGRESS_SECONDS = 5.0
_LONGEST_QUOTE = 200


@contextmanager
def logged(path: Path) -> Iterator[None]:
    """Send all of the process's output, native libraries' included, to its log, and end it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    screen, name = logging.StreamHandler(os.fdopen(os.dup(2), "w")), step_name(path)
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
    if has_display():
        terminal.addHandler(Posting(name))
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
    lines = log_path.read_text(errors="replace").strip().splitlines()
    for line in reversed(lines):
        if line.startswith(_ERROR):
            return line.removeprefix(_ERROR)
        if line.startswith(TIMEOUT_MARK):
            return HUNG
        if line.startswith("Fatal Python error: "):
            return f"the process crashed ({line.partition(': ')[2]})"
    last_words = f", after it wrote {lines[-1][:_LONGEST_QUOTE]!r}" if lines else ""
    return f"the process was stopped before it finished{last_words}"


class Progress:
    """Reports a long loop every few seconds, in whole lines, as jobs share the terminal."""

    def __init__(self, total: int, unit: str) -> None:
        self._total, self._unit = total, unit
        self._reported = time.monotonic()

    def update(self, done: int, detail: str = "") -> None:
        if done == self._total or time.monotonic() - self._reported >= _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            terminal.info("%d/%d %s%s", done, self._total, self._unit, detail and f", {detail}")
