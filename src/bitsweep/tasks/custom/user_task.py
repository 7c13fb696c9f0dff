"""`bitsweep.Task`: what a user writes to score a model in a metric of their own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Sample:
    """One input. Its arrays keep a batch axis of 1.

    `label` is its row of an .npz's array of labels, or the text in a table's cell, in a list of
    labels or in its folder's name. It is None if the data has no labels.
    """

    name: str
    inputs: list[np.ndarray]
    float_outputs: list[np.ndarray]
    label: Any


class Task(ABC):
    """A subclass sets `name` and defines `value`. The other keys of `task` are its arguments.

    A row may be worse than the float model by `tolerance`, in the metric's `unit`. Without one, it
    must keep the share report.accuracy_limit of the float model's score.
    """

    name: str
    unit: str = ""
    higher_is_better: bool = True
    tolerance: float | None = None

    @abstractmethod
    def value(self, outputs: list[np.ndarray], sample: Sample) -> float:
        """How well these outputs answer one input. It is called for the float model's too."""

    def total(self, values: np.ndarray) -> float:
        """The score, from every input's value."""
        return float(values.mean())
