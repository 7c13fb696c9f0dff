"""GPTQ (Frantar et al., 2022): each weight's error is handed to those that are not yet rounded.

This is the form that needs one factorization (Chee et al., 2023).
"""

from collections.abc import Callable

import numpy as np

from bitsweep.quantize.methods.nearest import Grid, Nearest, Statistics
from bitsweep.quantize.methods.pair_limit import LARGEST_PAIR

_DAMPING = 0.01
_DAMPING_PER_COLUMN = 0.1
"""Times columns over samples: the fewer the samples, the less their covariance can be trusted."""
_BLOCK = 128

Rounder = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Given each group's column and its values [group][output], returns the values as rounded."""


class Gptq(Nearest):
    needs_covariance = True

    def __init__(self, statistics: Statistics, centred: bool) -> None:
        covariance, samples = statistics.covariance(centred), statistics.samples
        groups, columns, _ = covariance.shape
        energy = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
        share = max(_DAMPING, _DAMPING_PER_COLUMN * columns / samples)
        damping = share * energy.mean(axis=1, keepdims=True)
        damping[damping <= 0] = 1
        self._energy = energy + damping
        rising = np.argsort(energy, axis=1, kind="stable")
        ordered = np.stack(
            [group[np.ix_(o, o)] for group, o in zip(covariance, rising, strict=True)]
        )
        diagonal = np.arange(groups)[:, None], *[np.arange(columns)] * 2
        ordered[diagonal] = np.take_along_axis(self._energy, rising, axis=1)
        factor = np.linalg.cholesky(ordered)
        factor /= factor[diagonal][:, None]
        # The columns with the most energy come first, while the rest can still make up for them.
        self._order = rising[:, ::-1]
        self._feedback = np.ascontiguousarray(factor[:, ::-1, ::-1].swapaxes(1, 2))

    def importance(self, columns: int) -> np.ndarray:
        return self._energy / self._energy.mean(axis=1, keepdims=True)

    def round(
        self,
        matrix: np.ndarray,
        scale: np.ndarray,
        zero: np.ndarray,
        grid: Grid,
        limits_pairs: bool,
    ) -> np.ndarray:
        groups, inputs = np.arange(len(self._energy)), matrix.shape[2]
        shape = len(groups), -1, matrix[0].size
        scales, zeros = (array.reshape(shape) for array in (scale, zero))
        integers = np.zeros(scales.shape, np.float32)

        def rounder(column: np.ndarray, values: np.ndarray) -> np.ndarray:
            step, origin = scales[groups, :, column], zeros[groups, :, column]
            whole = grid.nearest(values / step + origin)
            if limits_pairs:
                # A partner that is not yet rounded, or an odd last input's own place, holds zero.
                partner = column - column % inputs + np.minimum(column % inputs ^ 1, inputs - 1)
                other = integers[groups, :, partner]
                whole = np.clip(whole, -LARGEST_PAIR - other, LARGEST_PAIR - other)
            integers[groups, :, column] = whole
            return (whole - origin) * step

        self._feed_back(matrix.reshape(shape), rounder)
        return integers.reshape(matrix.shape)

    def _feed_back(self, weights: np.ndarray, rounder: Rounder) -> None:
        """Calls `rounder` for each column of `weights`, which are [group][output][column]."""
        ordered = np.take_along_axis(weights.swapaxes(1, 2), self._order[..., None], axis=1)
        errors = np.zeros_like(ordered)
        for start in range(0, ordered.shape[1], _BLOCK):
            block = slice(start, start + _BLOCK)
            targets = ordered[:, block] + self._feedback[:, block, :start] @ errors[:, :start]
            for k in range(start, start + targets.shape[1]):
                recent = self._feedback[:, k, None, start:k] @ errors[:, start:k]
                rounded = rounder(self._order[:, k], targets[:, k - start] + recent[:, 0])
                errors[:, k] = ordered[:, k] - rounded
