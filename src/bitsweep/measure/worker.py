"""Runs one artifact in a process of its own, which is stopped while another is being timed.

Idle thread pools spin, so two runtimes in one process, or two running processes, slow each other.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bitsweep.measure.artifact import Artifact
from bitsweep.measure.streams import Batches, Streams, time_runner
from bitsweep.measure.timing import Timer
from bitsweep.runtimes.runner import without_compiler
from bitsweep.support.errors import BitsweepError
from bitsweep.support.watchdog import HUNG, die_with_parent, time_limit_seconds


class WorkerError(BitsweepError):
    """The `artifact` cannot be timed. Other workers are unharmed."""

    def __init__(self, artifact: Artifact, message: str) -> None:
        super().__init__(message)
        self.artifact = artifact


class Worker:
    """It dies with the thread that made it."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._connection, theirs = Pipe()
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        # A group with a stopped member is hung up on when the shell that started it ends.
        self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], process_group=0)
        theirs.close()

    def load(self, threads: int, batches: Batches, streams: int = 1) -> None:
        self._ask((self.artifact, threads, batches, streams))

    def time(self, seconds: float) -> list[float]:
        """Milliseconds of each call, NumPy in and NumPy out, over at least this long.

        With several inputs, each is the mean of a call on every one.
        """
        samples: list[float] = self._ask(seconds)
        return samples

    def peak_memory_bytes(self) -> int:
        """How far loading and running the artifact raised the process's resident memory."""
        return int(self._ask(None))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _ask(self, request: object) -> Any:
        artifact, limit = self.artifact, time_limit_seconds()
        if limit and isinstance(request, float):
            limit += request
        self._process.send_signal(signal.SIGCONT)
        try:
            self._connection.send(request)
            if not self._connection.poll(limit):
                self._process.kill()
                raise WorkerError(artifact, HUNG)
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            raise WorkerError(
                artifact,
                f"{artifact.runtime} ended with status {self._process.wait()} "
                f"while running {artifact.path}.",
            ) from error
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        return answer


def _memory_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def _open_timer(artifact: Artifact, threads: int, batches: Batches, streams: int) -> Timer:
    if streams > 1:
        return Streams(artifact, threads, streams, batches).time
    runner = artifact.open(threads)
    runner.run(batches[0])
    return lambda seconds: time_runner(runner, batches, time.perf_counter(), seconds)


def _serve(connection: Connection) -> None:
    die_with_parent()
    without_compiler()
    faulthandler.enable()
    artifact, threads, batches, streams = connection.recv()
    artifact.runner_class()
    before = _memory_bytes("VmRSS")
    timer = _open_timer(artifact, threads, batches, streams)
    connection.send(None)
    while True:
        seconds = connection.recv()
        if seconds is None:
            connection.send(_memory_bytes("VmHWM") - before)
        else:
            connection.send(timer(seconds))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
