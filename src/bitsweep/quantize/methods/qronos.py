"""Lets a layer make up for the errors of those before it (Zhang et al., 2025, Qronos)."""

import numpy as np
import scipy.linalg

_RIDGE, _RIDGE_PER_COLUMN = 0.01, 1.0
"""Of an input's own energy, and that times columns over samples, as few are soon overfitted."""


def ridge_solution(covariance: np.ndarray, cross: np.ndarray, samples: int) -> np.ndarray:
    """`cross` times the inverse of the damped `covariance`."""
    energy, damped = np.diagonal(covariance), covariance.copy()
    share = _RIDGE + _RIDGE_PER_COLUMN * len(energy) / samples
    least = np.median(energy) or energy.mean() or 1
    damped[np.diag_indices(len(energy))] += share * np.maximum(energy, least)
    factor = scipy.linalg.cho_factor(damped, overwrite_a=True, check_finite=False)
    return np.asarray(scipy.linalg.cho_solve(factor, cross.T, check_finite=False).T)


class InputDrift:
    """Of a quantized model's patches, where the float model has those plus a drift.

    One correction serves every layer that multiplies them.
    """

    def __init__(self, products: np.ndarray, cross: np.ndarray, samples: int) -> None:
        """The sums over all samples of patch times patch, and of drift times patch."""
        self.samples, self._products, self._cross = samples, products / samples, cross / samples

    def covariance(self, centred: bool) -> np.ndarray:
        return np.asarray(self._products[None])

    def correction(self) -> np.ndarray:
        """Weights w become w + w times this."""
        return ridge_solution(self._products, self._cross, self.samples)


class Drift:
    """Running sums of the patches that a quantized model multiplies, and of what that costs.

    `matrix` holds the float weights as [group][output][column].
    """

    def __init__(self, matrix: np.ndarray) -> None:
        self._matrix, self.samples = matrix, 0
        groups, outputs, columns = matrix.shape
        self._origin = self._sum = np.zeros((groups, 1, columns), np.float32)
        self._lost = np.zeros((groups, outputs, 1), np.float32)
        self._products, self._cross = (
            np.zeros((groups, columns, columns), "f4"),
            np.zeros_like(matrix),
        )

    def add(self, exact: np.ndarray, patches: np.ndarray) -> None:
        """Both are [group][position][column]."""
        lost = self._matrix @ (exact - patches).swapaxes(1, 2)
        if not self.samples:
            # Products about a point near the mean keep their digits in float32.
            self._origin = patches.mean(axis=1, keepdims=True)
        patches = patches - self._origin
        self._products += patches.swapaxes(1, 2) @ patches
        self._cross += lost @ patches
        self._sum = self._sum + patches.sum(axis=1, keepdims=True)
        self._lost += lost.sum(axis=2, keepdims=True)
        self.samples += patches.shape[1]

    def covariance(self, centred: bool) -> np.ndarray:
        shift = self._sum / self.samples
        result, mean = (
            self._products / self.samples - shift.swapaxes(1, 2) * shift,
            self._origin + shift,
        )
        return np.asarray(result if centred else result + mean.swapaxes(1, 2) * mean)

    def correction(self, centred: bool) -> np.ndarray:
        """What to add to the matrix."""
        around = -self._sum / self.samples if centred else self._origin
        pairs = zip(self.covariance(centred), self._cross + self._lost * around, strict=True)
        return np.stack([ridge_solution(x, y / self.samples, self.samples) for x, y in pairs])

    def mean_error(self, matrix: np.ndarray) -> np.ndarray:
        """By which the outputs of this matrix fall short of the float model's."""
        mean = (self._origin + self._sum / self.samples).swapaxes(1, 2)
        return np.asarray(self._lost / self.samples + (self._matrix - matrix) @ mean, np.float32)
