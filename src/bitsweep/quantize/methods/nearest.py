"""Rounding to the nearest integer of a grid, which every other method improves on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from bitsweep.quantize.methods.pair_limit import round_pairs


@dataclass(frozen=True)
class Grid:
    low: int
    high: int
    step: int = 1

    @staticmethod
    def of(bits: int, symmetric: bool) -> Grid:
        half = 2 ** (bits - 1)
        if symmetric and bits <= 2:
            # With so few levels, odd numbers spend them evenly on both signs.
            return Grid(1 - 2 * half, 2 * half - 1, 2)
        return Grid(-half + (symmetric and bits > 4), half - 1)

    def nearest(self, values: np.ndarray) -> np.ndarray:
        whole = np.rint(values) if self.step == 1 else 2 * np.floor(values / 2) + 1
        return np.asarray(whole.clip(self.low, self.high, out=whole))


class Statistics(Protocol):
    """Of the patches that a layer multiplied during calibration."""

    @property
    def samples(self) -> int: ...

    def covariance(self, centred: bool) -> np.ndarray: ...


class Nearest:
    """Made for one layer, and used at each of its bit configs. A method is a subclass.

    Only one that `needs_covariance` may ask for it, which is `centred` if a corrected bias takes
    care of the mean.
    """

    needs_covariance: ClassVar[bool] = False

    def __init__(self, statistics: Statistics | None = None, centred: bool = False) -> None:
        pass

    def importance(self, columns: int) -> np.ndarray:
        """[group][column]: how much each weight's squared error counts when a scale is chosen."""
        return np.ones((1, columns), np.float32)

    def round(
        self,
        matrix: np.ndarray,
        scale: np.ndarray,
        zero: np.ndarray,
        grid: Grid,
        limits_pairs: bool,
    ) -> np.ndarray:
        """The integers for weights of [output][tap][input], each with its scale and zero point."""
        return round_pairs(matrix / scale) if limits_pairs else grid.nearest(matrix / scale + zero)
