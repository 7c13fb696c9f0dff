"""The noise in a model's outputs, where a large one must not hide what a small one loses."""

from collections.abc import Sequence

import numpy as np

_GAP = 30
"""Channels that are this many times as large as the rest are another quantity, such as pixels."""
_FAINT = 1e-5
_FAINTEST_FLOAT32 = 1e-25
_Index = tuple[slice, ...]


def energy(array: np.ndarray) -> float:
    """Of its finite values."""
    values = array.ravel()
    with np.errstate(over="ignore", invalid="ignore"):
        total = float(values @ values) if values.dtype == np.float32 else np.nan
    # Squares in float32 are much faster, but may overflow or vanish.
    if _FAINTEST_FLOAT32 < total < np.inf:
        return total
    return float(np.square(values[np.isfinite(values)], dtype=float).sum())


class OutputParts:
    """Each output is a part, or two if it joins quantities such as boxes and scores."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, _Index]] = []
        self._sums: np.ndarray = np.zeros(())

    def __len__(self) -> int:
        return len(self._parts)

    def add(self, clean: Sequence[np.ndarray]) -> None:
        """The float model's outputs for the next input."""
        self._parts = self._parts or [
            (output, index) for output, array in enumerate(clean) for index in _split(array)
        ]
        parts = (clean[output][index] for output, index in self._parts)
        self._sums = self._sums + np.transpose([(energy(part), part.size) for part in parts])

    def changes(self, noisy: Sequence[np.ndarray], clean: Sequence[np.ndarray]) -> list[float]:
        """The energy by which each part differs."""
        return [_change(noisy[at][index], clean[at][index]) for at, index in self._parts]

    def products(
        self, runs: Sequence[Sequence[np.ndarray]], clean: Sequence[np.ndarray]
    ) -> np.ndarray:
        """[run][run][part]: the inner products of the runs' differences from the clean outputs."""
        products = []
        for at, index in self._parts:
            rows = np.stack([_difference(noisy[at][index], clean[at][index]) for noisy in runs])
            products.append(rows @ rows.T)
        return np.stack(products, axis=-1)

    def ratio(self, changes: np.ndarray) -> np.ndarray:
        """Noise over signal, from the summed changes along the last axis. The parts count alike."""
        signal, size = self._sums
        counts = signal > size * _FAINT**2
        if not counts.any():
            return np.asarray(changes.sum(axis=-1) / max(signal.sum(), np.finfo(float).tiny))
        return np.asarray((changes[..., counts] / signal[counts]).mean(axis=-1))


def _split(array: np.ndarray) -> list[_Index]:
    if array.ndim >= 3 and array.size and np.isfinite(array).all():
        for axis in sorted((1, array.ndim - 1), key=array.shape.__getitem__):
            others = tuple(other for other in range(array.ndim) if other != axis)
            sizes = np.sqrt(np.square(array, dtype=float).mean(others))
            if cut := _leading(sizes) or -_leading(sizes[::-1]):
                before = (slice(None),) * axis
                return [(*before, slice(cut)), (*before, slice(cut, None))]
    return [()]


def _leading(sizes: np.ndarray) -> int:
    """How many of the first channels are all far larger than all the rest."""
    least, most = np.minimum.accumulate(sizes), np.maximum.accumulate(sizes[::-1])[::-1]
    gaps = np.flatnonzero((least[:-1] > _GAP * most[1:]) & (most[1:] > 0))
    return int(gaps[0]) + 1 if len(gaps) else 0


def _change(noisy: np.ndarray, clean: np.ndarray) -> float:
    """An output whose length depends on the values is all noise if that length changes."""
    if noisy.shape != clean.shape:
        return max(energy(noisy), energy(clean))
    return energy(_difference(noisy, clean))


def _difference(noisy: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Flat, and zero where it is not finite. An output that changed its length counts as lost."""
    with np.errstate(invalid="ignore"):
        difference = np.subtract(noisy if noisy.shape == clean.shape else 0, clean, dtype=float)
    return np.where(np.isfinite(difference), difference, 0).ravel()
