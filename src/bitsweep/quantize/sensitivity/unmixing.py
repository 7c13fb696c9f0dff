"""The noise of many sources, told from a few runs that each add the errors of several.

Small errors add up at the outputs, and those of different sources are nearly orthogonal there.
So if each source is in two runs that share no other, what those two have in common is its own.
"""

from itertools import combinations, count
from math import comb

import numpy as np

_ROUNDS = 20
"""More would fit chance products, and drive the quiet sources to zero."""
_RIDGE = 1e-9


def paired_runs(sources: int) -> np.ndarray:
    """[run][source]: whether the run adds that source's error."""
    runs = next(runs for runs in count(2) if comb(runs, 2) >= sources)
    pairs = np.random.default_rng(0).permutation(list(combinations(range(runs), 2)))[:sources]
    return np.asarray((pairs == np.arange(runs)[:, None, None]).any(axis=2))


def unmixed(members: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Each source's energy, given the inner products of the changes that the runs made.

    These are the likeliest variances of independent sources, by the multiplicative updates of
    sparse Bayesian learning. Unlike a single product, they are never negative.
    """
    if not (total := np.trace(products)) > 0:
        return np.zeros(members.shape[1])
    mixing, products = members.astype(float), products / total
    energies = np.full(members.shape[1], 1 / members.sum())
    for _ in range(_ROUNDS):
        expected = (mixing * energies) @ mixing.T + _RIDGE * np.eye(len(mixing))
        whitened = np.linalg.solve(expected, mixing)
        seen = np.maximum((products @ whitened * whitened).sum(axis=0), 0)
        energies *= np.sqrt(seen / (mixing * whitened).sum(axis=0))
    return np.asarray(energies * total)
