"""Whether other processes kept the CPUs busy during a measurement."""

import os
import time

import psutil

_MOST_FOREIGN_LOAD = 0.2
"""Other processes' use of our CPUs, for each thread that is timed."""
_SHORTEST_LOAD_SECONDS = 0.5
"""Linux counts CPU time in hundredths of a second, so over less the load is not known."""


class ForeignLoad:
    """What other processes take of our CPUs from now on, if we have any `local_threads`."""

    def __init__(self, local_threads: int) -> None:
        self._threads = local_threads
        self._started, self._foreign = time.monotonic(), _foreign_seconds()

    def disturbance(self) -> str | None:
        seconds = time.monotonic() - self._started
        if not self._threads or seconds < _SHORTEST_LOAD_SECONDS:
            return None
        load = (_foreign_seconds() - self._foreign) / seconds / self._threads
        if load <= _MOST_FOREIGN_LOAD:
            return None
        return f"other processes used {load:.0%} as much CPU time as the timed threads had"


def _foreign_seconds() -> float:
    """The time that our CPUs have spent on anything but this process and its workers."""
    allowed, process = os.sched_getaffinity(0), psutil.Process()
    cpus = (cpu for index, cpu in enumerate(psutil.cpu_times(percpu=True)) if index in allowed)
    busy = sum(cpu.user + cpu.nice + cpu.system + cpu.steal for cpu in cpus)
    ours = sum(sum(member.cpu_times()[:2]) for member in (process, *process.children()))
    return float(busy - ours)
