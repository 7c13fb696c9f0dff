"""Sweep bit-widths and compiler passes over neural networks.

The public interface is the command line, the configuration, the files under `results/`,
`load_results` and `Task`. Every module of this package is private and may change in any release.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas

    from bitsweep.tasks.user_task import Task

__all__ = ["Task", "load_results"]


def __getattr__(name: str) -> object:
    # Every command imports this package, and most never need NumPy.
    if name != "Task":
        raise AttributeError(f"module 'bitsweep' has no attribute {name!r}")
    from bitsweep.tasks.user_task import Task

    return Task


def load_results(folder: str | os.PathLike[str]) -> pandas.DataFrame:
    """The rows of a results folder, or of one under its history/, with summary.csv's columns."""
    from bitsweep.report.dataframe import as_dataframe

    return as_dataframe(folder)
