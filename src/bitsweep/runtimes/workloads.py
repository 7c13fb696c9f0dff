"""Listens to the markers that the pass record_workloads puts before each matrix product."""

from collections import Counter
from pathlib import Path
from typing import Any

from bitsweep.compiler.ir.markers import MARKER, MARKER_FUNCTION
from bitsweep.support.tables import write_table

Workloads = Counter[tuple[str, int, int, int, int]]
"""Calls, by kernel, batch, M, N and K."""
_PROCEED = 0


def listen(machine: Any) -> Workloads:
    """Fills as the virtual machine runs."""
    seen: Workloads = Counter()

    def watch(_function: Any, name: str, is_before: bool, _result: Any, *arguments: Any) -> int:
        if is_before and name == MARKER_FUNCTION and arguments and _is_marker(arguments[0]):
            batch, rows, columns, depth = map(int, arguments[2])
            seen[str(arguments[1]), batch, rows, columns, depth] += 1
        return _PROCEED

    machine.set_instrument(watch)
    return seen


def _is_marker(value: object) -> bool:
    return isinstance(value, str) and value == MARKER


def write_workloads(workloads: Workloads, path: Path) -> None:
    rows = ((*sizes, calls) for sizes, calls in workloads.items())
    write_table(path, ("kernel", "batch", "M", "N", "K", "calls"), rows)
