"""Ends a step whose kernel or device no longer answers, or whose sweep has been killed."""

import atexit
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

TIMEOUT_MARK = "Timeout ("
"""How faulthandler starts its last words in the log."""
HUNG = "a kernel hung, or the device stopped answering. If it is only slow, raise `timeout`"
_SET_PARENT_DEATH_SIGNAL = 1
_SWEEP_VARIABLE = "BITSWEEP_SWEEP_PROCESS"
_POLL_SECONDS = 1.0
_seconds: float | None = None


def set_time_limit(seconds: float | None) -> None:
    global _seconds
    _seconds = seconds


def time_limit_seconds() -> float | None:
    return _seconds


@contextmanager
def time_limit(more_seconds: float = 0) -> Iterator[None]:
    """Around one call of compiled code. Outside a step there is no limit."""
    if _seconds is None:
        yield
        return
    faulthandler.dump_traceback_later(_seconds + more_seconds, exit=True, file=sys.stderr)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def exit_at_once(status: int) -> NoReturn:
    """A normal exit waits for TVM's idle workers to end their spin: minutes, on busy cores."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def die_with_parent() -> None:
    """For a child process, which may be stopped or hung and so not notice that it is alone."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def announce_the_sweep() -> None:
    """For local jobs. On a cluster, a process number would mean nothing."""
    os.environ[_SWEEP_VARIABLE] = str(os.getpid())


def end_with_the_sweep() -> None:
    """A job that outlived its sweep would race the next for its files, and disturb its timing."""

    def wait(sweep: int) -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(sweep)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    if sweep := os.environ.get(_SWEEP_VARIABLE):
        threading.Thread(target=wait, args=[int(sweep)], daemon=True).start()
