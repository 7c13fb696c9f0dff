"""GPTQ (Frantar et al., 2022): each weight's error is handed to those that are not yet rounded.

This is the form that needs one factorization (Chee et al., 2023).
"""

from collections.abc import Iterator

import numpy as np

from bitsweep.quantize.methods.nearest import Grid, Nearest, Statistics
from bitsweep.quantize.methods.pair_limit import LARGEST_PAIR

_DAMPING = 0.01
_DAMPING_PER_COLUMN = 0.1
"""Times columns over samples: the fewer the samples, the less their covariance can be trusted."""
_BLOCK, _PANEL = 256, 16
"""Errors are handed on by one product for each block, each panel in it, and each column."""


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
        shape = len(self._order), -1, matrix[0].size
        # As [column, in the order of rounding][group][output], so that each step is contiguous.
        columns = np.arange(len(self._order)), self._order.T
        weights, steps, zeros = (
            array.reshape(shape).swapaxes(1, 2)[columns] for array in (matrix, scale, zero)
        )
        integers, errors = np.zeros(weights.shape, np.float32), np.zeros_like(weights)
        partners = self._partners(matrix.shape[2]) if limits_pairs else None
        for k, values in self._targets(weights, errors):
            whole = grid.nearest(values / steps[k] + zeros[k])
            if partners is not None:
                # A partner that is not yet rounded, or an odd last input's own place, holds zero.
                other = integers[partners[k], columns[0]]
                whole = np.clip(whole, -LARGEST_PAIR - other, LARGEST_PAIR - other)
            integers[k] = whole
            np.subtract(weights[k], (whole - zeros[k]) * steps[k], out=errors[k])
        result = np.empty(integers.swapaxes(0, 1).shape, np.float32)
        result[columns] = integers
        return result.swapaxes(1, 2).reshape(matrix.shape)

    def _partners(self, inputs: int) -> np.ndarray:
        """[turn][group]: the turn of the column that is paired with this turn's."""
        within = self._order % inputs
        partner = self._order - within + np.minimum(within ^ 1, inputs - 1)
        return np.take_along_axis(np.argsort(self._order, axis=1), partner, axis=1).T

    def _targets(self, weights: np.ndarray, errors: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each turn, and its weights with the feedback of the `errors` filled in so far."""

        def feedback(later: slice, earlier: slice) -> np.ndarray:
            product = self._feedback[:, later, earlier] @ errors[earlier].swapaxes(0, 1)
            return np.asarray(product.swapaxes(0, 1))

        for start in range(0, len(weights), _BLOCK):
            block = slice(start, start + _BLOCK)
            targets = weights[block] + feedback(block, slice(start))
            for offset in range(0, len(targets), _PANEL):
                first = start + offset
                panel = targets[offset : offset + _PANEL]
                panel += feedback(slice(first, first + _PANEL), slice(start, first))
                for k, target in enumerate(panel, first):
                    yield k, target + feedback(slice(k, k + 1), slice(first, k))[0]
