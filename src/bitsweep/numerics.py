"""Comparing the outputs of two ways to run a model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

FLOAT_TOLERANCE = 1e-3
HALF_TOLERANCE = 2e-2
QUANTIZED_ERROR_RATIO = 2


def relative_error(got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> float:
    """The largest relative L2 error among the outputs.

    Infinite if shapes differ, or if NaN or infinity stands where the reference has none.
    """
    if [array.shape for array in got] != [array.shape for array in want]:
        return np.inf
    worst = 0.0
    for ours, theirs in zip(got, want, strict=True):
        a, b = ours.astype(np.float64), theirs.astype(np.float64)
        finite = np.isfinite(b)
        if not np.isfinite(a[finite]).all() or not np.array_equal(a[~finite], b[~finite], True):
            return np.inf
        size = max(float(np.linalg.norm(b[finite])), 1e-12)
        worst = max(worst, float(np.linalg.norm(a[finite] - b[finite])) / size)
    return worst
