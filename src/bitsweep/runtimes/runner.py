"""What runs a model: our library, or a baseline."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from bitsweep.support.variables import RUNTIME_ONLY_VARIABLE


def without_compiler() -> None:
    """For a process that only runs libraries: TVM then loads in half the time."""
    os.environ[RUNTIME_ONLY_VARIABLE] = "1"


class Runner(Protocol):
    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]: ...


RunnerClass = Callable[[Path, int, int], Runner]
"""Opens a file, for so many threads and that batch size."""
