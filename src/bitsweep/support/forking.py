"""Shares work among copies of this process, for code that cannot run on several threads."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from bitsweep.support.watchdog import die_with_parent

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_work: Callable[[int], Any]
"""Set only in a worker."""


def map_in_forks(
    function: Callable[[_Item], _Result], items: Sequence[_Item], processes: int
) -> list[_Result]:
    """Only results and errors are pickled, as the workers inherit the function and the items."""
    processes = min(processes, len(items))
    if processes <= 1:
        return list(map(function, items))

    def start_worker() -> None:
        global _work
        die_with_parent()
        _work = lambda index: function(items[index])  # noqa: E731

    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), start_worker) as pool:
        return list(pool.map(_run, range(len(items))))


def _run(index: int) -> Any:
    return _work(index)
